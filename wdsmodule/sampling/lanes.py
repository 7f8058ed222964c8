"""How far a shuffle reaches: over everything for local data, over a few shards per node for remote data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError
from wdsmodule.ids import Ids
from wdsmodule.sample import GIB
from wdsmodule.sampling.order import Shuffle

_WINDOW_SHARDS = 4
_LEAST_CACHED_SHARDS = 3
_RUNS_PER_WINDOW = 16


@dataclass(frozen=True)
class Layout:
    """Part of the stored order: it is derived from arguments and counts, and a checkpoint keeps it."""

    lanes: int
    window: int
    by_shard: bool

    def shuffle(self, dataset: Dataset, seed: int) -> Shuffle:
        """Local data is cut into even runs, not shards, so that a window gives one order for every backend."""
        if not self.by_shard:
            blocks = self._runs(len(dataset))
        else:
            pieces = [
                part.block_sizes if part.source.storage.shards else self._runs(len(part)) for part in dataset.parts
            ]
            blocks = np.concatenate(pieces)
        return Shuffle(blocks, seed=seed, lanes=self.lanes, window=self.window)

    def _runs(self, samples: int) -> Ids:
        run = max(1, self.window // _RUNS_PER_WINDOW, samples >> 17)
        return np.diff(np.append(np.arange(0, samples, run), samples))


def cache_demand(dataset: Dataset) -> int:
    return sum(shard.cache_bytes for shard in dataset.staged_blocks)


def check_cache(dataset: Dataset, cache_bytes: int, window: int | None = None) -> None:
    """Refuse a cache that cannot hold the shards that are read side by side."""
    shards = dataset.staged_blocks
    if not shards:
        return
    spanned = -(-(window or 0) * len(shards) // len(dataset)) + 1
    largest = sorted((shard.cache_bytes for shard in shards), reverse=True)[: max(_LEAST_CACHED_SHARDS, spanned)]
    if sum(largest) > cache_bytes:
        share = "its share of " if cache_bytes < dataset.options.cache.bounded.limit else ""
        raise ConfigError(
            f"{dataset.origin} needs room for {len(largest)} shards, {sum(largest) * 1.005 / GIB:.3g} GiB, but {share}"
            f"cache_gb is {cache_bytes / GIB:.3g}. Raise cache_gb" + (", or lower shuffle_window." if window else ".")
        )


def choose_layout(dataset: Dataset, window: int | None, nodes: int, cache_bytes: int) -> Layout:
    if not dataset.remote and cache_demand(dataset) <= cache_bytes:
        return Layout(1, min(window or len(dataset), len(dataset)), by_shard=False)
    check_cache(dataset, cache_bytes, window)
    if window is None:
        # Room for the window being read, the next one, and a shard that they share.
        fitting = cache_bytes // max((shard.cache_bytes for shard in dataset.staged_blocks), default=1)
        sizes = [
            size for part in dataset.parts if part.source.storage.staged for size in part.block_sizes.tolist() if size
        ]
        window = max(1, min(_WINDOW_SHARDS, (fitting - 1) // 2)) * max(1, sum(sizes) // max(1, len(sizes)))
    return Layout(nodes if dataset.remote else 1, window, by_shard=True)
