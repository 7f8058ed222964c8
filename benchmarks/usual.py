"""The loaders that people write by hand: webdataset or ImageFolder, with torchvision's PIL transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


def _adm_crop(image: Image.Image, size: int = 256) -> Image.Image:
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    factor = size / min(image.size)
    image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def _unchanged(value: Any) -> Any:
    return value


_CROP = [T.RandomResizedCrop(176), T.RandomHorizontalFlip()]
_AUGMENT = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "crop": T.Compose([*_CROP, T.ToTensor()]),
    "train": T.Compose([*_CROP, _AUGMENT, T.ToTensor(), T.RandomErasing(0.1, value="random")]),
    "val": T.Compose([T.Resize(232), T.CenterCrop(224), T.ToTensor()]),
    "adm": T.Compose([_adm_crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.5)]),
    "small": T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()]),
    "arrays": _unchanged,
}


def baseline(urls: list[str], work: str, batch_size: int, workers: int) -> Iterable[Any]:
    pipeline = wds.WebDataset(urls, shardshuffle=False if work == "val" else len(urls))
    pipeline = pipeline if work == "val" else pipeline.shuffle(1000)
    pipeline = pipeline.decode("pil").to_tuple("jpg;jpeg;png;npy cls").map_tuple(TRANSFORMS[work], _unchanged)
    return wds.WebLoader(pipeline.batched(batch_size), batch_size=None, num_workers=workers, persistent_workers=True)


def _transform_like(recipe: str) -> Callable[[Any], Any]:
    if recipe == "deit":
        from timm.data import create_transform

        policy = "rand-m9-mstd0.5-inc1"
        return create_transform(224, True, auto_augment=policy, interpolation="bicubic", re_prob=0.25, re_mode="pixel")
    if recipe == "torchvision_v1":
        normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), normalize])
    return TRANSFORMS["train"]


def stock(urls: list[str], recipe: str, batch_size: int, workers: int, *, pin_memory: bool = False) -> Iterable[Any]:
    """A stock DataLoader over endless shards, with the transforms of `recipe` but without its mixing."""
    pipeline = wds.WebDataset(urls, resampled=True, shardshuffle=False).shuffle(1000)
    pipeline = pipeline.decode("pil").to_tuple("jpg cls").map_tuple(_transform_like(recipe), _unchanged)
    return DataLoader(pipeline, batch_size, num_workers=workers, pin_memory=pin_memory)


def image_folder(folder: Path, work: str, batch_size: int, workers: int) -> Iterable[Any]:
    files = ImageFolder(folder, TRANSFORMS[work])
    return DataLoader(files, batch_size, shuffle=work != "val", num_workers=workers, persistent_workers=True)


def own_pipeline(name: str) -> Any:
    """Return a pipeline as users bring it."""
    statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if name == "albumentations":
        import albumentations as A

        return A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])
    if name == "v2":
        to_float = v2.ToDtype(torch.float32, scale=True)
        crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
        return v2.Compose([*crop, v2.ToImage(), to_float, v2.Normalize(*statistics)])
    start = (
        [T.Resize(256), T.CenterCrop(224)] if name == "centre" else [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    )
    return T.Compose([*start, T.ToTensor(), T.Normalize(*statistics)])


def _read_by_opencv(path: str) -> Any:
    import cv2

    cv2.setNumThreads(0)
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def stock_with_own(folder: Path, name: str, batch_size: int, workers: int) -> Iterable[Any]:
    pipeline = own_pipeline(name)
    if name == "albumentations":
        files = ImageFolder(folder, lambda pixels: pipeline(image=pixels)["image"], loader=_read_by_opencv)
    else:
        files = ImageFolder(folder, pipeline)
    return DataLoader(files, batch_size, shuffle=name != "centre", num_workers=workers, persistent_workers=True)
