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
    """Slide each row by its own fraction of a pixel. A general affine transform takes three times as long."""
    channels, height, width = planes.shape
    out, padded = np.zeros(planes.shape, np.uint8), np.empty(width + 2, np.uint8)
    if width == 0 or not np.isfinite(slope):
        return out
    for row in range(height):
        shift = min(max(slope * (row + 0.5), -width), width)
        whole, nearest = int(np.floor(shift)), int(np.floor(shift + 0.5))
        weight = int(np.rint((shift - whole) * 256))
        for channel in range(channels):
            source, result = planes[channel, row], out[channel, row]
            for column in range(width):
                padded[uint64(column + 1)] = source[uint64(column)]
            padded[0], padded[width + 1] = source[0], source[width - 1]
            # `nearest` is `whole` or one more, so this reads from the start of `padded` to its end at most.
            for column in range(max(0, -nearest), min(width, width - nearest)):
                left, right = padded[uint64(column + whole + 1)], padded[uint64(column + whole + 2)]
                result[uint64(column)] = (left * (256 - weight) + right * weight) >> 8
    return out


@step
def _grey(values: NDArray[np.uint8], at: int) -> int:
    return (values[0, at] * 19595 + values[1, at] * 38470 + values[2, at] * 7471 + 0x8000) >> 16


@step
def _blended(base: float, value: int, factor: float) -> int:
    return int32(min(max(base + factor * (float32(value) - base), float32(0)), float32(255)))


@kernel(int64(_PLANES))
def sum_of_greys(planes: Planes) -> int:
    if len(planes) != 3:
        return 0
    values, total = planes.reshape(3, -1), 0
    for at in range(uint64(values.shape[1])):
        total += _grey(values, at)
    return total


@kernel(uint8[:, :, ::1](_PLANES, float32))
def saturation(planes: Planes, factor: float) -> Planes:
    """Pillow's blend of an image with its greys."""
    if len(planes) != 3:
        return planes.copy()
    values, out = planes.reshape(3, -1), np.empty((3, planes[0].size), np.uint8)
    for channel in range(3):
        for at in range(uint64(values.shape[1])):
            out[channel, at] = _blended(float32(_grey(values, at)), values[channel, at], factor)
    return out.reshape(planes.shape)


@step
def _sum_of_three(row: NDArray[np.uint8], at: int) -> int:
    return int32(row[uint64(at)]) + int32(row[uint64(at + 1)]) + int32(row[uint64(at + 2)])


@kernel(uint8[:, :, ::1](_PLANES, float32))
def sharpness(planes: Planes, factor: float) -> Planes:
    """Pillow's blend of an image with its 3 x 3 smoothing, which leaves the border alone."""
    channels, height, width = planes.shape
    out = planes.copy()
    for channel in range(channels):
        for row in range(1, height - 1):
            above, middle, below = planes[channel, row - 1], planes[channel, row], planes[channel, row + 1]
            result = out[channel, row]
            for left in range(width - 2):
                centre = int32(middle[uint64(left + 1)])
                around = _sum_of_three(above, left) + _sum_of_three(middle, left) + _sum_of_three(below, left)
                smooth = np.floor(float32(int32(around + 4 * centre + 6)) / float32(13))
                result[uint64(left + 1)] = _blended(smooth, centre, factor)
    return out


@kernel(uint8[:, :, ::1](_PLANES, uint8[:, ::1]))
def look_up(planes: Planes, tables: NDArray[np.uint8]) -> Planes:
    """Map each plane through its own table of 256 values."""
    if tables.shape != (len(planes), 256):
        return planes.copy()
    out = np.empty(planes.shape, np.uint8)
    for channel in range(len(planes)):
        source, table, result = planes[channel].reshape(-1), tables[channel], out[channel].reshape(-1)
        for at in range(uint64(len(source))):
            result[at] = table[source[at]]
    return out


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
