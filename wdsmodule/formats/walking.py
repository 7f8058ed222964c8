"""Listing directory trees."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import xxhash

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import is_hidden, is_media

Tree = dict[str, list[str]]  # each relative directory's file names


def walk_tree(root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield the visible files of each visible directory, following links but not loops of them."""
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        relative, ancestors = pending.pop()
        try:
            status = os.stat(path := os.path.join(root, relative))
            if (here := (status.st_dev, status.st_ino)) in ancestors:
                continue
            entries = [(entry.name, entry.is_dir()) for entry in os.scandir(path) if not is_hidden(entry.name)]
        except OSError as error:
            if os.path.basename(relative) == "lost+found":
                continue
            raise ConfigError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
        if stamps is not None:
            stamps[relative] = status.st_mtime_ns
        pending += [(os.path.join(relative, name), ancestors | {here}) for name, is_dir in entries if is_dir]
        yield relative, [name for name, is_dir in entries if not is_dir]


def holds_media(root: str) -> bool:
    return any(is_media(name) for _, names in walk_tree(root) for name in names)


def has_settled(modified_ns: int, now_ns: int) -> bool:
    """A directory that changed more recently than its clock ticks may change again without a new time stamp."""
    counts_whole_seconds = modified_ns % 1_000_000_000 == 0
    return now_ns - modified_ns > (2_000_000_000 if counts_whole_seconds else 100_000_000)


def files_digest(paths: Iterable[str]) -> str:
    """Return a digest that changes when one of the files is written, appears or goes."""
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
        except (OSError, ValueError):
            digest.update(b"absent ")
    return digest.hexdigest()
