"""Tables that name image files."""
