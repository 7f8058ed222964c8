"""A user's transform as one more recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.sample import Shape
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.finishing import Finishing
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.recipe import Recipe, Rendered
from wdsmodule.transforms.views import Framing, View


@dataclass(frozen=True)
class UserTransform(Recipe):
    """Gets the whole image, and replaces all that a recipe would do."""

    transform: Callable[[Any], Any]

    is_users_code = True
    mean = (0.0, 0.0, 0.0)
    std = (1.0, 1.0, 1.0)

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return View(size)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return View(size)

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        return View(size)

    def apply(self, pixels: Pixels, view: View, rng: Random) -> Rendered:
        GlobalSeeds.draw(rng).apply()
        return rendered(self.transform(Image.fromarray(pixels)))

    def apply_to_array(self, array: NDArray[Any], rng: Random) -> Rendered:
        GlobalSeeds.draw(rng).apply()
        return Rendered(self.transform(torch.from_numpy(array.copy())), is_pixels=False)

    def finish(self, views: Sequence[View], rng: Random, *, mixed_classes: int | None) -> Finishing:
        return Finishing()


class AlbumentationsTransform(UserTransform):
    """Such a pipeline takes arrays by keyword, and draws from generators of its own that the global seeds miss."""

    def apply(self, pixels: Pixels, view: View, rng: Random) -> Rendered:
        pipeline: Any = self.transform
        seeds = GlobalSeeds.draw(rng)
        seeds.apply()
        pipeline.set_random_seed(seeds.numpy)
        result = pipeline(image=pixels.copy())["image"]
        if isinstance(result, np.ndarray) and result.dtype != np.uint8:  # normalised, and still channels-last
            result = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
        return rendered(result)


def user_transform(transform: Callable[[Any], Any]) -> UserTransform:
    packages = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    return AlbumentationsTransform(transform) if "albumentations" in packages else UserTransform(transform)


def rendered(result: Any) -> Rendered:
    """Tell uint8 pixels, which are still to be scaled to [0, 1], from results that are left as they are."""
    if isinstance(result, Image.Image):
        return Rendered(_planes(result), is_pixels=True)
    if isinstance(result, np.ndarray) and result.dtype == np.uint8 and result.ndim in (2, 3):
        return Rendered(np.atleast_3d(result).transpose(2, 0, 1), is_pixels=True)
    if isinstance(result, torch.Tensor) and result.dtype == torch.uint8 and result.ndim == 3:
        return Rendered(result.numpy(), is_pixels=True)
    return Rendered(_with_images_scaled(result), is_pixels=False)


def _planes(image: Image.Image) -> Pixels:
    pixels = np.asarray(image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGB"))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _with_images_scaled(value: Any) -> Any:
    """Give each PIL image among several the values that a lone one gets."""
    if isinstance(value, Image.Image):
        return torch.from_numpy(_planes(value).astype(np.float32, order="C") / 255)
    if type(value) is dict:
        return {name: _with_images_scaled(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_images_scaled, value))
    return value
