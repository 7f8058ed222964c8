"""All that a schedule needs to know of the data: counts, buckets, and the room that it takes in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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
