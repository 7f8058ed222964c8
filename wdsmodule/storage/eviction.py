"""What fills a bounded directory, and what has to go when room is needed."""

from __future__ import annotations

import fcntl
import math
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdsmodule.forking import lock_that_forks_wait_for
from wdsmodule.storage.sharing import is_alive, locked, reserved

# An entry's suffix says what it holds. A shard has none.
KEPT = ".kept"  # a few samples of a shard, which cost many times their size to fetch again
PIXELS = ".pixels"
ENTRY_POINTS = ".entries"  # which save no download, and so are the first to go

_ENTRY = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?")
_DRAFT = re.compile(r"[0-9a-f]{32}(?:\.[a-z]+)?\.(?P<writer>[0-9a-f]{12}-\d+)\.[0-9a-f]{8}\.part")
_ALWAYS_COUNTED = 64  # entries; a fuller directory is counted now and then, and a ledger kept in between
_ABANDONED_S = 3600  # since a draft or reservation of another machine was last written
_KEPT_S = 24 * 3600

_among_threads = lock_that_forks_wait_for()  # they share `Evictor._candidates`, and some file systems have no flock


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
        """Say whether it is what a killed writer left."""
        draft = _DRAFT.fullmatch(self.name)
        if draft is None:
            return False
        alive = is_alive(draft["writer"])
        return time.time() - self.used_ns / 1e9 > _ABANDONED_S if alive is None else not alive


class Evictor:
    def __init__(self, directory: Path, limit: int) -> None:
        self.directory = directory
        self.limit = limit
        self.reservations = directory.with_name("reserved-shards")
        self.evictions_of_reserved = 0  # by this process
        self._candidates: dict[str, Entry] = {}  # from this process's last count

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_candidates": {}}

    def entries(self) -> list[Entry]:
        found = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(self.directory):
                is_ours = _ENTRY.fullmatch(entry.name) or _DRAFT.fullmatch(entry.name)
                if is_ours and not entry.name.endswith(".turn"):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        found.append(Entry(entry.name, status.st_size, status.st_mtime_ns))
        return found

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
        """Give a draft `size` bytes. Without `protected`, it is needed now and may push out anything idle."""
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
        """First what has been unused for longest, then what is reserved for latest, and last what is kept."""
        entries = self._candidates.values()
        spare = [entry for entry in entries if entry.name not in places and not entry.is_kept]
        spare.sort(key=lambda entry: not entry.name.endswith(ENTRY_POINTS))
        if protected is not None:
            old = (entry for entry in spare if entry.used_ns / 1e9 < protected.used_since)
            return [entry for entry in old if entry.name not in protected.names]
        awaited = sorted((e for e in entries if e.name in places and not e.is_kept), key=lambda e: -places[e.name])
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
