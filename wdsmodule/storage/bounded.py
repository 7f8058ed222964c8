"""A directory of large files that stays within a size, shared by processes and by nodes.

Each writer has a draft of its own, and first extends it to the size that it will need, so the sizes in the directory
are the whole account. A reader holds a shared lock on an entry, and only what nobody holds is evicted. Where locks do
not reach another node, an entry may be written twice or vanish under its reader, who then fetches it again.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from wdsmodule.errors import ConfigError, DataError
from wdsmodule.sample import GIB
from wdsmodule.storage import open_files
from wdsmodule.storage.eviction import Evictor, NoRoom, Protected
from wdsmodule.storage.open_files import OpenFile, open_file
from wdsmodule.storage.sharing import locked, this_process, turn_at

_PATIENCE_S = 3600  # for other processes to finish with the entries that fill the store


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
        """Open an entry to read and write without a lock. It may be emptied at any time, so its user checks all."""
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
    except OSError:  # NFS says this of a file that another node has removed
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
