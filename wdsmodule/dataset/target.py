"""What the rest of the package needs to know of a kind of target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from wdsmodule.config.keys import drawn_from
from wdsmodule.config.sections import Reading
from wdsmodule.dataset.fields import Fields, MissingField, only_field
from wdsmodule.dataset.labels import Labeler, label_text
from wdsmodule.errors import Ambiguous, ConfigError
from wdsmodule.formats.names import STORED_TARGET, UNNAMED_TARGET, column_name, field_kind, fields_named

_LESS_PLAIN_NAMES = ("class_name", "synset", "category")


@dataclass(frozen=True, slots=True)
class Stored:
    """A sample's target, before one epoch's choice, dropout or transform."""

    value: Any
    key: str | None = None  # where it came from; None for a folder's name
    weighted: Sequence[tuple[float, Stored]] = ()  # all that training draws from, if target_key has weights


@dataclass(frozen=True)
class Target(ABC):
    reading: Reading
    labeler: Labeler | None = None  # for kinds that have classes, once those are known

    noun: ClassVar[str]  # the kind of field that holds one, and its name in messages and tables
    json_names: ClassVar[tuple[str, ...]] = ()
    missing: ClassVar[Any]  # its value in a sample for prediction that has none
    field: ClassVar[str] = ""  # where `pack` writes it
    flips_by_default: ClassVar[bool] = True

    def read(self, fields: Fields) -> Stored:
        if weights := drawn_from(self.reading.target_key):
            return self._read_all(fields, weights)
        found = self.find(fields)
        return Stored(self.parsed(found.value), found.key)

    def _read_all(self, fields: Fields, weights: Mapping[str, float]) -> Stored:
        """A sample that lacks some of the keys draws among the others."""
        weighted = []
        for key, weight in weights.items():
            with suppress(MissingField):
                weighted.append((weight, Stored(self.parsed(fields.get(key, "target_key")), key)))
        if not weighted:
            self.parsed(self.find(fields).value)  # raises, with the choices
        return replace(weighted[0][1], weighted=weighted)

    def tallied(self, fields: Fields) -> str:
        """Return what a scan for the class list counts of a sample."""
        return label_text(self.find(fields).value)

    def class_tally(self, tally: Mapping[str, int]) -> Mapping[str, int]:
        """Turn the counts of those into counts of classes."""
        return tally

    def missing_value(self) -> Any:
        return self.missing

    def kept(self, stored: Stored) -> Any:
        """Return a value that reads back as this target, where `store` gives no field of its own."""
        return stored.value

    @abstractmethod
    def parsed(self, value: Any) -> Any:
        """Check and convert a value as the data holds it. Raise SampleError if it will not do."""

    def choose(self, stored: Stored, draw: float) -> Any:
        """Return what the model gets. `draw` is uniform in [0, 1) for training, and 0 for evaluation."""
        return stored.value

    def null(self, value: Any, num_classes: int | None) -> Any:
        """Return what dropout puts in its place."""
        raise ConfigError(f"target_type={self.reading.target_type!r} has no use for target_dropout. Unset one.")

    def collate(self, values: list[Any]) -> Any:
        return np.array(values, np.int64)

    def store(self, stored: Stored) -> bytes | None:
        """Return its field in a packed shard, or None if the sample's other fields hold it well enough."""
        return None

    def row(self, stored: Stored) -> dict[str, Any]:
        """Return its columns in a table that reads back."""
        return {self.noun: stored.value}

    def cells(self, stored: Stored) -> dict[str, Any]:
        """Return its columns in a table for people."""
        return self.row(stored)

    def shown(self, stored: Stored) -> str:
        return str(self.choose(stored, 0))

    def statistics(self, stored: Stored) -> dict[str, list[int]]:
        """Return numbers whose range `inspect` reports."""
        return {}

    def wants(self, field: str) -> bool:
        return field_kind(field) in (self.noun, "json") or field in fields_named(self.reading.target_key, STORED_TARGET)

    def find(self, fields: Fields) -> Stored:
        """Return the value as the data holds it."""
        if key := self.reading.target_key:
            return Stored(fields.get(key, "target_key"), key)
        if fields.sample.folder is not None:
            return Stored(fields.sample.folder)
        names = tuple(fields.sample.fields)
        if f"{STORED_TARGET}.npy" in names:
            return Stored(fields.get(STORED_TARGET, "target_key"), STORED_TARGET)
        if field := only_field(names, (self.noun,), "target_key"):
            return Stored(fields.text(field), field)
        field = only_field(names, ("json",), "target_key")
        if field and isinstance(document := fields.document(field), dict):
            keys = [f"{field}:{name}" for name in _target_names(tuple(document), self.json_names)]
            if len(keys) > 1:
                raise Ambiguous(f"has several {self.noun}s. Set target_key to one of {keys}.")
            if keys:
                return Stored(fields.get(keys[0], "target_key"), keys[0])
        choices = self.choices(fields)
        remedy = (
            "Set target_type='none'"
            if choices == "[]"
            else f"Set target_key to one of {choices}, or change target_type"
        )
        raise MissingField(f"has no {self.noun}. {remedy}")

    def choices(self, fields: Fields) -> str:
        """List the keys that could be this kind of target."""
        return fields.choices()

    def check_unambiguous(self, fields: tuple[str, ...]) -> None:
        if not self.reading.target_key:
            only_field(fields, (self.noun,), "target_key")


@lru_cache(maxsize=256)
def _target_names(present: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
    """`label` beside `class_name` is one thing said twice, but `caption` beside `text` may be two."""
    if STORED_TARGET in present:
        return [STORED_TARGET]
    found = [name for name in present if column_name(name) in known]
    plain = [name for name in found if column_name(name) not in _LESS_PLAIN_NAMES]
    unnamed = [name for name in present if column_name(name) == UNNAMED_TARGET]
    return plain or found or unnamed[:1]
