"""Points in an image, such as joints or landmarks. Each is a row of x, y and a mark that is 0 if it is not visible."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.columns import Column
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.located import RELATIVE, YOLO, Located, yolo_lines
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.transforms.coordinates import Places

ANY = -1  # the length of an axis in which samples differ


@dataclass(frozen=True)
class Points(Located):
    flip_pairs: tuple[tuple[int, ...], ...] | None = None
    axes: tuple[int, ...] = (ANY,)  # of a sample's rows: its points, after its objects if it has several

    options = ("format", "flip_pairs")
    formats = ("xy", "xyv")
    pairs_in_a_row = 1

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        pairs = None if column.flip_pairs is None else tuple(map(tuple, column.flip_pairs))
        return cls(name, cls.format_of(name, column), pairs)

    @property
    def are_of_objects(self) -> bool:
        return len(self.axes) == 2

    @property
    def is_ragged(self) -> bool:
        return self.axes[0] == ANY

    def fitted(self, values: Sequence[Any]) -> Kind:
        shapes = set()
        for value in values:
            with suppress(SampleError):
                shapes.add(self._triples(value).shape[:-1])
        counts = {shape[-1] for shape in shapes if 0 not in shape}
        count = counts.pop() if len(counts) == 1 else ANY
        if self.flip_pairs and any(0 not in shape for shape in shapes) and max(map(max, self.flip_pairs)) >= count:
            found = "samples differ in their number" if counts else f"there are {max(count, 0)}, counted from 0"
            raise ConfigError(f"flip_pairs names points that {self.name!r} lacks: {found}. Correct them.")
        has_objects = any(len(shape) == 2 and 0 not in shape for shape in shapes) and count != ANY
        return replace(self, axes=(ANY, count) if has_objects else (count,))

    def merged(self, other: Points) -> Kind:
        if (self.axes == other.axes) or not (self.are_of_objects or other.are_of_objects):
            return self if self.axes == other.axes else replace(self, axes=(ANY,))
        raise ConfigError(f"The sources differ in their {self.name!r}, of the shapes {self.axes} and {other.axes}.")

    def _triples(self, stored: Any) -> Places:
        format = self.format.removesuffix(RELATIVE)
        if format in YOLO:
            lines = yolo_lines(stored, format) if stored else np.empty((0, 5))
            return lines[:, 5:].reshape(len(lines), (lines.shape[1] - 5) // 3, 3)
        numbers = self.numbers_in(_with_unmarked_objects(stored))
        if not numbers.size:
            return np.empty((0, 3))
        width = len(format) or (numbers.shape[-1] if numbers.ndim and numbers.shape[-1] in (2, 3) else 0)
        if not width or not numbers.ndim or numbers.shape[-1] % width:
            raise SampleError(f"has {stored!r:.60} in {self.name!r}. Set its format to 'xy' or 'xyv', as it is stored")
        if numbers.ndim == 1 or numbers.shape[-1] != width:
            numbers = numbers.reshape(*numbers.shape[:-1], -1, width)
        marks = numbers[..., 2:] if width == 3 else np.ones_like(numbers[..., :1])
        is_marked = np.isfinite(numbers).all(axis=-1, keepdims=True) & (marks > 0)
        return np.where(is_marked, np.concatenate([numbers[..., :2], marks], axis=-1), 0)

    def rows_of(self, stored: Any) -> Places:
        rows = self._triples(stored)
        if not rows.size:
            return np.zeros((*(max(0, length) for length in self.axes), 3))
        if rows.ndim - 1 != len(self.axes) or self.axes[-1] not in (ANY, rows.shape[-2]):
            raise SampleError(f"has {self.name!r} of the shape {rows.shape[:-1]}, where the others have {self.axes}")
        return rows

    def marked(self, rows: Places) -> Places:
        return rows[rows[..., 2] > 0][:, :2]

    def placed(self, rows: Places, points: Places, is_visible: NDArray[np.bool_], *, is_mirrored: bool) -> Places:
        """Return the rows at the places that their `points` have moved to."""
        marks = rows[..., 2:] * is_visible.reshape(*rows.shape[:-1], 1)
        rows = np.where(marks > 0, np.concatenate([points.reshape(*rows.shape[:-1], 2), marks], axis=-1), 0)
        for one, other in self.flip_pairs or () if is_mirrored else ():
            rows[..., [one, other], :] = rows[..., [other, one], :]
        return rows

    def delivered(self, rows: Places) -> Any:
        return Ragged.of(rows.astype(np.float32)) if self.is_ragged else rows.astype(np.float32)


def _with_unmarked_objects(stored: Any) -> Any:
    """Beside persons with their joints, other objects have none."""
    marked = [rows for rows in stored if isinstance(rows, list) and rows] if isinstance(stored, list) else []
    if not marked or len(marked) == len(stored):
        return stored
    return [rows or np.full(np.shape(marked[0]), np.nan) for rows in stored]
