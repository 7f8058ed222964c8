"""Arguments that are out of range or contradict each other, refused when the DataModule is made."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing import get_all_start_methods
from numbers import Integral, Real
from typing import TYPE_CHECKING

from wdsmodule.dataset.selection import conditions
from wdsmodule.errors import ConfigError, warn
from wdsmodule.formats.detection import entries_of
from wdsmodule.loading.batch import RESERVED_NAMES
from wdsmodule.transforms.recipes import RECIPES, Recipe

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_CHOICES = {
    "ddp_equalize": ("drop", "pad", True),
    "target_type": ("c2i", "t2i", "none"),
    "output": ("tuple", "dict"),
    "on_bad_sample": ("warn", "raise"),
    "on_bad_shard": ("warn", "raise"),
    "multiprocessing_context": (None, *get_all_start_methods()),
}
_LEAST = {
    **dict.fromkeys(("batch_size", "per_device_batch_size", "num_classes", "shuffle_window"), 1),
    **dict.fromkeys(("image_size", "train_crop_size", "val_resize_size", "val_crop_size"), 1),
    **dict.fromkeys(("num_workers", "train_size", "val_size", "seed", "split_seed"), 0),
}
_ONLY_FOR = {
    "c2i": ("keep_classes", "balance_classes"),
    "t2i": ("tokenizer", "caption_separator"),
}


def recipe_of(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if recipe not in RECIPES:
        raise ConfigError(f"There is no recipe {recipe!r}. Choose one of {list(RECIPES)}, or pass a recipe object.")
    return RECIPES[recipe]()


def crop_sizes(dm: ImageDataModule) -> tuple[int, int, int]:
    """Return the train crop, validation resize and validation crop. An unset resize keeps the recipe's margin."""
    train_crop, val_resize, val_crop = recipe_of(dm.recipe).default_sizes
    crop = dm.val_crop_size or dm.image_size or val_crop
    return (
        dm.train_crop_size or dm.image_size or train_crop,
        dm.val_resize_size or round(crop * val_resize / val_crop),
        crop,
    )


def check_arguments(dm: ImageDataModule) -> None:
    _check_values(dm)
    _check_sizes(dm)
    _check_targets(dm)
    _check_sampling(dm)


def _refuse(contradiction: object, message: str) -> None:
    if contradiction:
        raise ConfigError(message)


def _check_values(dm: ImageDataModule) -> None:
    for name, choices in _CHOICES.items():
        _refuse(
            getattr(dm, name) not in choices, f"{name}={getattr(dm, name)!r} is not possible. Use one of {choices}."
        )
    for name, least in _LEAST.items():
        value = dm.given_num_classes if name == "num_classes" else getattr(dm, name)
        wrong = value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least)
        _refuse(wrong, f"{name}={value!r} is not possible. Give a whole number, {least} or more.")
    for name in ("random_erasing_p", "target_dropout", "val_split"):
        value = getattr(dm, name)
        _refuse(
            value is not None and not 0 <= value <= 1, f"{name}={value!r} is not possible. Give a share from 0 to 1."
        )
    for name in ("train_transform", "val_transform", "target_transform", "tokenizer"):
        value = getattr(dm, name)
        _refuse(
            value is not None and not callable(value), f"{name}={value!r} is not callable. Give a function or object."
        )
    for name in ("extras", "keep_classes"):
        _refuse(isinstance(getattr(dm, name), str), f"{name} is one string. Give a list: [{getattr(dm, name)!r}].")
    _refuse(not dm.cache_gb > 0, f"cache_gb={dm.cache_gb!r} is not possible. Give a positive size in GiB.")
    _refuse(
        dm.batch_size is not None and dm.per_device_batch_size is not None,
        "batch_size, the global batch, and per_device_batch_size are both set. Keep one.",
    )
    _refuse(dm.extras and dm.output != "dict", "extras come only in dict batches. Set output='dict'.")
    taken = [name for name in dm.extras or () if name in RESERVED_NAMES and (name != "caption" or dm.tokenizer)]
    _refuse(
        taken, f"extras names {taken}, which batches have already. Write a JSON value of that name as 'json:<name>'."
    )
    _refuse(isinstance(dm.train_dir, Mapping), "train_dir is a mapping. Give a list, with train_weights to mix.")


def _check_sizes(dm: ImageDataModule) -> None:
    for name in ("train_crop_size", "val_crop_size"):
        _refuse(
            dm.image_size and getattr(dm, name) not in (None, dm.image_size),
            f"image_size={dm.image_size} sets both crops, but {name}={getattr(dm, name)}. "
            "Set the two crop sizes instead.",
        )
    train_crop, val_resize, val_crop = crop_sizes(dm)
    _refuse(
        val_resize < val_crop,
        f"val_resize_size={val_resize} is smaller than the validation crop, {val_crop}. Raise it, "
        "or set val_crop_size.",
    )
    buckets = recipe_of(dm.recipe).bucket_shapes(train_crop)
    _refuse(
        buckets and val_resize != val_crop, "aspect_buckets resizes to cover each bucket. Leave val_resize_size unset."
    )
    if dm.train_transform is not None and dm.random_erasing_p:
        warn("train_transform replaces the recipe, so random_erasing_p has no effect. Erase in the transform.")


def _check_targets(dm: ImageDataModule) -> None:
    for target_type, names in _ONLY_FOR.items():
        for name in names:
            _refuse(
                getattr(dm, name) not in (None, False) and dm.target_type != target_type,
                f"{name} needs target_type={target_type!r}, but it is {dm.target_type!r}. Change one of them.",
            )
    for name in ("target_key", "target_dropout"):
        _refuse(getattr(dm, name) and dm.target_type == "none", f"target_type='none' has no use for {name}. Unset one.")
    _refuse(dm.caption_separator == "", "caption_separator is empty. Give the text between captions, such as '\\n'.")
    classes, count = dm.given_classes, dm.given_num_classes
    if classes is not None:
        _refuse(
            not classes or len(set(classes)) < len(classes), "classes is empty or repeats a name. List each class once."
        )
        _refuse(
            count not in (None, len(classes)), f"num_classes={count}, but classes has {len(classes)} names. Keep one."
        )
    recipe = recipe_of(dm.recipe)
    if dm.train_dir is not None and dm.train_transform is None and (recipe.mixup_alpha or recipe.cutmix_alpha):
        _refuse(
            dm.target_type != "c2i" or dm.target_dropout or dm.target_transform,
            f"{type(recipe).__name__} mixes labels, which needs target_type='c2i' and neither target_dropout nor "
            "target_transform. Choose another recipe, or set its mixup_alpha and cutmix_alpha to 0.",
        )


def _check_sampling(dm: ImageDataModule) -> None:
    recipe = recipe_of(dm.recipe)
    buckets = dm.train_transform is None and recipe.bucket_shapes(crop_sizes(dm)[0]) is not None
    orders = {"train_weights": dm.train_weights, "balance_classes": dm.balance_classes, "aspect_buckets": buckets}
    chosen = [name for name, value in orders.items() if value]
    _refuse(len(chosen) > 1, f"{' and '.join(chosen)} each decide which samples form a batch. Keep one.")
    _refuse(
        dm.shuffle_window and (buckets or dm.balance_classes),
        f"{''.join(chosen)} draws from all the data at once, so shuffle_window cannot hold. Unset one.",
    )
    if (weights := dm.train_weights) is not None:
        sources = len(entries_of(dm.train_dir or []))
        _refuse(
            len(weights) != sources,
            f"train_weights has {len(weights)} values, but train_dir lists {sources}. Give one each.",
        )
        valid = all(isinstance(weight, Real) and 0 <= weight < float("inf") for weight in weights) and sum(weights) > 0
        _refuse(not valid, f"train_weights={list(weights)} is not possible. Give numbers of 0 or more, not all 0.")
    _refuse(
        dm.val_split and dm.val_dir is not None, "val_split holds out part of train_dir, but val_dir is set. Keep one."
    )
    _refuse(dm.val_split and dm.train_dir is None, "val_split holds out part of train_dir, which is not set. Set it.")
    _refuse(dm.val_split and dm.val_filter, "val_split holds out part of what train_filter keeps. Unset val_filter.")
    _refuse(dm.streaming and dm.webdataset is False, "streaming=True reads shards, but webdataset=False. Unset one.")
    for filters in (dm.train_filter, dm.val_filter):
        conditions(filters)  # refuses one that is malformed
    if dm.streaming:
        check_streamable(dm, "streaming=True")


def check_streamable(dm: ImageDataModule, cause: str) -> None:
    recipe = recipe_of(dm.recipe)
    by_recipe = dm.train_transform is None
    needs_index = {
        "aspect_buckets (image sizes)": by_recipe and recipe.bucket_shapes(crop_sizes(dm)[0]),
        "the recipe's repeats": by_recipe and recipe.repeats > 1,
        **{name: getattr(dm, name) for name in ("keep_classes", "train_filter", "val_split", "balance_classes")},
    }
    for name, used in needs_index.items():
        _refuse(
            used,
            f"{name} must know the samples in advance, which {cause} cannot. Read the shards with counts instead "
            "(leave streaming unset, and run `wdsmodule index` on remote ones), or do without it.",
        )
