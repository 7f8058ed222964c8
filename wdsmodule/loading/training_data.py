"""The two kinds of training data: with counts, and streamed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import all_labels, has_known_keys, is_kept
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import Source
from wdsmodule.hashing import digest_of
from wdsmodule.loading.builders import BatchBuilder, IndexedBuilder, StreamBuilder
from wdsmodule.loading.loader import FinishedSamples
from wdsmodule.loading.render import Rendering
from wdsmodule.sample import Sample
from wdsmodule.sampling.factory import ENDLESS, ScheduleSettings, bucket_schedule, sequence_schedule, stream_schedule
from wdsmodule.sampling.order import ShuffleLayout, choose_layout
from wdsmodule.sampling.schedule import Buckets, Ranks, Task
from wdsmodule.sampling.training import TrainSchedule


def _first_files_digest(sources: Sequence[Source]) -> str:
    """Folders with the same file names have the same fingerprints. Their first files tell them apart."""
    folders = [source for source in sources if source.contents.file_root and len(source)]
    samples = [sample for folder in folders for sample in folder.read(np.zeros(1, np.int64))]
    contents = [data for sample in samples if isinstance(sample, Sample) for data in sample.fields.values()]
    return xxhash.xxh3_64_hexdigest(b"".join(contents))


class IndexedData:
    """One data set for each weighted source, or a single one."""

    def __init__(self, sources: Sequence[Dataset], buckets: Buckets | None) -> None:
        self.dataset = Dataset([part for source in sources for part in source.parts])
        self._sources = sources
        self._buckets = buckets

    def description(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data."""
        sources = [
            {**source.description, "first": first}
            for source, first in zip(self._sources, self._first_file_digests, strict=True)
        ]
        buckets = self._buckets and self._buckets.digest
        return {**self.dataset.description, "buckets": buckets, "sources": sources, "joined": self._joins_digest}

    @cached_property
    def _first_file_digests(self) -> list[str]:
        return [_first_files_digest([part.source for part in source.filled_parts[:1]]) for source in self._sources]

    @cached_property
    def _joins_digest(self) -> str:
        sources = [source for part in self.dataset.parts for join in part.joins for source in join.sources]
        fingerprints = [(source.fingerprints.names, source.fingerprints.content) for source in sources]
        return digest_of(fingerprints, _first_files_digest(sources))

    def largest_batch(self) -> int:
        return len(self.dataset) if self._buckets is None else int(np.bincount(self._buckets.of_id).max())

    def layouts(self, window: int | None, ranks: Ranks) -> list[ShuffleLayout]:
        room = self.dataset.extent.cache_limit
        if sum(self.dataset.extent.staged_bytes) > room:
            room //= sum(bool(source.staged_blocks) for source in self._sources)
        return [choose_layout(source.extent, window, ranks.nodes, room) for source in self._sources]

    def schedule(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> TrainSchedule:
        extent, labels = self.dataset.extent, None
        if self._buckets is not None:
            return bucket_schedule(settings, extent, self._buckets, layouts)
        if settings.ordering.balance_classes:
            extent.require_random_access("balance_classes")
            labels = all_labels(self.dataset)
        return sequence_schedule(settings, extent, [source.extent for source in self._sources], layouts, labels)

    def builder(self, schedule: TrainSchedule, rendering: Rendering, first: Task) -> BatchBuilder:
        return IndexedBuilder(self.dataset, schedule, rendering)

    def samples(self, rendering: Rendering) -> FinishedSamples:
        keys = rendering.config.selection.exclude
        if not keys or not has_known_keys(self.dataset.parts):
            return FinishedSamples(self.dataset, rendering, self._buckets)
        keep = is_kept(self.dataset, keys)
        buckets = self._buckets and replace(self._buckets, of_id=self._buckets.of_id[keep])
        return FinishedSamples(self.dataset.where(keep), rendering, buckets)


class StreamedData:
    """One stream for each weighted source, or a single one."""

    dataset = None

    def __init__(self, streams: Sequence[ExampleStream]) -> None:
        self._streams = streams

    def description(self) -> dict[str, Any]:
        names = [[file.location.name for file in stream.shards] for stream in self._streams]
        return {"samples": None, "data": digest_of("stream", names), "buckets": None}

    def largest_batch(self) -> int:
        return ENDLESS

    def layouts(self, window: int | None, ranks: Ranks) -> list[ShuffleLayout]:
        return []

    def schedule(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> TrainSchedule:
        return stream_schedule(settings, self._streams[0].origin)

    def builder(self, schedule: TrainSchedule, rendering: Rendering, first: Task) -> BatchBuilder:
        return StreamBuilder(self._streams, schedule, rendering, first)

    def samples(self, rendering: Rendering) -> None:
        return None


TrainingData = IndexedData | StreamedData
