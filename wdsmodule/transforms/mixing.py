"""Mixup and cutmix: each image of a batch takes a share of a partner, and its target the same share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.sample import Box, Shape

Partner = Literal["previous", "opposite"]


@dataclass(frozen=True)
class Mixing:
    """How one batch is mixed."""

    partner: Partner
    partner_share: float
    box: Box | None  # what cutmix takes from the partner; None for mixup
    num_classes: int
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

    def soft_targets(self, labels: NDArray[np.int64]) -> NDArray[np.float32]:
        rows = np.arange(len(labels))
        unsmoothed = 1 - self.label_smoothing
        targets = np.full((len(labels), self.num_classes), self.label_smoothing / self.num_classes, np.float32)
        targets[rows, labels] += unsmoothed * (1 - self.partner_share)
        targets[rows, labels[self._partner_rows(len(labels))]] += unsmoothed * self.partner_share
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
