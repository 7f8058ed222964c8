"""Resizing as Pillow does it, of only the pixels that are kept."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.kernels.sizes import LANES

Filter = Literal["box", "bilinear", "bicubic", "lanczos"]
SUPPORT = {"box": 0.5, "bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}  # in pixels of the coarser image

_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


class Resizing(NamedTuple):
    """Overshoot is clipped between the two passes, so with bicubic and Lanczos their order shows at sharp edges."""

    size: Shape
    resized: Shape
    filter: Filter
    down_first: bool

    def source_of(self, crop: Box) -> Box:
        """Return the part of the image that reaches a part of the resized image."""
        top, height = _reach(crop.rows, self.size[0], self.resized[0], self.filter)
        left, width = _reach(crop.columns, self.size[1], self.resized[1], self.filter)
        return Box(top, left, height, width)

    def apply(self, pixels: Pixels, crop: Box | None = None, window: Box | None = None) -> Pixels:
        """Return `crop` of the resized image. `pixels` may be only a `window` of the image."""
        top, left = (window.top, window.left) if window else (0, 0)
        crop = crop or Box(0, 0, *self.resized)
        if self.size == self.resized:
            return pixels[crop.top - top :, crop.left - left :][: crop.height, : crop.width]
        height, width, _ = pixels.shape
        down = _table((self.size[0], self.resized[0], crop.top, top, height), crop.height, self.filter)
        across = _table((self.size[1], self.resized[1], crop.left, left, width), crop.width, self.filter)
        planes, channels = _as_planes_of_rows(pixels)
        if self.down_first:
            planes = _filtered_across(_filtered_down(planes, down), channels, across)
        else:
            planes = _filtered_down(_filtered_across(planes, channels, across), down)
        return planes.transpose(1, 2, 0)


def loses_more_rows(size: Shape, resized: Shape) -> bool:
    """From version 13 on, Pillow filters down first where this holds."""
    rows_lost, columns_lost = size[0] - resized[0], size[1] - resized[1]
    return rows_lost > max(0, 2 * columns_lost)


def pillow_filters_down_first(size: Shape, resized: Shape) -> bool:
    if _PILLOW >= (13, 0):
        return loses_more_rows(size, resized)
    return _PILLOW >= (12, 2) and size[0] > 100 * size[1] and resized[0] < size[0]


def _reach(kept: slice, size: int, resized: int, filter: Filter) -> tuple[int, int]:
    """Along one axis, return the start and the number of the source pixels that the `kept` pixels are made from."""
    if size == resized:
        return kept.start, kept.stop - kept.start
    scale = size / resized
    support = SUPPORT[filter] * max(scale, 1) + 1
    start = max(0, math.floor(kept.start * scale - support))
    return start, min(size, math.ceil(kept.stop * scale + support)) - start


@lru_cache(maxsize=512)
def _table(axis: tuple[int, int, int, int, int], kept: int, filter: Filter) -> NDArray[np.int32]:
    size, resized = axis[:2]
    support = SUPPORT[filter if size != resized else "box"]
    most_taps = 2 * math.ceil(support * max(size / resized, 1)) + 1
    table = np.empty((kept, 2 + most_taps), np.int32)
    kernels.fill_weights(axis, support, np.empty(most_taps), table)
    return table


def _as_planes_of_rows(pixels: Pixels) -> tuple[Pixels, int]:
    """Return planes of contiguous rows, and the number of channels that alternate in a row."""
    height, width, channels = pixels.shape
    if pixels.strides[1] == 1:
        return pixels.transpose(2, 0, 1), 1
    if pixels.strides[1:] != (channels, 1):  # turned by EXIF, or without its alpha
        pixels = pixels.copy()
    return pixels.reshape(1, height, width * channels), channels


def _filtered_down(planes: Pixels, table: NDArray[np.int32]) -> Pixels:
    out = np.empty((len(planes), len(table), planes.shape[2]), np.uint8)
    if not kernels.filter_down(planes, table, out):
        raise ValueError(f"Planes of {planes.shape} with the strides {planes.strides} cannot be resized.")
    return out


def _filtered_across(planes: Pixels, channels: int, table: NDArray[np.int32]) -> Pixels:
    count, height, length = planes.shape
    out = np.empty((count * channels, height, len(table)), np.uint8)
    room = np.empty((length + len(table), LANES), np.uint8)
    if not kernels.filter_across(planes, channels, table, room, out):
        raise ValueError(f"Planes of {planes.shape} with the strides {planes.strides} cannot be resized.")
    return out
