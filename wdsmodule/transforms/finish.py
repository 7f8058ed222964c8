"""The last steps of a batch, on the device that will use it: to float, normalise, erase, mix."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.transforms.decode import Box
from wdsmodule.transforms.recipes import Recipe

_CACHE_FRIENDLY_VALUES = 1 << 16
_SPARE_BUFFERS = 3


@dataclass(frozen=True, slots=True)
class Erasure:
    row: int
    box: Box
    seed: int


class FloatBuffers:
    """Reuses a batch's memory, but only once no tensor refers to it: fresh pages cost more than the conversion."""

    def __init__(self) -> None:
        self._spare: list[NDArray[np.float32]] = []

    def take(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """The result must reach the user through `torch.from_numpy` alone, which keeps this very object alive."""
        size = math.prod(shape)
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < size:
            memory = torch.empty(size, dtype=torch.float32, device="cpu").numpy()
        view = memory[:size].reshape(shape)
        weakref.finalize(view, self._give_back, memory).atexit = False
        return view

    def _give_back(self, memory: NDArray[np.float32]) -> None:
        if len(self._spare) < _SPARE_BUFFERS:
            self._spare.append(memory)


def _coefficients(recipe: Recipe | None) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    mean, std = np.array([recipe.mean, recipe.std] if recipe else [[0.0], [1.0]]).reshape(2, -1, 1, 1)
    return (255 * std).astype(np.float32), (mean / std).astype(np.float32)


def float_on_cpu(pixels: NDArray[np.uint8], recipe: Recipe | None, buffers: FloatBuffers) -> torch.Tensor:
    """Uses numpy, because torch would wake a thread pool that then spins on the workers' cores."""
    divisor, offset = _coefficients(recipe)
    images = buffers.take(pixels.shape)
    step, shifted = max(1, _CACHE_FRIENDLY_VALUES // pixels[0].size), offset.any()
    for start in range(0, len(pixels), step):
        piece = images[start : start + step]
        piece[...] = pixels[start : start + step]
        piece /= divisor
        if shifted:
            piece -= offset
    return torch.from_numpy(images)


def float_on_device(pixels: NDArray[np.uint8], recipe: Recipe | None, device: torch.device) -> torch.Tensor:
    """Moves the uint8 values, a quarter of the bytes, and converts them there."""
    divisor, offset = (to_device(torch.from_numpy(values), device) for values in _coefficients(recipe))
    return to_device(torch.from_numpy(pixels), device).float().div_(divisor).sub_(offset)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """When this returns, the memory of `tensor` is free to be written again."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)  # torch keeps the pinned copy until it has been sent


def erase(images: torch.Tensor, erasures: Sequence[Erasure], recipe: Recipe) -> None:
    for erasure in erasures:
        box = erasure.box
        patch = images[erasure.row, :, box.top : box.top + box.height, box.left : box.left + box.width]
        if recipe.erasing_value == "zero":
            values = np.zeros(patch.shape, np.float32)
        else:  # drawn on the CPU, so that the pixels do not depend on the hardware
            values = np.random.default_rng(erasure.seed).standard_normal(patch.shape, np.float32)
        if patch.device.type == "cpu":
            patch.numpy()[...] = values
        else:
            patch.copy_(to_device(torch.from_numpy(values), patch.device))


def mix(
    images: torch.Tensor, labels: torch.Tensor, recipe: Recipe, num_classes: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply mixup or cutmix to a batch in place, and return it with its soft targets."""
    rng = Random(seed)

    def partners(batch: torch.Tensor) -> torch.Tensor:
        return batch.roll(1, 0) if recipe.mix_partner == "previous" else batch.flip(0)

    cut = recipe.cutmix_alpha > 0 and (recipe.mixup_alpha == 0 or rng.random() < 0.5)
    alpha = recipe.cutmix_alpha if cut else recipe.mixup_alpha
    own = rng.betavariate(alpha, alpha)
    if cut:
        spans = []
        for side in images.shape[-2:]:
            centre, reach = int(rng.random() * side), int(0.5 * math.sqrt(1 - own) * side)
            spans.append(slice(max(centre - reach, 0), min(centre + reach, side)))
        patch = images[..., spans[0], spans[1]]
        patch.copy_(partners(patch))
        own = 1 - patch.numel() / images.numel()
    else:
        images.lerp_(partners(images), 1 - own)
    floor = recipe.label_smoothing / num_classes
    targets = torch.full((len(labels), num_classes), floor, dtype=torch.float32, device=images.device)
    targets.scatter_(1, to_device(labels, images.device)[:, None], 1 - recipe.label_smoothing + floor)
    return images, targets.lerp_(partners(targets), 1 - own)
