"""Samples that both evaluation and training hold. They are compared by where they are stored, and not by their content.

Whole files are compared first, so that evaluation opens the training data only if it has to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.doubts import Doubt
from wdsmodule.formats.names import split_of
from wdsmodule.formats.shard_list import shard_identities
from wdsmodule.formats.source import UnopenedSource
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import ByBlock, Ids, starts_of
from wdsmodule.storage.cache import Cache

_NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True)
class _Samples:
    """A source, or its `chosen` ids."""

    source: UnopenedSource
    chosen: Ids | ByBlock | None = None

    @property
    def loose_files(self) -> int:
        is_loose = not self.source.shards and self.source.open().contents.file_root is not None
        return len(self.source.open()) if is_loose else 0

    @property
    def cache_identity(self) -> object:
        source = self.source.open()
        return source.origin, source.contents.file_root, source.fingerprints, source.storage.stamp, self.chosen

    def files(self) -> Ids:
        return shard_identities(self.source.shards) if self.source.shards else self.source.open().identities_of_files()

    def identities(self, among_shards: Ids) -> Ids:
        """Identify the samples. Those of other shards are passed over, since there may be a billion."""
        source = self.source.open()
        if not source.shards:
            return source.identities(np.arange(len(source)) if self.chosen is None else np.asarray(self.chosen))
        starts = starts_of(source.block_sizes)
        if isinstance(self.chosen, ByBlock):
            starts = self.chosen.starts
        elif self.chosen is not None:
            starts = np.searchsorted(self.chosen, starts)
        blocks = np.flatnonzero(np.isin(self.files(), among_shards))
        places = np.concatenate([_NO_IDS, *(np.arange(starts[block], starts[block + 1]) for block in blocks)])
        return source.identities(places if self.chosen is None else self.chosen[places])


def _all_files(sets: Sequence[_Samples]) -> Ids:
    return np.concatenate([_NO_IDS, *(samples.files() for samples in sets)])


def _files_in_both(evaluated: Sequence[_Samples], trained: Sequence[_Samples]) -> Ids:
    return np.array([np.isin(_all_files(evaluated), _all_files(trained)).sum()])


def _files_held_twice(sets: Sequence[_Samples]) -> Ids:
    files = np.sort(_all_files(sets))
    return np.array([(files[1:] == files[:-1]).sum()])


def _samples_in_both(evaluated: Sequence[_Samples], trained: Sequence[_Samples]) -> Ids:
    def shards_of(sets: Sequence[_Samples]) -> Ids:
        return _all_files([samples for samples in sets if samples.source.shards])

    def identities_of(sets: Sequence[_Samples]) -> Ids:
        return np.concatenate([samples.identities(shared_shards) for samples in sets])

    shared_shards = np.intersect1d(shards_of(evaluated), shards_of(trained))
    return np.array([np.isin(identities_of(evaluated), identities_of(trained)).sum()])


def _count(compare: Callable[..., Any], cache: Cache, *sides: Sequence[_Samples]) -> int:
    """Identifying loose files takes a listing of their folders, so the count is cached where all samples are such."""
    sets = [samples for side in sides for samples in side]
    sizes = [samples.loose_files for samples in sets]
    compute = partial(compare, *sides)
    if all(sizes) and not all(samples.source.open().storage.stamp for samples in sets):
        # Nothing tells when the files that a table names are replaced by links.
        return cache.value_for_this_run(key_of(compute), lambda _: int(compute()[0]))
    slot = digest_of(compare.__name__, [[samples.source.origin for samples in side] for side in sides])
    return int(cache.array(compute, slot=slot, length=sum(sizes) * all(sizes))[0])


def _of_parts(parts: Sequence[Part]) -> list[_Samples]:
    return [_Samples(part.source, part.chosen) for part in parts if len(part)]


def is_named_as_training(name: str | None) -> bool:
    """Say whether the name of an evaluation set, which its metrics carry, tells that it is training's data."""
    return name is not None and (name == "seen" or split_of(name) == "train")


def may_overlap(dataset: Dataset, training_sources: Sequence[UnopenedSource]) -> bool:
    evaluated = [_Samples(part.source) for part in dataset.filled_parts]
    return bool(_count(_files_in_both, dataset.cache, evaluated, list(map(_Samples, training_sources))))


def holds_a_file_twice(sources: Sequence[UnopenedSource], cache: Cache) -> bool:
    return bool(_count(_files_held_twice, cache, list(map(_Samples, sources))))


def _shared_samples(dataset: Dataset, trained: Sequence[Part]) -> int:
    is_empty = not len(dataset) or not any(map(len, trained))
    return 0 if is_empty else _count(_samples_in_both, dataset.cache, _of_parts(dataset.parts), _of_parts(trained))


def shared_image_root(dataset: Dataset, trained: Sequence[Part]) -> Iterator[Doubt]:
    """Find a table to predict on that names training's files. It often means files of those names in another folder."""
    origins = {part.source.origin for part in trained}
    tables = [part for part in dataset.parts if part.source.contents.names_files and part.source.origin not in origins]
    if tables and (count := _shared_samples(Dataset(tables), trained)):
        yield Doubt(
            "overlap",
            f"{tables[0].source.origin} names {count:,} of training's files in {tables[0].source.contents.file_root}.",
            "Say where the files of each lie, with image_root={'train': ..., 'predict': ...}.",
        )


def overlap(
    dataset: Dataset, config: Config, trained: Sequence[Part], training_sources: Sequence[UnopenedSource]
) -> Iterator[Doubt]:
    """Find evaluation samples that are trained on. `trained` is empty for a stream, which uses all of its sources."""
    if trained:
        count = _shared_samples(dataset, trained)
    else:
        streamed = shard_identities([file for source in training_sources for file in source.shards])
        parts = [part for part in dataset.filled_parts if part.source.shards]
        count = sum(part.block_sizes[np.isin(shard_identities(part.source.shards), streamed)].sum() for part in parts)
    if count:
        yield Doubt(
            "overlap",
            f"{count:,} of the {len(dataset):,} {config.split} samples of {dataset.origin} are training samples too, "
            "or links to the same files.",
            _overlap_remedy(dataset.filled_parts[0], config, trained),
        )


def _overlap_remedy(part: Part, config: Config, trained: Sequence[Part]) -> str:
    split, selection, contents = config.split, config.selection, part.source.contents
    if split == "val" and selection.val_split:
        way = f"set split_by={contents.file_column!r}" if contents.names_files else "give val_dir in its place"
        return (
            f"train_dir holds them more than once. To keep them out of training, let val_split see each once, or {way}."
        )
    is_same_source = any(other.source.origin == part.source.origin for other in trained)
    column = part.inference.split_column if is_same_source else ""
    if is_same_source and (selection.train_filter or selection.val_filter):
        remedy = "Give train_filter and val_filter conditions that no sample meets both of"
    elif column:
        remedy = f"Choose by its column {column!r}, with train_filter and val_filter"
    elif contents.names_files and is_same_source:
        remedy = "Give each split its own rows, as a DataFrame or by filters"
    elif contents.names_files:
        remedy = f"If each table has its own folder of images, set image_root={{'train': ..., '{split}': ...}}"
    else:
        remedy = "Give each split a path of its own"
    if None not in config.paths.sets(split):
        remedy += ", or name a set 'train' if it is meant to hold training's samples"
    return f"{remedy}. To hold out a part of the training data, set val_split in the place of val_dir."
