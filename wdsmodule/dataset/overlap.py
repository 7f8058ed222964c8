"""Samples that evaluation shares with training, told by where they are stored."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import Scan
from wdsmodule.formats.shards.source import shard_identities
from wdsmodule.formats.source import UnopenedSource
from wdsmodule.ids import Ids, starts_of


def may_overlap(one: UnopenedSource, other: UnopenedSource) -> bool:
    """Answer without opening either, so that evaluation opens the training data only if it has to."""
    if one.shards or other.shards:
        return bool(_is_among(one, other).any())
    trees = [own.open().storage.tree for own in (one, other)]
    if None in trees:  # a table's rows may name any file
        return True
    first, second = (Path(os.path.realpath(tree or "")) for tree in trees)
    return first.is_relative_to(second) or second.is_relative_to(first)


def _is_among(one: UnopenedSource, other: UnopenedSource) -> NDArray[np.bool_]:
    """Mark the shards of `one` that `other` has too."""
    return np.isin(shard_identities(one.shards), shard_identities(other.shards))


def _identities(part: Part, other: Part) -> Ids:
    """Return those of a part's samples, without the shards that `other` lacks."""
    source = part.source
    if source.contents.file_root is not None:
        root = os.path.realpath(source.contents.file_root)
        scan = Scan(
            source, part.cache, "file paths", lambda ids: source.identities(ids).tolist(), source.revision(), root
        )
        return part.chosen_of(scan.column(list, np.int64, meaning="hashes"))
    starts = starts_of(part.block_sizes)
    blocks = np.flatnonzero(_is_among(source, other.source)) if source.shards else [0]
    ids = np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks])
    return source.identities(part.source_ids(ids))


def shared_samples(part: Part, trained: Sequence[Part]) -> int:
    """Count a part's samples that training holds."""
    shared = np.empty(0, np.int64)
    for other in trained:
        if len(other) and may_overlap(part.source, other.source):
            mine = _identities(part, other)
            found = mine[np.isin(mine, _identities(other, part))]
            shared = np.concatenate([shared, found[~np.isin(found, shared)]])
    return len(shared)


def streamed_samples(part: Part, streamed: Sequence[UnopenedSource]) -> int:
    """Count a part's samples that lie in shards which training streams."""
    is_shared = np.any([_is_among(part.source, other) for other in streamed], axis=0)
    return int(part.block_sizes[is_shared].sum())


def overlap_warning(dataset: Dataset, split: str, count: int, trained: Sequence[Part], *, has_filters: bool) -> str:
    part = dataset.filled_parts[0]
    is_same_source = any(own.source.origin == part.source.origin for own in trained)
    column = part.schema.split_column if is_same_source else ""
    if has_filters and is_same_source:
        remedy = "Give train_filter and val_filter conditions that no sample meets both of"
    elif column:
        remedy = f"Choose by its column: train_filter='{column} == train' and val_filter='{column} == {split}'"
    elif part.source.contents.names_files and is_same_source:
        remedy = "Give each split its own rows, as a DataFrame or by filters"
    elif part.source.contents.names_files:
        remedy = f"If each table has its own folder of images, set image_root={{'train': ..., '{split}': ...}}"
    else:
        remedy = "Give each split a path of its own"
    return (
        f"{count:,} of the {len(dataset):,} {split} samples of {dataset.origin} are training samples too. {remedy}. "
        "To hold out a part of the training data, set val_split in the place of val_dir."
    )
