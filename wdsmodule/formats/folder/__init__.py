"""Folders of images or arrays: class trees, flat folders, and files with same-stem captions."""
