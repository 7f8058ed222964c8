"""The two kinds of training data: with counts, and streamed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.sampled import sampled_values
from wdsmodule.dataset.selection import has_known_keys, is_kept
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.dataset.surveys import MOST_HELD_SAMPLES
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import Source
from wdsmodule.hashing import digest_of
from wdsmodule.loading.builders import BatchBuilder, IndexedBuilder, StreamBuilder
from wdsmodule.loading.loader import FinishedSamples
from wdsmodule.loading.render import Rendering
from wdsmodule.loading.resume import Position
from wdsmodule.loading.stream_ledger import StreamLedger
from wdsmodule.sample import Sample
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.factory import (
    ENDLESS,
    ScheduleSettings,
    bucket_schedule,
    queued_schedule,
    sequence_schedule,
    stream_schedule,
)
from wdsmodule.sampling.order import ShuffleLayout, choose_layout
from wdsmodule.sampling.queued_schedule import BucketedSources, QueueLayout
from wdsmodule.sampling.samplers import Sampler
from wdsmodule.sampling.schedule import Ranks, Task
from wdsmodule.sampling.training import TrainSchedule


def _first_files_digest(sources: Sequence[Source]) -> str:
    """Folders with the same file names have the same fingerprints. Their first files tell them apart."""
    folders = [source for source in sources if source.contents.file_root and len(source)]
    samples = [sample for folder in folders for sample in folder.read(np.zeros(1, np.int64))]
    contents = [data for sample in samples if isinstance(sample, Sample) for data in sample.fields.values()]
    return xxhash.xxh3_64_hexdigest(b"".join(contents))


class IndexedData:
    """One data set for each weighted source, or a single one."""

    def __init__(self, sources: Sequence[Dataset], buckets: Buckets | None, sampler: Sampler | None) -> None:
        self.dataset = Dataset([part for source in sources for part in source.parts])
        self._sources = sources
        self._buckets = buckets
        self._sampled = None if sampler is None else sampled_values(self.dataset, sampler)
        self._layouts: dict[object, list[ShuffleLayout]] = {}
        self._queue_layouts: dict[object, QueueLayout] = {}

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
        return len(self.dataset) if self._buckets is None else int(self._buckets.sizes.max())

    @cached_property
    def _room_for_each(self) -> int:
        """The bytes of the cache that each source's shards may take."""
        extent = self.dataset.extent
        sharers = 1 if extent.fits_cache else sum(bool(source.staged_blocks) for source in self._sources)
        return extent.cache_limit // sharers

    def layouts(self, window: int | None, ranks: Ranks) -> list[ShuffleLayout]:
        if (window, ranks.nodes) not in self._layouts:
            layouts = [
                choose_layout(source.extent, window, ranks.nodes, self._room_for_each) for source in self._sources
            ]
            self._layouts[window, ranks.nodes] = layouts
        return self._layouts[window, ranks.nodes]

    def queue_layout(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> QueueLayout | None:
        """Return None without buckets, and for those that are shuffled over all of one source."""
        window = settings.ordering.shuffle_window
        is_held = self.dataset.extent.fits_cache and len(self.dataset) <= MOST_HELD_SAMPLES
        if self._buckets is None or (is_held and not settings.weights and not window):
            return None
        if window and not any(layout.by_shard for layout in layouts):
            raise ConfigError(
                "aspect_buckets draws from all local data at once, so shuffle_window cannot hold. Unset one."
            )
        bucketed = self._bucketed(self._buckets, settings)
        key = bucketed.period, bucketed.weights, bucketed.global_batch, bucketed.seed, *layouts
        if key not in self._queue_layouts:
            self._queue_layouts[key] = bucketed.layout(layouts, self._room_for_each)
        return self._queue_layouts[key]

    def _bucketed(self, buckets: Buckets, settings: ScheduleSettings) -> BucketedSources:
        extents, size = [source.extent for source in self._sources], settings.ordering.train_size
        return BucketedSources(buckets, extents, settings.weights, size, settings.global_batch, settings.seed)

    def schedule(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> TrainSchedule:
        extent = self.dataset.extent
        if self._buckets is not None and settings.queues is not None:
            return queued_schedule(settings, self._bucketed(self._buckets, settings), settings.queues, layouts)
        if self._buckets is not None:
            return bucket_schedule(settings, extent, self._buckets, layouts)
        return sequence_schedule(settings, extent, [source.extent for source in self._sources], layouts, self._sampled)

    def builder(self, schedule: TrainSchedule, rendering: Rendering, first: Task, position: Position) -> BatchBuilder:
        return IndexedBuilder(self.dataset, schedule, rendering)

    def samples(self, rendering: Rendering) -> FinishedSamples:
        keys = rendering.config.selection.exclude
        if not keys or not has_known_keys(self.dataset.parts):
            return FinishedSamples(self.dataset, rendering, self._buckets)
        keep = is_kept(self.dataset, keys)
        buckets = self._buckets and self._buckets.where(keep)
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

    def queue_layout(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> None:
        return None

    def schedule(self, settings: ScheduleSettings, layouts: Sequence[ShuffleLayout]) -> TrainSchedule:
        return stream_schedule(settings, self._streams[0].origin)

    def builder(self, schedule: TrainSchedule, rendering: Rendering, first: Task, position: Position) -> BatchBuilder:
        order = digest_of(self.description()["data"], schedule.batches.seed)
        if position.streams is None or position.streams.order != order:
            position.streams = StreamLedger.new(order, first.epoch, first.step)
        return StreamBuilder(self._streams, schedule, rendering, position.streams.start())

    def samples(self, rendering: Rendering) -> None:
        return None


TrainingData = IndexedData | StreamedData
