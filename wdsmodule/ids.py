"""Arrays of sample numbers, and the runs and groups that they fall into."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int64]
T = TypeVar("T")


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
