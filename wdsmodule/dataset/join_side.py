"""The other side of a join: its samples, found by the hashes of their keys."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.config.keys import Join
from wdsmodule.config.sections import Reading
from wdsmodule.dataset.fields import Fields
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import Scan, measure_fields
from wdsmodule.errors import ConfigError
from wdsmodule.formats import detection
from wdsmodule.formats.names import fields_named, is_shard, is_split_name, without_media_suffix
from wdsmodule.formats.source import ALL_BYTES, ReadOptions, Source, Wanted
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, read_by_block, spread, starts_of
from wdsmodule.sample import BadSample, Sample

NO_KEY = 0  # the hash of a sample that has none


def join_key(fields: Fields, on: str | None) -> str:
    """`pack` keeps a sample's original key in `name`, so a side without that field answers with its key."""
    if on is None or (on == "name" and not fields.present(on)):
        return without_media_suffix(fields.sample.key)
    value = fields.get(on, "the Join's on")
    is_whole = isinstance(value, float) and value.is_integer()
    return without_media_suffix(str(int(value) if is_whole else value).strip())


def key_hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogateescape")) >> 1 or 1


def wanted_for_key(on: str | None) -> Wanted:
    return lambda field: ALL_BYTES if on and (field == "json" or field in fields_named(on)) else 0


def _measure(source: Source, reader: Reader, ids: Ids, *, on: str | None) -> list[Any]:
    return measure_fields(source, reader, ids, wanted_for_key(on), lambda fields: key_hash(join_key(fields, on)))


def key_scan(source: Source, options: ReadOptions, on: str | None) -> Scan:
    reader = Reader.of(
        ReadOptions.of(Reading(target_type="none", limits=options.limits), options.cache), source.contents
    )
    return Scan(source, reader, f"keys to join by ({on or 'key'})", partial(_measure, on=on))


def key_hashes(scan: Scan) -> Ids:
    return scan.column(lambda values: [value or NO_KEY for value in values], np.int64, meaning="hashes")


class JoinSide:
    """Its index is two sorted arrays, which forked workers share."""

    def __init__(self, join: Join, options: ReadOptions, split: str | None) -> None:
        self.join = join
        self._limits = options.limits
        reading = options.reading
        own_reading = Reading(
            target_type="none",
            limits=reading.limits,
            on_bad_shard=reading.on_bad_shard,
            storage_options=reading.storage_options,
        )
        keys = [
            reading.image_key,
            reading.target_key if reading.target_type == "value" else None,
            *reading.pairs.values(),
        ]
        own = replace(
            ReadOptions.of(own_reading, options.cache),
            joined_on=join.on or "",
            file_fields=[key for key in keys if key],
        )
        self.sources = [found.open() for found in detection.find(join.path, own, split)]
        self.origin = self.sources[0].origin
        self.name = re.sub(r"[^a-z0-9_-]", "_", _short_name(self.origin))
        self._starts = starts_of(list(map(len, self.sources)))
        if sum(source.storage.cache_bytes for source in self.sources) > options.cache.bounded.limit:
            raise ConfigError(
                f"{self.origin} is read at random for a join, so it must fit the cache. Raise cache_gb, or join plain "
                "shards on a local disk."
            )
        # A table's key is the column to join by already.
        self._on = None if self.sources[0].contents.names_files else join.on
        scans = [key_scan(source, options, self._on) for source in self.sources]
        self.revision = digest_of([scan.key for scan in scans])

        def sorted_index() -> Ids:
            hashes = np.concatenate([key_hashes(scan) for scan in scans])
            order = np.argsort(hashes, kind="stable")
            return np.concatenate([hashes[order], order])

        slot = digest_of("latest join", self.origin, join.on, split)
        index = options.cache.array(digest_of("join", self.revision), sorted_index, slot=slot, length=len(self))
        self._hashes, self._ids = np.split(index, 2)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def matches(self, hashes: Ids) -> NDArray[np.intp]:
        """Count the samples that have each hash."""
        counts = self._hashes.searchsorted(hashes, "right") - self._hashes.searchsorted(hashes, "left")
        return np.where(hashes == NO_KEY, 0, counts)

    def read(self, keys: list[str], wanted: Wanted) -> list[Sample | BadSample | None]:
        """Return the sample of each key, or None where there is none."""
        hashes = np.array(list(map(key_hash, keys)), np.int64)
        counts = self.matches(hashes)
        places = np.flatnonzero(counts == 1)
        for_key = wanted_for_key(self._on)
        samples = self._read_ids(
            self._ids[self._hashes.searchsorted(hashes[places])], lambda f: for_key(f) or wanted(f)
        )
        results: list[Sample | BadSample | None] = [
            BadSample(self.origin, key, f"occurs {count} times") if count > 1 else None
            for key, count in zip(keys, counts.tolist(), strict=True)
        ]
        for place, sample in zip(places.tolist(), samples, strict=True):
            if isinstance(sample, BadSample) or join_key(Fields(sample, self._limits), self._on) == keys[place]:
                results[place] = sample  # else two keys merely share a hash
        return results

    def _read_ids(self, ids: Ids, wanted: Wanted) -> list[Sample | BadSample]:
        return read_by_block(self._starts, ids, lambda number, own: self.sources[number].read(np.array(own), wanted))

    @cached_property
    def example_fields(self) -> list[Fields]:
        """A few of its samples, with only their JSON read."""
        samples = self._read_ids(spread(len(self), 4), lambda field: ALL_BYTES if field == "json" else 0)
        return [Fields(sample, self._limits) for sample in samples if isinstance(sample, Sample)]

    @cached_property
    def field_names(self) -> set[str]:
        known = (fields for source in self.sources for fields in source.contents.field_sets)
        return {name for fields in (*known, *(own.sample.fields for own in self.example_fields)) for name in fields}

    @property
    def is_written(self) -> bool:
        return bool(self.sources[0].contents.provenance)


def _short_name(origin: str) -> str:
    """Return the name of the folder or file, or of the directory that a pattern or a split's folder lies in."""
    parts = re.sub(r" and [\d,]+ more$", "", origin).rstrip("/").split("/")
    is_part = is_shard(parts[-1]) or "*" in parts[-1] or is_split_name(parts[-1])
    return (parts[-2] if is_part and len(parts) > 1 else parts[-1]).partition(".")[0].lower()
