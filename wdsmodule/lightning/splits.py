"""From a DataModule's paths to its data: opened once, then narrowed as its arguments ask."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from wdsmodule.dataset.catalog import Catalog
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import class_labels, conditions, select, split_off
from wdsmodule.dataset.stream import ShardStream
from wdsmodule.errors import ConfigError, warn
from wdsmodule.formats.detection import Spec, entries_of
from wdsmodule.formats.source import ReadOptions
from wdsmodule.formats.tar.source import ShardList
from wdsmodule.lightning.checks import check_streamable
from wdsmodule.loading.planning import IndexedData, StreamedData
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import local_path
from wdsmodule.transforms.sizes import buckets_of

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_READ_ARGUMENTS = (
    "webdataset",
    "target_type",
    "image_key",
    "target_key",
    "caption_separator",
    "on_bad_shard",
    "limits",
)
_DATA_ARGUMENTS = (
    *_READ_ARGUMENTS,
    *("train_dir", "val_dir", "test_dir", "predict_dir", "image_root", "extras", "cache_dir", "cache_gb", "streaming"),
    *("given_classes", "given_num_classes", "keep_classes", "train_filter", "val_filter", "val_split", "split_seed"),
    *("train_weights", "exif_transpose"),
)


def data_arguments(dm: ImageDataModule) -> str:
    """Changes whenever the data has to be opened anew."""
    return repr([getattr(dm, name) for name in _DATA_ARGUMENTS])


def _named(spec: Spec | Mapping[str, Spec] | None) -> dict[str | None, Spec]:
    return {} if spec is None else dict(spec.items()) if isinstance(spec, Mapping) else {None: spec}


class Splits:
    """Holds no reference to the DataModule, which each method takes, so that dropping it stops its workers at once."""

    def __init__(self, dm: ImageDataModule) -> None:
        self.arguments = data_arguments(dm)
        options = ReadOptions(
            cache=Cache(dm.cache_dir, dm.cache_gb),
            image_root=None if dm.image_root is None else local_path(os.fspath(dm.image_root)),
            extras=tuple(dm.extras or ()),
            **{name: getattr(dm, name) for name in _READ_ARGUMENTS},
        )
        self._specs = {split: _named(getattr(dm, f"{split}_dir")) for split in ("train", "val", "test", "predict")}
        first = next((split for split, specs in self._specs.items() if specs), None)
        if first is None:
            raise ConfigError("No data is named. Set train_dir, val_dir, test_dir or predict_dir.")
        sources = self._train_sources(dm) if first == "train" else self._specs[first].values()
        self.catalog = Catalog(
            options,
            [(spec, first) for spec in sources],
            dm.given_classes,
            dm.given_num_classes,
            dm.keep_classes,
            unopened=bool(dm.streaming) and first == "train",
        )
        self._evaluation: dict[str, dict[str | None, Dataset]] = {}
        self._selected: list[tuple[Dataset, Dataset | None]] | None = None
        self._training: IndexedData | StreamedData | None = None
        self._buckets: dict[object, Buckets] = {}

    @staticmethod
    def _train_sources(dm: ImageDataModule) -> Sequence[Spec]:
        if dm.train_dir is None:
            raise ConfigError("There is no training data. Set train_dir.")
        return entries_of(dm.train_dir) if dm.train_weights else [dm.train_dir]

    def _narrowed(self, dm: ImageDataModule, dataset: Dataset, split: str) -> Dataset:
        if split == "predict":
            return dataset
        classes = self.catalog.class_list if dm.keep_classes is not None else None
        labels = None if classes is None else class_labels(dm.keep_classes or (), classes.names, classes.count)
        filters = conditions(dm.train_filter if split == "train" else dm.val_filter)
        by_split = any(condition.key.lower().endswith("split") for condition in filters)
        for source in (part.source for part in dataset.parts if part.source.split_column and not by_split):
            warn(
                f"{source.origin} has a split column, but {split} takes all its rows. Choose them with "
                "train_filter='split == train' and val_filter='split == val'."
            )
        return select(dataset, labels, filters)

    def _train_and_held_out(self, dm: ImageDataModule) -> list[tuple[Dataset, Dataset | None]] | None:
        """Return None if some shards have no count."""
        if self._selected is None:
            opened = [self.catalog.dataset(spec, "train", count=False) for spec in self._train_sources(dm)]
            datasets = [self._narrowed(dm, dataset, "train") for dataset in opened if dataset is not None]
            if len(datasets) == len(opened):
                self._selected = [
                    split_off(d, dm.val_split, dm.split_seed) if dm.val_split else (d, None) for d in datasets
                ]
        return self._selected

    def evaluation(self, dm: ImageDataModule, split: str) -> dict[str | None, Dataset]:
        """Return a split's sets by name; a single one has the name None."""
        if split not in self._evaluation:
            if split == "val" and dm.val_split:
                if (selected := self._train_and_held_out(dm)) is None:
                    check_streamable(dm, "a stream of shards without counts")
                parts = [part for _, held in selected or () if held is not None for part in held.parts]
                self._evaluation[split] = {None: Dataset(parts)}
            else:
                for spec in self._specs[split].values():  # counted first, as training may use the same shards
                    for found in self.catalog.find(spec, split):
                        self.catalog.open(found, count=True)
                opened = {name: self.catalog.dataset(spec, split) for name, spec in self._specs[split].items()}
                self._evaluation[split] = {n: self._narrowed(dm, d, split) for n, d in opened.items() if d is not None}
        return self._evaluation[split]

    def training(self, dm: ImageDataModule, shapes: list[Shape] | None) -> IndexedData | StreamedData:
        if self._training is None:
            selected = None if dm.streaming else self._train_and_held_out(dm)
            self._training = self._streamed(dm) if selected is None else IndexedData([rest for rest, _ in selected])
        data = self._training
        if isinstance(data, IndexedData) and (buckets := self.buckets(dm, data.dataset, shapes)) is not data.buckets:
            self._training = IndexedData(data.sources, buckets)
        return self._training

    def buckets(self, dm: ImageDataModule, dataset: Dataset, shapes: list[Shape] | None) -> Buckets | None:
        if shapes is None:
            return None
        key = (dataset.origin, dataset.fingerprints, tuple(shapes))
        if key not in self._buckets:
            self._buckets[key] = Buckets(shapes, buckets_of(dataset, shapes, exif_transpose=dm.exif_transpose))
        return self._buckets[key]

    def _streamed(self, dm: ImageDataModule) -> StreamedData:
        found = [self.catalog.find(spec, "train") for spec in self._train_sources(dm)]
        origin = next((item for items in found for item in items if isinstance(item, ShardList)), found[0][0]).origin
        if not dm.streaming:
            if dm.streaming is False or not dm.train_size:
                raise ConfigError(
                    f"{origin} has no sample counts. Either run `wdsmodule index` on it once, for exact epochs and "
                    "resume; or set train_size, to stream that many samples an epoch; or set streaming=True, to "
                    "stream without end."
                )
            check_streamable(dm, f"streaming {origin}, which has no counts,")
        streams = []
        for items in found:
            lists = [item for item in items if isinstance(item, ShardList)]
            if len(lists) < len(items):
                loose = next(item for item in items if not isinstance(item, ShardList))
                raise ConfigError(
                    f"{loose.origin} is not shards, so it cannot be streamed. Leave streaming unset and run "
                    "`wdsmodule index` on any remote shards, or `wdsmodule pack` it."
                )
            readers = [reader for item in lists for reader in [self.catalog.reader(item, "train")] * len(item.files)]
            streams.append(ShardStream(lists[0].origin, [file for item in lists for file in item.files], readers))
        if not dm.streaming:
            warn(
                f"{origin} has no sample counts, so it is streamed: an epoch may repeat and miss samples, batches "
                "depend on the number of ranks, and a resume is not exact. "
                "Run `wdsmodule index` on it once to get those guarantees."
            )
        return StreamedData(streams)
