"""Joined records that would serve different samples of two sources, as when each numbers its files from 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.joins import JoinedData, hashes_to_match
from wdsmodule.formats.names import is_media_field
from wdsmodule.formats.source import Source
from wdsmodule.ids import spread
from wdsmodule.sample import Sample
from wdsmodule.storage.cache import Cache

_SAMPLES_COMPARED = 16


@dataclass(frozen=True)
class JoinUse:
    source: Source
    join: JoinedData
    split: str


class JoinUses:
    """Knows which source was the first to take each joined record, so that a new one is compared only with those.

    Only joins by the sample's key are watched, since a field such as a class's id is meant to be shared.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._uses: dict[object, list[JoinUse]] = {}  # by the joined data
        self._first_use: dict[object, NDArray[np.int32]] = {}  # of each record, or -1
        self._entered: dict[object, int] = {}  # how many uses `_first_use` holds; a lone one is never entered

    def add(self, use: JoinUse) -> None:
        if use.join.join.on in (None, "name"):
            self._uses.setdefault(_joined_data(use.join), []).append(use)

    def clashes(self, new: JoinUse) -> Iterator[tuple[JoinUse, str]]:
        """Yield each earlier use that has another sample under one of the same keys, with such a key."""
        data = _joined_data(new.join)
        if new.join.join.on not in (None, "name") or not (uses := self._uses.get(data)):
            return
        if data not in self._first_use:
            self._first_use[data] = np.full(len(new.join), -1, np.int32)
        first_use = self._first_use[data]
        for number in range(self._entered.get(data, 0), len(uses)):
            records = self._records_taken(uses[number])
            first_use[records[first_use[records] < 0]] = number
        self._entered[data] = len(uses)
        numbers = np.unique(first_use[self._records_taken(new)])
        for earlier in (uses[number] for number in numbers[numbers >= 0].tolist()):
            if (key := self._key_of_two_samples(new, earlier)) is not None:
                yield earlier, key

    def _records_taken(self, use: JoinUse) -> NDArray[np.intp]:
        places = use.join.places(hashes_to_match(use.source, use.join, self._cache))
        return places[places >= 0]

    def _key_of_two_samples(self, one: JoinUse, other: JoinUse) -> str | None:
        if (_identity(one.source), one.source.revision()) == (_identity(other.source), other.source.revision()):
            return None
        own, others = (hashes_to_match(use.source, use.join, self._cache) for use in (one, other))
        hashes, ids, other_ids = np.intersect1d(own, others, return_indices=True)
        served = np.flatnonzero(one.join.matches(hashes) > 0)
        compared = served[spread(len(served), _SAMPLES_COMPARED)]
        for sample, namesake in zip(
            one.source.read(ids[compared]), other.source.read(other_ids[compared]), strict=True
        ):
            if isinstance(sample, Sample) and isinstance(namesake, Sample) and _content(sample) != _content(namesake):
                return sample.key
        return None


def _joined_data(join: JoinedData) -> object:
    return tuple(map(_identity, join.sources)), join.key


def _identity(source: Source) -> tuple[object, ...]:
    return source.origin, source.fingerprints.names, source.contents.file_root


def _content(sample: Sample) -> bytes:
    """Return a sample's largest image or array, since different samples may well have equal masks."""
    files = [data for name, data in sample.fields.items() if is_media_field(name)]
    return max(files or sample.fields.values(), key=len, default=b"")
