"""Images and masks that share the view of a sample's image, also where they are stored at another scale."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.config.columns import Column
from wdsmodule.doubts import Doubt, Notice
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.kinds.images import levels_of
from wdsmodule.kinds.kind import Kind, OpenPicture, SampleContext, open_header
from wdsmodule.sample import Box, Limits, Shape, scaled
from wdsmodule.transforms.decode import Picture, check_scale
from wdsmodule.transforms.depth import doubts_of_depth
from wdsmodule.transforms.geometry import View, cut_of
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.operations import in_turn
from wdsmodule.transforms.plan import Plan
from wdsmodule.transforms.stored import is_beyond_pillow, stored_pixels

ARRAYS_HAVE_NO_VIEW = (
    "holds arrays, which have no view for pairs to share. If a Dataset's transform makes them, give that as "
    "train_transform instead. Otherwise use extras, or store the arrays as TIFFs and set image_mode='stored'."
)
MIXED_MODES = (
    "Each keeps its stored values, so white may be 1 in one and 255 in another. Store all in one mode, or allow this "
    "and make them alike in sample_transform."
)
_NARROW_TYPES = (np.uint8, np.int16, np.int32)  # in which a batch of masks travels, to be widened on arrival
_GREYS = bytes(level for level in range(256) for _ in range(3))


@dataclass(frozen=True)
class Paired(Kind):
    name: str
    scale: int | None = None

    is_file = follows_view = True
    options: ClassVar[tuple[str, ...]] = ("scale",)

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        return cls(name, column.scale)

    @property
    def factor(self) -> int:
        """How many times as large as the image it is delivered."""
        return self.scale or 1

    def absent(self, fill: Any) -> None:
        return None

    def check(self, value: Any, image_size: Shape, open_picture: OpenPicture) -> Any:
        """Return the opened picture, or the array."""
        opened = open_picture(value) if isinstance(value, bytes) else value
        size, wanted = _size_of(opened), scaled(image_size, self.factor)
        if self.factor == 1:
            check_scale(self.name, size, image_size)
        elif not all(0 <= side - least < self.factor for side, least in zip(size, wanted, strict=True)):
            raise SampleError(
                f"has {self.name!r} of {size[1]} x {size[0]} pixels, which is not {self.factor} times its image's "
                f"{image_size[1]} x {image_size[0]}"
            )
        return opened

    def doubts_beside(self, checked: Sequence[tuple[Any, Shape]]) -> list[Doubt]:
        sides = np.array([[_size_of(opened), size] for opened, size in checked]).reshape(-1, 2, 2)
        factor = int((sides[:, 0] // sides[:, 1]).min(initial=1 << 30))
        if self.scale or not checked or factor < 2 or (sides[:, 0] // factor != sides[:, 1]).any():
            return []
        finding = f"has {self.name!r} at {factor} times the size of its images, and would shrink it to theirs."
        remedy = f"Name it in columns with scale={factor} to keep its resolution, or with scale=1 to have it shrunk."
        return [Doubt("unclear_pair", finding, remedy)]

    def doubt_of(self, opened: Any, image_size: Shape, orientation: int) -> Doubt | None:
        """After a quarter turn, `check` tells by the shape whether a pair is upright, unless the image is square."""
        keeps_its_shape = orientation <= 4 or image_size[0] == image_size[1]
        if orientation == 1 or getattr(opened, "orientation", 1) != 1 or not keeps_its_shape:
            return None
        return Doubt(
            "unclear_pair",
            f"is turned as its EXIF says, and its {self.name!r} is not.",
            "If that matches the stored pixels, set exif_transpose=False. If it is upright, all is well.",
        )

    def render(self, value: Any, context: SampleContext) -> Any:
        if context.view is None and not context.image_size[0]:
            raise Ambiguous(ARRAYS_HAVE_NO_VIEW)
        opened = self.check(value, context.image_size, context.settings.open_picture)
        context.doubt = context.doubt or self.doubt_of(opened, context.image_size, context.orientation)
        whole = View(
            context.image_size, of_masks=View(context.image_size) if context.settings.recipe.is_users_code else None
        )
        view, size = context.view or whole, scaled(context.image_size, self.factor)
        return self.viewed(opened, view if self.factor == 1 else view.scaled(self.factor), size, context)

    def viewed(self, opened: Any, view: View, size: Shape, context: SampleContext, /) -> NDArray[Any]:
        """`view` is of an image of `size`."""
        raise NotImplementedError


class PairedImage(Paired):
    gives_pixels = True

    def doubts(self, values: Sequence[Any], open_picture: OpenPicture) -> list[Doubt]:
        return list(map(self._of_this_pair, doubts_of_depth(levels_of(values, open_picture), len(values))))

    def _of_this_pair(self, doubt: Doubt) -> Doubt:
        return replace(doubt, remedy=f"That is its {self.name!r}. To keep its values, name it as a mask.")

    def decode(self, stored: Any) -> bytes:
        if not isinstance(stored, bytes):
            raise SampleError(f"has an array of {stored.shape} for {self.name!r}. Only a mask may be one")
        return stored

    def viewed(self, picture: Picture, view: View, size: Shape, context: SampleContext) -> Pixels:
        if picture.size == size:
            pixels = context.cutters[self.name].cut(context.number, picture, view)
        elif self.factor > 1:  # the rows and columns that the smaller image has no pixel for are left out
            pixels = cut_of(picture.pixels(Box(0, 0, *size)), view)
        else:
            method = Image.Resampling[view.interpolation.upper()]
            area = _area(view, size, picture.size)
            pixels = np.asarray(picture.pil().resize(view.shape[::-1], method, area))
        if picture.doubt:
            context.doubt = self._of_this_pair(picture.doubt)
        planes = view.flipped_planes(pixels)
        if isinstance(view, Plan) and self.factor > 1:
            return in_turn(view.operations, planes)
        return planes if view.augmentation is None else view.augmentation.moved(planes)


@dataclass(frozen=True)
class Mask(Paired):
    mode: str = ""  # Pillow's, of most of the probed masks; empty for arrays
    fill: float | None = None  # in the place of the recipe's `mask_fill`

    options = ("scale", "fill")

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        if isinstance(column.fill, str):
            raise ConfigError(f"The fill of {name!r} is text. Give a number, such as 255.")
        return cls(name, column.scale, fill=column.fill)

    def fitted(self, values: Sequence[Any]) -> Kind:
        modes = Counter[str]()
        for data in (value for value in values if isinstance(value, bytes)):
            with suppress(SampleError):
                modes[_mode_of(open_header(data))] += 1
        return replace(self, mode=min(modes, key=lambda mode: (-modes[mode], len(mode), mode), default=""))

    def doubt_of(self, opened: Any, image_size: Shape, orientation: int) -> Doubt | None:
        if isinstance(opened, Picture) and opened.format == "JPEG":
            finding = f"has a JPEG mask in {self.name!r}, whose compression adds values near every edge."
            return Doubt("mask_values", finding, "Store the masks as PNGs, or allow this and round them yourself.")
        if isinstance(opened, Picture) and modes_clash(mode := _mode_of(opened), self.mode):
            finding = f"has a mask of the mode {mode} in {self.name!r}, and the others have {self.mode}."
            return Doubt("mask_values", finding, MIXED_MODES)
        return super().doubt_of(opened, image_size, orientation)

    def doubts(self, values: Sequence[Any], open_picture: OpenPicture) -> list[Doubt]:
        colours = set()
        for data in (value for value in values if isinstance(value, bytes)):
            with suppress(SampleError), open_picture(data).opened() as image:
                colours |= _used_colours(image)
        if len(dict(colours)) < len(colours):
            finding = f"has masks in {self.name!r} whose palettes differ, so one index stands for several colours."
            remedy = "A mask gives its indices. If the colours are the classes, store the masks as grey or RGB PNGs."
            return [Doubt("mask_values", finding, remedy)]
        return []

    def check(self, value: Any, image_size: Shape, open_picture: OpenPicture) -> Any:
        if not isinstance(value, bytes) and value.ndim == 3 and value.shape[:2] == image_size != value.shape[1:]:
            raise SampleError(f"has an array of {value.shape} for {self.name!r}. Store its channels first")
        return super().check(value, image_size, open_picture)

    def decode(self, stored: Any) -> Any:
        if isinstance(stored, bytes) and is_beyond_pillow(stored, Limits()):
            bands = stored_pixels(stored, Limits(), exif_transpose=False)
            return bands[0] if len(bands) == 1 else bands
        if not isinstance(stored, bytes) and (stored.ndim not in (2, 3) or not stored.size):
            raise SampleError(f"has an array of {stored.shape} for {self.name!r}. A mask has 2 or 3 axes")
        return stored

    def viewed(self, opened: Any, view: View, size: Shape, context: SampleContext) -> NDArray[Any]:
        values = self._values_of(opened) if isinstance(opened, Picture) else opened
        values = values[..., : size[0], : size[1]] if self.factor > 1 else values
        if view.of_masks is not None:
            is_at_scale = values.shape[-2:] == size
            return values if is_at_scale else _nearest_values(values, view.of_masks, size)
        mask = _nearest_values(values, view, size)
        places = view.augmentation.places(view.shape) if view.augmentation else None
        if places is None:
            return mask
        mask = widened(mask)  # so that it holds any fill
        fill = mask.dtype.type((context.settings.recipe.mask_fill or 0) if self.fill is None else self.fill)
        return np.where(places >= 0, mask.reshape(*mask.shape[:-2], -1)[..., places], fill)

    def _values_of(self, picture: Picture) -> NDArray[Any]:
        """An editor may have saved one mask with an alpha channel that says nothing."""
        if picture.has_deep_colours():  # the picture has passed the user's limits
            return stored_pixels(
                picture.data, Limits(max_pixels=math.prod(picture.size)), exif_transpose=picture.orientation != 1
            )
        values = picture.stored_values()
        has_idle_alpha = values.ndim == 3 and _mode_of(picture) == f"{self.mode}A" and (values[-1] == 255).all()
        if not has_idle_alpha:
            return values
        return values[0] if self.mode == "L" else values[:-1]

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        if len(shapes := {mask.shape for mask in values}) > 1:
            raise ConfigError(
                f"The masks {self.name!r} of one batch have the shapes {listed(shapes)}. Store all in one mode."
            )
        masks = np.stack(values)
        return masks if masks.dtype in _NARROW_TYPES else widened(masks)


def _size_of(opened: Any) -> Shape:
    return opened.size if isinstance(opened, Picture) else opened.shape[-2:]


def widened(mask: NDArray[Any]) -> NDArray[Any]:
    """Return a mask in the type that the model gets."""
    return mask.astype(np.float32 if mask.dtype.kind == "f" else np.int64, order="C")


def _mode_of(picture: Picture) -> str:
    """A palette in which each index is its own grey gives the values that a grey image would."""
    mode, palette = picture.mode_and_palette()
    return "L" if mode == "P" and _GREYS.startswith(palette) else mode


def modes_clash(mode: str, other: str) -> bool:
    """Say whether one class has different values in two modes, as white is 1 in one and 255 in another."""
    return mode != other and {mode, other} <= {"1", "L", "P"}


def _used_colours(image: Image.Image) -> set[tuple[int, tuple[int, ...]]]:
    """Return each index that a palette image uses, with its colour."""
    if image.mode != "P":
        return set()
    palette = image.getpalette() or []
    return {
        (index, tuple(palette[3 * index : 3 * index + 3])) for index, count in enumerate(image.histogram()) if count
    }


def _area(view: View, image_size: Shape, size: Shape) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of what a view shows, in a picture of `size`."""
    region = view.region or Box(0, 0, *image_size)
    crop = view.crop or Box(0, 0, *view.resized)

    def span(start: int, length: int, kept: slice, resized: int, scale: float) -> tuple[float, float]:
        return (start + kept.start * length / resized) * scale, (start + kept.stop * length / resized) * scale

    top, bottom = span(region.top, region.height, crop.rows, view.resized[0], size[0] / image_size[0])
    left, right = span(region.left, region.width, crop.columns, view.resized[1], size[1] / image_size[1])
    return left, top, min(right, size[1]), min(bottom, size[0])


def _nearest_values(values: NDArray[Any], view: View, image_size: Shape) -> NDArray[Any]:
    """Take the nearest of the stored `values`, whose last two axes are the picture's."""
    left, top, right, bottom = _area(view, image_size, (values.shape[-2], values.shape[-1]))
    height, width = view.shape
    rows = (top + (np.arange(height) + 0.5) * (bottom - top) / height).astype(np.intp)
    columns = (left + (np.arange(width) + 0.5) * (right - left) / width).astype(np.intp)
    return values[..., rows, :][..., columns[::-1] if view.flipped else columns]
