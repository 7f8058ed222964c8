"""Doubts about arguments that work but may be meant otherwise."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from wdsmodule.config.sections import Images
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.formats.user_dataset import ObjectSource
from wdsmodule.kinds.images import Image
from wdsmodule.kinds.kind import Plain
from wdsmodule.kinds.points import Points
from wdsmodule.kinds.targets import Label, Value
from wdsmodule.loading.render import Rendering
from wdsmodule.sample import shape_of
from wdsmodule.transforms.evaluation_transform import UnknownStep, evaluation_transform
from wdsmodule.transforms.finish import Normalisation
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.split_recipe import framing_for, recipe_for, recipe_of
from wdsmodule.transforms.user_transform import UserTransform

NO_MIXING = "Choose another recipe, or set its mixup_alpha and cutmix_alpha to 0."
_OF_PLACES = re.compile(r"(?<![a-z])(b?box(es)?|(key_?)?points|kpts|landmarks|joints)(?![a-z_])", re.IGNORECASE)
_OF_A_TEXT = re.compile(r"t5|text|txt|token|caption|prompt|_te[_.]")
_LEAST_FEATURES = 256
_LAST_STEPS = ("ToTensor", "ToTensorV2", "ToDtype", "Normalize")


def of_arguments(config: Config) -> Iterator[Doubt]:
    yield from _of_transforms(config)
    yield from _of_other_splits(config)
    fold, split_by = config.selection.fold, config.selection.split_by or ""
    if fold is not None and re.fullmatch(r"(json:)?k?_?fold(_id)?", split_by, re.IGNORECASE):
        finding = (
            f"split_by deals the groups of {split_by!r} out anew, so fold={fold} is not the stored fold of that number."
        )
        yield Doubt("stored_folds", finding, "To keep those, use train_filter and val_filter.")


def _of_transforms(config: Config) -> Iterator[Doubt]:
    images = config.images
    recipe = recipe_of(images.recipe)
    replaces = "train_transform replaces the recipe"
    if images.train_transform is not None and images.random_erasing_p:
        yield Doubt("idle_argument", f"{replaces}, so random_erasing_p has no effect.", "Erase in the transform.")
    transforms = {name: getattr(images, name) for name in ("train_transform", "val_transform")}
    for name, views in transforms.items():
        if isinstance(views, tuple) and any(type(view).__name__ in _LAST_STEPS for view in views[1:]):
            finding = f"{name} is a list, so each step makes a view of its own."
            yield Doubt("unlike_transforms", finding, "To run them in turn, use a Compose.")
    idle = sorted(config.given & {"image_size", "train_crop_size", "val_crop_size"})
    if idle and getattr(recipe, "sizes", None):
        yield Doubt("idle_argument", f"The recipe's sizes decide the buckets, so {idle[0]} has no effect.", "Unset it.")
    given = [name for name in transforms if name in config.given]
    if given and recipe.bucket_tiers(framing_for(images, training=True).crop_size):
        finding = f"With {' and '.join(given)} in place of the recipe, there are no aspect-ratio buckets."
        yield Doubt("idle_argument", finding, "Unset the transform to keep them.")


def _of_other_splits(config: Config) -> Iterator[Doubt]:
    """Find an argument that serves no named split, beside a split that it may be meant for."""
    paths, selection = config.paths, config.selection
    has_validation = paths.val_dir or selection.val_split
    data = {
        "train_filter": paths.train_dir,
        "val_filter": paths.val_dir or paths.test_dir,
        "predict_filter": paths.predict_dir,
    }
    filters = [name for name in data if name in config.given or name in config.by_split]
    unfiltered = [name for name in ("val_filter", "predict_filter") if data[name]]
    if filters in (["train_filter"], ["val_filter"]) and not data[filters[0]] and unfiltered:
        finding = f"{filters[0]} serves none of the data that is named."
        yield Doubt("idle_argument", finding, f"Set {unfiltered[0]} instead.")
    if config.ordering.val_size and not has_validation and (paths.test_dir or paths.predict_dir):
        yield Doubt("idle_argument", "val_size limits only validation, which has no data.", "Unset it, or set val_dir.")


def of_images(rendering: Rendering) -> Iterator[Doubt]:
    """Find arguments that a user's transform leaves without effect, and splits that would get unlike images."""
    if all(isinstance(schema.image.kind, Image) for schema in rendering.schemas):
        yield from _of_replaced_arguments(rendering)
        if not rendering.training:
            yield from _of_lone_transform(rendering.config, rendering.recipe)


def _of_replaced_arguments(rendering: Rendering) -> Iterator[Doubt]:
    config, transform, side = rendering.config, rendering.recipe, "train" if rendering.training else "val"
    if not isinstance(transform, UserTransform) or f"{side}_transform" not in config.given:
        return
    replaces = f"{side}_transform replaces the recipe"
    for name in sorted(config.given & {"image_size", f"{side}_crop_size"}):
        if transform.output_size != shape_of(size := getattr(config.images, name)):
            finding = f"{replaces}, and does not give the {name} of {size}."
            other = "val" if rendering.training else "train"
            is_for_other = name == "image_size" and f"{other}_transform" not in config.given
            remedy = (
                f"Give it as {other}_crop_size." if is_for_other else "Unset it, and set the size in the transform."
            )
            yield Doubt("idle_argument", finding, remedy)
    if side == "val" and "val_resize_size" in config.given:
        yield Doubt("idle_argument", f"{replaces}, so val_resize_size has no effect.", "Resize in the transform.")
    serves_batches = transform.mixes or transform.repeats > 1
    if side == "train" and config.given >= {"recipe", "val_transform"} and not serves_batches:
        yield Doubt("idle_argument", "With both transforms set, the recipe has no effect.", "Unset it.")


def _unknown_step(images: Images) -> str:
    try:
        evaluation_transform(images.train_transform)
    except UnknownStep as step:
        return f"its {step}"
    return "it"


def _of_lone_transform(config: Config, evaluation: Recipe) -> Iterator[Doubt]:
    images, recipe = config.images, recipe_of(config.images.recipe)
    statistics = f"mean {tuple(recipe.mean)} and std {tuple(recipe.std)}"
    if images.train_transform is not None and images.val_transform is None:
        trained = recipe_for(images, training=True).normalisation
        may_be_named_for_batches = recipe.mixes or recipe.repeats > 1
        if not config.names_a_recipe:
            finding = (
                f"Evaluation cannot follow train_transform, as it is not known what {_unknown_step(images)} becomes."
            )
            yield Doubt("unlike_transforms", finding, "Set val_transform, or name the recipe to evaluate with.")
        elif may_be_named_for_batches and trained and not trained.is_like(recipe.normalisation):
            finding = f"Evaluation has the recipe's {statistics}, and train_transform has others."
            remedy = "Set val_transform, or give only fields of the recipe, as in recipe={'mixup_alpha': 0.8}."
            yield Doubt("unlike_transforms", finding, remedy)
    is_lone = images.val_transform is not None and images.train_transform is None and config.paths.train_dir
    if (
        is_lone
        and not config.names_a_recipe
        and not Normalisation(recipe.mean, recipe.std).is_like(evaluation.normalisation)
    ):
        finding = f"Training has the default recipe's {statistics}, and val_transform is not seen to have the same."
        yield Doubt("unlike_transforms", finding, "Set train_transform too, or name the recipe to train with.")


def of_denormalize(config: Config, undone: Normalisation) -> Iterator[Doubt]:
    """Check that training's images are normalised by what `denormalize` undoes."""
    images, given = config.images, config.given
    training_normalisation = recipe_for(images, training=True).normalisation
    if training_normalisation is None:
        yield Doubt(
            "unlike_transforms",
            f"denormalize cannot tell how train_transform normalises, and undoes validation's mean {undone.mean} and "
            f"std {undone.std}.",
            "Unless yours are the same, undo them yourself.",
        )
    elif not undone.is_like(training_normalisation):
        finding = "denormalize undoes the recipe's normalisation, which is not train_transform's."
        yield Doubt("unlike_transforms", finding, "Set val_transform too.")
    elif (
        (evaluated := recipe_for(images, training=False).normalisation)
        and "val_transform" in given
        and not undone.is_like(evaluated)
    ):
        finding = "denormalize undoes training's normalisation, which is not val_transform's."
        yield Doubt("unlike_transforms", finding, "Normalise both alike, or undo them yourself.")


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


def of_columns(rendering: Rendering) -> Iterator[Notice]:
    """Find coordinates that would stay behind when the image moves, and what a flip or a mixing leaves as it is."""
    schema, recipe = rendering.schemas[0], rendering.recipe
    for column in schema.columns[1:] if isinstance(schema.image.kind, Image) else ():
        kind, key = column.kind, column.origin
        if isinstance(kind, (Plain, Value)) and column.holds_lists and (column.holds_boxes or _OF_PLACES.search(key)):
            yield Doubt(
                "unmoved_arrays",
                f"Each image is cropped or resized, but {column.name!r}, from {key}, stays as it is stored.",
                "If it holds coordinates, name it in columns with the kind 'boxes' or 'points'.",
            )
        if not rendering.training:
            continue
        if isinstance(kind, Points) and kind.flip_pairs is None and recipe.moves_at_random(rendering.framing):
            yield Remark(f"{column.name!r} has no flip_pairs, so a flip swaps no left and right points.")
        if recipe.mixes and isinstance(kind, Plain):
            yield Remark(f"{column.name!r} is not mixed with the images, as a 'label' or 'value' would be.")


def refuse_unmixable(rendering: Rendering) -> None:
    for column in rendering.schemas[0].columns[1:] if rendering.recipe.mixes else ():
        if isinstance(column.kind, Label) and not rendering.mixed_columns[column.name]:
            raise ConfigError(f"Mixing {column.name!r} needs its number of classes. Give that as its labels.")
        if isinstance(column.kind, Value) and _may_show_the_image(column.kind.shape):
            raise ConfigError(f"The recipe mixes images, which the arrays {column.name!r} cannot follow. {NO_MIXING}")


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
            if (
                column.array_shape is None
                or not isinstance(column.kind, (Plain, Value))
                or _OF_PLACES.search(column.origin)
            ):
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
