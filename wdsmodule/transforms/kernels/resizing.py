"""Pillow's antialiased resize, to the last bit, of only the pixels that are kept.

Pillow filters one way, rounds to 8 bits, and filters the other way, with weights of 22 bits. Here both passes run down
the rows of an array, where the processor takes many columns at once, and the array is turned in between.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import BYTES, allocating_step, int32, int64, kernel, step, uint8, uint64

Bytes = NDArray[np.uint8]

_WEIGHT_BITS = 22
_AXIS = numba.types.UniTuple(int64, 6)
Axis = tuple[int, int, int, int, int, int]  # size before and after; first and number kept; first and number at hand


@step
def _filter(distance: float, is_bicubic: bool) -> float:
    x = abs(distance)
    if not is_bicubic:
        return 1.0 - x if x < 1.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@allocating_step
def _weights(axis: Axis, is_bicubic: bool) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]:
    """Return for each kept pixel the first of the pixels at hand that it takes, their number, and their weights."""
    size, resized, first_kept, kept, first_at_hand, at_hand = axis
    scale = size / resized
    stretch = max(scale, 1.0)
    support = (2.0 if is_bicubic else 1.0) * stretch
    most = 2 * int(np.ceil(support)) + 1
    starts, counts = np.empty(kept, np.int64), np.empty(kept, np.int64)
    weights, exact = np.zeros((kept, most), np.int32), np.empty(most)
    for pixel in range(kept):
        centre = (first_kept + pixel + 0.5) * scale
        start = max(int(centre - support + 0.5), 0)
        count = min(min(int(centre + support + 0.5), size) - start, most)
        total = 0.0
        for tap in range(count):
            exact[tap] = _filter((tap + start - centre + 0.5) * (1.0 / stretch), is_bicubic)
            total += exact[tap]
        for tap in range(count):
            weight = exact[tap] / total * (1 << _WEIGHT_BITS)
            weights[pixel, tap] = int(weight - 0.5) if weight < 0 else int(weight + 0.5)
        starts[pixel] = min(max(start - first_at_hand, 0), at_hand - 1)  # these two bound every read of a pass
        counts[pixel] = min(count, at_hand - starts[pixel])
    return starts, counts, weights


@allocating_step
def _filtered_rows(source: Bytes, row_bytes: int, length: int, axis: Axis, is_bicubic: bool, out: Bytes) -> None:
    """Make each row of `out`, of `length` bytes, from several rows of `source`."""
    starts, counts, weights = _weights(axis, is_bicubic)
    sums = np.empty(length, np.int32)
    for row in range(len(starts)):
        sums[:] = 1 << (_WEIGHT_BITS - 1)
        for tap in range(0, counts[row], 2):
            other = min(tap + 1, counts[row] - 1)
            upper, lower = source[(starts[row] + tap) * row_bytes :], source[(starts[row] + other) * row_bytes :]
            upper_weight, lower_weight = weights[row, tap], int32(weights[row, other] if other > tap else 0)
            for at in range(uint64(length)):
                sums[at] += int32(upper[at]) * upper_weight + int32(lower[at]) * lower_weight
        result = out[row * length :]
        for at in range(uint64(length)):
            result[at] = min(max(int32(sums[at] >> _WEIGHT_BITS), int32(0)), int32(255))


@step
def _turn(source: Bytes, rows: int, columns: int, row_bytes: int, out: Bytes, out_row_bytes: int) -> None:
    """Write the transpose of a table of bytes."""
    for column in range(uint64(columns)):
        result = out[column * uint64(out_row_bytes) :]
        for row in range(uint64(rows)):
            result[row] = source[row * uint64(row_bytes) + column]


@allocating_step
def _filter_across(source: Bytes, rows: int, row_bytes: int, across: Axis, is_bicubic: bool, planes: Bytes) -> None:
    """Resize each row of RGB pixels, and write three planes."""
    width, columns = across[3], across[5]
    turned, narrowed = np.empty(columns * 3 * rows, np.uint8), np.empty(width * 3 * rows, np.uint8)
    _turn(source, rows, 3 * columns, row_bytes, turned, rows)
    _filtered_rows(turned, 3 * rows, 3 * rows, across, is_bicubic, narrowed)
    _turn(narrowed, width, 3 * rows, 3 * rows, planes, width)


@kernel(numba.boolean(BYTES, int64, _AXIS, _AXIS, numba.boolean, numba.boolean, uint8[::1]))
def resize(
    source: Bytes, row_bytes: int, down: Axis, across: Axis, is_bicubic: bool, down_first: bool, planes: Bytes
) -> bool:
    """Resize rows of RGB pixels into three `planes`, and say whether the sizes fit together."""
    height, width, rows, columns = down[3], across[3], down[5], across[5]
    fits = row_bytes >= 3 * columns and (rows - 1) * row_bytes + 3 * columns <= len(source)
    if (
        min(min(down[:2]), min(across[:2]), height, width, rows, columns) < 1
        or not fits
        or len(planes) != 3 * height * width
    ):
        return False
    if down_first:
        shortened = np.empty(height * 3 * columns, np.uint8)
        _filtered_rows(source, row_bytes, 3 * columns, down, is_bicubic, shortened)
        _filter_across(shortened, height, 3 * columns, across, is_bicubic, planes)
        return True
    narrowed = np.empty(3 * rows * width, np.uint8)
    _filter_across(source, rows, row_bytes, across, is_bicubic, narrowed)
    for plane in range(3):
        _filtered_rows(
            narrowed[plane * rows * width :], width, width, down, is_bicubic, planes[plane * height * width :]
        )
    return True
