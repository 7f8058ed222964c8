"""What every schedule answers: the ids, seeds and shape of each of this rank's steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from wdsmodule.ids import Ids
from wdsmodule.sample import Shape


@dataclass(frozen=True)
class Ranks:
    """A process's place among the data-parallel ranks."""

    rank: int = 0
    size: int = 1
    nodes: int = 1

    @classmethod
    def of(cls, rank: int, size: int, nodes: int) -> Ranks:
        return cls(rank, size, nodes if nodes > 0 and size % nodes == 0 else 1)

    @property
    def per_node(self) -> int:
        return self.size // self.nodes

    @property
    def first_position(self) -> int:
        """Where this rank starts striding over a global batch, such that a node's ranks share one lane."""
        node, local_rank = divmod(self.rank, self.per_node)
        return local_rank * self.nodes + node


@dataclass(frozen=True)
class Task:
    """One batch to make. A pass ends before step `stop`."""

    epoch: int
    step: int
    stop: int
    replanned: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # evaluation steps with other places


@dataclass(frozen=True)
class Step:
    ids: Ids
    seeds: list[int]  # of each sample's augmentation
    shape: Shape
    mix_seed: int = 0


@dataclass(frozen=True)
class Pacing:
    """How far ahead data may be fetched."""

    window_steps: int = 0  # for how many steps a set of shards lasts
    crosses_passes: bool = True  # workers may start on the next pass, which remote data would pay for with downloads


class Schedule(Protocol):
    steps: int
    batch_size: int  # the most samples in one of this rank's batches
    shapes: Sequence[Shape]
    pacing: Pacing

    def ids(self, task: Task) -> Ids: ...

    def step(self, task: Task) -> Step: ...

    def stand_ins(self, task: Task, row: int) -> Iterator[int] | None:
        """Yield ids to try in the place of a bad sample, or return None to leave it out."""

    def next_epoch(self, epoch: int) -> int: ...

    def following(self, task: Task) -> Task | None:
        if task.step + 1 < task.stop:
            return replace(task, step=task.step + 1)
        return replace(task, epoch=self.next_epoch(task.epoch), step=0) if self.pacing.crosses_passes else None
