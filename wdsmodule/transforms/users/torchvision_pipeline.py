"""A pipeline of torchvision, v1 or v2."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.sample import Shape
from wdsmodule.transforms.finishing import PixelColumns
from wdsmodule.transforms.geometry import as_image, mirrored, planes_of
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.users import torchvision_steps as known
from wdsmodule.transforms.users.pipeline import (
    SCALING,
    Pairs,
    Pipeline,
    Values,
    fits,
    movable_mask,
    name_of,
    planes_in,
    with_results,
)
from wdsmodule.transforms.users.torchvision_steps import TO_TENSOR, Start, StartView, kind_of
from wdsmodule.transforms.views import View

_MAY_CHANGE_THE_TYPE = (None, "Lambda", "ToTensor", "ToDtype", "ConvertImageDtype")
_KEEP_PLACES = (
    *("Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "ColorJitter", "Normalize"),
    *("ToTensor", "ToDtype", "ConvertImageDtype", "ToPureTensor", *TO_TENSOR),
)
# These refuse masks, make several results, or make plain tensors, of which v2 goes on to move only the first.
_LEAVE_PAIRS_BEHIND = (
    *(v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix, v2.FiveCrop, v2.TenCrop, v2.MixUp, v2.CutMix),
    *(v2.Lambda, v2.ToTensor, v2.PILToTensor, v2.ToPureTensor),
)


class TorchvisionPipeline(Pipeline):
    """Runs as it is written. Beside pairs, it gets tv_tensors in the place of a PIL image."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        written = known.flattened(transform)
        adapted = _for_tv_tensors(written)
        could_move_pairs = _step_that_leaves_pairs(adapted) is None
        self._takes_tv_tensors = bool(pairs) or (pairs.are_in_other_splits and could_move_pairs)
        self._steps = adapted if self._takes_tv_tensors else written
        self._whole = [transform] if self._steps == written else self._steps

    def check_pairs(self) -> None:
        if (step := _step_that_leaves_pairs(self._steps)) is not None:
            raise self._cannot_move_pairs(step)

    def draw(self, size: Shape, seed: int) -> View:
        return View(size, of_masks=View(size))

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        if not self._takes_tv_tensors:
            return super().run(values, view, seed)
        self._own_generators.seed(seed)
        return with_results(values, self._with_pairs(planes_of(values["image"]), values, self._whole, []))

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        if not self._takes_tv_tensors:
            return super().run_on_array(values, seed)
        images = self._with_pairs(values["image"], values, self._whole, [])
        values["image"] = images.pop("image")
        return with_results(values, images)

    def _with_pairs(self, image: Any, values: Values, steps: list[Any], moves: list[Any]) -> Values:
        """Store the masks' results, and return the images'. `moves` have been applied to the images already."""
        images = {"image": image, **{name: values[name] for name in self.pairs.images}}
        masks = {name: tv_tensors.Mask(movable_mask(values[name])) for name in self.pairs.masks}
        for step, drawn in moves:
            masks = {name: step.transform(mask, drawn) for name, mask in masks.items()}
        sample = {name: tv_tensors.Image(np.array(own, order="C")) for name, own in images.items()} | masks
        sample = _through(steps, sample)
        values |= {name: sample[name].numpy() for name in masks}
        return {name: sample[name] for name in images}


class FastTorchvisionPipeline(TorchvisionPipeline):
    """Our decoding stands in for its start, and the finishing of the batch for its end."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        steps = self._steps
        self.may_move = any(kind_of(step) not in _KEEP_PLACES for step in steps)
        end_at, end = known.ending(steps)
        # Every sample of a batch has to reach the end as uint8.
        starts_from_pil = any(kind_of(step) in ("ToTensor", "PILToTensor") for step in steps[end_at:])
        keeps_uint8 = not any(kind_of(step) in _MAY_CHANGE_THE_TYPE for step in known.with_inner_steps(steps[:end_at]))
        is_from_pil = starts_from_pil or not any(kind_of(step) in TO_TENSOR for step in steps[:end_at])
        self.end = end if keeps_uint8 or is_from_pil else None
        self._before_end, self._end_steps = (steps[:end_at], steps[end_at:]) if self.end else (steps, [])
        self.statistics = known.ending([step for step in steps if kind_of(step) != "RandomErasing"])[1]
        if end is None and keeps_uint8:
            self.statistics = SCALING

        # A step that only makes a tensor may as well come after the crop.
        conversion = self._before_end[:1] if self._before_end and kind_of(steps[0]) in TO_TENSOR else []
        self._starts_on_tensors = bool(conversion) or self._takes_tv_tensors
        start = Start.of(self._before_end[len(conversion) :], on_tensors=self._starts_on_tensors)
        self._start = None
        if isinstance(start, str):
            self.why_no_start = start
            return
        self._start, self.shape = start, start.shape
        self.start = " and ".join(name_of(step) for step in start.steps if step is not start.flip)
        self.fixed_start = repr([start.resize, start.crop]) if start.is_fixed else None
        between = self._before_end[len(conversion) + len(start.steps) :]
        self._after_start = [*conversion, *between] if between else []

    def draw(self, size: Shape, seed: int) -> View:
        return (self._start and self._start.draw(size)) or super().draw(size, seed)

    def librarys_cut(self, pixels: Pixels, view: View) -> Pixels:
        if self._start is None or not isinstance(view, StartView):
            return pixels
        image = v2.functional.to_image(pixels) if self._starts_on_tensors else as_image(pixels)
        cut = _through([step for step in self._start.steps if step is not self._start.flip], image)
        return v2.functional.to_image(cut).numpy().transpose(1, 2, 0)

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        self._own_generators.seed(seed)
        steps = self._after_start if isinstance(view, StartView) else self._before_end
        pixels = mirrored(values["image"]) if view.flipped else values["image"]
        if self._takes_tv_tensors:
            moves = view.moves if isinstance(view, StartView) else []
            images = self._with_pairs(planes_of(pixels), values, steps, moves)
        else:
            images = {"image": _through(steps, as_image(pixels)) if steps else pixels}
        if self.end is not None and all(fits(self.end, _plain_planes(image)) for image in images.values()):
            return with_results(values, images, self.end)
        if not steps and not self._takes_tv_tensors:
            images = {"image": as_image(pixels)}
        return with_results(values, {name: _through(self._end_steps, own) for name, own in images.items()}, SCALING)


def _step_that_leaves_pairs(steps: list[Any]) -> Any:
    inner = known.with_inner_steps(steps)
    return next(
        (own for own in inner if not isinstance(own, v2.Transform) or isinstance(own, _LEAVE_PAIRS_BEHIND)), None
    )


def _through(steps: list[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _plain_planes(result: Any) -> Any:
    """ToTensor takes a palette's indices, and scales no deeper mode."""
    return None if isinstance(result, Image.Image) and result.mode not in ("RGB", "RGBA", "L") else planes_in(result)


def _for_tv_tensors(steps: list[Any]) -> list[Any]:
    """Replace the steps that would take a PIL image, and pass a tv_tensor by, with those that v2 has for both."""
    replacements: dict[type, list[Any]] = {
        v2.ToTensor: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        v2.PILToTensor: [v2.ToImage()],
    }
    steps = steps[:-1] if steps and type(steps[-1]) is v2.ToPureTensor else steps
    return [own for step in steps for own in replacements.get(type(step), [step])]
