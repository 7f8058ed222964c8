"""Moves of pixels: between layouts, into a mirror image, and Pillow's affine transform with each of its filters."""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import (
    BYTES,
    PLANES,
    float64,
    int32,
    int64,
    kernel,
    larger,
    smaller,
    step,
    uint8,
    uint32,
    uint64,
)
from wdsmodule.transforms.kernels.sizes import AFFINE_MARGIN

Bytes = NDArray[np.uint8]
Planes = NDArray[np.uint8]
Numbers = NDArray[np.int32]
Doubles = NDArray[np.float64]

_FLAT_PLANES = numba.types.Array(uint8, 2, "C", readonly=True)
_OUT = uint8[:, :, ::1]


@kernel(numba.void(BYTES, uint8[:, ::1]))
def split_channels(pixels: Bytes, out: Bytes) -> None:
    if out.shape != (3, len(pixels) // 3):
        return
    for at in range(out.shape[1]):
        for channel in range(3):
            out[channel, uint64(at)] = pixels[uint64(3 * at + channel)]


@kernel(numba.void(PLANES, _OUT))
def mirror(planes: Planes, out: Planes) -> None:
    if out.shape != planes.shape:
        return
    channels, height, width = planes.shape
    for channel in range(channels):
        for row in range(height):
            source, result = planes[channel, row], out[channel, row]
            for column in range(width):
                result[uint64(column)] = source[uint64(width - 1 - column)]


@kernel(numba.void(_FLAT_PLANES, numba.types.UniTuple(int64, 6), uint32[::1], _OUT))
def affine_nearest(planes: Bytes, matrix: tuple[int, ...], places: NDArray[np.uint32], out: Planes) -> None:
    """`matrix` has 16 bits of fraction, and starts from a pixel's centre. What comes from outside is left as it is."""
    channels, height, width = out.shape
    outside = uint32(height * width)
    if planes.shape != (channels, outside) or len(places) != width:
        return
    for row in range(height):
        x, y = matrix[1] * row + matrix[2], matrix[4] * row + matrix[5]
        for column in range(uint64(width)):
            left, top = uint32(x >> 16), uint32(y >> 16)
            is_inside = (left < uint32(width)) & (top < uint32(height))
            places[column] = top * uint32(width) + left if is_inside else outside
            x, y = x + matrix[0], y + matrix[3]
        for channel in range(channels):
            plane, result = planes[channel], out[channel, row]
            for column in range(uint64(width)):
                if places[column] < outside:
                    result[column] = plane[places[column]]


@step
def _cubic(first: float, second: float, third: float, fourth: float, share: float) -> float:
    square, cube = 2 * (first - second) + third - fourth, -first + second - third + fourth
    return second + share * (-first + third + share * (square + share * cube))


@step
def _byte(word: int, number: int) -> float:
    return float64(np.bitwise_and(np.right_shift(word, int32(8 * number)), int32(255)))


@step
def _interpolate_across(
    plane: Bytes, places: Numbers, shares: Doubles, is_bicubic: bool, words: Numbers, line: Doubles
) -> None:
    """Each place is that of the first of four neighbours, which the compiler reads as one word."""
    for at in range(uint64(len(places))):
        place, word = uint64(uint32(places[at])), uint32(0)
        for number in range(4):
            word = uint32(word | uint32(plane[place + uint64(number)]) << uint32(8 * number))
        words[at] = word
    for at in range(uint64(len(places))):
        second, third = _byte(words[at], 1), _byte(words[at], 2)
        if is_bicubic:
            line[at] = _cubic(_byte(words[at], 0), second, third, _byte(words[at], 3), shares[at])
        else:
            line[at] = second + (third - second) * shares[at]


@kernel(
    numba.void(
        _FLAT_PLANES,
        int64,
        numba.types.UniTuple(float64, 6),
        numba.boolean,
        int32[:, ::1],
        float64[:, ::1],
        _OUT,
    )
)
def affine_filtered(
    padded: Bytes,
    row_bytes: int,
    matrix: tuple[float, ...],
    is_bicubic: bool,
    numbers: Numbers,
    room: Doubles,
    out: Planes,
) -> None:
    """`padded` has a flat plane with a margin for each channel. What comes from outside is left as it is."""
    channels, rows, columns = out.shape
    height, width = padded.shape[1] // max(1, row_bytes) - 2 * AFFINE_MARGIN, row_bytes - 2 * AFFINE_MARGIN
    fits = len(padded) == channels and numbers.shape == (3, columns) and room.shape == (6, columns)
    if not fits or min(height, width) < 1 or padded.shape[1] >= 1 << 31:
        return
    places, is_inside, words, across, down, lines = numbers[0], numbers[1], numbers[2], room[0], room[1], room[2:]
    for row in range(rows):
        between_rows = 0
        for column in range(uint64(columns)):
            x = matrix[0] * (float64(int32(column)) + 0.5) + matrix[1] * (row + 0.5) + matrix[2]
            y = matrix[3] * (float64(int32(column)) + 0.5) + matrix[4] * (row + 0.5) + matrix[5]
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            x, y = x - 0.5 if inside else 0.0, y - 0.5 if inside else 0.0  # bounds the 4 x 4 pixels that are read
            left, top = np.floor(x), np.floor(y)
            places[column] = int32((top + AFFINE_MARGIN - 1) * row_bytes + left + AFFINE_MARGIN - 1)
            is_inside[column], across[column], down[column] = inside, x - left, y - top
            between_rows += y != top
        first, last = (1, 1) if between_rows == 0 else (0, 3) if is_bicubic else (1, 2)
        for channel in range(channels):
            for line in range(first, last + 1):
                _interpolate_across(padded[channel, line * row_bytes :], places, across, is_bicubic, words, lines[line])
            result, second, third = out[channel, row], lines[1], lines[min(2, last)]
            if first == 0:
                for column in range(uint64(columns)):
                    second[column] = _cubic(
                        lines[0, column], second[column], third[column], lines[3, column], down[column]
                    )
                third = second
            for column in range(uint64(columns)):
                value = second[column] + (third[column] - second[column]) * down[column]
                level = uint8(int32(smaller(larger(value, 0.0), 255.0)))
                result[column] = level if is_inside[column] else result[column]
