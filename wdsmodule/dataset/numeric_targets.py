"""Targets that are arrays: several labels, and values."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.conditions import parse_number
from wdsmodule.config.keys import taken_together
from wdsmodule.dataset.fields import Fields, MissingField
from wdsmodule.dataset.labels import label_text
from wdsmodule.dataset.target import Stored, Target
from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.names import LABEL_KEYS, STORED_TARGET, field_kind, fields_named

_LABEL_SEPARATORS = re.compile(r"[,;|]")
_HALF_EXPONENT = 0x7C00  # all set in an infinity or NaN


class _Numbers(Target):
    """A target that is an array, and may be gathered from several columns."""

    noun = "label"
    json_names: ClassVar[tuple[str, ...]] = LABEL_KEYS

    def find(self, fields: Fields) -> Stored:
        columns = taken_together(self.reading.target_key)
        if not columns:
            return super().find(fields)
        return Stored([fields.get(column, "target_key") for column in columns], self.reading.target_key)

    def null(self, value: Any, num_classes: int | None) -> Any:
        return np.zeros_like(value)

    def collate(self, values: list[Any]) -> Any:
        if len(shapes := {np.shape(value) for value in values}) > 1:
            raise ConfigError(
                f"The targets of one batch have the shapes {listed(shapes, 3)}. Pad them in a collate_fn."
            )
        return np.stack(values)

    def row(self, stored: Stored) -> dict[str, Any]:
        return {STORED_TARGET: np.asarray(self.kept(stored)).tolist()}

    def cells(self, stored: Stored) -> dict[str, Any]:
        return {self.noun: self.shown(stored)}


class MultiLabel(_Numbers):
    """Its value is a float32 vector with a one for each of the sample's classes."""

    def tallied(self, fields: Fields) -> str:
        value = self.find(fields).value
        return json.dumps(_as_plain(value)) if not isinstance(value, str) else value.strip()

    def class_tally(self, tally: Mapping[str, int]) -> Mapping[str, int]:
        """Spaces separate names only if nothing else does anywhere."""
        has_marks = any(_LABEL_SEPARATORS.search(text) for text in tally)
        counts = Counter[str]()
        for text, count in tally.items():
            items = _listed_items(text, is_one_name=has_marks)
            if _is_multi_hot(items):
                items = [str(place) for place in range(len(items))]
            counts.update(dict.fromkeys(map(str, items), count))
        return counts

    def parsed(self, value: Any) -> NDArray[np.float32]:
        labeler = self.labeler
        assert labeler is not None
        vector = self.missing_value()
        items = _as_plain(value)
        if not isinstance(items, list):
            items = _listed_items(str(items).strip(), is_one_name=str(items).strip() in labeler.places)
        if taken_together(self.reading.target_key) or (_is_multi_hot(items) and len(items) == len(vector)):
            return _shares(items)
        vector[[labeler(label_text(item)) for item in items]] = 1
        return vector

    def missing_value(self) -> NDArray[np.float32]:
        if self.labeler is None or self.labeler.count is None:
            raise ConfigError("target_type='multilabel' needs the number of classes. Set classes or num_classes.")
        return np.zeros(self.labeler.count, np.float32)

    def kept(self, stored: Stored) -> Any:
        return stored.value if len(stored.value) > 2 else np.flatnonzero(stored.value)

    def shown(self, stored: Stored) -> str:
        assert self.labeler is not None
        return ", ".join(map(self.labeler.shown, np.flatnonzero(stored.value).tolist()))


def _as_plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _listed_items(text: str, *, is_one_name: bool) -> list[Any]:
    """Read a list as JSON or Python prints it, or names between separators."""
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        with suppress(ValueError, SyntaxError, RecursionError, TypeError):
            return list(ast.literal_eval(text))
        text = text.strip("[]")
    if _LABEL_SEPARATORS.search(text):
        return [name.strip() for name in _LABEL_SEPARATORS.split(text) if name.strip()]
    return [text] if is_one_name and text else text.split()


def _is_multi_hot(items: list[Any]) -> bool:
    """A list of labels repeats none, so three or more zeros and ones are a mark for each class."""
    numbers = map(parse_number, items)
    return len(items) > 2 and all(number is not None and 0 <= number <= 1 for number in numbers)


def _shares(items: list[Any]) -> NDArray[np.float32]:
    shares = [{"true": 1.0, "false": 0.0}.get(str(item).strip().lower(), parse_number(item)) for item in items]
    if not all(share is not None and 0 <= share <= 1 for share in shares):
        raise SampleError(f"has the marks {items!r:.60}, which are not all from 0 to 1")
    return np.array(shares, np.float32)


class Value(_Numbers):
    """Numbers as float32, or an array as it is stored."""

    json_names = (*LABEL_KEYS, "value", "score")
    missing = np.float32("nan")

    def parsed(self, value: Any) -> NDArray[Any]:
        if isinstance(value, str):
            value = _listed_items(value.strip(), is_one_name=False) if value.strip().startswith("[") else value
        if not isinstance(value, np.ndarray):
            value = _as_floats(value)
        if not _is_finite(value):
            raise SampleError("has a target that is not finite")
        return value

    def choices(self, fields: Fields) -> str:
        of_image = fields_named(self.reading.image_key)
        arrays = [name for name in fields.sample.fields if field_kind(name) == "array"]
        has_other_image = bool(of_image) or any(field_kind(name) == "image" for name in fields.sample.fields)
        return fields.choices(also=[name for name in arrays if has_other_image and name not in of_image])

    def choose(self, stored: Stored, draw: float) -> NDArray[Any]:
        return np.array(stored.value)  # a copy that the user may write to

    def shown(self, stored: Stored) -> str:
        value = np.asarray(stored.value)
        return str(value.tolist()) if value.size <= 16 else f"{value.dtype}{list(value.shape)}"


def _is_finite(values: NDArray[Any]) -> bool:
    if values.dtype == np.float16:  # numpy tests these one at a time, which takes longer than reading an embedding
        exponents = values.view(np.uint16) & _HALF_EXPONENT
        return bool(exponents.max(initial=0) != _HALF_EXPONENT)
    return bool(np.isfinite(values).all())


def _as_floats(value: Any) -> NDArray[np.float32]:
    with suppress(ValueError, TypeError):
        return np.array(value, np.float32)
    numbers = list(map(parse_number, value)) if isinstance(value, list) else parse_number(value)
    if numbers is None or (isinstance(numbers, list) and None in numbers):
        raise MissingField(f"has {value!r:.60} where numbers should be. Set target_key to a field of numbers")
    return np.array(numbers, np.float32)
