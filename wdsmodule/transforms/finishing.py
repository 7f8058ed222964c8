"""The last steps of a batch: convert to float, normalise, erase and mix.

Pixels travel as uint8, a quarter of the bytes. A worker draws everything random about these steps, and they are
applied where the model runs, so the result does not depend on the hardware.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.mixing import Mixing
from wdsmodule.transforms.views import Erasure

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Normalisation:
    """What is subtracted from values in [0, 1], and what the result is divided by. One value serves all channels."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def coefficients(self) -> Floats:
        """Return a divisor and an offset for each channel, such that a value is `pixel / divisor - offset`."""
        mean, std = np.array([self.mean, self.std]).reshape(2, -1, 1, 1)
        return np.array([255 * std, mean / std], np.float32)

    def apply_on_host(self, pixels: NDArray[np.uint8], images: Floats) -> None:
        divisor, offset = self.coefficients()
        planes = math.prod(pixels.shape[:2]), math.prod(pixels.shape[2:])
        source = np.ascontiguousarray(pixels).reshape(planes)
        kernels.normalise(source, divisor.ravel(), offset.ravel(), images.reshape(planes))


PixelColumns = dict[str, Normalisation]  # those that hold channels-first uint8, with what is still to be done to each


@dataclass
class Finishing:
    """What remains to be done to a batch of uint8 pixels."""

    normalisation: Normalisation = field(default_factory=Normalisation)
    erasures: dict[int, Erasure] = field(default_factory=dict)  # by row
    erases_with_noise: bool = False
    mixing: Mixing | None = None

    @property
    def noise_size(self) -> int:
        return sum(erasure.size for erasure in self.erasures.values()) if self.erases_with_noise else 0

    def draw_noise(self, noise: Floats) -> None:
        """Fill `noise` with the values of all erased boxes, one box after the other."""
        start = 0
        for erasure in self.erasures.values():
            generator = np.random.default_rng(erasure.seed)
            generator.standard_normal(dtype=np.float32, out=noise[start : start + erasure.size])
            start += erasure.size

    def apply_on_host(self, pixels: NDArray[np.uint8], noise: Floats | None, images: Floats) -> None:
        """Write the result to `images`. Torch would wake a thread pool that then spins on the workers' cores."""
        self.normalisation.apply_on_host(pixels, images)
        for place, values in self._erased(noise):
            images[place] = values
        if self.mixing is not None:
            self.mixing.apply_on_host(images)

    def apply_on_device(
        self, pixels: torch.Tensor, noise: torch.Tensor | None, coefficients: torch.Tensor
    ) -> torch.Tensor:
        """All three tensors are on the device already, so nothing here waits for it."""
        divisor, offset = coefficients
        images = torch.div(pixels, divisor).sub_(offset)
        for place, values in self._erased(noise):
            images[place] = values
        if self.mixing is not None:
            self.mixing.apply_on_device(images)
        return images

    def _erased(self, noise: Any) -> Iterator[tuple[tuple[int, slice, slice, slice], Any]]:
        """Yield the index of each erased box in the batch, and the values to put there."""
        start = 0
        for row, erasure in self.erasures.items():
            values = 0.0 if noise is None else noise[start : start + erasure.size].reshape(erasure.shape)
            yield (row, slice(None), erasure.box.rows, erasure.box.columns), values
            start += erasure.size
