"""The kinds of target."""

from __future__ import annotations

from typing import Any

from wdsmodule.config.sections import TargetType
from wdsmodule.dataset.fields import Fields, MissingField
from wdsmodule.dataset.labels import label_text
from wdsmodule.dataset.numeric_targets import MultiLabel, Value
from wdsmodule.dataset.target import Stored, Target
from wdsmodule.formats.names import CAPTION_KEYS, LABEL_KEYS


class Label(Target):
    noun = "label"
    json_names = LABEL_KEYS
    missing = -1
    field = "cls"

    def parsed(self, value: Any) -> int:
        assert self.labeler is not None
        return self.labeler(label_text(value))

    def null(self, value: Any, num_classes: int | None) -> int | None:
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

    def null(self, value: Any, num_classes: int | None) -> str:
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

    def kept(self, stored: Stored) -> None:
        return None

    def shown(self, stored: Stored) -> str:
        return ""

    def wants(self, field: str) -> bool:
        return False

    def find(self, fields: Fields) -> Stored:
        return Stored(None)


TARGETS: dict[TargetType, type[Target]] = {
    "c2i": Label,
    "t2i": Caption,
    "none": NoTarget,
    "multilabel": MultiLabel,
    "value": Value,
}
