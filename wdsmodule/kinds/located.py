"""What boxes and points share: how their numbers are stored, and the frame that they refer to."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wdsmodule.config.columns import Column
from wdsmodule.config.sections import refuse
from wdsmodule.doubts import Doubt, Notice
from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.kinds.kind import Kind, OpenPicture, SampleContext
from wdsmodule.kinds.pairs import ARRAYS_HAVE_NO_VIEW
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.sample import Shape
from wdsmodule.transforms.coordinates import Places

RESIZED_FROM = "resized_from"  # the field in which `pack` keeps a `ResizedFrom`
RELATIVE = "_relative"  # the ending of a format whose numbers are shares of the width and the height
YOLO = ("yolo", "yolo_xy")  # in the second, points have no marks
_TOLERATED_OVERHANG = 0.1  # of the image's side
_TOLERATED_SHARE = 0.1  # of the probed rows


class ResizedFrom(NamedTuple):
    """The image that stored coordinates refer to, and what `pack` has made of it. Its JSON is a stored format."""

    size: Sequence[int]
    factors: Sequence[float] = (1, 1)  # of x and y
    shifts: Sequence[float] = (0, 0)  # after those

    @classmethod
    def parsed(cls, text: bytes) -> ResizedFrom:
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError):
            raise SampleError(f"has {text!r:.60} in {RESIZED_FROM!r}, which `wdsmodule pack` did not write") from None

    def followed_by(self, factors: Sequence[float], shifts: Sequence[float]) -> ResizedFrom:
        moved = np.multiply(self.shifts, factors) + shifts
        return ResizedFrom(self.size, np.multiply(self.factors, factors).tolist(), moved.tolist())


class Resized(NamedTuple):
    """A value of a sample whose image `pack` has resized."""

    value: Any
    frame: ResizedFrom


class Stored(NamedTuple):
    """Decoded rows, each of which begins with one or two pairs of x and y."""

    rows: Places
    frame: ResizedFrom | None = None


@dataclass(frozen=True)
class Located(Kind):
    name: str
    format: str = ""

    follows_view = True
    has_coordinates = True
    formats: ClassVar[tuple[str, ...]]
    pairs_in_a_row: ClassVar[int]

    @classmethod
    def format_of(cls, name: str, column: Column) -> str:
        known = [*cls.formats, *(format + RELATIVE for format in cls.formats), *YOLO]
        refuse(column.format not in (None, *known), f"{name!r} has the format {column.format!r}. Use one of {known}.")
        return column.format or ""

    @property
    def is_relative(self) -> bool:
        return self.format in YOLO or self.format.endswith(RELATIVE)

    def absent(self, fill: Any) -> Stored:
        return self.decode([])

    def decode(self, stored: Any) -> Stored:
        if isinstance(stored, Resized):
            return Stored(self.rows_of(stored.value), stored.frame)
        return Stored(self.rows_of(stored))

    def rows_of(self, stored: Any) -> Places:
        raise NotImplementedError

    def gathered(self, values: list[Any]) -> Any:
        """Each key holds one number, or a list with that number of each object. An empty cell marks nothing."""
        cells = [_parsed(value) for value in values]
        if not any(isinstance(cell, (list, np.ndarray)) for cell in cells):
            return cells
        try:
            return [list(row) for row in zip(*cells, strict=True)]
        except (ValueError, TypeError):
            raise SampleError(f"has {values!r:.60} in {self.name!r}, whose lists differ in length") from None

    def numbers_in(self, stored: Any) -> Places:
        """Read an array or nested lists, any of which may be text."""
        stored = _parsed(stored)
        if isinstance(stored, list) and stored and isinstance(stored[0], str):
            stored = list(map(_parsed, stored))
        try:
            return np.array([] if stored is None else stored, np.float64)
        except (ValueError, TypeError):
            raise SampleError(
                f"has {stored!r:.60} in {self.name!r}, where lists of numbers should be. If each number has a name, "
                "give a list of their keys"
            ) from None

    def check(self, value: Stored, image_size: Shape, open_picture: OpenPicture) -> Stored:
        """Return the rows in the pixels of their frame."""
        frame = value.frame or ResizedFrom(image_size)
        if not self.is_relative:
            return Stored(value.rows, frame)
        return Stored(self._stretched(value.rows, frame.size[::-1], (0, 0)), frame)

    def _stretched(self, rows: Places, factors: Sequence[float], shifts: Sequence[float]) -> Places:
        rows, count = rows.copy(), self.pairs_in_a_row
        rows[..., : 2 * count] = rows[..., : 2 * count] * ([*factors] * count) + [*shifts] * count
        return rows

    def doubt_of(self, opened: Any, image_size: Shape, orientation: int) -> Doubt | None:
        if orientation == 1 or not opened.rows.size:
            return None
        return Doubt(
            "unclear_pair",
            f"is turned as its EXIF says, and its {self.name!r} are not.",
            "If they were marked on the stored pixels, set exif_transpose=False. If upright, all is well.",
        )

    def marked(self, rows: Places) -> Places:
        """Return the coordinates of those rows that mark something, a row for each."""
        return rows

    def doubts_beside(self, checked: Sequence[tuple[Stored, Shape]]) -> list[Doubt]:
        filled = [(self.marked(value.rows), value.frame.size[::-1]) for value, _ in checked if value.frame]
        if not sum(len(rows) for rows, _ in filled):
            return []
        shares = np.concatenate([rows / ([*sides] * self.pairs_in_a_row) for rows, sides in filled])
        is_outside = (abs(shares - 0.5) > 0.5 + _TOLERATED_OVERHANG).any(axis=1)
        is_odd = is_outside | (shares[:, -2:] < shares[:, :2]).any(axis=1)
        if is_odd.mean() > _TOLERATED_SHARE:
            finding = f"{is_odd.mean():.0%} of which lie well outside their images or are inside out"
        elif max(rows.max(initial=0) for rows, _ in filled) <= 1 + _TOLERATED_OVERHANG:
            finding = "all of which lie in the first pixel"
        else:
            return []
        remedy = f"Check their format, {self.format!r}, and that they were marked on images of this size."
        return [Doubt("unclear_boxes", f"has {self.name!r}, {finding}.", remedy)]

    def render(self, value: Stored, context: SampleContext) -> Places:
        """Return the rows in the image's pixels. `Objects` takes them through the view."""
        if not context.image_size[0]:
            raise Ambiguous(ARRAYS_HAVE_NO_VIEW)
        checked = self.check(value, context.image_size, context.settings.open_picture)
        context.doubt = context.doubt or self.doubt_of(checked, context.image_size, context.orientation)
        return checked.rows if value.frame is None else self._stretched(checked.rows, *value.frame[1:])

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        return Ragged.joined(values) if isinstance(values[0], Ragged) else np.stack(values)


def _parsed(cell: Any) -> Any:
    """A table's cell may be empty, or hold a list as text."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError):
        return json.loads(cell) if cell.strip() else None
    return cell


def yolo_lines(text: Any, format: str) -> Places:
    """Return a row for each line: a class, a box, and then any points as triples."""
    try:
        lines = np.array([line.split() for line in text.splitlines() if line.strip()] or np.empty((0, 5)), np.float64)
    except (ValueError, AttributeError):
        lines = np.empty((1, 0))
    if format == "yolo_xy" and lines.shape[1] >= 5 and lines.shape[1] % 2:
        are_marked = (lines[:, 5::2] > 0) | (lines[:, 6::2] > 0)
        lines = np.insert(lines, range(7, lines.shape[1] + 1, 2), are_marked, axis=1)
    if lines.shape[1] < 5 or (lines.shape[1] - 5) % 3 or not set(lines[:, 7::3].flat) <= {0, 1, 2}:
        raise SampleError(
            f"has {text!r:.60}, which is not YOLO's class and four numbers on each line. For poses whose points have "
            "no marks, set the format 'yolo_xy'. Polygons are not read"
        )
    return lines
