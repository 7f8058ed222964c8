"""Changes to each pixel's colour, and the conversion to float. An array here has a flat row for each channel."""

import numba
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.kernels.compiling import (
    float32,
    float64,
    int32,
    int64,
    kernel,
    larger,
    multiply_add,
    smaller,
    step,
    uint8,
    uint64,
)

Channels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Colour = tuple[float, float, float]

_CHANNELS = numba.types.Array(uint8, 2, "C", readonly=True)
_OUT = uint8[:, ::1]


@step
def _level(value: float) -> int:
    return int32(smaller(larger(value, float32(0)), float32(255)))


@step
def _colour(channels: Channels, at: int) -> Colour:
    return float32(channels[0, at]), float32(channels[1, at]), float32(channels[2, at])


@kernel(int64(_CHANNELS, numba.boolean, _OUT))
def greys(channels: Channels, as_tensor: bool, out: Channels) -> int:
    """Return their sum. Pillow rounds, and torchvision's operation on tensors rounds down."""
    if len(channels) != 3 or out.shape != (1, channels.shape[1]):
        return 0
    for at in range(uint64(channels.shape[1])):
        red, green, blue = _colour(channels, at)
        if as_tensor:
            grey = multiply_add(blue, float32(0.114), multiply_add(green, float32(0.587), red * float32(0.2989)))
        else:  # whole numbers below 2 ** 24, which float32 holds exactly
            weighted = red * float32(19595) + green * float32(38470) + blue * float32(7471)
            grey = (weighted + float32(32768)) * float32(1 / 65536)
        out[0, at] = int32(grey)
    total = 0
    for at in range(uint64(channels.shape[1])):
        total += out[0, at]
    return total


@kernel(numba.void(_CHANNELS, _CHANNELS, float64, numba.boolean, _OUT))
def blend(channels: Channels, base: Channels, factor: float, as_tensor: bool, out: Channels) -> None:
    """Move each value away from `base`, which has all channels or one, by `factor`."""
    if out.shape != channels.shape or base.shape[1] != channels.shape[1] or len(base) == 0:
        return
    share, rest = float32(factor), float32(1 - factor)
    for channel in range(len(channels)):
        values, bases, result = channels[channel], base[channel % len(base)], out[channel]
        for at in range(uint64(len(values))):
            value, start = float32(values[at]), float32(bases[at])
            blended = multiply_add(start, rest, value * share) if as_tensor else start + share * (value - start)
            result[at] = _level(blended)


@kernel(numba.void(_CHANNELS, float32, float32, float32, _OUT))
def scale_levels(channels: Channels, before: float, factor: float, after: float, out: Channels) -> None:
    """Add `before`, multiply by `factor` and add `after`."""
    if out.shape != channels.shape:
        return
    for channel in range(len(channels)):
        values, result = channels[channel], out[channel]
        for at in range(uint64(len(values))):
            result[at] = _level((float32(values[at]) + before) * factor + after)


@step
def _channel_of_hue(sixths: float, middle: float, top: float, spread: float) -> float:
    """A channel is at its `top` within a sixth of the circle from its `middle`, and falls by `spread` over the next."""
    distance = abs(sixths - middle)
    distance = smaller(distance, float32(6) - distance)
    return top - spread * smaller(larger(distance - float32(1), float32(0)), float32(1))


@kernel(numba.void(_CHANNELS, int32, _OUT))
def turn_hue(channels: Channels, turn: int, out: Channels) -> None:
    """Pillow's way through HSV of 8 bits. Its mix of float and double decides on which side a hue falls."""
    if len(channels) != 3 or out.shape != channels.shape:
        return
    for at in range(uint64(channels.shape[1])):
        red, green, blue = _colour(channels, at)
        top = larger(red, larger(green, blue))
        spread = top - smaller(red, smaller(green, blue))
        is_red, is_green = red == top, green == top
        before = blue if is_red else red if is_green else green
        after = green if is_red else blue if is_green else red
        middle = float32(0) if is_red else float32(2) if is_green else float32(4)
        divisor = larger(spread, float32(1))
        sixths = float32(float64(middle) + float64((top - before) / divisor) - float64((top - after) / divisor))
        circles = float64(sixths) * (1 / 6) + 1
        hue = int32(float64(float32(circles - np.floor(circles))) * 255)
        saturation = np.floor(float32(255) * spread / larger(top, float32(1)))

        sixths = float32(np.bitwise_and(np.add(hue, turn), int32(255))) * float32(6 / 255)
        spread, rounded_top = top * saturation * float32(1 / 255), top + float32(0.5)
        out[0, at] = int32(_channel_of_hue(sixths, float32(0), rounded_top, spread))
        out[1, at] = int32(_channel_of_hue(sixths, float32(2), rounded_top, spread))
        out[2, at] = int32(_channel_of_hue(sixths, float32(4), rounded_top, spread))


@kernel(numba.void(_CHANNELS, float32, _OUT))
def turn_hue_of_tensor(channels: Channels, circles: float, out: Channels) -> None:
    """torchvision's way for tensors, through HSV in floats. It scales back to bytes by nearly 256."""
    if len(channels) != 3 or out.shape != channels.shape:
        return
    for at in range(uint64(channels.shape[1])):
        red, green, blue = _colour(channels, at)
        top = larger(red, larger(green, blue))
        spread = top - smaller(red, smaller(green, blue))
        is_red, is_green = red == top, green == top
        lean = green - blue if is_red else blue - red if is_green else red - green
        middle = float32(0) if is_red else float32(2) if is_green else float32(4)
        sixths = middle + lean / larger(spread, float32(1)) + float32(6) * circles
        sixths -= float32(6) * np.floor(sixths * float32(1 / 6))
        top, spread = top * float32(255.999 / 255), spread * float32(255.999 / 255)
        out[0, at] = _level(_channel_of_hue(sixths, float32(0), top, spread))
        out[1, at] = _level(_channel_of_hue(sixths, float32(2), top, spread))
        out[2, at] = _level(_channel_of_hue(sixths, float32(4), top, spread))


@kernel(numba.void(_CHANNELS, _CHANNELS, _OUT))
def look_up(channels: Channels, tables: Channels, out: Channels) -> None:
    """Map each channel through its own table of 256 values."""
    if tables.shape != (len(channels), 256) or out.shape != channels.shape:
        return
    for channel in range(len(channels)):
        values, table, result = channels[channel], tables[channel], out[channel]
        for at in range(uint64(len(values))):
            result[at] = table[values[at]]


@kernel(numba.void(_CHANNELS, int64[:, ::1]))
def count_levels(channels: Channels, counts: NDArray[np.int64]) -> None:
    if counts.shape != (len(channels), 256):
        return
    for at in range(uint64(channels.shape[1])):  # the channels in turn, so that a flat area does not wait on one count
        for channel in range(uint64(len(channels))):
            counts[channel, channels[channel, at]] += 1


@kernel(numba.void(_CHANNELS, float32[::1], float32[::1], float32[:, ::1]))
def normalise(channels: Channels, divisors: Floats, offsets: Floats, out: Floats) -> None:
    """`channels` holds those of all images of a batch."""
    if channels.shape != out.shape or not 0 < len(divisors) == len(offsets):
        return
    for channel in range(len(channels)):
        divisor, offset = divisors[channel % len(divisors)], offsets[channel % len(offsets)]
        values, result = channels[channel], out[channel]
        for at in range(uint64(len(values))):
            result[at] = float32(values[at]) / divisor - offset
