"""A DataModule's loaders. Each is kept, with its workers, until the arguments or the Trainer change."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from wdsmodule.config.whole import Config, Configs
from wdsmodule.dataset.classes import ClassList
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.image_sizes import buckets_for
from wdsmodule.dataset.splits import Splits
from wdsmodule.errors import ConfigError, warn
from wdsmodule.lightning.checks import check_streamable, has_classes, must_tell_arrays, warnings_of_arrays
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.building.rendering import Rendering
from wdsmodule.loading.loaders.eval_loader import EvalLoader
from wdsmodule.loading.loaders.loader import Loader
from wdsmodule.loading.loaders.train_loader import EndlessTrainLoader, TrainLoader
from wdsmodule.loading.loaders.training_data import IndexedData, StreamedData, TrainingData
from wdsmodule.loading.ranks.driver import Driver
from wdsmodule.loading.ranks.position import Position

EvalLoaders = dict[str | None, EvalLoader]


class LoaderCache:
    """Holds no reference to the DataModule, so that dropping that stops the workers at once."""

    def __init__(self) -> None:
        self.position = Position()
        self.bad_samples = BadSamples()
        self.training: TrainLoader | EndlessTrainLoader | None = None
        self.evaluation: dict[str, EvalLoaders] = {}
        self._splits: Splits | None = None
        self._checkpoint_classes: ClassList | None = None
        self._prediction_splits: Splits | None = None  # labelled by those

    def forget_data(self) -> None:
        """Have the next loaders open the data anew."""
        self.close()
        self.training = self._splits = self._prediction_splits = None
        self.evaluation = {}

    def _all(self) -> list[Loader]:
        evaluating: list[Loader] = [loader for loaders in self.evaluation.values() for loader in loaders.values()]
        return evaluating if self.training is None else [self.training, *evaluating]

    def _forget_changed_data(self) -> None:
        if any(loader.has_met_changed_data for loader in self._all()):
            self.forget_data()

    def splits(self, configs: Configs) -> Splits:
        if self._splits is None or not _serves(self._splits, configs):
            self._splits = Splits(configs, must_look=must_tell_arrays(configs["train"]))
        return self._splits

    def settled_num_classes(self, config: Config) -> int | None:
        """Return the number of a split's classes as far as it is known without reading any more."""
        if self._splits is None or not config.reading.has_classes:
            return None
        return known_num_classes(config) or self._splits.labelling.class_list.count

    def class_state(self) -> dict[str, Any] | None:
        """Return the class list for a checkpoint, as far as training knows it."""
        classes = self._checkpoint_classes
        if self.training is not None and self._splits is not None and self._splits.configs["train"].reading.has_classes:
            classes = self._splits.labelling.class_list
        if classes is None or classes.count is None:
            return None
        return {"names": None if classes.names is None else list(classes.names), "count": classes.count}

    def restore_classes(self, state: dict[str, Any] | None) -> None:
        self._checkpoint_classes = ClassList(**state) if state else None
        self._prediction_splits = None
        for loader in self.evaluation.pop("predict", {}).values():
            loader.close()

    def with_checkpoint_classes(self, configs: Configs) -> Splits | None:
        classes, config = self._checkpoint_classes, configs["train"]
        if classes is None or config.classes.classes or not has_classes(configs):
            return None
        if self._prediction_splits is None or not _serves(self._prediction_splits, configs):
            self._prediction_splits = Splits(configs, settled_classes=classes, must_look=must_tell_arrays(config))
        return self._prediction_splits

    def for_training(self, configs: Configs, driver: Driver) -> TrainLoader | EndlessTrainLoader:
        self._forget_changed_data()
        config = configs["train"]
        if self.training is not None and _is_current(self.training, config, driver):
            return self.training
        splits = self.splits(configs)
        data, rendering = _training_data(splits, config)
        if config.reading.has_classes and (config.batches.target_dropout or rendering.recipe.mixes):
            rendering = replace(rendering, num_classes=known_num_classes(config) or splits.labelling.num_classes)
        self.bad_samples.note(warnings_of_arrays(rendering))
        kind = EndlessTrainLoader if data.dataset is None and not config.ordering.train_size else TrainLoader
        if self.training is not None:
            self.training.close()
        self.training = kind(data, rendering, driver, self.bad_samples, position=self.position)
        return self.training

    def for_evaluation(self, configs: Configs, driver: Driver, split: str) -> EvalLoaders:
        self._forget_changed_data()
        config, earlier = configs[split], self.evaluation.get(split, {})
        if earlier and all(_is_current(loader, config, driver) for loader in earlier.values()):
            return earlier
        of_checkpoint = self.with_checkpoint_classes(configs) if split == "predict" else None
        splits = of_checkpoint or self.splits(configs)
        size = config.ordering.val_size if split == "val" else 0
        loaders = {}
        for name, data in splits.evaluation(split).items():
            rendering = Rendering.of(config, data.schemas)
            buckets = buckets_for(data, rendering.bucket_shapes, training=False)
            loaders[name] = EvalLoader(data, rendering, driver, self.bad_samples, buckets=buckets, size=size)
            if split == "predict" and has_classes(configs):
                with suppress(ConfigError):  # the data may have no labels, and the training data may be gone by now
                    loaders[name].class_names = splits.labelling.class_list.names
        if not loaders:
            raise ConfigError(f"There is no {split} data. Set {split}_dir.")
        for loader in earlier.values():
            loader.close()
        self.evaluation[split] = loaders
        return loaders

    def close(self) -> None:
        for loader in self._all():
            loader.close()


def known_num_classes(config: Config) -> int | None:
    """Return the number of classes as far as the arguments give it."""
    given = config.classes
    return len(given.classes) if given.classes else given.num_classes


def _serves(splits: Splits, configs: Configs) -> bool:
    has_looked = splits.opener.must_look or not must_tell_arrays(configs["train"])
    return has_looked and all(own.opens_the_same_data(configs[split]) for split, own in splits.configs.items())


def _is_current(loader: Loader, config: Config, driver: Driver) -> bool:
    return loader.rendering.config == config and loader.driver == driver


def _training_data(splits: Splits, config: Config) -> tuple[TrainingData, Rendering]:
    if not config.paths.streaming:
        if (sources := splits.training()) is not None:
            whole = Dataset([part for source in sources for part in source.parts])
            rendering = Rendering.of(config, whole.schemas)
            return IndexedData(sources, buckets_for(whole, rendering.bucket_shapes, training=True)), rendering
        _fall_back_on_streaming(splits, config)
    streams = splits.streams()
    return StreamedData(streams), Rendering.of(config, [schema for stream in streams for schema in stream.schemas])


def _fall_back_on_streaming(splits: Splits, config: Config) -> None:
    found = (unopened.source for paths in config.paths.train_sources() for unopened in splits.find(paths, "train"))
    origin = next(source.origin for source in found if source.shards)
    if config.paths.streaming is False or not config.ordering.train_size:
        raise ConfigError(
            f"{origin} has no sample counts. Either run `wdsmodule index` on it once, for exact epochs and "
            "resume; or set train_size, to stream that many samples an epoch; or set streaming=True, to "
            "stream without end."
        )
    check_streamable(config, f"streaming {origin}, which has no counts,")
    warn(
        f"{origin} has no sample counts, so it is streamed: an epoch may repeat and miss samples, batches "
        "depend on the number of ranks, and a resume is not exact. "
        "Run `wdsmodule index` on it once to get those guarantees."
    )
