"""Choosing crops, and antialiased resizing that agrees with Pillow's."""

from __future__ import annotations

import math
from random import Random
from typing import Literal

import numpy as np
import torch
from PIL import Image

from wdsmodule.sample import Shape
from wdsmodule.transforms.decode import Box, Picture
from wdsmodule.transforms.jpeg import Pixels

Interpolation = Literal["bilinear", "bicubic"]

_OVERSAMPLING = 3  # decoded pixels per output pixel, each way, that a reduced decode must leave to the filter
_MOST_RESIZED_PIXELS = 1 << 24


def resize(pixels: Pixels, shape: Shape, interpolation: Interpolation) -> Pixels:
    if pixels.shape[:2] == shape:
        return pixels
    if min(pixels.strides) < 0 or pixels.strides[0] < pixels.strides[1]:  # turned by EXIF
        pixels = pixels.copy()
    # Channels-last uint8 is the layout for which torch has vectorised kernels.
    batch = torch.from_numpy(pixels[None].transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(batch, shape, mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def resized_crop(picture: Picture, box: Box, shape: Shape, interpolation: Interpolation) -> Pixels:
    spare = min(box.height / shape[0], box.width / shape[1]) / _OVERSAMPLING
    reduce = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
    return resize(picture.pixels(box, reduce), shape, interpolation)


def resize_then_crop(pixels: Pixels, resized: Shape, crop: Box, interpolation: Interpolation) -> Pixels:
    if resized[0] * resized[1] > max(_MOST_RESIZED_PIXELS, pixels.size):
        # A sliver, such as 1 x 50,000, would be blown up to gigabytes for the sake of its middle.
        y_scale, x_scale = pixels.shape[0] / resized[0], pixels.shape[1] / resized[1]
        right = min(crop.columns.stop * x_scale, pixels.shape[1])
        bottom = min(crop.rows.stop * y_scale, pixels.shape[0])
        region = crop.left * x_scale, crop.top * y_scale, right, bottom
        method = Image.Resampling[interpolation.upper()]
        return np.array(Image.fromarray(pixels).resize((crop.width, crop.height), method, region))
    return resize(pixels, resized, interpolation)[crop.rows, crop.columns]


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


def halved(pixels: Pixels, times: int) -> Pixels:
    """Halve with a box filter, as ADM does."""
    if not times:
        return pixels
    image = Image.fromarray(pixels)
    for _ in range(times):
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    return np.array(image)
