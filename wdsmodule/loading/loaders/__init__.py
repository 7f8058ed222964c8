"""The objects that a DataModule returns: which batch comes next, and where training stands."""
