"""Data that is joined: its samples, found by the hashes of their keys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.keys import Join
from wdsmodule.dataset.scan import Scan
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.formats import detection
from wdsmodule.formats.names import is_shard, is_split_name, without_media_suffix
from wdsmodule.formats.source import ALL_BYTES, ReadOptions, Source, Wanted
from wdsmodule.hashing import digest_of, hash_of_text, key_of
from wdsmodule.ids import Ids, read_by_block, spread, starts_of
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.schema.keys import JoinOutline, places_named
from wdsmodule.schema.places import Place, Record, WantedFields, as_records, measured
from wdsmodule.schema.probe import PROBED_SAMPLES
from wdsmodule.storage.cache import Cache
from wdsmodule.text import without_formula_guard

NO_KEY = 0  # the hash of a sample that has none


def key_hash(key: str | None) -> int:
    return NO_KEY if key is None else hash_of_text(key) or 1


@dataclass(frozen=True)
class JoinKey:
    """How one side of a join gives a sample's key."""

    on: str | None
    limits: Limits
    strip: str | None = None

    @cached_property
    def places(self) -> tuple[Place, ...]:
        return places_named(self.on) if self.on else ()

    @cached_property
    def wanted(self) -> Wanted:
        return WantedFields((place, ALL_BYTES) for place in self.places)

    def of(self, record: Record) -> str | None:
        """`pack` keeps a sample's original key in `name`, so a side without that field answers with its key."""
        if self.on is None or (self.on == "name" and not record.own.present("name")):
            text = record.sample.key
        elif cell := record.find(self.places):
            is_whole = isinstance(cell.value, float) and cell.value.is_integer()
            text = str(int(cell.value) if is_whole else cell.value).strip()
        else:
            return None
        key = without_media_suffix(without_formula_guard(text))  # as SampleWriter puts it before a key in a CSV
        return re.sub(self.strip, "", key) if self.strip else key

    def read(self, source: Source, ids: Ids) -> list[str | None]:
        return [measured(record, self.of) for record in as_records(source.read(ids, self.wanted), self.limits)]

    def read_hashes(self, source: Source, ids: Ids) -> list[int]:
        return list(map(key_hash, self.read(source, ids)))

    def scan(self, source: Source, cache: Cache) -> Scan:
        what = f"keys to join by ({self.on or 'key'})"
        return Scan(source, cache, what, partial(JoinKey.read_hashes, self), source.revision())


class JoinedData:
    """Its index is two sorted arrays, which forked workers share."""

    def __init__(self, join: Join, options: ReadOptions, split: str | None, folder: str = "") -> None:
        """`folder` is the one within the join's path to take, in the place of the split's."""
        self.join = join
        path = os.path.join(join.path, folder) if folder else join.path
        self.splits: set[str] = set()  # all that its path holds
        self.sources = [unopened.open() for unopened in detection.find(path, options, split, self.splits)]
        self.origin = self.sources[0].origin
        self.named_after = os.fspath(join.path) if folder else self.origin
        self._limits = options.limits
        self._starts = starts_of(list(map(len, self.sources)))
        if sum(source.storage.cache_bytes for source in self.sources) > options.cache.bounded.limit:
            raise ConfigError(
                f"{self.origin} is read at random for a join, so it must fit the cache. Raise cache_gb, or join plain "
                "shards on a local disk."
            )
        self.sample_key = JoinKey(join.on, options.limits)
        # A table's key is the column to join by already.
        self.key = JoinKey(None if self.sources[0].contents.names_files else join.on, options.limits, join.strip)
        scans = [self.key.scan(source, options.cache) for source in self.sources]
        self.cache_identity = key_of(scans, self.sample_key, join.unmatched)
        slot = digest_of("latest join", self.origin, join.on, join.strip, split)
        index = options.cache.array(partial(_sorted_index, scans), slot=slot, length=len(self))
        self._hashes, self._ids = np.split(index, 2)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def is_written(self) -> bool:
        return bool(self.sources[0].contents.provenance)

    def some_samples(self, wanted: Wanted) -> list[Record]:
        records = as_records(self._read(spread(len(self), PROBED_SAMPLES), wanted), self._limits)
        return [record for record in records if isinstance(record, Record)]

    @cached_property
    def field_names(self) -> frozenset[str]:
        known = [fields for source in self.sources for fields in source.contents.field_sets]
        seen = [record.sample.fields for record in self.some_samples(lambda field: 0)]
        return frozenset(name for fields in (*known, *seen) for name in fields)

    @cached_property
    def list_names(self) -> frozenset[str]:
        """Of the values in its JSON that may be arrays."""
        records = (
            self.some_samples(lambda field: ALL_BYTES if field == "json" else 0) if "json" in self.field_names else []
        )
        documents = (measured(record, Record.document) for record in records)
        values = (pair for own in documents if isinstance(own, dict) for pair in own.items())
        return frozenset(name.lower() for name, value in values if isinstance(value, list))

    def matches(self, hashes: Ids) -> NDArray[np.intp]:
        """Count the samples that have each hash."""
        counts = self._hashes.searchsorted(hashes, "right") - self._hashes.searchsorted(hashes, "left")
        return np.where(hashes == NO_KEY, 0, counts)

    def joined(self, records: list[Record | BadSample], wanted: Wanted) -> Iterator[Record | BadSample]:
        """Add its match to each record."""
        keys = [measured(record, self.sample_key.of) for record in records]
        hashes = np.array(list(map(key_hash, keys)), np.int64)
        counts = self.matches(hashes)
        ids = self._ids[self._hashes.searchsorted(hashes[counts == 1])]
        matches = iter(as_records(self._read(ids, either(self.key.wanted, wanted)), self._limits))
        for record, key, count in zip(records, keys, counts.tolist(), strict=True):
            match = next(matches) if count == 1 else None
            if isinstance(match, Record) and measured(match, self.key.of) != key:  # two keys merely share a hash
                match = None
            if isinstance(record, BadSample):
                yield record
            elif isinstance(match, Record) or (match is None and count < 2 and self.join.unmatched == "keep"):
                record.sources.append(match.own if match else None)
                yield record
            else:
                fault = match.reason if match else f"occurs {count} times" if count > 1 else None
                reason = f"has a match that {fault}" if fault else "has no match"
                yield BadSample(record.sample.origin, record.sample.key, f"{reason} in {self.origin}")

    def _read(self, ids: Ids, wanted: Wanted) -> list[Sample | BadSample]:
        return read_by_block(self._starts, ids, lambda number, own: self.sources[number].read(np.array(own), wanted))


def _sorted_index(scans: Sequence[Scan]) -> Ids:
    """Return the hashes of the keys in rising order, followed by the id of each."""
    hashes = np.concatenate([scan.hashes() for scan in scans])
    order = np.argsort(hashes, kind="stable")
    return np.concatenate([hashes[order], order])


def either(one: Wanted, other: Wanted) -> Wanted:
    return cache(lambda field: max(one(field), other(field)))


def outlines(joins: Sequence[JoinedData]) -> list[JoinOutline]:
    """Name each join after its folder or file. Namesakes get the folder above too, or else a number."""
    paths = [_names_in_path(join.named_after) for join in joins]
    short_names = [path[-1] for path in paths]
    names = [path[-1] if short_names.count(path[-1]) == 1 else "_".join(path[-2:]) for path in paths]
    names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, start=1)]
    return [
        JoinOutline(join.origin, name, short_name, join.field_names, join.list_names, join.is_written)
        for name, short_name, join in zip(names, short_names, joins, strict=True)
    ]


def _names_in_path(origin: str) -> list[str]:
    """Leave out a last part that is only a shard, a pattern or a split's folder."""
    parts = re.sub(r" and [\d,]+ more$", "", origin).rstrip("/").split("/")
    if len(parts) > 1 and (is_shard(parts[-1]) or "*" in parts[-1] or is_split_name(parts[-1])):
        parts.pop()
    return [re.sub(r"[^a-z0-9_-]", "_", part.partition(".")[0].lower()) for part in parts]
