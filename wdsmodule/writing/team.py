"""The processes that write one output together. One that is alone never imports torch, which takes seconds."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from wdsmodule.errors import DataError
from wdsmodule.parallel import cores, sendable
from wdsmodule.storage.sharing import DRAFT_PATTERN

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """All of the default process group, or one process alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls) -> Team:
        import torch.distributed as dist

        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def gathered(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_first(self, job: Callable[[], T]) -> T:
        """Every task gets the result or the error, so that none waits for one that has stopped.

        The job may take any time: the others wait for its end outside of a collective, which would time out.
        """
        if self.size == 1:
            return job()
        import torch.distributed as dist

        from wdsmodule.loading.ranks import wait_for_first_rank

        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [job()]
            except (DataError, OSError) as error:
                outcome = [sendable(error)]
        wait_for_first_rank()
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def sharing(self, directory: Path) -> Team:
        """Return this team if all see the directory. Where each node has its own, each task does all the work."""
        if self.size == 1:
            return self

        def leave_mark() -> str:
            directory.mkdir(parents=True, exist_ok=True)
            name = DRAFT_PATTERN.replace("*", uuid4().hex)
            (directory / name).touch()
            return name

        mark = directory / self.on_first(leave_mark)
        is_seen_by_all = all(self.gathered(mark.exists()))
        if self.rank == 0:
            mark.unlink(missing_ok=True)
        return self if is_seen_by_all else Team()

    def own_cores(self) -> int:
        """Tasks that the launcher has not pinned to cores of their own divide them."""
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        mine = (socket.gethostname(), allowed)
        return max(1, cores() // self.gathered(mine).count(mine))
