"""RandAugment, as timm does it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from wdsmodule.errors import ConfigError
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.seeding import GlobalSeeds


@lru_cache(maxsize=4)
def timm_policy(
    policy: str, size: int, mean: tuple[float, ...], interpolation: str
) -> Callable[[Image.Image], Image.Image]:
    try:
        from timm.data.auto_augment import rand_augment_transform
    except ImportError:
        raise ConfigError(
            f"augment={policy!r} needs timm. Run `pip install timm` (the extra wdsmodule[timm])."
        ) from None
    settings = {
        "translate_const": int(size * 0.45),
        "img_mean": tuple(min(255, round(255 * channel)) for channel in mean),
        "interpolation": Image.Resampling[interpolation.upper()],
    }
    return rand_augment_transform(policy, settings)


@dataclass(frozen=True)
class RandAugmentation:
    """timm draws from the global generators, so their seeds stand for its choices."""

    policy: Callable[[Image.Image], Image.Image]
    seeds: GlobalSeeds

    def __call__(self, pixels: Pixels) -> Pixels:
        self.seeds.apply()
        return np.asarray(self.policy(Image.fromarray(pixels)))
