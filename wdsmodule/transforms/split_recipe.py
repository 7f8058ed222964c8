"""From the arguments to each split's recipe and sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, cast

from wdsmodule.config.sections import Images
from wdsmodule.errors import ConfigError
from wdsmodule.sample import shape_of
from wdsmodule.transforms import timm_recipe
from wdsmodule.transforms.finish import Normalisation
from wdsmodule.transforms.geometry import Framing
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.recipes import RECIPES
from wdsmodule.transforms.user_pipeline import Pairs
from wdsmodule.transforms.user_transform import SeveralViews, UserTransform

# The fields of a recipe that hold beside a user's transform.
_OF_BATCHES = ("mixup_alpha", "cutmix_alpha", "label_smoothing", "mix_partner", "repeats")


def recipe_of(given: object) -> Recipe:
    """Take a recipe, its name, or a mapping of its `name` and the fields to change."""
    if isinstance(given, Recipe):
        return given
    if isinstance(given, Mapping) and "name" in given:
        changes = {name: _as_field(value) for name, value in given.items() if name != "name"}
        return _changed(recipe_of(given["name"]), changes)
    if isinstance(given, str) and given.startswith(timm_recipe.PREFIX):
        return timm_recipe.timm_recipe(given.removeprefix(timm_recipe.PREFIX))
    if not isinstance(given, str) or given not in RECIPES:
        raise ConfigError(
            f"There is no recipe {given!r}. Choose one of {list(RECIPES)} or 'timm:NAME', or pass a recipe object."
        )
    return _named(given)


@cache  # each assignment of an argument checks all of them again
def _named(name: str) -> Recipe:
    return RECIPES[name]()


def _as_field(value: object) -> object:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(_as_field, cast(Sequence[object], value))) if is_list else value


def _changed(recipe: Any, changes: dict[str, object]) -> Recipe:
    known = [field.name for field in dataclasses.fields(recipe)]
    if unknown := sorted(changes.keys() - set(known)):
        raise ConfigError(f"The recipe {type(recipe).__name__} has no field {unknown[0]!r}. Choose from {known}.")
    return dataclasses.replace(recipe, **changes)


def as_mapping(recipe: Any) -> dict[str, Any] | None:
    """Return what `recipe_of` makes the recipe from again, or None for a class of the user's."""
    for name, kind in RECIPES.items():
        if type(recipe) is kind:
            return {"name": name, **dataclasses.asdict(cast(Any, recipe))}
    return None


def recipe_for(images: Images, *, training: bool, pairs: Pairs = Pairs(), gets_arrays: bool = False) -> Recipe:  # noqa: B008
    transform = images.train_transform if training else images.val_transform
    if transform is None:
        return recipe_of(images.recipe)
    of_batches = {name: getattr(recipe_of(images.recipe), name) for name in _OF_BATCHES} if training else {}
    return (UserTransform if callable(transform) else SeveralViews)(transform, pairs, gets_arrays, **of_batches)


def normalisation_to_undo(images: Images, *, has_training: bool, has_evaluation: bool) -> Normalisation:
    """Return the recipe's normalisation if a split uses the recipe, and else that of the user's transforms."""
    training, evaluation = recipe_for(images, training=True), recipe_for(images, training=False)
    of_training = training.normalisation if has_training else None
    if has_training and not training.is_users_code:
        known = of_training
    elif evaluation.is_users_code:
        known = evaluation.normalisation if not of_training or of_training.is_like(evaluation.normalisation) else None
    elif has_evaluation:
        known = evaluation.normalisation
    else:
        known = of_training or evaluation.normalisation
    if known is None:
        raise ConfigError(
            "val_transform replaces the recipe, and its mean and std are unknown or differ from train_transform's. "
            "End both in the same Normalize, or undo them yourself."
        )
    return known


def framing_for(images: Images, *, training: bool, flips_by_default: bool = True) -> Framing:
    recipe = recipe_of(images.recipe)
    train_crop, _, val_crop = recipe.crop_sizes
    if training:
        crop = images.train_crop_size or images.image_size or train_crop
        erasing_p = recipe.default_erasing_p if images.random_erasing_p is None else images.random_erasing_p
        return Framing(
            training, crop, resize_size=min(shape_of(crop)), erasing_p=erasing_p, flips_by_default=flips_by_default
        )
    crop = images.val_crop_size or images.image_size or val_crop
    return Framing(training, crop, resize_size=images.val_resize_size or recipe.resize_size_for(min(shape_of(crop))))
