"""The cache directory, and the small things in it that can always be made again."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from wdsmodule.config.sections import DEFAULT_CACHE_GB
from wdsmodule.errors import DataError, warn
from wdsmodule.sample import GIB
from wdsmodule.storage.atomic import published
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.storage.location import local_path
from wdsmodule.storage.records import Damaged, Records, Rows, opened


@dataclass
class StoredRecords:
    """Records in the cache or, where that cannot be written, in memory."""

    where: str | bytes
    records: Records

    def read(self, numbers: Iterable[int], rebuild: Callable[[], Rows], origin: str) -> list[bytes]:
        """Read rows. A file that was damaged or removed during the run is made again by `rebuild`."""
        numbers = list(numbers)
        with suppress(Damaged), opened(self.where) as (read_at, _):
            return self.records.read(read_at, numbers)
        fresh = _store(Path(os.fsdecode(self.where)), rebuild)
        if fresh.records.digest != self.records.digest:
            raise DataError(f"{origin} has changed since this run began. Restore it, or start the run again.")
        self.where, self.records = fresh.where, fresh.records
        with opened(self.where) as (read_at, _):
            return self.records.read(read_at, numbers)


def _store(path: Path, build: Callable[[], Rows]) -> StoredRecords:
    try:
        with published(path) as file:
            records = Records.write(build(), file.write)
        return StoredRecords(str(path), records)
    except OSError:
        memory = io.BytesIO()  # an error that was the data's and not the cache's comes again here
        records = Records.write(build(), memory.write)
        return StoredRecords(memory.getvalue(), records)


class Cache:
    def __init__(self, directory: str | os.PathLike[str] | None = None, limit_gb: float = DEFAULT_CACHE_GB) -> None:
        chosen = directory or os.environ.get("WDSMODULE_CACHE_DIR") or platformdirs.user_cache_dir("wdsmodule")
        self.root = Path(local_path(os.fspath(chosen)))
        self.limit_gb = limit_gb
        self.bounded = BoundedStore(self.root / "bounded", int(limit_gb * GIB))
        self._warned = False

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

    def get(self, key: str, build: Callable[[], Rows]) -> StoredRecords:
        return self.checked(self.load(key) or self.store(key, build))

    def checked(self, stored: StoredRecords) -> StoredRecords:
        """Tell the user, once, if `stored` had to stay in memory."""
        if isinstance(stored.where, bytes) and not self._warned:
            self._warned = True
            warn(
                f"The cache {self.root} is full or read-only, so indexes stay in memory and are built on every "
                "start. Free some space, or set cache_dir or WDSMODULE_CACHE_DIR."
            )
        return stored

    def recall(self, key: str) -> dict[str, Any] | None:
        stored = self.load(key)
        return stored.records.about if stored else None

    def remember(self, key: str, about: dict[str, Any]) -> None:
        def no_rows() -> Rows:
            yield from ()
            return about

        self.checked(self.store(key, no_rows))
