"""Finding the samples that `exclude` names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.key_set import KeySet
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import can_scan
from wdsmodule.errors import listed, warn

_NAMED = 5


def has_known_keys(parts: Sequence[Part]) -> bool:
    return all(can_scan(part.source, part.cache) for part in parts)


def is_kept(dataset: Dataset, keys: KeySet) -> NDArray[np.bool_]:
    return ~np.isin(np.concatenate([part.key_hashes() for part in dataset.parts]), keys.hashes)


def without(dataset: Dataset, keys: KeySet) -> Dataset:
    keep = is_kept(dataset, keys) if keys else None
    return dataset if keep is None or keep.all() else dataset.where(keep)


def warn_of_doubtful_keys(parts: Sequence[Part], keys: KeySet, *, are_all: bool) -> None:
    """Unless the `parts` are all of the data, a key that they lack may be in the rest."""
    hashes = np.concatenate([np.empty(0, np.int64), *(part.key_hashes() for part in parts)])
    found, uses = np.unique(hashes[np.isin(hashes, keys.hashes)], return_counts=True)
    if len(several := found[uses > 1]):
        warn(
            "exclude has keys of several samples, in one split or in more, which are all left out: "
            f"{listed(keys.names_of(several), _NAMED)}."
        )
    if not are_all:
        warn("Not all keys of the data can be read in advance, so a key in exclude that matches nothing is not told.")
    elif len(unknown := np.setdiff1d(keys.hashes, found)):
        example = next(part.source.read(np.zeros(1, np.int64), lambda field: 0)[0].key for part in parts if len(part))
        warn(
            f"exclude has keys that match nothing: {listed(keys.names_of(unknown), _NAMED)}. "
            f"Give them as batches do, such as {example!r}."
        )
