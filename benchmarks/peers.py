"""Other fast loaders, each as its documentation advises. Their packages are imported only when they run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks.data import CLASSES, Data, tars


def _litdata_sample(job: tuple[int, str]) -> tuple[Any, int]:
    return Path(job[1]).read_bytes(), job[0] % CLASSES


def _decoded(jpeg: bytes) -> torch.Tensor:
    """Faster than litData's own decoding, which hands any JPEG with EXIF to Pillow."""
    return decode_image(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), ImageReadMode.RGB)


def litdata(data: Data, work: str, batch_size: int, workers: int) -> Iterable[Any]:
    """Its own format, holding the untouched JPEG bytes, with torchvision's decoder and v2 transforms."""
    import litdata

    def convert(folder: Path) -> None:
        jobs = list(enumerate(map(str, sorted(data.folders().rglob("*.jpg")))))
        litdata.optimize(
            _litdata_sample, jobs, str(folder), chunk_bytes="64MB", num_workers=1, start_method="fork", verbose=False
        )

    crop, to_float = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip()], v2.ToDtype(torch.float32, scale=True)
    augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    steps = {
        "crop": [*crop, to_float],
        "train": [*crop, augment, to_float, v2.RandomErasing(0.1, value="random")],
        "val": [v2.Resize(232), v2.CenterCrop(224), to_float],
    }
    transform = v2.Compose([_decoded, *steps[work]])
    dataset = litdata.StreamingDataset(
        str(data.made("litdata", convert)),
        shuffle=work != "val",
        transform=lambda sample: (transform(sample[0]), sample[1]),
    )
    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers, persistent_workers=True)


def dali(data: Data, work: str, batch_size: int, workers: int) -> Iterator[Any]:
    """On the CPU, decoding only the crop. It does no random erasing."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    paths = tars(data.shards())

    @pipeline_def(batch_size=batch_size, num_threads=workers, device_id=None, enable_conditionals=work == "train")
    def graph() -> Any:
        jpegs, labels = fn.readers.webdataset(
            paths=paths, ext=["jpg", "cls"], random_shuffle=work != "val", initial_fill=1000
        )
        linear = {"interp_type": types.INTERP_LINEAR, "antialias": True}
        if work == "val":
            images = fn.resize(fn.decoders.image(jpegs), resize_shorter=232, **linear)
            return fn.crop_mirror_normalize(images, crop=(224, 224), std=255.0), labels
        images = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(images, size=(176, 176), **linear)
        if work == "train":
            images = trivial_augment_wide(images, interp_type=types.INTERP_LINEAR, fill_value=0)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), std=255.0), labels

    pipeline = graph()
    while True:
        images, labels = pipeline.run()
        yield torch.from_dlpack(images.as_tensor()), labels


def turboloader(data: Data, work: str, batch_size: int, workers: int) -> Iterator[Any]:
    """It reads a single tar, and gives no labels."""
    import turboloader

    (tar,) = tars(data.shards(1))
    loader = turboloader.DataLoader(
        tar,
        batch_size=batch_size,
        num_workers=workers,
        shuffle=True,
        image_size=176,
        output_format="pytorch",
        train_aug=True,
        antialias=True,
    )
    while True:
        for images, about in loader:
            yield torch.from_numpy(np.asarray(images)), about
