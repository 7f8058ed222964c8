"""Recognising what a path holds, and reading it as numbered samples."""
