"""A pipeline of torchvision's and timm's steps: as it is written, and step by step with our operations."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.errors import ConfigError
from wdsmodule.sample import Shape
from wdsmodule.transforms import operations
from wdsmodule.transforms.coordinates import COORDINATES
from wdsmodule.transforms.finish import Pending, PixelColumns
from wdsmodule.transforms.geometry import View, cut_of
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.known_steps import KNOWN_STEPS, TYPE_OF_FORM, Known, Steps, filter_name, is_v2, library_name
from wdsmodule.transforms.operations import as_image, planes_of
from wdsmodule.transforms.pipeline_ending import TO_FLOAT_TENSOR, TO_UINT8_TENSOR, Ending, with_floats_made_late
from wdsmodule.transforms.plan import Form, Plan
from wdsmodule.transforms.tv_coordinates import keeping_labels, through_step
from wdsmodule.transforms.user_pipeline import (
    SCALING,
    Pairs,
    Pipeline,
    Values,
    fits,
    movable_mask,
    name_of,
    planes_in,
    with_inner_steps,
    with_results,
)

_TWO_LEVELS = 2 / 255
_FIXED_SIZINGS = ("Resize", "CenterCrop")
_RANDOM_SIZINGS = (
    *("RandomResizedCrop", "timm.RandomResizedCropAndInterpolation", "RandomCrop"),
    *("RandomResize", "RandomShortestSize", "ScaleJitter"),
)
_KEEP_PIXELS = (*TO_UINT8_TENSOR, "ToDtype", "RGB", "Identity")  # as far as they are known steps
_MAY_CHANGE_THE_TYPE = (None, "Lambda", *TO_FLOAT_TENSOR, "ToDtype", "ConvertImageDtype")
_MAY_DRAW_WITHOUT_TORCH = (None, "Lambda", "RandomChoice", "RandomOrder")
_KEEP_PLACES = (
    *(*_FIXED_SIZINGS, *_KEEP_PIXELS, *TO_FLOAT_TENSOR),
    *("Pad", "Grayscale", "ColorJitter", "Normalize", "ConvertImageDtype", "ToPureTensor"),
)
# These refuse masks, make several results, or make plain tensors, of which v2 goes on to move only the first.
_LEAVE_PAIRS_BEHIND = (
    *(v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix, v2.FiveCrop, v2.TenCrop, v2.MixUp, v2.CutMix),
    *(v2.Lambda, v2.ToTensor, v2.PILToTensor, v2.ToPureTensor),
)
_FOR_BOXES = ("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat")
_CONVERSIONS = ("ToDtype", "ConvertImageDtype", "Normalize")
_LOSE_POINTS = ("SanitizeKeyPoints", "ClampKeyPoints")


def _flattened(transform: Any) -> list[Any]:
    if library_name(transform) != "Compose":
        return [transform]
    return [step for inner in transform.transforms for step in _flattened(inner)]


class TorchvisionPipeline(Pipeline):
    """Runs the transform as it is written. With pairs, the transform gets tv_tensors in the place of a PIL image."""

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        written = _flattened(transform)
        adapted = _for_tv_tensors(written)
        if not pairs.have_coordinates:  # as in data to predict on
            adapted = [step for step in adapted if library_name(step) not in _FOR_BOXES]
        could_move_pairs = not pairs.scaled_images and _step_that_leaves_pairs(adapted) is None
        self._takes_tv_tensors = bool(pairs) or (pairs.are_in_other_splits and could_move_pairs)
        self._steps = adapted if self._takes_tv_tensors else written
        self._whole = [transform] if self._steps == written else self._steps

    def check_pairs(self) -> None:
        if (step := _step_that_leaves_pairs(self._steps)) is not None:
            raise self._cannot_move_pairs(step)
        formats = [step.format for step in self._steps if isinstance(step, v2.ConvertBoundingBoxFormat)]
        if formats and str(getattr(formats[-1], "value", formats[-1])).upper() != "XYXY":
            raise ConfigError(
                f"The transform converts its boxes to {formats[-1]}, but a batch's are always XYXY. "
                "Convert them in sample_transform, or in your model."
            )

    def make_comparable(self) -> None:
        """Noise falls on a tensor in the order of its memory, in which our tensors differ from torchvision's."""
        for step in with_inner_steps(self._steps):
            if library_name(step) == "GaussianNoise":
                step.transform = lambda value, drawn, add=step.transform: add(_contiguous(value), drawn)

    def draw(self, size: Shape, seed: int) -> View:
        return View(size, of_masks=View(size))

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        if not self._takes_tv_tensors:
            return super().run(values, view, seed)
        self._generators.seed(seed)
        return with_results(values, self._with_pairs(planes_of(values["image"]), values))

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        if not self._takes_tv_tensors:
            return super().run_on_array(values, seed)
        images = self._with_pairs(values["image"], values)
        values["image"] = images.pop("image")
        return with_results(values, images)

    def _with_pairs(self, image: Any, values: Values) -> Values:
        """Run the steps, store the masks in `values` and return the images."""
        arrays = {"image": image, **{name: values[name] for name in self.pairs.images}}
        images = {name: _in_form(array, "tv_tensor") for name, array in arrays.items()}
        sample = images | self._masks(values)
        for step in self._steps if COORDINATES in sample else self._whole:
            sample = through_step(step, sample)
        values |= {name: sample[name].numpy() for name in self.pairs.masks}
        return {name: sample[name] for name in images}

    def _masks(self, values: Values) -> Values:
        """Also return the coordinates, which every move changes in place."""
        masks: Values = {name: tv_tensors.Mask(movable_mask(values[name])) for name in self.pairs.masks}
        return masks | ({COORDINATES: values[COORDINATES]} if COORDINATES in values else {})


class FastTorchvisionPipeline(TorchvisionPipeline):
    """Known steps draw a plan, which our decoding and our operations carry out. Other steps run as they are written.

    The batch's finishing replaces the trailing steps.
    """

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        super().__init__(transform, pairs)
        self._make_floats_late()
        self._form: Form = "tv_tensor" if self._takes_tv_tensors else "pil"
        all_steps = with_inner_steps(self._steps)
        self._known = {id(step): known for step in all_steps if (known := _as_known(step))}
        self._prepared = {
            id(step): self._known[id(step)].prepared(step) for step in all_steps if id(step) in self._known
        }
        self._unknown_on_tensors = {id(step) for step in all_steps if not _is_known_on_tensors(step)}
        self.may_move = any(library_name(step) not in _KEEP_PLACES for step in self._steps)
        names = set(map(library_name, all_steps))
        self.draws_with_torch_alone = not any(name in _MAY_DRAW_WITHOUT_TORCH or "timm." in str(name) for name in names)
        self._find_ending()
        self._find_start()
        steps = with_inner_steps(self._before_end)
        self.has_known_steps = any(id(step) in self._known for step in steps)
        self.unknown_steps = list(dict.fromkeys(name_of(step) for step in steps if id(step) not in self._known))
        self.draws_plans = not self.unknown_steps
        of_steps = [name for step in steps if id(step) in self._known for name in self._known[id(step)].kernels]
        self.kernel_names = ["split_channels", *of_steps]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transform, self.pairs)  # a spawned worker has other ids for the steps

    def _make_floats_late(self) -> None:
        """Only after known steps is it certain that the conversion gets an image that the moves take too."""
        reordered = with_floats_made_late(self._steps)
        ending = reordered and Ending.of(reordered)
        if reordered and ending and all(map(_as_known, with_inner_steps(reordered[: -len(ending.steps)]))):
            self._steps, self.tolerance = reordered, _TWO_LEVELS / min(ending.normalisation.std)

    def _find_ending(self) -> None:
        """Every sample of a batch has to reach the ending as uint8."""
        ending = Ending.of(self._steps)
        before = self._steps[: len(self._steps) - len(ending.steps)] if ending else self._steps
        unknown = [step for step in with_inner_steps(before) if id(step) not in self._known]
        keeps_uint8 = not any(library_name(step) in _MAY_CHANGE_THE_TYPE for step in unknown)
        self.statistics = ending.normalisation if ending else SCALING if keeps_uint8 else None
        self._ending, self._before_end = None, self._steps
        if ending is None or (ending.erasers and (self.pairs or self.pairs.scaled_images)):
            return
        refuses_tensors = library_name(ending.steps[0]) in ("ToTensor", "PILToTensor")
        if keeps_uint8 or refuses_tensors or not any(library_name(step) in TO_UINT8_TENSOR for step in before):
            self._ending, self._before_end, self.end = ending, before, ending.normalisation
            self.erasing_p = ending.erasing_p

    def _find_start(self) -> None:
        """Find the leading steps that decide what is decoded, and those of them whose cut can be cached."""
        steps, self._fixed_count = self._before_end, 0
        leading = (*_KEEP_PIXELS, *_FIXED_SIZINGS, *_RANDOM_SIZINGS, "RandomHorizontalFlip")
        form, start = self._form, []
        for step in takewhile(lambda step: library_name(step) in leading, steps):
            if not self._is_known(step, form):
                break
            form = "tensor" if library_name(step) in TO_UINT8_TENSOR else form
            start.append(step)
        sizings = [step for step in start if library_name(step) in (*_FIXED_SIZINGS, *_RANDOM_SIZINGS)]
        if not sizings:
            self.why_no_start = _why_no_start(steps[len(start) :])
            return
        self.start = " and ".join(map(name_of, sizings))
        shapes = [tuple(step.size) for step in sizings if np.shape(getattr(step, "size", 0)) == (2,)]
        self.shape = shapes[-1] if shapes else None
        drawless = list(takewhile(lambda step: library_name(step) in (*_KEEP_PIXELS, *_FIXED_SIZINGS), start))
        # The cache holds the view's cut. That is the same each time, and of the last step's size, if at most one resize
        # and one crop come before any draw.
        is_one_cut = len(set(map(library_name, sizings))) == len(sizings) and sizings[-1] in drawless
        if is_one_cut and np.shape(sizings[-1].size) == (2,):
            self.fixed_start, self._fixed_count = repr([form, *sizings]), len(drawless)

    def _is_known(self, step: Any, form: Form) -> bool:
        return id(step) in self._known and (form == "pil" or id(step) not in self._unknown_on_tensors)

    def _drawn(self, steps: Steps, plan: Plan) -> Steps:
        """Let the leading known steps draw into `plan`, and return the others."""
        for number, step in enumerate(steps):
            if not self._is_known(step, plan.form) or _resizes_a_tensor_late(self._known[id(step)], plan):
                return steps[number:]
            chosen = self._known[id(step)].draw(self._prepared[id(step)], plan)
            if chosen and (rest := self._drawn(list(chosen), plan)):
                return [*rest, *steps[number + 1 :]]
        return ()

    def draw(self, size: Shape, seed: int) -> View:
        plan = Plan.of(size, form=self._form)
        plan.of_masks = View(size) if self.pairs else None
        steps: Steps = self._before_end
        if self._fixed_count:
            steps = [*self._drawn(steps[: self._fixed_count], plan), *steps[self._fixed_count :]]
            plan.is_view_settled = True
        plan.rest = self._drawn(steps, plan)
        if not plan.rest and self._ending and len(self._ending.normalisation.mean) in (1, plan.channels):
            plan.patches = self._ending.draw_patches((plan.channels, *plan.size))
        return plan

    def has_drawn_all(self, view: View) -> bool:
        return isinstance(view, Plan) and not view.rest and (view.patches is not None or not self._ending)

    def librarys_cut(self, pixels: Pixels, view: View) -> Pixels:
        """On tensors, torchvision's resize has coarser weights than Pillow's."""
        assert isinstance(view, Plan)
        if not view.has_resized_tensor:
            return cut_of(pixels, view)
        region = pixels if view.region is None else pixels[view.region.rows, view.region.columns]
        mode = v2.InterpolationMode(view.interpolation)
        resized = v2.functional.resize(v2.functional.to_image(region.copy()), list(view.resized), mode).numpy()
        return (resized if view.crop is None else resized[:, view.crop.rows, view.crop.columns]).transpose(1, 2, 0)

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        plan = view
        assert isinstance(plan, Plan)
        images = {"image": plan.flipped_planes(values["image"])}
        if self.pairs:  # paired images come flipped already
            images |= {name: np.ascontiguousarray(values[name]) for name in self.pairs.images}
        masks = self._masks(values) if self.pairs else {}
        results, masks = _carried_out(plan, images, masks)
        form: Form | None = plan.form
        if plan.rest:
            self._generators.seed(seed)
            results, masks, form = self._after_rest(plan, results, masks)
        for name in self.pairs.masks:
            values[name] = masks[name].numpy()
        return self._ended(values, results, form, plan)

    def _after_rest(self, plan: Plan, planes: Values, masks: Values) -> tuple[Values, Values, Form | None]:
        """Run steps as they are written, and go on with our operations wherever the images allow it.

        Return planes and their form, or else the last step's results and None.
        """
        while plan.rest:
            images = {name: _in_form(each, plan.form) for name, each in planes.items()}
            images, masks, steps = self._as_written(plan.rest, images, masks)
            if not steps:
                return images, masks, None
            plan = _plan_for(images)
            plan.rest = self._drawn(steps, plan)
            cuts = {name: plan.flipped_planes(cut_of(_pixels_of(image), plan)) for name, image in images.items()}
            planes, masks = _carried_out(plan, cuts, masks)
        return planes, masks, plan.form

    def _as_written(self, steps: Steps, images: Values, masks: Values) -> tuple[Values, Values, Steps]:
        """Run one step, and further ones until a known step can take the images. Also return the remaining steps."""
        while steps:
            step, *steps = steps
            sample = through_step(step, images | masks) if self._takes_tv_tensors else {"image": step(images["image"])}
            images, masks = {name: sample[name] for name in images}, {name: sample[name] for name in masks}
            if steps and (form := _common_form(images)) and self._is_known(steps[0], form):
                break
        return images, masks, steps

    def _ended(self, values: Values, results: Values, form: Form | None, plan: Plan) -> PixelColumns:
        """`results` are planes if they have a `form`."""
        ending = self._ending
        planes = results if form else {name: _plain_planes(result) for name, result in results.items()}
        if ending and (plan.patches is not None or all(fits(ending.normalisation, each) for each in planes.values())):
            patches = ending.draw_patches(planes["image"].shape) if plan.patches is None else plan.patches
            values |= planes
            return dict.fromkeys(planes, Pending(ending.normalisation, patches))
        if form and not ending:
            values |= planes
            return dict.fromkeys(planes, Pending(SCALING))
        results = {name: _in_form(result, form) for name, result in results.items()} if form else results
        last_steps = ending.steps if ending else []
        return with_results(values, {name: _through(last_steps, result) for name, result in results.items()})


def _as_known(step: Any) -> Known | None:
    known = KNOWN_STEPS.get(library_name(step))
    return None if known is None or known.why_not(step) else known


def _is_known_on_tensors(step: Any) -> bool:
    """v1 has other arithmetic for tensors than v2."""
    known = KNOWN_STEPS.get(library_name(step))
    if known is None or not known.takes_tensors or not is_v2(step):
        return False
    return not hasattr(step, "antialias") or (step.antialias is True and filter_name(step.interpolation) != "lanczos")


def _resizes_a_tensor_late(known: Known, plan: Plan) -> bool:
    """torch's resize is a level from ours, which later steps may magnify. The probe allows that in the view alone."""
    return plan.is_tensor and known.resizes and (plan.is_view_settled or plan.is_view_resized)


def _why_no_start(steps: Sequence[Any]) -> str:
    known = KNOWN_STEPS.get(library_name(steps[0])) if steps else None
    if steps and known and library_name(steps[0]) in (*_FIXED_SIZINGS, *_RANDOM_SIZINGS):
        return f"its {name_of(steps[0])} {known.why_not(steps[0]) or 'gets tensors, which it resizes in its own way'}"
    return f"it begins with {name_of(steps[0]) if steps else 'no step'}, and not with a plain crop or resize"


def _carried_out(plan: Plan, images: Values, masks: Values) -> tuple[Values, Values]:
    """The view has been applied to the images, but not to the masks and the coordinates."""
    for name, mask in list(masks.items()):
        if name == COORDINATES:
            plan.move(mask)
            continue
        for step, drawn in plan.moves:
            masks[name] = step.transform(masks[name], drawn)
    return {name: operations.in_turn(plan.operations, planes) for name, planes in images.items()}, masks


def _in_form(planes: Any, form: Form) -> Any:
    """A tensor is a copy, since a step may work in place."""
    if form == "pil":
        return as_image(planes.transpose(1, 2, 0))
    tensor = torch.from_numpy(np.array(planes, order="C"))
    return tv_tensors.Image(tensor) if form == "tv_tensor" else tensor


def _form_of(image: Any) -> Form | None:
    """Return None for anything that our operations cannot take."""
    if isinstance(image, Image.Image):
        return "pil" if image.mode in ("RGB", "L") and image.width * image.height else None
    form: Any = next((form for form, kind in TYPE_OF_FORM.items() if type(image) is kind), None)
    return form if form and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3) else None


def _common_form(images: Values) -> Form | None:
    forms = {(_form_of(image), getattr(image, "shape", None)) for image in images.values()}
    return forms.pop()[0] if len(forms) == 1 else None


def _plan_for(images: Values) -> Plan:
    """Begin a plan for what a step has returned."""
    image, form = images["image"], _common_form(images)
    assert form is not None
    channels, height, width = (len(image.getbands()), image.height, image.width) if form == "pil" else image.shape
    plan = Plan.of((height, width), channels, form)
    plan.is_view_settled = plan.is_tensor  # see _resizes_a_tensor_late
    return plan


def _pixels_of(image: Any) -> Pixels:
    return np.atleast_3d(np.asarray(image)) if isinstance(image, Image.Image) else image.numpy().transpose(1, 2, 0)


def _contiguous(value: Any) -> Any:
    return tv_tensors.wrap(value.contiguous(), like=value) if type(value) is tv_tensors.Image else value.contiguous()


def _step_that_leaves_pairs(steps: list[Any]) -> Any:
    for step in with_inner_steps(steps):
        if not isinstance(step, v2.Transform) or isinstance(step, _LEAVE_PAIRS_BEHIND) or name_of(step) in _LOSE_POINTS:
            return step
    return None


def _through(steps: Steps, value: Any) -> Any:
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
    steps = [replacement for step in steps for replacement in replacements.get(type(step), [keeping_labels(step)])]
    # Steps for boxes alone often stand last, where they would hide the pipeline's ending.
    last = list(takewhile(lambda step: library_name(step) in (*_FOR_BOXES, *_CONVERSIONS), reversed(steps)))[::-1]
    return steps[: len(steps) - len(last)] + sorted(last, key=lambda step: library_name(step) in _CONVERSIONS)
