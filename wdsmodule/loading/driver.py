"""What a loader asks of the loop that drives it: its rank, its device, and the epoch and step to go on at."""

from __future__ import annotations

import math
import os
import socket
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from wdsmodule.doubts import Doubt
from wdsmodule.loading.ranks import gathered, is_distributed
from wdsmodule.loading.resume import Pass, Position
from wdsmodule.sampling.schedule import Ranks

# A device mesh names each process group after its axis: Fabric's, and the usual short names.
_GROUPS_OF_ONE_MODEL = ("mesh_tensor_parallel", "mesh_tp", "mesh_cp", "mesh_pp")
_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")


_nodes_of_group: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by process group


@dataclass(frozen=True)
class Driver:
    """What a loader asks of the loop that iterates it. This class serves a plain loop, `TrainerDriver` a Trainer."""

    is_trainer = False  # whether the loop's counters decide the epoch and step, instead of the loader's position

    def ranks(self) -> Ranks:
        if not is_distributed():
            return Ranks()
        rank, size = dist.get_rank(), dist.get_world_size()
        nodes = size // int(os.environ.get("LOCAL_WORLD_SIZE", size))
        for stride, count in sorted(self._axes_of_one_model(), reverse=True):
            rank, size = rank // (stride * count) * stride + rank % stride, size // count
        return Ranks.of(rank, size, nodes)

    def _axes_of_one_model(self) -> set[tuple[int, int]]:
        """Return the stride and count of each axis of a device mesh along which ranks need the same batch."""
        groups = list(dist.distributed_c10d._world.pg_map)
        if any(group.group_desc == "mesh_data_parallel" and group.size() == 1 for group in groups):
            return {(1, dist.get_world_size())}  # an axis that spans all ranks has no group of its own
        members = [dist.get_process_group_ranks(group) for group in groups if group.group_desc in _GROUPS_OF_ONE_MODEL]
        return {(ranks[1] - ranks[0], len(ranks)) for ranks in members if len(ranks) > 1}

    def ranks_on_nodes(self) -> Ranks:
        return _with_nodes(self.ranks())

    def doubts(self) -> Iterator[Doubt]:
        if not is_distributed() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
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
class GroupedDriver(Driver):
    """Serves a loop in which each run of `ranks_of_model` neighbouring ranks shares one copy of the model."""

    ranks_of_model: int

    def _axes_of_one_model(self) -> set[tuple[int, int]]:
        return {(1, self.ranks_of_model)}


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


def state_that_lightning_drops(loader: object) -> dict[str, Any] | None:
    """Return a loader's state from the checkpoint that the calling Trainer resumes, if that is of an epoch's end.

    Lightning saves such a state but does not load it. A loader without its DataModule has no other way to the Trainer.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    loop = next((caller for caller in callers if hasattr(type(caller), "_load_combined_loader_states")), None)
    if loop is None:
        return None
    stateful = [other for other in loop._combined_loader.flattened if hasattr(other, "load_state_dict")]
    states = loop._combined_loader_states_to_load
    is_ours = len(states) == len(stateful) and loader in stateful and "order" in states[stateful.index(loader)]
    return states[stateful.index(loader)] if is_ours else None


def _with_nodes(ranks: Ranks) -> Ranks:
    """Find out which ranks share a node, where the launcher does not say so. Only torchrun sets LOCAL_WORLD_SIZE."""
    if ranks.size == 1 or not is_distributed() or "LOCAL_WORLD_SIZE" in os.environ:
        return ranks
    group = dist.group.WORLD
    if group not in _nodes_of_group:
        names = gathered("node", repr([socket.gethostname(), *map(os.environ.get, _NODE_VARIABLES)]))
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
