"""What `torch.distributed` says of this process."""

from __future__ import annotations

import os

import torch.distributed as dist

from wdsmodule.errors import warn
from wdsmodule.sampling.schedule import Ranks


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of_process_group() -> Ranks:
    if not is_distributed():
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn(
                "WORLD_SIZE is set but torch.distributed is not initialised, "
                "so every process reads all the data. Call init_process_group first."
            )
        return Ranks()
    size = dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return Ranks.of(dist.get_rank(), size, nodes=size // per_node)
