"""Keys that tell the files of several folders apart."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wdsmodule.dataset.dataset import Dataset, Part


def with_distinct_keys(datasets: Sequence[Dataset]) -> list[Dataset]:
    """If two folders have files of one name, let the keys of all start from the directory that holds those folders."""
    parts = [part for dataset in datasets for part in dataset.parts if part.source.contents.file_root]
    roots = {part.source.contents.file_root or "" for part in parts}
    if len(roots) < 2 or not _share_keys(parts):
        return list(datasets)
    common = os.path.commonpath(list(roots))

    def prefixed(part: Part) -> Part:
        root = part.source.contents.file_root or common
        return replace(part, key_prefix="" if root == common else f"{os.path.relpath(root, common)}/")

    return [Dataset(list(map(prefixed, dataset.parts))) for dataset in datasets]


def _share_keys(parts: Sequence[Part]) -> bool:
    hashes_of_root: dict[str | None, list[np.ndarray]] = {}
    for part in parts:
        hashes_of_root.setdefault(part.source.contents.file_root, []).append(part.key_hashes(as_stored=True))
    hashes = np.concatenate([np.unique(np.concatenate(pieces)) for pieces in hashes_of_root.values()])
    return len(np.unique(hashes)) < len(hashes)
