"""Arguments that name fields or samples: several keys in one, joins, and the keys of `exclude`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from wdsmodule.config import rules
from wdsmodule.errors import ConfigError
from wdsmodule.hashing import hash_of_text
from wdsmodule.ids import Ids

_UNMATCHED = ("raise", "skip", "keep")

_SEPARATOR = "\0"


class SeveralKeys(str):
    """Keys to draw from by their `weights`, or without weights to take together.

    As text it lists them as alternatives, so code that only asks which fields are needed treats it as any key.
    """

    weights: tuple[float, ...] | None = None

    @classmethod
    def of(cls, names: Iterable[str], weights: tuple[float, ...] | None) -> SeveralKeys:
        keys = cls(";".join(names))
        keys.weights = weights
        return keys

    @property
    def names(self) -> list[str]:
        return self.split(";")

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and self.weights == getattr(other, "weights", None)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self.names if self.weights is None else dict(zip(self.names, self.weights, strict=True)))


def drawn_from(key: str | None) -> dict[str, float]:
    """Return the weights by key, if `key` asks for a draw."""
    if isinstance(key, SeveralKeys) and key.weights:
        return dict(zip(key.names, key.weights, strict=True))
    return {}


def taken_together(key: str | None) -> list[str]:
    return key.names if isinstance(key, SeveralKeys) and key.weights is None else []


def _one_key(name: str, value: Any) -> str:
    if ";" in rules.text(name, value):
        raise ConfigError(f"{name}={value!r} has alternatives, which one of several keys cannot. Give one field.")
    return value


def key_or_draw(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return SeveralKeys.of(rules.list_of(_one_key)(name, value.keys()), rules.weights(name, value.values()))
    return rules.text(name, value)


def key_draw_or_columns(name: str, value: Any) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str) and value:
        return SeveralKeys.of(rules.list_of(_one_key)(name, value), None)
    return key_or_draw(name, value)


def named_keys(name: str, value: Any) -> dict[str, str]:
    return {rules.text(name, column): rules.text(name, key) for column, key in rules.mapping(name, value).items()}


@dataclass(frozen=True)
class Join:
    """More fields for each sample, from other data that has the same keys.

    Args:
        path: A table or DataFrame, shards or a folder.
        on: A field or column that both sides have. By default, the sample's key without its file suffix.
        unmatched: For a sample that has no match, "raise" stops, "skip" leaves it out, and "keep" uses it as it is.
        strip: A regular expression to remove from the joined keys, such as "_mask$" for a_mask.png beside a.jpg.
    """

    path: str | Path
    on: str | None = None
    unmatched: Literal["raise", "skip", "keep"] = "raise"
    strip: str | None = None

    def __post_init__(self) -> None:
        if rules.frame_library(self.path):
            object.__setattr__(self, "path", rules.FrameObject(self.path))  # which can be compared and hashed
        elif not isinstance(self.path, rules.FrameObject):
            rules.path("join", self.path)
        rules.one_of(*_UNMATCHED)("unmatched", self.unmatched)
        if self.on is not None:
            rules.text("on", self.on)
        try:
            re.compile("" if self.strip is None else rules.text("strip", self.strip))
        except re.error as error:
            raise ConfigError(
                f"strip={self.strip!r} is no regular expression: {error}. Write it like '_mask$'."
            ) from None


def joins(name: str, value: Any) -> tuple[Join, ...]:
    def as_join(entry: Any) -> Join:
        if not isinstance(entry, Mapping):
            return entry if isinstance(entry, Join) else Join(entry)
        given = {"on" if key is True else key: item for key, item in entry.items()}  # YAML reads a bare `on` as true
        if "path" not in given or not given.keys() <= {"path", "on", "unmatched", "strip"}:
            raise ConfigError(f"{name} has the keys {list(given)}. Give path, and if need be on, unmatched and strip.")
        return Join(**given)

    return tuple(map(as_join, value if isinstance(value, Sequence) and not isinstance(value, str) else [value]))


class KeySet:
    """Sample keys, held as one string and one array of hashes.

    Forked workers share two large objects, but would copy a million small ones.
    """

    def __init__(self, keys: Collection[str] = ()) -> None:
        self._text = _SEPARATOR.join(keys)
        self.hashes = np.unique(np.fromiter(map(hash_of_text, keys), np.int64, len(keys)))
        self.digest = xxhash.xxh3_64_hexdigest(self.hashes.tobytes())

    def __len__(self) -> int:
        return len(self.hashes)

    def __contains__(self, key: str) -> bool:
        if not len(self.hashes):
            return False
        hashed = hash_of_text(key)
        return bool(self.hashes[self.hashes.searchsorted(hashed) % len(self.hashes)] == hashed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeySet) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __iter__(self) -> Iterator[str]:
        return iter(self._text.split(_SEPARATOR) if len(self) else ())

    def state(self) -> str:
        """Return all keys as one text for a checkpoint, which would load a million small ones slowly."""
        return self._text

    @classmethod
    def of_state(cls, state: str) -> KeySet:
        return cls(state.split(_SEPARATOR) if state else ())

    def names_of(self, hashes: Ids) -> list[str]:
        wanted = set(hashes.tolist())
        return list(dict.fromkeys(key for key in self if hash_of_text(key) in wanted))


def key_set(name: str, value: Any) -> KeySet:
    if isinstance(value, (str, os.PathLike)):
        return KeySet(rules.lines_in(os.fspath(value), rules.text_of(name, os.fspath(value)), allows_gaps=True))
    keys = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    if odd := [key for key in keys if not isinstance(key, str)]:
        raise ConfigError(f"{name} holds {odd[0]!r}, but keys are text. Give them as batches do, in quotes.")
    return KeySet(keys)
