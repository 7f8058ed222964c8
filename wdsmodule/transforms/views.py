"""Views: where an image is cut, to what size, and what else happens to it.

A view holds every random choice, so applying one to two images treats them alike.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import geometry
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import Interpolation
from wdsmodule.transforms.jpeg import Pixels


class Augmentation(Protocol):
    def __call__(self, pixels: Pixels) -> Pixels: ...

    def moved(self, pixels: Pixels) -> Pixels:
        """Apply only what moves pixels, and nothing that changes colours."""

    def moved_places(self, places: NDArray[np.int32]) -> NDArray[np.int32]:
        """The same for a plane of numbers, by the nearest neighbour and with zeros coming in."""


@dataclass(frozen=True, slots=True)
class Erasure:
    box: Box
    seed: int  # of its noise

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.box.height, self.box.width

    @property
    def size(self) -> int:
        return 3 * self.box.height * self.box.width


@dataclass(slots=True)
class View:
    """The steps come in the order of the fields. A view has a `region` or a `crop`, or neither."""

    resized: Shape
    interpolation: Interpolation = "bilinear"
    region: Box | None = None  # the part of the image that is resized
    halvings: int = 0  # before the resize
    crop: Box | None = None  # the part of the resized image that is kept
    flipped: bool = False
    augmentation: Augmentation | None = None
    erasure: Erasure | None = None
    is_exact: bool = False  # a JPEG is never decoded at reduced size
    of_masks: View | None = None  # what masks get in its place, where a user's transform moves them itself
    seed: int = 0  # of that transform

    @property
    def shape(self) -> Shape:
        return self.resized if self.crop is None else (self.crop.height, self.crop.width)

    @property
    def crop_top_left(self) -> tuple[int, int]:
        """The crop's place in the resized image, after that has been flipped."""
        if self.crop is None:
            return 0, 0
        return self.crop.top, self.resized[1] - self.crop.columns.stop if self.flipped else self.crop.left

    def cut(self, picture: Picture) -> Pixels:
        """Decode, resize and crop. This is the costly part, and the one that can be cached."""
        if self.region is not None:
            return geometry.resized_crop(picture, self.region, self.resized, self.interpolation, is_exact=self.is_exact)
        if self.crop is not None and not self.halvings:
            return geometry.crop_of_resized(picture, self.resized, self.crop, self.interpolation)
        pixels = geometry.halved(picture.pixels(), self.halvings)
        if self.crop is None:
            return geometry.resize(pixels, self.resized, self.interpolation)
        return geometry.resize_then_crop(pixels, self.resized, self.crop, self.interpolation)


@dataclass(frozen=True)
class Framing:
    """What the DataModule, and not the recipe, decides about the views of one split."""

    training: bool
    crop_size: int
    resize_size: int  # of the short side, before a centre crop
    erasing_p: float = 0.0
    flips_by_default: bool = True  # where the recipe leaves it open
