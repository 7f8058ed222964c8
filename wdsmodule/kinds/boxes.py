"""The boxes around an image's objects, and their labels."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wdsmodule.config.columns import Column
from wdsmodule.config.sections import refuse
from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.ids import Ids
from wdsmodule.kinds.kind import Kind, SampleContext
from wdsmodule.kinds.labeler import label_text
from wdsmodule.kinds.located import RELATIVE, YOLO, Located, Stored, yolo_lines
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.kinds.targets import Classified, listed_items
from wdsmodule.transforms.coordinates import Places

# What each format's four numbers are multiplied by to give the left, top, right and bottom.
_TO_CORNERS = {
    "xyxy": np.eye(4),
    "xywh": np.array([[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1.0]]),
    "cxcywh": np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
    "yxyx": np.eye(4)[[1, 0, 3, 2]],
}


def _has_own_format(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"format", "boxes"}


def holds_own_boxes(value: Any) -> bool:
    return _has_own_format(value) or (isinstance(value, dict) and any(map(holds_own_boxes, value.values())))


class Boxes(Located):
    """A Dataset's `BoundingBoxes` arrive as a mapping that has their format too."""

    options = ("format", "labels")
    formats = tuple(_TO_CORNERS)
    pairs_in_a_row = 2

    @property
    def is_ragged(self) -> bool:
        return True

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        refuse(not isinstance(column.labels or "", str), f"The labels of {name!r} are the key of each box's label.")
        return cls(name, cls.format_of(name, column))

    def companions(self, name: str, column: Column) -> Mapping[str, tuple[str, Kind]]:
        if isinstance(column.labels, str):
            return {f"{name}_labels": (column.labels, BoxLabels())}
        return {f"{name}_labels": (column.parsed_key, BoxLabels(yolo=self.format))} if self.format in YOLO else {}

    def fitted(self, values: Sequence[Any]) -> Kind:
        told = {value["format"] for value in values if _has_own_format(value)}
        if values and len(told | {self.format} - {""}) != 1:
            raise ConfigError(
                f"The boxes {self.name!r} are stored as {sorted(told)}, so leave their format unset."
                if told
                else f"The format of the boxes {self.name!r} is never guessed. Give 'xyxy' for left, top, right and "
                "bottom, 'xywh' for COCO's left, top, width and height, 'cxcywh', 'yxyx', or 'yolo' for its files. "
                f"Add {RELATIVE!r} for numbers from 0 to 1."
            )
        if told - _TO_CORNERS.keys():
            raise ConfigError(f"The boxes {self.name!r} are stored as {sorted(told)}. Rotated boxes are not read.")
        return replace(self, format=self.format or min(told, default="xyxy"))

    def rows_of(self, stored: Any) -> Places:
        format = "cxcywh" if self.format in YOLO else self.format.removesuffix(RELATIVE)
        if _has_own_format(stored) and stored["format"] in _TO_CORNERS:
            format, stored = stored["format"], stored["boxes"]
        is_yolos_text = self.format in YOLO and isinstance(stored, str)
        rows = yolo_lines(stored, self.format)[:, 1:5] if is_yolos_text else self.numbers_in(stored)
        if np.isnan(rows).all():  # the empty cells of an image without objects
            return np.empty((0, 4))
        if rows.size and (rows.ndim not in (1, 2) or rows.shape[-1] != 4 or not np.isfinite(rows).all()):
            raise SampleError(f"has {stored!r:.60} in {self.name!r}, where each box should be four numbers")
        return rows.reshape(-1, 4) @ _TO_CORNERS[format]

    def render(self, value: Stored, context: SampleContext) -> Places:
        if (value.rows[:, 2:] < value.rows[:, :2]).any():
            raise SampleError(f"has a box in {self.name!r} that is inside out, if its format is {self.format!r}")
        return super().render(value, context)


@dataclass(frozen=True)
class BoxLabels(Classified):
    """A label for each box. Numbers stay as they are stored."""

    yolo: str = ""  # the format of the lines that begin with them, if they are YOLO's

    @property
    def is_ragged(self) -> bool:
        return True

    def _texts(self, stored: Any) -> list[str]:
        if self.yolo:
            return [f"{number:g}" for number in yolo_lines(stored, self.yolo)[:, 0].tolist()]
        if isinstance(stored, str):
            stored = listed_items(stored.strip(), is_one_name=True)
        return list(map(label_text, stored if isinstance(stored, (list, np.ndarray)) else [stored]))

    def tallied(self, stored: Any) -> str:
        return json.dumps(sorted(set(self._texts(stored))))

    def class_tally(self, tally: Mapping[str, int]) -> Mapping[str, int]:
        counts = Counter[str]()
        for texts, count in tally.items():
            counts.update(dict.fromkeys(json.loads(texts), count))
        return counts

    def absent(self, fill: Any) -> Ids:
        return np.empty(0, np.int64)

    def decode(self, stored: Any) -> Ids:
        are_numbers = type(stored) is list and all(type(label) is int and 0 <= label < 2**63 for label in stored)
        if are_numbers and not self.labeler.by_name:  # which is the usual case, and many times as fast
            return np.array(stored, np.int64)
        return np.array(list(map(self.labeler, self._texts(stored))), np.int64)

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        return Ragged.joined(values)
