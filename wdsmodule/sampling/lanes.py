"""How far a shuffle reaches: over everything for local data, over a few shards per node for remote data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wdsmodule.ids import Ids
from wdsmodule.sampling.extent import Extent
from wdsmodule.sampling.order import Shuffle

_WINDOW_SHARDS = 4
_RUNS_PER_WINDOW = 16


@dataclass(frozen=True)
class Layout:
    """Part of the stored order: it is derived from arguments and counts, and a checkpoint keeps it."""

    lanes: int
    window: int
    by_shard: bool

    def shuffle(self, data: Extent, seed: int) -> Shuffle:
        """Local data is cut into even runs, not shards, so that a window gives one order for every backend."""
        blocks = self._runs(data.samples)
        if self.by_shard:
            blocks = np.concatenate(
                [own.sizes if own.are_shards else self._runs(own.sizes.sum()) for own in data.sources]
            )
        return Shuffle(blocks, seed=seed, lanes=self.lanes, window=self.window)

    def _runs(self, samples: int) -> Ids:
        run = max(1, self.window // _RUNS_PER_WINDOW, samples >> 17)
        return np.diff(np.append(np.arange(0, samples, run), samples))


def choose_layout(data: Extent, window: int | None, nodes: int, cache_bytes: int) -> Layout:
    if not data.remote and sum(data.staged_bytes) <= cache_bytes:
        return Layout(1, min(window or data.samples, data.samples), by_shard=False)
    data.require_room(cache_bytes, window)
    if window is None:
        # Room for the window being read, the next one, and a shard that they share.
        fitting = cache_bytes // max(data.staged_bytes, default=1)
        sizes = [size for own in data.sources if own.are_staged for size in own.sizes.tolist() if size]
        window = max(1, min(_WINDOW_SHARDS, (fitting - 1) // 2)) * max(1, sum(sizes) // max(1, len(sizes)))
    return Layout(nodes if data.remote else 1, window, by_shard=True)
