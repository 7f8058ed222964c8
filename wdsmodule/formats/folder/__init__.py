"""Loose files, on a disk or in a zip: class trees, flat folders, and files with same-stem captions."""
