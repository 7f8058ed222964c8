"""Files on a disk."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import xxhash

from wdsmodule.errors import ConfigError, DataError, SampleError, reraise_if_foreign
from wdsmodule.formats.names import is_hidden
from wdsmodule.sample import Limits

_OF_THIS_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def read_file(path: str, most_bytes: int, limits: Limits) -> bytes:
    """Raise SampleError if the fault is the file's, and DataError if it is the machine's."""
    if not most_bytes:
        return b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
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


class LocalDisk:
    read = staticmethod(read_file)
    walk = staticmethod(walk_tree)
    digest = staticmethod(files_digest)

    def open(self, path: str, limits: Limits) -> BinaryIO:
        return open(path, "rb")

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def entries(self, directory: str) -> list[tuple[str, bool]]:
        return [(entry.name, entry.is_dir()) for entry in os.scandir(directory) if not is_hidden(entry.name)]

    def stamp(self, path: str) -> int:
        return os.stat(path).st_mtime_ns

    def size(self, path: str) -> int:
        return os.stat(path).st_size
