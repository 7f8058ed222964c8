"""Each sample's bucket, and which bucket takes over one that is too small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdsmodule.forking import cached_property
from wdsmodule.hashing import digest_of
from wdsmodule.ids import ByBlock, Ids
from wdsmodule.sample import Shape

# Distances between tiers, on the scale of logarithms of ratios. A larger tier would enlarge the images.
_TO_SMALLER_TIER, _TO_LARGER_TIER = 0.3, 10.0


@dataclass(frozen=True)
class Buckets:
    shapes: Sequence[Shape]
    of_id: ByBlock
    counts: NDArray[Any]  # by block of `of_id`, and then by bucket
    are_stored: bool = False  # the shapes of arrays, which cannot be cut to another
    tiers: Sequence[int] = ()  # for each shape, the place of its size among several, from the smallest

    @cached_property
    def sizes(self) -> Ids:
        return self.counts.sum(axis=0, dtype=np.int64)

    @cached_property
    def digest(self) -> str:
        return digest_of(list(self.shapes), np.trim_zeros(self.sizes, "b").tolist())

    def with_ids(self, of_id: NDArray[Any]) -> Buckets:
        return replace(self, of_id=ByBlock.of(of_id), counts=np.bincount(of_id, minlength=len(self.shapes))[None])

    def where(self, keep: NDArray[np.bool_]) -> Buckets:
        return self.with_ids(np.asarray(self.of_id)[keep])

    def merged_into(self, sizes: Ids, least: float) -> Ids:
        """Return where each bucket goes. One that has fewer than `least` of `sizes` moves into the nearest."""
        sizes, merged_into = sizes.copy(), np.arange(len(sizes))
        log_ratios = np.log([height / width for height, width in self.shapes])
        tiers = np.array(self.tiers or [0] * len(self.shapes))
        while len(names := np.flatnonzero(sizes)) > 1 and sizes[names].min() < least:
            small = names[sizes[names].argmin()]
            others = names[names != small]
            rise = tiers[others] - tiers[small]
            between_tiers = np.where(rise > 0, _TO_LARGER_TIER, -_TO_SMALLER_TIER) * rise
            other = others[(np.abs(log_ratios[others] - log_ratios[small]) + between_tiers).argmin()]
            merged_into[merged_into == small] = other
            sizes[other], sizes[small] = sizes[other] + sizes[small], 0
        return merged_into

    def merged(self, of_id: NDArray[Any], least: int) -> NDArray[np.int32]:
        """Return some samples' buckets, none of which then has fewer than `least` of them."""
        return self.merged_into(np.bincount(of_id, minlength=len(self.shapes)), least).astype(np.int32)[of_id]

    def in_windows(self, starts: Ids, least: int) -> Buckets:
        """Give each stretch of ids buckets of its own, so that going bucket by bucket reads one stretch at a time."""
        windows = np.split(np.asarray(self.of_id, np.int32), starts[1:])
        windows = windows if self.are_stored else [self.merged(window, least) for window in windows]
        of_id = np.concatenate([window + number * len(self.shapes) for number, window in enumerate(windows)])
        repeated = replace(self, shapes=[*self.shapes] * len(windows), tiers=[*self.tiers] * len(windows))
        return repeated.with_ids(of_id)


def nearest(log_ratios: ArrayLike, shapes: Sequence[tuple[int, int]]) -> NDArray[np.intp]:
    """Return the shape whose ratio of height to width is nearest to each ratio."""
    candidates = np.log([height / width for height, width in shapes])
    return np.abs(np.asarray(log_ratios)[..., None] - candidates).argmin(axis=-1)
