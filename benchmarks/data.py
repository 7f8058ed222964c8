"""The benchmarks' data sets, made from a folder of JPEGs. Each is written on first use."""

from __future__ import annotations

import io
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import wdsmodule
from wdsmodule.hashing import digest_of

SHARDS = 8
CLASSES = 10
PHOTO_SIZE = (4000, 3000)
_TILES = 8


def jpegs_in(folder: Path) -> list[Path]:
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise SystemExit(f"{folder} holds no JPEG. Give a folder of photographs.")
    return found


def write_shards(folder: Path, suffix: str, contents: Iterable[bytes], samples: int, shards: int = SHARDS) -> None:
    numbered = enumerate(contents)
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        with tarfile.open(folder / f"shard-{shard:05d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, content in islice(numbered, samples // shards):
                for field, data in ((suffix, content), ("cls", b"%d" % (number % CLASSES))):
                    member = tarfile.TarInfo(f"{number:09d}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def tars(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.tar")))


def encoded(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def drawn_photos(folder: Path, count: int = 100) -> Path:
    """Write JPEGs of ImageNet's usual size and about its bytes per image: smooth shapes with grain."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(count):
        shapes = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        pixels = np.clip(np.asarray(shapes) + rng.normal(0, 8, (375, 500, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90, subsampling=0)
    return folder


@dataclass(frozen=True)
class Photos:
    """The photos as files of one kind."""

    format: str | None = None  # None leaves a JPEG as it is; "JPEG" makes it progressive unless it is resized
    size: tuple[int, int] | None = None  # width and height
    share: float = 1  # of the benchmark's number of samples
    mode: str = "RGB"
    has_masks: bool = False

    @property
    def suffix(self) -> str:
        return "jpg" if self.format in (None, "JPEG") else str(self.format).lower()


def _mask_of(picture: Image.Image) -> Image.Image:
    """Flat areas of a few classes, with outlines that follow the picture."""
    shapes = picture.convert("L").resize((12, 9)).resize(picture.size, Image.Resampling.BICUBIC)
    return shapes.point(lambda grey: grey // 40)


class Data:
    """`samples` images, taking the JPEGs over and over, in each of the forms that a loader needs."""

    def __init__(self, jpegs: Path, scratch: Path, samples: int) -> None:
        self.jpegs, self.scratch, self.samples = jpegs_in(jpegs)[:samples], scratch, samples

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (folder := self.scratch / name).exists():
            write(folder)
        return folder

    def _pictures(self) -> Iterator[Image.Image]:
        return (Image.open(path).convert("RGB") for path in self.jpegs)

    def shards(self, count: int = SHARDS) -> Path:
        contents = map(Path.read_bytes, cycle(self.jpegs))
        return self.made(f"shards-{count}", lambda folder: write_shards(folder, "jpg", contents, self.samples, count))

    def folders(self) -> Path:
        return self.files(Photos())

    def packed(self) -> Path:
        size = self.samples // SHARDS
        return self.made("packed", lambda folder: wdsmodule.pack(self.shards(), folder, resize=256, shard_size=size))

    def pngs(self) -> Path:
        contents = cycle(encoded(picture.resize((32, 32)), "PNG") for picture in self._pictures())
        return self.made("pngs", lambda folder: write_shards(folder, "png", contents, 10 * self.samples))

    def arrays(self) -> Path:
        def latents() -> Iterator[bytes]:
            rng = np.random.default_rng(0)
            while True:
                np.save(buffer := io.BytesIO(), rng.standard_normal((4, 32, 32)).astype(np.float16))
                yield buffer.getvalue()

        return self.made("arrays", lambda folder: write_shards(folder, "npy", latents(), 10 * self.samples))

    def _mosaics(self, size: tuple[int, int]) -> Iterator[bytes]:
        """Mosaics have a photograph's detail in every pixel, as an enlarged picture would not."""
        width, height = (side // _TILES for side in size)
        tiles = cycle(picture.resize((width, height)) for picture in islice(self._pictures(), 256))
        for _ in range(4):
            photo = Image.new("RGB", size)
            for place in range(_TILES**2):
                photo.paste(next(tiles), (place % _TILES * width, place // _TILES * height))
            yield encoded(photo, "JPEG", quality=90)

    def photos(self) -> Path:
        contents, samples = cycle(self._mosaics(PHOTO_SIZE)), max(SHARDS, self.samples // 25)
        return self.made("photos", lambda folder: write_shards(folder, "jpg", contents, samples))

    def _contents(self, photos: Photos) -> Iterator[bytes]:
        if photos.format is None:
            return self._mosaics(photos.size) if photos.size else map(Path.read_bytes, self.jpegs)
        options = {"quality": 90, "progressive": photos.size is None}
        pictures = (picture.resize(photos.size or picture.size).convert(photos.mode) for picture in self._pictures())
        return (encoded(picture, photos.format, **options) for picture in pictures)

    def files(self, photos: Photos) -> Path:
        """Class folders. With masks, one folder in which each mask lies beside its image."""

        def write(folder: Path) -> None:
            masks = cycle(encoded(_mask_of(picture), "PNG") for picture in self._pictures())
            for number, content in enumerate(islice(cycle(self._contents(photos)), self.count(photos))):
                place = folder if photos.has_masks else folder / f"class-{number % CLASSES}"
                place.mkdir(parents=True, exist_ok=True)
                (place / f"{number:09d}.{photos.suffix}").write_bytes(content)
                if photos.has_masks:
                    (place / f"{number:09d}.png").write_bytes(next(masks))

        return self.made(f"files-{digest_of(repr(photos))}", write)

    def coco(self) -> Path:
        """COCO's annotations of the files in `folders`, with its mean of seven boxes in each image."""

        def write(path: Path) -> None:
            rng, images, annotations = np.random.default_rng(0), [], []
            for number, file in enumerate(sorted(self.folders().rglob("*.jpg"))):
                images.append({"id": number, "file_name": str(file.relative_to(self.folders()))})
                for box in (rng.uniform(0.05, 0.5, (rng.integers(15), 4)) * (Image.open(file).size * 2)).round(2):
                    annotations.append({"image_id": number, "bbox": box.tolist(), "category_id": 1 + number % CLASSES})
            path.write_text(json.dumps({"images": images, "annotations": annotations}))

        return self.made("instances.json", write)

    def count(self, photos: Photos) -> int:
        return max(2 * CLASSES, round(photos.share * self.samples))
