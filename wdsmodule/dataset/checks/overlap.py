"""Doubts about samples that evaluation shares with training, which are told by where they are stored."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import Scan
from wdsmodule.doubts import Doubt
from wdsmodule.formats.shard_list import shard_identities
from wdsmodule.formats.source import Source, UnopenedSource
from wdsmodule.hashing import digest_of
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
        revision = digest_of(source.revision(), os.path.realpath(source.contents.file_root))
        return part.chosen_of(Scan(source, part.cache, "file paths", _read_identities, revision).hashes())
    starts = starts_of(part.block_sizes)
    blocks = np.flatnonzero(_is_among(source, other.source)) if source.shards else [0]
    ids = np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks])
    return source.identities(part.source_ids(ids))


def _read_identities(source: Source, ids: Ids) -> list[int]:
    return source.identities(ids).tolist()


def _shared_samples(part: Part, trained: Sequence[Part]) -> int:
    """Count a part's samples that training holds."""
    shared = np.empty(0, np.int64)
    for other in trained:
        if len(other) and may_overlap(part.source, other.source):
            mine = _identities(part, other)
            found = mine[np.isin(mine, _identities(other, part))]
            shared = np.concatenate([shared, found[~np.isin(found, shared)]])
    return len(shared)


def shared_image_root(part: Part, trained: Sequence[Part]) -> Iterator[Doubt]:
    """A table to predict on often numbers its files as training does, in another folder."""
    is_training_table = any(table.source.origin == part.source.origin for table in trained)
    if not is_training_table and (count := _shared_samples(part, trained)):
        yield Doubt(
            "overlap",
            f"{part.source.origin} names {count:,} of training's files in {part.source.contents.file_root}.",
            "If its own lie elsewhere, or to settle this, give image_root={'train': ..., 'predict': ...}.",
        )


def overlap(
    dataset: Dataset, config: Config, trained: Sequence[Part], training_sources: Sequence[UnopenedSource]
) -> Iterator[Doubt]:
    """`trained` is empty for a stream, which trains on all samples of its sources."""
    count = 0
    for part in dataset.filled_parts:
        if trained:
            count += _shared_samples(part, trained)
        elif part.source.shards:
            is_streamed = np.any([_is_among(part.source, source) for source in training_sources], axis=0)
            count += int(part.block_sizes[is_streamed].sum())
    if count:
        yield Doubt(
            "overlap",
            f"{count:,} of the {len(dataset):,} {config.split} samples of {dataset.origin} are training samples too.",
            f"{_remedy(dataset.filled_parts[0], config, trained)}. "
            "To hold out a part of the training data, set val_split in the place of val_dir.",
        )


def _remedy(part: Part, config: Config, trained: Sequence[Part]) -> str:
    split, has_filters = config.split, config.selection.train_filter or config.selection.val_filter
    is_same_source = any(own.source.origin == part.source.origin for own in trained)
    column = part.inference.split_column if is_same_source else ""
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
    return remedy
