"""What opens a split: from the arguments to its data, labelled by one class list and narrowed as they ask."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsmodule.config.rules import DataPaths
from wdsmodule.config.sections import SPLITS
from wdsmodule.config.whole import Configs
from wdsmodule.dataset import target_doubts
from wdsmodule.dataset.classes import ClassList, class_labels
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.exclusion import has_known_keys, warn_of_doubtful_keys, without
from wdsmodule.dataset.holding_out import split_off
from wdsmodule.dataset.labelling import Labelling
from wdsmodule.dataset.opening import Opener, UnopenedPart
from wdsmodule.dataset.overlap import may_overlap, overlap_warning, shared_samples, streamed_samples
from wdsmodule.dataset.places import Record
from wdsmodule.dataset.schema import Column
from wdsmodule.dataset.selection import select
from wdsmodule.dataset.settling import NoTargetFound
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.errors import ConfigError, DataError, warn
from wdsmodule.formats.names import split_in_path
from wdsmodule.formats.source import Source
from wdsmodule.kinds.plain import Plain, type_of, widest
from wdsmodule.storage.cache import Cache

Divided = Sequence[tuple[Dataset, Dataset | None]]  # for each training source, what is trained on and what is held out


class Splits:
    """It serves all configs that open the same data as those that it was made from."""

    def __init__(self, configs: Configs, *, must_look: bool = False, takes_all_splits: bool = False) -> None:
        self.configs = configs
        self._config = config = configs["train"]  # for what no split has its own of
        self._takes_all_splits = takes_all_splits
        self._has_checked_keys = False
        named = [configs[split] for split in SPLITS if configs[split].is_named]
        if not named:
            raise ConfigError("No data is named. Set train_dir, val_dir, test_dir or predict_dir.")
        self.opener = Opener(Cache(config.caching.cache_dir, config.caching.cache_gb), must_look=must_look)
        first = next((own for own in named if own.reading.has_classes), named[0])
        self.defining_split = first.split  # whose labels make the class list
        stored = self._holder_of(first.split)
        defining = [(paths, first, self._stored_as(stored)) for paths in self._paths_of(stored)]
        self._begin(Labelling(self.opener, defining, ClassList(config.classes.classes, config.classes.num_classes)))

    def _begin(self, labelling: Labelling) -> None:
        self.labelling = labelling
        self._evaluation: dict[str, dict[str | None, Dataset]] = {}
        self._divided: Divided | None = None
        self._suited: dict[str, bool] = {}

    def labelled_by(self, classes: ClassList) -> Splits:
        """Return the same data under a class list from elsewhere, for which no training data is needed."""
        relabelled = copy.copy(self)
        relabelled._begin(self.labelling.settled_as(classes))
        return relabelled

    def suits(self, split: str) -> bool:
        """Say whether a split has the classes that were given, and not others altogether."""
        if split not in self._suited:
            parts = [(self.opener.part(own, own.source.open()), own.config) for own in self._found(split)]
            self._suited[split] = all(self.labelling.suits(*own) for own in parts)
        return self._suited[split]

    def _found(self, split: str) -> list[UnopenedPart]:
        holder = self._holder_of(split)
        return [unopened for paths in self._paths_of(holder) for unopened in self.find(paths, holder)]

    def _holder_of(self, split: str) -> str:
        """Return the split whose paths hold a split's samples."""
        return "train" if split == "val" and self._config.selection.val_split else split

    def _paths_of(self, split: str) -> Sequence[DataPaths]:
        paths = self._config.paths
        return paths.train_sources() if split == "train" else list(paths.sets(split).values())

    def _stored_as(self, split: str) -> str | None:
        return None if self._takes_all_splits else split

    def find(self, paths: DataPaths, split: str) -> list[UnopenedPart]:
        return self.opener.find(paths, self.configs[split], self._stored_as(split))

    def open_sources(self, split: str) -> None:
        """Index and count a split, without reading its labels. Remote shards without counts are downloaded for it."""
        is_held_out = split == "val" and self._config.selection.val_split
        for unopened in self._found(split):
            (unopened.source.open_if_counted if is_held_out else unopened.source.open)()

    def stored_samples(self, split: str) -> int | None:
        """Count what the paths of a split hold, if they are named and that takes no download."""
        if not self._config.paths.sets(split) or (split == "train" and self._config.paths.streaming):
            return None
        sources = [own.source.open_if_counted() for own in self._found(split)]
        return None if None in sources else sum(len(own or ()) for own in sources)

    def whole(self, paths: DataPaths, split: str) -> Dataset:
        return self.dataset_of([(own, own.source.open()) for own in self.find(paths, split)])

    def whole_if_counted(self, paths: DataPaths, split: str) -> Dataset | None:
        found = self.find(paths, split)
        opened = [(own, source) for own in found if (source := own.source.open_if_counted()) is not None]
        return self.dataset_of(opened) if len(opened) == len(found) else None

    def dataset_of(self, opened: Sequence[tuple[UnopenedPart, Source]]) -> Dataset:
        parts = [(self.opener.part(unopened, source), unopened.config) for unopened, source in opened]
        dataset = Dataset([_with_types_of_extras(self.labelling.labelled(*own)) for own in parts])
        if not len(dataset):
            raise ConfigError(f"{dataset.origin} holds no samples. Check the path, and that members have suffixes.")
        return dataset

    def narrowed(self, dataset: Dataset, split: str) -> Dataset:
        """Apply `keep_classes` and the split's filter."""
        selection, labels = self.configs[split].selection, None
        if selection.keep_classes is not None and split != "predict":
            classes = self.labelling.class_list
            labels = class_labels(selection.keep_classes, classes.names, classes.count)
        for part in dataset.filled_parts:
            target_doubts.warn_if_chosen_by_guessed_target(part, selection, split)
        return select(dataset, labels, selection.filter_of(split))

    def training(self) -> list[Dataset] | None:
        """Return a data set for each weighted source, or None if some shards have no count."""
        divided = self._train_and_held_out()
        return None if divided is None else [rest for rest, _ in divided]

    def _train_and_held_out(self) -> Divided | None:
        if self._divided is None:
            opened = [self.whole_if_counted(paths, "train") for paths in self._config.paths.train_sources()]
            if all(dataset is not None for dataset in opened):
                self._divided = self.divided([self.narrowed(dataset, "train") for dataset in opened if dataset])
        return self._divided

    def divided(self, datasets: Sequence[Dataset]) -> Divided:
        selection = self._config.selection
        return split_off(datasets, selection) if selection.val_split else [(dataset, None) for dataset in datasets]

    def streams(self) -> list[ExampleStream]:
        return [self._stream(self.find(paths, "train")) for paths in self._config.paths.train_sources()]

    def _stream(self, found: Sequence[UnopenedPart]) -> ExampleStream:
        parts = []
        for unopened in found:
            stream = self.opener.stream(unopened)
            if stream is None:
                raise ConfigError(
                    f"{unopened.source.origin} is not shards, or holds several splits in one, so it cannot be streamed."
                    " Leave streaming unset and run `wdsmodule index` on any remote shards, or `wdsmodule pack` it."
                )
            parts.append(
                (stream, self.labelling.labelled_stream(unopened, self.opener.stream_schema(unopened, stream)))
            )
        return ExampleStream(found[0].source.origin, parts)

    def evaluation(self, split: str) -> dict[str | None, Dataset]:
        """Return a split's sets by name; a single one has the name None."""
        keys = self._config.selection.exclude
        return {name: without(dataset, keys) for name, dataset in self._with_excluded(split).items()}

    def check_excluded_keys(self) -> None:
        keys = self._config.selection.exclude
        if not keys or self._has_checked_keys:
            return
        self._has_checked_keys = True
        parts = self._training_if_there()
        are_all = bool(parts) or not self._config.is_named
        for split in SPLITS[1:]:
            try:
                sets = self._with_excluded(split).values() if self.configs[split].is_named else []
                parts += [part for dataset in sets for part in dataset.parts]
            except DataError:  # it is told when that split is used
                are_all = False
        parts = list({(part.identity, part.choice_digest()): part for part in parts}.values())  # one may be repeated
        known = [part for part in parts if has_known_keys([part])]
        warn_of_doubtful_keys(known, keys, are_all=are_all and len(known) == len(parts))

    def _with_excluded(self, split: str) -> dict[str | None, Dataset]:
        if split not in self._evaluation:
            is_held_out = split == "val" and self._config.selection.val_split
            self._evaluation[split] = {None: self._held_out()} if is_held_out else self._named_sets(split)
            # Without groups, a held-out part is apart by construction.
            if split != "predict" and (not is_held_out or self._config.selection.split_by):
                for dataset in self._evaluation[split].values():
                    self._warn_of_overlap(dataset, split)
            if split == "predict" and "image_root" not in self._config.by_split:
                self._warn_of_shared_image_root(self._evaluation[split].values())
        return self._evaluation[split]

    def _held_out(self) -> Dataset:
        """Training's reading chooses the samples, and validation's own says what they mean."""
        divided = self._train_and_held_out()
        if divided is None:
            raise ConfigError(
                "val_split must know the samples in advance, which a stream of shards without counts cannot. "
                "Run `wdsmodule index` on them, or do without it."
            )
        parts = [part for _, dataset in divided if dataset is not None for part in dataset.parts]
        held = list({part.identity: part for part in parts}.values())  # training may list a source several times
        if self.configs["val"].reading == self._config.reading:
            return Dataset(held)
        whole = self._training_data_as_validated()
        as_validated = {(part.source.origin, part.source.fingerprints.names): part for part in whole.parts}
        try:
            return Dataset(
                [
                    replace(as_validated[own.source.origin, own.source.fingerprints.names], chosen=own.chosen)
                    for own in held
                ]
            )
        except KeyError:
            raise ConfigError(
                f"Validation's arguments find other samples in {whole.origin} than training's, so val_split cannot "
                "hold some out. Give both splits the same image_key and joins that skip, or set val_dir."
            ) from None

    def _training_data_as_validated(self) -> Dataset:
        config = self.configs["val"]
        finding = "val_split holds out samples of train_dir, and reads them with validation's arguments"
        for join in set(config.reading.join) - set(self._config.reading.join):
            if split_in_path(str(join.path)) in ("val", "test"):
                raise ConfigError(f"{finding}, so {join.path} would give them other samples' records. Give one join.")
        try:
            found = [own for paths in config.paths.train_sources() for own in self.opener.find(paths, config, "train")]
            return self.dataset_of([(own, own.source.open()) for own in found])
        except ConfigError as error:
            raise ConfigError(
                f"{finding}. Do not give {sorted(config.by_split)} by split, or mend this: {error}"
            ) from None

    def _named_sets(self, split: str) -> dict[str | None, Dataset]:
        self.open_sources(split)  # before the class list, which may come from the same shards
        if any(unopened.joins for unopened in self._found(split)):
            self._open_splits_before(split)
        try:
            sets = {name: self.whole(paths, split) for name, paths in self._config.paths.sets(split).items()}
        except NoTargetFound as error:
            raise NoTargetFound(f"{error} Data without targets goes in predict_dir.") from None
        for part in (own for dataset in sets.values() for own in dataset.filled_parts if own.schema.guessed_target):
            target_doubts.warn_if_guessed_unlike_training(part, self._training_if_there())
        if split == self.defining_split and (of_training := self._classes_that_training_ignores()):
            target_doubts.warn_if_fewer_classes_than_training(split, self.labelling.class_list.names or (), of_training)
        return {name: self.narrowed(dataset, split) for name, dataset in sets.items()}

    def _classes_that_training_ignores(self) -> set[str]:
        """Return those that train_dir would have under the defining split's arguments."""
        config = self.configs[self.defining_split]
        if config.classes.classes or not config.reading.has_classes or config.paths.streaming:
            return set()
        with suppress(DataError):  # evaluation alone needs no training data
            found = [own for paths in self._paths_of("train") for own in self.opener.find(paths, config, "train")]
            sources = [unopened.source.open_if_counted() for unopened in found]
            return {name for source in sources if source for name in source.contents.classes or ()}
        return set()

    def _open_splits_before(self, split: str) -> None:
        """Let the opener compare what they join with what `split` does."""
        self._training_if_there()
        for earlier in SPLITS[1 : SPLITS.index(split)]:
            with suppress(ConfigError):
                self.evaluation(earlier)

    def _training_if_there(self) -> list[Part]:
        """Evaluation alone needs no training data."""
        with suppress(ConfigError):
            if not self._config.paths.streaming:
                return [part for dataset in self.training() or () for part in dataset.parts]
        return []

    def _warn_of_shared_image_root(self, datasets: Iterable[Dataset]) -> None:
        """A test set often numbers its files as training does, in another folder."""
        tables = [part for dataset in datasets for part in dataset.filled_parts if part.source.contents.names_files]
        trained = self._training_if_there() if tables else []
        for part in tables:
            is_training_table = any(own.source.origin == part.source.origin for own in trained)
            if trained and not is_training_table and (count := shared_samples(part, trained)):
                warn(
                    f"{part.source.origin} names {count:,} of training's files in {part.source.contents.file_root}. "
                    "If its own lie elsewhere, or to settle this, give image_root={'train': ..., 'predict': ...}."
                )

    def _warn_of_overlap(self, dataset: Dataset, split: str) -> None:
        try:
            sources = [unopened.source for unopened in self._found("train")]
        except DataError:  # evaluation alone needs no training data
            return
        suspects = [part for part in dataset.filled_parts if any(may_overlap(part.source, own) for own in sources)]
        if not suspects:
            return
        if trained := self._training_if_there():
            count = sum(shared_samples(part, trained) for part in suspects)
        else:
            count = sum(streamed_samples(part, sources) for part in suspects if part.source.shards)
        if count:
            selection = self.configs[split].selection
            has_filters = bool(selection.train_filter or selection.val_filter)
            warn(overlap_warning(dataset, split, count, trained, has_filters=has_filters))


def _with_types_of_extras(part: Part) -> Part:
    """Where a few samples show only whole numbers, read all the local ones: JSON may write 5 for 5.0."""
    schema = part.schema
    for column in schema.columns:
        kind = column.kind
        if isinstance(kind, Plain) and kind.type in ("bool", "int64") and not part.source.storage.remote:
            types = part.scan(f"types of {column.name!r}", column, _type_in, tally=True).counts()
            schema = schema.with_kind(column.name, replace(kind, type=widest([kind.type, *types])))
    return replace(part, schema=schema)


def _type_in(column: Column, record: Record) -> str | None:
    cell = column.find(record)
    return None if cell is None else type_of(cell.value)
