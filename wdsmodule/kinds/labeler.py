"""From a stored label, a number or a name, to its place in the one class list of all splits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from wdsmodule.config.class_names import is_placeholder
from wdsmodule.errors import SampleError
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import composed

_WRAPPED = re.compile(r"(?:tensor|array|(?:np|numpy)\.u?int\d*)?[(\[]{1,2}\s*([^(),\[\]]+?)\s*[)\]]{1,2}|b'(.*)'")
_INTEGER = re.compile(r"([+-]?\d{1,18})(?:\.0*|,0{1,2})?")
_SCIENTIFIC = re.compile(r"[+-]?\d\.\d+[eE][+-]?\d{1,2}")  # as numpy's savetxt writes a label
UNKNOWN_CLASS = re.compile(
    r"has the label .*, (out of range|which is not (one of|a number))"
)  # as a bad sample's reason
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f]")


def label_text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, (str, int, float)) or not (text := str(value).strip()):
        hint = ". For several, set target_type to 'multilabel' or 'value'" if isinstance(value, list) else ""
        raise SampleError(f"has the label {value!r:.60}, which is neither one number nor a name{hint}")
    if _BINARY.search(text):
        raise SampleError(f"has the label {text!r:.40}, which is binary data. Store labels as text")
    return text


@lru_cache(maxsize=1 << 15)
def as_number(text: str) -> int | None:
    """Return the whole number that `text` spells, in any of the ways that programs print one.

    >>> [as_number(text) for text in ("3", "3.0", "3,0", "3.000e+00", "tensor(3)", "[3]", "3.5", "3e1")]
    [3, 3, 3, 3, 3, 3, None, None]
    """
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] or wrapped[2]
    if integer := _INTEGER.fullmatch(text):
        return int(integer[1])
    is_whole = _SCIENTIFIC.fullmatch(text) and float(text).is_integer() and abs(float(text)) < 1e18
    return int(float(text)) if is_whole else None


def are_mostly_words(tally: Mapping[str, int]) -> bool:
    """A stray word among numbers is a bad sample, not a reason to renumber the classes."""
    return 2 * sum(count for text, count in tally.items() if as_number(text) is not None) < sum(tally.values())


@dataclass(frozen=True)
class Labeler:
    """Labels the samples of one source."""

    label_of: Mapping[str, int]  # the label of each name in the common class list
    count: int | None
    by_name: bool  # even a label that looks like a number is a name, as folders are
    source_names: Sequence[str] | None = None  # what the source's numbers stand for, if not for the common list
    names: Sequence[str] = field(default=(), compare=False)  # the common list, in which a name may repeat

    def name(self, text: str) -> str | None:
        """Return the class name that a label is or stands for, or None if it is a number in the common list."""
        is_number = text.lstrip("+-").replace(".", "").isdecimal() and not self._names_are_ids
        is_name = self.by_name or (text in self.label_of and not is_number)
        number = None if is_name else as_number(text)
        if number is None:
            return self.spelt(text)
        return (
            self.spelt(self.source_names[number])
            if self.source_names and 0 <= number < len(self.source_names)
            else None
        )

    def spelt(self, name: str) -> str:
        """Return a name with its accents as the class list has them."""
        return name if name in self.label_of or name.isascii() else self._by_composed.get(composed(name), name)

    @cached_property
    def _by_composed(self) -> dict[str, str]:
        return {composed(name): name for name in self.label_of}

    @property
    def takes_ids(self) -> bool:
        """Whether the class names are numbers, which samples hold in the place of their labels."""
        return bool(self.label_of) and (
            self._names_are_ids or (self.by_name and all(map(str.isdecimal, self.label_of)))
        )

    @cached_property
    def _names_are_ids(self) -> bool:
        """Whether the names are numbers that are too large to be labels, so that no number can mean both."""
        return not self.source_names and all(
            name.isdecimal() and int(name) >= len(self.names) for name in self.label_of
        )

    def shown(self, label: int) -> str:
        return self.names[label] if 0 <= label < len(self.names) else str(label)

    def __call__(self, text: str) -> int:
        if (name := self.name(text)) is not None:
            if name not in self.label_of:
                known = "one of the classes" if self.label_of else "a number. If labels are names, list them in classes"
                raise SampleError(f"has the label {name!r:.60}, which is not {known}")
            return self.label_of[name]
        number = as_number(text) or 0
        count = len(self.source_names) if self.source_names else self.count
        if number < 0:
            hint = ". If it is the negative class, set classes=['-1', '1']" if number == -1 and count == 2 else ""
            raise SampleError(f"has the label {number}, which means unlabelled{hint}")
        if count is not None and number >= count:
            hint = ". If labels count from 1, add a class for 0" if number == count else ""
            hint += ". To use only some classes, give all, and choose with keep_classes"
            raise SampleError(f"has the label {number}, out of range for {count} classes{hint}")
        if number < len(self.names) and is_placeholder(self.names[number]):
            raise SampleError(f"has the label {number}, which is not one of the classes")
        return number
