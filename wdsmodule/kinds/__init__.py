"""What the values of a column are, and how each kind is decoded, rendered, collated and encoded."""
