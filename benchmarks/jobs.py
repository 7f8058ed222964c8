"""Ordinary training jobs, each as the arguments of a DataModule and as the transform of a stock DataLoader."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.data import Data, Photos
from benchmarks.peers import adm_crop, read_by_opencv

BICUBIC = T.InterpolationMode.BICUBIC
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISE = [T.ToTensor(), T.Normalize(*IMAGENET)]
TO_SIGNED = [T.ToTensor(), T.Normalize(0.5, 0.5)]
V2_NORMALISE = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*IMAGENET)]
BUCKET = 896, 1152  # the one of `aspect_buckets` for photos of 4 to 3

PHOTOS = Photos()
TINY_PNGS = Photos("PNG", size=(32, 32), share=10)
_WITH_MASKS = {"image_key": "jpg", "paired_masks": {"mask": "png"}, "target_type": "none", "output": "dict"}


@dataclass(frozen=True)
class Job:
    """Without `arguments`, the DataModule gets the stock loader's transform."""

    title: str
    shape: tuple[int, int, int]  # of the first view
    transform: Callable[[], Any]
    photos: Photos = PHOTOS
    arguments: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 50
    in_albumentations: Callable[[], list[Any]] | None = None  # the same views

    def datamodule_arguments(self, data: Data) -> dict[str, Any]:
        arguments = self.arguments or {"train_transform": self.transform()}
        if self.photos.has_masks:
            arguments = arguments | _WITH_MASKS
        return {"train_dir": data.files(self.photos), "batch_size": self.batch_size, **arguments}

    def stock_loader(self, data: Data, workers: int) -> Iterable[Any]:
        files = _Files(data.files(self.photos), self.transform(), self.photos)
        return DataLoader(files, self.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)

    def albumentations_loader(self, data: Data, workers: int) -> Iterable[Any]:
        views = self.in_albumentations() if self.in_albumentations else []
        files = ImageFolder(
            data.files(self.photos),
            lambda pixels: [view(image=pixels)["image"] for view in views],
            loader=read_by_opencv,
        )
        return DataLoader(files, self.batch_size, shuffle=True, num_workers=workers, persistent_workers=True)


class _Files(Dataset[Any]):
    """What ImageFolder does, also for several views and for masks."""

    def __init__(self, folder: Path, transform: Any, photos: Photos) -> None:
        self._paths = sorted(folder.rglob(f"*.{photos.suffix}"))
        self._transform = transform
        self._has_masks = photos.has_masks

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self._paths[index]).convert("RGB")
        if self._has_masks:
            mask = tv_tensors.Mask(np.array(Image.open(self._paths[index].with_suffix(".png"))))
            image, mask = self._transform(image, mask)
            return image, mask.long()
        if isinstance(self._transform, list):
            return [view(image) for view in self._transform], 0
        return self._transform(image), 0


def _view(size: int, scale: tuple[float, float], blur_p: float, solarize_p: float) -> Any:
    return T.Compose(
        [
            T.RandomResizedCrop(size, scale, interpolation=BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9)], blur_p),
            T.RandomSolarize(128, solarize_p),
            *NORMALISE,
        ]
    )


def _albumentations_view(size: int, scale: tuple[float, float], blur_p: float, solarize_p: float) -> Any:
    import albumentations as A
    import cv2

    return A.Compose(
        [
            A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC),
            A.HorizontalFlip(),
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((9, 9), (0.1, 2.0), p=blur_p),
            A.Solarize(p=solarize_p),
            A.Normalize(),
            A.ToTensorV2(),
        ]
    )


def _views(small: int, view: Callable[..., Any] = _view) -> list[Any]:
    large = [view(224, (0.4, 1.0), 1.0, 0.0), view(224, (0.4, 1.0), 0.1, 0.2)]
    return [*large, *[view(96, (0.05, 0.4), 0.5, 0.0)] * small]


def _timm(size: int = 224, **settings: Any) -> Any:
    from timm.data import create_transform

    return create_transform(size, interpolation="bicubic", **settings)


def _composed(*steps: Any) -> Callable[[], Any]:
    return partial(T.Compose, list(steps))


def _composed_v2(*steps: Any) -> Callable[[], Any]:
    return partial(v2.Compose, list(steps))


def _pillow_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


_CROP_AND_FLIP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
_PADDED_CROP = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
_V1 = {"recipe": "torchvision_v1"}

JOBS = {
    "two_views": Job(
        "Two views with jitter and blur",
        (3, 224, 224),
        partial(_views, 0),
        in_albumentations=partial(_views, 0, _albumentations_view),
    ),
    "ten_views": Job(
        "Ten views, as in DINO",
        (3, 224, 224),
        partial(_views, 8),
        batch_size=25,
        in_albumentations=partial(_views, 8, _albumentations_view),
    ),
    "timm": Job(
        "timm's training transform",
        (3, 224, 224),
        partial(_timm, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"),
    ),
    "trivial": Job(
        "TrivialAugment in your Compose",
        (3, 176, 176),
        _composed(
            T.RandomResizedCrop(176),
            T.RandomHorizontalFlip(),
            T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR),
            T.ToTensor(),
            T.RandomErasing(0.1, value="random"),
        ),
    ),
    "cifar": Job(
        "32-pixel PNGs with a padded crop", (3, 32, 32), _composed(*_PADDED_CROP, *NORMALISE), TINY_PNGS, batch_size=125
    ),
    "adm_large": Job(
        "`adm` at 512 from 6 megapixels",
        (3, 512, 512),
        _composed(partial(adm_crop, size=512), T.RandomHorizontalFlip(), *TO_SIGNED),
        Photos(size=(3000, 2000), share=0.04),
        {"recipe": "adm", "image_size": 512},
        batch_size=4,
    ),
    "buckets": Job(
        "Buckets at 1024 from 7 megapixels",
        (3, *BUCKET),
        _composed(T.Resize(BUCKET[0], BICUBIC), T.RandomCrop(BUCKET), *TO_SIGNED),
        Photos(size=(3072, 2304), share=0.04),
        {"recipe": "aspect_buckets"},
        batch_size=4,
    ),
    "segmentation": Job(
        "Segmentation through v2",
        (3, 384, 384),
        _composed_v2(v2.ToImage(), v2.RandomResizedCrop(384), v2.RandomHorizontalFlip(), *V2_NORMALISE),
        Photos(has_masks=True),
        batch_size=25,
    ),
    "webp": Job("WebP", (3, 224, 224), _composed(*_CROP_AND_FLIP, *NORMALISE), Photos("WEBP"), _V1),
    "png": Job(
        "PNG",
        (3, 256, 256),
        _composed(adm_crop, T.RandomHorizontalFlip(), *TO_SIGNED),
        Photos("PNG"),
        {"recipe": "adm"},
    ),
    "progressive": Job("Progressive JPEG", (3, 224, 224), _composed(*_CROP_AND_FLIP, *NORMALISE), Photos("JPEG"), _V1),
    "moco": Job(
        "MoCo v2, with a blur of its own",
        (3, 224, 224),
        lambda: (
            [
                T.Compose(
                    [
                        T.RandomResizedCrop(224, (0.2, 1.0)),
                        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                        T.RandomGrayscale(0.2),
                        T.RandomApply([_pillow_blur], 0.5),
                        T.RandomHorizontalFlip(),
                        *NORMALISE,
                    ]
                )
            ]
            * 2
        ),
    ),
    "cifar_auto": Job(
        "CIFAR with AutoAugment and erasing",
        (3, 32, 32),
        _composed(*_PADDED_CROP, T.AutoAugment(T.AutoAugmentPolicy.CIFAR10), *NORMALISE, T.RandomErasing()),
        TINY_PNGS,
        batch_size=125,
    ),
    "cifar_vit": Job(
        "CIFAR enlarged for a ViT, with ToTensor first",
        (3, 224, 224),
        _composed(T.ToTensor(), T.Resize(224), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.5)),
        Photos("PNG", size=(32, 32), share=2),
    ),
    "digits": Job(
        "Grey digits with an affine move",
        (1, 28, 28),
        _composed(T.Grayscale(), T.RandomAffine(15, (0.1, 0.1), (0.9, 1.1)), T.ToTensor(), T.Normalize(0.13, 0.31)),
        Photos("PNG", size=(28, 28), share=10, mode="L"),
        batch_size=125,
    ),
    "fine_tuning": Job(
        "A rotation before the crop",
        (3, 224, 224),
        _composed(T.RandomRotation(30), *_CROP_AND_FLIP, T.ColorJitter(0.2, 0.2, 0.2), *NORMALISE),
    ),
    "re_identification": Job(
        "Re-identification, padded and erased",
        (3, 256, 128),
        _composed(
            T.Resize((256, 128), BICUBIC),
            T.RandomHorizontalFlip(),
            T.Pad(10),
            T.RandomCrop((256, 128)),
            *NORMALISE,
            T.RandomErasing(),
        ),
        Photos("JPEG", size=(64, 128), share=4),
    ),
    "v2_tensors": Job(
        "v2 on tensors, with jitter and RandAugment",
        (3, 224, 224),
        _composed_v2(
            v2.ToImage(),
            v2.ToDtype(torch.uint8, scale=True),
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.3, 0.3, 0.3, 0.1),
            v2.RandAugment(),
            *V2_NORMALISE,
        ),
    ),
    "timm_evaluation": Job("timm's evaluation transform at 384", (3, 384, 384), partial(_timm, 384, crop_pct=1.0)),
    "dreambooth": Job(
        "DreamBooth at 512 from 6 megapixels, with Lanczos",
        (3, 512, 512),
        _composed(ImageOps.exif_transpose, T.Resize(512, T.InterpolationMode.LANCZOS), T.RandomCrop(512), *TO_SIGNED),
        Photos(size=(3000, 2000), share=0.04),
        batch_size=4,
    ),
    "scale_jitter": Job(
        "Segmentation with a random scale and photometric distortion",
        (3, 480, 480),
        _composed_v2(
            v2.ToImage(),
            v2.RandomResize(260, 800),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Image: 0, tv_tensors.Mask: 255}),
            v2.RandomPhotometricDistort(),
            *V2_NORMALISE,
        ),
        Photos(has_masks=True, share=0.5),
        batch_size=20,
    ),
}
