"""`recipe: timm:NAME`: the preprocessing that timm records for one of its models."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from wdsmodule.errors import ConfigError, required
from wdsmodule.sample import Shape
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.recipes import TorchvisionV1Recipe

PREFIX = "timm:"


@dataclass(frozen=True, kw_only=True)
class TimmRecipe(TorchvisionV1Recipe):
    """Trains with a random resized crop and a flip, and evaluates as timm does."""

    size: int
    crop_share: float
    squashes: bool  # both sides are resized to one length before the crop

    @property
    def crop_sizes(self) -> tuple[int, int, int]:
        return self.size, self.resize_size_for(self.size), self.size

    def resize_size_for(self, crop_size: int) -> int:
        return math.floor(crop_size / self.crop_share)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        if self.squashes:
            return self._centred((short_side * shape[0] // min(shape), short_side * shape[1] // min(shape)), shape)
        return super().centre_view(size, shape, short_side)


@cache
def timm_recipe(model: str) -> TimmRecipe:
    timm = required("timm", f"The recipe '{PREFIX}{model}'", "timm")
    try:
        record: Any = timm.get_pretrained_cfg(model)
    except RuntimeError:  # the model is known, and its tag is not
        record = None
    if record is None:
        close = difflib.get_close_matches(model, timm.list_pretrained())
        raise ConfigError(
            f"timm has no model {model!r}. Choose one of {close}, or another from `timm.list_pretrained()`."
        )
    channels, height, width = record.input_size
    unsupported = {
        f"an input of {channels} x {height} x {width}": channels != 3 or height != width,
        f"the filter {record.interpolation!r}": record.interpolation not in ("bilinear", "bicubic"),
        "a padded border": record.crop_mode == "border" or record.crop_pct > 1,
    }
    for finding, applies in unsupported.items():
        if applies:
            raise ConfigError(
                f"timm's {model!r} has {finding}, which no recipe makes. Pass what `timm.data.create_transform` "
                "gives as train_transform and val_transform."
            )
    return TimmRecipe(
        size=height,
        crop_share=record.crop_pct,
        squashes=record.crop_mode == "squash",
        interpolation=record.interpolation,
        mean=tuple(record.mean),
        std=tuple(record.std),
    )
