"""The kinds of target: a label, a caption, several labels, values, or none."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config import rules
from wdsmodule.config.columns import Column
from wdsmodule.config.conditions import parse_number
from wdsmodule.config.sections import Reading, refuse
from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import CAPTION_KEYS, LABEL_KEYS, STORED_TARGET
from wdsmodule.kinds.kind import Kind, SampleContext
from wdsmodule.kinds.labeler import Labeler, are_mostly_words, label_text

_LABEL_SEPARATORS = re.compile(r"[,;|]")
_HALF_EXPONENT = 0x7C00  # all set in an infinity or NaN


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
        """Return the value that a sample to predict on gets if it has no target."""
        raise NotImplementedError

    def dropped(self, value: Any, num_classes: int | None) -> Any:
        """Return what dropout puts in the place of a rendered value."""
        return np.zeros_like(value)

    def kept(self, value: Any) -> Any:
        """Return what to store so that it reads back as `value`, for a target for which `encode` gives no field."""
        return value

    def row(self, value: Any) -> dict[str, Any]:
        """Return the target's columns in a table that can be read as data again."""
        return {STORED_TARGET: np.asarray(self.kept(value)).tolist()}

    def cells(self, value: Any) -> dict[str, Any]:
        """Return the target's columns in a table for people."""
        return {self.noun: self.shown(value)}

    def shown(self, value: Any) -> str:
        return str(value)


@dataclass(frozen=True)
class Classified(Target):
    """A target of one or more classes. It gets its `labeler` once the class list of all splits is known."""

    labeler: Labeler = field(default=Labeler({}, None, by_name=False), metadata={"is_cached": False})
    has_names: bool = False  # most of the probed labels are words
    has_sentences: bool = False  # most of the probed labels differ and have several words, as captions do

    options = ("labels", "fill")

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        refuse(isinstance(column.labels, str), f"The labels of {name!r} are its classes. Give a list, or their number.")
        refuse(isinstance(column.fill, str), f"The fill of {name!r} is text. Give a number, such as -100.")
        return cls()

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
    @cached_property
    def _label_of_text(self) -> dict[str, int]:
        """Parsing a label is a tenth of a latent's time, and the same few recur."""
        return {}

    def decode(self, stored: Any) -> int:
        if type(stored) is not str:
            return self.labeler(label_text(stored))
        if (label := self._label_of_text.get(stored)) is None:
            label = self.labeler(label_text(stored))
            if len(self._label_of_text) < _MOST_REMEMBERED_LABELS:
                self._label_of_text[stored] = label
        return label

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
        return {"label": value, "class_name": self.shown(value)} if self.labeler.label_of else self.row(value)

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
        if not values or not all(isinstance(value, (str, int, float)) for value in values):
            raise SampleError(f"has {stored!r:.60} where a caption should be. Set target_key to the text within it")
        if self.separator is None:
            return [str(value) for value in values]
        pieces = (piece.strip() for value in values for piece in str(value).split(self.separator))
        return [piece for piece in pieces if piece] or [""]

    def render(self, value: list[str], context: SampleContext) -> str:
        return value[int(context.choice * len(value))]

    def collate(self, values: list[Any], notices: set[Notice]) -> list[str]:
        return values

    def encode(self, value: list[str]) -> dict[str, bytes]:
        """Give a single caption a `txt` field. Several captions get no field, and stay in their JSON."""
        return {"txt": value[0].encode(errors="backslashreplace")} if len(value) == 1 else {}

    def absent(self, fill: Any) -> list[str] | None:
        return None if fill is None else [str(fill)]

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


@dataclass(frozen=True)
class MultiLabel(Classified):
    """Its value is a float32 vector with a one for each of the sample's classes."""

    marks: int = 0  # the length of the stored vectors, or 0 if samples list their classes
    is_signed: bool = False  # the marks are 1 and -1
    may_be_lists: bool = False  # every probed vector is also a list of labels

    def fitted(self, values: Sequence[Any]) -> Classified:
        """Decide whether the samples store a mark for each class, or list their labels.

        Zeros and ones are marks if a value repeats, which it never does in a list of labels. `[0, 1]` and `[1, 0]` are
        marks if all samples look so, since not every sample of a data set would list just the classes 0 and 1.
        """
        lists = [self._items(value) for value in values]
        numbers = {_number(item) for items in lists for item in items}
        if -1 in numbers and numbers <= {1, -1} and len(set(map(len, lists))) == 1:
            return replace(self, marks=len(lists[0]), is_signed=True)
        vectors = list(filter(_may_be_marks, lists))
        lengths = Counter(map(len, vectors))
        length = max(lengths, key=lengths.__getitem__, default=0)
        are_most = 2 * lengths[length] > sum(map(bool, lists))
        are_no_lists = lengths[length] == len(lists) or not all(map(_may_be_labels, vectors))
        if are_most and are_no_lists:
            return replace(self, marks=length, may_be_lists=all(map(_may_be_labels, vectors)))
        return super().fitted(values)

    def tallied(self, stored: Any) -> str:
        return stored.strip() if isinstance(stored, str) else json.dumps(_as_plain(stored))

    def class_tally(self, tally: Mapping[str, int]) -> Mapping[str, int]:
        """Count each class. Spaces separate names only if no sample has a comma, semicolon or bar between them."""
        has_separators = any(_LABEL_SEPARATORS.search(text) for text in tally)
        counts = Counter[str]()
        for text, count in tally.items():
            counts.update(dict.fromkeys(map(str, listed_items(text, is_one_name=has_separators)), count))
        return counts

    def _items(self, stored: Any) -> list[Any]:
        if isinstance(items := _as_plain(stored), list):
            return items
        text = str(items).strip()
        return listed_items(text, is_one_name=text in self.labeler.label_of)

    def decode(self, stored: Any) -> NDArray[np.float32]:
        items, vector = self._items(stored), self.missing()
        if self.marks and items:
            if self.is_signed:
                items = [0 if _number(item) == -1 else item for item in items]
            shares, names = _shares(items, self.marks), self.labeler.source_names
            if not names:
                return shares
            vector[[self.labeler(str(place)) for place in range(len(names))]] = shares  # its columns have another order
            return vector
        if len(items) == len(vector) and _may_be_marks(items) and not _may_be_labels(items):
            raise SampleError(f"has the marks {items!r:.60}, where the other samples list their classes")
        vector[[self.labeler(label_text(item)) for item in items]] = 1
        return vector

    def missing(self) -> NDArray[np.float32]:
        if not (count := self.labeler.count or self.marks):
            raise ConfigError("target_type='multilabel' needs the number of classes. Set classes or num_classes.")
        return np.zeros(count, np.float32)

    def absent(self, fill: Any) -> Any:
        return None if fill is None else self.missing() + np.float32(fill)

    def kept(self, value: Any) -> Any:
        """Up to two classes are stored as a list of labels, since their marks would look like one."""
        return value if len(value) > 2 else np.flatnonzero(value)

    def shown(self, value: Any) -> str:
        return ", ".join(map(self.labeler.shown, np.flatnonzero(value).tolist()))


def _as_plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def listed_items(text: str, *, is_one_name: bool) -> list[Any]:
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


def _number(item: Any) -> float | None:
    return {"true": 1.0, "false": 0.0}.get(str(item).strip().lower(), parse_number(item))


def _share(item: Any) -> float | None:
    share = _number(item)
    return share if share is not None and 0 <= share <= 1 else None


def _may_be_marks(items: list[Any]) -> bool:
    return len(items) > 1 and None not in map(_share, items)


def _may_be_labels(marks: list[Any]) -> bool:
    return sorted(_share(mark) or 0 for mark in marks) == [0, 1]


def _shares(items: list[Any], length: int) -> NDArray[np.float32]:
    shares = list(map(_share, items))
    if None in shares:
        raise SampleError(
            f"has the marks {items!r:.60}, which are not all from 0 to 1. Replace the others in a DataFrame"
        )
    if len(shares) != length:
        raise SampleError(f"has {len(shares)} marks, where the other samples have {length}")
    return np.array(shares, np.float32)


@dataclass(frozen=True)
class Value(Target):
    """Numbers as float32, or an array as it is stored."""

    shape: tuple[int, ...] = field(default=(), compare=False)  # of the first probed value

    json_names = (*LABEL_KEYS, "value", "score")

    def absent(self, fill: Any) -> NDArray[np.float32] | None:
        return None if fill is None else np.full(self.shape, fill, np.float32)

    def fitted(self, values: Sequence[Any]) -> Kind:
        for value in values:
            with suppress(SampleError):
                return replace(self, shape=self.decode(value).shape)
        return self

    def decode(self, stored: Any) -> NDArray[Any]:
        if isinstance(stored, str) and stored.strip().startswith("["):
            stored = listed_items(stored.strip(), is_one_name=False)
        value = stored if isinstance(stored, np.ndarray) else _as_floats(stored)
        if not _is_finite(value):
            raise SampleError("has a target that is not finite")
        return value

    def render(self, value: Any, context: SampleContext) -> NDArray[Any]:
        return np.array(value)  # a copy that the user may write to

    def missing(self) -> NDArray[np.float32]:
        return np.array(np.nan, np.float32)

    def shown(self, value: Any) -> str:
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
        raise SampleError(f"has {value!r:.60} where numbers should be. Set target_key to a field of numbers")
    return np.array(numbers, np.float32)


_MOST_REMEMBERED_LABELS = 1 << 15

TargetType = Literal["c2i", "t2i", "none", "multilabel", "value"]
TARGETS: dict[TargetType, type[Target]] = {
    "c2i": Label,
    "t2i": Caption,
    "none": NoTarget,
    "multilabel": MultiLabel,
    "value": Value,
}


def target_kind(reading: Reading) -> Target:
    kind = TARGETS[rules.one_of(*TARGETS)("target_type", reading.target_type)]
    return Caption(reading.caption_separator) if kind is Caption else kind()
