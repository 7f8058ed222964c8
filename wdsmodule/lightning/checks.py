"""Contradictions between the recipe and the other arguments. `config` cannot see them, as it knows no recipe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wdsmodule.config.sections import Images, refuse
from wdsmodule.config.split_config import Config, Configs, configs_of
from wdsmodule.transforms.split_recipe import framing_for, recipe_for, recipe_of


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
