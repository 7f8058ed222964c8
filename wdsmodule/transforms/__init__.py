"""From encoded bytes to tensors: decoding, recipes and batch-level operations."""
