"""Values that reach the batch as they are stored, such as extras."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wdsmodule.doubts import Doubt, Notice
from wdsmodule.kinds.kind import Kind

TYPES = ("bool", "int64", "float32", "other")  # each holds all the values of those before it


def type_of(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64" if abs(value) < 2**63 else "other"
    return "float32" if isinstance(value, float) else "other"


def widest(types: Iterable[str]) -> str:
    return max(types, key=TYPES.index, default="other")


@dataclass(frozen=True)
class Plain(Kind):
    """Numbers of one type for all batches. Arrays of one shape are stacked, and anything else stays a list."""

    name: str
    type: str = "other"

    def fitted(self, values: Sequence[Any]) -> Plain:
        return replace(self, type=widest(map(type_of, values)))

    def merged(self, other: Plain) -> Plain:
        return replace(self, type=widest([self.type, other.type]))

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        """No value is ever cut to fit the settled type."""
        needed = "other" if self.type == "other" else widest([self.type, *map(type_of, values)])
        if needed != self.type:
            finding = (
                f"The extra {self.name!r} was {self.type} in the samples looked at during setup, but some batches "
                "need another type."
            )
            notices.add(Doubt("uneven_values", finding, "Store one type of value, or convert it in the model."))
        if needed != "other":
            return np.array(values, needed)
        if not all(isinstance(value, np.ndarray) for value in values):
            return values
        if len({value.shape for value in values}) == 1:
            return np.stack(values)
        return [value.copy() for value in values]
