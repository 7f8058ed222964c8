"""One value for every sample of a source, such as its label or size: read once on all cores, then cached."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from wdsmodule.dataset.places import Record
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.forking import can_fork
from wdsmodule.formats.source import Source
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.sample import GIB, BadSample
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.records import Rows

_SCAN_VERSION = 5
_CHUNK = 2048


def can_scan(source: Source, cache: Cache) -> bool:
    """A scan of remote shards downloads them all, which is only fair if they can then stay."""
    return not source.storage.remote or source.storage.cache_bytes <= cache.bounded.limit


def measured(record: Record | BadSample, measure: Callable[[Record], Any]) -> Any:
    """Return None for a bad sample."""
    if isinstance(record, BadSample):
        return None
    try:
        return measure(record)
    except SampleError:
        return None
    except Ambiguous as error:
        raise error.at(record.sample.origin, record.sample.key) from None


@dataclass(frozen=True)
class Scan:
    source: Source
    cache: Cache
    what: str  # names the measure, in the cache and to the user
    measure: Callable[[Ids], list[Any]]  # gives plain data, and None for a bad sample
    revision: str  # of all the data that it reads
    meaning: str  # a digest of how it reads that
    tally: bool = False  # keep a count of each distinct value too

    def _chunk(self, start: int) -> list[Any]:
        return self.measure(np.arange(start, min(start + _CHUNK, len(self.source))))

    def _rows(self) -> Rows:
        if not can_scan(self.source, self.cache):
            size = self.source.storage.cache_bytes / GIB
            raise ConfigError(
                f"{self.source.origin} cannot give its {self.what} in advance without downloading all {size:.3g} GiB. "
                f"Raise cache_gb above that, read a local copy, or `wdsmodule pack` the part that you need."
            )
        starts, tally = range(0, len(self.source), _CHUNK), Counter[Any]()
        # A user's Dataset may depend on what their script has set up, which only a forked process has.
        processes = min(cores(), len(starts) // 4) if can_fork() else 1
        with progress(f"Reading {self.what}", len(self.source), "sample") as bar:
            for values in map_processes(self._chunk, starts, processes):
                tally.update(values if self.tally else ())
                bar.update(len(values))
                yield json.dumps(values).encode()
        return {"tally": list(tally.items())}

    @property
    def key(self) -> str:
        return digest_of("scan", _SCAN_VERSION, self.what, self.revision, self.meaning)

    def _slot(self, *more: object) -> str:
        """Name what a later scan of the same data supersedes."""
        return digest_of("latest scan", self.what, self.source.origin, self.meaning, *more)

    def _stored(self) -> StoredRecords:
        return self.cache.get(self.key, self._rows, slot=self._slot())

    def counts(self) -> dict[Any, int]:
        about = self._stored().records.about
        return {value: count for value, count in about["tally"] if value is not None}

    def chunks(self) -> Iterator[list[Any]]:
        stored = self._stored()
        for number in range(stored.records.count):
            yield json.loads(stored.read([number], self._rows, self.source.origin)[0])

    def column(self, convert: Callable[[list[Any]], ArrayLike], dtype: DTypeLike, *, meaning: object) -> NDArray[Any]:
        """Return the converted values. `meaning` is plain data that says what `convert` does."""

        def compute() -> NDArray[Any]:
            return np.concatenate([np.asarray(convert(values), dtype) for values in self.chunks()])

        key = digest_of("column", self.key, meaning)
        return self.cache.array(key, compute, slot=self._slot(meaning), length=len(self.source))
