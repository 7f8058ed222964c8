"""One value for every sample of a source, such as its label or size: read once on all cores, then cached."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdsmodule.dataset.shard_tables import InTable
from wdsmodule.dataset.surveys import Claim, Surveys, is_same
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property, can_fork
from wdsmodule.formats.source import Source
from wdsmodule.hashing import key_of
from wdsmodule.ids import Ids
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.sample import GIB
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.records import Rows, no_rows

_SCAN_VERSION = 5
_CHUNK = 2048
NO_HASH = -1


def can_scan(source: Source, cache: Cache) -> bool:
    """A scan that the user has not asked for may download remote shards only if they can then stay."""
    return not source.storage.remote or source.storage.cache_bytes <= cache.bounded.limit


@dataclass(frozen=True)
class Scan:
    """A cached value for every sample. `measure(data, ids)` gives plain data for each id, and None for a bad sample.

    The key in the cache is made of `measure` itself, so it must be a function or a `partial` of plain values.
    """

    source: Source
    cache: Cache
    what: str  # the name of the values, for progress bars and messages
    measure: Callable[[Any, Ids], list[Any]]
    revision: str  # of all the data that it reads
    data: Any = None  # by default the source
    tally: bool = False  # keep a count of each distinct value too
    surveys: Surveys | None = None  # which keep the values shard by shard
    in_table: InTable | None = None  # a table may give the values of marks, which are compared with each shard

    @cached_property
    def portable_key(self) -> str:
        return key_of(_SCAN_VERSION, self.measure)

    @cached_property
    def cache_identity(self) -> str:
        witness = self.surveys and self.surveys.witness_of(self)
        return key_of(_SCAN_VERSION, self.measure, self.tally, self.revision, self.source.storage.layout, witness)

    def slot(self, *more: object) -> str:
        """Name the scan's slot in the cache, in which the result for changed data replaces the earlier one."""
        return key_of(self.source.origin, self.measure, *more)

    def measured(self, ids: Ids) -> list[Any]:
        return self.measure(self.source if self.data is None else self.data, ids)

    def _chunk(self, start: int) -> list[Any]:
        return self.measured(np.arange(start, min(start + _CHUNK, len(self.source))))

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

    def _stored(self) -> StoredRecords:
        return self.cache.get(self.cache_identity, self._rows, slot=self.slot())

    def counts(self) -> dict[Any, int]:
        if self.surveys is None:
            stored = self._stored()
        else:
            self._claim_values(self.surveys)
            stored = self.surveys.result(key_of("tally", self.portable_key), self._tally_rows, slot=self.slot())
        return {value: count for value, count in stored.records.about["tally"] if value is not None}

    def _claim_values(self, surveys: Surveys) -> None:
        surveys.share_out(self)
        if surveys.witness_of(self):
            surveys.claim(Claim(self.portable_key, self, self._has_values))

    def _has_values(self, shard: int, true_values: list[Any]) -> bool:
        assert self.surveys is not None
        pairs = zip(self.surveys.values(self, shard), true_values, strict=True)
        return all(true is None or is_same(claimed, true) for claimed, true in pairs)

    def _tally_rows(self) -> Rows:
        return no_rows({"tally": list(Counter(chain.from_iterable(self.chunks())).items())})

    def chunks(self) -> Iterator[list[Any]]:
        if self.surveys is not None:
            self.surveys.complete(self)
            yield from (self.surveys.values(self, shard) for shard in range(len(self.source.block_sizes)))
            return
        stored = self._stored()
        for number in range(stored.records.count):
            yield json.loads(stored.read([number], self._rows, self.source.origin)[0])

    def column(self, convert: Callable[[list[Any]], ArrayLike], dtype: str) -> NDArray[Any]:
        """Return all values as one array. `convert` takes a chunk of them, and is part of the key as `measure` is."""
        if self.surveys is not None:
            self._claim_values(self.surveys)
        return self.cache.array(
            partial(_converted, self, convert, dtype), slot=self.slot(convert), length=len(self.source)
        )

    def hashes(self) -> Ids:
        """Return the values of a scan that gives hashes, with NO_HASH for a bad sample."""
        return self.column(_as_hashes, "int64")


def _converted(scan: Scan, convert: Callable[[list[Any]], ArrayLike], dtype: str) -> NDArray[Any]:
    return np.concatenate([np.asarray(convert(values), dtype) for values in scan.chunks()] or [np.empty(0, dtype)])


def _as_hashes(values: list[int | None]) -> list[int]:
    return [NO_HASH if value is None else value for value in values]
