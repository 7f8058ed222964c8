"""Seeds, permutations and digests as pure functions.

Checkpoints refer to their results, which are therefore a stored format: they use integer arithmetic of our own, and
no library's random generator.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from enum import IntEnum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from wdsmodule.ids import Ids, starts_of

_MASK = (1 << 64) - 1
_GOLDEN, _MIX_A, _MIX_B = (np.uint64(c) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_FEISTEL_ROUNDS = 6


class Purpose(IntEnum):
    """Keeps the random streams of one seed apart."""

    BLOCKS = 1
    WINDOW = 2
    AUGMENT = 3
    STAND_IN = 4
    SOURCE = 5
    TURN = 6
    MEMBER = 7
    MIX = 8
    HOLD_OUT = 9
    STREAM = 10
    PACK = 11


def _unsigned(value: ArrayLike) -> NDArray[np.uint64]:
    return np.atleast_1d(np.asarray(value & _MASK if isinstance(value, int) else value)).astype(np.uint64)


def hashed(*parts: ArrayLike) -> NDArray[np.uint64]:
    """Mix integers, or arrays of them, into 64 well-spread bits each."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state + _GOLDEN) ^ _unsigned(part)
        state = (state ^ (state >> np.uint64(30))) * _MIX_A
        state = (state ^ (state >> np.uint64(27))) * _MIX_B
        state ^= state >> np.uint64(31)
    return state


def seed_of(*parts: int) -> int:
    return int(hashed(*parts)[0])


def permute(index: ArrayLike, size: ArrayLike, key: ArrayLike) -> Ids:
    """Map `index` through the permutation of `range(size)` that `key` names. The arguments broadcast.

    A Feistel network permutes the next power of two, and results past `size` go through it again.

    >>> sorted(permute(range(5), 5, 1).tolist())
    [0, 1, 2, 3, 4]
    """
    start, sizes, keys = np.broadcast_arrays(_unsigned(index), _unsigned(size), _unsigned(key))
    if (start >= sizes).any():  # the loop below might never end for such an index
        raise IndexError("An index lies outside its permutation.")
    bits = np.maximum(np.frexp((sizes - np.uint64(1)).astype(np.float64))[1], 4).astype(np.uint64)
    value: NDArray[np.uint64] = start.copy()
    walking = np.arange(len(value))
    while len(walking):
        value[walking] = _feistel(value[walking], bits[walking], keys[walking])
        walking = walking[value[walking] >= sizes[walking]]
    return value.astype(np.int64)


def _feistel(value: NDArray[np.uint64], bits: NDArray[np.uint64], key: NDArray[np.uint64]) -> NDArray[np.uint64]:
    one, half = np.uint64(1), np.uint64(32)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    high, low = value >> low_bits, value & low_mask
    for _ in range(_FEISTEL_ROUNDS):
        key = key + _GOLDEN
        noise = (low ^ key) * _MIX_A
        noise = ((noise ^ (noise >> half)) * _MIX_B) >> half
        high, low = low, np.bitwise_and(high + noise, high_mask)
        high_mask, low_mask = low_mask, high_mask
    return (high << low_bits) | low


class Groups:
    """Ids sorted into numbered groups, such as classes or buckets. An id whose group is negative is in none."""

    def __init__(self, group_of_id: NDArray[np.integer]) -> None:
        self.names, self.sizes = np.unique(group_of_id[group_of_id >= 0], return_counts=True)
        if len(group_of_id) and group_of_id.min() >= -(2**15) and group_of_id.max() < 2**15:
            group_of_id = group_of_id.astype(np.int16)  # which numpy sorts in linear time
        self.starts = starts_of(self.sizes)
        self.members = np.argsort(group_of_id, kind="stable")[len(group_of_id) - self.starts[-1] :]

    def shuffled(self, group: Ids, turn: Ids, key: ArrayLike) -> Ids:
        """Return a member of `group` for each turn. The turns cycle through its members in the order of `key`."""
        sizes = self.sizes[group]
        return self.members[self.starts[group] + permute(turn % sizes, sizes, hashed(key, Purpose.MEMBER, group))]


def digest_of(*parts: object) -> str:
    """Return 32 hex digits that name some plain data."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def hash_of_text(text: str) -> int:
    """Return 63 well-spread bits."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape")) >> 1


def key_of(*values: object) -> str:
    """Return a cache key that changes with anything that `values` hold.

    To name a result, pass the `partial` that computes it. Closures are refused, since they could hide an input.

    >>> key_of(partial(permute, 1, size=4)) == key_of(partial(permute, 1, size=5))
    False
    """
    return digest_of(_described(values))


def _described(value: Any) -> object:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(value, "cache_identity"):  # of an object that stands for data, or that has a cheaper description
        return [type(value).__name__, _described(value.cache_identity)]
    if isinstance(value, (list, tuple)):
        return list(map(_described, value))
    if isinstance(value, Mapping):
        return list(map(_described, value.items()))
    if isinstance(value, Set):
        return sorted(value)
    if isinstance(value, (str, os.PathLike)):
        return repr(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return [value.dtype.str, xxhash.xxh3_128_hexdigest(value.tobytes())]
    if isinstance(value, partial):
        return _described([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType) and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    if is_dataclass(value):
        compared = [getattr(value, field.name) for field in fields(value) if field.compare]
        return [type(value).__name__, _described(compared)]
    raise TypeError(f"A cache key cannot be made of {value!r}.")
