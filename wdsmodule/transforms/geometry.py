"""Views, which say where an image is cut and to what size, and the resizing that applies them as Pillow would.

A view holds every random choice, so applying one to two images treats them alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.jpeg import Pixels

Interpolation = Literal["bilinear", "bicubic"]

_OVERSAMPLING = 3  # decoded pixels per output pixel, each way, that a reduced decode must leave to the filter
_MOST_RESIZED_PIXELS = 1 << 24
_SUPPORT = {"bilinear": 1, "bicubic": 2}  # how far a filter reaches, in pixels of the larger image


class Augmentation(Protocol):
    def __call__(self, pixels: Pixels) -> Pixels: ...

    def moved(self, pixels: Pixels) -> Pixels:
        """Apply only what moves pixels, and nothing that changes colours."""

    def moved_places(self, places: NDArray[np.int32]) -> NDArray[np.int32]:
        """Move a plane of numbers as `moved` moves pixels, by the nearest neighbour and with zeros coming in."""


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
    of_masks: View | None = None  # the view for masks, where a user's transform moves them itself
    seed: int = 0  # for a user's transform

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
            return resized_crop(picture, self.region, self.resized, self.interpolation, is_exact=self.is_exact)
        if self.crop is not None and not self.halvings:
            return crop_of_resized(picture, self.resized, self.crop, self.interpolation)
        pixels = _halved(picture.pixels(), self.halvings)
        if self.crop is None:
            return resize(pixels, self.resized, self.interpolation)
        return _resize_then_crop(pixels, self.resized, self.crop, self.interpolation)


@dataclass(frozen=True)
class Framing:
    """What the DataModule, and not the recipe, decides about the views of one split."""

    training: bool
    crop_size: int
    resize_size: int  # of the short side, before a centre crop
    erasing_p: float = 0.0
    flips_by_default: bool = True  # where the recipe leaves it open


class _Window(NamedTuple):
    """A part of an image."""

    box: Box
    size: Shape  # of the whole


def resize(
    pixels: Pixels,
    shape: Shape,
    interpolation: Interpolation,
    *,
    crop: Box | None = None,
    within: _Window | None = None,
) -> Pixels:
    """Return `crop` of an image resized to `shape`. `pixels` may be only a window of that image."""
    window = within or _Window(Box(0, 0, *pixels.shape[:2]), (pixels.shape[0], pixels.shape[1]))
    crop = crop or Box(0, 0, *shape)
    if window.size == shape:
        return pixels[crop.top - window.box.top :, crop.left - window.box.left :][: crop.height, : crop.width]
    if pixels.strides[1:] != (3, 1) or pixels.strides[0] < 3 * pixels.shape[1]:  # turned by EXIF
        pixels = pixels.copy()
    row_bytes = pixels.strides[0]
    flat = as_strided(pixels, [(len(pixels) - 1) * row_bytes + 3 * pixels.shape[1]], [1])
    down = window.size[0], shape[0], crop.top, crop.height, window.box.top, pixels.shape[0]
    across = window.size[1], shape[1], crop.left, crop.width, window.box.left, pixels.shape[1]
    planes = np.empty((3, crop.height, crop.width), np.uint8)
    is_bicubic = interpolation == "bicubic"
    down_first = _filters_down_first(window.size, shape, interpolation)
    if not kernels.resize(flat, row_bytes, down, across, is_bicubic, down_first, planes.reshape(-1)):
        raise ValueError(f"An image of {window.size} cannot be resized to {shape}.")
    return planes.transpose(1, 2, 0)


def _filters_down_first(size: Shape, shape: Shape, interpolation: Interpolation) -> bool:
    """Down first is faster, but bicubic overshoot is clipped between the passes, so there the order shows.

    Pillow filters across first, except that from version 13 it shortens a tall image first.
    """
    if interpolation == "bilinear":
        return True
    is_tall = size[0] > 2 * size[1]
    return is_tall and order_of_passes_shows(size, shape)


def order_of_passes_shows(size: Shape, shape: Shape) -> bool:
    """Say whether some version of Pillow may filter down first, and so give other bicubic edges than another."""
    rows_lost, columns_lost = size[0] - shape[0], size[1] - shape[1]
    return rows_lost > max(0, 2 * columns_lost)


def resized_crop(
    picture: Picture, box: Box, shape: Shape, interpolation: Interpolation, *, is_exact: bool = False
) -> Pixels:
    spare = 0 if is_exact else min(box.height / shape[0], box.width / shape[1]) / _OVERSAMPLING
    reduce = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
    return resize(picture.pixels(box, reduce), shape, interpolation)


def _reach(kept: slice, size: int, resized: int, interpolation: Interpolation) -> tuple[int, int]:
    """Along one axis, return the start and the number of the source pixels that the `kept` pixels are made from."""
    scale = size / resized
    support = _SUPPORT[interpolation] * max(scale, 1) + 1
    start = max(0, math.floor(kept.start * scale - support))
    return start, min(size, math.ceil(kept.stop * scale + support)) - start


def crop_of_resized(picture: Picture, resized: Shape, crop: Box, interpolation: Interpolation) -> Pixels:
    """Decode only what reaches the crop."""
    if resized == picture.size:
        return picture.pixels(crop)
    if _is_blown_up(picture.size, resized):
        return _resize_then_crop(picture.pixels(), resized, crop, interpolation)
    top, height = _reach(crop.rows, picture.height, resized[0], interpolation)
    left, width = _reach(crop.columns, picture.width, resized[1], interpolation)
    window = _Window(Box(top, left, height, width), picture.size)
    return resize(picture.pixels(window.box), resized, interpolation, crop=crop, within=window)


def _is_blown_up(size: Shape, resized: Shape) -> bool:
    """Say whether resizing the whole image costs too much: a sliver of 1 x 50,000 would grow to gigabytes."""
    return resized[0] * resized[1] > max(_MOST_RESIZED_PIXELS, 3 * size[0] * size[1])


def _resize_then_crop(pixels: Pixels, resized: Shape, crop: Box, interpolation: Interpolation) -> Pixels:
    if not _is_blown_up((pixels.shape[0], pixels.shape[1]), resized):
        return resize(pixels, resized, interpolation, crop=crop)
    y_scale, x_scale = pixels.shape[0] / resized[0], pixels.shape[1] / resized[1]
    right = min(crop.columns.stop * x_scale, pixels.shape[1])
    bottom = min(crop.rows.stop * y_scale, pixels.shape[0])
    region = crop.left * x_scale, crop.top * y_scale, right, bottom
    method = Image.Resampling[interpolation.upper()]
    return np.array(Image.fromarray(pixels).resize((crop.width, crop.height), method, region))


def random_box(height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], rng: Random) -> Box:
    """Draw the box of a random resized crop, from torchvision's distribution."""
    for _ in range(10):
        area = height * width * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return placed((rows, columns), (height, width), rng)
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


def _halved(pixels: Pixels, times: int) -> Pixels:
    """Halve with a box filter, as ADM does."""
    if not times:
        return pixels
    image = Image.fromarray(pixels)
    for _ in range(times):
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    return np.array(image)


def planes_of(pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def as_image(pixels: Pixels) -> Image.Image:
    """Pillow joins three planes several times as fast as numpy interleaves them."""
    if pixels.strides[2] == 1:
        return Image.fromarray(pixels)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1)])


def mirrored(pixels: Pixels) -> Pixels:
    """Flip left and right with a kernel, since numpy copies backwards one byte at a time."""
    return kernels.mirror(planes_of(pixels)).transpose(1, 2, 0)
