"""One example as the tar members that `pack` writes for it, also where it comes from the output of `dump`."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import UNNAMED_TARGET, field_kind, fields_named, is_media, suffix
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.formats.volume import read_file
from wdsmodule.kinds.located import RESIZED_FROM, ResizedFrom
from wdsmodule.sample import BadSample, Box, Limits, Shape
from wdsmodule.schema.columns import Example
from wdsmodule.schema.fields import array_suffix, load_array
from wdsmodule.transforms.decode import Picture, check_scale
from wdsmodule.transforms.depth import has_deep_colours
from wdsmodule.transforms.stored import png_of_deep_colours, stored_pixels
from wdsmodule.writing.tars import member

_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "TIFF": "tif", "JPEG2000": "jp2"}
_WRITABLE = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP"}
_MASK_NAME = re.compile(r"mask|seg|label|annot")
_MOST_MASK_COLOURS = 256
_FIELD = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_MOST_FIELD_CHARACTERS = 80  # with the key, what a plain tar header holds

_FILE_NAME = re.compile(r"\d{6,}_[\w-]*\.\w+")
_DUMP_COLUMNS = ("file_name", "key", "fields", "files", "label", "caption")


def safe_field(name: str) -> str:
    return re.sub(r"[^a-z0-9_.-]", "_", name)[-_MOST_FIELD_CHARACTERS:].strip(".") or "bin"


def media_suffix(example: Example, picture: Picture | None) -> str:
    if picture is None:
        return array_suffix(example.data) or "npy"
    return _SUFFIXES.get(picture.format, picture.format.lower())


def checked(example: Example, *, decode: bool) -> Picture | None:
    """Return the picture, or None for an array. Raise SampleError if it is unreadable."""
    if not isinstance(example.image.value, bytes):
        return None
    picture = example.schema.open_picture(example.image.value)
    if decode:
        picture.pixels()
    else:
        picture.check()
    return picture


def other_fields(example: Example) -> dict[str, bytes]:
    """Return the fields besides the image, and besides one that held only the target."""
    kind, target = example.schema.target_kind, example.target
    fields = {
        name: data for name, data in example.sample.fields.items() if name != example.image.field or name == "json"
    }
    for joined in filter(None, example.record.sources[1:]):  # YOLO's labels
        fields |= joined.sample.fields
    if [name for name in fields if field_kind(name) == kind.noun] == [target.field] and kind.encode(target.value):
        del fields[target.field]
    if column := example.schema.declared_column:  # a pack declares no target column, so use the default name
        row = json.loads(fields["json"])
        fields["json"] = json.dumps(row | {UNNAMED_TARGET: row.get(column)}).encode()
    return fields


def _may_be_a_mask(name: str, picture: Picture) -> bool:
    """The nearest neighbour invents no value, so it is taken for all but photographs."""
    with picture.opened() as image:
        if image.mode != "RGB" or _MASK_NAME.search(name):
            return True
        return image.format != "JPEG" and image.getcolors(_MOST_MASK_COLOURS) is not None


def _set_aside(name: str) -> str:
    """Return a name under which a field is taken for no image or target."""
    return f"original_{name.replace('.', '_')}"[:_MOST_FIELD_CHARACTERS]


@dataclass(frozen=True, kw_only=True)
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
    image_pairs: tuple[str, ...] = ()
    mask_pairs: tuple[str, ...] = ()
    # The repr goes into a pack's digest, and must match that of earlier releases for their packs to continue.
    adds_resized_from: bool = field(default=True, repr=False)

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
    def converts(self) -> bool:
        return bool(self.resize or self.format or self._named_format)

    @property
    def format_of_8_bits(self) -> str | None:
        wanted = _WRITABLE[self.format] if self.format else self._named_format
        return None if wanted == "PNG" else wanted

    @property
    def decodes(self) -> bool:
        return self.converts or self.verify

    def encode(self, number: int, example: Example | BadSample) -> bytes | BadSample:
        if isinstance(example, BadSample):
            return example
        try:
            fields = self._fields(example)
            pieces = [piece for name, content in fields.items() for piece in member(f"{number:09d}.{name}", content)]
            return b"".join(pieces)
        except SampleError as error:
            return BadSample(example.sample.origin, example.sample.key, str(error))

    def _fields(self, example: Example) -> dict[str, bytes]:
        ending, data = self._media(example)
        fields = {self.image_field or ending: data}
        target, value = example.schema.target_kind, example.target.value
        content = None
        for name, content in target.encode(self.relabel.get(value, value) if self.relabel else value).items():
            fields[self.target_field or name] = content
        written = dict(fields)

        key, others = example.sample.key, other_fields(example)
        if dumped := DumpedSample.of(example):
            key, others = dumped.key, dumped.fields(self.limits)
        if self.resize:
            others |= self._resized_pairs(example, others)
        if self.resize and self.adds_resized_from:
            others |= self._frame(example, others)
        rivals = [name for name in others if field_kind(name) == target.noun]
        for name, other in others.items():
            stored_name = safe_field(name)
            if stored_name in written and field_kind(name) in ("image", "array"):
                raise ConfigError(
                    f"{example.sample.origin}: sample {example.sample.key!r} has another {name!r} beside the image "
                    "that would get that name. Choose one with --image-field."
                )
            if content is not None and rivals == [name]:  # a reader could not tell it from the target
                if other == content:
                    continue
                stored_name = _set_aside(stored_name)
            while fields.setdefault(stored_name, other) != other:
                stored_name = _set_aside(stored_name)
        fields.setdefault("name", key.encode(errors="backslashreplace"))
        return fields

    def _media(self, example: Example) -> tuple[str, bytes]:
        decode = self.verify and not self.resize
        picture = checked(example, decode=decode)
        wanted = _WRITABLE[self.format] if self.format else self._named_format
        if picture is None and (self.resize or wanted):
            raise ConfigError(
                f"{example.sample.origin} holds arrays, which are not resized or converted. Drop that option."
            )
        if picture is None or (not self.resize and wanted in (None, picture.format)):
            return media_suffix(example, picture), example.data
        is_mask = self.filter == "nearest" and picture.format != "JPEG"
        if not self.format_of_8_bits and (is_mask or picture.levels()):
            ending, data = self._with_its_values(example.data, picture.size, is_mask=is_mask)
            if wanted and ending != "png":
                raise ConfigError(
                    f"{example.sample.origin} holds floats or 32 bits, which PNG cannot. Leave the format unset."
                )
            return ending, data
        wanted = wanted or (picture.format if picture.format in _WRITABLE.values() else "PNG")
        encoded = io.BytesIO()
        try:
            self._resized(picture.pil()).save(encoded, wanted, quality=self.quality)
        except (OSError, ValueError) as error:
            raise SampleError(f"cannot be written as {wanted}: {error}") from None
        return _SUFFIXES.get(wanted, wanted.lower()), encoded.getvalue()

    def _frame(self, example: Example, others: Mapping[str, bytes]) -> dict[str, bytes]:
        """Any other field or a later join may hold boxes or points, which are read by what this field says."""
        size = example.schema.open_picture(example.data).size
        frame = ResizedFrom.parsed(others[RESIZED_FROM]) if RESIZED_FROM in others else ResizedFrom(size)
        (height, width), kept = self._geometry(size)
        frame = frame.followed_by((width / size[1], height / size[0]), (-kept.left, -kept.top))
        return {RESIZED_FROM: json.dumps(frame._asdict()).encode()}

    def _geometry(self, size: Shape) -> tuple[Shape, Box]:
        """Return the size and the crop that torchvision's Resize and CenterCrop give."""
        side = self.resize or min(size)
        height, width = (side * length // min(size) for length in size)
        centre = Box(round((height - side) / 2), round((width - side) / 2), side, side)
        return (height, width), centre if self.center_crop else Box(0, 0, height, width)

    def _resized_pairs(self, example: Example, others: Mapping[str, bytes]) -> dict[str, bytes]:
        """Resize every other image that shows the same area to the very size that the main image gets."""
        size = example.schema.open_picture(example.data).size
        resized = {}
        for name, data in others.items():
            is_named = name in fields_named(*self.image_pairs, *self.mask_pairs)
            if field_kind(name) != "image" and not is_named:
                continue
            try:
                resized[name] = self._resized_pair(name, data, size)
            except SampleError:
                if is_named:
                    raise
        return resized

    def _resized_pair(self, name: str, data: bytes, size: Shape) -> bytes:
        buffer = io.BytesIO()
        if field_kind(name) == "array":
            values = load_array(data, "", self.limits)
            if values is None or values.ndim not in (2, 3):
                raise SampleError(f"has no array of 2 or 3 axes for the mask {name!r}")
            check_scale(name, (values.shape[-2], values.shape[-1]), size)
            np.save(buffer, self._resized_values(values, size))
            return buffer.getvalue()
        picture = Picture(data, self.limits, exif_transpose=self.exif_transpose)
        check_scale(name, picture.size, size)
        is_named_image = name in fields_named(*self.image_pairs)
        is_mask = name in fields_named(*self.mask_pairs) or (not is_named_image and _may_be_a_mask(name, picture))
        if is_mask or picture.levels():
            return self._with_its_values(data, size, is_mask=is_mask)[1]
        format = picture.format if picture.format in _WRITABLE.values() else "PNG"
        self._resized(picture.pil(), size).save(buffer, format, quality=self.quality)
        return buffer.getvalue()

    def _with_its_values(self, data: bytes, size: Shape, *, is_mask: bool) -> tuple[str, bytes]:
        """Resize an image without narrowing it to 8-bit RGB. Return its suffix and its bytes."""
        filter, buffer = Image.Resampling.NEAREST if is_mask else None, io.BytesIO()
        with Picture(data, self.limits, exif_transpose=False).opened() as stored:
            if is_mask and not has_deep_colours(stored, data):
                turned = ImageOps.exif_transpose(stored) if self.exif_transpose else stored
                is_tiff = stored.mode in ("F", "I", "CMYK")
                self._resized(turned, size, filter).save(buffer, "TIFF" if is_tiff else "PNG")
                return "tif" if is_tiff else "png", buffer.getvalue()
        stored_values = stored_pixels(data, self.limits, exif_transpose=self.exif_transpose)
        planes = [self._resized(Image.fromarray(plane.astype(np.float32)), size, filter) for plane in stored_values]
        values = np.stack(list(map(np.asarray, planes)), axis=2)
        if stored_values.dtype.kind != "f":
            bounds = np.iinfo(stored_values.dtype)
            values = np.rint(values).clip(bounds.min, bounds.max).astype(stored_values.dtype)
        if values.shape[2] > 1:
            return "png", png_of_deep_colours(values)
        is_png = values.dtype == np.uint16
        Image.fromarray(values[..., 0]).save(buffer, "PNG" if is_png else "TIFF")
        return "png" if is_png else "tif", buffer.getvalue()

    def _resized_values(self, values: NDArray[Any], size: Shape) -> NDArray[Any]:
        height, width = values.shape[-2:]
        places = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
        kept_places = np.asarray(self._resized(places, size, Image.Resampling.NEAREST))
        return values.reshape(*values.shape[:-2], -1)[..., kept_places]

    def _resized(self, image: Image.Image, size: Shape | None = None, filter: int | None = None) -> Image.Image:
        """Resize and crop as for an image of `size`, by default the size of `image`."""
        if not self.resize:
            return image
        (height, width), kept = self._geometry(size or (image.height, image.width))
        if width * height > self.limits.max_pixels:
            raise SampleError(f"would have {width:,} x {height:,} pixels after resizing")
        image = image.resize((width, height), Image.Resampling[self.filter.upper()] if filter is None else filter)
        return image.crop((kept.left, kept.top, kept.columns.stop, kept.rows.stop)) if self.center_crop else image


def dumped_stem(number: int, key: str) -> str:
    """Files begin with the sample's number, so no key can reach outside the directory or another sample."""
    base = key.rpartition("/")[2]
    stem = base.rpartition(".")[0] if is_media(base) else base
    return f"{number:06d}_" + re.sub(r"[^\w-]", "_", stem)[:32]


@dataclass(frozen=True)
class DumpedSample:
    """A row of a dump's metadata.jsonl. `fields` holds the sample's text, and `files` names the rest."""

    row: dict[str, Any]
    directory: str

    @classmethod
    def of(cls, example: Example) -> DumpedSample | None:
        sample = example.sample
        if not sample.origin.endswith(".jsonl") or not _FILE_NAME.fullmatch(sample.key):
            return None
        row = json.loads(sample.fields["json"])
        parts = [row.get("fields", {}), row.get("files", {})]
        is_ours = isinstance(row.get("key"), str) and all(map(_is_mapping_of_text, parts))
        return cls(row, os.path.dirname(sample.origin)) if is_ours else None

    @property
    def key(self) -> str:
        return self.row["key"]

    def fields(self, limits: Limits) -> dict[str, bytes]:
        fields = {name: text.encode(errors="backslashreplace") for name, text in self.row.get("fields", {}).items()}
        for name, file in self.row.get("files", {}).items():
            fields[name] = read_file(os.path.join(self.directory, os.path.basename(file)), ALL_BYTES, limits)
        return self._with_edits(fields)

    def _with_edits(self, fields: dict[str, bytes]) -> dict[str, bytes]:
        """Columns that were added to the dump, and a changed list of captions, go into the sample's JSON."""
        document = None
        with suppress(ValueError):
            document = json.loads(fields.get("json", b"{}"))
        edits = {name: value for name, value in self.row.items() if name not in _DUMP_COLUMNS}
        captions = self.row.get("caption")
        if isinstance(captions, list) and not (isinstance(document, dict) and captions in document.values()):
            edits["caption"] = captions
        if not edits:
            return fields
        if isinstance(document, dict):
            return {**fields, "json": json.dumps(document | edits).encode()}
        return {**fields, "original_json": fields["json"], "json": json.dumps(edits).encode()}


def _is_mapping_of_text(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
