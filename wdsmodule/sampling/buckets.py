"""Aspect-ratio buckets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdsmodule.hashing import digest_of
from wdsmodule.sample import Shape


@dataclass(frozen=True)
class Buckets:
    shapes: Sequence[Shape]
    of_id: NDArray[np.int16]
    are_stored: bool = False  # the shapes of arrays, which cannot be cut to another

    @cached_property
    def digest(self) -> str:
        return digest_of(list(self.shapes), np.bincount(self.of_id).tolist())


def nearest(log_ratios: ArrayLike, shapes: Sequence[tuple[int, int]]) -> NDArray[np.intp]:
    """Return the shape whose ratio of height to width is nearest to each ratio."""
    candidates = np.log([height / width for height, width in shapes])
    return np.abs(np.asarray(log_ratios)[..., None] - candidates).argmin(axis=-1)
