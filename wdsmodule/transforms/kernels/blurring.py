"""The two blurs, on planes of pixels."""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import PLANES, float32, int32, kernel, multiply_add, step, uint8, uint64

Planes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@step
def _sum_of_three(row: Planes, left: int) -> int:
    return np.add(np.add(int32(row[uint64(left)]), int32(row[uint64(left + 1)])), int32(row[uint64(left + 2)]))


@kernel(numba.void(PLANES, uint8[:, :, ::1]))
def smooth(planes: Planes, out: Planes) -> None:
    """Pillow's smoothing over 3 x 3 pixels. The border of `out` is left as it is."""
    if out.shape != planes.shape:
        return
    channels, height, width = planes.shape
    for channel in range(channels):
        for row in range(1, height - 1):
            above, middle, below = planes[channel, row - 1], planes[channel, row], planes[channel, row + 1]
            result = out[channel, row]
            for left in range(width - 2):
                around = np.add(
                    np.add(_sum_of_three(above, left), _sum_of_three(middle, left)), _sum_of_three(below, left)
                )
                total = float32(around) + float32(4) * float32(middle[uint64(left + 1)])
                result[uint64(left + 1)] = int32((total + float32(6.5)) * float32(1 / 13))


@step
def _reflected(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - abs(index))


@kernel(numba.boolean(PLANES, float32[::1], float32[::1], float32[:, ::1], uint8[:, :, ::1]))
def blur(planes: Planes, down: Floats, across: Floats, room: Floats, out: Planes) -> bool:
    """Convolve with even weights, given from the middle outwards. Say whether the image is large enough to reflect."""
    channels, height, width = planes.shape
    reach = len(across) - 1
    if out.shape != planes.shape or room.shape != (2, width + 2 * reach):
        return False
    if not 0 <= reach < width or not 0 < len(down) <= height:  # bounds what is reflected
        return False
    padded, line, sums = room[0], room[0, reach:], room[1]
    for channel in range(channels):
        for row in range(height):
            middle, weight = planes[channel, row], down[0]
            for at in range(uint64(width)):
                line[at] = float32(middle[at]) * weight
            for distance in range(1, len(down)):
                above = planes[channel, _reflected(row - distance, height)]
                below, weight = planes[channel, _reflected(row + distance, height)], down[distance]
                for at in range(uint64(width)):
                    line[at] = multiply_add(float32(np.add(int32(above[at]), int32(below[at]))), weight, line[at])
            for distance in range(1, reach + 1):
                padded[reach - distance], line[width - 1 + distance] = line[distance], line[width - 1 - distance]
            weight = across[0]
            for at in range(uint64(width)):
                sums[at] = multiply_add(line[at], weight, float32(0.5))
            for distance in range(1, reach + 1):
                left, right, weight = padded[reach - distance :], padded[reach + distance :], across[distance]
                for at in range(uint64(width)):
                    sums[at] = multiply_add(left[at] + right[at], weight, sums[at])
            result = out[channel, row]
            for at in range(uint64(width)):
                result[at] = int32(sums[at])
    return True
