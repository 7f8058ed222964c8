"""What a worker does with a task: it builds a batch, from the ids of indexed data or from streams."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from torch.utils.data import get_worker_info

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.losses import VERIFY
from wdsmodule.dataset.stream import ExampleStream, Streamed
from wdsmodule.dataset.stream_progress import Spot
from wdsmodule.errors import SampleError
from wdsmodule.forking import cached_property
from wdsmodule.hashing import seed_of
from wdsmodule.kinds.images import Array
from wdsmodule.kinds.kind import SampleContext
from wdsmodule.loading.batch import Batch, SampleRecord
from wdsmodule.loading.collate import Collator
from wdsmodule.loading.cutters import DatasetEntryPoints, cutters_for
from wdsmodule.loading.prefetch import Lookahead
from wdsmodule.loading.render import Rendering, Row
from wdsmodule.loading.shared_memory import Slot
from wdsmodule.loading.stream_ledger import StreamStart
from wdsmodule.sample import BadSample, Shape
from wdsmodule.sampling.schedule import Schedule, Task
from wdsmodule.sampling.training import TrainSchedule
from wdsmodule.schema.columns import Example
from wdsmodule.transforms.compiled import JPEG_KERNELS

_STREAM_BUFFER = 1000
_BAD_IN_A_ROW = 10_000


def _worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def _is_excluded(example: Example | BadSample, rendering: Rendering) -> bool:
    key = example.key if isinstance(example, BadSample) else example.sample.key
    return key in rendering.config.selection.exclude


def _no_good_sample_error(first: BadSample | None) -> SampleError:
    if first is None:
        return SampleError(
            "No sample can be found to train on in the place of an excluded one. "
            "Exclude fewer, or leave out a whole bucket or source with train_filter or train_dir."
        )
    return SampleError(
        f"No good sample can be found to train on. The first bad one: {first}. "
        f"Check image_key and target_key, or mend the data; {VERIFY}."
    )


class IndexedBuilder:
    def __init__(
        self, dataset: Dataset, schedule: Schedule, rendering: Rendering, *, keeps_records: bool = False
    ) -> None:
        self.schedule = schedule
        self._keeps_records = keeps_records
        self._dataset = dataset
        self.rendering = rendering
        self._lookahead: Lookahead | None = None
        self._cutters = cutters_for(dataset, rendering, schedule.shapes)

    def load_kernels(self) -> None:
        has_jpegs = any(column.has_jpegs for schema in self._dataset.schemas for column in schema.columns)
        cuts_jpegs = has_jpegs and any(isinstance(cutter, DatasetEntryPoints) for cutter in self._cutters.values())
        if not self._dataset.holds_arrays:
            self.rendering.load_kernels(JPEG_KERNELS if cuts_jpegs else ())

    @cached_property
    def _excludes(self) -> bool:
        return bool(self.rendering.config.selection.exclude)

    def build(self, task: Task, slot: Slot | None) -> Batch:
        worker, workers = _worker_and_count()
        if worker == 0 and self._dataset.staged_blocks:
            self._lookahead = self._lookahead or Lookahead(
                self._dataset, self.schedule, reserves=self.rendering.training
            )
            self._lookahead.advance(task, workers)
        step = self.schedule.step(task)
        collator = Collator(self.rendering, slot, self.schedule.batch_size)
        bad, bad_ids, records = [], [], []
        last_good = None
        ids, examples = step.ids.tolist(), self._dataset.read(step.ids, step.seeds)
        wanted: Sequence[object] = examples
        if self._excludes:
            wanted = [None if _is_excluded(example, self.rendering) else example for example in examples]
        begun = self.rendering.begun(wanted, step.shape, step.seeds, self._cutters, ids)
        for place, (number, example) in enumerate(zip(ids, examples, strict=True)):
            row = self._row(number, example, step.shape, step.seeds[place], begun.pop(place, None))
            if not isinstance(row, Row):
                if row is not None:
                    bad.append(row)
                    bad_ids.append(number)
                stand_ins = self.schedule.stand_ins(task, place)
                if stand_ins is None:
                    continue
                number, row = self._stand_in(stand_ins, row, step.shape, step.seeds[place])
            if self._keeps_records:
                target = example.target.value if isinstance(example, Example) and example.target.field else None
                records.append(SampleRecord(number, row.key, target, row.geometry))
            collator.add(row)
            last_good = number, example, step.shape, step.seeds[place]
        # SampleWriter stores each row that it gets.
        if self.rendering.pads and last_good and not self._keeps_records:
            while len(collator.rows) < self.schedule.batch_size and isinstance(row := self._row(*last_good), Row):
                collator.add(replace(row, is_padding=True))
        batch = collator.batch(step.mix_seed)
        batch.bad, batch.bad_ids, batch.records = bad, bad_ids, records
        return batch

    def _row(
        self, number: int, example: Example | BadSample, shape: Shape, seed: int, begun: SampleContext | None = None
    ) -> Row | BadSample | None:
        """Return None for a sample that the user has excluded."""
        if self._excludes and begun is None and _is_excluded(example, self.rendering):
            return None
        return self.rendering.row(example, shape, seed, self._cutters, number, begun)

    def _stand_in(self, candidates: Iterator[int], bad: BadSample | None, shape: Shape, seed: int) -> tuple[int, Row]:
        for number in candidates:
            row = self._row(number, self._dataset.read(np.array([number]), [seed])[0], shape, seed)
            if isinstance(row, Row):
                return number, row
        raise _no_good_sample_error(bad)

    def close(self) -> None:
        if self._lookahead:
            self._lookahead.stop()
        self._lookahead = None


class StreamBuilder:
    """Each worker reads on in its share of the streams, whatever epoch a task belongs to."""

    def __init__(
        self, streams: Sequence[ExampleStream], schedule: TrainSchedule, rendering: Rendering, start: StreamStart
    ) -> None:
        self.schedule = schedule
        self._streams = streams
        self.rendering = rendering
        weights = np.array(rendering.config.paths.train_weights or [1.0])
        self._shares = weights / weights.sum()
        self._seed = seed_of(schedule.batches.seed, *start.began)
        self._start = start
        self._taken = np.zeros(len(streams))
        self._open: list[Generator[Streamed, None, None]] = []

    def load_kernels(self) -> None:
        if not all(isinstance(schema.image.kind, Array) for schema in self.rendering.schemas):
            self.rendering.load_kernels()

    def build(self, task: Task, slot: Slot | None) -> Batch:
        self._open = self._open or self._open_streams()
        step = self.schedule.step(task)
        collator = Collator(self.rendering, slot, self.schedule.batch_size)
        bad: list[BadSample] = []
        spots: list[Spot] = []
        for seed in step.seeds:
            collator.add(self._next_good(self._open[self._most_behind()], step.shape, seed, bad, spots))
        batch = collator.batch(step.mix_seed)
        batch.bad, batch.spots = list(dict.fromkeys(bad)), spots
        return batch

    def _open_streams(self) -> list[Generator[Streamed, None, None]]:
        worker, workers = _worker_and_count()
        ranks = self.schedule.batches.ranks
        return [
            stream.examples(
                number=number,
                seed=seed_of(self._seed, number),
                reader=ranks.rank * workers + worker,
                readers=ranks.size * workers,
                buffer=self.rendering.config.ordering.shuffle_window or _STREAM_BUFFER,
                shared_out=self._start.shared_out,
                delivered=self._start.delivered,
            )
            for number, stream in enumerate(self._streams)
        ]

    def _most_behind(self) -> int:
        """Give a turn to the stream that is furthest below its share."""
        if len(self._streams) == 1:
            return 0
        stream = int(np.argmax(self._shares * (self._taken.sum() + 1) - self._taken))
        self._taken[stream] += 1
        return stream

    def _next_good(
        self, examples: Iterator[Streamed], shape: Shape, seed: int, bad: list[BadSample], spots: list[Spot]
    ) -> Row:
        for example, spot in islice(examples, _BAD_IN_A_ROW):
            spots.append(spot)
            if _is_excluded(example, self.rendering):
                continue
            row = self.rendering.row(example, shape, seed)
            if isinstance(row, Row):
                return row
            bad.append(row)
        raise _no_good_sample_error(bad[0] if bad else None)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


BatchBuilder = IndexedBuilder | StreamBuilder
