"""Views, which say where an image is cut and to what size, and the draws of their boxes.

A view holds every random choice, so applying one to two images treats them alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from wdsmodule.sample import Box, Shape, Size, scaled, shape_of
from wdsmodule.transforms.coordinates import Coordinates
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.operations import Affine, Planes, mirror, planes_of
from wdsmodule.transforms.resizing import Filter, Resizing, loses_more_rows

Interpolation = Literal["bilinear", "bicubic"]

_OVERSAMPLING = 3  # decoded pixels per output pixel, each way, that a reduced decode must leave to the filter


class Augmentation(Protocol):
    def __call__(self, planes: Planes) -> Planes: ...

    @property
    def moves(self) -> list[Affine]: ...

    def scaled(self, factor: int) -> Augmentation:
        """Return its moves for an image that is `factor` times as large."""

    def moved(self, planes: Planes) -> Planes:
        """Apply only what moves pixels, and nothing that changes colours."""

    def places(self, shape: Shape) -> NDArray[np.int32] | None:
        """Return the number of the pixel that each comes from, with -1 for outside. None means that none moves."""


@dataclass(frozen=True, slots=True)
class Erasure:
    box: Box
    seed: int  # of its noise


class Decoded:
    """Stands for a picture of which `window`, or all, has been decoded already."""

    def __init__(self, pixels: Pixels, size: Shape | None = None, window: Box | None = None) -> None:
        self._pixels, self._window = pixels, window
        self.size = size or (pixels.shape[0], pixels.shape[1])

    def pixels(self, box: Box | None = None, reduce: int = 1) -> Pixels:
        if box is None:
            return self._pixels
        box = box.relative_to(self._window) if self._window else box
        return self._pixels[box.rows, box.columns]


@dataclass(slots=True)
class View:
    """The steps come in the order of the fields. A view has a `region` or a `crop`, or neither."""

    resized: Shape
    interpolation: Filter = "bilinear"
    region: Box | None = None  # the part of the image that is resized
    halvings: int = 0  # before the resize
    crop: Box | None = None  # the part of the resized image that is kept
    flipped: bool = False
    augmentation: Augmentation | None = None
    erasure: Erasure | None = None
    is_exact: bool = False  # a JPEG is never decoded at reduced size
    of_masks: View | None = None  # the view for masks, where a user's transform moves them itself
    seed: int = 0  # for a user's transform
    down_first: bool | None = None  # the order of the resize's passes, where a library has its own

    @property
    def shape(self) -> Shape:
        return self.resized if self.crop is None else (self.crop.height, self.crop.width)

    @property
    def crop_top_left(self) -> tuple[int, int]:
        """The crop's place in the resized image, after that has been flipped."""
        if self.crop is None:
            return 0, 0
        return self.crop.top, self.resized[1] - self.crop.columns.stop if self.flipped else self.crop.left

    def move(self, coordinates: Coordinates) -> None:
        if self.region is not None:
            coordinates.add_crop(self.region)
        coordinates.add_resize(self.resized)
        if self.crop is not None:
            coordinates.add_crop(self.crop)
        if self.flipped:
            coordinates.add_mirror()
        for move in self.augmentation.moves if self.augmentation else ():
            coordinates.add_move(move)

    def scaled(self, factor: int) -> View:
        """Return the view that shows the same of a pair that is `factor` times as large, and keeps it so."""
        return replace(
            self,
            resized=scaled(self.resized, factor),
            region=self.region and self.region.scaled(factor),
            crop=self.crop and self.crop.scaled(factor),
            augmentation=self.augmentation and self.augmentation.scaled(factor),
        )

    def flipped_planes(self, cut: Pixels) -> Planes:
        return mirror(planes_of(cut)) if self.flipped else planes_of(cut)

    def source(self, size: Shape) -> Box:
        """Return the part of an image of `size` that the view needs."""
        return self.region or self._stages(size)[0][1]

    def cut(self, picture: Picture | Decoded) -> Pixels:
        """Decode, resize and crop. This is the costly part, and the one that can be cached."""
        if self.region is not None:
            pixels = picture.pixels(self.region, self._reduction(self.region))
            return self._resizing((pixels.shape[0], pixels.shape[1])).apply(pixels)
        if self.resized == picture.size:
            return picture.pixels(self.crop)
        stages = self._stages(picture.size)
        pixels = picture.pixels(stages[0][1])
        for resizing, window, kept in stages:
            pixels = resizing.apply(pixels, kept, window)
        return pixels

    def _reduction(self, region: Box) -> int:
        if self.is_exact:
            return 1
        spare = min(region.height / self.resized[0], region.width / self.resized[1]) / _OVERSAMPLING
        return next((factor for factor in (8, 4, 2) if spare >= factor), 1)

    def _resizing(self, size: Shape) -> Resizing:
        """Down first is faster. Where the order shows, only a tall image takes it, as from Pillow 13 on."""
        down_first = self.down_first
        if down_first is None:
            is_tall = size[0] > 2 * size[1]
            down_first = self.interpolation == "bilinear" or (is_tall and loses_more_rows(size, self.resized))
        return Resizing(size, self.resized, self.interpolation, down_first)

    def _stages(self, size: Shape) -> list[tuple[Resizing, Box, Box]]:
        """Return each halving and the resize, with the parts of its source and of its result that reach the crop."""
        resizings = []
        for _ in range(self.halvings):  # with a box filter, as ADM does
            resizings.append(Resizing(size, size := (size[0] // 2, size[1] // 2), "box", down_first=False))
        resizings.append(self._resizing(size))
        stages, kept = [], self.crop or Box(0, 0, *self.resized)
        for resizing in reversed(resizings):
            stages.append((resizing, resizing.source_of(kept), kept))
            kept = stages[-1][1]
        return stages[::-1]


def cut_of(pixels: Pixels, view: View) -> Pixels:
    return view.cut(Decoded(pixels))


@dataclass(frozen=True)
class Framing:
    """What the DataModule, and not the recipe, decides about the views of one split."""

    training: bool
    crop_size: Size
    resize_size: int  # of the short side, before a centre crop
    erasing_p: float = 0.0
    flips_by_default: bool = True  # where the recipe leaves it open

    @property
    def shape(self) -> Shape:
        return shape_of(self.crop_size)


def covering_side(size: Shape, shape: Shape, short_side: int) -> int:
    """Return the short side at which an image covers `shape` as one of `short_side` covers a square of its short side.

    >>> covering_side((100, 60), (64, 32), 32), covering_side((100, 60), (32, 32), 36)
    (39, 36)
    """
    return max(-(-short_side * shape[axis] * min(size) // (min(shape) * size[axis])) for axis in (0, 1))


def random_box(height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], rng: Random) -> Box:
    """Draw the box of a random resized crop, from torchvision's distribution."""
    for _ in range(10):
        area = height * width * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return placed((rows, columns), (height, width), rng)
    return largest_box(height, width, ratio)


def largest_box(height: int, width: int, ratio: tuple[float, float]) -> Box:
    """Return the central box that a random resized crop falls back on."""
    rows = max(1, min(height, round(width / ratio[0])))
    return placed((rows, max(1, min(width, round(height * ratio[1])))), (height, width), None)


def erasing_box(height: int, width: int, rng: Random) -> Box | None:
    """Draw the box of a random erasing: 2% to 33% of the area, with a ratio from 0.3 to 3.3."""
    for _ in range(10):
        area = height * width * rng.uniform(0.02, 0.33)
        aspect = math.exp(rng.uniform(math.log(0.3), math.log(3.3)))
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if rows < height and columns < width:
            return placed((rows, columns), (height, width), rng)
    return None


def placed(shape: Shape, within: Shape, rng: Random | None) -> Box:
    """Place a box at random or, without a generator, in the middle, rounding down."""
    spare_rows, spare_columns = within[0] - shape[0], within[1] - shape[1]
    if rng is None:
        return Box(spare_rows // 2, spare_columns // 2, *shape)
    return Box(int(rng.random() * (spare_rows + 1)), int(rng.random() * (spare_columns + 1)), *shape)
