"""The loaders to compare with, each as its documentation advises. Optional packages are imported only when they run."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.ops import box_convert
from torchvision.transforms import v2

from benchmarks.data import CLASSES, Data, tars
from wdsmodule.tools.timing import webdataset_loader


def adm_crop(image: Image.Image, size: int = 256) -> Image.Image:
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
    "adm": T.Compose([adm_crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.5)]),
    "small": T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()]),
    "arrays": _unchanged,
}


def webdataset(urls: list[str], work: str, batch_size: int, workers: int) -> Iterable[Any]:
    """The loader that `wdsmodule bench` compares with."""
    return webdataset_loader(urls, TRANSFORMS[work], batch_size, workers)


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


def user_pipeline(name: str) -> Any:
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


def read_by_opencv(path: str) -> Any:
    import cv2

    cv2.setNumThreads(0)
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def stock_with_user_pipeline(folder: Path, name: str, batch_size: int, workers: int) -> Iterable[Any]:
    pipeline = user_pipeline(name)
    if name == "albumentations":
        files = ImageFolder(folder, lambda pixels: pipeline(image=pixels)["image"], loader=read_by_opencv)
    else:
        files = ImageFolder(folder, pipeline)
    return DataLoader(files, batch_size, shuffle=name != "centre", num_workers=workers, persistent_workers=True)


class _Coco(Dataset[Any]):
    """What torchvision's CocoDetection does under `wrap_dataset_for_transforms_v2`."""

    def __init__(self, annotations: Path, folder: Path, transform: Any) -> None:
        document = json.loads(annotations.read_text())
        self._files = [folder / image["file_name"] for image in document["images"]]
        self._objects: list[list[Any]] = [[] for _ in self._files]
        for annotation in document["annotations"]:
            self._objects[annotation["image_id"]].append(annotation)
        self._transform = transform

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        image, objects = Image.open(self._files[index]).convert("RGB"), self._objects[index]
        corners = box_convert(torch.tensor([entry["bbox"] for entry in objects]).reshape(-1, 4), "xywh", "xyxy")
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        labels = torch.tensor([entry["category_id"] for entry in objects], dtype=torch.int64)
        return self._transform(image, {"boxes": boxes, "labels": labels})


def _with_listed_targets(samples: list[Any]) -> Any:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def detection_pipeline(*, sanitizes: bool = False) -> Any:
    crop = [v2.ToImage(), v2.RandomResizedCrop(384, (0.3, 1)), v2.RandomHorizontalFlip()]
    return v2.Compose([*crop, *[v2.SanitizeBoundingBoxes()] * sanitizes, v2.ToDtype(torch.float32, scale=True)])


def stock_with_boxes(data: Data, batch_size: int, workers: int) -> Iterable[Any]:
    coco = _Coco(data.coco(), data.folders(), detection_pipeline(sanitizes=True))
    return DataLoader(
        coco, batch_size, shuffle=True, num_workers=workers, persistent_workers=True, collate_fn=_with_listed_targets
    )


def _litdata_sample(job: tuple[int, str]) -> tuple[Any, int]:
    return Path(job[1]).read_bytes(), job[0] % CLASSES


def _decoded(jpeg: bytes) -> torch.Tensor:
    """Faster than litData's own decoding, which hands any JPEG with EXIF to Pillow."""
    return decode_image(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), ImageReadMode.RGB)


def _from_bytes(work: str) -> Any:
    """torchvision's decoder and v2 transforms, for the loaders that leave both to their user."""
    crop, to_float = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip()], v2.ToDtype(torch.float32, scale=True)
    augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    steps = {
        "crop": [*crop, to_float],
        "train": [*crop, augment, to_float, v2.RandomErasing(0.1, value="random")],
        "val": [v2.Resize(232), v2.CenterCrop(224), to_float],
    }
    return v2.Compose([_decoded, *steps[work]])


def mosaic(data: Data, work: str, batch_size: int, workers: int) -> Iterable[Any]:
    """MDS shards that hold the untouched JPEG bytes."""
    import streaming

    def convert(folder: Path) -> None:
        with streaming.MDSWriter(out=str(folder), columns={"jpg": "bytes", "cls": "int"}) as writer:
            for number, path in enumerate(sorted(data.folders().rglob("*.jpg"))):
                writer.write({"jpg": path.read_bytes(), "cls": number % CLASSES})

    class Images(streaming.StreamingDataset):
        def __getitem__(self, index: int) -> Any:
            sample = super().__getitem__(index)
            return transform(sample["jpg"]), sample["cls"]

    transform = _from_bytes(work)
    streaming.base.util.clean_stale_shared_memory()  # of the last event's loader, which was killed
    dataset = Images(local=str(data.made("mds", convert)), shuffle=work != "val", batch_size=batch_size)
    return DataLoader(dataset, batch_size, num_workers=workers, persistent_workers=True)


def energon(data: Data, work: str, batch_size: int, workers: int) -> Iterator[Any]:
    """A copy of the tars with its metadata. Training and validation both read endlessly."""
    from megatron import energon

    def prepare(folder: Path) -> None:
        shutil.copytree(data.shards(), folder)
        names = [Path(tar).name for tar in tars(folder)]
        energon.BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1)], workers=1)
        sample_type = {"__module__": "megatron.energon", "__class__": "ImageClassificationSample"}
        layout = {"sample_type": sample_type, "field_map": {"image": "jpg", "label": "cls"}}
        (folder / ".nv-meta/dataset.yaml").write_text(json.dumps(layout))

    class Encoder(energon.TaskEncoder):
        decoder = None

        def encode_sample(self, sample: Any) -> Any:
            return transform(sample.image), int(sample.label)

        def batch(self, samples: list[Any]) -> Any:
            images, labels = default_collate(samples)
            return {"image": images, "target": labels}

    transform = _from_bytes(work)
    dataset = energon.get_train_dataset(
        data.made("energon", prepare),
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=batch_size,
        shuffle_buffer_size=None if work == "val" else 100,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    yield from energon.get_loader(dataset)


def litdata(data: Data, work: str, batch_size: int, workers: int) -> Iterable[Any]:
    """Its own format, holding the untouched JPEG bytes."""
    import litdata

    def convert(folder: Path) -> None:
        jobs = list(enumerate(map(str, sorted(data.folders().rglob("*.jpg")))))
        litdata.optimize(
            _litdata_sample, jobs, str(folder), chunk_bytes="64MB", num_workers=1, start_method="fork", verbose=False
        )

    transform = _from_bytes(work)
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
