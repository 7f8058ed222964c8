"""The schedules of training, also after its batch size, data or weights were changed in mid-run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from wdsmodule.hashing import Groups, Purpose, hashed, permute, seed_of
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.sample import Shape
from wdsmodule.sampling.order import Draws
from wdsmodule.sampling.schedule import Pacing, Ranks, Schedule, Step, Task

_NEARBY_BATCHES = 4
_STAND_IN_TRIES = 1024


@dataclass(frozen=True)
class GlobalBatches:
    """What every kind of training shares: ranks stride over the positions of a global batch."""

    seed: int
    ranks: Ranks
    batch_size: int  # this rank's
    steps: int
    shift: int = 0
    group_size: int = 1  # ranks stride over runs of this many positions

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks.size

    def positions(self, step: int) -> Ids:
        start = step * self.global_batch + self.shift
        runs = np.arange(self.ranks.first_position, self.global_batch // self.group_size, self.ranks.size)
        return (start + runs[:, None] * self.group_size + np.arange(self.group_size)).ravel()

    def seeds(self, task: Task) -> list[int]:
        return hashed(self.seed, Purpose.AUGMENT, task.epoch, self.positions(task.step)).tolist()

    def mix_seed(self, task: Task) -> int:
        return seed_of(self.seed, Purpose.MIX, task.epoch, task.step, self.ranks.first_position)

    def candidates(self, task: Task, row: int, among: int) -> Ids:
        """Return places to look for a bad sample's stand-in. They depend on its position alone."""
        key = seed_of(self.seed, Purpose.STAND_IN, task.epoch, int(self.positions(task.step)[row]))
        return permute(np.arange(min(among, _STAND_IN_TRIES)), among, key)


class TrainSchedule(Schedule):
    """The seeds and shape of each step, which is all that a stream needs. Subclasses add the ids of indexed data."""

    def __init__(self, batches: GlobalBatches, shapes: Sequence[Shape], pacing: Pacing) -> None:
        self.batches = batches
        self.steps = batches.steps
        self.batch_size = batches.batch_size
        self.shapes = shapes
        self.pacing = pacing

    def ids(self, task: Task) -> Ids:
        return np.empty(0, np.int64)

    def shape(self, task: Task) -> Shape:
        return self.shapes[0]

    def step(self, task: Task) -> Step:
        return Step(self.ids(task), self.batches.seeds(task), self.shape(task), self.batches.mix_seed(task))

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        return iter(())

    def next_epoch(self, epoch: int) -> int:
        return epoch + 1


@dataclass(frozen=True)
class Epochs:
    """How epochs are cut from an endless sequence of draws."""

    length: int  # positions in an epoch; padding beyond them repeats the epoch's start
    stride: int  # draws from one epoch's start to the next
    repeats: int = 1
    lanes: int = 1
    nearby: bool = False  # stand-ins should come from shards that are at hand
    first: int = 0  # the draw with which epoch 0 would begin


class SequenceSchedule(TrainSchedule):
    def __init__(self, batches: GlobalBatches, shape: Shape, pacing: Pacing, *, draws: Draws, epochs: Epochs) -> None:
        super().__init__(batches, [shape], pacing)
        self.draws = draws
        self.epochs = epochs

    def _draws_at(self, epoch: int, positions: Ids) -> Ids:
        epochs = self.epochs
        row, lane = np.divmod(positions % epochs.length, epochs.lanes)
        return epochs.first + epoch * epochs.stride + row // epochs.repeats * epochs.lanes + lane

    def _ids_at(self, epoch: int, positions: Ids) -> Ids:
        return self.draws.ids(self._draws_at(epoch, positions))

    def ids(self, task: Task) -> Ids:
        return self._ids_at(task.epoch, self.batches.positions(task.step))

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        batches, lanes = self.batches, self.epochs.lanes
        draw = self._draws_at(task.epoch, batches.positions(task.step))[row]
        yield from self.draws.stand_ins(int(draw), _STAND_IN_TRIES)
        if self.epochs.nearby:
            steps = min(task.step + 1, _NEARBY_BATCHES)
            lane = int(batches.positions(task.step)[row]) % lanes
            first = (task.step + 1 - steps) * batches.global_batch + lane
            rows = batches.candidates(task, row, max(1, steps * batches.global_batch // lanes))
            yield from self._ids_at(task.epoch, first + rows * lanes).tolist()
        yield from self._ids_at(task.epoch, batches.candidates(task, row, self.epochs.length)).tolist()


class BucketSchedule(TrainSchedule):
    """Each global batch comes from one bucket. A pass takes the buckets' batches in a shuffled order."""

    def __init__(
        self, batches: GlobalBatches, shapes: Sequence[Shape], pacing: Pacing, *, groups: Groups, steps_of_groups: Ids
    ) -> None:
        super().__init__(batches, [shapes[name] for name in groups.names], pacing)
        self.groups = groups
        self._batch_starts = starts_of(steps_of_groups)

    def _turn(self, task: Task) -> tuple[int, Ids, Ids]:
        """Return the pass, the bucket, and which of its batches this is."""
        total = int(self._batch_starts[-1])
        number, place = divmod(task.epoch * self.steps + task.step, total)
        shuffled = permute(place, total, seed_of(self.batches.seed, Purpose.TURN, number))
        return number, *locate(self._batch_starts, shuffled)

    def shape(self, task: Task) -> Shape:
        return self.shapes[int(self._turn(task)[1][0])]

    def ids(self, task: Task) -> Ids:
        number, group, batch = self._turn(task)
        return self.groups.shuffled(group, self.batches.positions(int(batch[0])), seed_of(self.batches.seed, number))

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        (group,) = self._turn(task)[1]
        places = self.groups.starts[group] + self.batches.candidates(task, row, int(self.groups.sizes[group]))
        yield from self.groups.members[places].tolist()


@dataclass(frozen=True)
class ResumePlan:
    """How training goes on after a resume with another batch size, other data or other weights.

    A checkpoint keeps the plan under the key "course", so its fields are a stored format. The lists have an entry for
    each source.
    """

    epoch: int = -1  # in which the change was made
    step: int = 0  # the first after the change, counted back from the end, since the epoch keeps its full step count
    offsets: list[int] = field(default_factory=list)  # added to the draws of later epochs
    numbers: list[int | None] = field(default_factory=list)  # that seed the shuffles; None is for a lone source
    # If only the batch size has changed, the epoch of the change goes on as it was cut:
    batch: int | None = None  # the global batch that the epoch was cut for
    shift: int = 0  # added to the epoch's positions
    offsets_then: list[int] = field(default_factory=list)  # added to the epoch's draws


class ChangedSchedule(TrainSchedule):
    """The `epoch` in which the batch size changed follows the schedule `interrupted`, and the others follow `later`."""

    def __init__(self, epoch: int, interrupted: TrainSchedule, later: TrainSchedule) -> None:
        super().__init__(later.batches, later.shapes, later.pacing)
        self._epoch = epoch
        self._interrupted = interrupted
        self._later = later

    def _schedule_of(self, task: Task) -> TrainSchedule:
        return self._interrupted if task.epoch == self._epoch else self._later

    def ids(self, task: Task) -> Ids:
        return self._schedule_of(task).ids(task)

    def step(self, task: Task) -> Step:
        return self._schedule_of(task).step(task)

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        return self._schedule_of(task).stand_ins(task, row)
