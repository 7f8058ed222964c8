"""The steps of torchvision, v1 and v2, and of timm that our operations stand in for. `KNOWN_STEPS` has them all.

Each function here makes the draws that its step would make, in the same order, and adds their outcome to a plan.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import operations, timm_steps
from wdsmodule.transforms.augment import named_operation
from wdsmodule.transforms.compiled import AUGMENT_KERNELS, RESIZE_KERNELS
from wdsmodule.transforms.geometry import largest_box
from wdsmodule.transforms.operations import Affine, Fill, Planes
from wdsmodule.transforms.plan import Form, Plan

Steps = Sequence[Any]

TYPE_OF_FORM = {"pil": Image.Image, "tensor": torch.Tensor, "tv_tensor": tv_tensors.Image}
_METHODS = {"forward", "transform", "get_params", "make_params"}
_AUTO_AUGMENT_BINS = 10


@dataclass(frozen=True)
class Known:
    draw: Callable[[Any, Plan], Steps | None]  # a container returns the steps that it has chosen
    kernels: Sequence[str] = ()
    takes_tensors: bool = True  # if not, torchvision's results on tensors are others than on PIL images
    why_not: Callable[[Any], str | None] = lambda step: None  # names a setting that only the step itself can do
    prepared: Callable[[Any], Any] = lambda step: step  # what `draw` gets in the place of the step

    @property
    def resizes(self) -> bool:
        return self.kernels == RESIZE_KERNELS


def library_name(step: Any) -> str | None:
    """Return the name of a step that is its library's own, and has been neither subclassed nor patched."""
    kind = type(step)
    is_timms = kind.__module__.startswith("timm.data.")
    if not is_timms and kind not in (getattr(v1, kind.__name__, None), getattr(v2, kind.__name__, None)):
        return None
    has_hooks = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    if has_hooks or vars(step).keys() & _METHODS:
        return None
    return f"timm.{kind.__name__}" if is_timms else kind.__name__


def is_v2(step: Any) -> bool:
    return isinstance(step, v2.Transform)


# Draws


def happens(probability: float) -> bool:
    return torch.empty(()).uniform_().item() < probability


def _index_below(count: int) -> int:
    return int(torch.randint(count, ()))


@lru_cache(maxsize=1024)
def blank_image(channels: int, size: Shape) -> torch.Tensor:
    """Return an image for a step to draw its parameters from, which looks at nothing but the shape."""
    return torch.zeros((), dtype=torch.uint8, device="cpu").expand(channels, *size)


def _blank(plan: Plan) -> torch.Tensor:
    return blank_image(plan.channels, plan.size)


def _drawn_move(step: Any, plan: Plan) -> dict[str, Any]:
    """Make the draws of a step of v2 that moves masks too."""
    drawn = step.make_params([_blank(plan)])
    plan.moves.append((step, drawn))
    return drawn


# Settings


def filter_name(interpolation: Any) -> Any:
    if isinstance(interpolation, int):
        return Image.Resampling(interpolation).name.lower()
    return getattr(interpolation, "value", interpolation)


def _why_not_filter(step: Any, known: Sequence[str]) -> str | None:
    given = step.interpolation if isinstance(step.interpolation, (list, tuple)) else [step.interpolation]
    return next((f"has the filter {name}" for name in map(filter_name, given) if name not in known), None)


def _why_not_resize(step: Any) -> str | None:
    return _why_not_filter(step, ("bilinear", "bicubic", "lanczos"))


def _why_not_resized_crop(step: Any) -> str | None:
    """Its draws are not made by its own methods here, so a patch of those would be missed."""
    methods = [getattr(step, name) for name in ("get_params", "make_params") if hasattr(step, name)]
    is_patched = any(not method.__module__.startswith("torchvision.") for method in methods)
    return "has been patched" if is_patched else _why_not_resize(step)


def _fill(step: Any, form: Form) -> Fill:
    fill = step.fill
    if isinstance(fill, dict):
        fill = fill.get(TYPE_OF_FORM[form], fill.get("others"))
    if isinstance(fill, (list, tuple)):
        return tuple(map(int, fill))
    return (int(fill or 0),)


def _why_not_fill(step: Any) -> str | None:
    is_level = all(0 <= level <= 255 for form in TYPE_OF_FORM for level in _fill(step, form))  # type: ignore[arg-type]
    return None if is_level else "has a fill outside 0 to 255"


def _why_not_affine(step: Any) -> str | None:
    if getattr(step, "expand", False):
        return "expands the image"
    return _why_not_filter(step, ("nearest", "bilinear", "bicubic")) or _why_not_fill(step)


def _sides(padding: Any) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of a padding."""
    left, top, right, bottom = (([padding or 0] if not isinstance(padding, Sequence) else list(padding)) * 4)[:4]
    return left, top, right, bottom


def _why_not_padding(step: Any) -> str | None:
    if min(_sides(step.padding)) < 0:
        return "has a negative padding"
    pads_twice = not is_v2(step) and step.padding and getattr(step, "pad_if_needed", False)
    return "pads twice" if pads_twice and step.padding_mode != "constant" else _why_not_fill(step)


# Crops and resizes


def _resized(size: Shape, wanted: int | Sequence[int] | None, longest: int | None = None) -> Shape:
    if isinstance(wanted, Sequence) and len(wanted) == 2:
        return wanted[0], wanted[1]
    if wanted is None:
        long = longest or 0
        short = int(long * min(size) / max(size))
    else:
        short = wanted if isinstance(wanted, int) else wanted[0]
        long = int(short * max(size) / min(size))
    if longest is not None and long > longest:
        short, long = int(longest * short / long), longest
    return (long, short) if size[1] <= size[0] else (short, long)


def _resize(step: Any, plan: Plan) -> None:
    plan.moves.append((step, {}))
    plan.add_resize(_resized(plan.size, step.size, step.max_size), filter_name(step.interpolation))


def _random_resize(step: Any, plan: Plan) -> None:
    plan.add_resize(_resized(plan.size, _drawn_move(step, plan)["size"]), filter_name(step.interpolation))


def _resized_crop(step: Any, plan: Plan) -> None:
    box = _random_box(plan.size, step.scale, step.ratio)
    plan.moves.append((step, box._asdict()))
    plan.add_crop(box)
    plan.add_resize(_resized(plan.size, step.size), filter_name(step.interpolation))


def _random_box(size: Shape, scale: Sequence[float], ratio: tuple[float, float]) -> Box:
    """torchvision's own function spends five times as long on the same draws."""
    log_ratio = _logarithms(*ratio)
    for _ in range(10):
        area = size[0] * size[1] * torch.empty(()).uniform_(*scale).item()
        aspect = torch.empty(()).uniform_(*log_ratio).exp_().item()
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            return Box(_index_below(size[0] - height + 1), _index_below(size[1] - width + 1), height, width)
    return largest_box(*size, ratio)


@cache
def _logarithms(*values: float) -> list[float]:
    return torch.tensor(values).log().tolist()


def _timm_resized_crop(step: Any, plan: Plan) -> None:
    box, size = Box(*step.get_params(_blank(plan), step.scale, step.ratio)), _resized(plan.size, step.size)
    filter = filter_name(timm_steps.chosen_filter(step.interpolation))
    # Of a tiny image, timm may draw an empty box. Pillow makes that black, as is all beyond the image.
    plan.add_crop(box if box.height * box.width else Box(*plan.size, *size))
    plan.add_resize(size, filter)


def _centre_crop(step: Any, plan: Plan) -> None:
    def start(side: int, kept: int) -> int:
        return round((side - kept) / 2) if kept <= side else -((kept - side) // 2)

    plan.moves.append((step, {}))
    plan.add_crop(Box(start(plan.size[0], step.size[0]), start(plan.size[1], step.size[1]), *step.size))


def _random_crop(step: Any, plan: Plan) -> None:
    if is_v2(step):
        drawn = _drawn_move(step, plan)
        (left_side, top_side, _, _), top, left = drawn["padding"], drawn["top"], drawn["left"]
    else:
        left_side, top_side, right_side, bottom_side = _sides(step.padding)
        height, width = plan.size[0] + top_side + bottom_side, plan.size[1] + left_side + right_side
        if step.pad_if_needed:
            more_rows, more_columns = max(0, step.size[0] - height), max(0, step.size[1] - width)
            top_side, height = top_side + more_rows, height + 2 * more_rows
            left_side, width = left_side + more_columns, width + 2 * more_columns
        top, left, _, _ = step.get_params(blank_image(plan.channels, (height, width)), step.size)
    plan.add_crop(Box(top - top_side, left - left_side, *step.size), _fill(step, plan.form), step.padding_mode)


def _pad(step: Any, plan: Plan) -> None:
    left, top, right, bottom = _sides(step.padding)
    plan.moves.append((step, {}))
    box = Box(-top, -left, plan.size[0] + top + bottom, plan.size[1] + left + right)
    plan.add_crop(box, _fill(step, plan.form), step.padding_mode)


# Other moves


def _mirror(step: Any, plan: Plan) -> None:
    if happens(step.p):
        plan.moves.append((step, {}))
        plan.add_mirror()


def _upside_down(step: Any, plan: Plan) -> None:
    if happens(step.p):
        plan.moves.append((step, {}))
        plan.add_upside_down()


def _rotation(step: Any, plan: Plan) -> None:
    matrix = operations.rotation(step.get_params(step.degrees), plan.size, step.center)
    plan.add_move(Affine(matrix, filter_name(step.interpolation), _fill(step, plan.form)))


def _affine(step: Any, plan: Plan) -> None:
    height, width = plan.size
    drawn = step.get_params(step.degrees, step.translate, step.scale, step.shear, [width, height])
    matrix = v1.functional._get_inverse_affine_matrix(step.center or [width / 2, height / 2], *drawn)
    plan.add_move(Affine(tuple(matrix), filter_name(step.interpolation), _fill(step, plan.form)))


# Colours


def _by_chance(operation: Callable[..., Planes], *settings: str) -> Callable[[Any, Plan], None]:
    """`settings` name the step's attributes that the operation takes."""

    def draw(step: Any, plan: Plan) -> None:
        if happens(step.p):
            plan.add(operation, *(getattr(step, name) for name in settings))

    return draw


_JITTERS = (operations.brightness, operations.contrast, operations.saturation, operations.hue)
_JITTER_KERNELS = ("scale_levels", "greys", "blend", "turn_hue", "turn_hue_of_tensor")


def _jitter(step: Any, plan: Plan) -> None:
    order, *factors = step.get_params(step.brightness, step.contrast, step.saturation, step.hue)
    for number in order.tolist():
        if factors[number] is not None:
            plan.add(_JITTERS[number], factors[number], plan.is_tensor)


def _photometric_distortion(step: Any, plan: Plan) -> None:
    drawn = step.make_params([_blank(plan)])
    for number in (0, 1, 2, 3) if drawn["contrast_before"] else (0, 2, 3, 1):
        if (factor := drawn[f"{_JITTERS[number].__name__}_factor"]) is not None:
            plan.add(_JITTERS[number], factor, plan.is_tensor)
    if drawn["channel_permutation"] is not None:
        plan.add(operations.reorder_channels, drawn["channel_permutation"].tolist())


def _grey(step: Any, plan: Plan) -> None:
    plan.channels = step.num_output_channels
    plan.add(operations.grey, plan.channels, plan.is_tensor)


def _random_grey(step: Any, plan: Plan) -> None:
    if happens(step.p):
        plan.add(operations.grey, plan.channels, plan.is_tensor)


def _rgb(step: Any, plan: Plan) -> None:
    if plan.channels == 1:
        plan.channels = 3
        plan.add(operations.grey, 3)


def _blur(step: Any, plan: Plan) -> None:
    width, height = step.kernel_size
    plan.add(operations.gaussian_blur, (height, width), step.get_params(*step.sigma))


# Automatic augmentations

_Space = dict[str, tuple[list[float], bool]]  # by operation: its magnitudes, if it has any, and whether they are signed
_SPACES: WeakKeyDictionary[Any, dict[object, _Space]] = WeakKeyDictionary()
_MOST_SPACES = 64  # of one step, which has one for each size of image


def _space(step: Any, bins: int, size: Shape) -> _Space:
    """torchvision works its magnitudes out at each call, which takes longer than most operations do."""
    spaces = _SPACES.setdefault(step, {})
    if (bins, size) not in spaces:
        if len(spaces) >= _MOST_SPACES:
            spaces.clear()
        spaces[bins, size] = dict(_v2_space(step, bins, size) if is_v2(step) else _v1_space(step, bins, size))
    return spaces[bins, size]


def _v1_space(step: Any, bins: int, size: Shape) -> Iterator[tuple[str, tuple[list[float], bool]]]:
    arguments = (bins,) if isinstance(step, v1.TrivialAugmentWide) else (bins, size)
    for name, (magnitudes, is_signed) in step._augmentation_space(*arguments).items():
        yield name, (magnitudes.tolist() if magnitudes.ndim else [], is_signed)


def _v2_space(step: Any, bins: int, size: Shape) -> Iterator[tuple[str, tuple[list[float], bool]]]:
    for name, (magnitudes_for, is_signed) in step._AUGMENTATION_SPACE.items():
        magnitudes, white = magnitudes_for(bins, *size), 255.0 if name == "Solarize" else 1
        yield name, ([] if magnitudes is None else [white * value for value in magnitudes.tolist()], is_signed)


def _add_named(step: Any, plan: Plan, name: str, magnitude: float) -> None:
    plan.add(named_operation(name, magnitude, plan.size, filter_name(step.interpolation), _fill(step, plan.form)))


def _random_operation(step: Any, plan: Plan, level: int | None) -> None:
    space = _space(step, step.num_magnitude_bins, plan.size)
    name = list(space)[_index_below(len(space))]
    magnitudes, is_signed = space[name]
    magnitude = magnitudes[_index_below(len(magnitudes)) if level is None else level] if magnitudes else 0.0
    is_negative = is_signed and (happens(0.5) if is_v2(step) else _index_below(2))
    _add_named(step, plan, name, -magnitude if is_negative else magnitude)


def _rand_augment(step: Any, plan: Plan) -> None:
    for _ in range(step.num_ops):
        _random_operation(step, plan, step.magnitude)


def _auto_augment(step: Any, plan: Plan) -> None:
    space = _space(step, _AUTO_AUGMENT_BINS, plan.size)
    if is_v2(step):
        chain = step._policies[_index_below(len(step._policies))]
        chosen = [(name, level, space[name][1] and happens(0.5)) for name, p, level in chain if happens(p)]
    else:
        number, draws, signs = step.get_params(len(step.policies))
        links = zip(step.policies[number], draws.tolist(), signs.tolist(), strict=True)
        chosen = [(name, level, space[name][1] and not sign) for (name, p, level), draw, sign in links if draw <= p]
    for name, level, is_negative in chosen:
        magnitude = space[name][0][level] if space[name][0] else 0.0
        _add_named(step, plan, name, -magnitude if is_negative else magnitude)


def _timm_policy(twin: Any, plan: Plan) -> None:
    twin(plan)


# Containers and conversions


def _choice(step: Any, plan: Plan) -> Steps:
    if is_v2(step):
        return [step.transforms[int(torch.multinomial(torch.tensor(step.p), 1))]]
    return random.choices(step.transforms, weights=step.p)


def _order(step: Any, plan: Plan) -> Steps:
    if is_v2(step):
        return [step.transforms[number] for number in torch.randperm(len(step.transforms)).tolist()]
    random.shuffle(steps := list(step.transforms))
    return steps


def _becomes(form: Form, step: Any, plan: Plan) -> None:
    plan.form = form


def _why_not_idle(step: Any) -> str | None:
    return None if step.dtype is torch.uint8 else "changes the type"


_TIMM_POLICY = Known(_timm_policy, AUGMENT_KERNELS, False, timm_steps.why_policy_is_unknown, timm_steps.drawing_twin)

KNOWN_STEPS: dict[str | None, Known] = {
    "Resize": Known(_resize, RESIZE_KERNELS, why_not=_why_not_resize),
    "RandomResize": Known(_random_resize, RESIZE_KERNELS, why_not=_why_not_resize),
    "RandomShortestSize": Known(_random_resize, RESIZE_KERNELS, why_not=_why_not_resize),
    "ScaleJitter": Known(_random_resize, RESIZE_KERNELS, why_not=_why_not_resize),
    "RandomResizedCrop": Known(_resized_crop, RESIZE_KERNELS, why_not=_why_not_resized_crop),
    "timm.RandomResizedCropAndInterpolation": Known(_timm_resized_crop, RESIZE_KERNELS, False, _why_not_resize),
    "CenterCrop": Known(_centre_crop),
    "RandomCrop": Known(_random_crop, why_not=_why_not_padding),
    "Pad": Known(_pad, why_not=_why_not_padding),
    "RandomHorizontalFlip": Known(_mirror, ["mirror"]),
    "RandomVerticalFlip": Known(_upside_down),
    "RandomRotation": Known(_rotation, ["affine_nearest", "affine_filtered"], False, _why_not_affine),
    "RandomAffine": Known(_affine, ["affine_nearest", "affine_filtered"], False, _why_not_affine),
    "ColorJitter": Known(_jitter, _JITTER_KERNELS),
    "RandomPhotometricDistort": Known(_photometric_distortion, _JITTER_KERNELS),
    "Grayscale": Known(_grey, ["greys"]),
    "RandomGrayscale": Known(_random_grey, ["greys"]),
    "RGB": Known(_rgb),
    "GaussianBlur": Known(_blur, ["blur"]),
    "RandomInvert": Known(_by_chance(operations.invert)),
    "RandomPosterize": Known(_by_chance(operations.posterize, "bits")),
    "RandomSolarize": Known(_by_chance(operations.solarize, "threshold")),
    "RandomAutocontrast": Known(_by_chance(operations.autocontrast), ["look_up"], takes_tensors=False),
    "RandomEqualize": Known(_by_chance(operations.equalize), ["count_levels", "look_up"]),
    "RandomAdjustSharpness": Known(_by_chance(operations.sharpness, "sharpness_factor"), ["smooth", "blend"], False),
    "TrivialAugmentWide": Known(partial(_random_operation, level=None), AUGMENT_KERNELS, False, _why_not_affine),
    "RandAugment": Known(_rand_augment, AUGMENT_KERNELS, False, _why_not_affine),
    "AutoAugment": Known(_auto_augment, AUGMENT_KERNELS, False, _why_not_affine),
    "timm.RandAugment": _TIMM_POLICY,
    "timm.AutoAugment": _TIMM_POLICY,
    "Compose": Known(lambda step, plan: step.transforms),
    "RandomApply": Known(lambda step, plan: step.transforms if happens(step.p) else ()),
    "RandomChoice": Known(_choice),
    "RandomOrder": Known(_order),
    "Identity": Known(lambda step, plan: None),
    "SanitizeBoundingBoxes": Known(lambda step, plan: plan.drop_small_boxes(step.min_size, step.min_area)),
    "ClampBoundingBoxes": Known(lambda step, plan: None),  # ours are always clamped, and always corners
    "ConvertBoundingBoxFormat": Known(lambda step, plan: None),
    "ToImage": Known(partial(_becomes, "tv_tensor")),
    "PILToTensor": Known(partial(_becomes, "tensor"), takes_tensors=False),
    "timm.MaybePILToTensor": Known(partial(_becomes, "tensor"), takes_tensors=False),
    "ToDtype": Known(lambda step, plan: None, why_not=_why_not_idle),
}
