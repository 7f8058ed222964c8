"""Shards, folders and tables as numbered, undecoded samples."""
