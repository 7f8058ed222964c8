"""Undoes the filters of a PNG's rows. Each row is a byte that names its filter, and then differences from a guess."""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import BYTES, int32, int64, kernel, step, uint8, uint64

Bytes = NDArray[np.uint8]

_NONE, _LEFT, _ABOVE, _AVERAGE, _PAETH = range(5)


@step
def _paeth(left: int, above: int, corner: int) -> int:
    """Return the neighbour that is nearest to `left + above - corner`, in a form that needs no jumps."""
    low, high, threshold = min(left, above), max(left, above), 3 * corner - left - above
    return high if threshold <= low else low if threshold >= high else corner


@kernel(numba.boolean(BYTES, int64, uint8[:, ::1]))
def unfilter(filtered: Bytes, pixel_bytes: int, out: Bytes) -> bool:
    """Say whether all filters are known. `out` has a margin of zeros: a row above, and a pixel to the left."""
    length = out.shape[1] - pixel_bytes
    if pixel_bytes < 1 or length < 1 or (len(out) - 1) * (1 + length) > len(filtered):  # bounds every index
        return False
    for row in range(len(out) - 1):
        kind, differences = filtered[row * (1 + length)], filtered[row * (1 + length) + 1 :]
        corners, aboves = out[row], out[row, pixel_bytes:]
        lefts, values = out[row + 1], out[row + 1, pixel_bytes:]
        if kind > _PAETH:
            return False
        if kind in (_NONE, _ABOVE):
            for at in range(uint64(length)):
                values[at] = differences[at] + (aboves[at] if kind == _ABOVE else uint8(0))
        elif kind == _PAETH:
            for at in range(uint64(length)):
                values[at] = differences[at] + _paeth(int32(lefts[at]), int32(aboves[at]), int32(corners[at]))
        else:
            for at in range(uint64(length)):
                values[at] = differences[at] + (lefts[at] if kind == _LEFT else (lefts[at] + aboves[at]) >> 1)
    return True
