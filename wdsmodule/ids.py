"""Arrays of sample numbers, and the runs and groups that they fall into."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int64]
T = TypeVar("T")
_MOST_LOADED_BLOCKS = 256


def starts_of(sizes: ArrayLike) -> Ids:
    """Return where each run begins when runs of `sizes` lie end to end, followed by the total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)


def locate(starts: Ids, index: Ids) -> tuple[Ids, Ids]:
    """Return the run that holds each index, and the offset in that run."""
    run = np.searchsorted(starts, index, side="right") - 1
    return run, index - starts[run]


def apportion(weights: ArrayLike, total: int) -> Ids:
    """Share `total` by `weights`, each share within one of its exact value.

    >>> apportion([2, 1, 1], 10).tolist()
    [5, 3, 2]
    """
    weights = np.asarray(weights, np.float64)
    exact = weights / weights.sum() * total
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - int(shares.sum())]] += 1
    return shares


def spread(total: int, most: int) -> Ids:
    """Return up to `most` evenly spaced ids below `total`."""
    return np.unique(np.linspace(0, total - 1, min(total, most)).astype(np.int64))


def chunks(start: int, stop: int, size: int) -> Iterator[Ids]:
    return (np.arange(first, min(first + size, stop)) for first in range(start, stop, size))


def read_by_block(starts: Ids, ids: Ids, read: Callable[[int, list[int]], Iterable[T]]) -> list[T]:
    """Return what `read(block, numbers)` gives for each id. Each block is read once, and front to back."""
    blocks, numbers = locate(starts, ids)
    order = np.argsort(ids, kind="stable")
    wanted: dict[int, dict[int, int]] = {}
    for place, block, number in zip(order.tolist(), blocks[order].tolist(), numbers[order].tolist(), strict=True):
        wanted.setdefault(block, {})[place] = number
    results: dict[int, T] = {}
    for block, number_at in wanted.items():
        results.update(zip(number_at, read(block, list(number_at.values())), strict=True))
    return [results[place] for place in range(len(ids))]


def in_pieces(ids: Ids, size: int = 4096) -> Iterator[Ids]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


class ByBlock:
    """An array that is loaded block by block, since it may be too large to hold. `np.asarray` loads all of it."""

    def __init__(self, sizes: ArrayLike, load: Callable[[int], NDArray[Any]], digest: str = "") -> None:
        self.sizes = np.asarray(sizes, np.int64)
        self.starts = starts_of(sizes)
        self.cache_identity = digest
        self._load = load
        self._loaded: dict[int, NDArray[Any]] = {}

    @classmethod
    def of(cls, values: NDArray[Any], sizes: ArrayLike | None = None, digest: str = "") -> ByBlock:
        """Cut an array that is held into blocks, by default into one."""
        sizes = [len(values)] if sizes is None else sizes
        return cls(sizes, partial(_block_of_array, values, starts_of(sizes)), digest)

    @classmethod
    def joined(cls, arrays: Sequence[ByBlock]) -> ByBlock:
        firsts = starts_of([len(array.sizes) for array in arrays]).tolist()
        return cls(np.concatenate([array.sizes for array in arrays]), partial(_block_of_arrays, arrays, firsts))

    def block(self, number: int) -> NDArray[Any]:
        if (values := self._loaded.get(number)) is None:
            if len(self._loaded) >= _MOST_LOADED_BLOCKS:
                self._loaded = {}
            values = self._loaded[number] = self._load(number)
        return values

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: Any) -> Any:
        if np.ndim(index) == 0:
            block = int(np.searchsorted(self.starts, index, side="right")) - 1
            return self.block(block)[index - self.starts[block]]
        blocks, within = locate(self.starts, index)
        values, order = np.empty(len(index), np.int64), np.argsort(blocks, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1) if len(index) else ():
            values[places] = self.block(int(blocks[places[0]]))[within[places]]
        return values

    def __array__(self, dtype: Any = None, copy: object = None) -> NDArray[Any]:
        return np.concatenate([self._load(number) for number in range(len(self.sizes))], dtype=dtype)


def _block_of_array(values: NDArray[Any], starts: Ids, number: int) -> NDArray[Any]:
    return values[starts[number] : starts[number + 1]]


def _block_of_arrays(arrays: Sequence[ByBlock], firsts: list[int], number: int) -> NDArray[Any]:
    place = bisect_right(firsts, number) - 1
    return arrays[place]._load(number - firsts[place])
