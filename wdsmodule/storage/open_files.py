"""Files that stay open between batches. On Lustre and NFS, each open is a round trip to one metadata server."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wdsmodule.storage.records import reader
from wdsmodule.storage.sharing import lock

_LEFT_TO_OTHERS = 128  # descriptors
_MOST_OPEN = 8192
_RECHECK_PATH_S = 60.0


class OpenFile:
    """Closes once the pool and every reader have let go of it, so no thread loses it in the middle of a read."""

    descriptor = -1

    def __init__(self, path: str, flags: int) -> None:
        self.descriptor = os.open(path, flags)
        self.read_at = reader(self.descriptor)
        self.memo: Any = None  # for a reader to keep what it has learnt of the file, such as its index
        self._readers = 0
        self._readers_lock = threading.Lock()
        self._path = path
        self._status = os.fstat(self.descriptor)
        self._checked_at = time.monotonic()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    @contextmanager
    def read_locked(self) -> Iterator[None]:
        """Hold a shared lock. Threads share the descriptor and so its lock, which only the last one may release."""
        with self._readers_lock:
            lock(self.descriptor, fcntl.LOCK_SH)
            self._readers += 1
        try:
            yield
        finally:
            with self._readers_lock:
                self._readers -= 1
                if not self._readers:
                    lock(self.descriptor, fcntl.LOCK_UN)

    def is_still_at_its_path(self) -> bool:
        """Replacing or moving a file shows on its descriptor. Changing a link or directory above it does not."""
        try:
            if time.monotonic() - self._checked_at > _RECHECK_PATH_S:
                self._checked_at = time.monotonic()
                if not os.path.samestat(os.stat(self._path), self._status):
                    return False
            status = os.fstat(self.descriptor)
        except OSError:
            return False
        return status.st_nlink > 0 and status.st_ctime_ns == self._status.st_ctime_ns


_pool: OrderedDict[str, OpenFile] = OrderedDict()
os.register_at_fork(after_in_child=_pool.clear)  # a lock on an inherited descriptor would be the parent's too


def _capacity() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_OPEN if limit == resource.RLIM_INFINITY else min(_MOST_OPEN, (limit - _LEFT_TO_OTHERS) * 2 // 3)


def open_file(
    path: str, is_usable: Callable[[OpenFile], bool] = OpenFile.is_still_at_its_path, flags: int = os.O_RDONLY
) -> OpenFile:
    file = _pool.pop(path, None)
    if file is None or not is_usable(file):
        file = _opened(path, flags)
        with suppress(KeyError):
            while len(_pool) >= _capacity():
                _pool.popitem(last=False)
    _pool[path] = file
    return file


def _opened(path: str, flags: int) -> OpenFile:
    try:
        return OpenFile(path, flags)
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        _pool.clear()
        return OpenFile(path, flags)


def forget(path: str) -> None:
    _pool.pop(path, None)


def close_all() -> None:
    _pool.clear()


def allow_more_files() -> None:
    """Raise this process's soft limit towards its hard one. Only our own workers do so."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_OPEN if hard == resource.RLIM_INFINITY else min(hard, 2 * _MOST_OPEN)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
