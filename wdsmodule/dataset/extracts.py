"""The few samples that evaluation takes from each of many remote shards, cached so that each shard is fetched once."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.formats.source import Source, Wanted, everything
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import Ids, locate, read_by_block, starts_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import KEPT, Draft, Protected
from wdsmodule.storage.records import Damaged, Records, Rows
from wdsmodule.storage.sharing import turn_at

_MOST_SHARE_OF_CACHE = 0.55


def with_extracts(dataset: Dataset, ids: Callable[[], Ids]) -> Dataset:
    """Return the same samples. If their shards do not fit the cache but `ids()` do, they are read from extracts."""
    limit = dataset.cache.bounded.limit
    if sum(block.cache_bytes for block in dataset.staged_blocks) <= limit / 2:
        return dataset
    part_numbers, within = locate(starts_of([len(part) for part in dataset.parts]), np.sort(ids()))
    parts, extract_bytes, shard_bytes = [], 0, 0
    for number, part in enumerate(dataset.parts):
        if part.source.storage.staged:
            extracts = _ExtractedSource(part, part.source_ids(within[part_numbers == number]))
            shard_bytes += part.source.storage.cache_bytes
            extract_bytes += extracts.storage.cache_bytes
            part = replace(part, source=extracts)
        parts.append(part)
    is_worthwhile = shard_bytes > limit and extract_bytes <= _MOST_SHARE_OF_CACHE * limit
    return Dataset(parts) if is_worthwhile else dataset


@dataclass
class _Extract:
    """The chosen samples of one block."""

    part: Part
    ids: Ids
    name: str
    cache_bytes: int

    def prefetch(self, protected: Protected) -> None:
        """Do nothing. An extract is made only when it is read, since making it needs room for its whole shard."""

    def read(self, ids: Ids, wanted: Wanted) -> list[Sample | BadSample]:
        store = self.part.cache.bounded
        places = np.searchsorted(self.ids, ids).tolist()
        with turn_at(store.directory / f"{digest_of(self.name)}.turn"):  # one worker fetches the shard for all
            with suppress(Damaged, OSError), store.reading(self.name) as file:
                if file is not None:
                    records = Records.load(file.read_at, os.fstat(file.descriptor).st_size)
                    return list(map(_unpacked, records.read(file.read_at, places)))
            store.discard(self.name)
            samples = self.part.source.read(self.ids, wanted)
            # A sample may be bad only for the moment, so an extract that has one is not cached.
            if all(isinstance(sample, Sample) for sample in samples):
                store.fill(self.name, self.cache_bytes, partial(_write, samples), self.part.source.origin)
        return [replace(samples[place]) for place in places]


def _write(samples: list[Any], draft: Draft) -> None:
    def rows() -> Rows:
        for sample in samples:
            sizes = {name: len(data) for name, data in sample.fields.items()}
            head = json.dumps([sample.origin, sample.key, sizes]).encode()
            yield b"".join([head, b"\n", *sample.fields.values()])
        return {}

    Records.write(rows(), draft.write)


def _unpacked(row: bytes) -> Sample:
    stream = io.BytesIO(row)
    origin, key, sizes = json.loads(stream.readline())
    return Sample(origin, key, {name: stream.read(size) for name, size in sizes.items()})


class _ExtractedSource(Source):
    """Stands for a part's source, and keeps `ids` with the fields that its schema and joins need."""

    def __init__(self, part: Part, ids: Ids) -> None:
        source = part.source
        self.origin = source.origin
        self.block_sizes = source.block_sizes
        self.fingerprints = source.fingerprints
        self.contents = source.contents
        self._source = source
        self._starts = starts_of(source.block_sizes)
        meaning = key_of(part.revision(), part.schema)
        chosen_of_blocks = np.split(ids, np.searchsorted(ids, self._starts[1:-1]))
        self._extracts: list[_Extract | None] = []
        for shard, size, chosen in zip(source.storage.staged, source.block_sizes, chosen_of_blocks, strict=True):
            if shard is None or not len(chosen):
                self._extracts.append(None)
                continue
            name = digest_of("extract", shard.name, chosen.tolist(), meaning) + KEPT
            self._extracts.append(_Extract(part, chosen, name, int(shard.cache_bytes * len(chosen) // size)))
        self.storage = replace(source.storage, staged=self._extracts)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        def read_block(block: int, numbers: list[int]) -> list[Sample | BadSample]:
            block_ids = self._starts[block] + np.array(numbers)
            extract = self._extracts[block]
            if extract is not None and np.isin(block_ids, extract.ids).all():
                return extract.read(block_ids, wanted)
            return self._source.read(block_ids, wanted)

        return read_by_block(self._starts, ids, read_block)

    def revision(self, *, of_images: bool = False) -> str:
        return self._source.revision(of_images=of_images)
