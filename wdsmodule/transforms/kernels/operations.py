"""TrivialAugment's slow operations and the conversion to float, on planes of pixels."""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import float32, float64, int32, int64, kernel, step, uint8, uint64

Planes = NDArray[np.uint8]

_PLANES = numba.types.Array(uint8, 3, "C", readonly=True)


@step
def _clamped(index: int, size: int) -> int:
    return uint64(min(max(index, 0), size - 1))


@kernel(uint8[:, :, ::1](_PLANES, numba.types.UniTuple(float64, 6)))
def affine(planes: Planes, matrix: tuple[float, float, float, float, float, float]) -> Planes:
    """Pillow's bilinear affine transform, with black coming in."""
    channels, height, width = planes.shape
    out = np.zeros(planes.shape, np.uint8)
    for row in range(height):
        for column in range(width):
            x = matrix[0] * (column + 0.5) + matrix[1] * (row + 0.5) + matrix[2]
            y = matrix[3] * (column + 0.5) + matrix[4] * (row + 0.5) + matrix[5]
            if not (0 <= x < width and 0 <= y < height):
                continue
            left, top = int(np.floor(x - 0.5)), int(np.floor(y - 0.5))
            across, down = x - 0.5 - left, y - 0.5 - top
            x0, x1 = _clamped(left, width), _clamped(left + 1, width)
            y0, y1 = _clamped(top, height), _clamped(top + 1, height)
            for channel in range(uint64(channels)):
                upper, lower = float64(planes[channel, y0, x0]), float64(planes[channel, y1, x0])
                upper += (planes[channel, y0, x1] - upper) * across
                lower += (planes[channel, y1, x1] - lower) * across
                out[channel, row, column] = int64(upper + (lower - upper) * down)
    return out


@kernel(uint8[:, :, ::1](_PLANES, float64))
def shear(planes: Planes, slope: float) -> Planes:
    """Slide each row by its own fraction of a pixel."""
    channels, height, width = planes.shape
    out = np.zeros(planes.shape, np.uint8)
    for row in range(height):
        shift = min(max(slope * (row + 0.5), -width), width)
        whole, nearest = int(np.floor(shift)), int(np.floor(shift + 0.5))
        weight = int(np.rint((shift - whole) * 256))
        for channel in range(channels):
            source, result = planes[channel, row], out[channel, row]
            for column in range(max(0, -nearest), min(width, width - nearest)):
                left, right = source[_clamped(column + whole, width)], source[_clamped(column + whole + 1, width)]
                result[uint64(column)] = (left * (256 - weight) + right * weight) >> 8
    return out


@kernel(uint8[:, :, ::1](_PLANES, float32))
def saturation(planes: Planes, factor: float) -> Planes:
    """Pillow's blend of an image with its greys."""
    if len(planes) != 3:
        return planes.copy()
    values, out = planes.reshape(3, -1), np.empty((3, planes[0].size), np.uint8)
    for channel in range(3):
        for at in range(uint64(values.shape[1])):
            grey = float32((values[0, at] * 19595 + values[1, at] * 38470 + values[2, at] * 7471 + 0x8000) >> 16)
            blended = grey + factor * (float32(values[channel, at]) - grey)
            out[channel, at] = int32(min(max(blended, float32(0)), float32(255)))
    return out.reshape(planes.shape)


@kernel(numba.void(numba.types.Array(uint8, 2, "C", readonly=True), float32[::1], float32[::1], float32[:, ::1]))
def normalise(
    planes: NDArray[np.uint8], divisors: NDArray[np.float32], offsets: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """Each row of `planes` is one channel of one image."""
    if planes.shape != out.shape or not 0 < len(divisors) == len(offsets):
        return
    for plane in range(len(planes)):
        divisor, offset = divisors[plane % len(divisors)], offsets[plane % len(offsets)]
        source, result = planes[plane], out[plane]
        for at in range(uint64(len(source))):
            result[at] = float32(source[at]) / divisor - offset


@kernel(uint8[:, :, ::1](_PLANES))
def mirror(planes: Planes) -> Planes:
    channels, height, width = planes.shape
    out = np.empty(planes.shape, np.uint8)
    for channel in range(channels):
        for row in range(height):
            source, result = planes[channel, row], out[channel, row]
            for column in range(width):
                result[uint64(column)] = source[uint64(width - 1 - column)]
    return out
