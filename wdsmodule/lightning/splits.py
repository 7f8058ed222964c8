"""From the paths in a config to the data of each split: opened once, then narrowed as the arguments ask."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from wdsmodule.config.sections import SPLITS
from wdsmodule.config.whole import Config
from wdsmodule.dataset.catalog import Catalog
from wdsmodule.dataset.classes import ClassList, class_labels
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.selection import select, shared_files, split_off
from wdsmodule.errors import ConfigError, warn
from wdsmodule.formats.source import ReadOptions
from wdsmodule.lightning.checks import check_streamable
from wdsmodule.loading.image_sizes import buckets_for
from wdsmodule.loading.training_data import IndexedData, StreamedData, TrainingData
from wdsmodule.sample import Shape
from wdsmodule.sampling.extent import Buckets
from wdsmodule.storage.cache import Cache


class Splits:
    """It serves every config that opens the same data as the one that it was made from."""

    def __init__(self, config: Config, settled_classes: ClassList | None = None) -> None:
        """With `settled_classes`, no data is opened to learn the class list."""
        self.config = config
        paths = config.paths
        first = next((split for split in SPLITS if paths.sets(split)), None)
        if first is None:
            raise ConfigError("No data is named. Set train_dir, val_dir, test_dir or predict_dir.")
        defining = paths.train_sources() if first == "train" else paths.sets(first).values()
        self.catalog = Catalog(
            ReadOptions.of(
                config.reading,
                Cache(config.caching.cache_dir, config.caching.cache_gb),
                named_classes=config.classes.classes or (),
            ),
            [] if settled_classes else [(entries, first) for entries in defining],
            settled_classes or ClassList(config.classes.classes, config.classes.num_classes),
            keep_classes=config.selection.keep_classes,
            streamed=bool(paths.streaming) and first == "train",
        )
        self._evaluation: dict[str, dict[str | None, Dataset]] = {}
        self._divided: list[tuple[Dataset, Dataset | None]] | None = None
        self._training: TrainingData | None = None
        self._buckets: dict[object, Buckets] = {}

    def narrowed(self, dataset: Dataset, split: str) -> Dataset:
        """Apply `keep_classes` and the split's filter."""
        if split == "predict":
            return dataset
        selection = self.config.selection
        labels = None
        if selection.keep_classes is not None:
            labels = class_labels(selection.keep_classes, self.catalog.class_list.names, self.catalog.class_list.count)
        conditions = selection.train_filter if split == "train" else selection.val_filter
        if not any(condition.key.lower().endswith("split") for condition in conditions):
            for part in dataset.parts:
                if part.source.contents.has_split_column:
                    warn(
                        f"{part.source.origin} has a split column, but {split} takes all its rows. Choose them with "
                        "train_filter='split == train' and val_filter='split == val'."
                    )
        return select(dataset, labels, conditions)

    def _train_and_held_out(self) -> list[tuple[Dataset, Dataset | None]] | None:
        """Return a pair for each training source, or None if some shards have no count."""
        if self._divided is None:
            opened = [self.catalog.dataset_if_counted(paths, "train") for paths in self.config.paths.train_sources()]
            if all(dataset is not None for dataset in opened):
                self._divided = [self._divide(self.narrowed(dataset, "train")) for dataset in opened if dataset]
        return self._divided

    def _divide(self, dataset: Dataset) -> tuple[Dataset, Dataset | None]:
        selection = self.config.selection
        return split_off(dataset, selection.val_split, selection.split_seed) if selection.val_split else (dataset, None)

    def evaluation(self, split: str) -> dict[str | None, Dataset]:
        """Return a split's sets by name; a single one has the name None."""
        if split not in self._evaluation:
            is_held_out = split == "val" and self.config.selection.val_split
            self._evaluation[split] = {None: self._held_out()} if is_held_out else self._named_sets(split)
        return self._evaluation[split]

    def _held_out(self) -> Dataset:
        divided = self._train_and_held_out()
        if divided is None:
            check_streamable(self.config, "a stream of shards without counts")
        return Dataset([part for _, held in divided or () if held is not None for part in held.parts])

    def _named_sets(self, split: str) -> dict[str | None, Dataset]:
        self.open_sources(split)  # before the class list, which may come from the same shards
        sets = self.config.paths.sets(split)
        named = {name: self.narrowed(self.catalog.dataset(paths, split), split) for name, paths in sets.items()}
        if split != "predict":
            for part in (
                part for dataset in named.values() for part in dataset.parts if part.source.contents.names_files
            ):
                self._doubt_shared_files(part, split)
        return named

    def _doubt_shared_files(self, part: Part, split: str) -> None:
        training = None
        with suppress(ConfigError):  # validation alone needs no training data
            training = self._train_and_held_out() if not self.config.paths.streaming else None
        for own in (own for dataset, _ in training or () for own in dataset.parts):
            if shared := shared_files(part, own):
                warn(
                    f"{part.source.origin} names {shared:,} of the files that {own.source.origin} trains on, in "
                    f"{own.source.contents.file_root}. If each table has its own folder of images, set "
                    f"image_root={{'train': ..., '{split}': ...}}."
                )

    def class_names_if_known(self) -> Sequence[str] | None:
        """Data to predict on may have no labels, and the training data may be gone by then."""
        with suppress(ConfigError):
            return self.catalog.class_list.names if self.config.reading.has_classes else None
        return None

    def open_sources(self, split: str) -> None:
        """Index and count a split, without reading its labels."""
        for paths in self.config.paths.sets(split).values():
            for found in self.catalog.find(paths, split):
                found.open()

    def training(self, config: Config) -> TrainingData:
        if self._training is None:
            divided = None if config.paths.streaming else self._train_and_held_out()
            self._training = self._streamed(config) if divided is None else IndexedData([rest for rest, _ in divided])
        return self._training

    def buckets(self, dataset: Dataset, shapes: list[Shape] | None) -> Buckets | None:
        if shapes is None:
            return None
        key = (dataset.origin, dataset.fingerprints, tuple(shapes))
        if key not in self._buckets:
            self._buckets[key] = buckets_for(dataset, shapes)
        return self._buckets[key]

    def _streamed(self, config: Config) -> StreamedData:
        sources = config.paths.train_sources()
        if config.paths.streaming:
            return StreamedData([self.catalog.stream(paths) for paths in sources])
        origin = next(found.origin for paths in sources for found in self.catalog.find(paths, "train") if found.shards)
        if config.paths.streaming is False or not config.ordering.train_size:
            raise ConfigError(
                f"{origin} has no sample counts. Either run `wdsmodule index` on it once, for exact epochs and "
                "resume; or set train_size, to stream that many samples an epoch; or set streaming=True, to "
                "stream without end."
            )
        check_streamable(config, f"streaming {origin}, which has no counts,")
        data = StreamedData([self.catalog.stream(paths) for paths in sources])
        warn(
            f"{origin} has no sample counts, so it is streamed: an epoch may repeat and miss samples, batches "
            "depend on the number of ranks, and a resume is not exact. "
            "Run `wdsmodule index` on it once to get those guarantees."
        )
        return data
