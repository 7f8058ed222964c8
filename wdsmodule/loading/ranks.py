"""How ranks make sure that they read the same data in the same order, or they would repeat and miss samples.

All exchange goes through the process group's store, not through collectives, so rank 0 can look at data alone.
That store ends with rank 0's process. A rank that is still reading by then has nobody left to disagree with, and
goes on unchecked.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from wdsmodule.errors import ConfigError
from wdsmodule.hashing import digest_of

OrderRecord = dict[str, Any]  # all that decides which batch comes when, as plain data

PATIENCE_S = 60.0  # for rank 0 to get from a loader that only it uses to the loader that all ranks share
_PREFETCHED = 2  # batches by which ranks that break off together may differ


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def shared_store() -> dist.Store | None:
    if not is_distributed() or dist.get_world_size() == 1:
        return None
    # torchrun keeps its store when it restarts a job.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # The public `get_group_store` came only with torch 2.9.
    return dist.PrefixStore(f"attempt {attempt}", dist.distributed_c10d._get_default_store())


def agreed(topic: str, order: OrderRecord, changes_from: Callable[[OrderRecord], list[str]]) -> OrderRecord:
    """Return rank 0's order that matches this rank's `order`, or raise if rank 0 publishes none in time.

    `changes_from` lists how this rank differs from an order of rank 0. Orders that differ are passed over, since rank 0
    may have used other loaders by itself.
    """
    store = shared_store()
    if store is None:
        return order
    if dist.get_rank() == 0:
        store.set(_next_key(store, topic), json.dumps(order))
        return order
    changes: list[str] = []
    with suppress(dist.DistNetworkError):
        key = _next_key(store, topic)
        while not changes or _appears_in_time(store, [key]):
            first_ranks_order = json.loads(store.get(key))
            changes = changes_from(first_ranks_order)
            if not changes:
                return first_ranks_order
            key = _next_key(store, topic)
    if changes:
        raise ConfigError(
            f"Rank {dist.get_rank()} does not match rank 0 in {topic}: {'; '.join(changes)}. Give every rank the same "
            "data and arguments; the loader takes each rank's share itself."
        )
    return order


def _next_key(store: dist.Store, topic: str) -> str:
    number = store.add(f"wdsmodule/{topic}/taken/{dist.get_rank()}", 1)
    return f"wdsmodule/{topic}/{number}"


def _appears_in_time(store: dist.Store, keys: list[str]) -> bool:
    deadline = time.monotonic() + PATIENCE_S
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def wait_for_first_rank() -> None:
    """Return once rank 0 has come here, however long that takes."""
    store = shared_store()
    if store is None:
        return
    key = _next_key(store, "arrival")
    if dist.get_rank() == 0:
        store.set(key, "")
    while not _appears_in_time(store, [key]):
        pass


def gathered(topic: str, value_of_rank: str) -> list[str] | None:
    """Return every rank's value, or None if some rank gives none in time, as when rank 0 looks at data on its own."""
    store = shared_store()
    if store is None:
        return None
    keys = [f"wdsmodule/{topic}/{rank}" for rank in range(dist.get_world_size())]
    with suppress(dist.DistNetworkError):
        has_waited = store.check([keys[dist.get_rank()]])
        store.set(keys[dist.get_rank()], value_of_rank)
        are_all_there = store.check(keys) if has_waited else _appears_in_time(store, keys)
        if are_all_there:
            return [value.decode() for value in store.multi_get(keys)]
    return None


class EpochWatch:
    """Notices that some rank has left an epoch for the next, as a rank does that has looked at a batch alone."""

    def __init__(self, order: OrderRecord, epoch: int) -> None:
        self._store = shared_store()
        self._epoch = epoch
        self._prefix = f"wdsmodule/left/{digest_of(order['samples'], order['seed'], order['global batch'])}"

    def begin(self, abandoned: tuple[int, int] | None) -> None:
        """`abandoned` is the epoch and step at which this rank left its last pass unfinished, if it did."""
        if self._store is None:
            return
        rank = dist.get_rank()
        with suppress(dist.DistNetworkError):
            self._store.set(f"{self._prefix}/{self._epoch}/{rank}", "")
            if abandoned:
                epoch, step = abandoned
                self._store.set(f"{self._prefix}/{epoch}/{rank}", str(step))
                self._store.set(f"{self._prefix}/{epoch}", str(rank))

    def check(self, step: int, delivered: int) -> None:
        # Each look is a network round trip, so look only after 0, 1, 2, 4, 8 ... batches.
        if self._store is None or delivered.bit_count() > 1:
            return
        key = f"{self._prefix}/{self._epoch}"
        try:
            if not self._store.check([key]):
                return
            rank = int(self._store.get(key))
            reached = self._store.get(f"{key}/{rank}")
        except dist.DistNetworkError:
            self._store = None
            return
        if reached and step > int(reached) + _PREFETCHED:
            raise ConfigError(
                f"Rank {rank} left epoch {self._epoch} after {int(reached)} batches and began the next, while rank "
                f"{dist.get_rank()} went on with it. Each pass over a loader is the next epoch, even a glance at one "
                "batch. Call loader.set_epoch(epoch) before each pass."
            )


def count_over_ranks(topic: str, new_names: Iterable[str]) -> int | None:
    """Add to a set that all ranks share, and return its size so far. None if there is no other rank to ask."""
    store = shared_store()
    if store is None:
        return None
    with suppress(dist.DistNetworkError):
        first_seen = sum(store.add(f"wdsmodule/{topic}/{digest_of(name)}", 1) == 1 for name in new_names)
        return store.add(f"wdsmodule/{topic}", first_seen)
    return None
