"""A pipeline of torchvision, v1 or v2, and the steps that it is known to start and end with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import geometry
from wdsmodule.transforms.finish import Normalisation, PixelColumns
from wdsmodule.transforms.geometry import View, as_image, mirrored, planes_of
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

_TO_TENSOR = ("ToImage", "PILToTensor")  # which keep uint8
_RANDOM_CROPS = {"RandomResizedCrop", "RandomCrop"}
_MAY_CHANGE_THE_TYPE = (None, "Lambda", "ToTensor", "ToDtype", "ConvertImageDtype")
_KEEP_PLACES = (
    *("Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "ColorJitter", "Normalize"),
    *("ToTensor", "ToDtype", "ConvertImageDtype", "ToPureTensor", *_TO_TENSOR),
)
# These refuse masks, make several results, or make plain tensors, of which v2 goes on to move only the first.
_LEAVE_PAIRS_BEHIND = (
    *(v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix, v2.FiveCrop, v2.TenCrop, v2.MixUp, v2.CutMix),
    *(v2.Lambda, v2.ToTensor, v2.PILToTensor, v2.ToPureTensor),
)


def _library_name(step: Any) -> str | None:
    """Return the name of a step that is torchvision's own, and has been neither subclassed nor patched."""
    name = type(step).__name__
    is_torchvisions = type(step) in (getattr(v1, name, None), getattr(v2, name, None))
    has_hooks = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    is_patched = is_torchvisions and vars(step).keys() & {"forward", "transform", "get_params", "make_params"}
    return name if is_torchvisions and not has_hooks and not is_patched else None


def _flattened(transform: Any) -> list[Any]:
    if _library_name(transform) != "Compose":
        return [transform]
    return [step for inner in transform.transforms for step in _flattened(inner)]


@dataclass(slots=True)
class _StartView(View):
    """A view that replaces the leading resize, crop and flip of a transform."""

    moves: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # steps and their draws, for the masks


@dataclass(frozen=True)
class _Start:
    """The leading steps that our decoding can replace: a resize, a crop or both, and a flip right after them."""

    resize: Any = None  # a Resize or a RandomResizedCrop
    crop: Any = None
    flip: Any = None

    @classmethod
    def of(cls, steps: Sequence[Any], *, on_tensors: bool) -> _Start | str:
        """Return the start of `steps`, or the reason why they have none that we can replace."""
        rest = list(steps)

        def taken(*kinds: str) -> Any:
            return rest.pop(0) if rest and _library_name(rest[0]) in kinds else None

        resize = taken("Resize", "RandomResizedCrop")
        if resize is not None and (reason := _why_resize_differs(resize, on_tensors=on_tensors)):
            return f"its {name_of(resize)} {reason}"
        may_crop = _library_name(resize) != "RandomResizedCrop" and rest and not getattr(rest[0], "padding", None)
        crop = taken("CenterCrop", "RandomCrop") if may_crop else None
        if resize is None and crop is None:
            return f"it begins with {name_of(rest[0]) if rest else 'no step'}, and not with a plain crop or resize"
        return cls(resize, crop, taken("RandomHorizontalFlip"))

    @property
    def steps(self) -> list[Any]:
        return [step for step in (self.resize, self.crop, self.flip) if step is not None]

    @property
    def shape(self) -> Shape | None:
        size = (self.resize if self.crop is None else self.crop).size
        return None if isinstance(size, int) or len(size) != 2 else (size[0], size[1])

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and not {_library_name(self.resize), _library_name(self.crop)} & _RANDOM_CROPS

    def draw(self, size: Shape) -> _StartView | None:
        """Make torchvision's own draws. Return None, with the generator as it was, where the pixels would differ."""
        is_bicubic = self.resize is not None and _filter_of(self.resize) == "bicubic"
        state = torch.get_rng_state() if is_bicubic else None
        view = _StartView(size, "bicubic" if is_bicubic else "bilinear", of_masks=View(size), is_exact=True)
        if name_of(self.resize) == "RandomResizedCrop":
            view.resized, view.region = self.shape or size, _drawn_box(self.resize, size, view)
        elif self.resize is not None:
            view.resized = _resized(self.resize.size, size)
            view.moves.append((self.resize, {}))
        source = size if view.region is None else (view.region.height, view.region.width)
        if state is not None and geometry.order_of_passes_shows(source, view.resized):
            torch.set_rng_state(state)
            return None
        if self.crop is not None:
            height, width = self.crop.size
            if height > view.resized[0] or width > view.resized[1]:  # the crop would pad, or raise
                return None
            view.crop = _drawn_box(self.crop, view.resized, view)
        if self.flip is not None and torch.rand(1) < self.flip.p:
            view.flipped = True
            view.moves.append((self.flip, {}))
        return view


def _filter_of(step: Any) -> str:
    return getattr(step.interpolation, "value", step.interpolation)


def _why_resize_differs(step: Any, *, on_tensors: bool) -> str | None:
    if _filter_of(step) not in ("bilinear", "bicubic"):
        return f"has the filter {_filter_of(step)}"
    if getattr(step, "max_size", None) is not None:
        return "has a max_size"
    if on_tensors and (step.antialias is not True or not isinstance(step, v2.Transform)):
        return "gets tensors, and is not v2's or has no antialiasing"
    return None


def _resized(wanted: int | Sequence[int], size: Shape) -> Shape:
    if not isinstance(wanted, int) and len(wanted) == 2:
        return wanted[0], wanted[1]
    short = wanted if isinstance(wanted, int) else wanted[0]
    long = int(short * max(size) / min(size))
    return (long, short) if size[1] <= size[0] else (short, long)


@lru_cache(maxsize=1024)
def _image_of_size(size: Shape) -> torch.Tensor:
    """Return a blank image for a step to draw its parameters from, which looks at nothing but the size."""
    return torch.zeros((), dtype=torch.uint8, device="cpu").expand(3, *size)


def _drawn_box(step: Any, size: Shape, view: _StartView) -> Box:
    if name_of(step) == "CenterCrop":
        view.moves.append((step, {}))
        return Box(round((size[0] - step.size[0]) / 2), round((size[1] - step.size[1]) / 2), *step.size)
    image = _image_of_size(size)
    if isinstance(step, v2.Transform):
        drawn = step.make_params([image])
        view.moves.append((step, drawn))
        return Box(drawn["top"], drawn["left"], drawn["height"], drawn["width"])
    settings = (step.size,) if name_of(step) == "RandomCrop" else (step.scale, step.ratio)
    return Box(*step.get_params(image, *settings))


def _ending(steps: Sequence[Any]) -> tuple[int, Normalisation | None]:
    """Return where the steps begin that only make a tensor, scale it and normalise it, and what they amount to."""
    rest = list(steps)

    def taken(*kinds: str) -> Any:
        return rest.pop() if rest and _library_name(rest[-1]) in kinds else None

    taken("ToPureTensor")
    normalize = taken("Normalize")
    normalisation = SCALING if normalize is None else normalisation_of(normalize.mean, normalize.std)
    scaling = taken("ToTensor", "ToDtype", "ConvertImageDtype")
    if normalisation is None or not _scales_to_float(scaling):
        return len(steps), None
    if _library_name(scaling) != "ToTensor":
        taken(*_TO_TENSOR)
    return len(rest), normalisation


def _scales_to_float(step: Any) -> bool:
    if _library_name(step) == "ToDtype" and isinstance(step.dtype, dict):
        masks = step.dtype.get(tv_tensors.Mask, step.dtype.get("others", torch.float32))
        return step.scale and step.dtype.get(tv_tensors.Image) is torch.float32 and masks in (None, torch.int64)
    return step is not None and getattr(step, "dtype", torch.float32) is torch.float32 and getattr(step, "scale", True)


class TorchvisionPipeline(Pipeline):
    """Runs the transform as it is written. With pairs, the transform gets tv_tensors in the place of a PIL image."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        written = _flattened(transform)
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
        self._generators.seed(seed)
        return with_results(values, self._with_pairs(planes_of(values["image"]), values, self._whole, []))

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        if not self._takes_tv_tensors:
            return super().run_on_array(values, seed)
        images = self._with_pairs(values["image"], values, self._whole, [])
        values["image"] = images.pop("image")
        return with_results(values, images)

    def _with_pairs(self, image: Any, values: Values, steps: list[Any], moves: list[Any]) -> Values:
        """Run `steps`, store the masks in `values` and return the images. Only the masks still need `moves`."""
        images = {"image": image, **{name: values[name] for name in self.pairs.images}}
        masks = {name: tv_tensors.Mask(movable_mask(values[name])) for name in self.pairs.masks}
        for step, drawn in moves:
            masks = {name: step.transform(mask, drawn) for name, mask in masks.items()}
        sample = {name: tv_tensors.Image(np.array(array, order="C")) for name, array in images.items()} | masks
        sample = _through(steps, sample)
        values |= {name: sample[name].numpy() for name in masks}
        return {name: sample[name] for name in images}


class FastTorchvisionPipeline(TorchvisionPipeline):
    """Our decoding replaces the transform's leading steps, and the finishing of the batch its trailing steps."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        steps = self._steps
        self.may_move = any(_library_name(step) not in _KEEP_PLACES for step in steps)
        end_at, end = _ending(steps)
        # Every sample of a batch has to reach the end as uint8.
        starts_from_pil = any(_library_name(step) in ("ToTensor", "PILToTensor") for step in steps[end_at:])
        keeps_uint8 = not any(_library_name(step) in _MAY_CHANGE_THE_TYPE for step in with_inner_steps(steps[:end_at]))
        is_from_pil = starts_from_pil or not any(_library_name(step) in _TO_TENSOR for step in steps[:end_at])
        self.end = end if keeps_uint8 or is_from_pil else None
        self._before_end, self._end_steps = (steps[:end_at], steps[end_at:]) if self.end else (steps, [])
        self.statistics = _ending([step for step in steps if _library_name(step) != "RandomErasing"])[1]
        if end is None and keeps_uint8:
            self.statistics = SCALING

        # A step that only makes a tensor may as well come after the crop.
        conversion = self._before_end[:1] if self._before_end and _library_name(steps[0]) in _TO_TENSOR else []
        self._starts_on_tensors = bool(conversion) or self._takes_tv_tensors
        start = _Start.of(self._before_end[len(conversion) :], on_tensors=self._starts_on_tensors)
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
        if self._start is None or not isinstance(view, _StartView):
            return pixels
        image = v2.functional.to_image(pixels) if self._starts_on_tensors else as_image(pixels)
        cut = _through([step for step in self._start.steps if step is not self._start.flip], image)
        return v2.functional.to_image(cut).numpy().transpose(1, 2, 0)

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        self._generators.seed(seed)
        steps = self._after_start if isinstance(view, _StartView) else self._before_end
        pixels = mirrored(values["image"]) if view.flipped else values["image"]
        if self._takes_tv_tensors:
            moves = view.moves if isinstance(view, _StartView) else []
            images = self._with_pairs(planes_of(pixels), values, steps, moves)
        else:
            images = {"image": _through(steps, as_image(pixels)) if steps else pixels}
        if self.end is not None and all(fits(self.end, _plain_planes(image)) for image in images.values()):
            return with_results(values, images, self.end)
        if not steps and not self._takes_tv_tensors:
            images = {"image": as_image(pixels)}
        return with_results(values, {name: _through(self._end_steps, image) for name, image in images.items()})


def _step_that_leaves_pairs(steps: list[Any]) -> Any:
    for step in with_inner_steps(steps):
        if not isinstance(step, v2.Transform) or isinstance(step, _LEAVE_PAIRS_BEHIND):
            return step
    return None


def _through(steps: list[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _plain_planes(result: Any) -> Any:
    """Return uint8 planes, but None for a palette or a deep mode, which ToTensor converts otherwise than we do."""
    return None if isinstance(result, Image.Image) and result.mode not in ("RGB", "RGBA", "L") else planes_in(result)


def _for_tv_tensors(steps: list[Any]) -> list[Any]:
    """Replace the steps that convert a PIL image but ignore a tv_tensor with v2's steps that convert both."""
    replacements: dict[type, list[Any]] = {
        v2.ToTensor: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        v2.PILToTensor: [v2.ToImage()],
    }
    steps = steps[:-1] if steps and type(steps[-1]) is v2.ToPureTensor else steps
    return [replacement for step in steps for replacement in replacements.get(type(step), [step])]
