"""Atomic writes, locks and reservations: how running jobs keep out of each other's way.

`flock` may hold only within a node, or not at all. So a lock here saves work, and nothing is lost without it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import psutil

from wdsmodule.hashing import digest_of

DRAFT_PATTERN = ".*.wdsmodule-draft"
_RESERVATION_NAME = re.compile(r"([0-9a-f]{12}-\d+)\.[0-9a-f]{8}")


@contextmanager
def published(path: Path) -> Iterator[BinaryIO]:
    """Give a file that takes the name `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PATTERN.replace("*", uuid4().hex))
    try:
        with open(draft, "xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def lock(descriptor: int, operation: int) -> bool:
    """Return False if the file is busy. A file system without locks grants them all."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


@contextmanager
def locked(path: str, flags: int, operation: int) -> Iterator[int | None]:
    """Give the locked file, or None if it is absent, busy (with LOCK_NB), or was renamed while we waited."""
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        yield None
        return
    try:
        is_current = False
        with suppress(FileNotFoundError):
            is_current = lock(descriptor, operation) and os.stat(path).st_ino == os.fstat(descriptor).st_ino
        yield descriptor if is_current else None
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork has copied the descriptor
        os.close(descriptor)


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Let one process at a time through. The lock file exists only while a process has its turn."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(str(path), os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) as descriptor:
            if descriptor is not None:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


@cache
def _machine() -> str:
    """Name the set of processes whose ids mean the same to us. Containers on one host each have their own."""
    namespace = Path("/proc/self/ns/pid")
    return digest_of(socket.gethostname(), os.readlink(namespace) if namespace.is_symlink() else "")[:12]


def this_process() -> str:
    """Return a name for this process and its machine, which may be part of a file's name."""
    return f"{_machine()}-{os.getpid()}"


def is_alive(process: str) -> bool | None:
    """Say whether a process that `this_process` named still runs, or return None if it is on another machine."""
    machine, _, pid = process.partition("-")
    if machine != _machine():
        return None
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Reservation:
    """Tells other jobs what this one needs of a cache.

    It lasts as long as this object and its process. A copy in another process reserves nothing.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{this_process()}.{uuid4().hex[:8]}"
        weakref.finalize(self, _withdraw, self._path, os.getpid())

    def name(self, names: Iterable[str]) -> None:
        """Reserve `names`, the most urgent first, in place of the names reserved until now."""
        with suppress(OSError), published(self._path) as file:
            file.write("\n".join(names).encode())


def _withdraw(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


def reserved(directory: Path, lifetime_s: float) -> dict[str, int]:
    """Return each reserved name's earliest place in any reservation.

    A reservation from another machine holds for `lifetime_s` after it was last written.
    """
    places: dict[str, int] = {}
    for path in directory.glob("*"):
        if (match := _RESERVATION_NAME.fullmatch(path.name)) is None:
            continue
        with suppress(OSError):
            alive = is_alive(match[1])
            if alive is False or (alive is None and time.time() - path.stat().st_mtime > lifetime_s):
                path.unlink()
                continue
            for place, name in enumerate(path.read_text().split()):
                places[name] = min(place, places.get(name, place))
    return places
