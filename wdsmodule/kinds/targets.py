"""What a target can do beyond any other kind, and the targets that are no arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.names import CAPTION_KEYS, LABEL_KEYS, STORED_TARGET
from wdsmodule.kinds.kind import Kind, SampleContext
from wdsmodule.kinds.labeler import Labeler, are_mostly_words, label_text


class Target(Kind):
    """The defaults suit a target that is an array."""

    noun: ClassVar[str] = "label"  # the kind of field that holds one, and its name in messages and tables
    json_names: ClassVar[tuple[str, ...]] = LABEL_KEYS
    flips_by_default: ClassVar[bool] = True

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        if len(shapes := {np.shape(value) for value in values}) > 1:
            raise ConfigError(
                f"The targets of one batch have the shapes {listed(shapes, 3)}. Pad them in a collate_fn."
            )
        return np.stack(values)

    def missing(self) -> Any:
        """Return its value in a sample for prediction that has none."""
        raise NotImplementedError

    def dropped(self, value: Any, num_classes: int | None) -> Any:
        """Return what dropout puts in the place of a rendered value."""
        return np.zeros_like(value)

    def kept(self, value: Any) -> Any:
        """Return a value that reads back as this target, where `encode` gives no field."""
        return value

    def row(self, value: Any) -> dict[str, Any]:
        """Return its columns in a table that reads back."""
        return {STORED_TARGET: np.asarray(self.kept(value)).tolist()}

    def cells(self, value: Any) -> dict[str, Any]:
        """Return its columns in a table for people."""
        return {self.noun: self.shown(value)}

    def shown(self, value: Any) -> str:
        return str(value)


@dataclass(frozen=True)
class Classified(Target):
    """It has a labeler once the class list of all splits is known."""

    labeler: Labeler = field(default=Labeler({}, None, by_name=False), metadata={"is_cached": False})
    has_names: bool = False  # most of the probed labels are words
    has_sentences: bool = False  # most of them differ and have several words, as captions do

    def fitted(self, values: Sequence[Any]) -> Classified:
        tally = Counter[str]()
        for value in values:
            with suppress(SampleError):
                tally[self.tallied(value)] += 1
        has_sentences = 2 * sum(" " in text for text in tally) > len(values)
        return replace(self, has_names=are_mostly_words(self.class_tally(tally)), has_sentences=has_sentences)

    def tallied(self, stored: Any) -> str:
        """Return what a scan for the class list counts of a stored value."""
        return label_text(stored)

    def class_tally(self, tally: Mapping[str, int]) -> Mapping[str, int]:
        """Convert counts of raw labels into counts for each class."""
        return tally


class Label(Classified):
    def decode(self, stored: Any) -> int:
        return self.labeler(label_text(stored))

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        return np.array(values, np.int64)

    def encode(self, value: int) -> dict[str, bytes]:
        return {"cls": b"%d" % value}

    def missing(self) -> int:
        return -1

    def dropped(self, value: Any, num_classes: int | None) -> int | None:
        return num_classes

    def row(self, value: int) -> dict[str, Any]:
        return {"label": value}

    def cells(self, value: int) -> dict[str, Any]:
        return {"label": value, "class_name": self.shown(value)} if self.labeler.places else self.row(value)

    def shown(self, value: int) -> str:
        return self.labeler.shown(value)


@dataclass(frozen=True)
class Caption(Target):
    """Its decoded value is the list of a sample's captions."""

    separator: str | None = None

    noun = "caption"
    json_names = CAPTION_KEYS
    flips_by_default = False  # a caption may say "left"

    def decode(self, stored: Any) -> list[str]:
        values = stored if isinstance(stored, list) else [stored]
        if not values or not all(isinstance(one, (str, int, float)) for one in values):
            raise SampleError(f"has {stored!r:.60} where a caption should be. Set target_key to the text within it")
        if self.separator is None:
            return [str(one) for one in values]
        pieces = (piece.strip() for one in values for piece in str(one).split(self.separator))
        return [piece for piece in pieces if piece] or [""]

    def render(self, value: list[str], context: SampleContext) -> str:
        return value[int(context.choice * len(value))]

    def collate(self, values: list[Any], notices: set[Notice]) -> list[str]:
        return values

    def encode(self, value: list[str]) -> dict[str, bytes]:
        """Several captions stay in their JSON."""
        return {"txt": value[0].encode(errors="backslashreplace")} if len(value) == 1 else {}

    def missing(self) -> list[str]:
        return [""]

    def dropped(self, value: Any, num_classes: int | None) -> str:
        return ""

    def row(self, value: list[str]) -> dict[str, Any]:
        return {"caption": value[0] if len(value) == 1 else value}

    def cells(self, value: list[str]) -> dict[str, Any]:
        return {"caption": "\n".join(value)}

    def shown(self, value: list[str]) -> str:
        return value[0]


class NoTarget(Target):
    """Its column has no place in the data, so every sample gets the missing value."""

    noun = "nothing"

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        return np.array(values, np.int64)

    def missing(self) -> int:
        return 0

    def row(self, value: Any) -> dict[str, Any]:
        return {}

    cells = row

    def shown(self, value: Any) -> str:
        return ""
