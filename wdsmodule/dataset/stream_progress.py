"""Which samples of the streams have been trained on. A checkpoint keeps this, so its plain form is a stored format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

ALL = -1  # as a position, and as the marks of a shard, whose bits are then all set
_KEPT_PASSES = 3  # readers are seldom further apart, and older passes count as finished


class Spot(NamedTuple):
    """Where a sample lies in the streams."""

    stream: int
    pass_number: int
    shard: int
    position: int


class StreamProgress:
    """For each stream, pass and shard, a number whose bits mark the samples that have been delivered."""

    def __init__(self, plain: Iterable[Any] = ()) -> None:
        self._marks: dict[int, dict[int, dict[int, int]]] = {}
        self.merge(plain)

    def _of_pass(self, stream: int, pass_number: int) -> dict[int, int]:
        passes = self._marks.setdefault(stream, {})
        marks = passes.setdefault(pass_number, {})
        if len(passes) > _KEPT_PASSES:
            del passes[min(passes)]
        return marks

    def add(self, spots: Iterable[Spot]) -> None:
        for stream, pass_number, shard, position in spots:
            marks = self._of_pass(stream, pass_number)
            marks[shard] = marks.get(shard, 0) | (ALL if position == ALL else 1 << position)

    def merge(self, plain: Iterable[Any]) -> None:
        for entry in plain:
            marks = self._of_pass(entry["stream"], entry["pass"])
            for shard, digits in entry["begun"]:
                marks[shard] = marks.get(shard, 0) | int(digits, 16)
            marks |= dict.fromkeys(entry["finished"], ALL)

    def plain(self) -> list[dict[str, Any]]:
        return [
            {
                "stream": stream,
                "pass": pass_number,
                "finished": sorted(shard for shard, bits in marks.items() if bits == ALL),
                "begun": [[shard, f"{bits:x}"] for shard, bits in sorted(marks.items()) if bits != ALL],
            }
            for stream, passes in self._marks.items()
            for pass_number, marks in passes.items()
        ]

    def first_pass(self, stream: int) -> int:
        return min(self._marks.get(stream, {}), default=0)

    def marks(self, stream: int, pass_number: int, shard: int) -> int:
        return self._marks.get(stream, {}).get(pass_number, {}).get(shard, 0)
