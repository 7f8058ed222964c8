"""Arrays of sample numbers, and the runs and groups that they fall into."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int64]


def starts_of(sizes: ArrayLike) -> Ids:
    """Return where each of a row of runs begins, and last where the row ends."""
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
    exact = np.asarray(weights, np.float64) / np.sum(weights) * total
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - int(shares.sum())]] += 1
    return shares
