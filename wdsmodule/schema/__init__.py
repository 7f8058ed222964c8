"""What samples mean: where each entry of a batch lies, what kind of value it is, and what its label is."""
