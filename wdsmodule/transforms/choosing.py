"""From the arguments to each split's recipe and sizes."""

from __future__ import annotations

from wdsmodule.config.sections import Images
from wdsmodule.errors import ConfigError
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.recipes import RECIPES
from wdsmodule.transforms.user_transform import UserTransform
from wdsmodule.transforms.views import Framing


def recipe_of(given: object) -> Recipe:
    if isinstance(given, Recipe):
        return given
    if not isinstance(given, str) or given not in RECIPES:
        raise ConfigError(f"There is no recipe {given!r}. Choose one of {list(RECIPES)}, or pass a recipe object.")
    return RECIPES[given]()


def recipe_for(images: Images, *, training: bool) -> Recipe:
    transform = images.train_transform if training else images.val_transform
    return recipe_of(images.recipe) if transform is None else UserTransform(transform)


def framing_for(images: Images, *, training: bool, flips_by_default: bool = True) -> Framing:
    recipe = recipe_of(images.recipe)
    train_crop, val_resize, val_crop = recipe.sizes
    if training:
        crop = images.train_crop_size or images.image_size or train_crop
        erasing_p = recipe.default_erasing_p if images.random_erasing_p is None else images.random_erasing_p
        return Framing(training, crop, resize_size=crop, erasing_p=erasing_p, flips_by_default=flips_by_default)
    crop = images.val_crop_size or images.image_size or val_crop
    return Framing(training, crop, resize_size=images.val_resize_size or round(crop * val_resize / val_crop))
