"""Data that is joined: finding its samples by the hashes of their keys, and refusing a join that cannot be right."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.keys import Join
from wdsmodule.dataset.scan import Scan, can_scan
from wdsmodule.dataset.surveys import Surveys, is_kept_by_shard
from wdsmodule.doubts import Doubt, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.formats import detection
from wdsmodule.formats.names import is_shard, is_split_name, without_media_suffix
from wdsmodule.formats.source import ALL_BYTES, ReadOptions, Seeds, Source, Subset, Wanted
from wdsmodule.formats.written import made_from, was_made_from
from wdsmodule.hashing import digest_of, hash_of_text, key_of
from wdsmodule.ids import Ids, read_by_block, spread, starts_of
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.schema.places import JoinOutline, Place, Record, WantedFields, as_records, measured, places_named
from wdsmodule.schema.probe import PROBED_SAMPLES
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.service import Access
from wdsmodule.text import FORMULA

_NO_KEY = 0  # the hash of a sample that has no key
_NAMED_IN_ERROR = 3
_NO_MATCH = "has no match"
_FOR_UNMATCHED = (
    "Set the Join's unmatched to 'skip' or 'keep', or its on to a field of both sides ('name' for shards that "
    "`pack` wrote). If each split has its own, give join={'train': ..., 'val': ...}. For names that differ in "
    "other ways, list each sample's files in a DataFrame."
)


def _key_hash(key: str | None) -> int:
    return _NO_KEY if key is None else hash_of_text(key) or 1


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
        """Return the key to join a record by, or None if it has none.

        `pack` keeps a sample's original key in `name`, so with `on="name"` a sample without that field gives its key.
        """
        if self.on is None or (self.on == "name" and not record.fields.present("name")):
            text = record.sample.key
        elif cell := record.find(self.places):
            is_whole = isinstance(cell.value, float) and cell.value.is_integer()
            text = str(int(cell.value) if is_whole else cell.value).strip()
        else:
            return None
        key = without_media_suffix(text.lstrip("'") if FORMULA.match(text) else text)  # a CSV may guard its keys
        return re.sub(self.strip, "", key) if self.strip else key

    def read(self, source: Source, ids: Ids) -> list[str | None]:
        return [measured(record, self.of) for record in as_records(source.read(ids, self.wanted), self.limits)]

    def read_hashes(self, source: Source, ids: Ids) -> list[int]:
        return list(map(_key_hash, self.read(source, ids)))

    def scan(self, source: Source, cache: Cache) -> Scan:
        what = f"keys to join by ({self.on or 'key'})"
        return Scan(source, cache, what, partial(JoinKey.read_hashes, self), source.revision())


class JoinedData:
    """The opened data of one join. Its index of keys is two arrays, sorted by hash, which forked workers share."""

    def __init__(self, join: Join, options: ReadOptions, split: str | None, folder: str = "") -> None:
        """If `folder` is given, that folder of the join's path is read instead of the folder of `split`."""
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
        """The names of the lists in the join's JSON, which may be arrays."""
        if "json" not in self.field_names:
            return frozenset()
        records = self.some_samples(lambda field: ALL_BYTES if field == "json" else 0)
        documents = (measured(record, Record.document) for record in records)
        values = (pair for document in documents if isinstance(document, dict) for pair in document.items())
        return frozenset(name.lower() for name, value in values if isinstance(value, list))

    def matches(self, hashes: Ids) -> NDArray[np.intp]:
        """Count the samples that have each hash."""
        counts = self._hashes.searchsorted(hashes, "right") - self._hashes.searchsorted(hashes, "left")
        return np.where(hashes == _NO_KEY, 0, counts)

    def places(self, hashes: Ids) -> NDArray[np.intp]:
        """Return where each hash lies in the index, or -1."""
        return np.where(self.matches(hashes) > 0, self._hashes.searchsorted(hashes), -1)

    def joined(self, records: list[Record | BadSample], wanted: Wanted) -> Iterator[Record | BadSample]:
        """Add its match to each record."""
        keys = [measured(record, self.sample_key.of) for record in records]
        hashes = np.array(list(map(_key_hash, keys)), np.int64)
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
                record.sources.append(match.fields if match else None)
                yield record
            else:
                fault = f"occurs {count} times" if count > 1 else None
                if match:
                    fault = match.reason
                reason = f"has a match that {fault}" if fault else _NO_MATCH
                yield BadSample(record.sample.origin, record.sample.key, f"{reason} in {self.origin}")

    def _read(self, ids: Ids, wanted: Wanted) -> list[Sample | BadSample]:
        def read_source(number: int, source_ids: list[int]) -> list[Sample | BadSample]:
            return self.sources[number].read(np.array(source_ids), wanted)

        return read_by_block(self._starts, ids, read_source)


def refuse_unmatched(records: Sequence[Record | BadSample]) -> None:
    """For a scan of data that was too large to be matched in advance. A filter would drop such samples unseen."""
    for record in records:
        if isinstance(record, BadSample) and record.reason.startswith(_NO_MATCH):
            raise ConfigError(f"{record}. {_FOR_UNMATCHED}")


def _sorted_index(scans: Sequence[Scan]) -> Ids:
    """Return the hashes of the keys in rising order, followed by the id of each."""
    hashes = np.concatenate([scan.hashes() for scan in scans])
    order = np.argsort(hashes, kind="stable")
    return np.concatenate([hashes[order], order])


def either(first: Wanted, second: Wanted) -> Wanted:
    return cache(lambda field: max(first(field), second(field)))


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


class _Verdict(IntEnum):
    NO_MATCH = 0
    ONE_MATCH = 1
    SEVERAL_MATCHES = 2
    SHARED_KEY = 3  # several samples of the main source have this key


class Matched(Subset):
    """A source without the samples that a join leaves out."""

    def read_seeded(self, ids: Ids, wanted: Wanted, seeds: Seeds) -> list[Sample | BadSample]:
        return self.whole.read_seeded(self.ids_in_whole(ids), wanted, seeds)


def matched(source: Source, joins: Sequence[JoinedData], access: Access) -> Source:
    keep = np.ones(len(source) if joins else 0, bool)
    for join in joins:
        keep[_left_out(source, join, access)] = False
    return source if keep.all() else Matched(source, ids=np.flatnonzero(keep))


def _left_out(source: Source, joined: JoinedData, access: Access) -> Ids:
    """Return the ids of the samples that a join leaves out, and refuse a join that cannot be right."""
    join, cache, doubts = joined.join, access.cache, access.doubts
    no_ids = np.empty(0, np.int64)
    if not all(was_made_from(provenance, source) for provenance in filter(None, map(made_from, joined.sources))):
        finding = (
            f"{joined.origin} was written from other data than {source.origin}, or from images that have changed since."
        )
        doubts.settle([Doubt("stale_join", finding, "Unless the keys still name the same images, write it again.")])
    if not can_scan(source, cache) and join.unmatched != "skip":
        return no_ids  # too large to look at in advance, so each sample is checked when it is read
    verdicts = _verdicts(source, joined, access)

    def named(verdict: _Verdict) -> str:
        ids = np.flatnonzero(verdicts == verdict)
        keys = [sample.key for sample in source.read(ids[:_NAMED_IN_ERROR], lambda field: 0)]
        return f"{len(ids):,} of the {len(source):,} samples of {source.origin}, such as {keys},"

    if (verdicts == _Verdict.SEVERAL_MATCHES).any():
        samples = named(_Verdict.SEVERAL_MATCHES)
        raise ConfigError(f"{samples} have several matches in {joined.origin}. Keep one for each key.")
    if (verdicts == _Verdict.SHARED_KEY).any():
        samples = named(_Verdict.SHARED_KEY)
        raise ConfigError(f"{samples} share their keys, so {joined.origin} cannot pair them. Join on a unique field.")
    unmatched = np.flatnonzero(verdicts == _Verdict.NO_MATCH)
    if not len(unmatched):
        return no_ids
    joined_keys = [record.sample.key for record in joined.some_samples(lambda field: 0)[:_NAMED_IN_ERROR]]
    finding = f"{named(_Verdict.NO_MATCH)} have no match in {joined.origin}, whose keys look like {joined_keys}"
    pattern = _pattern_to_strip(source, joined, cache) if len(unmatched) == len(source) else None
    offer = f"Set the Join's strip to '{pattern}' to match them." if pattern else ""
    if join.unmatched == "raise":
        raise ConfigError(f"{finding}. {offer or _FOR_UNMATCHED}")
    outcome = "left out" if join.unmatched == "skip" else "kept without its fields"
    finding += f". They are {outcome}."
    if len(unmatched) == len(source):
        doubts.settle([Doubt("unmatched_join", finding, offer or "Check the Join's path, on and strip.")])
    else:
        doubts.settle([Remark(finding)])
    return unmatched if join.unmatched == "skip" else no_ids


def _verdicts(source: Source, joined: JoinedData, access: Access) -> NDArray[np.int8]:
    cache = access.cache
    keys = joined.sample_key.scan(source, cache)
    if not can_scan(source, cache) and is_kept_by_shard(source):
        keys = replace(keys, surveys=(surveys := Surveys(source, access, source.revision())))
        surveys.share_out(keys)
    needs_unique_keys = joined.join.on is None and not source.contents.names_files
    compute = partial(_judged, keys, joined, needs_unique_keys)
    slot = digest_of("latest match", source.origin, joined.origin, joined.join.on)
    return cache.array(compute, slot=slot, length=len(source))


def _judged(keys: Scan, joined: JoinedData, needs_unique_keys: bool) -> NDArray[np.int8]:
    hashes = keys.hashes()
    verdicts = np.minimum(joined.matches(hashes), _Verdict.SEVERAL_MATCHES).astype(np.int8)
    if needs_unique_keys:
        _, inverse, uses = np.unique(hashes, return_inverse=True, return_counts=True)
        verdicts[(uses[inverse] > 1) & (verdicts == _Verdict.ONE_MATCH)] = _Verdict.SHARED_KEY
    return verdicts


def hashes_to_match(source: Source, joined: JoinedData, cache: Cache) -> Ids:
    """Return the hashes of a source's keys, or of its first shard's if all would not fit the cache."""
    if can_scan(source, cache):
        return joined.sample_key.scan(source, cache).hashes()
    return np.array(joined.sample_key.read_hashes(source, np.arange(source.cheap_samples)), np.int64)


def _pattern_to_strip(source: Source, joined: JoinedData, cache: Cache) -> str | None:
    """Return a pattern that makes most of a few joined keys match: what they all end with, or their names' start."""
    keys = [measured(record, joined.key.of) or "" for record in joined.some_samples(joined.key.wanted)]
    hashes = hashes_to_match(source, joined, cache)
    for pattern in _patterns(keys) if keys and not joined.join.strip else ():
        if np.isin([_key_hash(re.sub(pattern, "", key)) for key in keys], hashes).mean() > 0.5:
            return pattern
    return None


def _patterns(keys: list[str]) -> Iterator[str]:
    ending = _common_start([key[::-1] for key in keys])[::-1]
    yield from (f"{_escaped(ending[-length:])}$" for length in range(1, len(ending) + 1))
    start = _common_start([key.rpartition("/")[2] for key in keys])
    pieces = (start[first:end] for first in range(len(start)) for end in range(len(start), first, -1))
    yield from map(_escaped, sorted(pieces, key=len, reverse=True))


def _common_start(texts: list[str]) -> str:
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared)


def _escaped(text: str) -> str:
    return re.escape(text).replace(r"\-", "-")
