"""The one store of a DataModule's arguments, and their contradictions with the recipe, which `config` cannot see."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wdsmodule.config import rules
from wdsmodule.config.columns import MOVING_KINDS
from wdsmodule.config.sections import CROP_SIZES, DEFAULT_BATCH_SIZE, Images, refuse
from wdsmodule.config.split_config import (
    Config,
    Configs,
    configs_of,
    is_only_fields,
    parse_argument,
    values_in,
)
from wdsmodule.doubts import Doubts
from wdsmodule.kinds.table import kind_of
from wdsmodule.kinds.targets import TARGETS
from wdsmodule.lightning.checks import NO_MIXING
from wdsmodule.lightning.recipe_overlays import unwrapped
from wdsmodule.lightning.trainer import is_fitting, reload_loaders_each_epoch
from wdsmodule.lightning.unsaved import refuse_unsaved
from wdsmodule.sample import Limits
from wdsmodule.sampling.samplers import sampler_in, sampler_of
from wdsmodule.transforms.evaluation_transform import UnknownStep, evaluation_transform
from wdsmodule.transforms.plan import cannot_scale
from wdsmodule.transforms.split_recipe import framing_for, recipe_for, recipe_of

_DATA_ARGUMENTS = ("train_dir", "val_dir", "test_dir", "predict_dir", "join")


class Arguments:
    """Each value is parsed once, when it is assigned.

    Contradictions wait for `configs`, as it may take two assignments to get from one valid set of values to the next.
    """

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """`defaults` stand in for the arguments that are None."""
        refuse_unsaved(values)
        self._defaults = defaults
        self.values: dict[str, Any] = {}  # as the user gave them
        self._copies: dict[str, Any] = {}  # of the values when they were parsed, to notice changes in place
        self._parsed: dict[str, Any] = {}
        self._configs: Configs | None = None
        self.assigned: set[str] = set()  # the names that were assigned after the constructor
        self._replaced: dict[str, Any] = {}  # the user's values, where a checkpoint's stand in their place
        self.is_batch_size_searched = False
        for name, value in values.items():
            self._store(name, value)

    def _store(self, name: str, value: Any) -> None:
        value = unwrapped(value)
        parsed = parse_argument(name, value)
        _check_choice(name, parsed)
        self.values[name] = (parsed or Limits()) if name == "limits" else value
        self._copies[name] = _copy_of_containers(self.values[name])
        self._parsed[name] = parsed
        self._configs = None

    def _stored_as(self, name: str) -> str:
        """Redirect `batch_size` to `per_device_batch_size`, if that is set, during Lightning's batch size search.

        The finder knows only `batch_size`, and runs on one device.
        """
        is_per_device = self.is_batch_size_searched and self.values["per_device_batch_size"] is not None
        return "per_device_batch_size" if name == "batch_size" and is_per_device else name

    def __getitem__(self, name: str) -> Any:
        if name == "batch_size" and self.values[name] is None and self.values["per_device_batch_size"] is None:
            return DEFAULT_BATCH_SIZE  # Lightning's batch size finder needs a number
        value = self.values[self._stored_as(name)]
        return self._defaults.get(name) if value is None else value

    def __setitem__(self, name: str, value: Any) -> None:
        name = self._stored_as(name)
        for changed, new_value in {**self._sizes_beside(name, value), name: value}.items():
            self._store(changed, new_value)
            self.assigned.add(changed)
            self._replaced.pop(changed, None)

    def adopt(self, values: Mapping[str, Any]) -> None:
        """Take values from a checkpoint, until `disown` is called or the user assigns others."""
        for name, value in values.items():
            self._replaced.setdefault(name, self.values[name])
            self._store(name, value)

    def disown(self) -> None:
        while self._replaced:
            self._store(*self._replaced.popitem())

    def _sizes_beside(self, name: str, value: Any) -> dict[str, Any]:
        """Return what keeps image_size and the two crop sizes from contradicting the one that is assigned."""
        if value is None or not self.values.keys() >= {"image_size", *CROP_SIZES}:
            return {}
        if name == "image_size":
            return {crop: None for crop in CROP_SIZES if self.values[crop] is not None}
        size = self.values["image_size"]
        return (
            {"image_size": None, **dict.fromkeys(CROP_SIZES, size)}
            if name in CROP_SIZES and size not in (None, value)
            else {}
        )

    def configs(self) -> Configs:
        for name, value in self.values.items():
            if _was_changed_in_place(value, self._copies[name]):  # as by `dm.exclude.append(key)`
                self._store(name, value)
        if self._configs is None:
            self._configs = _checked_configs(self._parsed, self._defaults)
        return self._configs


def _check_choice(name: str, parsed: Any) -> None:
    """Check the arguments whose choices `config` does not know, since they are defined in the rooms above it."""
    if name == "recipe" and parsed is not None and not is_only_fields(parsed):
        recipe_of(parsed)
    if name == "columns":
        for columns in filter(None, values_in(parsed)):
            for own_name, column in columns.items():
                kind_of(own_name, column)
    if name == "sampler" and parsed is not None:
        sampler_of(parsed)
    if name == "target_type":
        for target_type in filter(None, values_in(parsed)):
            rules.one_of(*TARGETS)(name, target_type)


def _copy_of_containers(value: Any) -> Any:
    """Copy nested dicts, lists and sets, but not the objects in them."""
    if type(value) is dict:
        return {name: _copy_of_containers(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(_copy_of_containers, value))
    return set(value) if type(value) is set else value


def _was_changed_in_place(value: Any, copy: Any) -> bool:
    try:
        return value is not copy and value != copy
    except (ValueError, TypeError):  # an item is a new DataFrame, whose comparison gives no single truth value
        return True


class Argument:
    """The attribute of a DataModule for one argument."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, datamodule: Any, owner: type) -> Any:
        return self if datamodule is None else datamodule._arguments[self._name]

    def __set__(self, datamodule: Any, value: Any) -> None:
        # A subclass may assign before it calls our constructor, which then overwrites the value.
        arguments = vars(datamodule).setdefault("_arguments", Arguments({}, {}))
        is_in_run = is_fitting(getattr(datamodule, "trainer", None)) and not arguments.is_batch_size_searched
        if is_in_run:
            datamodule._memory.keep_run()
            reload_loaders_each_epoch(datamodule.trainer)
        arguments[self._name] = value
        if self._name in _DATA_ARGUMENTS and "_loaders" in vars(datamodule):
            datamodule._loaders.forget_data()  # the same pattern may match more by now


def configs_in(datamodule: Any) -> Configs:
    return datamodule._arguments.configs()


def doubts_in(datamodule: Any) -> Doubts:
    return datamodule._loaders.doubts


def _checked_configs(parsed: Mapping[str, Any], defaults: Mapping[str, Any]) -> Configs:
    configs = _with_evaluation_transform(configs_of(parsed, defaults))
    training = configs["train"]
    _check_sizes(training.images)
    _check_mixing(training)
    for config in configs.values():
        _check_masks(config)
    _check_sampler(training)
    if training.paths.streaming:
        check_streamable(training, "streaming=True")
    return configs


def _with_evaluation_transform(configs: Configs) -> Configs:
    """Have evaluation follow a lone train_transform. One that is not recognised is refused where it matters."""
    training = configs["train"]
    images = training.images
    if images.train_transform is None or images.val_transform is not None or training.names_a_recipe:
        return configs
    crop_size = (
        (images.val_crop_size or images.image_size) if training.given & {"image_size", "val_crop_size"} else None
    )
    try:
        transform = evaluation_transform(images.train_transform, crop_size, images.val_resize_size)
    except UnknownStep:
        return configs
    return {split: config.with_images(replace(images, val_transform=transform)) for split, config in configs.items()}


def has_classes(configs: Configs) -> bool:
    named = [config for config in configs.values() if config.is_named] or [configs["train"]]
    return any(config.reading.has_classes for config in named)


def _trains_in_buckets(images: Images) -> bool:
    return recipe_for(images, training=True).bucket_tiers(framing_for(images, training=True).crop_size) is not None


def _check_sizes(images: Images) -> None:
    framing = framing_for(images, training=False)
    has_crop_of_transform = images.val_transform is not None and not (images.val_crop_size or images.image_size)
    refuse(
        framing.resize_size < min(framing.shape) and not has_crop_of_transform,
        f"val_resize_size={framing.resize_size} is smaller than the validation crop, {framing.crop_size}. Raise it, "
        "or set val_crop_size.",
    )
    buckets = recipe_of(images.recipe).bucket_tiers(framing_for(images, training=True).crop_size)
    refuse(
        buckets and framing.resize_size != framing.crop_size,
        "aspect_buckets resizes to cover each bucket. Leave val_resize_size unset.",
    )


def _check_mixing(config: Config) -> None:
    recipe, batches = recipe_for(config.images, training=True), config.batches
    if config.paths.train_dir is None or not recipe.mixes:
        return
    unmixable = {
        "several views": recipe.view_columns,
        "captions": config.reading.target_type == "t2i",
        "target_dropout": batches.target_dropout,
        "target_transform": batches.target_transform,
        "the batches of a collate_fn": batches.collate_fn,
        **{
            f"the {column.kind} {name!r}" + " with its fill" * (column.fill is not None): True
            for name, column in config.reading.further_columns.items()
            if column.kind in (*MOVING_KINDS, "caption") or (column.fill is not None and column.kind != "plain")
        },
    }
    for name, is_set in unmixable.items():
        refuse(is_set, f"The recipe mixes images, which {name} cannot follow. {NO_MIXING}")


def _check_masks(config: Config) -> None:
    images, training = config.images, config.split == "train"
    masks = {name: column for name, column in config.reading.further_columns.items() if column.kind == "mask"}
    transform, recipe = images.train_transform if training else images.val_transform, recipe_of(images.recipe)
    if not masks or not config.is_named:
        return
    if transform is not None and any((column.scale or 1) > 1 for column in masks.values()):
        raise cannot_scale(transform)
    if training and transform is not None:
        refuse(
            recipe.mask_fill or any(column.fill for column in masks.values()),
            "train_transform replaces the recipe, so mask_fill would have no effect. Give its steps their own fill.",
        )
    elif training:
        refuse(
            recipe.augment and recipe.mask_fill is None and any(column.fill is None for column in masks.values()),
            f"The recipe's {recipe.augment} moves empty areas into the masks. Set its mask_fill to the value that your "
            "loss ignores, as in recipe={'name': ..., 'mask_fill': 255}, or leave recipe unset to only crop and flip.",
        )


def _sampler_argument(config: Config) -> str:
    return "balance_classes" if config.ordering.balance_classes else "sampler"


def _check_sampler(config: Config) -> None:
    sampler, name = sampler_in(config.ordering), _sampler_argument(config)
    if sampler is None:
        return
    others = {
        "train_weights": config.paths.train_weights,
        "aspect_buckets": _trains_in_buckets(config.images),
        "the recipe's repeats": sampler.group_size > 1 and recipe_for(config.images, training=True).repeats > 1,
    }
    for other, is_set in others.items():
        refuse(is_set, f"{name} and {other} each decide which samples form a batch. Keep one.")
    refuse(
        config.ordering.shuffle_window,
        f"{name} draws from all the data at once, so shuffle_window cannot hold. Unset one.",
    )
    refuse(
        sampler.field is None and not config.reading.has_labels,
        f"{name} needs target_type='c2i', but it is {config.reading.target_type!r}. Change one of them.",
    )


def check_streamable(config: Config, cause: str) -> None:
    needs_index = {
        "aspect_buckets (image sizes)": _trains_in_buckets(config.images),
        "the recipe's repeats": recipe_for(config.images, training=True).repeats > 1,
        "join": config.reading.join,
        "val_split": config.selection.val_split,
        _sampler_argument(config): sampler_in(config.ordering),
    }
    for name, used in needs_index.items():
        refuse(
            used,
            f"{name} must know the samples in advance, which {cause} cannot. Read the shards with counts instead "
            "(leave streaming unset, and run `wdsmodule index` on remote ones), or do without it.",
        )
