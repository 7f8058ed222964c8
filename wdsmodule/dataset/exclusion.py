"""Finding the samples that `exclude` names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.keys import KeySet
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import can_scan


def has_known_keys(parts: Sequence[Part]) -> bool:
    return all(can_scan(part.source, part.cache) for part in parts)


def is_kept(dataset: Dataset, keys: KeySet) -> NDArray[np.bool_]:
    return ~np.isin(np.concatenate([part.key_hashes() for part in dataset.parts]), keys.hashes)


def without(dataset: Dataset, keys: KeySet) -> Dataset:
    keep = is_kept(dataset, keys) if keys else None
    return dataset if keep is None or keep.all() else dataset.where(keep)
