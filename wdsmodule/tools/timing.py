"""What `bench` measures: a loader's rate, each stage's time, and the loaders that people write by hand."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import DataError, SampleError
from wdsmodule.formats.names import IMAGE_SUFFIXES, is_shard
from wdsmodule.hashing import permute
from wdsmodule.loading.collate import Collator
from wdsmodule.loading.device import Placement
from wdsmodule.loading.render import Rendering, Row
from wdsmodule.schema.columns import Example
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.recipes import TorchvisionV1Recipe
from wdsmodule.transforms.user_transform import library_of

_PROFILED = 256


def stage_times(dataset: Dataset, rendering: Rendering) -> tuple[dict[str, int], str]:
    """Time each stage in this process."""
    spent = dict.fromkeys(("reading", "decoding", "augmenting", "transfer"), 0.0)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            spent[stage] += time.perf_counter() - start

    class Timed(Picture):
        def pixels(self, *args: Any, **kwargs: Any) -> Any:
            with timed("decoding"):
                return super().pixels(*args, **kwargs)

    reach = int(dataset.block_sizes.max()) if dataset.remote else len(dataset)
    ids = permute(np.arange(min(reach, _PROFILED)), reach, 0)
    with timed("reading"):
        examples = [example for example in dataset.read(ids) if isinstance(example, Example)]
    if not examples:
        raise SampleError(f"{dataset.origin} has no good sample among {len(ids)}. Check it with `wdsmodule inspect`.")
    field = examples[0].image.field
    shape = (rendering.bucket_shapes or [rendering.shape])[0]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    destination = Placement.on(device).destination()
    threads = torch.get_num_threads()
    schema = examples[0].schema
    timed_rendering = replace(
        rendering, open_picture=partial(Timed, limits=schema.limits, exif_transpose=schema.exif_transpose)
    )
    torch.set_num_threads(1)
    try:
        for start in range(0, len(examples), 32):
            collator = Collator(rendering)
            with timed("augmenting"):
                seeded = enumerate(examples[start : start + 32], start)
                rows = [timed_rendering.row(example, shape, seed) for seed, example in seeded]
            with timed("transfer"):
                for row in rows:
                    if isinstance(row, Row):
                        collator.add(row)
                if collator.rows:
                    destination.hand_over(destination.prepare(collator.batch()))
                if device.type == "cuda":
                    torch.cuda.synchronize()
    finally:
        torch.set_num_threads(threads)
    spent["augmenting"] -= spent["decoding"]
    return {stage: round(seconds / len(examples) * 1e6) for stage, seconds in spent.items()}, field


def tree_cpu_s() -> float:
    process = psutil.Process()
    total = time.process_time() + sum(process.cpu_times()[2:4])  # with the children that have ended
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def batch_sizes(loader: Iterable[Any]) -> Iterator[int]:
    """Go through epoch after epoch, yielding each batch's number of images."""
    while True:
        batch = None
        for batch in loader:
            images = batch["image"] if isinstance(batch, dict) else batch[0]
            views = list(images.values()) if isinstance(images, dict) else images
            yield len(views[0] if isinstance(views, (list, tuple)) else views)
        if batch is None:
            raise DataError("The loader gave no batch.")


def rates(sizes: Iterator[int], *, seconds: float = 0, images: int = 0) -> dict[str, float]:
    """Measure until both minima are reached. Warm the loader up first, so that it starts and ends equally far ahead."""
    start, cpu_start, count = time.perf_counter(), tree_cpu_s(), 0
    while count < max(images, 1) or time.perf_counter() - start < seconds:
        count += next(sizes)
    wall, cpu = time.perf_counter() - start, tree_cpu_s() - cpu_start
    return {"images_per_s": round(count / wall, 1), "images_per_cpu_s": round(count / cpu, 1)}


def _as_tensors(transform: Any, image: Any) -> Any:
    """Call a user's transform, or each of several, so that a stock DataLoader can stack what it gives."""
    if not callable(transform):
        views = transform.values() if isinstance(transform, Mapping) else transform
        return [_as_tensors(view, image) for view in views]
    takes_arrays = library_of(transform) == "albumentations"
    result = transform(image=np.array(image))["image"] if takes_arrays else transform(image)
    return transforms.functional.to_tensor(result) if isinstance(result, (Image.Image, np.ndarray)) else result


def _pil_transform(rendering: Rendering) -> Callable[[Any], Any]:
    """Return torchvision's nearest equivalent of a recipe, without its batch mixing."""
    images = rendering.config.images
    transform = images.train_transform if rendering.training else images.val_transform
    if transform is not None:
        return partial(_as_tensors, transform)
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
        value = "random" if recipe.erasing_value == "random" else 0
        steps.append(transforms.RandomErasing(rendering.framing.erasing_p, value=value))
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
    transform = _pil_transform(rendering)
    source, *others = sources = [part.source for part in dataset.parts]
    places = [file.location for source in sources for file in source.shards if is_shard(file.location.name)]
    # webdataset hands other URLs to curl, credentials and all, and cuts a path at "::".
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
