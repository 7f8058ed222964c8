"""A directory of large files that stays within a size, shared by the processes of a node.

All coordination is by `flock`, which the kernel releases when its holder is killed. A reader holds a shared lock
on an entry, its writer an exclusive one on `<name>.part`, and only what nobody holds is evicted. A writer first
extends its file to the size it will need, so the sizes in the directory are the whole account.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from wdsmodule.errors import ConfigError, DataError
from wdsmodule.sample import GIB

_OURS = re.compile(r"[0-9a-f]{32}(\.part)?")
_PATIENCE_S = 3600  # for other processes to finish with the entries that fill the store


class NoRoom(Exception):
    """`size` bytes can be had only by evicting what is in use."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True)
class Protected:
    """What an optional entry must not push out."""

    names: Collection[str] = ()
    used_since: float = float("inf")


@contextmanager
def _locked(path: str, flags: int, operation: int) -> Iterator[int | None]:
    """Give the locked file, or None if it is absent, busy (with LOCK_NB), or was renamed while we waited."""
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        yield None
        return
    try:
        try:
            fcntl.flock(descriptor, operation)
            current = os.stat(path).st_ino == os.fstat(descriptor).st_ino
        except (BlockingIOError, FileNotFoundError):
            current = False
        yield descriptor if current else None
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork has copied the descriptor
        os.close(descriptor)


class Draft:
    """An entry being written. It asks for more room when it outgrows what was set aside."""

    def __init__(self, descriptor: int, reserve: Callable[[int], None], size: int) -> None:
        self.descriptor = descriptor
        self.size = 0
        self._reserve = reserve
        self._reserved = size
        reserve(size)

    def write(self, data: bytes) -> None:
        if (end := self.size + len(data)) > self._reserved:
            try:
                self._reserve(ample := end + end // 8)
                self._reserved = ample
            except NoRoom:
                self._reserve(end)
                self._reserved = end
        view = memoryview(data)
        while view:
            view = view[os.pwrite(self.descriptor, view, end - len(view)) :]
        self.size = end


class BoundedStore:
    def __init__(self, directory: Path, limit: int) -> None:
        self.directory = directory
        self.limit = limit

    @contextmanager
    def open(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int | None]:
        """Give an entry's descriptor, safe from eviction within the block, or None if it is not there."""
        with _locked(f"{self.directory}/{name}", flags, fcntl.LOCK_SH) as descriptor:
            if descriptor is not None:
                self.touch(name)
            yield descriptor

    def touch(self, name: str) -> bool:
        """Mark an entry as just used, and say whether it is there."""
        try:
            os.utime(f"{self.directory}/{name}", ns=(now := time.time_ns(), now))
        except PermissionError:  # another user's entry
            pass
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def discard(self, name: str) -> None:
        (self.directory / name).unlink(missing_ok=True)

    def fill(self, name: str, size: int, write: Callable[[Draft], None], origin: str) -> None:
        """Make an entry of about `size` bytes unless another process does, waiting for room if need be."""
        deadline = time.monotonic() + _PATIENCE_S
        size = min(size, self.limit)
        while True:
            try:
                return self.try_fill(name, size, write, Protected())
            except NoRoom as short:
                # The draft is given up before waiting, or growing drafts could block each other for good.
                if short.size > self.limit or time.monotonic() > deadline:
                    raise ConfigError(
                        f"{origin} needs at least {short.size / GIB:.3g} GiB in the cache, and cache_gb="
                        f"{self.limit / GIB:.3g} does not leave that. Raise cache_gb to three times the largest "
                        "shard or more."
                    ) from None
                size = size if short.size <= size else min(self.limit, 2 * short.size)
                time.sleep(0.05)
            except OSError as error:
                raise DataError(
                    f"{origin} cannot be stored in {self.directory}: {error.strerror}. Free some space, lower "
                    "cache_gb, or set cache_dir to a local disk."
                ) from error

    def try_fill(self, name: str, size: int, write: Callable[[Draft], None], protected: Protected) -> None:
        """Like `fill`, but raise NoRoom rather than wait or evict what `protected` names."""
        self.directory.mkdir(parents=True, exist_ok=True)
        final = self.directory / name
        part = f"{final}.part"
        while not final.exists():
            with _locked(part, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) as descriptor:
                if descriptor is None:
                    self.directory.mkdir(parents=True, exist_ok=True)
                    continue
                try:
                    if final.exists():
                        os.unlink(part)
                        return
                    os.ftruncate(descriptor, 0)
                    draft = Draft(descriptor, lambda wanted: self._reserve(descriptor, wanted, protected), size)
                    write(draft)
                    os.ftruncate(descriptor, draft.size)
                    os.utime(part, ns=(now := time.time_ns(), now))
                    with self._accounts():
                        os.replace(part, final)
                    return
                except BaseException:
                    Path(part).unlink(missing_ok=True)
                    raise

    @contextmanager
    def _accounts(self) -> Iterator[None]:
        with _locked(f"{self.directory}/lock", os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX):
            yield

    def _reserve(self, descriptor: int, size: int, protected: Protected) -> None:
        if size > self.limit:
            raise NoRoom(size)
        with self._accounts():
            entries = list(self._entries())
            excess = sum(status.st_size for _, status in entries) + size - os.fstat(descriptor).st_size - self.limit
            # What a killed writer left goes first, then what has been unused for longest.
            for name, status in sorted(entries, key=lambda entry: (len(entry[0]) == 32, entry[1].st_mtime_ns)):
                if excess <= 0:
                    break
                if name in protected.names or (len(name) == 32 and status.st_mtime >= protected.used_since):
                    continue
                with _locked(f"{self.directory}/{name}", os.O_RDWR, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:
                    if idle is not None:
                        self.discard(name)
                        excess -= status.st_size
            if excess > 0:
                raise NoRoom(size)
            os.ftruncate(descriptor, size)

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.directory):
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    yield entry.name, entry.stat()
