"""RandAugment, as timm does it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import required
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.geometry import as_image
from wdsmodule.transforms.jpeg import Pixels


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
