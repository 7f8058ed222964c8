"""What folders and tables need of the place where their files lie."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Protocol

from wdsmodule.formats.names import is_media
from wdsmodule.sample import Limits

Tree = dict[str, list[str]]  # each relative directory's file names


class Volume(Protocol):
    """Paths are absolute. Those in a zip go through its name, as in `/data/set.zip/train/1.png`."""

    def read(self, path: str, most_bytes: int, limits: Limits) -> bytes:
        """Raise SampleError if the fault is the file's, and DataError if it is the machine's."""

    def open(self, path: str, limits: Limits) -> BinaryIO:
        """Open a table. Raise OSError if it cannot be."""

    def is_file(self, path: str) -> bool: ...

    def is_directory(self, path: str) -> bool: ...

    def entries(self, directory: str) -> list[tuple[str, bool]]:
        """Return each visible name, and whether it is a directory's. Raise OSError if it cannot be listed."""

    def walk(self, root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
        """Yield the visible files of each visible directory, and note the directories' `stamps`."""

    def stamp(self, path: str) -> int:
        """Return when a file's content or a directory's names last changed, in nanoseconds."""

    def size(self, path: str) -> int: ...

    def digest(self, paths: Iterable[str]) -> str:
        """Return a digest that changes when one of the files is written, appears or goes."""


def holds_media(volume: Volume, root: str) -> bool:
    return any(is_media(name) for _, names in volume.walk(root) for name in names)


def has_settled(modified_ns: int, now_ns: int) -> bool:
    """A directory that changed more recently than its clock ticks may change again without a new time stamp."""
    counts_whole_seconds = modified_ns % 1_000_000_000 == 0
    return now_ns - modified_ns > (2_000_000_000 if counts_whole_seconds else 100_000_000)


def as_spelt_on(volume: Volume, directory: str, name: str) -> str:
    """Join a path. A name's accents may be spelt in one way where it is listed, and in the other on the disk."""
    path = os.path.join(directory, name)
    if name.isascii() or volume.is_file(path):
        return path
    spellings = [os.path.join(directory, unicodedata.normalize(form, name)) for form in ("NFC", "NFD")]
    return next(filter(volume.is_file, spellings), path)
