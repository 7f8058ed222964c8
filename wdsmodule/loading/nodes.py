"""Which ranks share a node, where the launcher does not say so. Only torchrun sets LOCAL_WORLD_SIZE."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch.distributed as dist

from wdsmodule.loading import agreement
from wdsmodule.loading.process_group import is_distributed
from wdsmodule.sampling.schedule import Ranks

_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")

_counted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by process group


def with_nodes(ranks: Ranks) -> Ranks:
    if ranks.size == 1 or not is_distributed() or "LOCAL_WORLD_SIZE" in os.environ:
        return ranks
    group = dist.group.WORLD
    if group not in _counted:
        names = agreement.gathered("node", repr([socket.gethostname(), *map(os.environ.get, _NODE_VARIABLES)]))
        if names is None:
            return ranks
        _counted[group] = count_nodes(names)
    return Ranks.of(ranks.rank, ranks.size, _counted[group])


def count_nodes(node_of_rank: Sequence[str]) -> int:
    """Lanes need nodes of one size whose ranks follow each other. Any other layout counts as one node.

    >>> count_nodes("aabb"), count_nodes("abab"), count_nodes("aaab")
    (2, 1, 1)
    """
    sizes = [len(list(run)) for _, run in groupby(node_of_rank)]
    return len(sizes) if len(sizes) == len(set(node_of_rank)) and len(set(sizes)) == 1 else 1
