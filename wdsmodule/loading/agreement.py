"""Making sure that the ranks read the same data in the same order, or they would repeat and miss samples.

Everything goes through the process group's store, not through collectives, so rank 0 can look at data on its own.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from wdsmodule.loading.position import Order
from wdsmodule.loading.ranks import is_distributed
from wdsmodule.sample import ConfigError
from wdsmodule.storage.cache import digest_of

PATIENCE_S = 60.0  # for rank 0 to get from a loader of its own to the one that all ranks share
_PREFETCHED = 2  # batches by which ranks that break off together may differ


def _store() -> Any:
    alone = not is_distributed() or dist.get_world_size() == 1
    return None if alone else dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def agreed(topic: str, mine: Order, changes_from: Callable[[Order], list[str]]) -> Order:
    """Return the next of rank 0's orders from which this rank's has no changes."""
    if (store := _store()) is None:
        return mine
    rank, changes, deadline = dist.get_rank(), list[str](), 0.0
    while True:
        key = f"wdsmodule/{topic}/{store.add(f'wdsmodule/{topic}/taken/{rank}', 1)}"
        if rank == 0:
            store.set(key, json.dumps(mine))
            return mine
        while changes and not store.check([key]):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Rank {rank} does not match rank 0 in {topic}: {'; '.join(changes)}. Give every rank the same "
                    "data and arguments; the loader takes each rank's share itself."
                )
            time.sleep(0.05)
        first = json.loads(store.get(key))
        if not (changes := changes_from(first)):
            return first
        deadline = time.monotonic() + PATIENCE_S


class EpochWatch:
    """Notices that some rank has left an epoch for the next, as one does that has looked at a batch on its own."""

    def __init__(self, order: Order, epoch: int) -> None:
        self._store, self._epoch = _store(), epoch
        self._prefix = f"wdsmodule/left/{digest_of(order['samples'], order['seed'], order['global batch'])}"

    def begin(self, left: tuple[int, int] | None) -> None:
        """`left` is the epoch and step of an unfinished pass that this one follows by itself."""
        if self._store is not None:
            self._store.set(f"{self._prefix}/{self._epoch}/{dist.get_rank()}", "")
            if left:
                self._store.set(f"{self._prefix}/{left[0]}/{dist.get_rank()}", str(left[1]))
                self._store.set(f"{self._prefix}/{left[0]}", str(dist.get_rank()))

    def check(self, step: int, delivered: int) -> None:
        key = f"{self._prefix}/{self._epoch}"
        if self._store is None or delivered & (delivered - 1) or not self._store.check([key]):  # at powers of two
            return
        rank = int(self._store.get(key))
        if (reached := self._store.get(f"{key}/{rank}")) and step > int(reached) + _PREFETCHED:
            raise ConfigError(
                f"Rank {rank} left epoch {self._epoch} after {int(reached)} batches and began the next, while rank "
                f"{dist.get_rank()} went on with it. Each pass over a loader is the next epoch, even a glance at one "
                "batch. Call loader.set_epoch(epoch) before each pass."
            )
