"""Encoding on many tasks what one of them then writes as a shard.

Where a shard ends depends on the size of every sample before it. So in each round, every task encodes a stretch into
a file of its own and tells the others the sizes. All then cut alike, and each copies together the shards that are its.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import BinaryIO

from wdsmodule.sample import BadSample
from wdsmodule.writing.team import Team
from wdsmodule.writing.workspace import Workspace

SAMPLES_PER_ROUND = 2048  # of each task

Encode = Callable[[Sequence[range]], Iterator[bytes | BadSample]]  # gives a result for each place


@dataclass(slots=True)
class Parked:
    """A sample in the file of the task that encoded it."""

    opened: Callable[[str], BinaryIO]
    name: str
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        content = os.pread(self.opened(self.name).fileno(), self.size, self.start)
        if len(content) < self.size:
            raise OSError(f"{self.name} is shorter here than on the node that wrote it. Run this again.")
        return content


def encoded_by(team: Team, workspace: Workspace, places: range, encode: Encode) -> Iterator[bytes | Parked | BadSample]:
    """Yield all of `places` in order. Each sample must be used before the next is taken."""
    if team.size == 1:
        yield from encode([places])
        return
    per_round = SAMPLES_PER_ROUND * team.size
    rounds = [places[start : start + per_round] for start in range(0, len(places), per_round)]
    mine = [own[len(own) * team.rank // team.size : len(own) * (team.rank + 1) // team.size] for own in rounds]
    results, earlier = encode(mine), None
    for stretch in mine:
        path = workspace.new_file(".round")
        with open(path, "xb") as file:
            sizes = [own if isinstance(own, BadSample) else file.write(own) for own in islice(results, len(stretch))]
        of_tasks = team.gathered((path.name, sizes))
        if earlier is not None:
            earlier.unlink()  # every task has left that round
        earlier = path
        yield from _parked(workspace, of_tasks)
    for _ in results:  # lets the encoders end
        pass


def _parked(workspace: Workspace, of_tasks: list[tuple[str, list[int | BadSample]]]) -> Iterator[Parked | BadSample]:
    with ExitStack() as files:
        opened = cache(lambda name: files.enter_context(open(workspace.directory / name, "rb")))
        for name, sizes in of_tasks:
            start = 0
            for size in sizes:
                if isinstance(size, BadSample):
                    yield size
                else:
                    yield Parked(opened, name, start, size)
                    start += size
