"""Which samples make this rank's batch at each step. Pure arithmetic: every rank and worker computes its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wdsmodule.hashing import Groups, Purpose, hashed, permute, seed_of
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import Buckets, nearest
from wdsmodule.sampling.ranks import Ranks

_NEARBY_BATCHES = 4
_STAND_IN_TRIES = 1024


@dataclass(frozen=True)
class Task:
    """One batch to make. A pass ends before step `stop`."""

    epoch: int
    step: int
    stop: int
    span: tuple[int, int] | None = None  # replaces an evaluation step's places, once a sample has been borrowed


class Draws(Protocol):
    def ids(self, draws: Ids) -> Ids: ...


class Plan:
    steps: int
    batch_size: int  # the most samples in one of this rank's batches
    shapes: Sequence[Shape]
    window_steps: int = 0  # for how many steps a set of shards lasts
    looks_ahead: bool = True  # workers may start on the next pass, which remote data would pay for with downloads

    def shape(self, task: Task) -> Shape:
        return self.shapes[0]

    def next_epoch(self, epoch: int) -> int:
        return epoch

    def following(self, task: Task) -> Task | None:
        if task.step + 1 < task.stop:
            return replace(task, step=task.step + 1, span=None)
        return Task(self.next_epoch(task.epoch), 0, task.stop) if self.looks_ahead else None


@dataclass(frozen=True)
class Pace:
    """What every kind of training shares: ranks stride over the positions of a global batch."""

    seed: int
    ranks: Ranks
    batch_size: int  # this rank's
    steps: int

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks.size

    def positions(self, step: int) -> Ids:
        start = step * self.global_batch
        return np.arange(start + self.ranks.first_position, start + self.global_batch, self.ranks.size)

    def seeds(self, task: Task) -> list[int]:
        return hashed(self.seed, Purpose.AUGMENT, task.epoch, self.positions(task.step)).tolist()

    def mix_seed(self, task: Task) -> int:
        return seed_of(self.seed, Purpose.MIX, task.epoch, task.step, self.ranks.first_position)

    def candidates(self, task: Task, row: int, among: int) -> Ids:
        """Return places to look for a bad sample's stand-in. They depend on its position alone."""
        key = seed_of(self.seed, Purpose.STAND_IN, task.epoch, int(self.positions(task.step)[row]))
        return permute(np.arange(min(among, _STAND_IN_TRIES)), among, key)


class TrainPlan(Plan):
    """A stream needs no more than this; indexed data adds which ids stand at the positions."""

    def __init__(self, pace: Pace, shapes: Sequence[Shape]) -> None:
        self.pace = pace
        self.steps, self.batch_size, self.shapes = pace.steps, pace.batch_size, shapes

    def next_epoch(self, epoch: int) -> int:
        return epoch + 1


@dataclass(frozen=True)
class Epochs:
    """How epochs are cut from an endless sequence of draws."""

    length: int  # positions past it repeat the epoch's start
    stride: int  # draws from one epoch's start to the next
    repeats: int = 1
    lanes: int = 1
    nearby: bool = False  # stand-ins should come from shards that are at hand


class SequencePlan(TrainPlan):
    def __init__(self, pace: Pace, shape: Shape, draws: Draws, epochs: Epochs) -> None:
        super().__init__(pace, [shape])
        self.draws = draws
        self.epochs = epochs

    def _ids_at(self, epoch: int, positions: Ids) -> Ids:
        epochs = self.epochs
        row, lane = np.divmod(positions % epochs.length, epochs.lanes)
        return self.draws.ids(epoch * epochs.stride + row // epochs.repeats * epochs.lanes + lane)

    def ids(self, task: Task) -> Ids:
        return self._ids_at(task.epoch, self.pace.positions(task.step))

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        pace, lanes = self.pace, self.epochs.lanes
        if self.epochs.nearby:
            batches = min(task.step + 1, _NEARBY_BATCHES)
            first = (task.step + 1 - batches) * pace.global_batch + int(pace.positions(task.step)[row]) % lanes
            rows = pace.candidates(task, row, max(1, batches * pace.global_batch // lanes))
            yield from self._ids_at(task.epoch, first + rows * lanes).tolist()
        yield from self._ids_at(task.epoch, pace.candidates(task, row, self.epochs.length)).tolist()


class BucketPlan(TrainPlan):
    """Each global batch comes from one bucket. A pass takes the buckets' `batches` in a shuffled order."""

    def __init__(self, pace: Pace, shapes: Sequence[Shape], groups: Groups, batches: Ids) -> None:
        super().__init__(pace, [shapes[name] for name in groups.names])
        self.groups = groups
        self._batch_starts = starts_of(batches)

    def _turn(self, task: Task) -> tuple[int, Ids, Ids]:
        """Return the pass, the bucket, and which of its batches this is."""
        batches = int(self._batch_starts[-1])
        number, place = divmod(task.epoch * self.steps + task.step, batches)
        shuffled = permute(place, batches, seed_of(self.pace.seed, Purpose.TURN, number))
        return number, *locate(self._batch_starts, shuffled)

    def shape(self, task: Task) -> Shape:
        return self.shapes[int(self._turn(task)[1][0])]

    def ids(self, task: Task) -> Ids:
        number, group, batch = self._turn(task)
        return self.groups.shuffled(group, self.pace.positions(int(batch[0])), seed_of(self.pace.seed, number))

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        (group,) = self._turn(task)[1]
        places = self.groups.starts[group] + self.pace.candidates(task, row, int(self.groups.sizes[group]))
        yield from self.groups.members[places].tolist()


class EvalPlan(Plan):
    """Every sample once, in stored order, in the same number of steps on every rank.

    Each bucket (without buckets, there is one) is cut into `ranks * steps` pieces whose sizes differ by at most
    one. A node's pieces lie together, so that it downloads only its share.
    """

    def __init__(
        self, total: int, wanted: int, *, ranks: Ranks, batch_size: int, shape: Shape, buckets: Buckets | None
    ) -> None:
        self.total, self.wanted, self.ranks = total, wanted, ranks
        self.shapes, sizes = [shape], np.array([wanted])
        self._members: Ids | None = None
        if buckets is not None:
            groups = Groups(_merged(buckets.of_id[self._spread(np.arange(wanted))], buckets.shapes, ranks.size))
            self.shapes, sizes, self._members = (
                [buckets.shapes[name] for name in groups.names],
                groups.sizes,
                groups.members,
            )
        self._starts = starts_of(sizes)
        steps = np.minimum(-(-sizes // (ranks.size * batch_size)), sizes // ranks.size)
        self._step_starts = starts_of(steps)
        self.steps = int(steps.sum())
        self.batch_size = int((-(-sizes // (steps * ranks.size))).max())

    def _spread(self, places: Ids) -> Ids:
        if self.wanted == self.total:
            return places
        return ((2 * places.astype(object) + 1) * self.total // (2 * self.wanted)).astype(np.int64)

    def span(self, step: int) -> tuple[int, int]:
        group = int(np.searchsorted(self._step_starts, step, side="right")) - 1
        first_step, next_step = self._step_starts[group : group + 2].tolist()
        start, end = self._starts[group : group + 2].tolist()
        node, local_rank = divmod(self.ranks.rank, self.ranks.per_node)
        piece = (node * (next_step - first_step) + step - first_step) * self.ranks.per_node + local_rank
        size, larger = divmod(end - start, (next_step - first_step) * self.ranks.size)
        return start + piece * size + min(piece, larger), start + (piece + 1) * size + min(piece + 1, larger)

    def shape(self, task: Task) -> Shape:
        return self.shapes[int(np.searchsorted(self._starts, (task.span or self.span(task.step))[0], side="right")) - 1]

    def ids(self, task: Task) -> Ids:
        places = np.arange(*(task.span or self.span(task.step)))
        return self._spread(places if self._members is None else self._members[places])


def _merged(buckets: NDArray[np.int16], shapes: Sequence[Shape], ranks: int) -> NDArray[np.int16]:
    """Move each bucket that has fewer samples than there are ranks into the one of nearest ratio."""
    while True:
        names, sizes = np.unique(buckets, return_counts=True)
        if sizes.min() >= ranks:
            return buckets
        small = names[sizes.argmin()]
        others = names[names != small]
        ratio = np.log(shapes[small][0] / shapes[small][1])
        buckets = np.where(buckets == small, others[nearest(ratio, [shapes[name] for name in others])], buckets)


IndexedPlan = SequencePlan | BucketPlan | EvalPlan
