"""One example to one row of a batch: decoded, cropped and augmented, with its target chosen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.dataset import Example
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.loading.decoded_cache import Cropped, DecodedCache, Geometry
from wdsmodule.sample import BadSample, Limits, Shape
from wdsmodule.transforms.decode import Box, Picture
from wdsmodule.transforms.geometry import erasing_box
from wdsmodule.transforms.recipes import Recipe
from wdsmodule.transforms.seeding import seed_globals


@dataclass(slots=True)
class Row:
    example: Example
    value: Any  # channels-first uint8 if `is_pixels`, else an array or whatever the user's transform gave
    is_pixels: bool
    target: Any = 0
    dropped: bool = False
    geometry: Geometry | None = None
    erasure: tuple[Box, int] | None = None


@dataclass(frozen=True)
class Rendering:
    """The DataModule's arguments that decide what a sample of one split becomes."""

    recipe: Recipe
    training: bool
    crop_size: int
    resize_size: int
    erasing_p: float = 0.0
    transform: Callable[[Any], Any] | None = None
    target_type: str = "c2i"
    target_transform: Callable[[Any], Any] | None = None
    tokenizer: Callable[[list[str]], Any] | None = None
    target_dropout: float = 0.0
    num_classes: int | None = None  # known where mixing or dropout needs it
    stored_augmentations: bool = False
    exif_transpose: bool = True
    as_dict: bool = False
    limits: Limits = field(default_factory=Limits)
    open_picture: type[Picture] = Picture  # `bench` passes one that is timed

    @property
    def shape(self) -> Shape:
        return self.crop_size, self.crop_size

    @property
    def bucket_shapes(self) -> list[Shape] | None:
        return None if self.transform else self.recipe.bucket_shapes(self.crop_size)

    @property
    def crops_are_fixed(self) -> bool:
        return self.transform is None and (not self.training or self.recipe.fixed_train_crop)

    @property
    def mixes(self) -> bool:
        return (
            self.training and self.transform is None and (self.recipe.mixup_alpha > 0 or self.recipe.cutmix_alpha > 0)
        )

    def row(
        self, example: Example | BadSample, shape: Shape, seed: int, cached: tuple[DecodedCache, int] | None = None
    ) -> Row | BadSample:
        if isinstance(example, BadSample):
            return example
        rng, sample = Random(seed), example.sample
        # Drawn first and always, so that turning a caption option on leaves the pixels as they were.
        choice, dropout = rng.random() * self.training, rng.random()
        try:
            if example.array_name is not None:
                row = Row(example, self._array(example, choice), is_pixels=False)
            elif self.transform is not None:
                row = Row(example, self._picture(example).pil(), is_pixels=False)
            else:
                row = self._by_recipe(example, shape, rng, cached)
        except SampleError as error:
            return BadSample(sample.origin, sample.key, str(error))
        except Ambiguous as error:
            raise error.at(sample.origin, sample.key) from None

        # The user's own code runs out here, where nothing that it raises is taken for a bad sample.
        if self.transform is not None or self.target_transform is not None:
            seed_globals(rng)
        if self.transform is not None:
            is_image = example.array_name is None
            result = self.transform(row.value if is_image else torch.from_numpy(row.value.copy()))
            row.value, row.is_pixels = _from_user(result) if is_image else (result, False)
        target = example.target
        row.target = 0 if target is None else target[int(choice * len(target))] if isinstance(target, list) else target
        if self.training and dropout < self.target_dropout:
            row.target, row.dropped = "" if isinstance(target, list) else self.num_classes, True
        if self.target_transform is not None:
            row.target = self.target_transform(row.target)
        return row

    def _picture(self, example: Example) -> Picture:
        return self.open_picture(example.data, self.limits, exif_transpose=self.exif_transpose)

    def _array(self, example: Example, choice: float) -> np.ndarray:
        array = load_array(example.data, example.array_name or "", self.limits)
        if not self.stored_augmentations:
            return array
        if not array.ndim or not len(array):
            raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
        return np.asarray(array[int(choice * len(array))])

    def _by_recipe(self, example: Example, shape: Shape, rng: Random, cached: tuple[DecodedCache, int] | None) -> Row:
        recipe = self.recipe
        if self.stored_augmentations:
            raise ConfigError(
                f"{example.sample.origin} holds images, but stored_augmentations is for arrays. Unset it."
            )

        def crop() -> Cropped:
            picture = self._picture(example)
            if self.training:
                pixels, box = recipe.train_crop(picture, shape, rng)
            else:
                pixels, box = recipe.center_crop(picture, shape, self.resize_size)
            return pixels.transpose(2, 0, 1), (picture.height, picture.width, box.top, box.left)

        pixels, geometry = cached[0].get(cached[1], example.data, shape, crop) if cached else crop()
        row = Row(example, pixels, is_pixels=True, geometry=geometry)
        if self.training:
            flip_p = recipe.flip_p if recipe.flip_p is not None else 0.0 if self.target_type == "t2i" else 0.5
            view = pixels.transpose(1, 2, 0)
            row.value = recipe.augmented(view[:, ::-1] if rng.random() < flip_p else view, rng).transpose(2, 0, 1)
            if rng.random() < self.erasing_p and (box := erasing_box(*shape, rng)):
                row.erasure = box, rng.getrandbits(63)
        return row


def _from_user(result: Any) -> tuple[Any, bool]:
    """Return a transform's result, and whether it is uint8 pixels that are still to be scaled to [0, 1]."""
    if isinstance(result, Image.Image):
        result = np.asarray(result if result.mode in ("RGB", "RGBA", "L") else result.convert("RGB"))
    if isinstance(result, np.ndarray) and result.dtype == np.uint8 and result.ndim in (2, 3):
        return np.atleast_3d(result).transpose(2, 0, 1), True
    if isinstance(result, torch.Tensor) and result.dtype == torch.uint8 and result.ndim == 3:
        return result.numpy(), True
    return result, False
