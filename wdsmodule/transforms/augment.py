"""The operations of the automatic augmentations by their names, and the augmentations that recipes draw from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import ConfigError, required
from wdsmodule.sample import Shape
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms import operations
from wdsmodule.transforms.operations import Affine, Fill, Matrix, Operation, Planes
from wdsmodule.transforms.plan import Plan
from wdsmodule.transforms.timm_steps import drawing_twin, why_policy_is_unknown

LEVELS = 31


def _shear(slope: float) -> float:
    """torchvision goes through an angle, whose rounding can move a pixel."""
    return math.tan(math.radians(math.degrees(math.atan(slope))))


# As torchvision means their magnitudes.
_MOVES: dict[str, Callable[[float, Shape], Matrix]] = {
    "ShearX": lambda slope, _: (1, _shear(slope), 0, 0, 1, 0),
    "ShearY": lambda slope, _: (1, 0, 0, _shear(slope), 1, 0),
    "TranslateX": lambda pixels, _: (1, 0, -int(pixels), 0, 1, 0),
    "TranslateY": lambda pixels, _: (1, 0, 0, 0, 1, -int(pixels)),
    "Rotate": operations.rotation,
}
_COLOUR_CHANGES: dict[str, Callable[[float, Planes], Planes]] = {
    "Identity": lambda _, planes: planes,
    "Brightness": lambda change, planes: operations.brightness(planes, 1 + change),
    "Color": lambda change, planes: operations.saturation(planes, 1 + change),
    "Contrast": lambda change, planes: operations.contrast(planes, 1 + change),
    "Sharpness": lambda change, planes: operations.sharpness(planes, 1 + change),
    "Posterize": lambda bits, planes: operations.posterize(planes, int(bits)),
    "Solarize": lambda threshold, planes: operations.solarize(planes, threshold),
    "AutoContrast": lambda _, planes: operations.autocontrast(planes),
    "Equalize": lambda _, planes: operations.equalize(planes),
    "Invert": lambda _, planes: operations.invert(planes),
}

# The magnitudes of TrivialAugmentWide, for a strength from -1 to 1. Their order decides what a seed gives.
TRIVIAL_MAGNITUDES: dict[str, Callable[[float], float]] = {
    "Identity": float,
    **dict.fromkeys(("ShearX", "ShearY"), lambda strength: 0.99 * strength),
    **dict.fromkeys(("TranslateX", "TranslateY"), lambda strength: 32 * strength),
    "Rotate": lambda strength: 135 * strength,
    **dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), lambda strength: 0.99 * strength),
    "Posterize": lambda strength: 8 - round(abs(strength) * 6),
    "Solarize": lambda strength: round(255 * (1 - abs(strength)), 3),
    **dict.fromkeys(("AutoContrast", "Equalize"), float),
}
_TRIVIAL_NAMES = list(TRIVIAL_MAGNITUDES)


def named_operation(name: str, magnitude: float, size: Shape, filter: Any, fill: Fill = (0,)) -> Operation:
    if name in _MOVES:
        return Affine(_MOVES[name](magnitude, size), filter, fill)
    return partial(_COLOUR_CHANGES[name], magnitude)


@dataclass(frozen=True, slots=True)
class Operations:
    """The augmentation that a recipe has drawn."""

    operations: Sequence[Operation]

    def __call__(self, planes: Planes) -> Planes:
        return operations.in_turn(self.operations, planes)

    @property
    def moves(self) -> list[Affine]:
        return [operation for operation in self.operations if isinstance(operation, Affine)]

    def scaled(self, factor: int) -> Operations:
        return Operations([move.scaled(factor) for move in self.moves])

    def moved(self, planes: Planes) -> Planes:
        return operations.in_turn(self.moves, planes)

    def places(self, shape: Shape) -> NDArray[np.int32] | None:
        places = None
        for move in self.moves:
            sources = move.places(*shape)
            places = sources if places is None else np.where(sources < 0, sources, places.take(sources))
        return places


def draw_trivial(rng: Random) -> tuple[str, float]:
    name, level = _TRIVIAL_NAMES[int(rng.random() * len(_TRIVIAL_NAMES))], int(rng.random() * LEVELS)
    return name, level / (LEVELS - 1) * (1 if rng.random() < 0.5 else -1)


def trivial_augmentation(name: str, strength: float, shape: Shape) -> Operations:
    return Operations([named_operation(name, TRIVIAL_MAGNITUDES[name](strength), shape, "bilinear")])


@lru_cache(maxsize=4)
def timm_policy(policy: str, size: int, mean: tuple[float, ...], interpolation: str) -> Callable[[Plan], object]:
    auto_augment = required("timm.data.auto_augment", f"augment={policy!r}", "timm")
    settings = {
        "translate_const": int(size * 0.45),
        "img_mean": tuple(min(255, round(255 * channel)) for channel in mean),
        "interpolation": Image.Resampling[interpolation.upper()],
    }
    transform = auto_augment.rand_augment_transform(policy, settings)
    if reason := why_policy_is_unknown(transform):
        raise ConfigError(f"timm's {policy!r} {reason}, which no recipe has. Pass timm's transform as train_transform.")
    return drawing_twin(transform)


def timm_augmentation(policy: Callable[[Plan], object], shape: Shape, seeds: GlobalSeeds) -> Operations:
    """timm draws from the global generators."""
    seeds.apply()
    policy(plan := Plan.of(shape))
    return Operations(plan.operations)
