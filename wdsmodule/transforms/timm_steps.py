"""How timm's steps draw into a plan. Nothing here imports timm: the steps come from the user's pipeline."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import operations
from wdsmodule.transforms.finish import Patch
from wdsmodule.transforms.operations import Affine, Matrix, Planes, as_image, planes_of
from wdsmodule.transforms.plan import Plan

# By the names of timm's functions.
_MOVES: dict[str, Callable[[float, Shape], Matrix]] = {
    "shear_x": lambda slope, _: (1, slope, 0, 0, 1, 0),
    "shear_y": lambda slope, _: (1, 0, 0, slope, 1, 0),
    "translate_x_rel": lambda share, size: (1, 0, share * size[1], 0, 1, 0),
    "translate_y_rel": lambda share, size: (1, 0, 0, 0, 1, share * size[0]),
    "translate_x_abs": lambda pixels, _: (1, 0, pixels, 0, 1, 0),
    "translate_y_abs": lambda pixels, _: (1, 0, 0, 0, 1, pixels),
    "rotate": operations.rotation,
}


def _pillows_blur(planes: Planes, radius: float) -> Planes:
    blurred = as_image(planes.transpose(1, 2, 0)).filter(ImageFilter.GaussianBlur(radius))
    return planes_of(np.atleast_3d(np.asarray(blurred)))


_COLOUR_CHANGES: dict[str, Callable[..., Planes]] = {
    "auto_contrast": operations.autocontrast,
    "invert": operations.invert,
    "equalize": operations.equalize,
    "solarize": operations.solarize,
    "solarize_add": operations.solarize_add,
    "posterize": operations.posterize,
    "contrast": operations.contrast,
    "color": operations.saturation,
    "brightness": operations.brightness,
    "sharpness": operations.sharpness,
    "desaturate": lambda planes, share: operations.saturation(planes, min(1.0, max(0.0, 1.0 - share))),
    "gaussian_blur": _pillows_blur,
    "gaussian_blur_rand": _pillows_blur,
}
_DRAWN_MAGNITUDES = {"gaussian_blur_rand": lambda share: random.uniform(0.1, 2.0 * share)}


def chosen_filter(given: Any) -> Any:
    """timm draws a filter where it is given several."""
    return random.choice(given) if isinstance(given, (list, tuple)) else given


def _add_operation(name: str, plan: Plan, *magnitudes: float, fillcolor: Any, resample: Any) -> Plan:
    if name in _MOVES:
        filter: Any = Image.Resampling(chosen_filter(resample)).name.lower()
        plan.add_move(Affine(_MOVES[name](magnitudes[0], plan.size), filter, tuple(np.atleast_1d(fillcolor).tolist())))
    else:
        plan.add(_COLOUR_CHANGES[name], *map(_DRAWN_MAGNITUDES.get(name, lambda given: given), magnitudes))
    return plan


def _operations_of(policy: Any) -> list[Any]:
    return policy.ops if hasattr(policy, "ops") else [operation for chain in policy.policy for operation in chain]


def why_policy_is_unknown(policy: Any) -> str | None:
    for operation in _operations_of(policy):
        function = getattr(operation, "aug_fn", operation)
        name = getattr(function, "__name__", type(function).__name__)
        if not function.__module__.startswith("timm.") or name not in {*_MOVES, *_COLOUR_CHANGES}:
            return f"has the operation {name}"
    return None


def drawing_twin(policy: Any) -> Callable[[Plan], object]:
    """Return a copy of a RandAugment or AutoAugment that makes timm's own draws, and adds its operations to a plan."""
    twin = copy.deepcopy(policy)
    for operation in {id(operation): operation for operation in _operations_of(twin)}.values():
        operation.aug_fn = partial(_add_operation, operation.aug_fn.__name__)
    return twin


class _ErasedImage:
    """Stands for the tensor that timm's RandomErasing writes into, and keeps what is written."""

    dtype = torch.float32

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self.patches: list[Patch] = []

    def size(self) -> tuple[int, ...]:
        return self._shape

    def __setitem__(self, index: tuple[slice, slice, slice], values: torch.Tensor) -> None:
        _, rows, columns = index
        box = Box(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)
        self.patches.append(Patch(box, values.expand(self._shape[0], box.height, box.width).numpy()))


def erased_patches(step: Any, shape: tuple[int, ...]) -> list[Patch]:
    step(image := _ErasedImage(shape))
    return image.patches
