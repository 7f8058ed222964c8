"""What a worker does with a task: the one way from ids to a batch, and its counterpart for streams."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from wdsmodule.dataset.dataset import Dataset, Example
from wdsmodule.dataset.stream import ShardStream
from wdsmodule.errors import SampleError
from wdsmodule.formats.tar.staged import StagedShard
from wdsmodule.hashing import Purpose, hashed, seed_of
from wdsmodule.loading.bad_samples import VERIFY
from wdsmodule.loading.batch import Batch, Collator
from wdsmodule.loading.decoded_cache import DecodedCache
from wdsmodule.loading.prefetch import Prefetcher
from wdsmodule.loading.rendering import Rendering, Row
from wdsmodule.sample import BadSample, Shape
from wdsmodule.sampling.schedules import EvalPlan, IndexedPlan, Task, TrainPlan

Memory = NDArray[np.uint8] | None

_STREAM_BUFFER = 1000
_BAD_IN_A_ROW = 10_000
_LOOKAHEAD_GROWTH = 16  # steps added with each batch, so that the first one does not wait for the whole horizon


def _worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def _nothing_good(first: BadSample) -> SampleError:
    return SampleError(
        f"No good sample can be found to train on. The first bad one: {first}. "
        f"Check image_key and target_key, or mend the data; {VERIFY}."
    )


class Lookahead:
    """Tells a prefetcher which shards the coming steps read. It lives in a worker, whose threads no fork copies."""

    def __init__(self, dataset: Dataset, plan: IndexedPlan) -> None:
        self._dataset, self._plan = dataset, plan
        self._prefetcher = Prefetcher(dataset.staged_shards[0].options.cache.bounded)
        self._steps: deque[tuple[Task, list[StagedShard]]] = deque()

    def advance(self, task: Task, workers: int) -> None:
        steps = self._steps
        if steps and not (steps[0][0].epoch == task.epoch and steps[0][0].step <= task.step <= steps[-1][0].step + 1):
            steps.clear()
        while steps and steps[0][0].step < task.step - workers + 1:  # other workers may still be at the later ones
            steps.popleft()
        start = steps[-1][0].step + 1 if steps else task.step
        horizon = task.step + self._plan.window_steps + 2 * workers + 1
        for step in range(start, min(start + _LOOKAHEAD_GROWTH * workers, horizon, task.stop)):
            coming = Task(task.epoch, step, task.stop)
            steps.append((coming, list(self._dataset.shards_for(self._plan.ids(coming)))))
        self._prefetcher.want(shard for _, shards in steps for shard in shards)

    def stop(self) -> None:
        self._prefetcher.want(())


class IndexedMaker:
    def __init__(self, dataset: Dataset, plan: IndexedPlan, rendering: Rendering, decoded: DecodedCache | None) -> None:
        self.dataset, self.plan, self.rendering, self.decoded = dataset, plan, rendering, decoded
        self._staged = bool(dataset.staged_shards)
        self._lookahead: Lookahead | None = None

    def make(self, task: Task, memory: Memory) -> Batch:
        plan, (worker, workers) = self.plan, _worker()
        if self._staged and worker == 0:
            self._lookahead = self._lookahead or Lookahead(self.dataset, plan)
            self._lookahead.advance(task, workers)
        ids, shape = plan.ids(task), plan.shape(task)
        seeds = hashed(Purpose.AUGMENT, ids).tolist() if isinstance(plan, EvalPlan) else plan.pace.seeds(task)
        collator, bad = Collator(self.rendering, memory), []
        for place, (number, example) in enumerate(zip(ids.tolist(), self.dataset.read(ids), strict=True)):
            row = self._row(number, example, shape, seeds[place])
            if isinstance(row, BadSample):
                bad.append(row)
                if isinstance(plan, EvalPlan):
                    continue
                row = self._stand_in(plan.stand_ins(task, place), row, shape, seeds[place])
            collator.add(row)
        batch = collator.batch(0 if isinstance(plan, EvalPlan) else plan.pace.mix_seed(task))
        batch.bad = bad
        return batch

    def _row(self, number: int, example: Example | BadSample, shape: Shape, seed: int) -> Row | BadSample:
        return self.rendering.row(example, shape, seed, (self.decoded, number) if self.decoded else None)

    def _stand_in(self, candidates: Iterator[int], bad: BadSample, shape: Shape, seed: int) -> Row:
        for number in candidates:
            row = self._row(number, self.dataset.read(np.array([number]))[0], shape, seed)
            if isinstance(row, Row):
                return row
        raise _nothing_good(bad)

    def close(self) -> None:
        if self._lookahead:
            self._lookahead.stop()
        self._lookahead = None


class StreamMaker:
    """Each worker reads on in its own streams, whatever epoch a task belongs to."""

    def __init__(
        self,
        streams: Sequence[ShardStream],
        weights: Sequence[float] | None,
        buffer: int | None,
        plan: TrainPlan,
        rendering: Rendering,
        start: Task,
    ) -> None:
        self.streams, self.plan, self.rendering = streams, plan, rendering
        self._shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._buffer = buffer or _STREAM_BUFFER
        self._seed = seed_of(plan.pace.seed, start.epoch, start.step)  # a resumed run does not replay the start
        self._taken = np.zeros(len(streams))
        self._open: list[Any] = []

    def make(self, task: Task, memory: Memory) -> Batch:
        if not self._open:
            (worker, workers), ranks = _worker(), self.plan.pace.ranks
            reader, readers = ranks.rank * workers + worker, ranks.size * workers
            self._open = [
                stream.examples(seed=seed_of(self._seed, number), reader=reader, readers=readers, buffer=self._buffer)
                for number, stream in enumerate(self.streams)
            ]
        collator, bad = Collator(self.rendering, memory), []
        for seed in self.plan.pace.seeds(task):
            source = int(np.argmax(self._shares * (self._taken.sum() + 1) - self._taken)) if len(self._open) > 1 else 0
            self._taken[source] += 1
            for _ in range(_BAD_IN_A_ROW):
                row = self.rendering.row(next(self._open[source]), self.plan.shapes[0], seed)
                if isinstance(row, Row):
                    collator.add(row)
                    break
                bad.append(row)
            else:
                raise _nothing_good(bad[0])
        batch = collator.batch(self.plan.pace.mix_seed(task))
        batch.bad = list(dict.fromkeys(bad))
        return batch

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


Maker = IndexedMaker | StreamMaker
