"""Published training recipes. The DataModule can change their sizes and their probability of erasing."""

# Annotations are not postponed here: LightningCLI would look their names up in each subclass's module.

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from random import Random
from typing import Any, Literal

from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.sample import Box, Shape, Size
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms import geometry
from wdsmodule.transforms.augment import draw_trivial, timm_augmentation, timm_policy, trivial_augmentation
from wdsmodule.transforms.compiled import AUGMENT_KERNELS
from wdsmodule.transforms.geometry import Augmentation, Framing, Interpolation, View
from wdsmodule.transforms.recipe import Channels, Recipe

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class TorchvisionV1Recipe(Recipe):
    """`torchvision_v1`: a random resized crop and a flip. The other classification recipes change its defaults.

    Args:
        scale: The least and greatest share of the area that a training crop takes.
        ratio: The least and greatest ratio of its width to its height, divided by that of the result.
        interpolation: The filter of all resizing, which is always antialiased.
        flip_p: The probability of a horizontal flip.
        augment: "trivial_augment", one of timm's RandAugment policies such as "rand-m9-mstd0.5-inc1", or None.
        erasing_value: What random erasing writes, after normalising.
        mean: The mean that is subtracted from each channel, on a scale of 0 to 1.
        std: The standard deviation that each channel is then divided by.
        mixup_alpha: The Beta parameter of mixup. 0 turns it off.
        cutmix_alpha: The Beta parameter of cutmix. With both on, each batch gets one of them, equally often.
        label_smoothing: The label smoothing in the soft targets of mixup and cutmix.
        mix_partner: Each image mixes with the one before it in the rank's batch, or with its opposite.
        repeats: How many differently augmented copies each image gets. The epoch keeps its length.
        mask_fill: A mask's value in the areas that `augment` moves in, which your loss ignores. Masks need it.
    """

    default_sizes = (224, 256, 224)

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    flip_p: float | None = 0.5
    augment: str | None = None
    erasing_value: Literal["random", "zero"] = "random"
    mean: Channels = _IMAGENET_MEAN
    std: Channels = _IMAGENET_STD
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    label_smoothing: float = 0.0
    mix_partner: Literal["previous", "opposite"] = "previous"
    repeats: int = 1
    mask_fill: float | None = field(default=None, repr=False)  # the repr is kept in the journals of unfinished outputs

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0 < self.scale[0] <= self.scale[1] <= 1, "scale", "a rising pair in (0, 1]")
        self._require(0 < self.ratio[0] <= self.ratio[1], "ratio", "a rising pair of positive numbers")
        self._require(self.interpolation in ("bilinear", "bicubic"), "interpolation", "'bilinear' or 'bicubic'")
        self._require(self.erasing_value in ("random", "zero"), "erasing_value", "'random' or 'zero'")
        self._require(self.mix_partner in ("previous", "opposite"), "mix_partner", "'previous' or 'opposite'")
        self._require(self.mixup_alpha >= 0, "mixup_alpha", "0 or more")
        self._require(self.cutmix_alpha >= 0, "cutmix_alpha", "0 or more")
        self._require(0 <= self.label_smoothing < 1 or not self.mixes, "label_smoothing", "a share below 1")
        self._require(self.repeats >= 1, "repeats", "1 or more")
        if self.augment not in (None, "trivial_augment"):
            valid = re.fullmatch(r"rand(-(mstd|mmax|inc|m|n|p)[\d.]+|-t\w+)*", str(self.augment))
            self._require(bool(valid), "augment", "'trivial_augment', a policy like 'rand-m9-mstd0.5-inc1', or None")
            timm_policy(str(self.augment), self.default_sizes[0], tuple(self.mean), self.interpolation)

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        ratio = self.ratio[0] * (shape[1] / shape[0]), self.ratio[1] * (shape[1] / shape[0])
        return View(shape, self.interpolation, region=geometry.random_box(*size, self.scale, ratio, rng))

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        """torchvision's Resize and CenterCrop, with their ways of rounding."""
        short_side = geometry.covering_side(size, shape, short_side)
        resized = short_side * size[0] // min(size), short_side * size[1] // min(size)
        return self._centred(resized, shape)

    def _centred(self, resized: Shape, shape: Shape) -> View:
        crop = Box(round((resized[0] - shape[0]) / 2), round((resized[1] - shape[1]) / 2), *shape)
        return View(resized, self.interpolation, crop=crop)

    def kernel_names(self, framing: Framing) -> list[str]:
        return [*super().kernel_names(framing), *(AUGMENT_KERNELS if framing.training and self.augment else ())]

    def draw_augmentation(self, shape: Shape, rng: Random) -> Augmentation | None:
        if self.augment is None:
            return None
        if self.augment == "trivial_augment":
            return trivial_augmentation(*draw_trivial(rng), shape)
        policy = timm_policy(self.augment, min(shape), tuple(self.mean), self.interpolation)
        return timm_augmentation(policy, shape, GlobalSeeds.draw(rng))


@dataclass(frozen=True, kw_only=True)
class TrivialAugmentRecipe(TorchvisionV1Recipe):
    """`trivial_augment`: small crops, TrivialAugmentWide and erasing, with values left in [0, 1]."""

    default_sizes = (176, 232, 224)
    default_erasing_p = 0.1

    augment: str | None = "trivial_augment"
    mean: Channels = (0.0, 0.0, 0.0)
    std: Channels = (1.0, 1.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class TorchvisionV2Recipe(TorchvisionV1Recipe):
    """`torchvision_v2`: the recipe of torchvision's IMAGENET1K_V2 weights. Label smoothing is left to the loss."""

    default_sizes = (176, 232, 224)
    default_erasing_p = 0.1

    augment: str | None = "trivial_augment"
    erasing_value: Literal["random", "zero"] = "zero"
    mixup_alpha: float = 0.2
    cutmix_alpha: float = 1.0
    repeats: int = 4


@dataclass(frozen=True, kw_only=True)
class DeiTRecipe(TorchvisionV1Recipe):
    """`deit`: timm's RandAugment, erasing, mixup or cutmix with smoothed targets, and three repeats."""

    default_erasing_p = 0.25

    interpolation: Interpolation = "bicubic"
    augment: str | None = "rand-m9-mstd0.5-inc1"
    mixup_alpha: float = 0.8
    cutmix_alpha: float = 1.0
    label_smoothing: float = 0.1
    mix_partner: Literal["previous", "opposite"] = "opposite"
    repeats: int = 3


@dataclass(frozen=True, kw_only=True)
class CLIPRecipe(TorchvisionV1Recipe):
    """`clip`: open_clip's mild crop and no flip."""

    default_sizes = (224, 224, 224)

    scale: tuple[float, float] = (0.9, 1.0)
    interpolation: Interpolation = "bicubic"
    flip_p: float | None = 0.0
    mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    std: Channels = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, kw_only=True)
class ADMRecipe(Recipe):
    """`adm`: the centre crop of ADM and DiT, with values in [-1, 1].

    Args:
        flip_p: The probability of a horizontal flip in training. The default is 0.5, or 0 for captioned data.
        mean: The mean that is subtracted from each channel, on a scale of 0 to 1.
        std: The standard deviation that each channel is then divided by.
    """

    default_sizes = (256, 256, 256)
    fixed_train_crop = True

    flip_p: float | None = None
    mean: Channels = (0.5, 0.5, 0.5)
    std: Channels = (0.5, 0.5, 0.5)

    def _view(self, size: Shape, shape: Shape, short_side: int, rng: Random | None) -> View:
        halvings, short_side = 0, geometry.covering_side(size, shape, short_side)
        while min(size) >= 2 * short_side:
            size = size[0] // 2, size[1] // 2
            halvings += 1
        factor = short_side / min(size)
        resized = max(shape[0], round(size[0] * factor)), max(shape[1], round(size[1] * factor))
        return View(resized, "bicubic", halvings=halvings, crop=geometry.placed(shape, resized, rng))

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return self._view(size, shape, min(shape), None)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return self._view(size, shape, short_side, None)


@dataclass(frozen=True, kw_only=True)
class ADMRandomCropRecipe(ADMRecipe):
    """`adm_random_crop`: the `adm` resize to a random short side, then a random crop.

    Args:
        min_crop_fraction: The least share of the short side that the crop takes.
    """

    fixed_train_crop = False

    min_crop_fraction: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0 < self.min_crop_fraction <= 1, "min_crop_fraction", "a share in (0, 1]")

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        choices = math.ceil(min(shape) / self.min_crop_fraction) - min(shape) + 1
        return self._view(size, shape, min(shape) + int(rng.random() * choices), rng)


@dataclass(frozen=True, kw_only=True)
class CropRecipe(Recipe):
    """`crop`: a crop of the stored pixels, which are never resized, as for super-resolution.

    Args:
        flip_p: The probability of a horizontal flip in training. The default is 0.5, or 0 for captioned data.
        mean: The mean that is subtracted from each channel, on a scale of 0 to 1.
        std: The standard deviation that each channel is then divided by.
    """

    default_sizes = (64, 64, 64)

    flip_p: float | None = None
    mean: Channels = (0.0, 0.0, 0.0)
    std: Channels = (1.0, 1.0, 1.0)

    def _cropped(self, size: Shape, shape: Shape, rng: Random | None) -> View:
        if size[0] < shape[0] or size[1] < shape[1]:
            raise SampleError(f"has {size[1]} x {size[0]} pixels, too few for the crop. Lower image_size")
        return View(size, crop=geometry.placed(shape, size, rng))

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return self._cropped(size, shape, rng)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return self._cropped(size, shape, None)


@dataclass(frozen=True, kw_only=True)
class AspectBucketsRecipe(Recipe):
    """`aspect_buckets`: each image is resized to cover the bucket of nearest ratio, and cropped to it.

    Args:
        buckets: (height, width) pairs. The default is the largest shapes within an area of image_size squared.
        sizes: Several sizes in the place of image_size. An image gets the largest that it fills without being enlarged.
        step: The sides of those shapes are multiples of this.
        max_ratio: Their long side is at most this many times the short one.
        flip_p: The probability of a horizontal flip in training.
        mean: The mean that is subtracted from each channel, on a scale of 0 to 1.
        std: The standard deviation that each channel is then divided by.
    """

    default_sizes = (1024, 1024, 1024)

    buckets: list[tuple[int, int]] | None = None
    sizes: list[int] | None = None
    step: int = 64
    max_ratio: float = 4.0
    flip_p: float | None = 0.0
    mean: Channels = (0.5, 0.5, 0.5)
    std: Channels = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.step >= 1, "step", "1 or more")
        self._require(self.max_ratio >= 1, "max_ratio", "1 or more")
        if self.buckets is not None:
            valid = isinstance(self.buckets, Sequence) and bool(self.buckets) and all(map(_is_shape, self.buckets))
            self._require(valid, "buckets", "a list of (height, width) pairs")
        if self.sizes is not None:
            is_list = isinstance(self.sizes, Sequence) and bool(self.sizes)
            valid = is_list and all(isinstance(size, Integral) and size >= self.step for size in self.sizes)
            self._require(valid, "sizes", f"a list of whole numbers from the step, {self.step}, on")
            self._require(self.buckets is None, "sizes", "either sizes or buckets")

    def __repr__(self) -> str:
        """The journals of unfinished outputs keep it, so it names `sizes` only where they are set."""
        shown = [name for name in (field.name for field in fields(self)) if name != "sizes" or self.sizes]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def bucket_tiers(self, size: Size) -> list[list[Shape]]:
        """
        >>> AspectBucketsRecipe().bucket_tiers(256)
        [[(128, 512), (192, 320), (256, 256), (320, 192), (512, 128)]]
        """
        if self.buckets is not None:
            return [[(height, width) for height, width in self.buckets]]
        if not isinstance(size, int):
            raise ConfigError(f"aspect_buckets takes one side as its size, not {size}. List shapes in its buckets.")
        return [self._shapes_within(tier) for tier in sorted(set(self.sizes or [size]))]

    def _shapes_within(self, size: int) -> list[Shape]:
        self._require(self.step <= size, "step", f"at most the image size, {size}")
        shapes = set()
        for short in range(self.step, size + 1, self.step):
            long = size * size // short // self.step * self.step
            if long <= self.max_ratio * short:
                shapes |= {(short, long), (long, short)}
        return sorted(shapes) or [(size // self.step * self.step,) * 2]

    def _cover(self, size: Shape, shape: Shape, rng: Random | None) -> View:
        factor = max(shape[0] / size[0], shape[1] / size[1])
        resized = max(shape[0], round(size[0] * factor)), max(shape[1], round(size[1] * factor))
        return View(resized, "bicubic", crop=geometry.placed(shape, resized, rng))

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return self._cover(size, shape, rng)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return self._cover(size, shape, None)


def _is_shape(value: Any) -> bool:
    return (
        isinstance(value, Collection)
        and len(value) == 2
        and all(isinstance(side, Real) and float(side) > 0 for side in value)
    )


RECIPES: dict[str, type[Recipe]] = {
    "trivial_augment": TrivialAugmentRecipe,
    "torchvision_v1": TorchvisionV1Recipe,
    "torchvision_v2": TorchvisionV2Recipe,
    "deit": DeiTRecipe,
    "clip": CLIPRecipe,
    "adm": ADMRecipe,
    "adm_random_crop": ADMRandomCropRecipe,
    "crop": CropRecipe,
    "aspect_buckets": AspectBucketsRecipe,
}
