"""Pillow's antialiased resize, to the last bit, of only the pixels that are kept.

Pillow filters one way, rounds to 8 bits, and filters the other way. Here both passes run down the rows of an array,
where the processor takes many columns at once. To filter across, a strip of rows is transposed first.

A table has a row for each pixel that is made: the first pixel that it takes, their number, and their weights.
"""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import float64, int32, int64, kernel, step, step_of_type, uint8, uint64
from wdsmodule.transforms.kernels.sizes import LANES
from wdsmodule.transforms.kernels.vectors import BLOCK, WEIGHT_BITS, filter_lanes, transpose_block

Bytes = NDArray[np.uint8]
Table = NDArray[np.int32]
Axis = tuple[int, int, int, int, int]  # size before and after; first pixel kept; first and number at hand

_START, _COUNT, _WEIGHTS = range(3)
_ROWS = numba.types.Array(uint8, 2, "A", readonly=True)
_PLANES = numba.types.Array(uint8, 3, "A", readonly=True)


@step
def _filter(distance: float, support: float) -> float:
    """The support tells the filters apart: box, bilinear, bicubic and Lanczos."""
    x = abs(distance)
    if support == 0.5:
        return 1.0 if -0.5 < distance <= 0.5 else 0.0
    if x >= support:
        return 0.0
    if support == 1:
        return 1.0 - x
    if support == 2:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1.0 else (((x - 5) * x + 8) * x - 4) * -0.5
    angle, third = x * math.pi, x / 3 * math.pi
    return math.sin(angle) / angle * (math.sin(third) / third) if x else 1.0


@kernel(numba.void(numba.types.UniTuple(int64, 5), float64, float64[::1], int32[:, ::1]))
def fill_weights(axis: Axis, support: float, exact: NDArray[np.float64], table: Table) -> None:
    """`exact` is room for one pixel's weights."""
    size, resized, first_kept, first_at_hand, at_hand = axis
    scale = size / resized
    stretch = max(scale, 1.0)
    most = min(len(exact), table.shape[1] - _WEIGHTS)
    for pixel in range(len(table)):
        centre = (first_kept + pixel + 0.5) * scale
        start = max(int64(centre - support * stretch + 0.5), 0)
        count = min(min(int64(centre + support * stretch + 0.5), size) - start, most)
        total = 0.0
        for tap in range(count):
            exact[tap] = _filter((tap + start - centre + 0.5) * (1.0 / stretch), support)
            total += exact[tap]
        for tap in range(count):
            weight = exact[tap] / total * (1 << WEIGHT_BITS)
            table[pixel, _WEIGHTS + tap] = int64(weight - 0.5 if weight < 0 else weight + 0.5)
        table[pixel, _START] = start = min(max(start - first_at_hand, 0), at_hand)
        table[pixel, _COUNT] = min(count, at_hand - start)


@step
def _filter_rows(source: Bytes, table: Table, target: Bytes) -> None:
    """Make each row of `target` from several rows of `source`. The kernels have checked the lengths of the rows."""
    length = target.shape[1]
    for row in range(len(table)):
        start = min(max(table[row, _START], 0), len(source))
        count = min(max(table[row, _COUNT], 0), len(source) - start)
        weights = table[row, _WEIGHTS : _WEIGHTS + count]
        if length >= LANES:
            for column in range(0, length, LANES):
                filter_lanes(source, start, weights, target, row, min(column, length - LANES))
            continue
        for column in range(length):
            total = 1 << (WEIGHT_BITS - 1)
            for tap in range(len(weights)):
                total += source[start + tap, column] * weights[tap]
            target[row, column] = min(max(total >> WEIGHT_BITS, 0), 255)


@step
def _transpose(source: Bytes, rows: int, columns: int, target: Bytes) -> None:
    if min(rows, columns) < BLOCK:
        for row in range(uint64(rows)):
            for column in range(uint64(columns)):
                target[column, row] = source[row, column]
        return
    for left in range(0, columns, BLOCK):
        for top in range(0, rows, BLOCK):
            transpose_block(source, target, min(top, rows - BLOCK), min(left, columns - BLOCK))


@step_of_type(_ROWS(_ROWS))
def _as_rows(rows: Bytes) -> Bytes:
    """Numba compiles a step again for each type of array, unless the array is passed through this."""
    return rows


@kernel(numba.boolean(_PLANES, int32[:, ::1], uint8[:, :, ::1]))
def filter_down(planes: Bytes, table: Table, out: Bytes) -> bool:
    """Say whether the arrays fit together. A plane's rows may hold several channels."""
    count, _, length = planes.shape
    if out.shape != (count, len(table), length) or (length > 1 and planes.strides[2] != 1):
        return False
    for plane in range(count):
        _filter_rows(planes[plane], table, out[plane])
    return True


@kernel(numba.boolean(_PLANES, int64, int32[:, ::1], uint8[:, ::1], uint8[:, :, ::1]))
def filter_across(planes: Bytes, channels: int, table: Table, room: Bytes, out: Bytes) -> bool:
    """Each of the `channels` that alternate in a plane's rows becomes a plane of `out`."""
    count, height, length = planes.shape
    width = len(table)
    fits = out.shape == (count * channels, height, width) and room.shape == (length + width, LANES)
    if not fits or channels < 1 or (length > 1 and planes.strides[2] != 1):
        return False
    strip, filtered, rows = room[:length], room[length:], min(LANES, height)
    for plane in range(count):
        for next_row in range(0, height, LANES):
            top = min(next_row, height - rows)
            _transpose(_as_rows(planes[plane, top:]), rows, length, strip)
            for channel in range(channels):
                _filter_rows(_as_rows(strip[channel::channels]), table, filtered)
                _transpose(_as_rows(filtered), width, rows, out[plane * channels + channel, top:])
    return True
