"""What every recipe does: draw a view, apply it, and say how a batch is finished."""

# Annotations are not postponed here: LightningCLI would look their names up in each subclass's module.

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from numbers import Real
from random import Random
from typing import Any, ClassVar, Literal, SupportsFloat, cast

import numpy as np

from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.sample import Shape, Size
from wdsmodule.transforms import geometry
from wdsmodule.transforms.compiled import RESIZE_KERNELS
from wdsmodule.transforms.coordinates import COORDINATES
from wdsmodule.transforms.finish import Mixing, Normalisation, Patch, Pending, PixelColumns, draw_mix
from wdsmodule.transforms.geometry import Augmentation, Erasure, Framing, View

Channels = tuple[float, float, float]
_MAY_BE_UNSET = ("flip_p", "mask_fill")


class Recipe(ABC):
    """The type of the `recipe` argument. Change a recipe by its fields; the methods are internal."""

    default_sizes: ClassVar[tuple[int, int, int]]  # train crop, validation resize, validation crop
    default_erasing_p: ClassVar[float] = 0.0
    fixed_train_crop: ClassVar[bool] = False  # training crops as validation does, so its crops can be cached
    is_users_code: ClassVar[bool] = False  # results may have any shape, and the recipe seeds the global generators
    view_columns: ClassVar[list[str] | dict[str, str] | None] = None  # replace the image if there are several views

    mean: Channels
    std: Channels
    flip_p: float | None = 0.0  # None means 0.5, or never for captioned data
    erasing_value: Literal["random", "zero"] = "random"
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    label_smoothing: float = 0.0
    mix_partner: Literal["previous", "opposite"] = "previous"
    repeats: int = 1
    mask_fill: float | None = None
    augment: str | None = None

    @abstractmethod
    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        """Choose how an image of `size` is cut to `shape` for training."""

    @abstractmethod
    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        """Choose how an image of `size` is cut to `shape` for evaluation."""

    def draw_augmentation(self, shape: Shape, rng: Random) -> Augmentation | None:
        return None

    def bucket_tiers(self, size: Size) -> list[list[Shape]] | None:
        """Return the buckets' shapes for each of their sizes, from the smallest."""
        return None

    @property
    def crop_sizes(self) -> tuple[int, int, int]:
        return self.default_sizes

    def resize_size_for(self, crop_size: int) -> int:
        """Return the short side before an evaluation crop, keeping the recipe's margin."""
        _, resize, crop = self.crop_sizes
        return round(crop_size * resize / crop)

    @property
    def mixes(self) -> bool:
        return self.mixup_alpha > 0 or self.cutmix_alpha > 0

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        """Draw a sample's view. The order of the draws decides what a seed gives, and must not change."""
        if not framing.training:
            return self.centre_view(size, shape, framing.resize_size)
        view = self.train_view(size, shape, rng)
        view.flipped = rng.random() < self.flip_probability(framing)
        view.augmentation = self.draw_augmentation(shape, rng)
        if rng.random() < framing.erasing_p and (box := geometry.erasing_box(*shape, rng)):
            view.erasure = Erasure(box, rng.getrandbits(63))
        return view

    def has_drawn_all(self, view: View) -> bool:
        """Say whether `apply` needs nothing of the global generators as `draw` has left them."""
        return True

    def flip_probability(self, framing: Framing) -> float:
        if self.flip_p is not None:
            return self.flip_p
        return 0.5 if framing.flips_by_default else 0.0

    def apply(self, values: dict[str, Any], view: View | None, rng: Random) -> PixelColumns:
        """Take a sample's image, as `view` has cut it, through the rest of the view. An array has no view."""
        if view is None:
            return {}
        if COORDINATES in values:
            view.move(values[COORDINATES])
        planes = view.flipped_planes(values["image"])
        values["image"] = planes if view.augmentation is None else view.augmentation(planes)
        return {"image": Pending(self._statistics, [self._patch(view.erasure)] if view.erasure else ())}

    def _patch(self, erasure: Erasure) -> Patch:
        shape = 3, erasure.box.height, erasure.box.width
        if self.erasing_value == "zero":
            return Patch(erasure.box, np.zeros(shape, np.float32))
        return Patch(erasure.box, np.random.default_rng(erasure.seed).standard_normal(shape, np.float32))

    def noise_p(self, framing: Framing) -> float:
        """Return the probability that an image gets an erased box whose values have to travel."""
        return framing.erasing_p if self.erasing_value == "random" else 0.0

    def draw_mixing(self, shape: Shape, columns: Mapping[str, int], rng: Random) -> Mixing:
        share, box = draw_mix(self.mixup_alpha, self.cutmix_alpha, shape, rng)
        return Mixing(self.mix_partner, share, box, columns, self.label_smoothing)

    @cached_property
    def _statistics(self) -> Normalisation:
        return Normalisation(tuple(self.mean), tuple(self.std))

    @property
    def normalisation(self) -> Normalisation | None:
        """What the recipe's results are normalised with, if that is known."""
        return self._statistics

    @property
    def decodes_parts(self) -> bool:
        return True

    def kernel_names(self, framing: Framing) -> list[str]:
        """Return the kernels that workers call for this recipe."""
        return [
            *RESIZE_KERNELS,
            "split_channels",
            *(["mirror"] if framing.training and self.flip_probability(framing) else []),
        ]

    def moves_at_random(self, framing: Framing) -> bool:
        return bool(self.flip_probability(framing)) or not self.fixed_train_crop

    def fixed_cut(self, framing: Framing) -> object:
        """Return a cache key for the cut if it is the same at every reading, and else None."""
        return (repr(self), framing.resize_size) if self.fixed_train_crop or not framing.training else None

    def cut_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Return the shapes that images are cut to, as far as they are known. `shapes` are the schedule's."""
        return shapes

    def result_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Return the shapes of the finished images, as far as they are known."""
        return shapes

    def _require(self, holds: bool, name: str, remedy: str) -> None:
        if not holds:
            raise ConfigError(f"{type(self).__name__}: {name}={getattr(self, name)!r} cannot work. Give {remedy}.")

    def _check_types(self) -> None:
        """Each field must be of the kind that its default is, so that the checks of its value can run."""
        for field in dataclasses.fields(cast(Any, self)):
            value, default = getattr(self, field.name), field.default
            if isinstance(default, tuple):
                is_list = isinstance(value, Sized) and not isinstance(value, str) and len(value) == len(default)
                holds_numbers = is_list and all(isinstance(item, SupportsFloat) for item in value)
                self._require(holds_numbers, field.name, f"{len(default)} numbers")
            elif isinstance(default, Real) or field.name in _MAY_BE_UNSET:
                is_unset = value is None and field.name in _MAY_BE_UNSET
                self._require(isinstance(value, Real) or is_unset, field.name, "a number")

    def __post_init__(self) -> None:
        self._check_types()
        self._require(len(self.std) == 3 and min(self.std) > 0, "std", "three positive values")
        self._require(0 <= (self.flip_p or 0) <= 1, "flip_p", "a probability")
