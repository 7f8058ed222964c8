"""How a checkpoint learns what every rank has taken of the streams, so that a resume repeats none of it.

Each rank writes to the process group's store: now and then all of its progress, and with each batch what that has
added. No collective is involved, so one rank can save a checkpoint alone.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from wdsmodule.dataset.stream_progress import Spot, StreamProgress
from wdsmodule.hashing import digest_of
from wdsmodule.loading.ranks import shared_store

_BATCHES_PER_SUMMARY = 256
_KEPT_SUMMARIES = 4
_PATIENCE_S = 2.0  # for ranks that have not yet taken the batch that this one has


@dataclass(frozen=True)
class StreamStart:
    """What a worker needs to go on in the streams."""

    began: Sequence[int]  # the epoch and step at which they were first opened, which seed their order
    shared_out: StreamProgress  # as the checkpoint had it, and so the same on all ranks; the rest is shared out anew
    delivered: StreamProgress  # also by this rank since then


class StreamLedger:
    def __init__(self, state: dict[str, Any]) -> None:
        self.order = state["order"]  # a digest of what decides the streams' passes
        self.gathers = True  # False on a rank whose state is never saved
        self._state = state
        self._own = StreamProgress()
        self._batches = 0
        self._prefix = f"wdsmodule/streamed/{digest_of(state)}"

    @classmethod
    def new(cls, order: str, epoch: int, step: int) -> StreamLedger:
        return cls({"order": order, "began": [epoch, step], "progress": []})

    def start(self) -> StreamStart:
        loaded = self._state["progress"]
        return StreamStart(self._state["began"], StreamProgress(loaded), StreamProgress([*loaded, *self._own.plain()]))

    def add(self, spots: Sequence[Spot]) -> None:
        self._own.add(spots)
        self._batches += 1
        if (store := shared_store()) is None:
            return
        key = self._key_of(dist.get_rank())
        with suppress(dist.DistNetworkError):
            if self._batches % _BATCHES_PER_SUMMARY == 1:
                store.set(key, json.dumps([self._batches, self._own.plain()]))
            else:
                store.append(key, "\n" + json.dumps(spots))  # type: ignore[attr-defined]

    def _key_of(self, rank: int) -> str:
        """Summaries take turns in a few keys, so that a rank that is ahead leaves the others theirs."""
        return f"{self._prefix}/{rank}/{(self._batches - 1) // _BATCHES_PER_SUMMARY % _KEPT_SUMMARIES}"

    def state(self) -> dict[str, Any]:
        progress = self.start().delivered
        for summary, *later in self._lines_of_other_ranks():
            batches, summarised = json.loads(summary)
            progress.merge(summarised)
            progress.add(spot for line in later[: max(0, self._batches - batches)] for spot in json.loads(line))
        return {**self._state, "progress": progress.plain()}

    def _lines_of_other_ranks(self) -> list[list[bytes]]:
        store = shared_store()
        if store is None or not self.gathers or not self._batches:
            return []
        behind = [self._key_of(rank) for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
        deadline, lines = time.monotonic() + _PATIENCE_S, dict[str, list[bytes]]()
        with suppress(dist.DistNetworkError):
            while behind and time.monotonic() < deadline:
                there = behind if store.check(behind) else [key for key in behind if store.check([key])]
                lines |= {key: text.splitlines() for key, text in zip(there, store.multi_get(there), strict=True)}
                if behind := [key for key in behind if key not in lines or _batches_in(lines[key]) < self._batches]:
                    time.sleep(0.01)
        return list(lines.values())


def _batches_in(lines: list[bytes]) -> int:
    return json.loads(lines[0])[0] + len(lines) - 1
