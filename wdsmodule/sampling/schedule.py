"""What a schedule needs to know of the data, and what it answers: the ids, seeds and shape of each step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from wdsmodule.errors import ConfigError
from wdsmodule.ids import Ids
from wdsmodule.sample import GIB, Shape

_LEAST_CACHED_SHARDS = 3


@dataclass(frozen=True)
class Blocks:
    """The runs of one source that are cheap to read together."""

    sizes: Ids
    are_shards: bool
    are_staged: bool  # some are read from a copy in the cache


@dataclass(frozen=True)
class Extent:
    """How large a data set is and where it lies: all that a schedule needs to know of it."""

    origin: str
    samples: int
    sources: Sequence[Blocks]
    remote: bool
    staged_bytes: Sequence[int]  # of each shard that is read from a copy in the cache
    cache_limit: int

    @property
    def fits_cache(self) -> bool:
        return sum(self.staged_bytes) <= self.cache_limit

    def require_random_access(self, feature: str, other_remedy: str = "") -> None:
        if (demand := sum(self.staged_bytes)) > self.cache_limit:
            raise ConfigError(
                f"{feature} draws from all of {self.origin} at once, so its {demand / GIB:.3g} GiB must fit the cache. "
                f"Raise cache_gb, or use plain shards on a local disk{other_remedy}."
            )

    def require_room(self, cache_bytes: int, window: int | None = None) -> None:
        """Refuse a cache that cannot hold the shards that are read side by side."""
        if not self.staged_bytes:
            return
        spanned = -(-(window or 0) * len(self.staged_bytes) // self.samples) + 1
        largest = sorted(self.staged_bytes, reverse=True)[: max(_LEAST_CACHED_SHARDS, spanned)]
        if sum(largest) > cache_bytes:
            share = "its share of " if cache_bytes < self.cache_limit else ""
            raise ConfigError(
                f"{self.origin} needs room for {len(largest)} shards, {sum(largest) * 1.005 / GIB:.3g} GiB, but {share}"
                f"cache_gb is {cache_bytes / GIB:.3g}. Raise cache_gb"
                + (", or lower shuffle_window." if window else ".")
            )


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
    replanned: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # the places of refilled evaluation steps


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
    crosses_passes: bool = True  # workers may start on the next pass; not if that would cost downloads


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
