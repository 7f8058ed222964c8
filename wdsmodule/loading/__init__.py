"""Which batch comes next, and the workers that make it."""
