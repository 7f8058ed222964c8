"""What a worker does: from a task's ids to a collated batch."""
