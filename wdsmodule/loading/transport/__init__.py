"""How batches get from the workers to the model's device, ahead of need."""
