"""The arguments, as frozen sections that validate, compare and digest themselves."""
