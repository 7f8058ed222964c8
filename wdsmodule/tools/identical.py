"""Images that several splits hold, byte for byte, under whatever names."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import xxhash

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.scan import NO_HASH
from wdsmodule.ids import Ids
from wdsmodule.schema.columns import Column
from wdsmodule.schema.places import Record


def identical_images(datasets: Mapping[str, Dataset]) -> list[str]:
    """Name each image of a later split that an earlier one has too."""
    hashes = {split: _hashes(dataset) for split, dataset in datasets.items()} if len(datasets) > 1 else {}
    found = []
    for earlier, later in combinations(hashes, 2):
        distinct, first_ids = np.unique(hashes[earlier], return_index=True)
        ids = np.flatnonzero(np.isin(hashes[later], distinct) & (hashes[later] != NO_HASH))
        twins = first_ids[np.searchsorted(distinct, hashes[later][ids])]
        pairs = zip(_keys(datasets[later], ids), _keys(datasets[earlier], twins), strict=True)
        found += [f"{later} {key!r} is {earlier} {twin!r}" for key, twin in pairs]
    return found


def _hash_of_image(column: Column, record: Record) -> int | None:
    cell = column.find(record)
    if cell is None:
        return None
    return xxhash.xxh3_64_intdigest(cell.value if isinstance(cell.value, bytes) else cell.value.tobytes()) >> 1


def _hashes(dataset: Dataset) -> Ids:
    scans = ((part, part.scan("image hashes", part.schema.image, _hash_of_image)) for part in dataset.filled_parts)
    return np.concatenate([part.chosen_of(scan.hashes()) for part, scan in scans])


def _keys(dataset: Dataset, ids: Ids) -> list[str]:
    parts = dataset.where(np.isin(np.arange(len(dataset)), ids)).filled_parts
    samples = (
        own for part in parts for own in part.source.read(part.source_ids(np.arange(len(part))), lambda field: 0)
    )
    key_of = dict(zip(np.unique(ids).tolist(), (sample.key for sample in samples), strict=True))
    return [key_of[number] for number in ids.tolist()]
