"""The journal that releases 0.1 and 0.2 kept beside the shards of an unfinished pack."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdsmodule.formats.sidecars import UNFINISHED


@dataclass
class ReleasedJournal:
    job: str  # a digest of the input and the options
    done: int  # inputs that the finished shards account for
    shards: list[Any]  # name, samples, bytes, digest
    skipped: list[dict[str, str]]
    claimed: list[str]  # other shards of its making: the one being written, or an old pack's

    @classmethod
    def load(cls, directory: Path) -> ReleasedJournal | None:
        with suppress(OSError, ValueError, TypeError):
            first, *later = (directory / UNFINISHED).read_bytes().split(b"\n")
            journal = cls(**json.loads(first))
            for step in map(json.loads, later[:-1]):  # what follows the last newline is nothing, or was cut by a kill
                journal.shards.append(step["shard"])
                journal.skipped += step["skipped"]
                journal.done, journal.claimed = step["done"], [step["upcoming"]]
            return journal
        return None

    def can_continue(self, directory: Path, job: str) -> bool:
        with suppress(OSError):
            return self.job == job and all((directory / own[0]).stat().st_size == own[2] for own in self.shards)
        return False
