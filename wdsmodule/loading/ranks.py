"""How ranks make sure that they read the same data in the same order, and the `Driver` that tells a loader its rank.

All exchange goes through the process group's store, not through collectives, so rank 0 can look at data alone.
That store ends with rank 0's process. A rank that is still reading by then has nobody left to disagree with, and
goes on unchecked.
"""

from __future__ import annotations

import json
import math
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from wdsmodule.doubts import Doubt
from wdsmodule.errors import ConfigError
from wdsmodule.hashing import digest_of
from wdsmodule.loading.resume import OrderRecord, Pass, Position
from wdsmodule.sampling.schedule import Ranks

PATIENCE_S = 60.0  # for rank 0 to get from a loader that only it uses to the loader that all ranks share
_PREFETCHED = 2  # batches by which ranks that break off together may differ

_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")

_nodes_of_group: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by process group


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _store() -> dist.Store | None:
    if not _is_distributed() or dist.get_world_size() == 1:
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
    store = _store()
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
    store = _store()
    if store is None:
        return
    key = _next_key(store, "arrival")
    if dist.get_rank() == 0:
        store.set(key, "")
    while not _appears_in_time(store, [key]):
        pass


def _gathered(topic: str, value_of_rank: str) -> list[str] | None:
    """Return every rank's value, or None if some rank gives none in time, as when rank 0 looks at data on its own."""
    store = _store()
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
        self._store = _store()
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
    store = _store()
    if store is None:
        return None
    with suppress(dist.DistNetworkError):
        first_seen = sum(store.add(f"wdsmodule/{topic}/{digest_of(name)}", 1) == 1 for name in new_names)
        return store.add(f"wdsmodule/{topic}", first_seen)
    return None


@dataclass(frozen=True)
class Driver:
    """What a loader asks of the loop that iterates it. This class serves a plain loop, `TrainerDriver` a Trainer."""

    sets_epoch = False  # whether the loop's counters decide the epoch and step, instead of the loader's position

    def ranks(self) -> Ranks:
        if not _is_distributed():
            return Ranks()
        size = dist.get_world_size()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return Ranks.of(dist.get_rank(), size, nodes=size // per_node)

    def ranks_on_nodes(self) -> Ranks:
        return _with_nodes(self.ranks())

    def doubts(self) -> Iterator[Doubt]:
        if not _is_distributed() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            finding = "WORLD_SIZE is set but torch.distributed is not initialised, so every process reads all the data."
            yield Doubt("no_process_group", finding, "Call init_process_group first.")

    def device(self) -> torch.device:
        return torch.device("cpu")

    def report_bad_samples(self, count: int) -> None:
        """`count` is of all ranks, since the run began."""

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch, as `loader.batch_sampler.sampler.set_epoch`."""

    def step_reached(self, position: Position) -> int | None:
        """Return how many batches of the position's epoch were trained on, or None if no ResumePlan can be applied."""
        return position.step

    def step_limit(self) -> float:
        """Return the number of steps after which the loop leaves an epoch."""
        return math.inf

    def go_to_step(self, position: Position, step: int, *, ends_early: bool) -> int | None:
        """Have the loop count on from `step`, and return the new value of `position.began`."""
        return None

    def next_pass(self, position: Position, steps: int) -> Pass:
        return Pass(*position.upcoming(), steps)


@dataclass(frozen=True)
class FixedDriver(Driver):
    """Takes one rank's place, whatever processes there are."""

    fixed: Ranks

    def ranks(self) -> Ranks:
        return self.fixed

    def ranks_on_nodes(self) -> Ranks:
        return self.fixed

    def doubts(self) -> Iterator[Doubt]:
        return iter(())


def _with_nodes(ranks: Ranks) -> Ranks:
    """Find out which ranks share a node, where the launcher does not say so. Only torchrun sets LOCAL_WORLD_SIZE."""
    if ranks.size == 1 or not _is_distributed() or "LOCAL_WORLD_SIZE" in os.environ:
        return ranks
    group = dist.group.WORLD
    if group not in _nodes_of_group:
        names = _gathered("node", repr([socket.gethostname(), *map(os.environ.get, _NODE_VARIABLES)]))
        if names is None:
            return ranks
        _nodes_of_group[group] = _count_nodes(names)
    return Ranks.of(ranks.rank, ranks.size, _nodes_of_group[group])


def _count_nodes(node_of_rank: Sequence[str]) -> int:
    """Lanes need nodes of one size whose ranks follow each other. Any other layout counts as one node.

    >>> _count_nodes("aabb"), _count_nodes("abab"), _count_nodes("aaab")
    (2, 1, 1)
    """
    sizes = [len(list(run)) for _, run in groupby(node_of_rank)]
    return len(sizes) if len(sizes) == len(set(node_of_rank)) and len(set(sizes)) == 1 else 1
