"""A directory of large files that stays within a size, shared by processes and by nodes.

Each writer has a draft of its own, and first extends it to the size that it will need, so the sizes in the directory
are the whole account. A reader holds a shared lock on an entry, and only what nobody holds is evicted. Where locks do
not reach another node, an entry may be written twice or vanish under its reader, who then fetches it again.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from wdsmodule.errors import ConfigError, DataError
from wdsmodule.forking import lock_that_forks_wait_for
from wdsmodule.sample import GIB
from wdsmodule.storage import open_files
from wdsmodule.storage.open_files import OpenFile, open_file
from wdsmodule.storage.sharing import is_alive, locked, reserved, this_process, turn_at

# An entry's suffix says what it holds. A shard has none.
KEPT = ".kept"  # a few samples of a shard, which cost many times their size to fetch again
PIXELS = ".pixels"
ENTRY_POINTS = ".entries"  # these save no download, and so are evicted first

_ENTRY = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?")
_DRAFT = re.compile(r"[0-9a-f]{32}(?:\.[a-z]+)?\.(?P<writer>[0-9a-f]{12}-\d+)\.[0-9a-f]{8}\.part")
_ALWAYS_COUNTED = 64  # entries; a fuller directory is counted now and then, and a ledger kept in between
_ABANDONED_S = 3600  # since a draft or reservation of another machine was last written
_KEPT_S = 24 * 3600
_PATIENCE_S = 3600  # for other processes to finish with the entries that fill the store

# Threads need a lock besides flock: they share `Evictor._candidates`, and some file systems have no flock.
_among_threads = lock_that_forks_wait_for()


class NoRoom(Exception):
    """`size` bytes can be had only by evicting what is in use."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True)
class Protected:
    """What an optional entry must not push out, besides all that is reserved or kept."""

    names: Collection[str] = ()
    used_since: float = float("inf")


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    used_ns: int

    @property
    def is_draft(self) -> bool:
        return _DRAFT.fullmatch(self.name) is not None

    @property
    def is_kept(self) -> bool:
        return self.name.endswith(KEPT) and time.time() - self.used_ns / 1e9 < _KEPT_S

    @property
    def is_abandoned(self) -> bool:
        """Whether the entry is a draft that a killed writer left."""
        draft = _DRAFT.fullmatch(self.name)
        if draft is None:
            return False
        alive = is_alive(draft["writer"])
        return time.time() - self.used_ns / 1e9 > _ABANDONED_S if alive is None else not alive


class Evictor:
    """Counts the bytes in the directory, and removes entries when a draft needs room."""

    def __init__(self, directory: Path, limit: int) -> None:
        self.directory = directory
        self.limit = limit
        self.reservations = directory.with_name("reserved-shards")
        self.evictions_of_reserved = 0  # by this process
        self._candidates: dict[str, Entry] = {}  # from this process's last count

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_candidates": {}}

    def entries(self) -> list[Entry]:
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(self.directory):
                is_ours = _ENTRY.fullmatch(entry.name) or _DRAFT.fullmatch(entry.name)
                if is_ours and not entry.name.endswith(".turn"):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        entries.append(Entry(entry.name, status.st_size, status.st_mtime_ns))
        return entries

    def reserved(self) -> dict[str, int]:
        return reserved(self.reservations, _ABANDONED_S)

    def reserved_bytes(self, besides: Collection[str]) -> int:
        names = self.reserved().keys() - besides
        if not names:
            return 0
        return sum(entry.size for entry in self.entries() if entry.name in names)

    @contextmanager
    def locked(self) -> Iterator[int | None]:
        with _among_threads, locked(f"{self.directory}/lock", os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) as ledger:
            yield ledger

    def resize(self, draft: int, size: int, protected: Protected | None) -> None:
        """Give a draft `size` bytes. Without `protected`, the draft is needed now and may push out any idle entry."""
        if size > self.limit:
            raise NoRoom(size)
        with self.locked() as ledger:
            growth = size - os.fstat(draft).st_size
            total, changes_left = _read_ledger(ledger)
            if changes_left > 0:
                total -= self._evict(total + growth - self.limit, protected or Protected())
            if changes_left <= 0 or total + growth > self.limit:
                total = self._count()
                changes_left = len(self._candidates) // 4 if len(self._candidates) > _ALWAYS_COUNTED else 0
                total -= self._evict(total + growth - self.limit, protected)
            fits = growth <= 0 or total + growth <= self.limit
            if fits:
                os.ftruncate(draft, size)
                total += growth
            _write_ledger(ledger, total, changes_left - 1)
        if not fits:
            raise NoRoom(size)

    def _count(self) -> int:
        entries = [entry for entry in self.entries() if not (entry.is_abandoned and self.remove_if_idle(entry.name))]
        whole = sorted((entry for entry in entries if not entry.is_draft), key=lambda entry: entry.used_ns)
        self._candidates = {entry.name: entry for entry in whole}
        return sum(entry.size for entry in entries)

    def _evict(self, excess: int, protected: Protected | None) -> int:
        """Return the bytes freed."""
        freed = 0
        if excess <= 0:
            return freed
        places = self.reserved()
        for entry in self._in_order_of_eviction(places, protected):
            del self._candidates[entry.name]
            if self.remove_if_idle(entry.name, unless_used_after_ns=None if protected is None else entry.used_ns):
                freed += entry.size
                self.evictions_of_reserved += entry.name in places
            if freed >= excess:
                break
        return freed

    def _in_order_of_eviction(self, places: Mapping[str, int], protected: Protected | None) -> list[Entry]:
        """Order the entries: those unused for longest, then the reserved ones that are needed last, then the kept."""
        entries = self._candidates.values()
        spare = [entry for entry in entries if entry.name not in places and not entry.is_kept]
        spare.sort(key=lambda entry: not entry.name.endswith(ENTRY_POINTS))
        if protected is not None:
            old = (entry for entry in spare if entry.used_ns / 1e9 < protected.used_since)
            return [entry for entry in old if entry.name not in protected.names]
        awaited = [entry for entry in entries if entry.name in places and not entry.is_kept]
        awaited.sort(key=lambda entry: -places[entry.name])
        return [*spare, *awaited, *(entry for entry in entries if entry.is_kept)]

    def remove_if_idle(self, name: str, unless_used_after_ns: int | None = None) -> bool:
        path = f"{self.directory}/{name}"
        with suppress(PermissionError), locked(path, os.O_RDWR, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:
            if idle is not None and os.fstat(idle).st_mtime_ns <= (unless_used_after_ns or math.inf):
                Path(path).unlink(missing_ok=True)
                os.ftruncate(idle, 0)  # readers keep it open between batches, which would hold its space
                return True
        return False


def _read_ledger(descriptor: int | None) -> tuple[int, int]:
    """Return the bytes in the directory, and for how many more changes that figure is trusted."""
    with suppress(ValueError):
        if descriptor is not None:
            total, changes_left = map(int, os.pread(descriptor, 64, 0).split())
            return total, changes_left
    return 0, 0


def _write_ledger(descriptor: int | None, total: int, changes_left: int) -> None:
    if descriptor is not None:
        os.ftruncate(descriptor, 0)
        if changes_left > 0:
            os.pwrite(descriptor, b"%d %d" % (total, changes_left), 0)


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
                ample = end + end // 8
                self._reserve(ample)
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
        self.evictor = Evictor(directory, limit)

    @contextmanager
    def reading(self, name: str) -> Iterator[OpenFile | None]:
        """Give an entry, safe from eviction within the block, or None if it is not there."""
        try:
            file = open_file(f"{self.directory}/{name}", _is_linked)
        except (FileNotFoundError, NotADirectoryError):
            yield None
            return
        with file.read_locked():
            _touch(file.descriptor)
            yield file if _is_linked(file) else None

    def unguarded(self, name: str) -> OpenFile | None:
        """Open an entry to read and write without a lock. It may be emptied at any time, so check every read."""
        for access in (os.O_RDWR, os.O_RDONLY):
            with suppress(OSError):
                return open_file(f"{self.directory}/{name}", _is_linked, access)
        return None

    def create_empty(self, name: str, size: int, protected: Protected) -> None:
        """Set room aside for an entry that is filled bit by bit."""

        def leave_empty(draft: Draft) -> None:
            draft.size = size

        self.try_fill(name, size, leave_empty, protected)

    def touch(self, name: str) -> bool:
        """Mark an entry as just used, and say whether it is there."""
        return _touch(f"{self.directory}/{name}")

    def discard(self, name: str) -> None:
        open_files.forget(f"{self.directory}/{name}")
        (self.directory / name).unlink(missing_ok=True)

    def fill(self, name: str, size: int, write: Callable[[Draft], None], origin: str) -> None:
        """Make an entry of about `size` bytes unless another process does, waiting for room if need be."""
        deadline = time.monotonic() + _PATIENCE_S
        size = min(size, self.limit)
        while True:
            try:
                return self.try_fill(name, size, write, None)
            except NoRoom as no_room:
                # The draft is given up before waiting, or growing drafts could block each other for good.
                if no_room.size > self.limit or time.monotonic() > deadline:
                    raise ConfigError(
                        f"{origin} needs at least {no_room.size / GIB:.3g} GiB in the cache, and cache_gb="
                        f"{self.limit / GIB:.3g} does not leave that. Raise cache_gb to three times the largest "
                        "shard or more."
                    ) from None
                size = size if no_room.size <= size else min(self.limit, 2 * no_room.size)
                time.sleep(0.05)
            except OSError as error:
                raise DataError(
                    f"{origin} cannot be stored in {self.directory}: {error.strerror}. Free some space, lower "
                    "cache_gb, or set cache_dir to a local disk."
                ) from error

    def try_fill(self, name: str, size: int, write: Callable[[Draft], None], protected: Protected | None) -> None:
        """Like `fill`, but raise NoRoom rather than wait or evict what is `protected`."""
        final = self.directory / name
        if final.exists():
            return
        with turn_at(self.directory / f"{name[:32]}.turn"):
            if not final.exists():
                self._write(final, size, write, protected)

    def _write(self, final: Path, size: int, write: Callable[[Draft], None], protected: Protected | None) -> None:
        part = Path(f"{final}.{this_process()}.{uuid4().hex[:8]}.part")
        with locked(str(part), os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX) as descriptor:
            if descriptor is None:
                raise NoRoom(size)  # the directory was removed just now
            try:
                draft = Draft(descriptor, lambda wanted: self.evictor.resize(descriptor, wanted, protected), size)
                write(draft)
                self.evictor.resize(descriptor, draft.size, protected)
                _touch(descriptor)
                with self.evictor.locked(), suppress(FileNotFoundError):
                    part.replace(final)
            finally:
                part.unlink(missing_ok=True)


def _is_linked(file: OpenFile) -> bool:
    try:
        return os.fstat(file.descriptor).st_nlink > 0
    except OSError:  # NFS raises for a file that another node has removed
        return False


def _touch(file: str | int) -> bool:
    now = time.time_ns()
    try:
        os.utime(file, ns=(now, now))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # another user's entry, or a read-only cache
        pass
    return True
