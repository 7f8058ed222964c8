"""From a stored label, a number or a name, to its place in the one class list of all splits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wdsmodule.errors import SampleError

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}(?=(\.0*)?$)")


def label_text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, (str, int, float)) or not (text := str(value).strip()):
        raise SampleError(f"has the label {value!r:.60}, which is neither one number nor a name")
    return text


def as_number(text: str) -> int | None:
    return int(match[0]) if (match := _INTEGER.match(text)) else None


@dataclass(frozen=True)
class Labeler:
    """Labels the samples of one source."""

    places: Mapping[str, int]
    count: int | None
    by_name: bool  # even a label that looks like a number is a name, as folders are
    own_names: Sequence[str] | None = None  # what its numbers stand for, where that is not the common list

    def name(self, text: str) -> str | None:
        """Return the class name that a label is or stands for, or None if it is a number in the common list."""
        number = None if self.by_name else as_number(text)
        if number is None:
            return text
        return self.own_names[number] if self.own_names and 0 <= number < len(self.own_names) else None

    @cached_property
    def _names(self) -> dict[int, str]:
        return {label: name for name, label in self.places.items()}

    def shown(self, label: int) -> str:
        return self._names.get(label, str(label))

    def __call__(self, text: str) -> int:
        if (name := self.name(text)) is not None:
            if name not in self.places:
                known = "one of the classes" if self.places else "a number. If labels are names, list them in classes"
                raise SampleError(f"has the label {name!r:.60}, which is not {known}")
            return self.places[name]
        number = as_number(text) or 0
        count = len(self.own_names) if self.own_names else self.count
        if number < 0:
            raise SampleError(f"has the label {number}, which means unlabelled")
        if count is not None and number >= count:
            raise SampleError(f"has the label {number}, out of range for {count} classes")
        return number
