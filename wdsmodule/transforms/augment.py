"""TrivialAugmentWide with torchvision's results on PIL images, and RandAugment as timm does it.

The operations take any memory layout, and are fastest on one plane per channel, which a batch needs anyway.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import required
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.geometry import as_image, planes_of
from wdsmodule.transforms.jpeg import Pixels

LEVELS = 31
TRIVIAL_KERNELS = ("affine", "shear", "saturation", "sharpness", "look_up", "sum_of_greys")  # that the operations call
_Operation = Callable[[Pixels, float], Pixels]  # the strength runs from -1 to 1
_VALUES = np.arange(256)


def _rotate(pixels: Pixels, degrees: float) -> Pixels:
    height, width, _ = pixels.shape
    angle = -math.radians(degrees % 360)
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    x, y = width / 2, height / 2
    matrix = cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y
    return _on_planes(kernels.affine, pixels, matrix)


def _on_planes(kernel: Callable[..., Pixels], pixels: Pixels, setting: object) -> Pixels:
    return kernel(planes_of(pixels), setting).transpose(1, 2, 0)


def _looked_up(pixels: Pixels, table_for: Callable[[Pixels], NDArray[np.number]]) -> Pixels:
    """Map each channel through the table of 256 values that `table_for` makes from it."""
    planes = planes_of(pixels)
    tables = np.array([table_for(plane) for plane in planes]).clip(0, 255).astype(np.uint8)
    return kernels.look_up(planes, tables).transpose(1, 2, 0)


def _away_from(grey: int, pixels: Pixels, strength: float) -> Pixels:
    table = grey + (_VALUES - grey).astype(np.float32) * np.float32(1 + 0.99 * strength)
    return _looked_up(pixels, lambda _: table)


def _contrast(pixels: Pixels, strength: float) -> Pixels:
    mean_grey = kernels.sum_of_greys(planes_of(pixels)) / math.prod(pixels.shape[:2])
    return _away_from(int(mean_grey + 0.5), pixels, strength)


def _stretching(plane: Pixels) -> NDArray[np.number]:
    low, high = int(plane.min()), int(plane.max())
    scale = 255 / max(1, high - low)
    return _VALUES * scale - low * scale if high > low else _VALUES


def _equalizing(plane: Pixels) -> NDArray[np.number]:
    counts = np.array(Image.fromarray(plane).histogram())
    step = (plane.size - counts[plane.max()]) // 255
    return (step // 2 + counts.cumsum() - counts) // step if step else _VALUES


def _translate(pixels: Pixels, shift: int, axis: int) -> Pixels:
    moved = np.zeros_like(pixels)
    source, target = pixels.swapaxes(0, axis), moved.swapaxes(0, axis)
    if (kept := len(source) - abs(shift)) > 0:
        target[max(shift, 0) :][:kept] = source[max(-shift, 0) :][:kept]
    return moved


def _posterize(pixels: Pixels, strength: float) -> Pixels:
    return pixels & np.uint8(0xFF << round(abs(strength) * 6) & 0xFF)


def _solarize(pixels: Pixels, strength: float) -> Pixels:
    threshold = int(np.ceil(round(255 * (1 - abs(strength)), 3)))
    return pixels ^ np.negative((pixels >= threshold).view(np.uint8))


OPERATIONS: dict[str, _Operation] = {
    "Identity": lambda pixels, _: pixels,
    "ShearX": lambda pixels, s: _on_planes(kernels.shear, pixels, 0.99 * s),
    "ShearY": lambda pixels, s: _on_planes(kernels.shear, pixels.swapaxes(0, 1), 0.99 * s).swapaxes(0, 1),
    "TranslateX": lambda pixels, s: _translate(pixels, int(32 * s), axis=1),
    "TranslateY": lambda pixels, s: _translate(pixels, int(32 * s), axis=0),
    "Rotate": lambda pixels, s: _rotate(pixels, 135 * s),
    "Brightness": lambda pixels, s: _away_from(0, pixels, s),
    "Color": lambda pixels, s: _on_planes(kernels.saturation, pixels, 1 + 0.99 * s),
    "Contrast": _contrast,
    "Sharpness": lambda pixels, s: _on_planes(kernels.sharpness, pixels, 1 + 0.99 * s),
    "Posterize": _posterize,
    "Solarize": _solarize,
    "AutoContrast": lambda pixels, _: _looked_up(pixels, _stretching),
    "Equalize": lambda pixels, _: _looked_up(pixels, _equalizing),
}
_NAMES = list(OPERATIONS)


def _affine(image: Image.Image, *coefficients: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.NEAREST)


_MOVES_OF_PLACES: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "ShearX": lambda image, s: _affine(image, 1, 0.99 * s, 0, 0, 1, 0),
    "ShearY": lambda image, s: _affine(image, 1, 0, 0, 0.99 * s, 1, 0),
    "TranslateX": lambda image, s: _affine(image, 1, 0, -int(32 * s), 0, 1, 0),
    "TranslateY": lambda image, s: _affine(image, 1, 0, 0, 0, 1, -int(32 * s)),
    "Rotate": lambda image, s: image.rotate(135 * s, Image.Resampling.NEAREST),
}


def draw_trivial(rng: Random) -> tuple[str, float]:
    name, level = _NAMES[int(rng.random() * len(_NAMES))], int(rng.random() * LEVELS)
    return name, level / (LEVELS - 1) * (1 if rng.random() < 0.5 else -1)


@dataclass(frozen=True, slots=True)
class TrivialAugmentation:
    operation: str
    strength: float

    def __call__(self, pixels: Pixels) -> Pixels:
        planar = planes_of(pixels).transpose(1, 2, 0)
        return OPERATIONS[self.operation](planar, self.strength)

    def moved(self, pixels: Pixels) -> Pixels:
        return self(pixels) if self.operation in _MOVES_OF_PLACES else pixels

    def moved_places(self, places: NDArray[np.int32]) -> NDArray[np.int32]:
        if self.operation not in _MOVES_OF_PLACES:
            return places
        return np.asarray(_MOVES_OF_PLACES[self.operation](Image.fromarray(places), self.strength))


@lru_cache(maxsize=4)
def timm_policy(
    policy: str, size: int, mean: tuple[float, ...], interpolation: str
) -> Callable[[Image.Image], Image.Image]:
    auto_augment = required("timm.data.auto_augment", f"augment={policy!r}", "timm")
    settings = {
        "translate_const": int(size * 0.45),
        "img_mean": tuple(min(255, round(255 * channel)) for channel in mean),
        "interpolation": Image.Resampling[interpolation.upper()],
    }
    return auto_augment.rand_augment_transform(policy, settings)


@dataclass(frozen=True)
class RandAugmentation:
    """timm draws from the global generators, so their seeds stand for its choices."""

    policy: Callable[[Image.Image], Image.Image]
    seeds: GlobalSeeds

    def __call__(self, pixels: Pixels) -> Pixels:
        self.seeds.apply()
        return np.asarray(self.policy(as_image(pixels)))

    def moved(self, pixels: Pixels) -> Pixels:
        self.seeds.apply()
        return np.asarray(_moves_only(self.policy, nearest=False)(Image.fromarray(pixels)))

    def moved_places(self, places: NDArray[np.int32]) -> NDArray[np.int32]:
        self.seeds.apply()
        return np.asarray(_moves_only(self.policy, nearest=True)(Image.fromarray(places)))


@lru_cache(maxsize=8)
def _moves_only(policy: Any, *, nearest: bool) -> Callable[[Image.Image], Image.Image]:
    """Return a twin of `policy` that makes the same draws, and whose colour operations do nothing."""
    twin = copy.deepcopy(policy)
    for operation in twin.ops:
        if not operation.name.startswith(("Rotate", "Shear", "Translate")):
            operation.aug_fn = lambda image, *_, **__: image
        elif nearest:
            operation.kwargs = {"fillcolor": 0, "resample": Image.Resampling.NEAREST}
    return twin
