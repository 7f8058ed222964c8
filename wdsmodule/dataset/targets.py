"""The kinds of target. Each class holds all that the rest of the package needs to know of its kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from wdsmodule.config.sections import Reading, TargetType
from wdsmodule.dataset.fields import Fields, MissingField, only_field
from wdsmodule.dataset.labels import Labeler, label_text
from wdsmodule.errors import Ambiguous, ConfigError
from wdsmodule.formats.names import CAPTION_KEYS, LABEL_KEYS, UNNAMED_TARGET, alternatives, column_name, field_kind

_LESS_PLAIN_NAMES = ("class_name", "synset", "category")


@dataclass(frozen=True, slots=True)
class Stored:
    """A sample's target, before one epoch's choice, dropout or transform."""

    value: Any
    key: str | None = None  # where it came from; None for a folder's name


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
        found = self.find(fields)
        return Stored(self.parsed(found.value), found.key)

    @abstractmethod
    def parsed(self, value: Any) -> Any:
        """Check and convert a value as the data holds it. Raise SampleError if it will not do."""

    def choose(self, stored: Stored, draw: float) -> Any:
        """Return what the model gets. `draw` is uniform in [0, 1) for training, and 0 for evaluation."""
        return stored.value

    def null(self, num_classes: int | None) -> Any:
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
        named = alternatives(self.reading.target_key or "")
        return field_kind(field) in (self.noun, "json") or any(field == name for name, _ in named)

    def find(self, fields: Fields) -> Stored:
        """Return the value as the data holds it."""
        if key := self.reading.target_key:
            return Stored(fields.get(key, "target_key"), key)
        if fields.sample.folder is not None:
            return Stored(fields.sample.folder)
        names = tuple(fields.sample.fields)
        if field := only_field(names, (self.noun,), "target_key"):
            return Stored(fields.text(field), field)
        field = only_field(names, ("json",), "target_key")
        if field and isinstance(document := fields.document(field), dict):
            keys = [f"{field}:{name}" for name in _target_names(tuple(document), self.json_names)]
            if len(keys) > 1:
                raise Ambiguous(f"has several {self.noun}s. Set target_key to one of {keys}.")
            if keys:
                return Stored(fields.get(keys[0], "target_key"), keys[0])
        choices = fields.choices()
        remedy = (
            "Set target_type='none'"
            if choices == "[]"
            else f"Set target_key to one of {choices}, or change target_type"
        )
        raise MissingField(f"has no {self.noun}. {remedy}")

    def check_unambiguous(self, fields: tuple[str, ...]) -> None:
        if not self.reading.target_key:
            only_field(fields, (self.noun,), "target_key")


@lru_cache(maxsize=256)
def _target_names(present: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
    """`label` beside `class_name` is one thing said twice, but `caption` beside `text` may be two."""
    found = [name for name in present if column_name(name) in known]
    plain = [name for name in found if column_name(name) not in _LESS_PLAIN_NAMES]
    unnamed = [name for name in present if column_name(name) == UNNAMED_TARGET]
    return plain or found or unnamed[:1]


class Label(Target):
    noun = "label"
    json_names = LABEL_KEYS
    missing = -1
    field = "cls"

    def parsed(self, value: Any) -> int:
        assert self.labeler is not None
        return self.labeler(label_text(value))

    def null(self, num_classes: int | None) -> int | None:
        return num_classes

    def store(self, stored: Stored) -> bytes:
        return b"%d" % stored.value

    def cells(self, stored: Stored) -> dict[str, Any]:
        has_names = self.labeler is not None and self.labeler.places
        return {**self.row(stored), "class_name": self.shown(stored)} if has_names else self.row(stored)

    def shown(self, stored: Stored) -> str:
        return self.labeler.shown(stored.value) if self.labeler else str(stored.value)


class Caption(Target):
    """Its stored value is the list of a sample's captions."""

    noun = "caption"
    json_names = CAPTION_KEYS
    missing = ("",)
    field = "txt"
    flips_by_default = False  # a caption may say "left"

    def parsed(self, value: Any) -> list[str]:
        values = value if isinstance(value, list) else [value]
        if not values or not all(isinstance(one, (str, int, float)) for one in values):
            raise MissingField(f"has {value!r:.60} where a caption should be. Set target_key to the text within it")
        separator = self.reading.caption_separator
        if separator is None:
            return [str(one) for one in values]
        pieces = (piece.strip() for one in values for piece in str(one).split(separator))
        return [piece for piece in pieces if piece] or [""]

    def choose(self, stored: Stored, draw: float) -> str:
        return stored.value[int(draw * len(stored.value))]

    def null(self, num_classes: int | None) -> str:
        return ""

    def collate(self, values: list[Any]) -> list[str]:
        return values

    def store(self, stored: Stored) -> bytes | None:
        """Several captions stay in their JSON."""
        return stored.value[0].encode(errors="backslashreplace") if len(stored.value) == 1 else None

    def row(self, stored: Stored) -> dict[str, Any]:
        return {"caption": stored.value[0] if len(stored.value) == 1 else stored.value}

    def cells(self, stored: Stored) -> dict[str, Any]:
        return {"caption": "\n".join(stored.value)}

    def statistics(self, stored: Stored) -> dict[str, list[int]]:
        return {"caption_characters": list(map(len, stored.value))}


class NoTarget(Target):
    noun = "nothing"
    missing = 0

    def parsed(self, value: Any) -> int:
        return 0

    def row(self, stored: Stored) -> dict[str, Any]:
        return {}

    def shown(self, stored: Stored) -> str:
        return ""

    def wants(self, field: str) -> bool:
        return False

    def find(self, fields: Fields) -> Stored:
        return Stored(None)


TARGETS: dict[TargetType, type[Target]] = {"c2i": Label, "t2i": Caption, "none": NoTarget}
