"""Contradictions between the recipe and the other arguments. `config` cannot see them, as it knows no recipe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from wdsmodule.config.sections import Images, refuse
from wdsmodule.config.whole import Config, Configs, configs_of
from wdsmodule.kinds.images import Image
from wdsmodule.kinds.numeric_targets import Value
from wdsmodule.kinds.plain import Plain
from wdsmodule.loading.building.rendering import Rendering
from wdsmodule.schema.columns import Column
from wdsmodule.transforms.choosing import framing_for, recipe_for, recipe_of

_LAST_STEPS = ("ToTensor", "ToTensorV2", "ToDtype", "Normalize")
_RANDOM_RECIPE = (
    "The recipe flips or crops each image at random",
    "choose a recipe with a fixed crop and flip_p=0, such as ADMRecipe(flip_p=0)",
)
_RANDOM_TRANSFORM = "train_transform may flip or crop each image at random", "take such steps out of it"


def checked_configs(parsed: Mapping[str, Any]) -> Configs:
    configs = configs_of(parsed)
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
    refuse(mixes and config.batches.collate_fn, f"The recipe mixes batches, which collate_fn makes itself. {remedy}")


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


def warnings_of_arguments(config: Config) -> list[str]:
    """Return warnings about arguments that work, but perhaps not as they were meant."""
    images, found = config.images, []
    if images.train_transform is not None and images.random_erasing_p:
        found.append("train_transform replaces the recipe, so random_erasing_p has no effect. Erase in the transform.")
    if images.train_transform is not None and recipe_of(images.recipe).mask_fill:
        found.append("train_transform replaces the recipe, so mask_fill has no effect. Give its steps their own fill.")
    for name in ("train_transform", "val_transform"):
        views = own if isinstance(own := getattr(images, name), tuple) else ()
        if any(type(view).__name__ in _LAST_STEPS for view in views[1:]):
            found.append(f"{name} is a list, so each step makes a view of its own. To run them in turn, use a Compose.")
    if config.selection.fold is not None and "fold" in (split_by := config.selection.split_by or "").lower():
        found.append(
            f"split_by deals the groups of {split_by!r} out anew, so fold={config.selection.fold} is not the stored "
            "fold of that number. To keep those, use train_filter and val_filter."
        )
    paths = config.paths
    evaluates = paths.val_dir or paths.test_dir or paths.predict_dir or config.selection.val_split
    if paths.train_dir and evaluates and (images.train_transform is None) != (images.val_transform is None):
        given, other = ("val", "train") if images.train_transform is None else ("train", "val")
        recipe = recipe_of(images.recipe)
        found.append(
            f"{given}_transform is set and {other}_transform is not, so that split keeps the recipe's size, mean "
            f"{tuple(recipe.mean)} and std {tuple(recipe.std)}. Set {other}_transform too, unless yours matches them."
        )
    replacing = [name for name in ("train_transform", "val_transform") if getattr(images, name) is not None]
    if replacing and recipe_of(images.recipe).bucket_shapes(framing_for(images, training=True).crop_size):
        found.append(
            f"With {' and '.join(replacing)} in place of the recipe, there are no aspect-ratio buckets. "
            "Unset the transform to keep them."
        )
    return found


def warnings_of_arrays(rendering: Rendering) -> Iterator[str]:
    """Yield warnings about stored arrays that training's draws do not suit."""
    recipe = rendering.recipe
    moves = recipe.moves_at_random(rendering.framing)
    finding, remedy = _RANDOM_TRANSFORM if recipe.is_users_code else _RANDOM_RECIPE
    for schema in rendering.schemas:
        image, *others = schema.columns
        if rendering.config.images.stored_augmentations and (image.array_shape or (0,))[:1] == (1,):
            yield (
                f"stored_augmentations draws from the first axis of arrays of the shape {image.array_shape}, which "
                "has one entry, and only drops it. Unset it if that axis holds channels."
            )
        for column in others if moves and isinstance(image.kind, Image) else ():
            if column.array_shape is not None and (isinstance(column.kind, Plain) or _is_derived(column)):
                yield (
                    f"{finding}, but {column.name!r}, an array from {column.origin}, stays as it is stored. If it has "
                    f"to match the image, as a latent does, {remedy}. A map that may be resized with the image, such "
                    "as depth, goes in paired_masks."
                )


def _is_derived(column: Column) -> bool:
    """Tell a target that may have been computed from the image from a plain vector of values."""
    return isinstance(column.kind, Value) and (len(column.array_shape or ()) > 1 or column.is_joined)
