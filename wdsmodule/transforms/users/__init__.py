"""A user's own transforms: run as they are written, with our decoding and normalising where those give the same."""
