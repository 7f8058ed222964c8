"""The transform for evaluation that goes with a user's transform for training: the same, without its random steps.

Steps are known by their names, which torchvision, timm and Albumentations largely share.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wdsmodule.sample import Shape, Size, shape_of

_MARGIN = 256 / 224  # of the resize before a centre crop
_SIZING = ("Resize", "CenterCrop", "Pad", "SmallestMaxSize", "LongestMaxSize", "PadIfNeeded")
_CONVERTING = (
    *("Normalize", "ToTensor", "ToTensorV2", "ToImage", "PILToTensor", "ToPILImage", "ToPureTensor"),
    *("ToDtype", "ConvertImageDtype", "ToFloat", "Grayscale", "RGB", "SanitizeBoundingBoxes", "ClampBoundingBoxes"),
    "ConvertBoundingBoxFormat",
)
_ROTATING = ("RandomRotation", "Rotate")
# These augment, unless they always run.
_PREPARING = (
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "HorizontalFlip",
    "VerticalFlip",
    "RandomGrayscale",
    "RandomInvert",
    "RandomEqualize",
    "RandomAutocontrast",
    "ToGray",
    "InvertImg",
    "Equalize",
)
_AUGMENTING = (
    *("RandomRotation", "RandomAffine", "RandomPerspective", "RandomZoomOut", "RandomIoUCrop", "BBoxSafeRandomCrop"),
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "JPEG", "ElasticTransform", "RandomErasing", "RandomPosterize"),
    *("RandomSolarize", "RandomAdjustSharpness", "RandomPhotometricDistort", "RandomChannelPermutation"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "AugMixAugment"),
    *("Affine", "Rotate", "ShiftScaleRotate", "RandomRotate90", "D4", "RandomBrightnessContrast", "HueSaturationValue"),
)
_CHOOSING = ("RandomApply", "RandomChoice", "RandomOrder", "OneOf", "SomeOf")
_RESIZED_CROPS = ("RandomResizedCrop", "RandomResizedCropAndInterpolation")


class UnknownStep(Exception):
    """Its text is the name of a step of which it cannot be told whether evaluation needs it."""


@dataclass(frozen=True)
class _Library:
    compose: Callable[[list[Any]], Any]
    resize: Callable[[int | Shape, Any], Any]  # takes the short side or both, and the step whose filter it keeps
    centre_crop: Callable[[Shape], Any]


def evaluation_transform(train_transform: Any, crop_size: Size | None = None, resize_size: int | None = None) -> Any:
    """The sizes are the user's, in the place of the transform's. Of several views, the first counts."""
    if not callable(train_transform):
        views = train_transform.values() if isinstance(train_transform, Mapping) else train_transform
        train_transform = next(iter(views))
    steps = _flattened(train_transform)
    is_of_albumentations = _package_of(train_transform) == "albumentations"
    library = _albumentations(train_transform) if is_of_albumentations else _torchvision(steps)
    kept = [fixed for step in steps for fixed in _without_draws(step, library)]
    shape = None if crop_size is None else shape_of(crop_size)
    if side := resize_size or (shape and round(min(shape) * _MARGIN)):
        sizing = [step for step in kept if type(step).__name__ in _SIZING]
        like = next((step for step in sizing if hasattr(step, "interpolation")), None)
        crops = [step for step in sizing if type(step).__name__ == "CenterCrop"][-1:]
        crops = [library.centre_crop(shape)] if shape else crops
        is_oblong = shape is not None and shape[0] != shape[1]
        size = (side * shape[0] // min(shape), side * shape[1] // min(shape)) if shape and is_oblong else side
        kept = [library.resize(size, like), *crops, *(step for step in kept if step not in sizing)]
    return library.compose(kept)


def _package_of(step: Any) -> str:
    return type(step).__module__.partition(".")[0]


def _name_of(step: Any) -> str:
    if _package_of(step) not in ("torchvision", "timm", "albumentations"):
        raise UnknownStep(getattr(step, "__name__", type(step).__name__))
    return type(step).__name__


def _flattened(step: Any) -> list[Any]:
    if _name_of(step) == "Compose" and getattr(step, "p", 1) >= 1:
        return [inner for outer in step.transforms for inner in _flattened(outer)]
    return [step]


def _without_draws(step: Any, library: _Library) -> list[Any]:
    name, probability = _name_of(step), getattr(step, "p", None)
    if isinstance(probability, (int, float)) and probability < 1:
        return []
    if name == "MaybeToTensor":
        from torchvision.transforms import ToTensor

        return [ToTensor()]  # whose scaling is known
    angles = getattr(step, "degrees" if name == "RandomRotation" else "limit", None)
    if name in (*_SIZING, *_CONVERTING, *_PREPARING) or (name in _ROTATING and angles and len(set(angles)) == 1):
        return [step]
    if name == "RandomShortestSize":  # detectors are evaluated at the largest of training's sizes
        return [type(step)(max(step.min_size), step.max_size, step.interpolation, step.antialias)]
    if name == "RandomCrop":
        return [library.centre_crop(_size_of(step))]
    if name in _RESIZED_CROPS:
        height, width = size = _size_of(step)
        return [library.resize(round(height * _MARGIN) if height == width else size, step), library.centre_crop(size)]
    if name in _AUGMENTING or (
        name in _CHOOSING and not any(_without_draws(inner, library) for inner in step.transforms)
    ):
        return []
    raise UnknownStep(name)


def _size_of(crop: Any) -> Shape:
    height, width = getattr(crop, "size", None) or (crop.height, crop.width)
    return height, width


def _torchvision(steps: list[Any]) -> _Library:
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    version = v2 if any(isinstance(step, v2.Transform) for step in steps) else v1

    def resize(size: int | Shape, like: Any) -> Any:
        interpolation = getattr(like, "interpolation", v1.InterpolationMode.BILINEAR)
        is_drawn = isinstance(interpolation, (list, tuple))  # as by timm's "random"
        return version.Resize(size, v1.InterpolationMode.BICUBIC if is_drawn else interpolation, antialias=True)

    return _Library(v1.Compose, resize, version.CenterCrop)


def _albumentations(compose: Any) -> _Library:
    import albumentations

    from wdsmodule.transforms.user_albumentations import with_steps

    def resize(size: int | Shape, like: Any) -> Any:
        options = {"interpolation": like.interpolation} if like else {}
        return (
            albumentations.SmallestMaxSize(size, **options)
            if isinstance(size, int)
            else albumentations.Resize(*size, **options)
        )

    if _name_of(compose) != "Compose":
        raise UnknownStep(_name_of(compose))
    return _Library(lambda steps: with_steps(compose, steps), resize, lambda size: albumentations.CenterCrop(*size))
