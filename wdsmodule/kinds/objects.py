"""A sample's boxes and points move together, and what belongs to an object is dropped with its box."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsmodule.errors import SampleError
from wdsmodule.kinds.boxes import Boxes, BoxLabels
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.object_masks import ObjectMasks
from wdsmodule.kinds.points import Points
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.sample import Shape
from wdsmodule.transforms.coordinates import COORDINATES, Coordinates, Places


class Objects:
    def __init__(self, kinds: Mapping[str, Kind], owners: Mapping[str, str]) -> None:
        """`owners` has the boxes of each column that holds a value for each of them."""
        self.boxes = [name for name, kind in kinds.items() if isinstance(kind, Boxes)]
        self.points = {name: kind for name, kind in kinds.items() if isinstance(kind, Points)}
        self._owners = {name: owner for name, owner in owners.items() if {name, owner} <= kinds.keys()}
        self._masks = {name: kind for name, kind in kinds.items() if isinstance(kind, ObjectMasks)}
        self._labels = [name for name in self._owners if isinstance(kinds[name], BoxLabels)]

    def __bool__(self) -> bool:
        return bool(self.boxes or self.points)

    def gather(self, values: dict[str, Any], size: Shape) -> None:
        """Add the coordinates of all columns to a sample's rendered values, for the recipe to move."""
        for name, owner in self._owners.items():
            count = len(values[name]) if isinstance(values[name], (list, np.ndarray)) else "no list of"
            if count != (len(values[owner]) or int(name in self._masks)):
                raise SampleError(f"has {len(values[owner])} boxes in {owner!r}, but {count} entries in {name!r}")
        boxes = _joined([values[name] for name in self.boxes], 4)
        points = _joined([values[name][..., :2].reshape(-1, 2) for name in self.points], 2)
        values[COORDINATES] = Coordinates(size, boxes, points)

    def scatter(self, values: dict[str, Any]) -> None:
        """Give each column what has become of it."""
        moved: Coordinates = values.pop(COORDINATES)
        start, kept = 0, {}
        for name, kind in self.points.items():
            first, start = start, start + values[name].size // 3
            points, is_visible = moved.points[first:start], moved.is_visible[first:start]
            values[name] = kind.placed(values[name], points, is_visible, is_mirrored=moved.is_mirrored)
        start = 0
        for name in self.boxes:
            first, start = start, start + len(values[name])
            is_own = (moved.box_numbers >= first) & (moved.box_numbers < start) if len(self.boxes) > 1 else slice(None)
            kept[name] = moved.box_numbers[is_own] - first
            values[name] = Ragged.of(moved.boxes[is_own].astype(np.float32), moved.size)
        for name, owner in self._owners.items():
            value = values[name]
            values[name] = [value[place] for place in kept[owner]] if isinstance(value, list) else value[kept[owner]]
        values |= {name: kind.delivered(values[name]) for name, kind in self.points.items()}
        values |= {name: kind.delivered(values[name]) for name, kind in self._masks.items()}
        values |= {name: Ragged.of(values[name]) for name in self._labels}


def _joined(arrays: list[Places], width: int) -> Places:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty((0, width)), *arrays])
