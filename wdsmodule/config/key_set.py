"""The keys of the samples that are left out."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from wdsmodule.config import rules
from wdsmodule.errors import ConfigError
from wdsmodule.hashing import hash_of_text
from wdsmodule.ids import Ids

_SEPARATOR = "\0"


class KeySet:
    """Two large objects instead of a million small ones, so that workers share them."""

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

    def names_of(self, hashes: Ids) -> list[str]:
        wanted = set(hashes.tolist())
        return list(dict.fromkeys(key for key in self._text.split(_SEPARATOR) if hash_of_text(key) in wanted))


def key_set(name: str, value: Any) -> KeySet:
    if isinstance(value, (str, os.PathLike)):
        return KeySet(rules.lines_of(name, os.fspath(value), allows_gaps=True))
    keys = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    if odd := [key for key in keys if not isinstance(key, str)]:
        raise ConfigError(f"{name} holds {odd[0]!r}, but keys are text. Give them as batches do, in quotes.")
    return KeySet(keys)
