"""The operations that recipes and users' pipelines share. Each gives Pillow's result, unless it says otherwise.

They take contiguous planes of one or three channels, and never change them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.kernels.sizes import AFFINE_MARGIN
from wdsmodule.transforms.resizing import Resizing

Planes = NDArray[np.uint8]  # channels, height, width
Operation = Callable[[Planes], Planes]
Fill = tuple[int, ...]  # a level for each channel, or one for all
Matrix = tuple[float, ...]  # Pillow's six numbers, which lead from a place in the result to one in the source

_LEVELS = np.arange(256)
_LEAST_BLUR_WEIGHT = 1e-8  # smaller ones vanish in the rounding of float32


def in_turn(operations: Sequence[Operation], planes: Planes) -> Planes:
    for operation in operations:
        planes = operation(planes)
    return planes


# Layouts


def planes_of(pixels: Pixels) -> Planes:
    """A kernel splits the channels several times as fast as numpy does."""
    height, width, channels = pixels.shape
    if pixels.strides[1:] != (3, 1) or channels != 3:
        return np.ascontiguousarray(pixels.transpose(2, 0, 1))
    planes = np.empty((3, height, width), np.uint8)
    kernels.split_channels(pixels.ravel(), planes.reshape(3, -1))
    return planes


def as_image(pixels: Pixels) -> Image.Image:
    """Pillow joins three planes several times as fast as numpy interleaves them."""
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0])
    if pixels.strides[2] == 1:
        return Image.fromarray(pixels)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1)])


def _by_pixel(kernel: Callable[..., None], planes: Planes, *settings: Any) -> Planes:
    out = np.empty(planes.shape, np.uint8)
    kernel(_flat(planes), *settings, _flat(out))
    return out


def _flat(planes: Planes) -> Planes:
    return planes.reshape(len(planes), -1)


# Colours. `as_tensor` asks for torchvision's arithmetic on tensors of uint8.


def grey(planes: Planes, channels: int = 1, as_tensor: bool = False) -> Planes:
    greys = planes
    if len(planes) == 3:
        greys = np.empty((1, *planes.shape[1:]), np.uint8)
        kernels.greys(_flat(planes), as_tensor, _flat(greys))
    return greys if channels == 1 else greys.repeat(channels, axis=0)


def brightness(planes: Planes, factor: float, as_tensor: bool = False) -> Planes:
    """Both arithmetics give the same."""
    return _by_pixel(kernels.scale_levels, planes, 0, factor, 0)


def contrast(planes: Planes, factor: float, as_tensor: bool = False) -> Planes:
    greys = np.empty((1, planes[0].size), np.uint8)
    mean = (kernels.greys(_flat(planes), as_tensor, greys) if len(planes) == 3 else int(planes.sum())) / greys.size
    if as_tensor:
        return _by_pixel(kernels.scale_levels, planes, 0, factor, mean * (1 - factor))
    return _by_pixel(kernels.scale_levels, planes, -int(mean + 0.5), factor, int(mean + 0.5))


def saturation(planes: Planes, factor: float, as_tensor: bool = False) -> Planes:
    if len(planes) == 1:
        return planes
    return _by_pixel(kernels.blend, planes, _flat(grey(planes, as_tensor=as_tensor)), factor, as_tensor)


def hue(planes: Planes, circles: float, as_tensor: bool = False) -> Planes:
    if len(planes) == 1:
        return planes
    if as_tensor:
        return _by_pixel(kernels.turn_hue_of_tensor, planes, circles)
    return _by_pixel(kernels.turn_hue, planes, int(circles * 255))


def invert(planes: Planes) -> Planes:
    return ~planes


def posterize(planes: Planes, bits: int) -> Planes:
    return planes & np.uint8(0xFF00 >> min(max(bits, 0), 8) & 0xFF)


def solarize(planes: Planes, threshold: float) -> Planes:
    if threshold > 255:
        return planes
    return planes ^ np.negative((planes >= max(0, math.ceil(threshold))).view(np.uint8))


def solarize_add(planes: Planes, addend: int, threshold: int = 128) -> Planes:
    return _looked_up(planes, [np.where(threshold > _LEVELS, _LEVELS + addend, _LEVELS)] * len(planes))


def autocontrast(planes: Planes) -> Planes:
    def stretching(low: int, high: int) -> NDArray[Any]:
        scale = 255 / max(1, high - low)
        return _LEVELS * scale - low * scale if high > low else _LEVELS

    lows, highs = _flat(planes).min(axis=1).tolist(), _flat(planes).max(axis=1).tolist()
    return _looked_up(planes, list(map(stretching, lows, highs)))


def equalize(planes: Planes) -> Planes:
    def equalizing(counts: NDArray[np.int64]) -> NDArray[Any]:
        step = (planes[0].size - counts[counts.nonzero()[0][-1]]) // 255
        return (step // 2 + counts.cumsum() - counts) // step if step else _LEVELS

    histograms = np.zeros((len(planes), 256), np.int64)
    kernels.count_levels(_flat(planes), histograms)
    return _looked_up(planes, list(map(equalizing, histograms)))


def _looked_up(planes: Planes, tables: Sequence[NDArray[Any]]) -> Planes:
    return _by_pixel(kernels.look_up, planes, np.clip(tables, 0, 255).astype(np.uint8))


def reorder_channels(planes: Planes, order: Sequence[int]) -> Planes:
    return planes[list(order)]


# Blurs


def sharpness(planes: Planes, factor: float) -> Planes:
    smooth = planes.copy()
    kernels.smooth(planes, smooth)
    return _by_pixel(kernels.blend, planes, _flat(smooth), factor, False)


def gaussian_blur(planes: Planes, size: Shape, sigma: float) -> Planes:
    """torchvision's blur, with reflected edges. `size` is that of its square of weights."""
    down = _gaussian(size[0], sigma)
    across = down if size[0] == size[1] else _gaussian(size[1], sigma)
    out, room = np.empty_like(planes), np.empty((2, planes.shape[2] + 2 * len(across) - 2), np.float32)
    if not kernels.blur(planes, down, across, room, out):
        raise ValueError(f"An image of {planes.shape[1:]} is too small for a blur of {size}.")
    return out


def _gaussian(size: int, sigma: float) -> NDArray[np.float32]:
    """Return the weights from the middle outwards."""
    weights = [math.exp(-0.5 * (distance / sigma) ** 2) for distance in range(size // 2 + 1)]
    total = 2 * sum(weights) - 1
    return np.array([weight / total for weight in weights if weight > _LEAST_BLUR_WEIGHT], np.float32)


# Moves


def mirror(planes: Planes) -> Planes:
    """Flip left and right with a kernel, since numpy copies backwards one byte at a time."""
    out = np.empty_like(planes)
    kernels.mirror(planes, out)
    return out


def upside_down(planes: Planes) -> Planes:
    return planes[:, ::-1].copy()


def resize(planes: Planes, resizing: Resizing) -> Planes:
    return planes_of(resizing.apply(planes.transpose(1, 2, 0)))


def crop(planes: Planes, box: Box, fill: Fill = (0,)) -> Planes:
    """`box` may reach beyond the image."""
    inside = box.clipped((planes.shape[1], planes.shape[2]))
    if inside == box:
        return planes[:, box.rows, box.columns].copy()
    out, place = _filled((len(planes), box.height, box.width), fill), inside.relative_to(box)
    out[:, place.rows, place.columns] = planes[:, inside.rows, inside.columns]
    return out


def crop_beyond_edges(planes: Planes, box: Box, mode: str) -> Planes:
    """What lies beyond the image is made from it, by a `mode` of numpy's `pad`."""
    rows = _padded_places(planes.shape[1], box.top, box.height, mode)
    return planes.take(rows, axis=1).take(_padded_places(planes.shape[2], box.left, box.width, mode), axis=2)


@lru_cache(maxsize=1024)
def _padded_places(size: int, start: int, length: int, mode: Any) -> NDArray[np.intp]:
    before, after = max(0, -start), max(0, start + length - size)
    return np.pad(np.arange(size), (before, after), mode)[start + before :][:length]


def _filled(shape: tuple[int, ...], fill: Fill) -> Planes:
    planes = np.zeros(shape, np.uint8)
    if any(fill):
        planes[...] = np.array(fill, np.uint8)[:, None, None]
    return planes


@dataclass(frozen=True, slots=True)
class Affine:
    matrix: Matrix
    filter: Literal["nearest", "bilinear", "bicubic"]
    fill: Fill = (0,)

    def __call__(self, planes: Planes) -> Planes:
        x_by_x, x_by_y, x_shift, y_by_x, y_by_y, y_shift = self.matrix
        is_shift = (x_by_x, x_by_y, y_by_x, y_by_y) == (1, 0, 0, 1)
        if is_shift and x_shift == round(x_shift) and y_shift == round(y_shift):
            return crop(planes, Box(round(y_shift), round(x_shift), *planes.shape[1:]), self.fill)
        if self.filter != "nearest":
            return self._filtered(planes)
        if x_by_y == y_by_x == 0:  # Pillow has other arithmetic for this
            return self._by_pillow(planes)
        x_start, y_start = x_shift + x_by_x * 0.5 + x_by_y * 0.5, y_shift + y_by_x * 0.5 + y_by_y * 0.5
        fixed = tuple(math.floor(value * 65536 + 0.5) for value in (x_by_x, x_by_y, x_start, y_by_x, y_by_y, y_start))
        out = _filled(planes.shape, self.fill)
        kernels.affine_nearest(_flat(planes), fixed, np.empty(planes.shape[2], np.uint32), out)
        return out

    def _by_pillow(self, planes: Planes) -> Planes:
        image, fill = as_image(planes.transpose(1, 2, 0)), tuple(np.broadcast_to(self.fill, len(planes)).tolist())
        moved = image.transform(image.size, Image.Transform.AFFINE, self.matrix, fillcolor=fill)
        return planes_of(np.atleast_3d(np.asarray(moved)))

    def _filtered(self, planes: Planes) -> Planes:
        channels, height, width = planes.shape
        padded = np.empty((channels, height + 2 * AFFINE_MARGIN, width + 2 * AFFINE_MARGIN), np.uint8)
        rows = padded[:, AFFINE_MARGIN:-AFFINE_MARGIN]
        rows[..., AFFINE_MARGIN:-AFFINE_MARGIN] = planes
        for offset in range(AFFINE_MARGIN):
            rows[..., offset], rows[..., -1 - offset] = planes[..., 0], planes[..., -1]
        padded[:, :AFFINE_MARGIN], padded[:, -AFFINE_MARGIN:] = rows[:, :1], rows[:, -1:]
        out, room = _filled(planes.shape, self.fill), (np.empty((3, width), np.int32), np.empty((6, width)))
        matrix = tuple(map(float, self.matrix))
        kernels.affine_filtered(_flat(padded), padded.shape[2], matrix, self.filter == "bicubic", *room, out)
        return out

    def scaled(self, factor: int) -> Affine:
        """Return the same move for an image that is `factor` times as large."""
        x_by_x, x_by_y, x_shift, y_by_x, y_by_y, y_shift = self.matrix
        return replace(self, matrix=(x_by_x, x_by_y, factor * x_shift, y_by_x, y_by_y, factor * y_shift))

    def places(self, height: int, width: int) -> NDArray[np.int32]:
        """Return the number of the nearest pixel that each pixel comes from, or -1 if it comes from outside."""
        numbers = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
        return np.asarray(numbers.transform(numbers.size, Image.Transform.AFFINE, self.matrix, fillcolor=-1))


def rotation(degrees: float, size: Shape, centre: Sequence[float] | None = None) -> Matrix:
    """Return the matrix of Pillow's `rotate`."""
    angle = -math.radians(degrees % 360)
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    x, y = centre or (size[1] / 2, size[0] / 2)
    return cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y
