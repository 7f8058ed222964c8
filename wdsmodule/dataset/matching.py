"""Refusing a join that cannot be right, before any batch is made."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.joined_data import NO_KEY, JoinedData, key_hash
from wdsmodule.dataset.scan import Scan, can_scan
from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import is_media_field
from wdsmodule.formats.source import Seeds, Source, Subset, Wanted
from wdsmodule.formats.written import made_from, was_made_from
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, spread
from wdsmodule.sample import BadSample, Sample
from wdsmodule.schema.places import measured
from wdsmodule.storage.cache import Cache

_NAMED_IN_ERROR = 3
_SAMPLES_COMPARED = 16


class _Verdict(IntEnum):
    NO_MATCH = 0
    ONE_MATCH = 1
    SEVERAL_MATCHES = 2
    SHARED_KEY = 3  # the source itself repeats it


class Matched(Subset):
    """A source without the samples that a join leaves out."""

    def read_seeded(self, ids: Ids, wanted: Wanted, seeds: Seeds) -> list[Sample | BadSample]:
        return self.whole.read_seeded(self.ids_in_whole(ids), wanted, seeds)


def matched(source: Source, joins: Sequence[JoinedData], cache: Cache, doubts: Doubts) -> Source:
    keep = np.ones(len(source) if joins else 0, bool)
    for join in joins:
        keep[_left_out(source, join, cache, doubts)] = False
    return source if keep.all() else Matched(source, ids=np.flatnonzero(keep))


def _left_out(source: Source, joined: JoinedData, cache: Cache, doubts: Doubts) -> Ids:
    join, none = joined.join, np.empty(0, np.int64)
    if not all(was_made_from(provenance, source) for provenance in filter(None, map(made_from, joined.sources))):
        finding = (
            f"{joined.origin} was written from other data than {source.origin}, or from images that have changed since."
        )
        doubts.settle([Doubt("stale_join", finding, "Unless the keys still name the same images, write it again.")])
    if not can_scan(source, cache) and join.unmatched != "skip":
        return none  # too large to look at in advance, so each sample is checked when it is read
    verdicts = _verdicts(source, joined, cache)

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
        return none
    theirs = [record.sample.key for record in joined.some_samples(lambda field: 0)[:_NAMED_IN_ERROR]]
    finding = f"{named(_Verdict.NO_MATCH)} have no match in {joined.origin}, whose keys look like {theirs}"
    pattern = _pattern_to_strip(source, joined, cache) if len(unmatched) == len(source) else None
    offer = f"Set the Join's strip to '{pattern}' to match them." if pattern else ""
    if join.unmatched == "raise":
        remedy = (
            "Set the Join's unmatched to 'skip' or 'keep', or its on to a field of both sides ('name' for shards that "
            "`pack` wrote). If each split has its own, give join={'train': ..., 'val': ...}. For names that differ in "
            "other ways, list each sample's files in a DataFrame."
        )
        raise ConfigError(f"{finding}. {offer or remedy}")
    outcome = "left out" if join.unmatched == "skip" else "kept without its fields, and are bad if they need one"
    doubts.settle([Doubt("unmatched_join", f"{finding}. They are {outcome}.", offer)])
    return unmatched if join.unmatched == "skip" else none


def _verdicts(source: Source, joined: JoinedData, cache: Cache) -> NDArray[np.int8]:
    needs_unique_keys = joined.join.on is None and not source.contents.names_files
    compute = partial(_judged, joined.sample_key.scan(source, cache), joined, needs_unique_keys)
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
    return np.array(joined.sample_key.read_hashes(source, np.arange(source.within_reach)), np.int64)


def _pattern_to_strip(source: Source, joined: JoinedData, cache: Cache) -> str | None:
    """Return a pattern that makes most of a few joined keys match: what they all end with, or their names' start."""
    keys = [measured(record, joined.key.of) or "" for record in joined.some_samples(joined.key.wanted)]
    hashes = hashes_to_match(source, joined, cache)
    for pattern in _patterns(keys) if keys and not joined.join.strip else ():
        if np.isin([key_hash(re.sub(pattern, "", key)) for key in keys], hashes).mean() > 0.5:
            return pattern
    return None


def _patterns(keys: list[str]) -> Iterator[str]:
    ending = _common_start([key[::-1] for key in keys])[::-1]
    yield from (f"{_escaped(ending[-length:])}$" for length in range(1, len(ending) + 1))
    start = _common_start([key.rpartition("/")[2] for key in keys])
    pieces = (start[first:end] for first in range(len(start)) for end in range(len(start), first, -1))
    yield from map(_escaped, sorted(pieces, key=len, reverse=True))


def _common_start(texts: list[str]) -> str:
    return "".join(letters[0] for letters in takewhile(lambda own: len(set(own)) == 1, zip(*texts, strict=False)))


def _escaped(text: str) -> str:
    return re.escape(text).replace(r"\-", "-")


def key_of_two_samples(one: Source, other: Source, joins: tuple[JoinedData, JoinedData], cache: Cache) -> str | None:
    """Return a key under which one joined record would serve different samples of two sources.

    Only a join by key can: a field such as a class's id is meant to be shared.
    """
    if any(own.join.on not in (None, "name") for own in joins):
        return None
    if (_identity(one), one.revision()) == (_identity(other), other.revision()):
        return None
    if list(map(_identity, joins[0].sources)) != list(map(_identity, joins[1].sources)):
        return None
    hashes, ids, other_ids = np.intersect1d(
        hashes_to_match(one, joins[0], cache), hashes_to_match(other, joins[1], cache), return_indices=True
    )
    served = np.flatnonzero((hashes != NO_KEY) & (joins[0].matches(hashes) > 0))
    compared = served[spread(len(served), _SAMPLES_COMPARED)]
    for sample, namesake in zip(one.read(ids[compared]), other.read(other_ids[compared]), strict=True):
        if isinstance(sample, Sample) and isinstance(namesake, Sample) and _content(sample) != _content(namesake):
            return sample.key
    return None


def _identity(source: Source) -> tuple[object, ...]:
    return source.origin, source.fingerprints.names, source.contents.file_root


def _content(sample: Sample) -> bytes:
    """Return its largest image or array, since different samples may well have equal masks."""
    files = [data for name, data in sample.fields.items() if is_media_field(name)]
    return max(files or sample.fields.values(), key=len, default=b"")
