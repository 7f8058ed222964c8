"""TrivialAugmentWide: one of fourteen operations, at one of 31 strengths, with torchvision's results on PIL images."""

from __future__ import annotations

from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from wdsmodule.transforms.jpeg import Pixels

LEVELS = 31
Operation = Callable[[Pixels, float], Pixels]  # the strength runs from -1 to 1


def _with_pillow(operation: Callable[[Image.Image, float], Image.Image]) -> Operation:
    return lambda pixels, strength: np.asarray(operation(Image.fromarray(pixels), strength))


def _affine(image: Image.Image, matrix: tuple[float, ...]) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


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


def _sharpness(pixels: Pixels, strength: float) -> Pixels:
    """Blend with Pillow's 3 x 3 smoothing, which leaves the border alone; its general filter is five times slower."""
    wide = pixels.astype(np.int16)
    rows = wide[:-2] + wide[1:-1] + wide[2:]
    centre = wide[1:-1, 1:-1]
    smooth = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * centre + 6) // 13
    blended = smooth + (centre - smooth) * np.float32(1 + 0.99 * strength)
    result = pixels.copy()
    result[1:-1, 1:-1] = blended.clip(0, 255, out=blended)
    return result


OPERATIONS: dict[str, Operation] = {
    "Identity": lambda pixels, _: pixels,
    "ShearX": _with_pillow(lambda image, s: _affine(image, (1, 0.99 * s, 0, 0, 1, 0))),
    "ShearY": _with_pillow(lambda image, s: _affine(image, (1, 0, 0, 0.99 * s, 1, 0))),
    "TranslateX": lambda pixels, s: _translate(pixels, int(32 * s), axis=1),
    "TranslateY": lambda pixels, s: _translate(pixels, int(32 * s), axis=0),
    "Rotate": _with_pillow(lambda image, s: image.rotate(135 * s, Image.Resampling.BILINEAR)),
    "Brightness": _with_pillow(lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.99 * s)),
    "Color": _with_pillow(lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.99 * s)),
    "Contrast": _with_pillow(lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.99 * s)),
    "Sharpness": _sharpness,
    "Posterize": _posterize,
    "Solarize": _solarize,
    "AutoContrast": _with_pillow(lambda image, _: ImageOps.autocontrast(image)),
    "Equalize": _with_pillow(lambda image, _: ImageOps.equalize(image)),
}
_NAMES = list(OPERATIONS)


def draw(rng: Random) -> tuple[str, float]:
    name, level = _NAMES[int(rng.random() * len(_NAMES))], int(rng.random() * LEVELS)
    return name, level / (LEVELS - 1) * (1 if rng.random() < 0.5 else -1)


def trivial_augment(pixels: Pixels, rng: Random) -> Pixels:
    name, strength = draw(rng)
    if not pixels.flags.c_contiguous:  # flipped: numpy copies a channel at a time far faster than three-byte pixels
        pixels = np.stack([pixels[..., channel] for channel in range(3)], axis=-1)
    return OPERATIONS[name](pixels, strength)
