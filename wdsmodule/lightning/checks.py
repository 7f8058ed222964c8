"""Doubts about arguments that work but may be meant otherwise, and about evaluating a checkpoint unfairly."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from wdsmodule.config.sections import Images
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.formats.user_dataset import ObjectSource
from wdsmodule.kinds.images import Image
from wdsmodule.kinds.kind import Plain
from wdsmodule.kinds.targets import Value
from wdsmodule.loading.render import Rendering
from wdsmodule.transforms.finish import Normalisation
from wdsmodule.transforms.split_recipe import framing_for, recipe_for, recipe_of

_OF_A_TEXT = re.compile(r"t5|text|txt|token|caption|prompt|_te[_.]")
_LEAST_FEATURES = 256
_LAST_STEPS = ("ToTensor", "ToTensorV2", "ToDtype", "Normalize")


def of_arguments(config: Config) -> Iterator[Doubt]:
    yield from _of_transforms(config.images)
    yield from _of_lone_transform(config)
    fold, split_by = config.selection.fold, config.selection.split_by or ""
    if fold is not None and re.fullmatch(r"(json:)?k?_?fold(_id)?", split_by, re.IGNORECASE):
        finding = (
            f"split_by deals the groups of {split_by!r} out anew, so fold={fold} is not the stored fold of that number."
        )
        yield Doubt("stored_folds", finding, "To keep those, use train_filter and val_filter.")


def _of_transforms(images: Images) -> Iterator[Doubt]:
    recipe = recipe_of(images.recipe)
    replaces = "train_transform replaces the recipe"
    if images.train_transform is not None and images.random_erasing_p:
        yield Doubt("idle_argument", f"{replaces}, so random_erasing_p has no effect.", "Erase in the transform.")
    transforms = {name: getattr(images, name) for name in ("train_transform", "val_transform")}
    for name, views in transforms.items():
        if isinstance(views, tuple) and any(type(view).__name__ in _LAST_STEPS for view in views[1:]):
            finding = f"{name} is a list, so each step makes a view of its own."
            yield Doubt("unlike_transforms", finding, "To run them in turn, use a Compose.")
    given = [name for name, transform in transforms.items() if transform is not None]
    if given and recipe.bucket_shapes(framing_for(images, training=True).crop_size):
        finding = f"With {' and '.join(given)} in place of the recipe, there are no aspect-ratio buckets."
        yield Doubt("idle_argument", finding, "Unset the transform to keep them.")


def _of_lone_transform(config: Config) -> Iterator[Doubt]:
    images, paths = config.images, config.paths
    has_evaluation = paths.val_dir or paths.test_dir or paths.predict_dir or config.selection.val_split
    if paths.train_dir and has_evaluation and (images.train_transform is None) != (images.val_transform is None):
        given, other = ("val", "train") if images.train_transform is None else ("train", "val")
        recipe = recipe_of(images.recipe)
        yield Doubt(
            "unlike_transforms",
            f"{given}_transform is set and {other}_transform is not, so that split keeps the recipe's size, mean "
            f"{tuple(recipe.mean)} and std {tuple(recipe.std)}.",
            f"Set {other}_transform too, unless yours matches them.",
        )


def of_denormalize(images: Images, undone: Normalisation) -> Iterator[Doubt]:
    """Check that training's images are normalised by what `denormalize` undoes."""
    training_normalisation = recipe_for(images, training=True).normalisation
    if training_normalisation is None:
        yield Doubt(
            "unlike_transforms",
            f"denormalize cannot tell how train_transform normalises, and undoes validation's mean {undone.mean} and "
            f"std {undone.std}.",
            "Unless yours are the same, undo them yourself.",
        )
    elif training_normalisation != undone:
        finding = "denormalize undoes the recipe's normalisation, which is not train_transform's."
        yield Doubt("unlike_transforms", finding, "Set val_transform too.")


def refuse_recipe_for_tensors(rendering: Rendering, data: Dataset) -> None:
    """A Dataset's float images have been through a transform of its own, and are arrays, which get no recipe."""
    if not rendering.config.names_a_recipe or rendering.recipe.is_users_code or rendering.bucket_shapes:
        return
    for part in data.parts:
        shape = part.schema.image.array_shape or ()
        if isinstance(part.source, ObjectSource) and len(shape) == 3 and shape[0] in (1, 3):
            raise ConfigError(
                f"{part.source.origin} makes its own tensors of the shape {shape}, to which the recipe cannot apply. "
                "Take the transform out of the Dataset so that it returns images, or leave recipe unset."
            )


def of_arrays(rendering: Rendering) -> Iterator[Notice]:
    """Find stored arrays that do not follow the image's random flips and crops, or have no copies to draw from."""
    if rendering.recipe.is_users_code:
        moving, way = "train_transform may flip or crop each image at random", "take such steps out of it"
    else:
        moving = "The recipe flips or crops each image at random"
        way = "choose a recipe with a fixed crop and flip_p=0, such as ADMRecipe(flip_p=0)"
    moves = rendering.recipe.moves_at_random(rendering.framing)
    for schema in rendering.schemas:
        image, *others = schema.columns
        if rendering.config.images.stored_augmentations and (image.array_shape or (0,))[:1] == (1,):
            yield Doubt(
                "idle_argument",
                f"stored_augmentations draws from the first axis of arrays of the shape {image.array_shape}, which "
                "has one entry, and only drops it.",
                "Unset it if that axis holds channels.",
            )
        if not moves or not isinstance(image.kind, Image):
            continue
        for column in others:
            if column.array_shape is None or not isinstance(column.kind, (Plain, Value)):
                continue
            finding = f"{moving}, but {column.name!r}, an array from {column.origin}, stays as it is stored."
            if _may_show_the_image(column.array_shape) and not _OF_A_TEXT.search(column.origin):
                yield Doubt(
                    "unmoved_arrays",
                    finding,
                    f"If it has to match the image, as a latent does, {way}. A map that may be resized with the "
                    "image, such as depth, goes in paired_masks.",
                )
            elif isinstance(column.kind, Plain) or column.is_joined:
                yield Remark(finding)


def _may_show_the_image(shape: Sequence[int]) -> bool:
    """A vector has no places, and a text's embedding is a few tokens of many features."""
    axes = [length for length in shape if length > 1]
    is_embedding = len(axes) == 2 and axes[1] >= max(_LEAST_FEATURES, 2.5 * axes[0])
    return len(axes) > 1 and not is_embedding


def preprocessing(config: Config) -> dict[str, Any]:
    """Describe what evaluation does to an image, under the names by which the user is told of a change."""
    images = config.images
    if images.val_transform is not None:
        return {"val_transform": "set"}
    recipe, framing = recipe_of(images.recipe), framing_for(images, training=False)
    return {
        "val_transform": "unset",
        "the crop size": framing.crop_size,
        "the resize before it": framing.resize_size,
        "the recipe's filter": getattr(recipe, "interpolation", "bicubic"),
        "the recipe's mean": list(map(float, recipe.mean)),
        "the recipe's std": list(map(float, recipe.std)),
    }


def changed_evaluation(state: dict[str, Any], splits: Splits, split: str) -> Iterator[Doubt]:
    config = splits.configs[split]
    before, now = state.get("preprocessing") or {}, preprocessing(config)
    changes = [
        f"{name} was {before[name]} and is now {now[name]}" for name in now if before.get(name, now[name]) != now[name]
    ]
    if changes:
        finding = f"Since the checkpoint, {'; '.join(changes)}."
        yield Doubt("changed_evaluation", finding, "Unless that is meant, use its recipe and sizes.")
    if config.reading.has_classes and (names := (state.get("classes") or {}).get("names")):
        yield from _moved_labels(names, splits.class_resolver.class_list.names or ())
    order = state.get("order") or {}
    if split == "val" and config.selection.val_split and order.get("holds out"):
        trained = Dataset([part for dataset in splits.training() or () for part in dataset.parts])
        if not same_data(order, trained.description):
            yield Doubt(
                "overlap",
                "val_split holds out other samples than it did for the checkpoint, so validation holds samples that "
                "the model was trained on.",
                "Use the same data, fold, split_by, split_seed and filters.",
            )


def _moved_labels(before: Sequence[str], now: Sequence[str]) -> Iterator[Doubt]:
    trained = {name.casefold(): label for label, name in enumerate(before)}
    moved = [(name, label) for label, name in enumerate(now) if trained.get(name.casefold(), label) != label]
    if moved and list(before) != list(now):
        name, label = moved[0]
        yield Doubt(
            "changed_evaluation",
            f"{name!r} has the label {label} here, and {trained[name.casefold()]} in the checkpoint.",
            f"To evaluate by the model's labels, give its {len(before):,} names in classes, spelt as the data spells "
            "them.",
        )
