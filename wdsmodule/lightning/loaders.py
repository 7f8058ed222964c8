"""A DataModule's loaders. Each is kept, with its workers, until the arguments or the Trainer change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wdsmodule.config.whole import Config
from wdsmodule.dataset.catalog import Catalog
from wdsmodule.dataset.classes import ClassList
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.extras import ExtraType, scanned_extra_types
from wdsmodule.dataset.target import Target
from wdsmodule.errors import ConfigError
from wdsmodule.lightning.splits import Splits
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.eval_loader import EvalLoader
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.position import Position
from wdsmodule.loading.rendering import Rendering
from wdsmodule.loading.train_loader import EndlessTrainLoader, TrainLoader
from wdsmodule.seeding import globals_preserved
from wdsmodule.transforms.choosing import framing_for, recipe_for

_PAIRS_LOOKED_AT = 8

EvalLoaders = dict[str | None, EvalLoader]


class Loaders:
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

    def splits(self, config: Config) -> Splits:
        if self._splits is None or not self._splits.config.opens_the_same_data(config):
            self._splits = Splits(config)
        return self._splits

    def settled_num_classes(self) -> int | None:
        """Return the number of classes as far as it is known without reading any more."""
        if self._splits is None or not self._splits.config.reading.has_classes:
            return None
        return known_num_classes(self._splits.config) or self._splits.catalog.class_list.count

    def class_state(self) -> dict[str, Any] | None:
        """Return the class list for a checkpoint, as far as training knows it."""
        classes = self._checkpoint_classes
        if self.training is not None and self._splits is not None and self._splits.config.reading.has_classes:
            classes = self._splits.catalog.class_list
        if classes is None or classes.count is None:
            return None
        return {"names": None if classes.names is None else list(classes.names), "count": classes.count}

    def restore_classes(self, state: dict[str, Any] | None) -> None:
        self._checkpoint_classes = ClassList(**state) if state else None
        self._prediction_splits = None
        for loader in self.evaluation.pop("predict", {}).values():
            loader.close()

    def checkpoint_catalog(self, config: Config) -> Catalog | None:
        splits = self._with_checkpoint_classes(config)
        return None if splits is None else splits.catalog

    def _with_checkpoint_classes(self, config: Config) -> Splits | None:
        if self._checkpoint_classes is None or config.classes.classes or not config.reading.has_classes:
            return None
        if self._prediction_splits is None or not self._prediction_splits.config.opens_the_same_data(config):
            self._prediction_splits = Splits(config, self._checkpoint_classes)
        return self._prediction_splits

    def for_training(self, config: Config, driver: Driver) -> TrainLoader | EndlessTrainLoader:
        self._forget_changed_data()
        if self.training is not None and _is_current(self.training, config, driver):
            return self.training
        splits = self.splits(config)
        data = splits.training(config)
        rendering = _rendering(config, data.target, data.extra_types(config.reading.extras), training=True)
        if config.reading.has_classes and (config.batches.target_dropout or rendering.recipe.mixes):
            rendering = replace(rendering, num_classes=known_num_classes(config) or splits.catalog.num_classes)
        _refuse_unmatched_pairs(data.dataset, rendering)
        data = data.with_buckets(lambda dataset: splits.buckets(dataset, rendering.bucket_shapes))
        kind = EndlessTrainLoader if data.dataset is None and not config.ordering.train_size else TrainLoader
        if self.training is not None:
            self.training.close()
        self.training = kind(data, rendering, driver, self.bad_samples, position=self.position)
        return self.training

    def for_evaluation(self, config: Config, driver: Driver, split: str) -> EvalLoaders:
        self._forget_changed_data()
        earlier = self.evaluation.get(split, {})
        if earlier and all(_is_current(loader, config, driver) for loader in earlier.values()):
            return earlier
        of_checkpoint = self._with_checkpoint_classes(config) if split == "predict" else None
        splits = of_checkpoint or self.splits(config)
        size = config.ordering.val_size if split == "val" else 0
        loaders = {}
        for name, data in splits.evaluation(split).items():
            extras = scanned_extra_types(config.reading.extras, data)
            rendering = _rendering(config, data.target, extras, training=False)
            rendering = replace(rendering, keeps_records=split == "predict")
            _refuse_unmatched_pairs(data, rendering)
            buckets = splits.buckets(data, rendering.bucket_shapes)
            loaders[name] = EvalLoader(data, rendering, driver, self.bad_samples, buckets=buckets, size=size)
            if split == "predict":
                loaders[name].class_names = splits.class_names_if_known()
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


def _refuse_unmatched_pairs(data: Dataset | None, rendering: Rendering) -> None:
    if data is None or not rendering.config.reading.pairs:
        return
    shape = (rendering.bucket_shapes or [rendering.shape])[0]
    with globals_preserved():
        faults = [rendering.fault(example, shape) for example in data.some_examples(_PAIRS_LOOKED_AT)]
    if faults and all(faults):
        raise ConfigError(f"{faults[0]}. Store each pair at its image's aspect ratio, or unset it.")


def _is_current(loader: Loader, config: Config, driver: Driver) -> bool:
    return loader.rendering.config == config and loader.driver == driver


def _rendering(config: Config, target: Target, extra_types: Mapping[str, ExtraType], *, training: bool) -> Rendering:
    recipe = recipe_for(config.images, training=training)
    framing = framing_for(config.images, training=training, flips_by_default=target.flips_by_default)
    return Rendering(config, recipe, framing, target, extra_types)
