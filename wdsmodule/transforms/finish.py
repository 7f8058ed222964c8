"""The last steps of a batch: convert to float, normalise, erase and mix.

Pixels travel as uint8, a quarter of the bytes. A worker draws everything random about these steps, and they are
applied where the model runs, so the result does not depend on the hardware.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms.compiled import kernels

Floats = NDArray[np.float32]

_Partner = Literal["previous", "opposite"]


@dataclass(frozen=True)
class Normalisation:
    """What is subtracted from values in [0, 1], and what the result is divided by. One value serves all channels."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def is_like(self, other: Normalisation | None) -> bool:
        if other is None or len({len(self.mean), len(other.mean)} - {1}) > 1:
            return False
        return bool(np.allclose(self.mean, other.mean, atol=1e-4) and np.allclose(self.std, other.std, atol=1e-4))

    def coefficients(self) -> Floats:
        """Return a divisor and an offset for each channel, such that a value is `pixel / divisor - offset`."""
        mean, std = np.array([self.mean, self.std]).reshape(2, -1, 1, 1)
        return np.array([255 * std, mean / std], np.float32)

    def apply_on_host(self, pixels: NDArray[np.uint8], images: Floats) -> None:
        divisor, offset = self.coefficients()
        planes = math.prod(pixels.shape[:2]), math.prod(pixels.shape[2:])
        source = np.ascontiguousarray(pixels).reshape(planes)
        kernels.normalise(source, divisor.ravel(), offset.ravel(), images.reshape(planes))


class Patch(NamedTuple):
    """What replaces a box of a normalised image."""

    box: Box
    values: Floats  # with the channels first


class Pending(NamedTuple):
    """What remains to be done to one image of channels-first uint8."""

    normalisation: Normalisation
    patches: Sequence[Patch] = ()

    def finished(self, planes: NDArray[np.uint8]) -> Floats:
        image = np.empty(planes.shape, np.float32)
        self.normalisation.apply_on_host(planes[None], image)
        for box, values in self.patches:
            image[:, box.rows, box.columns] = values
        return image


PixelColumns = dict[str, Pending]


@dataclass
class Finishing:
    """What remains to be done to a batch of uint8 pixels."""

    normalisation: Normalisation = field(default_factory=Normalisation)
    erased: list[tuple[int, Box]] = field(default_factory=list)  # rows and boxes, whose values travel as "noise"
    mixing: Mixing | None = None

    dtype = torch.float32  # of the result

    @classmethod
    def of(cls, rows: Sequence[Pending]) -> tuple[Finishing, list[Floats]]:
        """Also return the values of the erased boxes, in turn."""
        patches = [(row, patch) for row, pending in enumerate(rows) for patch in pending.patches]
        erased = [(row, patch.box) for row, patch in patches]
        values = [patch.values for _, patch in patches]
        return cls(rows[0].normalisation, erased), values if any(map(np.any, values)) else []

    def apply_on_host(self, pixels: NDArray[np.uint8], noise: Floats | None, images: Floats) -> None:
        """Write the result to `images`. Torch would wake a thread pool that then spins on the workers' cores."""
        self.normalisation.apply_on_host(pixels, images)
        for place, values in self._erased(noise, images.shape[1]):
            images[place] = values
        if self.mixing is not None:
            self.mixing.apply_on_host(images)

    def apply_on_device(
        self, pixels: torch.Tensor, noise: torch.Tensor | None, coefficients: torch.Tensor
    ) -> torch.Tensor:
        """All three tensors are on the device already, so nothing here waits for it."""
        divisor, offset = coefficients
        images = torch.div(pixels, divisor).sub_(offset)
        for place, values in self._erased(noise, images.shape[1]):
            images[place] = values
        if self.mixing is not None:
            self.mixing.apply_on_device(images)
        return images

    def _erased(self, noise: Any, channels: int) -> Iterator[tuple[tuple[int, slice, slice, slice], Any]]:
        """Yield the index of each erased box in the batch, and the values to put there. Without noise, those are 0."""
        start = 0
        for row, box in self.erased:
            stop = start + channels * box.height * box.width
            values = 0.0 if noise is None else noise[start:stop].reshape(channels, box.height, box.width)
            yield (row, slice(None), box.rows, box.columns), values
            start = stop


class Widening:
    """What remains to be done to a batch of masks, which travel in the narrow type of their files."""

    dtype = torch.int64
    mixing = None

    def apply_on_host(self, masks: NDArray[Any], noise: Floats | None, out: NDArray[Any]) -> None:
        out[...] = masks


@dataclass(frozen=True)
class Mixing:
    """How one batch is mixed."""

    partner: _Partner
    partner_share: float
    box: Box | None  # what cutmix takes from the partner; None for mixup
    columns: Mapping[str, int]  # those that are mixed too, each with its number of classes, or 0 unless it holds labels
    label_smoothing: float

    def _partner_rows(self, rows: int) -> NDArray[np.intp]:
        numbers = np.arange(rows)
        return np.roll(numbers, 1) if self.partner == "previous" else numbers[::-1]

    def apply_on_host(self, images: NDArray[np.float32]) -> None:
        partner_rows = self._partner_rows(len(images))
        if self.box is not None:
            patches = images[..., self.box.rows, self.box.columns]
            patches[...] = patches[partner_rows]
            return
        # One image at a time, so that the three passes over it find it in the CPU's cache.
        for image, partner in zip(images, images[partner_rows], strict=True):
            partner -= image
            partner *= np.float32(self.partner_share)
            image += partner

    def apply_on_device(self, images: torch.Tensor) -> None:
        if self.box is not None:
            patches = images[..., self.box.rows, self.box.columns]
            patches.copy_(self._partners(patches))
        else:
            images.lerp_(self._partners(images), self.partner_share)

    def _partners(self, images: torch.Tensor) -> torch.Tensor:
        return images.roll(1, 0) if self.partner == "previous" else images.flip(0)

    def mixed_columns(self, columns: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """Return the labels and values among a batch's columns as they are mixed, and with whom and how much."""
        partners = self._partner_rows(rows)
        mixed = {
            name: self._soft_targets(values, partners, classes) if classes else self._blended(values, partners)
            for name, classes in self.columns.items()
            if (values := np.asarray(columns.get(name, ()))).size
        }
        return mixed | {"mix_partner": partners.copy(), "mix_share": np.full(rows, self.partner_share, np.float32)}

    def _blended(self, values: NDArray[Any], partners: NDArray[np.intp]) -> Floats:
        return ((1 - self.partner_share) * values + self.partner_share * values[partners]).astype(np.float32)

    def _soft_targets(self, labels: NDArray[np.int64], partners: NDArray[np.intp], classes: int) -> Floats:
        rows, unsmoothed = np.arange(len(labels)), 1 - self.label_smoothing
        targets = np.full((len(labels), classes), self.label_smoothing / classes, np.float32)
        targets[rows, labels] += unsmoothed * (1 - self.partner_share)
        targets[rows, labels[partners]] += unsmoothed * self.partner_share
        return targets


def draw_mix(mixup_alpha: float, cutmix_alpha: float, shape: Shape, rng: Random) -> tuple[float, Box | None]:
    """Return the partner's share and, for cutmix, its box. With both alphas set, each is chosen half the time."""
    cuts = cutmix_alpha > 0 and (mixup_alpha == 0 or rng.random() < 0.5)
    alpha = cutmix_alpha if cuts else mixup_alpha
    partner_share = 1 - rng.betavariate(alpha, alpha)
    if not cuts:
        return partner_share, None
    top, height = _draw_span(shape[0], partner_share, rng)
    left, width = _draw_span(shape[1], partner_share, rng)
    return height * width / (shape[0] * shape[1]), Box(top, left, height, width)


def _draw_span(side: int, area_share: float, rng: Random) -> tuple[int, int]:
    """Return the start and length of one side of a cutmix box, which the image's edge may cut short."""
    centre = int(rng.random() * side)
    reach = int(0.5 * math.sqrt(area_share) * side)
    start = max(centre - reach, 0)
    return start, min(centre + reach, side) - start
