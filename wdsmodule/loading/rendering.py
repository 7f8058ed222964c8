"""One example to one row of a batch: decoded, cropped and augmented, with its target chosen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.whole import Config
from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.extras import ExtraType
from wdsmodule.dataset.reader import Example
from wdsmodule.dataset.targets import Target
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.sample import BadSample, Shape
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.seeding import GlobalSeeds
from wdsmodule.transforms.views import Framing, View

Cut = Callable[[Picture, View], Pixels]


def cut_afresh(picture: Picture, view: View) -> Pixels:
    return view.cut(picture)


@dataclass(slots=True)
class Row:
    example: Example
    value: Any  # channels-first uint8 if `is_pixels`, else an array or whatever the user's transform gave
    is_pixels: bool
    view: View | None = None  # None for an array
    original_size: Shape = (0, 0)
    target: Any = None
    dropped: bool = False


@dataclass(frozen=True)
class Rendering:
    """What the samples of one split become."""

    config: Config
    recipe: Recipe
    framing: Framing
    target: Target
    extra_types: Mapping[str, ExtraType] = field(default_factory=dict)
    num_classes: int | None = None  # known where mixing or dropout needs it
    open_picture: type[Picture] = Picture  # `bench` passes one that is timed

    @property
    def training(self) -> bool:
        return self.framing.training

    @property
    def shape(self) -> Shape:
        return self.framing.crop_size, self.framing.crop_size

    @cached_property
    def bucket_shapes(self) -> list[Shape] | None:
        return self.recipe.bucket_shapes(self.framing.crop_size)

    @property
    def crops_are_fixed(self) -> bool:
        return not self.recipe.is_users_code and (not self.training or self.recipe.fixed_train_crop)

    def row(self, example: Example | BadSample, shape: Shape, seed: int, cut: Cut = cut_afresh) -> Row | BadSample:
        if isinstance(example, BadSample):
            return example
        rng = Random(seed)
        # Drawn first and always, so that turning a caption option on leaves the pixels as they were.
        choice, dropout = rng.random(), rng.random()
        if not self.training:
            choice = 0.0
        try:
            if example.array_name is None:
                picture = self._picture(example)
                view = self.recipe.draw(picture.size, shape, self.framing, rng)
                pixels = cut(picture, view)
                example.sample.note = example.sample.note or picture.note
            else:
                array, choice = self._array(example, example.array_name, choice)
        except SampleError as error:
            return BadSample(example.sample.origin, example.sample.key, str(error))
        except Ambiguous as error:
            raise error.at(example.sample.origin, example.sample.key) from None

        # The user's own code runs out here, where nothing that it raises is taken for a bad sample.
        if example.array_name is None:
            row = Row(example, *self.recipe.apply(pixels, view, rng), view=view, original_size=picture.size)
        else:
            row = Row(example, *self.recipe.apply_to_array(array, rng))
        row.dropped = self.training and dropout < self.config.batches.target_dropout
        row.target = self.target.null(self.num_classes) if row.dropped else self.target.choose(example.target, choice)
        if (target_transform := self.config.batches.target_transform) is not None:
            if not self.recipe.is_users_code:
                GlobalSeeds.draw(rng).apply()
            row.target = target_transform(row.target)
        return row

    def fault(self, example: Example | BadSample, shape: Shape) -> BadSample | None:
        """Say whether `row` would find an evaluation sample bad, without running any code of the user's."""
        if isinstance(example, BadSample):
            return example
        try:
            if example.array_name is None:
                picture = self._picture(example)
                self.recipe.draw(picture.size, shape, self.framing, Random(0)).cut(picture)
            else:
                self._array(example, example.array_name, 0.0)
        except SampleError as error:
            return BadSample(example.sample.origin, example.sample.key, str(error))
        except Ambiguous as error:
            raise error.at(example.sample.origin, example.sample.key) from None
        return None

    def _picture(self, example: Example) -> Picture:
        if self.config.images.stored_augmentations and not self.recipe.is_users_code:
            raise ConfigError(
                f"{example.sample.origin} holds images, but stored_augmentations is for arrays. Unset it."
            )
        reading = self.config.reading
        return self.open_picture(example.data, reading.limits, exif_transpose=reading.exif_transpose)

    def _array(self, example: Example, name: str, choice: float) -> tuple[NDArray[Any], float]:
        """Return the array, and a draw for the caption that is independent of the augmentation chosen."""
        array = load_array(example.data, name, self.config.reading.limits)
        if not self.config.images.stored_augmentations:
            return array, choice
        if not array.ndim or not len(array):
            raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
        augmentation, rest_of_choice = divmod(choice * len(array), 1)
        return np.asarray(array[int(augmentation)]), rest_of_choice
