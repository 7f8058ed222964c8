"""The cache directory, and the small things in it that can always be made again."""

from __future__ import annotations

import io
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import psutil
from numpy.typing import NDArray

from wdsmodule.config.sections import DEFAULT_CACHE_GB
from wdsmodule.errors import Changed, warn
from wdsmodule.hashing import key_of
from wdsmodule.sample import GIB
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.storage.location import local_path
from wdsmodule.storage.open_files import open_file
from wdsmodule.storage.records import Damaged, ReadAt, Records, Rows, no_rows, opened
from wdsmodule.storage.sharing import Reservation, is_alive, published, reserved, this_process, turn_at

T = TypeVar("T", bound=np.generic)

_RESULTS_VERSION = 1  # raise it when a function whose results are cached gives other results
_IN_USE_S = 30 * 24 * 3600  # for how long a job on another machine is taken to be running
_WORTH_CACHING_VALUES = 50_000
_SMALL_BYTES = 1 << 14
_SMALL_FILES_HELD = 512
_FRESH_S = 600  # for how long one rank's answer serves the others


@dataclass
class StoredRecords:
    """Records in the cache or, where that cannot be written, in memory."""

    where: str | bytes
    records: Records

    def read(self, numbers: Iterable[int], rebuild: Callable[[], Rows], origin: str) -> list[bytes]:
        """Read rows. A file that was damaged or removed during the run is made again by `rebuild`."""
        numbers = list(numbers)
        with suppress(Damaged, OSError):
            return self.records.read(self._reader(), numbers)
        fresh = _store(Path(os.fsdecode(self.where)), rebuild)
        if fresh.records.digest != self.records.digest:
            raise Changed(f"{origin} has changed since this run began. Restore it, or start the run again.")
        self.where, self.records = fresh.where, fresh.records
        _small_file.cache_clear()
        with opened(self.where) as (read_at, _):
            return self.records.read(read_at, numbers)

    def _reader(self) -> ReadAt:
        content = self.where
        if isinstance(content, str):
            if self.records.offsets_at + 8 * self.records.count > _SMALL_BYTES:
                file = open_file(content)
                return lambda size, offset: file.read_at(size, offset)  # this keeps the file open
            content = _small_file(content, self.records.digest)
        return lambda size, offset: content[offset : offset + size]


@lru_cache(maxsize=_SMALL_FILES_HELD)
def _small_file(path: str, digest: str) -> bytes:
    with opened(path) as (read_at, size):
        return read_at(size, 0)


def _store(path: Path, build: Callable[[], Rows]) -> StoredRecords:
    try:
        with published(path) as file:
            records = Records.write(build(), file.write)
        return StoredRecords(str(path), records)
    except OSError:
        memory = io.BytesIO()  # if the data and not the cache caused the error, `build` raises it again
        records = Records.write(build(), memory.write)
        return StoredRecords(memory.getvalue(), records)


class Cache:
    """The cache directory. Outside `bounded`, all in it is `Records` under a key; a plain value has no rows."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, limit_gb: float = DEFAULT_CACHE_GB) -> None:
        chosen = directory or os.environ.get("WDSMODULE_CACHE_DIR") or platformdirs.user_cache_dir("wdsmodule")
        self.root = Path(local_path(os.fspath(chosen)))
        self.limit_gb = limit_gb
        self.bounded = BoundedStore(self.root / "bounded", int(limit_gb * GIB))
        self.began = time.time()
        self._warned = False
        self._in_use: dict[str, None] = {}
        self._answers: dict[str, Any] = {}
        self._reservation: Reservation | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reservation": None, "_answers": {}}

    def _path(self, key: str) -> str:
        return f"{self.root}/indexes/{key[:2]}/{key}"

    def load(self, key: str) -> StoredRecords | None:
        path = self._path(key)
        try:
            with opened(path) as (read_at, size):
                return StoredRecords(path, Records.load(read_at, size))
        except Damaged:
            return None

    def store(self, key: str, build: Callable[[], Rows]) -> StoredRecords:
        return _store(Path(self._path(key)), build)

    def get(self, key: str, build: Callable[[], Rows], *, slot: str) -> StoredRecords:
        """Return records that this run relies on. They supersede earlier ones of the same `slot`."""
        self.use(key)
        stored = self.load(key)
        if stored is None:
            stored = self.store(key, build)
            self.supersede(slot, key)
        return self.checked(stored)

    def array(self, compute: partial[NDArray[T]], *, slot: str, length: int) -> NDArray[T]:
        """Return the `length` values that `compute` gives, from the cache if they are enough to be worth it."""
        if length < _WORTH_CACHING_VALUES:
            return compute()

        def rows() -> Rows:
            values = compute()
            yield values.tobytes()
            return {"dtype": values.dtype.str}

        stored = self.get(key_of(_RESULTS_VERSION, compute), rows, slot=slot)
        return np.frombuffer(stored.read([0], rows, "The data")[0], stored.records.about["dtype"])

    def result(self, compute: partial[Any], *, slot: str) -> Any:
        """Return the plain data that `compute` gives. It supersedes the earlier result of the same `slot`."""
        key = key_of(_RESULTS_VERSION, compute)

        def compute_and_supersede() -> Any:
            result = compute()
            self.supersede(slot, key)
            return result

        return self.permanent_value(key, compute_and_supersede)

    def use(self, key: str) -> None:
        """Keep other jobs from removing records that could not be made again once their data has changed."""
        if key not in self._in_use:
            self._in_use[key] = None
            self._reservation = self._reservation or Reservation(self.root / "reserved-indexes")
            self._reservation.name(self._in_use)

    def in_use(self) -> Collection[str]:
        return reserved(self.root / "reserved-indexes", _IN_USE_S)

    def supersede(self, slot: str, key: str) -> None:
        """Remove the records that `slot` stood for until now, unless a job still uses them."""
        earlier = [old for old in (self.recall(slot) or {}).get("keys", []) if old != key]
        in_use = self.in_use() if earlier else ()
        for old in earlier:
            if old not in in_use:
                self.forget(old)
        self.store(slot, lambda: no_rows({"keys": [key, *(old for old in earlier if old in in_use)]}))

    def checked(self, stored: StoredRecords) -> StoredRecords:
        """Tell the user, once, if `stored` had to stay in memory."""
        if isinstance(stored.where, bytes) and not self._warned:
            self._warned = True
            warn(
                f"The cache {self.root} is full or read-only, so indexes stay in memory and are built on every "
                "start. Free some space, or set cache_dir or WDSMODULE_CACHE_DIR."
            )
        return stored

    def forget(self, key: str) -> None:
        self._answers.pop(key, None)
        with suppress(OSError):
            os.unlink(self._path(key))

    def recall(self, key: str) -> dict[str, Any] | None:
        stored = self.load(key)
        return stored.records.about if stored else None

    def remember(self, key: str, about: dict[str, Any]) -> None:
        self.checked(self.store(key, lambda: no_rows(about)))

    def permanent_value(self, key: str, ask: Callable[[], Any]) -> Any:
        """Return a plain value that cannot change, as `key` names all that it depends on."""
        return self._answer(key, lambda earlier: ask(), lambda stored: True)

    def value_for_this_run(
        self, key: str, ask: Callable[[Any], Any], *, suffices: Callable[[Any], bool] = lambda value: True
    ) -> Any:
        """Return a plain value that may change between runs. `ask` gets the value stored earlier, or None."""
        if key in self._answers and not suffices(self._answers[key]):
            del self._answers[key]
        return self._answer(key, ask, lambda stored: _is_fresh_from_live_rank(stored) and suffices(stored["value"]))

    def _answer(self, key: str, ask: Callable[[Any], Any], holds: Callable[[dict[str, Any]], bool]) -> Any:
        """Let one of a node's ranks call `ask`, while the others wait for its answer. A failure is not remembered."""
        if key not in self._answers:
            with ExitStack() as stack:
                with suppress(OSError):  # without a cache, each rank asks for itself
                    stack.enter_context(turn_at(Path(f"{self._path(key)}.turn")))
                stored = self.recall(key)
                if stored is None or not holds(stored):
                    stored = {"value": ask(stored and stored["value"]), "by": this_process(), "at": time.time()}
                    self.store(key, partial(no_rows, stored))
            self._answers[key] = stored["value"]
        return self._answers[key]


def _is_fresh_from_live_rank(stored: dict[str, Any]) -> bool:
    """Say whether another process, which still runs, stored an answer lately and after this one had started."""
    if stored["by"] == this_process() or not is_alive(stored["by"]):
        return False
    return stored["at"] >= max(_started_at(), time.time() - _FRESH_S)


def _started_at() -> float:
    if sys.platform != "linux":
        return psutil.Process().create_time()
    # The boot time, from which psutil counts, is known only to a second.
    since_boot_s = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot_s)
