"""The processes that write one output together, and how the tasks of torchrun or srun find each other.

A process that works alone never imports torch, which takes seconds.
"""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from wdsmodule.errors import DataError, warn
from wdsmodule.hashing import digest_of
from wdsmodule.parallel import cores, sendable
from wdsmodule.storage.sharing import DRAFT_PATTERN

if TYPE_CHECKING:
    import torch.distributed as dist

T = TypeVar("T")

_START_TIMEOUT = timedelta(minutes=2)  # for the other tasks to start
_NEVER = timedelta(days=365)  # a task that dies is noticed by its closed connection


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

    def cores_of_task(self) -> int:
        """Return this task's number of cores. Tasks that may run on the same cores of one node divide them."""
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        placement = (socket.gethostname(), allowed)
        return max(1, cores() // self.gathered(placement).count(placement))


_team: ContextVar[Team | None] = ContextVar("team", default=None)


def team_of_command() -> Team:
    """Return the command line's team. Called from Python, a tool works alone: perhaps only one rank calls it."""
    return _team.get() or Team()


@dataclass(frozen=True)
class _Launch:
    rank: int
    size: int
    host: str
    port: int
    has_store: bool  # the launcher serves a TCPStore

    @classmethod
    def of_environment(cls) -> _Launch | None:
        env = os.environ
        if "TORCHELASTIC_RUN_ID" in env:
            has_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), env["MASTER_ADDR"], int(env["MASTER_PORT"]), has_store)
        if "SLURM_STEP_NUM_TASKS" in env:  # an sbatch script itself has no step
            host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
            port = env.get("MASTER_PORT") or 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env["SLURM_STEP_ID"])) % 15000
            return cls(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), host, int(port), has_store=False)
        return None


def _first_host(nodes: str) -> str:
    """
    >>> _first_host("gpu[07-09,12],other"), _first_host("a1,a2"), _first_host("r[1-2]n[03,05]")
    ('gpu07', 'a1', 'r1n03')
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _store_of_same_command(launch: _Launch, words: Sequence[str]) -> dist.Store | None:
    """Return None if the tasks run different commands, as when each packs a folder of its own."""
    import torch.distributed as dist

    serves = launch.rank == 0 and not launch.has_store
    tcp_store = dist.TCPStore(
        launch.host, launch.port, is_master=serves, timeout=_START_TIMEOUT, wait_for_workers=False
    )
    attempt = f"wdsmodule/command/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store = dist.PrefixStore(f"{attempt}/{tcp_store.add(f'{attempt}/begun/{launch.rank}', 1)}", tcp_store)
    store.set(str(launch.rank), digest_of(list(words), os.getcwd()))
    commands = store.multi_get([str(rank) for rank in range(launch.size)])
    return store if len(set(commands)) == 1 else None


@contextmanager
def with_other_tasks(words: Sequence[str]) -> Iterator[Team]:
    launch = _Launch.of_environment()
    if launch is None or launch.size == 1:
        yield Team()
        return
    import torch.distributed as dist

    try:
        store = _store_of_same_command(launch, words)
    except dist.DistError:
        store = None
        warn(
            f"Task {launch.rank} met no others with this command at {launch.host}:{launch.port}, so it does all the "
            "work alone. If they should share it, set MASTER_ADDR and MASTER_PORT."
        )
    if store is None:
        yield Team()
        return
    dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=_NEVER)
    before = _team.set(team := Team.of_process_group())
    try:
        yield team
        team.gathered(None)  # the first task may hold the store
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise DataError("Another task has ended. Mend what it reports, and run this again.") from None
    finally:
        _team.reset(before)
        end_gloo_group()


def end_gloo_group() -> None:
    """In torch 2.7 a group holds the GIL while it waits for Gloo's threads, which need the GIL to free a tensor.

    Its backend waits without the GIL, so the backend is released last.
    """
    import torch
    import torch.distributed as dist

    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del backend
