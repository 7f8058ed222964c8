"""The one store of a DataModule's arguments, and their contradictions with the recipe, which `config` cannot see."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wdsmodule.config import rules
from wdsmodule.config.sections import DEFAULT_BATCH_SIZE, Images, refuse
from wdsmodule.config.split_config import BySplit, Config, Configs, configs_of, parse_argument
from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.kinds.targets import TARGETS
from wdsmodule.lightning.argument_types import unwrapped
from wdsmodule.lightning.hyperparameters import plain, refuse_unsaved
from wdsmodule.lightning.trainer import keeps_its_loaders
from wdsmodule.sample import Limits
from wdsmodule.transforms.split_recipe import framing_for, recipe_for, recipe_of

_SIZE_ARGUMENTS = ("image_size", "train_crop_size", "val_crop_size", "val_resize_size")
_DATA_ARGUMENTS = ("train_dir", "val_dir", "test_dir", "predict_dir", "join")
Sizes = dict[str, int | None]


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
        self._store(name, value)
        self.assigned.add(name)

    def configs(self) -> Configs:
        for name, value in self.values.items():
            if _was_changed_in_place(value, self._copies[name]):  # as by `dm.exclude.append(key)`
                self._store(name, value)
        if self._configs is None:
            self._configs = _checked_configs(self._parsed, self._defaults)
        return self._configs


def _check_choice(name: str, parsed: Any) -> None:
    """Check the arguments whose choices `config` does not know, since they are defined in the rooms above it."""
    if name == "recipe" and parsed is not None:
        recipe_of(parsed)
    if name == "target_type":
        for target_type in filter(None, parsed.values() if isinstance(parsed, BySplit) else [parsed]):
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
        arguments[self._name] = value
        if self._name in _DATA_ARGUMENTS and "_loaders" in vars(datamodule):
            datamodule._loaders.forget_data()  # the same pattern may match more by now
        if keeps_its_loaders(getattr(datamodule, "trainer", None)) and not arguments.is_batch_size_searched:
            finding = f"{self._name} was changed during training, but the Trainer keeps the loaders that it has."
            doubts_in(datamodule).settle(
                [Doubt("idle_argument", finding, "Set its reload_dataloaders_every_n_epochs=1.")]
            )


def configs_in(datamodule: Any) -> Configs:
    return datamodule._arguments.configs()


def doubts_in(datamodule: Any) -> Doubts:
    return datamodule._loaders.doubts


class CropSizes:
    """Carries crop sizes that were changed during a run through a checkpoint."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._at_start = self._now()

    def _now(self) -> Sizes:
        return {name: plain(self._arguments[name]) for name in _SIZE_ARGUMENTS}

    def begin_run(self) -> None:
        self._at_start = self._now()

    def state(self) -> dict[str, Sizes]:
        return {"at start": self._at_start, "now": self._now()}

    def restore(self, state: dict[str, Sizes] | None) -> None:
        """Restore the checkpoint's crop sizes, unless the user has passed new ones."""
        if state is None or self._now() not in (state["at start"], state["now"]):
            return
        self._at_start = dict(state["at start"])
        for name, size in state["now"].items():
            if size != self._arguments[name]:
                self._arguments[name] = size


def _checked_configs(parsed: Mapping[str, Any], defaults: Mapping[str, Any]) -> Configs:
    configs = configs_of(parsed, defaults)
    training = configs["train"]
    _check_sizes(training.images)
    _check_mixing(training)
    for config in configs.values():
        _check_pairs(config)
    _check_ordering(training)
    if training.paths.streaming:
        check_streamable(training, "streaming=True")
    return configs


def has_classes(configs: Configs) -> bool:
    named = [config for config in configs.values() if config.is_named] or [configs["train"]]
    return any(config.reading.has_classes for config in named)


def _trains_in_buckets(images: Images) -> bool:
    return recipe_for(images, training=True).bucket_shapes(framing_for(images, training=True).crop_size) is not None


def _check_sizes(images: Images) -> None:
    framing = framing_for(images, training=False)
    refuse(
        framing.resize_size < framing.crop_size,
        f"val_resize_size={framing.resize_size} is smaller than the validation crop, {framing.crop_size}. Raise it, "
        "or set val_crop_size.",
    )
    buckets = recipe_of(images.recipe).bucket_shapes(framing_for(images, training=True).crop_size)
    refuse(
        buckets and framing.resize_size != framing.crop_size,
        "aspect_buckets resizes to cover each bucket. Leave val_resize_size unset.",
    )


def _check_mixing(config: Config) -> None:
    recipe = recipe_for(config.images, training=True)
    if config.paths.train_dir is not None and recipe.mixes:
        refuse(
            not config.reading.has_labels or config.batches.target_dropout or config.batches.target_transform,
            f"{type(recipe).__name__} mixes labels, which needs target_type='c2i' and neither target_dropout nor "
            "target_transform. Choose another recipe, or set its mixup_alpha and cutmix_alpha to 0.",
        )


def _check_pairs(config: Config) -> None:
    images = config.images
    mixes = config.split == "train" and config.is_named and recipe_for(images, training=True).mixes
    remedy = "Choose another recipe, or set its mixup_alpha and cutmix_alpha to 0."
    refuse(mixes and config.reading.pairs, f"The recipe mixes images, which pairs cannot follow. {remedy}")
    if config.split == "train" and config.is_named and config.reading.paired_masks:
        _check_mask_fill(images)
    refuse(mixes and config.batches.collate_fn, f"The recipe mixes batches, which collate_fn makes itself. {remedy}")


def _check_mask_fill(images: Images) -> None:
    recipe = recipe_of(images.recipe)
    if images.train_transform is not None:
        refuse(
            recipe.mask_fill,
            "train_transform replaces the recipe, so mask_fill would have no effect. Give its steps their own fill.",
        )
    else:
        refuse(
            recipe.augment and recipe.mask_fill is None,
            f"The recipe's {recipe.augment} moves empty areas into the masks. Set its mask_fill to the value that your "
            "loss ignores, as in recipe={'name': ..., 'mask_fill': 255}, or leave recipe unset to only crop and flip.",
        )


def _check_ordering(config: Config) -> None:
    from_all_data = {
        "balance_classes": config.ordering.balance_classes,
        "aspect_buckets": _trains_in_buckets(config.images),
    }
    chosen = [name for name, is_set in {"train_weights": config.paths.train_weights, **from_all_data}.items() if is_set]
    refuse(len(chosen) > 1, f"{' and '.join(chosen)} each decide which samples form a batch. Keep one.")
    for name, is_set in from_all_data.items():
        refuse(
            is_set and config.ordering.shuffle_window,
            f"{name} draws from all the data at once, so shuffle_window cannot hold. Unset one.",
        )


def check_streamable(config: Config, cause: str) -> None:
    needs_index = {
        "aspect_buckets (image sizes)": _trains_in_buckets(config.images),
        "the recipe's repeats": recipe_for(config.images, training=True).repeats > 1,
        "join": config.reading.join,
        "keep_classes": config.selection.keep_classes,
        "train_filter": config.selection.train_filter,
        "val_split": config.selection.val_split,
        "balance_classes": config.ordering.balance_classes,
    }
    for name, used in needs_index.items():
        refuse(
            used,
            f"{name} must know the samples in advance, which {cause} cannot. Read the shards with counts instead "
            "(leave streaming unset, and run `wdsmodule index` on remote ones), or do without it.",
        )
