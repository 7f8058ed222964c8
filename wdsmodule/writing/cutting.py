"""Cutting a run of encoded samples into shards, alike on every task."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

from wdsmodule.errors import ConfigError
from wdsmodule.sample import BadSample
from wdsmodule.writing.tars import END_OF_TAR

S = TypeVar("S", bound=Sized)
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class ShardSize:
    samples: float = float("inf")
    bytes: float = float("inf")

    @classmethod
    def parse(cls, size: int | str) -> ShardSize:
        """
        >>> ShardSize.parse("1000").samples, ShardSize.parse("2 MiB").bytes
        (1000, 2097152)
        """
        text = str(size).strip().lower()
        if text.isdecimal() and int(text):
            return cls(samples=int(text))
        if (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b", text)) and float(match[1]):
            return cls(bytes=int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]))
        raise ConfigError(
            f"{size!r} is no shard size. Give a number of samples, such as 5000, or bytes, such as 500MB."
        )


class ShardCutter(Generic[S]):
    """It looks one good sample ahead, so bad ones count with the shard before them."""

    def __init__(self, samples: Iterator[S | BadSample], size: ShardSize) -> None:
        self._samples = samples
        self._size = size
        self._skipped: list[BadSample] = []
        self._upcoming = self._next_good()

    def _next_good(self) -> S | None:
        for sample in self._samples:
            if not isinstance(sample, BadSample):
                return sample
            self._skipped.append(sample)
        return None

    @property
    def has_more(self) -> bool:
        return self._upcoming is not None

    def shard(self) -> Iterator[S]:
        count, size = 0, len(END_OF_TAR)
        while (sample := self._upcoming) is not None:
            if count and (count >= self._size.samples or size + len(sample) > self._size.bytes):
                return
            yield sample
            count, size = count + 1, size + len(sample)
            self._upcoming = self._next_good()

    def take_skipped(self) -> list[BadSample]:
        skipped, self._skipped = self._skipped, []
        return skipped
