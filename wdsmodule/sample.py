"""What every room shares: samples, shapes, boxes and the limits on input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple

from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, SampleError, bounded

MIB, GIB = 1 << 20, 1 << 30

Shape = tuple[int, int]  # height, width


Size = int | Shape  # the side of a square, or a height and a width


def scaled(shape: Shape, factor: int) -> Shape:
    return factor * shape[0], factor * shape[1]


def shape_of(size: Size) -> Shape:
    return (size, size) if isinstance(size, int) else size


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.height)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.width)

    def as_stored(self, orientation: int, stored_size: Shape) -> Box:
        """Map this box from the image as its EXIF `orientation` turns it to the image as it is stored."""
        top, left, height, width = self.top, self.left, self.height, self.width
        if orientation > 4:
            top, left, height, width = left, top, width, height
        if orientation in (3, 4, 6, 7):
            top = stored_size[0] - top - height
        if orientation in (2, 3, 7, 8):
            left = stored_size[1] - left - width
        return Box(top, left, height, width)

    @classmethod
    def around(cls, boxes: Sequence[Box]) -> Box:
        top, left = min(box.top for box in boxes), min(box.left for box in boxes)
        return cls(top, left, max(box.rows.stop for box in boxes) - top, max(box.columns.stop for box in boxes) - left)

    def clipped(self, size: Shape) -> Box:
        """Return the part of this box that lies in an image of `size`, which may be empty."""
        if self.top >= 0 <= self.left and self.top + self.height <= size[0] and self.left + self.width <= size[1]:
            return self
        top, left = min(max(self.top, 0), size[0]), min(max(self.left, 0), size[1])
        bottom, right = min(self.top + self.height, size[0]), min(self.left + self.width, size[1])
        return Box(top, left, max(0, bottom - top), max(0, right - left))

    def relative_to(self, outer: Box) -> Box:
        return Box(self.top - outer.top, self.left - outer.left, self.height, self.width)

    def scaled(self, factor: int) -> Box:
        return Box(*(factor * value for value in self))

    def reduced(self, factor: int) -> Box:
        top, left = round(self.top / factor), round(self.left / factor)
        return Box(top, left, round(self.rows.stop / factor) - top, round(self.columns.stop / factor) - left)


@dataclass(slots=True)
class Sample:
    """One undecoded sample. A field that the reader did not ask for is present and empty."""

    origin: str
    key: str
    fields: dict[str, bytes]
    notice: Notice | None = None
    document: dict[str, Any] | None = None  # stands for its `json` field, where that comes parsed and may hold arrays


@dataclass(frozen=True, slots=True)
class BadSample:
    """A sample that could not be used: its shard, folder or table, its name there, and why."""

    origin: str
    key: str
    reason: str

    def __str__(self) -> str:
        return bounded(f"{self.origin}: sample {self.key!r} {self.reason}")


@dataclass(frozen=True)
class Limits:
    """Bounds on what input may cost.

    Args:
        max_pixels: Larger images are bad samples. The default is the size at which Pillow refuses.
        max_member_gb: Larger files, tar members and arrays are bad samples. In GiB.
        max_expanded_gb: A compressed shard that expands to more is a bad shard, and a larger table is refused. In GiB.
        timeout_s: How long an HTTP server may stay silent.
        retries: How often a request that makes no progress is repeated.
        max_row_mb: A table with a longer row is refused. In MiB.
        max_classes: More classes are refused, since such labels are most often ids.
    """

    max_pixels: int = 178_956_970
    max_member_gb: float = 1.0
    max_expanded_gb: float = 32.0
    timeout_s: float = 30.0
    retries: int = 8
    # The journals of unfinished outputs keep the repr.
    max_row_mb: float = field(default=16.0, repr=False)
    max_classes: int = field(default=10_000_000, repr=False)

    def __post_init__(self) -> None:
        for name in (limit.name for limit in fields(self)):
            value = getattr(self, name)
            if not isinstance(value, Real) or float(value) < 0 or (not value and name != "retries"):
                raise ConfigError(f"limits.{name} is {value!r}. Give a positive number.")

    def check_member(self, name: str, size: int) -> None:
        if size > self.max_member_gb * GIB:
            raise SampleError(
                f"has {size:,} bytes in {name!r}, over the limit of {self.max_member_gb:g} GiB. "
                "Raise limits.max_member_gb to read it"
            )
