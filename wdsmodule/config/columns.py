"""The `columns` argument, and the arguments that are short for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from wdsmodule.config import keys, rules
from wdsmodule.config.class_names import class_names
from wdsmodule.errors import ConfigError

SHORTHANDS = {"paired_images": "image", "paired_masks": "mask", "extras": "plain"}  # with the kind that each gives
PAIR_KINDS = ("image", "mask")
MOVING_KINDS = (*PAIR_KINDS, "boxes", "points")


@dataclass(frozen=True)
class Column:
    """A further entry of dict batches.

    Args:
        key: Its field, column or path in JSON, such as "json:age". A list takes several numbers together.
        kind: "image", "mask", "label", "multilabel", "value", "caption", "boxes", "points" or "plain".
        scale: For an image or a mask, how many times as large as the image it is stored and delivered.
        format: How boxes or points are stored, such as "xyxy", "xywh" or "yolo".
        labels: For boxes, the key of their labels. For labels, their class names in order, or their number.
        flip_pairs: For points, the places of those that a mirror swaps, such as [[1, 2], [3, 4]].
        fill: For a mask, its value where a recipe moves an area in. For text or numbers, what an empty cell gets.
    """

    key: str | Sequence[str]
    kind: str
    scale: int | None = field(default=None, kw_only=True)
    format: str | None = field(default=None, kw_only=True)
    labels: str | int | Sequence[str] | None = field(default=None, kw_only=True)
    flip_pairs: Sequence[Sequence[int]] | None = field(default=None, kw_only=True)
    fill: float | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            if (value := getattr(self, name)) is not None or name in ("key", "kind"):
                object.__setattr__(self, name, rule(name, value))

    @property
    def parsed_key(self) -> str:
        return keys.key_draw_or_columns("key", self.key)

    @property
    def keys(self) -> list[str]:
        """All that it reads."""
        return [self.parsed_key, *([self.labels] if isinstance(self.labels, str) else ())]

    @property
    def options(self) -> dict[str, Any]:
        """The optional fields that are set."""
        values = {option.name: getattr(self, option.name) for option in fields(self) if option.kw_only}
        return {name: value for name, value in values.items() if value is not None}


def _key(name: str, value: Any) -> Any:
    is_list = isinstance(value, (list, tuple)) and value
    return (rules.list_of(rules.text) if is_list else rules.text)(name, value)


def _labels(name: str, value: Any) -> Any:
    if isinstance(value, Integral):
        return rules.whole_number(1)(name, value)
    return value if isinstance(value, str) else tuple(class_names(name, value))


def _flip_pairs(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    pairs = rules.list_of(rules.list_of(rules.whole_number(0)))(name, value)
    places = [place for pair in pairs for place in pair]
    if {len(pair) for pair in pairs} - {2} or len(set(places)) < len(places):
        raise ConfigError(f"{name}={value!r} is not possible. Give pairs, in which no place repeats.")
    return pairs


def _fill(name: str, value: Any) -> Any:
    return value if isinstance(value, Real) else rules.text(name, value)


_RULES: dict[str, rules.Rule] = {
    "key": _key,
    "kind": rules.text,  # `kinds` knows them, and checks it together with the options
    "scale": rules.whole_number(1),
    "format": lambda name, value: rules.text(name, getattr(value, "value", value)).lower(),
    "labels": _labels,
    "flip_pairs": _flip_pairs,
    "fill": _fill,
}


def named_columns(name: str, value: Any) -> dict[str, Column]:
    columns = rules.mapping(name, value).items()
    return {
        rules.text(name, entry): rules.instance_of(Column)(f"{name}[{entry!r}]", column) for entry, column in columns
    }


def is_column(value: Any) -> bool:
    return isinstance(value, Column) or (isinstance(value, Mapping) and isinstance(value.get("kind"), str))


def columns_in(arguments: Mapping[str, Any]) -> list[tuple[str, str, Column]]:
    """Return each further column that one split's arguments ask for, after its argument and its name."""
    found = []
    for argument, kind in SHORTHANDS.items():
        given = arguments.get(argument) or ()
        key_of_name = given if isinstance(given, Mapping) else {key: key for key in given}
        found += [(argument, name, Column(key, kind)) for name, key in key_of_name.items()]
    return found + [("columns", name, column) for name, column in (arguments.get("columns") or {}).items()]
