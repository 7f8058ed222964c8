"""A DataModule's loaders. Each is kept, with its workers, until the arguments or the Trainer change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from wdsmodule.config.class_names import whole_lines
from wdsmodule.config.keys import KeySet
from wdsmodule.config.split_config import Config, Configs
from wdsmodule.dataset.buckets import buckets_for
from wdsmodule.dataset.column_classes import ColumnNames
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.held_out import HeldOutRecord
from wdsmodule.dataset.losses import left_out_of, too_much_left_out
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import DoubtError, Doubts, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.lightning import checks
from wdsmodule.lightning.arguments import check_streamable, has_classes
from wdsmodule.lightning.changes import validation_record
from wdsmodule.lightning.class_lists import ClassLists
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.driver import Driver, GroupedDriver
from wdsmodule.loading.eval import EvalLoader
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.render import Rendering
from wdsmodule.loading.resume import Position
from wdsmodule.loading.train import EndlessTrainLoader, TrainLoader
from wdsmodule.loading.training_data import IndexedData, StreamedData, TrainingData
from wdsmodule.sampling.samplers import sampler_in
from wdsmodule.schema.classes import ClassList

_EvalLoaders = dict[str | None, EvalLoader]


class LoaderCache:
    """Holds no reference to the DataModule, so that dropping the DataModule stops the workers at once."""

    def __init__(self) -> None:
        self.position = Position()
        self.doubts = Doubts()
        self.bad_samples = BadSamples(self.doubts)
        self.training: TrainLoader | EndlessTrainLoader | None = None
        self.evaluation: dict[str, _EvalLoaders] = {}
        self.predictions = Counter[str]()  # how many passes each set has had
        self._splits: Splits | None = None
        self.inherited_exclude = KeySet()
        self._inherited: tuple[ClassList | None, HeldOutRecord | None, ColumnNames] = None, None, {}
        self.class_lists = ClassLists()
        self._made_from: dict[str, Splits] = {}  # the opened data from which each split's loaders were made

    def forget_data(self) -> None:
        """Have the next loaders open the data anew."""
        self._splits = None

    def _all(self) -> list[Loader]:
        evaluating: list[Loader] = [loader for loaders in self.evaluation.values() for loader in loaders.values()]
        return evaluating if self.training is None else [self.training, *evaluating]

    def _forget_changed_data(self) -> None:
        if any(loader.has_met_changed_data for loader in self._all()):
            self._forget_all()

    def _forget_all(self) -> None:
        self.close()
        self.forget_data()
        self.training, self.evaluation = None, {}

    @contextmanager
    def gathering_doubts(self) -> Iterator[None]:
        """Raise one error for all doubts that the block refuses. Nothing that was opened in spite of them is kept."""
        try:
            with self.doubts.gathered():
                yield
        except DoubtError:
            self._forget_all()
            raise

    def splits(self, configs: Configs) -> Splits:
        if self._splits is None or not _opens_the_same_data(self._splits, configs):
            self._splits = Splits(configs, self.doubts).inheriting(*self._inherited)
        return self._splits

    def inherit(self, classes: dict[str, Any] | None, held_out: HeldOutRecord | None, of_columns: ColumnNames) -> None:
        """Have the data keep the labels and the held-out samples of a run, as its state has them."""
        inherited = ClassList(**classes) if classes else None, held_out, of_columns
        if inherited != self._inherited:
            self._inherited = inherited
            self._splits = self._splits and self._splits.inheriting(*inherited)

    def held_out_state(self) -> HeldOutRecord | None:
        return self._made_from["train"].held_out_record() if "train" in self._made_from else self._inherited[1]

    def column_state(self) -> ColumnNames:
        return self._made_from["train"].column_classes.state() if "train" in self._made_from else self._inherited[2]

    def validation_state(self) -> dict[str, Any]:
        return validation_record(self._made_from["val"]) if "val" in self._made_from else {}

    def labelled(self, configs: Configs, split: str) -> Splits:
        return self.class_lists.labelled(self.splits(configs), split)

    def settled_num_classes(self, config: Config) -> int | None:
        """Return the number of a split's classes as far as it is known without reading any more."""
        if not config.reading.has_classes:
            return None
        return known_num_classes(config) or self._made_from[config.split].class_resolver.class_list.count

    def class_state(self) -> dict[str, Any] | None:
        """Return the class list for a checkpoint, as far as training knows it."""
        classes, trained = self.class_lists.of_checkpoint, self._made_from.get("train")
        if trained is not None and trained.configs["train"].reading.has_classes:
            classes = trained.class_resolver.class_list
        elif trained is not None and self._made_from.get("val") is trained and _probes_with_labels(trained.configs):
            classes = replace(trained.class_resolver.class_list, is_of_validation=True)
        if classes is None or classes.count is None:
            return None
        state = {"names": None if classes.names is None else list(classes.names), "count": classes.count}
        return state | ({"is_of_validation": True} if classes.is_of_validation else {})

    def for_training(self, configs: Configs, driver: Driver) -> TrainLoader | EndlessTrainLoader:
        self._forget_changed_data()
        config, splits = configs["train"], self.splits(configs)
        if self.training is not None and self._is_current(self.training, config, driver, splits):
            return self.training
        data, rendering = _training_data(splits, config)
        self._check_excluded_keys(splits, config)
        if data.dataset is not None:
            splits.held_out_record()  # which may scan the keys, and so must not wait for the first checkpoint
            self._count_left_out(data.dataset, config)
        if config.reading.has_classes and (config.batches.target_dropout or rendering.recipe.mixes):
            rendering = replace(rendering, num_classes=known_num_classes(config) or splits.class_resolver.num_classes)
        checks.refuse_unmixable(rendering)
        self.doubts.settle([*checks.of_arrays(rendering), *checks.of_images(rendering), *checks.of_columns(rendering)])
        kind = EndlessTrainLoader if data.dataset is None and not config.ordering.train_size else TrainLoader
        if self.training is not None:
            self.training.close()
        self.training = kind(data, rendering, driver, self.bad_samples, position=self.position)
        self._made_from["train"] = splits
        return self.training

    def _check_excluded_keys(self, splits: Splits, config: Config) -> None:
        if config.selection.exclude != self.inherited_exclude:  # whose files may well have been deleted since
            splits.check_excluded_keys()

    def _count_left_out(self, data: Dataset, config: Config) -> None:
        self.doubts.settle(too_much_left_out(data, training=config.split == "train"))
        for sample in (sample for files in left_out_of(data) for sample in files.as_bad_samples()):
            self.bad_samples.add(sample, stop=config.loading.on_bad_sample == "raise")

    def _is_current(self, loader: Loader, config: Config, driver: Driver, splits: Splits) -> bool:
        is_of_this_data = self._made_from.get(config.split) is splits
        return (
            is_of_this_data
            and loader.rendering.config == config
            and (loader.driver == driver or (not driver.is_trainer and isinstance(loader.driver, GroupedDriver)))
        )

    def _evaluation_seed(self, config: Config) -> int:
        """A resumed run validates with the draws that it had, whatever the global seed is now."""
        order = self.position.order
        return order["seed"] if order and config.ordering.seed is None else config.ordering.seed_of_run

    def for_evaluation(self, configs: Configs, driver: Driver, split: str) -> _EvalLoaders:
        self._forget_changed_data()
        config, earlier = configs[split], self.evaluation.get(split, {})
        splits = self.labelled(configs, split)
        seed = self._evaluation_seed(config)
        if earlier and all(
            self._is_current(old, config.of_set(name), driver, splits) and old.seed == seed
            for name, old in earlier.items()
        ):
            return earlier
        size = config.ordering.val_size if split == "val" else 0
        loaders = {}
        for name, data in splits.evaluation(split).items():
            if not (split == "val" and config.selection.val_split):  # those files are training's
                self._count_left_out(data, config)
            rendering = _rendering(config.of_set(name), data)
            self.doubts.settle([*checks.of_images(rendering), *checks.of_columns(rendering)])
            buckets = buckets_for(data, rendering.bucket_tiers, training=False)
            loaders[name] = EvalLoader(data, rendering, driver, self.bad_samples, buckets=buckets, size=size, seed=seed)
            if config.reading.has_classes or (split == "predict" and has_classes(configs)):
                with suppress(ConfigError):  # the data may have no labels, and the training data may be gone by now
                    loaders[name].class_names = splits.class_resolver.class_list.names
        self._check_excluded_keys(splits, config)
        if not loaders:
            raise ConfigError(f"There is no {split} data. Set {split}_dir.")
        for loader in earlier.values():
            loader.close()
        self.evaluation[split], self._made_from[split] = loaders, splits
        return loaders

    def close(self) -> None:
        for loader in self._all():
            loader.close()


def _probes_with_labels(configs: Configs) -> bool:
    return configs["train"].reading.target_type == "none" and configs["val"].reading.has_classes


def known_num_classes(config: Config) -> int | None:
    """Return the number of classes as far as the arguments give it."""
    given = config.classes
    if given.classes and not whole_lines(given.classes):
        return len(given.classes)
    return given.num_classes if "num_classes" in config.given else None


def _opens_the_same_data(splits: Splits, configs: Configs) -> bool:
    return all(config.opens_the_same_data(configs[split]) for split, config in splits.configs.items())


def _rendering(config: Config, data: Dataset) -> Rendering:
    rendering = Rendering.of(config, data.schemas)
    checks.refuse_recipe_for_tensors(rendering, data)
    return rendering


def _training_data(splits: Splits, config: Config) -> tuple[TrainingData, Rendering]:
    if not config.paths.streaming:
        if (sources := splits.training()) is not None:
            whole = Dataset([part for source in sources for part in source.parts])
            rendering = _rendering(config, whole)
            buckets = buckets_for(whole, rendering.bucket_tiers, training=True)
            return IndexedData(sources, buckets, sampler_in(config.ordering)), rendering
        _fall_back_on_streaming(splits, config)
    streams = splits.streams()
    return StreamedData(streams), Rendering.of(config, [schema for stream in streams for schema in stream.schemas])


def _fall_back_on_streaming(splits: Splits, config: Config) -> None:
    sources = (unopened.source for paths in config.paths.train_sources() for unopened in splits.find(paths, "train"))
    origin = next(source.origin for source in sources if source.shards)
    if config.paths.streaming is False or not config.ordering.train_size:
        raise ConfigError(
            f"{origin} has no sample counts. Either run `wdsmodule index` on it once, for exact epochs and "
            "resume; or set train_size, to stream that many samples an epoch; or set streaming=True, to "
            "stream without end."
        )
    check_streamable(config, f"streaming {origin}, which has no counts,")
    finding = (
        f"{origin} has no sample counts, so it is streamed: an epoch may repeat and miss samples, and "
        "batches depend on the number of ranks and on resumes."
    )
    splits.doubts.settle([Remark(f"{finding} Run `wdsmodule index` on it once to get those guarantees.")])
