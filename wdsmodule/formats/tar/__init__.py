"""WebDataset shards and other tars."""
