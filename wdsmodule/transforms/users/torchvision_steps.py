"""The steps of torchvision that are known by their exact type: how a pipeline may start, and how it may end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import geometry
from wdsmodule.transforms.finishing import Normalisation
from wdsmodule.transforms.users.pipeline import SCALING, name_of, normalisation_of
from wdsmodule.transforms.views import View

TO_TENSOR = ("ToImage", "PILToTensor")  # which keep uint8


def kind_of(step: Any) -> str | None:
    """Return the name of a step that is torchvision's own, and has been neither subclassed nor patched."""
    name = type(step).__name__
    is_own = type(step) in (getattr(v1, name, None), getattr(v2, name, None))
    has_hooks = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    is_patched = is_own and vars(step).keys() & {"forward", "transform", "get_params", "make_params"}
    return name if is_own and not has_hooks and not is_patched else None


def flattened(transform: Any) -> list[Any]:
    if kind_of(transform) != "Compose":
        return [transform]
    return [step for inner in transform.transforms for step in flattened(inner)]


def with_inner_steps(steps: Sequence[Any]) -> list[Any]:
    return [own for step in steps for own in (step, *with_inner_steps(getattr(step, "transforms", ())))]


@dataclass(slots=True)
class StartView(View):
    """A view that stands for the steps of a start."""

    moves: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with what it has drawn


@dataclass(frozen=True)
class Start:
    """A resize, a crop or both, and a flip right after them."""

    resize: Any = None  # a Resize or a RandomResizedCrop
    crop: Any = None
    flip: Any = None

    @classmethod
    def of(cls, steps: Sequence[Any], *, on_tensors: bool) -> Start | str:
        """Return the reason if there is none."""
        rest = list(steps)

        def taken(*kinds: str) -> Any:
            return rest.pop(0) if rest and kind_of(rest[0]) in kinds else None

        resize = taken("Resize", "RandomResizedCrop")
        if resize is not None and (doubt := _doubt_of_resize(resize, on_tensors=on_tensors)):
            return f"its {name_of(resize)} {doubt}"
        may_crop = kind_of(resize) != "RandomResizedCrop" and rest and not getattr(rest[0], "padding", None)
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
        return self.shape is not None and not {kind_of(self.resize), kind_of(self.crop)} & _RANDOM_CROPS

    def draw(self, size: Shape) -> StartView | None:
        """Make torchvision's own draws. Return None, with the generator as it was, where the pixels would differ."""
        is_bicubic = self.resize is not None and _filter_of(self.resize) == "bicubic"
        state = torch.get_rng_state() if is_bicubic else None
        view = StartView(size, "bicubic" if is_bicubic else "bilinear", of_masks=View(size), is_exact=True)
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
            if height > view.resized[0] or width > view.resized[1]:  # it pads, or refuses
                return None
            view.crop = _drawn_box(self.crop, view.resized, view)
        if self.flip is not None and torch.rand(1) < self.flip.p:
            view.flipped = True
            view.moves.append((self.flip, {}))
        return view


_RANDOM_CROPS = {"RandomResizedCrop", "RandomCrop"}


def _filter_of(step: Any) -> str:
    return getattr(step.interpolation, "value", step.interpolation)


def _doubt_of_resize(step: Any, *, on_tensors: bool) -> str | None:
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
    """A draw looks at nothing but the size."""
    return torch.zeros((), dtype=torch.uint8, device="cpu").expand(3, *size)


def _drawn_box(step: Any, size: Shape, view: StartView) -> Box:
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


def ending(steps: Sequence[Any]) -> tuple[int, Normalisation | None]:
    """Return where the steps begin that only make a tensor, scale it and normalise it, and what they amount to."""
    rest = list(steps)

    def taken(*kinds: str) -> Any:
        return rest.pop() if rest and kind_of(rest[-1]) in kinds else None

    taken("ToPureTensor")
    normalize = taken("Normalize")
    normalisation = SCALING if normalize is None else normalisation_of(normalize.mean, normalize.std)
    scaling = taken("ToTensor", "ToDtype", "ConvertImageDtype")
    if normalisation is None or not _scales_to_float(scaling):
        return len(steps), None
    if kind_of(scaling) != "ToTensor":
        taken(*TO_TENSOR)
    return len(rest), normalisation


def _scales_to_float(step: Any) -> bool:
    if kind_of(step) == "ToDtype" and isinstance(step.dtype, dict):
        masks = step.dtype.get(tv_tensors.Mask, step.dtype.get("others", torch.float32))
        return step.scale and step.dtype.get(tv_tensors.Image) is torch.float32 and masks in (None, torch.int64)
    return step is not None and getattr(step, "dtype", torch.float32) is torch.float32 and getattr(step, "scale", True)
