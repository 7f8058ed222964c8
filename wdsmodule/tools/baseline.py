"""The loaders that people write by hand, for `bench` to compare with."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.formats.names import IMAGE_SUFFIXES, is_shard
from wdsmodule.loading.render import Rendering
from wdsmodule.schema.columns import Example
from wdsmodule.transforms.recipes import TorchvisionV1Recipe


def pil_transform(rendering: Rendering) -> Callable[[Any], Any]:
    """Return torchvision's nearest equivalent of a recipe, without its batch mixing."""
    images = rendering.config.images
    transform = images.train_transform if rendering.training else images.val_transform
    if transform is not None:
        return transform
    recipe, size = rendering.recipe, rendering.framing.crop_size
    crops = recipe if isinstance(recipe, TorchvisionV1Recipe) else None
    mode = transforms.InterpolationMode(crops.interpolation if crops else "bicubic")
    steps: list[Any] = [transforms.Resize(rendering.framing.resize_size, mode), transforms.CenterCrop(size)]
    if rendering.training and crops:
        steps = [transforms.RandomResizedCrop(size, crops.scale, crops.ratio, mode)]
    if rendering.training and recipe.flip_p != 0:
        steps.append(transforms.RandomHorizontalFlip())
    if rendering.training and crops and crops.augment:
        trivial = crops.augment == "trivial_augment"
        steps.append((transforms.TrivialAugmentWide if trivial else transforms.RandAugment)(interpolation=mode))
    steps.append(transforms.ToTensor())
    if any(recipe.mean):
        steps.append(transforms.Normalize(recipe.mean, recipe.std))
    if rendering.training and rendering.framing.erasing_p:
        steps.append(
            transforms.RandomErasing(
                rendering.framing.erasing_p, value="random" if recipe.erasing_value == "random" else 0
            )
        )
    return transforms.Compose(steps)


def _decoded(data: bytes, transform: Callable[[Any], Any]) -> Any:
    if data.startswith(b"\x93NUMPY"):
        return torch.from_numpy(np.load(io.BytesIO(data), allow_pickle=False))
    return transform(Image.open(io.BytesIO(data)).convert("RGB"))


def webdataset_loader(
    urls: list[str], transform: Callable[[Any], Any], batch_size: int, workers: int, fields: str | None = None
) -> Iterable[Any]:
    """The usual pipeline, except that only the image is decoded: the library's own decoders unpickle."""
    import webdataset

    fields = fields or ";".join([*sorted(IMAGE_SUFFIXES), "npy"])
    pipeline = (
        webdataset.WebDataset(urls, shardshuffle=len(urls), empty_check=False, handler=webdataset.ignore_and_continue)
        .shuffle(1000)
        .to_tuple(fields, "__key__", handler=webdataset.ignore_and_continue)
        .map_tuple(partial(_decoded, transform=transform), None, handler=webdataset.ignore_and_continue)
        .batched(batch_size)
    )
    return webdataset.WebLoader(pipeline, batch_size=None, num_workers=workers, persistent_workers=workers > 0)


class _Files(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Dataset, transform: Callable[[Any], Any]) -> None:
        self.dataset, self.transform = dataset, transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> Any:
        example = self.dataset.read(np.array([number]))[0]
        if not isinstance(example, Example):
            raise OSError(str(example))
        return _decoded(example.data, self.transform), 0


class _SkippingBadFiles(torch.utils.data.Dataset[Any]):
    """Takes the next sample in place of one that cannot be read, so that a bad file does not end the comparison."""

    def __init__(self, files: Any) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> Any:
        for offset in range(len(self) - 1):
            with suppress(OSError, SyntaxError, ValueError):  # Pillow raises all three
                return self.files[(number + offset) % len(self)]
        return self.files[number - 1]


def baseline_loader(
    dataset: Dataset, rendering: Rendering, batch_size: int, workers: int, image_field: str
) -> tuple[str, Iterable[Any]]:
    """Return the name of the usual way to read `dataset`, and that loader."""
    transform = pil_transform(rendering)
    source, *others = sources = [part.source for part in dataset.parts]
    places = [file.location for source in sources for file in source.shards if is_shard(file.location.name)]
    # The library hands other URLs to curl, credentials and all, and cuts a path at "::".
    are_plain = all(place.kind == "local" and "::" not in place.url for place in places)
    if are_plain and len(places) == len(dataset.block_sizes):
        fields = ";".join([image_field, *sorted(IMAGE_SUFFIXES)])
        return "webdataset", webdataset_loader([place.url for place in places], transform, batch_size, workers, fields)
    files: Any = _Files(dataset, transform)
    name = "DataLoader"
    if (
        not others
        and source.storage.tree
        and dataset.parts[0].inference.layout.by_name
        and image_field in IMAGE_SUFFIXES
        and os.path.isdir(source.storage.tree)
    ):
        name, files = "ImageFolder", ImageFolder(source.storage.tree, transform, allow_empty=True)
    return name, torch.utils.data.DataLoader(
        _SkippingBadFiles(files),
        batch_size,
        shuffle=not dataset.remote,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
