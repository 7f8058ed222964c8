"""Where the files of folders and tables lie."""

from __future__ import annotations

import errno
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from stat import S_ISREG
from typing import BinaryIO

import numpy as np
import xxhash

from wdsmodule.errors import ConfigError, DataError, SampleError, reraise_if_foreign
from wdsmodule.formats.names import is_hidden, is_surely_media, without_media_suffix
from wdsmodule.hashing import hash_of_text
from wdsmodule.ids import Ids
from wdsmodule.sample import Limits

Tree = dict[str, list[str]]  # each relative directory's file names


_OF_THIS_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def read_file(path: str, most_bytes: int, limits: Limits) -> bytes:
    """Raise SampleError if the fault is the file's, and DataError if it is the machine's."""
    if not most_bytes:
        return b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not S_ISREG(status.st_mode):
                raise SampleError(f"is not a regular file at {path}")
            limits.check_member(os.path.basename(path), status.st_size)
            wanted = min(status.st_size, most_bytes)
            data = os.read(descriptor, wanted)
            while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except ValueError as error:
        reraise_if_foreign(error)
        raise SampleError("has a name that no file can have") from None
    except OSError as error:
        reraise_if_foreign(error)
        if error.errno in _OF_THIS_FILE:
            raise SampleError(f"cannot be read at {path}: {error.strerror}") from None
        raise DataError(f"{path} cannot be read: {error.strerror}. Check its disk and the process's limits.") from None


class Volume:
    """A disk, or in a subclass a zip. Paths are absolute, and may be like `/data/set.zip/train/1.png`."""

    def read(self, path: str, most_bytes: int, limits: Limits) -> bytes:
        return read_file(path, most_bytes, limits)

    def open(self, path: str, limits: Limits) -> BinaryIO:
        """Open a table. Raise OSError if it cannot be."""
        return open(path, "rb")

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def entries(self, directory: str) -> list[tuple[str, bool]]:
        """Return each visible name, and whether it is a directory's. Raise OSError if it cannot be listed."""
        return [(entry.name, entry.is_dir()) for entry in os.scandir(directory) if not is_hidden(entry.name)]

    def walk(self, root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
        """Yield the visible files of each visible directory, and note its `stamps`. Loops of links are cut."""
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while pending:
            relative, ancestors = pending.pop()
            try:
                status = os.stat(path := os.path.join(root, relative))
                if (here := (status.st_dev, status.st_ino)) in ancestors:
                    continue
                entries = self.entries(path)
            except OSError as error:
                if os.path.basename(relative) == "lost+found":
                    continue
                raise ConfigError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
            if stamps is not None:
                stamps[relative] = status.st_mtime_ns
            pending += [(os.path.join(relative, name), ancestors | {here}) for name, is_dir in entries if is_dir]
            yield relative, [name for name, is_dir in entries if not is_dir]

    def stamp(self, path: str) -> int:
        """Return when a file's content or a directory's names last changed, in nanoseconds."""
        return os.stat(path).st_mtime_ns

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def digest(self, paths: Iterable[str]) -> str:
        """Return a digest that changes when one of the files is written, appears or goes."""
        digest = xxhash.xxh3_128()
        for path in paths:
            try:
                status = os.stat(path)
                digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
            except (OSError, ValueError):
                digest.update(b"absent ")
        return digest.hexdigest()


def holds_media(volume: Volume, root: str, counts: Callable[[str], bool] = is_surely_media) -> bool:
    return any(counts(name) for _, names in volume.walk(root) for name in names)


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


def file_identities(root: str, names: Iterable[str]) -> Ids:
    """Hash the paths of files, without the suffixes that a table may leave out."""
    root = os.path.realpath(root)
    paths = (os.path.normpath(os.path.join(root, without_media_suffix(name))) for name in names)
    return np.fromiter(map(hash_of_text, paths), np.int64)
