"""A pipeline of Albumentations. It takes arrays by keyword, and has generators that the global seeds miss.

Albumentations always makes the pixels itself: a leading crop still runs, on an image with only that crop decoded.
AlbumentationsX has the same import name.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from random import Random
from typing import Any

import albumentations
import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.errors import ConfigError
from wdsmodule.sample import Box, Shape
from wdsmodule.seeding import UsersGenerators
from wdsmodule.transforms.coordinates import COORDINATES, Coordinates
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.finish import Normalisation, PixelColumns
from wdsmodule.transforms.geometry import Decoded, View
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.user_pipeline import (
    SCALING,
    Pairs,
    Pipeline,
    Values,
    fits,
    movable_mask,
    name_of,
    normalisation_of,
    planes_in,
    with_inner_steps,
    with_results,
)

_CROPS = ("RandomResizedCrop", "RandomCrop", "CenterCrop")
_FIXED = ("Resize", "SmallestMaxSize", "LongestMaxSize", "CenterCrop")
_LIMITS_OF_BOXES = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_BORDERS_WITHOUT_COPIES = (0, 1)  # OpenCV's constant and replicated ones
_MAY_CHANGE_THE_TYPE = (None, "Lambda", "Normalize", "ToFloat", "FromFloat", "ToTensorV2")


def _library_name(step: Any) -> str | None:
    """Return the class name of a step of Albumentations, or None for a step of the user's."""
    return type(step).__name__ if type(step).__module__.startswith("albumentations.") else None


def _is_certain(step: Any, kinds: Sequence[str]) -> bool:
    """Say whether `step` is one of `kinds`, always runs and never pads."""
    return _library_name(step) in kinds and step.p >= 1 and not getattr(step, "pad_if_needed", False)


def _keeps_places(step: Any) -> bool:
    return isinstance(step, albumentations.ImageOnlyTransform) or _is_certain(step, [*_FIXED, "ToTensorV2"])


def _keeps_uint8(steps: Sequence[Any]) -> bool:
    return not any(_library_name(step) in _MAY_CHANGE_THE_TYPE for step in with_inner_steps(steps))


@dataclass(slots=True)
class _FixedStepsView(View):
    """The leading steps that draw nothing, as a cut that can be cached."""

    steps: Sequence[Any] = field(default=())

    def source(self, size: Shape) -> Box:
        return Box(0, 0, *size)

    def cut(self, picture: Picture | Decoded) -> Pixels:
        pixels = picture.pixels()
        for step in self.steps:
            pixels = step(image=pixels)["image"]
        return pixels


class AlbumentationsPipeline(Pipeline):
    """Runs the transform as it is written, and so needs only what every release of Albumentations has."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        self._targets = {name: f"paired_{number}" for number, name in enumerate([*pairs.images, *pairs.masks])}
        self._targets |= dict.fromkeys(pairs.masks[:1], "mask")  # some steps choose their crop by this target
        if pairs:
            transform = _with_coordinates(copy.deepcopy(transform), pairs)
            further = [name for name in self._targets if self._targets[name] != "mask"]
            transform.add_targets({self._targets[name]: "mask" if name in pairs.masks else "image" for name in further})
        elif pairs.are_in_other_splits:
            transform = _with_coordinates(transform, pairs)
        super().__init__(transform, pairs)

    def check_pairs(self) -> None:
        for step in with_inner_steps([self.transform]):
            if not isinstance(step, (albumentations.BasicTransform, albumentations.BaseCompose)):
                raise self._cannot_move_pairs(step)
            if self.pairs.points and getattr(step, "border_mode", 0) not in _BORDERS_WITHOUT_COPIES:
                raise ConfigError(f"{name_of(step)} fills borders with copies of the points. Set its border_mode=0.")

    def draw(self, size: Shape, seed: int) -> View:
        return View(size, of_masks=View(size))

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        images = self._transformed(values, view, seed)
        return with_results(values, {name: _as_tensor_unless_uint8(image) for name, image in images.items()})

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        images = {name: _channels_last(values[name]).copy() for name in ("image", *self.pairs.images)}
        images = self._through(images, values, seed)
        values["image"] = _as_tensor(images.pop("image"))
        return with_results(values, {name: _as_tensor_unless_uint8(image) for name, image in images.items()})

    def _transformed(self, values: Values, view: View, seed: int) -> Values:
        images = {"image": values["image"], **{name: _channels_last(values[name]) for name in self.pairs.images}}
        return self._through({name: _at_full_size(pixels, view) for name, pixels in images.items()}, values, seed)

    def _through(self, images: Values, values: Values, seed: int) -> Values:
        """Run the transform. Store the resulting masks in `values`, and return the resulting images."""
        masks = {name: movable_mask(_channels_last(values[name])) for name in self.pairs.masks}
        self._generators.seed(seed)
        given = images | masks
        arguments = {self._targets.get(name, name): array for name, array in given.items()}
        coordinates = values.get(COORDINATES)
        returned = self.transform(**arguments, **(_as_arguments(coordinates, self.pairs) if coordinates else {}))
        results = {name: _channels_last_again(given[name], returned[self._targets.get(name, name)]) for name in given}
        if coordinates:
            _follow(coordinates, returned, results["image"])
        is_transposed = any(getattr(step, "transpose_mask", False) for step in with_inner_steps([self.transform]))
        for name in masks:
            mask = np.asarray(results[name])
            values[name] = mask.transpose(2, 0, 1) if mask.ndim == 3 and not is_transposed else mask
        return {name: results[name] for name in images}


class FastAlbumentationsPipeline(AlbumentationsPipeline):
    """Its `transform` is the user's Compose without the steps that a cached cut or the batch's finishing stand for."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        self._crop: Any = None
        self._fixed_steps: list[Any] = []
        self._end_steps: list[Any] = []
        if not _is_certain(self.transform, ["Compose"]):
            self.why_no_start = "it is no plain Compose that always runs"
            return
        steps = list(self.transform.transforms)
        self.may_move = not all(map(_keeps_places, steps))
        end_at, self.statistics = _ending(steps)
        if self.transform.processors and not pairs.have_coordinates:
            self.why_no_start = "it expects boxes or points, which no column gives"
            return
        if _keeps_uint8(steps[:end_at]):
            self.end = self.statistics
            steps, self._end_steps = steps[:end_at], steps[end_at:]
        self._find_start(steps)
        self.transform = with_steps(self.transform, steps[len(self._fixed_steps) :])
        self._generators = UsersGenerators(self.transform)

    def _find_start(self, steps: list[Any]) -> None:
        """Find a leading crop whose box can be foreseen, or else leading steps whose result can be cached."""
        if not steps or _library_name(steps[0]) not in _CROPS:
            self.why_no_start = f"it begins with {name_of(steps[0]) if steps else 'no step'}, and not with a plain crop"
        elif not _is_certain(steps[0], _CROPS):
            self.why_no_start = f"its {name_of(steps[0])} may pad, or does not always run"
        elif not (hasattr(steps[0], "py_random") and hasattr(steps[0], "get_params_dependent_on_data")):
            self.why_no_start = "this release of Albumentations does not let its crops be foreseen"
        else:
            self._crop, self.start = steps[0], name_of(steps[0])
            self.shape = getattr(self._crop, "size", None) or (self._crop.height, self._crop.width)
            self.fixed_start = repr(self._crop) if self.start == "CenterCrop" else None
            return
        fixed = []
        for step in steps if not self.pairs else ():
            if not _is_certain(step, _FIXED) or not isinstance(getattr(step, "max_size", 0), int):
                break
            fixed.append(step)
        if fixed and hasattr(fixed[-1], "height"):
            self._fixed_steps, self.fixed_start = fixed, repr(fixed)
            self.shape = fixed[-1].height, fixed[-1].width

    def draw(self, size: Shape, seed: int) -> View:
        if self._fixed_steps and self.shape:
            return _FixedStepsView(self.shape, steps=self._fixed_steps)
        return View(size, crop=self._crop and _foreseen_box(self._crop, size, seed), of_masks=View(size))

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        images = self._transformed(values, view, seed)
        if view.crop is not None and _box_of(self._crop.params) != view.crop:  # a worker may differ from the probe
            raise ConfigError(
                f"{self.start} of Albumentations did not cut where it was foreseen to. "
                "Make A.NoOp() the first step of the Compose, so that whole images are decoded."
            )
        if self.end is not None and all(fits(self.end, planes_in(image)) for image in images.values()):
            return with_results(values, images, self.end)
        for step in self._end_steps:
            images = {name: step(image=image)["image"] for name, image in images.items()}
        return with_results(values, {name: _as_tensor_unless_uint8(image) for name, image in images.items()})


def _with_coordinates(transform: Any, pairs: Pairs) -> Any:
    """Return a Compose that takes our boxes and points, if any, and keeps the user's rules for removing boxes."""
    is_compose = _library_name(transform) == "Compose"
    if not pairs.have_coordinates and not (is_compose and transform.processors):
        return transform
    users = getattr(transform.processors.get("bboxes"), "params", None) if is_compose else None
    limits = {name: getattr(users, name) for name in _LIMITS_OF_BOXES if hasattr(users, name)}
    quiet = {"telemetry": False} if "telemetry" in signature(albumentations.Compose).parameters else {}
    for_boxes = albumentations.BboxParams("pascal_voc", label_fields=["box_numbers"], **limits)
    return albumentations.Compose(
        transform.transforms if is_compose else [transform],
        bbox_params=for_boxes if pairs.have_coordinates else None,
        keypoint_params=albumentations.KeypointParams("xy", label_fields=["point_numbers"]) if pairs.points else None,
        p=transform.p if is_compose else 1,
        **quiet,
    )


def _as_arguments(coordinates: Coordinates, pairs: Pairs) -> Values:
    """The library takes a point for a pixel's number, and refuses one that lies outside the image."""
    arguments = {"bboxes": coordinates.boxes, "box_numbers": list(range(len(coordinates.boxes)))}
    if not pairs.points:
        return arguments
    points = coordinates.points_with_neighbours()
    inside = np.flatnonzero(((points >= 0) & (points <= coordinates.size[::-1])).all(axis=1))
    return arguments | {"keypoints": (points[inside] - 0.5).clip(0), "point_numbers": inside.tolist()}


def _follow(coordinates: Coordinates, returned: Values, image: Any) -> None:
    height, width = image.shape[:2] if isinstance(image, np.ndarray) else image.shape[-2:]
    coordinates.follow(
        (height, width),
        np.array(returned["bboxes"], float).reshape(-1, 4),
        np.array(returned["box_numbers"], np.int64),
        np.array(returned.get("keypoints", ()), float).reshape(-1, 2) + 0.5,
        np.array(returned.get("point_numbers", ()), np.int64),
    )


def with_steps(compose: Any, steps: list[Any]) -> Any:
    """Return a copy of `compose` with other steps. Constructing a Compose would send AlbumentationsX's telemetry."""
    shortened = copy.copy(compose)
    shortened.transforms = steps
    return copy.copy(shortened)  # AlbumentationsX runs a plan of its steps, which it makes anew in a copy


def _ending(steps: Sequence[Any]) -> tuple[int, Normalisation | None]:
    """Return where the steps begin that only normalise and make a tensor, and what they amount to."""
    end_at = len(steps) - bool(steps and _is_certain(steps[-1], ["ToTensorV2"]))
    last: Any = steps[end_at - 1] if end_at else None
    if _is_certain(last, ["Normalize"]) and getattr(last, "normalization", "standard") == "standard":
        normalisation = normalisation_of(last.mean, last.std, last.max_pixel_value)
        return (end_at - 1, normalisation) if normalisation else (len(steps), None)
    if _is_certain(last, ["ToFloat"]) and last.max_value in (None, 255):
        return end_at - 1, SCALING
    return (end_at, SCALING) if _keeps_uint8(steps[:end_at]) else (len(steps), None)


def _foreseen_box(crop: Any, size: Shape, seed: int) -> Box:
    crop.py_random = Random(seed)  # seeding its other generator too would take ten times as long
    crop.py_random.random()  # the Compose first draws whether it runs at all
    image = np.ndarray((*size, 3), np.uint8, b"\0", strides=(0, 0, 0))  # only its size is looked at
    return _box_of(crop.get_params_dependent_on_data({"shape": image.shape}, {"image": image}))


def _box_of(drawn: dict[str, Any]) -> Box:
    left, top, right, bottom = drawn["crop_coords"]
    return Box(top, left, bottom - top, right - left)


def _at_full_size(pixels: Pixels, view: View) -> Pixels:
    """Return an image of the full size, in which only the crop means anything."""
    if view.crop is None:
        return pixels.copy()
    whole = np.zeros((*view.resized, 3), np.uint8)
    whole[view.crop.rows, view.crop.columns] = pixels
    return whole


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    return array.transpose(1, 2, 0) if array.ndim == 3 else array


def _channels_last_again(given: NDArray[Any], result: Any) -> Any:
    """Undo a Lambda that has put the channels first, as the examples of segmentation_models_pytorch do."""
    channels = np.atleast_3d(given).shape[2]
    is_channels_first = (
        isinstance(result, np.ndarray) and result.ndim == 3 and len(result) == channels != result.shape[2]
    )
    return result.transpose(1, 2, 0) if is_channels_first else result


def _as_tensor(result: Any) -> Any:
    if not isinstance(result, np.ndarray):
        return result
    return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))


def _as_tensor_unless_uint8(result: Any) -> Any:
    return result if isinstance(result, np.ndarray) and result.dtype == np.uint8 else _as_tensor(result)
