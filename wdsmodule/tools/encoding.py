"""One example as the tar members that `pack` writes for it."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from zlib import adler32

from PIL import Image

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.dataset import Example
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.formats.names import field_kind, suffix
from wdsmodule.formats.tar.headers import BLOCK
from wdsmodule.sample import BadSample, Limits
from wdsmodule.transforms.decode import Picture

SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "TIFF": "tif", "JPEG2000": "jp2"}
_WRITABLE = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP"}
_FIELD = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_MOST_FIELD_CHARACTERS = 80  # with the key, what a plain tar header holds
_MODE_AND_OWNER = b"0000444\0" + b"0000000\0" * 2
_HEADER_END = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")


def member(name: str, data: bytes) -> list[bytes]:
    """Return a USTAR member with no time or owner. `tarfile` spends more on a header than on copying a photo."""
    if len(data) >= 8**11:
        raise SampleError(f"has {len(data):,} bytes in one field, more than a plain tar holds")
    start = name.encode().ljust(100, b"\0") + _MODE_AND_OWNER + b"%011o\0" % len(data) + b"00000000000\0"
    checksum = (adler32(start + b" " * 8 + _HEADER_END) & 0xFFFF) - 1  # the sum of these ASCII bytes
    return [start + b"%06o\0 " % checksum + _HEADER_END, data, bytes(-len(data) % BLOCK)]


def safe_field(name: str) -> str:
    return re.sub(r"[^a-z0-9_.-]", "_", name)[-_MOST_FIELD_CHARACTERS:].strip(".") or "bin"


def media_suffix(example: Example, picture: Picture | None) -> str:
    if picture is None:
        return "npz" if example.data.startswith(b"PK") else "npy"
    return SUFFIXES.get(picture.format, picture.format.lower())


def checked(example: Example, limits: Limits, *, decode: bool, exif_transpose: bool = True) -> Picture | None:
    """Return the picture, or None for an array. Raise SampleError if it is unreadable."""
    try:
        if example.array_name is not None:
            load_array(example.data, example.array_name, limits)
            return None
    except Ambiguous as error:
        raise error.at(example.sample.origin, example.sample.key) from None
    picture = Picture(example.data, limits, exif_transpose=exif_transpose)
    picture.pixels() if decode else picture.check()
    return picture


def other_fields(example: Example) -> dict[str, bytes]:
    """Return the fields besides the image and the one that held the target."""
    fields = {name: data for name, data in example.sample.fields.items() if name != example.field}
    kind = (
        "label"
        if isinstance(example.target, int)
        else "caption"
        if example.target and len(example.target) == 1
        else None
    )
    same_kind = [name for name in fields if field_kind(name) == kind]
    return {name: data for name, data in fields.items() if [name] != same_kind}


@dataclass(frozen=True)
class Encoder:
    limits: Limits
    image_field: str | None
    target_field: str | None
    relabel: Mapping[int, int]
    resize: int | None
    center_crop: bool
    filter: str
    format: str | None
    quality: int
    exif_transpose: bool
    verify: bool

    def __post_init__(self) -> None:
        for name in (self.image_field, self.target_field):
            if name is not None and not (_FIELD.fullmatch(name) and len(name) <= _MOST_FIELD_CHARACTERS):
                raise ConfigError(f"{name!r} is no safe field name. Use lower-case letters, digits and dots: img.png.")
        if self.image_field and self.image_field == self.target_field:
            raise ConfigError(f"The image and the target are both named {self.image_field!r}. Give them two names.")
        if self.format and self.format not in _WRITABLE:
            raise ConfigError(f"There is no format {self.format!r}. Choose one of {list(_WRITABLE)}.")
        if self.format and self._named_format not in (None, _WRITABLE[self.format]):
            raise ConfigError(f"The field {self.image_field!r} would hold {self.format} data. Change one of them.")
        if self.filter.upper() not in Image.Resampling.__members__:
            raise ConfigError(f"There is no filter {self.filter!r}. Choose bicubic, bilinear, lanczos, box or nearest.")
        if (self.center_crop and not self.resize) or (self.resize is not None and self.resize < 1):
            raise ConfigError("--resize needs a short side of 1 or more, and --center-crop needs --resize. Give one.")
        if not 1 <= self.quality <= 100:
            raise ConfigError(f"A quality of {self.quality} is not possible. Give 1 to 100.")

    @property
    def _named_format(self) -> str | None:
        return _WRITABLE.get(suffix(f".{self.image_field}"))

    @property
    def decodes(self) -> bool:
        return bool(self.resize or self.format or self._named_format or self.verify)

    def encode(self, number: int, example: Example | BadSample) -> list[bytes] | BadSample:
        if isinstance(example, BadSample):
            return example
        sample = example.sample
        try:
            ending, data = self._media(example)
            fields = {self.image_field or ending: data}
            if isinstance(example.target, int):
                fields[self.target_field or "cls"] = b"%d" % self.relabel.get(example.target, example.target)
            elif example.target and len(example.target) == 1:  # several captions stay in their JSON
                fields[self.target_field or "txt"] = example.target[0].encode(errors="backslashreplace")
            for name, content in other_fields(example).items():
                if safe_field(name) in fields and field_kind(name) in ("image", "array"):
                    raise ConfigError(
                        f"{sample.origin}: sample {sample.key!r} has another {name!r} beside the image that would get "
                        "that name. Choose one with --image-field."
                    )
                fields.setdefault(safe_field(name), content)
            fields.setdefault("name", sample.key.encode(errors="backslashreplace"))
            return [piece for name, content in fields.items() for piece in member(f"{number:09d}.{name}", content)]
        except SampleError as error:
            return BadSample(sample.origin, sample.key, str(error))

    def _media(self, example: Example) -> tuple[str, bytes]:
        decode = self.verify and not self.resize
        picture = checked(example, self.limits, decode=decode, exif_transpose=self.exif_transpose)
        wanted = _WRITABLE[self.format] if self.format else self._named_format
        if picture is None and (self.resize or wanted):
            raise ConfigError(
                f"{example.sample.origin} holds arrays, which are not resized or converted. Drop that option."
            )
        if picture is None or (not self.resize and wanted in (None, picture.format)):
            return media_suffix(example, picture), example.data
        wanted = wanted or (picture.format if picture.format in _WRITABLE.values() else "PNG")
        encoded = io.BytesIO()
        try:
            self._resized(picture.pil()).save(encoded, wanted, quality=self.quality)
        except (OSError, ValueError) as error:
            raise SampleError(f"cannot be written as {wanted}: {error}") from None
        return SUFFIXES.get(wanted, wanted.lower()), encoded.getvalue()

    def _resized(self, image: Image.Image) -> Image.Image:
        """As torchvision's Resize and CenterCrop."""
        if not (side := self.resize):
            return image
        width, height = (side * length // min(image.size) for length in image.size)
        if width * height > self.limits.max_pixels:
            raise SampleError(f"would have {width:,} x {height:,} pixels after resizing")
        image = image.resize((width, height), Image.Resampling[self.filter.upper()])
        left, top = round((width - side) / 2), round((height - side) / 2)
        return image.crop((left, top, left + side, top + side)) if self.center_crop else image
