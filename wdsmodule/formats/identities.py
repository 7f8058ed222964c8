"""Numbers that tell files apart, and are the same for every link to one file.

They come from the listings of directories, since asking for each file would be a round trip on a shared file system.
They hold only within one process, and are never stored.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from wdsmodule.formats.names import is_hidden, is_media, without_media_suffix
from wdsmodule.hashing import hash_of_text
from wdsmodule.ids import Ids

_MOST_LINKS_IN_A_ROW = 40
_Listing = dict[str, int | None]  # None for a symbolic link


def file_identities(root: str, names: Iterable[str]) -> Ids:
    """Identify files by their names, which may lack the suffix as in a table."""
    directories = _Directories()
    return np.fromiter((directories.identity(os.path.join(root, name.replace("\\", "/"))) for name in names), np.int64)


def identities_in(folders: Iterable[str]) -> Ids:
    """Identify all the files of some directories."""
    directories, pieces = _Directories(), [np.empty(0, np.int64)]
    for folder in folders:
        listing = _listing(folder)
        numbers = (directories.identity(f"{folder}/{name}") if n is None else n for name, n in listing.items())
        pieces.append(np.fromiter(numbers, np.int64, len(listing)))
    return np.concatenate(pieces)


def _listing(directory: str) -> _Listing:
    with suppress(OSError, ValueError), os.scandir(directory) as scan:
        entries = [entry for entry in scan if not entry.is_dir(follow_symlinks=False) and not is_hidden(entry.name)]
        status = entries[0].stat(follow_symlinks=False) if entries else None
        if status and status.st_ino and status.st_ino == entries[0].inode():
            device = hash_of_text(str(status.st_dev))
            return {entry.name: None if entry.is_symlink() else device ^ entry.inode() % 2**63 for entry in entries}
        # Some mounts of object stores list no inodes. They have no hard links either.
        real = os.path.realpath(directory)
        return {entry.name: None if entry.is_symlink() else hash_of_text(f"{real}/{entry.name}") for entry in entries}
    return {}


class _Directories:
    """Lists each directory once."""

    def __init__(self) -> None:
        self._listing = cache(_listing)
        self._real_path = cache(os.path.realpath)
        self._names_by_stem: dict[str, dict[str, str]] = {}

    def identity(self, path: str) -> int:
        for _ in range(_MOST_LINKS_IN_A_ROW):
            directory, _, name = path.rpartition("/")
            listing = self._listing(directory)
            name = name if name in listing else self._name_with_suffix(directory, name)
            if name not in listing:  # it is absent, or lies in a zip
                break
            if (number := listing[name]) is not None:
                return number
            path = os.path.join(self._real_path(directory), os.readlink(f"{directory}/{name}"))
        return hash_of_text(f"{self._real_path(directory)}/{without_media_suffix(name)}")

    def _name_with_suffix(self, directory: str, name: str) -> str:
        if directory not in self._names_by_stem:
            names = filter(is_media, self._listing(directory))
            self._names_by_stem[directory] = {without_media_suffix(listed): listed for listed in names}
        return self._names_by_stem[directory].get(without_media_suffix(name), name)
