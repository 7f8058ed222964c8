"""A torchvision pipeline's last steps, which make floats, normalise and erase. The batch's finishing does them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from wdsmodule.sample import Box
from wdsmodule.transforms import timm_steps
from wdsmodule.transforms.finish import Normalisation, Patch
from wdsmodule.transforms.known_steps import blank_image, filter_name, happens, is_v2, library_name
from wdsmodule.transforms.user_pipeline import SCALING, normalisation_of

TO_UINT8_TENSOR = ("ToImage", "PILToTensor", "timm.MaybePILToTensor")
TO_FLOAT_TENSOR = ("ToTensor", "timm.MaybeToTensor")
_SCALINGS = (*TO_FLOAT_TENSOR, "ToDtype", "ConvertImageDtype")
_RESIZES = ("Resize", "RandomResizedCrop")
_ERASERS = ("RandomErasing", "timm.RandomErasing")


@dataclass(frozen=True)
class Ending:
    steps: Sequence[Any]
    normalisation: Normalisation
    erasers_before: Sequence[Any]  # whose values are still to be normalised
    erasers_after: Sequence[Any]

    @classmethod
    def of(cls, steps: Sequence[Any]) -> Ending | None:
        rest = list(steps)

        def taken(*kinds: str) -> list[Any]:
            """Take the last step if it is one of `kinds`."""
            return [rest.pop()] if rest and library_name(rest[-1]) in kinds else []

        def erasers() -> list[Any]:
            last = taken(*_ERASERS)
            return [*erasers(), *last] if last else []

        taken("ToPureTensor")
        after, normalize, before = erasers(), taken("Normalize"), erasers()
        normalisation = normalisation_of(normalize[0].mean, normalize[0].std) if normalize else SCALING
        scaling = taken(*_SCALINGS)
        if normalisation is None or not scaling or not _scales_to_float(scaling[0]):
            return None
        if library_name(scaling[0]) not in TO_FLOAT_TENSOR:
            taken(*TO_UINT8_TENSOR)
        return cls(steps[len(rest) :], normalisation, before, after)

    @property
    def erasers(self) -> list[Any]:
        return [*self.erasers_before, *self.erasers_after]

    @property
    def erasing_p(self) -> float:
        return sum(getattr(step, "p", None) or getattr(step, "probability", 0) for step in self.erasers)

    def draw_patches(self, shape: tuple[int, ...]) -> list[Patch]:
        """`shape` is the image's, with its channels first."""
        patches = [self._normalised(patch) for step in self.erasers_before for patch in _patches(step, shape)]
        return patches + [patch for step in self.erasers_after for patch in _patches(step, shape)]

    def _normalised(self, patch: Patch) -> Patch:
        mean, std = np.array([self.normalisation.mean, self.normalisation.std], np.float32).reshape(2, -1, 1, 1)
        return Patch(patch.box, (patch.values - mean) / std)


def with_floats_made_late(steps: Sequence[Any]) -> list[Any] | None:
    """Move a conversion to float behind the crops, the flips and one bilinear resize that part it from the ending.

    On pixels of 8 bits those give the same, within a level. Return None if the steps are not of that form.
    """
    first = next((number for number, step in enumerate(steps) if library_name(step) in _SCALINGS), len(steps))
    moves = list(takewhile(_is_alike_on_floats, steps[first + 1 :]))
    if not moves or sum(library_name(step) in _RESIZES for step in moves) > 1:
        return None
    reordered = [*steps[:first], *moves, steps[first], *steps[first + 1 + len(moves) :]]
    ending = Ending.of(reordered)
    return reordered if ending and len(reordered) - len(ending.steps) == first + len(moves) else None


def _is_alike_on_floats(step: Any) -> bool:
    name = library_name(step)
    if name in _RESIZES:
        return filter_name(step.interpolation) == "bilinear" and step.antialias is True
    if name in ("RandomCrop", "Pad"):
        return not step.fill
    return name in ("CenterCrop", "RandomHorizontalFlip", "RandomVerticalFlip")


def _scales_to_float(step: Any) -> bool:
    if library_name(step) == "ToDtype" and isinstance(step.dtype, dict):
        masks = step.dtype.get(tv_tensors.Mask, step.dtype.get("others", torch.float32))
        return step.scale and step.dtype.get(tv_tensors.Image) is torch.float32 and masks in (None, torch.int64)
    return getattr(step, "dtype", torch.float32) is torch.float32 and getattr(step, "scale", True)


def _patches(step: Any, shape: tuple[int, ...]) -> list[Patch]:
    if not hasattr(step, "p"):
        return timm_steps.erased_patches(step, shape)
    if not happens(step.p):
        return []
    image = blank_image(shape[0], shape[1:])
    if is_v2(step):
        top, left, height, width, values = map(step.make_params([image]).get, "ijhwv")
    else:
        given = None if isinstance(step.value, str) else np.atleast_1d(step.value).astype(float).tolist()
        top, left, height, width, values = step.get_params(image, step.scale, step.ratio, given)
    if values is None or values is image:  # no box was found
        return []
    return [Patch(Box(top, left, height, width), values.expand(shape[0], height, width).numpy())]
