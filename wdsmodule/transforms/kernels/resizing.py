"""Pillow's antialiased resize, to the last bit, of only the pixels that are kept.

Pillow filters one way, rounds to 8 bits, and filters the other way, with weights of 22 bits. Here both passes run down
the rows of an array, where the processor takes many columns at once, and the array is turned in between.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import (
    BYTES,
    allocating_step,
    as_read_only,
    int32,
    int64,
    kernel,
    step,
    uint8,
    uint64,
)

Bytes = NDArray[np.uint8]
Sums = NDArray[np.int32]
Tap = tuple[Bytes, int]  # a row and its weight

_WEIGHT_BITS = 22
_HALF = 1 << (_WEIGHT_BITS - 1)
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
        counts[pixel] = min(max(count, 1), at_hand - starts[pixel])
    return starts, counts, weights


@step
def _tap(source: Bytes, row_bytes: int, weights: Sums, number: int) -> Tap:
    """Taps past the last repeat its row, with no weight."""
    last = len(weights) - 1
    return source[min(number, last) * row_bytes :], int32(weights[number] if number <= last else 0)


@step
def _four_taps(source: Bytes, row_bytes: int, weights: Sums, first: int) -> tuple[Tap, Tap, Tap, Tap]:
    return (
        _tap(source, row_bytes, weights, first),
        _tap(source, row_bytes, weights, first + 1),
        _tap(source, row_bytes, weights, first + 2),
        _tap(source, row_bytes, weights, first + 3),
    )


@step
def _plus(total: int, taps: tuple[Tap, Tap, Tap, Tap], at: int) -> int:
    """numpy's functions keep to 32 bits, where the operators would take 64 and so half as many columns at once."""
    for row, weight in taps:
        total = np.add(total, np.multiply(int32(row[at]), weight))
    return total


@step
def _as_byte(total: int) -> int:
    return min(max(np.right_shift(total, int32(_WEIGHT_BITS)), int32(0)), int32(255))


@step
def _filtered_row(source: Bytes, row_bytes: int, weights: Sums, sums: Sums, out: Bytes) -> None:
    """Add up the first rows of `source`, one for each weight."""
    if len(weights) <= 4:  # the usual case takes one pass
        taps = _four_taps(source, row_bytes, weights, 0)
        for at in range(uint64(len(sums))):
            out[at] = _as_byte(_plus(int32(_HALF), taps, at))
        return
    for at in range(uint64(len(sums))):
        sums[at] = _HALF
    for first in range(0, len(weights), 4):
        taps = _four_taps(source, row_bytes, weights, first)
        for at in range(uint64(len(sums))):
            sums[at] = _plus(sums[at], taps, at)
    for at in range(uint64(len(sums))):
        out[at] = _as_byte(sums[at])


@allocating_step
def _filtered_rows(source: Bytes, row_bytes: int, length: int, axis: Axis, is_bicubic: bool, out: Bytes) -> None:
    """Make each row of `out`, of `length` bytes, from several rows of `source`."""
    starts, counts, weights = _weights(axis, is_bicubic)
    sums = np.empty(length, np.int32)
    for row in range(len(starts)):
        taken = source[starts[row] * row_bytes :]
        _filtered_row(taken, row_bytes, weights[row, : counts[row]], sums, out[row * length :])


@allocating_step
def _turned(source: Bytes, rows: int, columns: int, row_bytes: int) -> NDArray[np.uint64]:
    """Return the transpose of a table of bytes. Eight rows move as one word, and the last row fills the last word."""
    groups = -(-rows // 8)
    turned, words = np.empty((columns, groups), np.uint64), np.empty(columns, np.uint64)
    for group in range(groups):
        for column in range(uint64(columns)):
            word = uint64(0)
            for row in range(8):
                word |= uint64(source[uint64(min(8 * group + row, rows - 1) * row_bytes) + column]) << uint64(8 * row)
            words[column] = word
        for column in range(uint64(columns)):
            turned[column, group] = words[column]
    return turned


@allocating_step
def _turn_back(turned: NDArray[np.uint64], rows: int, planes: Bytes) -> None:
    """`turned` has the axes column, channel and group of eight rows."""
    width, _, groups = turned.shape
    words = np.empty(width, np.uint64)
    for channel in range(3):
        for group in range(groups):
            for column in range(uint64(width)):
                words[column] = turned[column, channel, group]
            for row in range(min(8, rows - 8 * group)):
                start = uint64((channel * rows + 8 * group + row) * width)
                for column in range(uint64(width)):
                    planes[start + column] = words[column] >> uint64(8 * row)


@allocating_step
def _filter_across(source: Bytes, rows: int, row_bytes: int, across: Axis, is_bicubic: bool, planes: Bytes) -> None:
    """Resize each row of RGB pixels, and write three planes."""
    width, columns = across[3], across[5]
    turned = _turned(source, rows, 3 * columns, row_bytes)
    narrowed = np.empty((width, 3, turned.shape[1]), np.uint64)
    column_bytes = 3 * 8 * turned.shape[1]
    turned_bytes, narrowed_bytes = turned.reshape(-1).view(np.uint8), narrowed.reshape(-1).view(np.uint8)
    _filtered_rows(as_read_only(turned_bytes), column_bytes, column_bytes, across, is_bicubic, narrowed_bytes)
    _turn_back(narrowed, rows, planes)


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
        _filter_across(as_read_only(shortened), height, 3 * columns, across, is_bicubic, planes)
        return True
    narrowed = np.empty(3 * rows * width, np.uint8)
    _filter_across(source, rows, row_bytes, across, is_bicubic, narrowed)
    for plane in range(3):
        narrowed_plane = as_read_only(narrowed[plane * rows * width :])
        _filtered_rows(narrowed_plane, width, width, down, is_bicubic, planes[plane * height * width :])
    return True
