"""What a schedule needs to know of the data, and what it answers: the ids, seeds and shape of each step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.hashing import digest_of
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

    def require_random_access(self, feature: str) -> None:
        if (demand := sum(self.staged_bytes)) > self.cache_limit:
            raise ConfigError(
                f"{feature} draws from all of {self.origin} at once, so its {demand / GIB:.3g} GiB must fit the cache. "
                "Raise cache_gb, or use plain shards on a local disk."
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
class Buckets:
    shapes: Sequence[Shape]
    of_id: NDArray[np.int16]
    are_stored: bool = False  # the shapes of arrays, which cannot be cut to another

    @cached_property
    def digest(self) -> str:
        return digest_of(list(self.shapes), np.bincount(self.of_id).tolist())


def nearest(log_ratios: ArrayLike, shapes: Sequence[tuple[int, int]]) -> NDArray[np.intp]:
    """Return the shape whose ratio of height to width is nearest to each ratio."""
    candidates = np.log([height / width for height, width in shapes])
    return np.abs(np.asarray(log_ratios)[..., None] - candidates).argmin(axis=-1)


def small_buckets_merged(buckets: NDArray[np.int16], shapes: Sequence[Shape], least: int) -> NDArray[np.int16]:
    """Move each bucket that has fewer than `least` samples into the one of nearest ratio."""
    sizes, merged_into = np.bincount(buckets), np.arange(buckets.max() + 1, dtype=np.int16)
    while len(names := np.flatnonzero(sizes)) > 1 and sizes[names].min() < least:
        small = names[sizes[names].argmin()]
        others = names[names != small]
        other = others[nearest(np.log(shapes[small][0] / shapes[small][1]), [shapes[name] for name in others])]
        merged_into[merged_into == small] = other
        sizes[other], sizes[small] = sizes[other] + sizes[small], 0
    return merged_into[buckets]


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
