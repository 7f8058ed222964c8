"""What opens a split: from the arguments to its data, labelled by one class list and narrowed as they ask."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsmodule.config.rules import DataPaths
from wdsmodule.config.sections import EVALUATION_SPLITS, SPLITS
from wdsmodule.config.split_config import Config, Configs
from wdsmodule.dataset.checks import (
    mixed_split_folders,
    mixed_splits,
    numbers_that_are_names,
    one_box_in_each_row,
    stored_folds,
    unclear_selection,
    unlike_masks,
    unused_split_column,
)
from wdsmodule.dataset.class_resolver import ClassResolver
from wdsmodule.dataset.column_classes import ColumnClasses, ColumnNames
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.distinct_keys import with_distinct_keys
from wdsmodule.dataset.exclude_checks import unclear_exclude
from wdsmodule.dataset.folds import split_off
from wdsmodule.dataset.held_out import HeldOutRecord, divided_as_recorded, record_of, with_trained_keys
from wdsmodule.dataset.label_checks import fewer_classes_than_training, target_unlike_training
from wdsmodule.dataset.opener import Opener, Search, UnopenedPart, cannot_be_streamed
from wdsmodule.dataset.overlap import holds_a_file_twice, is_named_as_training, may_overlap, overlap, shared_image_root
from wdsmodule.dataset.selection import has_known_keys, select, without
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.dataset.stream_choice import StreamChoice
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, DataError
from wdsmodule.formats.names import split_in_path
from wdsmodule.formats.source import Source
from wdsmodule.sampling.samplers import sampler_in
from wdsmodule.schema.classes import ClassList, class_labels
from wdsmodule.schema.infer import NoTargetFound
from wdsmodule.schema.probe import probe_stream
from wdsmodule.storage.cache import Cache

_Divided = Sequence[tuple[Dataset, Dataset | None]]  # for each training source, what is trained on and what is held out


class Splits:
    """Opens the data of each split, and keeps it. It can be reused for any configs that open the same data."""

    def __init__(
        self, configs: Configs, doubts: Doubts, *, takes_all_splits: bool = False, keeps_all_files: bool = False
    ) -> None:
        self.configs = configs
        self.doubts = doubts
        self._config = config = configs["train"]  # for the arguments that are the same in all splits
        self._takes_all_splits = takes_all_splits
        self._has_checked_keys = False
        self._inherited_held_out: HeldOutRecord | None = None
        named = [configs[split] for split in SPLITS if configs[split].is_named]
        if not named:
            raise ConfigError("No data is named. Set train_dir, val_dir, test_dir or predict_dir.")
        self.opener = Opener(
            Cache(config.caching.cache_dir, config.caching.cache_gb), doubts, keeps_all_files=keeps_all_files
        )
        first = next((candidate for candidate in named if candidate.reading.has_classes), named[0])
        self.defining_split = first.split  # whose labels make the class list
        given = ClassList(config.classes.classes, config.classes.num_classes)
        self.column_classes = self._column_classes({})
        self._begin(ClassResolver(self.opener, self._labelled_sets(first.split), given))

    def _searches(self, split: str) -> list[Search]:
        """Return what `Opener.find` takes for each of a split's sources or sets."""
        holder, config = self._holder_of(split), self.configs[split]
        if holder == "train":
            return [(paths, config, self._stored_as(holder)) for paths in self._config.paths.train_sources()]
        sets = config.paths.sets(split)
        return [(paths, config.of_set(name), self._stored_as(split)) for name, paths in sets.items()]

    def _column_classes(self, earlier: ColumnNames) -> ColumnClasses:
        searches = {split: self._searches(split) for split in SPLITS if self.configs[split].is_named}
        return ColumnClasses(self.opener, searches, earlier)

    def _labelled_sets(self, split: str) -> list[Search]:
        searches = self._searches(split)
        return [search for search in searches if search[1].reading.has_classes] or searches

    def _begin(self, class_resolver: ClassResolver) -> None:
        self.class_resolver = class_resolver
        self._evaluation: dict[str, dict[str | None, Dataset]] = {}
        self._divided: _Divided | None = None
        self._suited: dict[str, bool] = {}
        self._held_out_record: HeldOutRecord | None = None
        self.keeps_held_out = False  # whether val_split has followed an inherited record

    def inheriting(self, classes: ClassList | None, held_out: HeldOutRecord | None, of_columns: ColumnNames) -> Splits:
        """Return the same data with the labels and the held-out samples that a run has had so far."""
        heir = copy.copy(self)
        heir._inherited_held_out = held_out
        heir.column_classes = self._column_classes(of_columns)
        heir._begin(self.class_resolver.extending(classes))
        return heir

    def held_out_record(self) -> HeldOutRecord | None:
        selection, divided = self._config.selection, self._train_and_held_out()
        if self._held_out_record is None and selection.val_split and divided is not None:
            pairs = [(rest, held) for rest, held in divided if held is not None]
            inherited = self._inherited_held_out if self.keeps_held_out else None
            self._held_out_record = with_trained_keys(inherited, pairs) if inherited else record_of(pairs, selection)
        return self._held_out_record

    def labelled_by(self, classes: ClassList) -> Splits:
        """Return the same data under a class list from elsewhere, for which no training data is needed."""
        relabelled = copy.copy(self)
        relabelled._begin(self.class_resolver.settled_as(classes))
        return relabelled

    def suits(self, split: str) -> bool:
        """Say whether a split has the classes that were given, and not others altogether."""
        if split not in self._suited:
            self._suited[split] = self._may_have_new_identities(split) or all(
                self.class_resolver.suits(self.opener.probed(unopened, unopened.source.open()), unopened.config)
                for unopened in self.unopened_parts(split)
            )
        return self._suited[split]

    def unopened_parts(self, split: str) -> list[UnopenedPart]:
        return [unopened for search in self._searches(self._holder_of(split)) for unopened in self.opener.find(*search)]

    def _holder_of(self, split: str) -> str:
        """Return the split whose paths hold a split's samples."""
        return "train" if split == "val" and self._config.selection.val_split else split

    def _stored_as(self, split: str) -> str | None:
        return None if self._takes_all_splits else split

    def find(self, paths: DataPaths, split: str) -> list[UnopenedPart]:
        return self.opener.find(paths, self.configs[split], self._stored_as(split))

    def open_sources(self, split: str) -> None:
        """Index and count a split, without reading its labels. Remote shards without counts are downloaded for it."""
        is_held_out = split == "val" and self._config.selection.val_split
        for unopened in self.unopened_parts(split):
            (unopened.source.open_if_counted if is_held_out else unopened.source.open)()

    def is_remote(self, split: str) -> bool:
        return any(
            file.location.kind != "local" for unopened in self.unopened_parts(split) for file in unopened.source.shards
        )

    def stored_samples(self, split: str) -> int | None:
        """Count what the paths of a split hold, if they are named and that takes no download."""
        if not self._config.paths.sets(split) or (split == "train" and self._config.paths.streaming):
            return None
        opened = _opened_if_counted(self.unopened_parts(split))
        return None if opened is None else sum(len(self.opener.labelled(*pair)[0]) for pair in opened)

    def whole(self, paths: DataPaths, split: str) -> Dataset:
        return self.dataset_of([(unopened, unopened.source.open()) for unopened in self.find(paths, split)])

    def whole_if_counted(self, paths: DataPaths, split: str) -> Dataset | None:
        opened = _opened_if_counted(self.find(paths, split))
        return None if opened is None else self.dataset_of(opened)

    def dataset_of(
        self, opened: Sequence[tuple[UnopenedPart, Source]], classes: ClassResolver | None = None
    ) -> Dataset:
        parts = []
        for unopened, probed in [(unopened, self.opener.probed(unopened, source)) for unopened, source in opened]:
            others = self.column_classes.numbered(unopened, probed.inference, probed)
            parts.append((classes or self.class_resolver).part(probed, unopened.config, others))
            self.doubts.settle(one_box_in_each_row(parts[-1]))
        dataset = Dataset(parts)
        if not len(dataset):
            raise ConfigError(f"{dataset.origin} holds no samples. Check the path, and that members have suffixes.")
        return with_distinct_keys([dataset])[0]

    def narrowed(self, dataset: Dataset, split: str) -> Dataset:
        """Apply `keep_classes` and the split's filter."""
        selection, labels = self.configs[split].selection, self._kept_labels(split)
        for part in dataset.filled_parts:
            self.doubts.settle(unclear_selection(part, selection, split))
        chosen = select(dataset, labels, selection.filter_of(split))
        for part in chosen.filled_parts:
            self.doubts.settle(unused_split_column(part, selection, split))
            if split != "predict" and not selection.filter_of(split):
                self.doubts.settle(mixed_split_folders(part.source.origin, part.inference.splits_in_keys))
        return chosen

    def _kept_labels(self, split: str) -> Collection[int] | None:
        wanted = self.configs[split].selection.keep_classes
        if wanted is None or split == "predict":
            return None
        classes = self.class_resolver.class_list
        labels = class_labels(wanted, classes.names, classes.count)
        self.doubts.settle(numbers_that_are_names(wanted, classes.names))
        return labels

    def training(self) -> list[Dataset] | None:
        """Return a data set for each weighted source, or None if some shards have no count."""
        divided = self._train_and_held_out()
        return None if divided is None else [rest for rest, _ in divided]

    def _train_and_held_out(self) -> _Divided | None:
        if self._divided is None:
            opened = [self.whole_if_counted(paths, "train") for paths in self._config.paths.train_sources()]
            if all(dataset is not None for dataset in opened):
                datasets = with_distinct_keys([dataset for dataset in opened if dataset])
                self._divided = self.divided([self.narrowed(dataset, "train") for dataset in datasets])
        return self._divided

    def divided(self, datasets: Sequence[Dataset]) -> _Divided:
        selection = self._config.selection
        self.doubts.settle(unlike_masks([part for dataset in datasets for part in dataset.filled_parts]))
        self.doubts.settle(stored_folds(datasets[0].filled_parts[0], selection))
        as_recorded = divided_as_recorded(datasets, selection, self._inherited_held_out)
        self.keeps_held_out = as_recorded is not None
        if as_recorded is not None:
            return as_recorded
        return split_off(datasets, selection) if selection.val_split else [(dataset, None) for dataset in datasets]

    def streams(self) -> list[ExampleStream]:
        return [self._stream(self.find(paths, "train")) for paths in self._config.paths.train_sources()]

    def _stream(self, unopened_parts: Sequence[UnopenedPart]) -> ExampleStream:
        parts, split_folders = [], set[str]()
        conditions = self._config.selection.train_filter
        choice = StreamChoice(conditions, self._kept_labels("train"))
        for unopened in unopened_parts:
            if (stream := unopened.source.stream()) is None:
                raise cannot_be_streamed(unopened.source)
            inference = self.opener.probed_stream(unopened, stream)
            others = self.column_classes.numbered(unopened, inference, None)
            parts.append((stream, self.class_resolver.stream_schema(unopened, stream, others)))
            if conditions:
                choice.refuse_unknown_keys(probe_stream(unopened.source.origin, stream, unopened.config.reading))
            else:
                self.doubts.settle(mixed_splits(unopened.source.origin, inference.split_column, inference.split_values))
            split_folders.update(inference.splits_in_keys)
        origin = unopened_parts[0].source.origin
        self.doubts.settle(mixed_split_folders(origin, split_folders))
        return ExampleStream(origin, parts, split_folders, choice)

    def evaluation(self, split: str) -> dict[str | None, Dataset]:
        """Return a split's sets by name; a single one has the name None."""
        keys = self._config.selection.exclude
        return {name: without(dataset, keys) for name, dataset in self.sets_before_exclude(split).items()}

    def check_excluded_keys(self) -> None:
        keys = self._config.selection.exclude
        if not keys or self._has_checked_keys:
            return
        self._has_checked_keys = True
        parts = self._training_if_there()
        are_all = bool(parts) or not self._config.is_named
        for split in EVALUATION_SPLITS:
            try:
                sets = self.sets_before_exclude(split).values() if self.configs[split].is_named else []
                parts += [part for dataset in sets for part in dataset.parts]
            except DataError:  # the error is raised when that split is used
                are_all = False
        parts = list({(part.identity, part.choice_digest()): part for part in parts}.values())  # without repeats
        known = [part for part in parts if has_known_keys([part])]
        trained = {part.identity for part in self._training_if_there()}
        self.doubts.settle(unclear_exclude(known, trained, keys, are_all=are_all and len(known) == len(parts)))

    def sets_before_exclude(self, split: str) -> dict[str | None, Dataset]:
        if split not in self._evaluation:
            is_held_out = split == "val" and self._config.selection.val_split
            sets: dict[str | None, Dataset] = {None: self._held_out()} if is_held_out else self._named_sets(split)
            for name, dataset in () if is_held_out else sets.items():
                if split == "predict":
                    self._check_image_root(dataset)
                elif not is_named_as_training(name):
                    self._check_overlap(dataset, split)
            self._evaluation[split] = sets
        return self._evaluation[split]

    def _held_out(self) -> Dataset:
        """Return the samples that `val_split` holds out: chosen by training's arguments, and read by validation's."""
        divided = self._train_and_held_out()
        if divided is None:
            raise ConfigError(
                "val_split must know the samples in advance, which a stream of shards without counts cannot. "
                "Run `wdsmodule index` on them, or do without it."
            )
        parts = [part for _, dataset in divided if dataset is not None for part in dataset.parts]
        held = list({part.identity: part for part in parts}.values())  # training may list a source several times
        self._check_held_out(Dataset(held), [part for rest, _ in divided for part in rest.parts])
        if self.configs["val"].reading == self._config.reading:
            return Dataset(held)
        whole = self._training_data_as_validated()
        as_validated = {(part.source.origin, part.source.fingerprints.names): part for part in whole.parts}
        try:
            return Dataset(
                [
                    replace(
                        as_validated[part.source.origin, part.source.fingerprints.names],
                        chosen=part.chosen,
                        key_prefix=part.key_prefix,
                    )
                    for part in held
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
            return self.dataset_of([(unopened, unopened.source.open()) for unopened in self._training_read_by(config)])
        except ConfigError as error:
            raise ConfigError(
                f"{finding}. Do not give {sorted(config.by_split)} by split, or mend this: {error}"
            ) from None

    def _training_read_by(self, config: Config) -> list[UnopenedPart]:
        """Find the sources of train_dir under another split's arguments."""
        sources = self._config.paths.train_sources()
        return [unopened for paths in sources for unopened in self.opener.find(paths, config, "train")]

    def _named_sets(self, split: str) -> dict[str | None, Dataset]:
        self.open_sources(split)  # before the class list, which may come from the same shards
        if any(unopened.joins for unopened in self.unopened_parts(split)):
            self._open_splits_before(split)
        sets = {}
        try:
            classes = self._with_new_identities(split)
            for name, search in zip(self._config.paths.sets(split), self._searches(split), strict=True):
                opened = [(unopened, unopened.source.open()) for unopened in self.opener.find(*search)]
                sets[name] = self.dataset_of(opened, classes)
        except NoTargetFound as error:
            raise NoTargetFound(f"{error} Data without targets goes in predict_dir.") from None
        for dataset in sets.values():
            for part in dataset.filled_parts:
                if part.schema.mask_modes:
                    self.doubts.settle(unlike_masks([part, *self._training_if_there()]))
                if part.inference.guessed_target:
                    self.doubts.settle(target_unlike_training(part, self._training_if_there()))
        if split == self.defining_split and (of_training := self._classes_that_training_ignores()):
            self.doubts.settle(
                fewer_classes_than_training(split, self.class_resolver.class_list.names or (), of_training)
            )
        return {name: self.narrowed(dataset, split) for name, dataset in sets.items()}

    def _may_have_new_identities(self, split: str) -> bool:
        """Where training draws groups of one label, evaluation may have others, whose labels follow training's."""
        sampler = sampler_in(self._config.ordering)
        draws_identities = sampler is not None and sampler.group_size > 1 and sampler.field is None
        return draws_identities and split != "predict" and self.configs[split].reading.has_labels

    def _with_new_identities(self, split: str) -> ClassResolver:
        if not self._may_have_new_identities(split):
            return self.class_resolver
        # Validation's identities come first, so that a query and a gallery may be different splits.
        earlier = ["val"] if split == "test" and self.configs["val"].is_named else []
        return self.class_resolver.widened_by([self._labelled_sets(name) for name in (*earlier, split)])

    def _classes_that_training_ignores(self) -> set[str]:
        """Return the class names that train_dir would have under the defining split's arguments."""
        config = self.configs[self.defining_split]
        if config.classes.classes or not config.reading.has_classes or config.paths.streaming:
            return set()
        with suppress(DataError):  # evaluation alone needs no training data
            opened = _opened_if_counted(self._training_read_by(config)) or ()
            layouts = [self.opener.labelled(*pair)[1] for pair in opened]
            return {name for layout in layouts for name in layout.classes or ()}
        return set()

    def _open_splits_before(self, split: str) -> None:
        """Open the earlier splits, so that the opener can notice if `split` would get their joined records."""
        self._training_if_there()
        for earlier in SPLITS[1 : SPLITS.index(split)]:
            with suppress(ConfigError):
                self.evaluation(earlier)

    def _training_if_there(self) -> list[Part]:
        """Return training's parts, or none if they are streamed or cannot be opened: evaluation can do without."""
        with suppress(ConfigError):
            if not self._config.paths.streaming:
                return [part for dataset in self.training() or () for part in dataset.parts]
        return []

    def _check_image_root(self, dataset: Dataset) -> None:
        has_one_root = self._config.reading.image_root is not None and "image_root" not in self._config.by_split
        if has_one_root and any(part.source.contents.names_files for part in dataset.filled_parts):
            self.doubts.settle(shared_image_root(dataset, self._training_if_there()))

    def _check_held_out(self, held: Dataset, trained: Sequence[Part]) -> None:
        """A held-out part is apart by construction, unless the training data holds a file more than once."""
        sources = list({id(unopened): unopened.source for unopened in self.unopened_parts("train")}.values())
        if "overlap" not in self.doubts.allow and holds_a_file_twice(sources, held.cache):
            self.doubts.settle(overlap(held, self.configs["val"], trained, sources))

    def _check_overlap(self, dataset: Dataset, split: str) -> None:
        try:
            sources = [unopened.source for unopened in self.unopened_parts("train")]
        except DataError:  # evaluation alone needs no training data
            return
        if "overlap" not in self.doubts.allow and may_overlap(dataset, sources):
            self.doubts.settle(overlap(dataset, self.configs[split], self._training_if_there(), sources))


def _opened_if_counted(parts: Sequence[UnopenedPart]) -> list[tuple[UnopenedPart, Source]] | None:
    opened = [(unopened, source) for unopened in parts if (source := unopened.source.open_if_counted()) is not None]
    return opened if len(opened) == len(parts) else None
