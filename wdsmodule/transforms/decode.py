"""Encoded images to RGB. Colour profiles are ignored, as in torchvision."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from wdsmodule.doubts import Doubt, Notice
from wdsmodule.errors import DataError, SampleError, reraise_if_foreign
from wdsmodule.forking import lock_that_forks_wait_for
from wdsmodule.formats.names import INSTALL_PLUGINS, register_plugins
from wdsmodule.sample import Box, Limits, Shape
from wdsmodule.transforms import jpeg, png, webp
from wdsmodule.transforms.depth import Levels, has_deep_colours
from wdsmodule.transforms.jpeg import EntryPoints, Pixels, decode_part

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000")  # none starts another program
_PLUGIN_FORMATS = ("HEIF", "JXL")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
_SETTINGS_LOCK = lock_that_forks_wait_for()


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _under_our_rules() -> Iterator[None]:
    """Suspend Pillow's size limit and its tolerance of truncation, which it offers only as globals."""
    with _SETTINGS_LOCK:
        before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def _orientation(exif: bytes | None) -> int:
    if not exif or (b"\x01\x12\x00" not in exif and b"\x12\x01" not in exif):
        return 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tags = Image.Exif()
            tags.load(exif)
            value = tags.get(ExifTags.Base.Orientation)
    except Exception as error:  # unreadable EXIF is common, and no reason to lose the picture
        reraise_if_foreign(error)
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def oriented(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.transpose(1, 0, 2) if orientation > 4 else pixels


def _to_rgb(image: Image.Image, white: int) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.nan_to_num(np.asarray(image, np.float32))
        grey = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
        if isinstance(clear := image.info.get("transparency"), int):
            grey[values == clear] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _needs_plugin(data: bytes) -> bool:
    return bool(_HEIC.match(data)) or data.startswith(_JPEG_XL)


def _described_bands(data: bytes) -> str:
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tags = Image.Exif()
        tags.load(data)
        return f"with {tags[ExifTags.Base.SamplesPerPixel]} bands of {np.max(tags[ExifTags.Base.BitsPerSample])} bits"
    return "of a kind"


@cache
def _formats_with_plugins() -> tuple[str, ...]:
    register_plugins()
    return _formats() + tuple(name for name in _PLUGIN_FORMATS if name in Image.OPEN)


def _undecodable(error: Exception, data: bytes) -> SampleError:
    reraise_if_foreign(error)
    if isinstance(error, UnidentifiedImageError) and _needs_plugin(data):
        return SampleError(f"is a HEIC or JPEG XL image that cannot be decoded. {INSTALL_PLUGINS}")
    if isinstance(error, UnidentifiedImageError) and data.startswith(TIFF_MAGIC):
        return SampleError(f"is a TIFF {_described_bands(data)} that Pillow cannot decode. Set image_mode='stored'")
    if isinstance(error, UnidentifiedImageError):
        return SampleError(f"is not an image (it begins with {data[:12]!r})" if data else "is an empty file")
    return SampleError(f"cannot be decoded: {error or type(error).__name__}")


def _plain_file(data: bytes) -> png.Png | webp.WebP | None:
    """Return the header of a file that is not turned, has 8 bits, and has a faster decoder than Pillow's."""
    if data.startswith(png.MAGIC):
        return png.read_header(data)
    return webp.read_header(data) if data.startswith(webp.MAGIC) else None


def _plain_pixels(file: png.Png | webp.WebP, box: Box) -> Pixels | None:
    values = file.decode(box.rows, box.columns)
    if values is None or file.mode == "RGB":
        return values
    if file.mode == "L":
        return values.transpose(2, 0, 1).repeat(3, axis=0).transpose(1, 2, 0)
    image = Image.frombytes(file.mode, (box.width, box.height), values.tobytes())
    if file.mode == "P":
        image.putpalette(file.palette)
    return np.array(_to_rgb(image, white=255))


class Picture:
    """An image whose header has been read. `width` and `height` are those after EXIF rotation."""

    __slots__ = (
        "_frame",
        "_image",
        "_plain",
        "data",
        "doubt",
        "entry_points",
        "float_white",
        "format",
        "height",
        "notice",
        "orientation",
        "width",
    )

    def __init__(self, data: bytes, limits: Limits, *, exif_transpose: bool) -> None:
        self.data = data
        self.entry_points: Callable[[bytes], EntryPoints | None] | None = None  # looks up a JPEG's entry points
        self.float_white = 0  # the value of white if its pixels are floats, or 0 to judge by them
        self.doubt: Doubt | None = None  # that decoding has raised
        self.notice: Notice | None = None
        self._image: Image.Image | None = None
        self._frame = jpeg.read_frame(data) if data.startswith(jpeg.MAGIC) else None
        self._plain = None if self._frame else _plain_file(data)
        if self._frame:
            width, height, exif = self._frame.width, self._frame.height, self._frame.exif
            self.format = "JPEG"
        elif self._plain:
            width, height, exif = self._plain.width, self._plain.height, None
            self.format = self._plain.format
        else:
            self._image = self._open()
            width, height = self._image.size
            exif = self._image.info.get("exif")
            self.format = str(self._image.format)
        if width * height > limits.max_pixels:
            raise SampleError(
                f"has {width:,} x {height:,} pixels, over the limit of {limits.max_pixels:,}. "
                "Raise limits.max_pixels to read it"
            )
        # Pillow itself turns a TIFF.
        self.orientation = _orientation(exif) if exif_transpose and self.format != "TIFF" else 1
        self.width, self.height = (height, width) if self.orientation > 4 else (width, height)

    @property
    def size(self) -> Shape:
        return self.height, self.width

    def _open(self) -> Image.Image:
        try:
            formats = _formats_with_plugins() if _needs_plugin(self.data) else _formats()
            with _under_our_rules():
                return Image.open(io.BytesIO(self.data), formats=formats)
        except Exception as error:
            raise _undecodable(error, self.data) from None

    def _decode_with_pillow(self) -> Pixels:
        image = self._image or self._open()
        if self._frame and image.size != (self._frame.width, self._frame.height):
            raise SampleError("is a JPEG whose headers contradict each other")
        try:
            with _under_our_rules() if ImageFile.LOAD_TRUNCATED_IMAGES or self.format != "PNG" else nullcontext():
                image.load()
            if image.mode[0] not in "IF":
                return np.array(_to_rgb(image, white=255))
            levels = Levels.of(image, self.float_white)
            self.doubt = levels.clipping()
            return np.array(_to_rgb(image, levels.white))
        except MemoryError:
            raise
        except Exception as error:
            raise _undecodable(error, self.data) from None

    def pixels(self, box: Box | None = None, reduce: int = 1) -> Pixels:
        """Decode `box`, or all. A JPEG may come at 1/`reduce` of its size, with the box rounded to whole pixels."""
        pixels = None
        if self._plain and (part := _plain_pixels(self._plain, box or Box(0, 0, *self.size))) is not None:
            return part
        if self._frame:
            if box is not None and (part := self._by_entry_points(box, reduce)) is not None:
                return oriented(part, self.orientation)
            rows = box.top + box.height if box and self.orientation <= 2 else self._frame.height
            pixels = jpeg.decode(self.data, self._frame, rows, reduce)
        if pixels is None:
            pixels, reduce = self._decode_with_pillow(), 1
        pixels = oriented(pixels, self.orientation)
        if box is None:
            return pixels
        box = box.reduced(reduce)
        return pixels[box.rows, box.columns]

    def _by_entry_points(self, box: Box, reduce: int) -> Pixels | None:
        points = self.entry_points(self.data) if self.entry_points else None
        if points is None or self._frame is None:
            return None
        reduced_size = -(-self._frame.height // reduce), -(-self._frame.width // reduce)
        return decode_part(self.data, points, box.reduced(reduce).as_stored(self.orientation, reduced_size), reduce)

    def levels(self, float_white: int = 0) -> Levels | None:
        """Return the range of an image that has more than 8 bits. Only such an image is decoded for it."""
        if self._frame or self._plain:
            return None
        with self.opened() as image:
            is_deep = image.mode[0] in "IF" or has_deep_colours(image, self.data)
            return Levels.of(image, float_white) if is_deep else None

    def stored_values(self) -> NDArray[Any]:
        """Return a mask as it is stored: a palette's indices and 16 bits stay, and any channels come first."""
        values = self._plain.decode(slice(0, self.height), slice(0, self.width)) if self._plain else None
        if values is None:
            with self.opened() as image:
                values = oriented(np.atleast_3d(np.asarray(image)), self.orientation)
        return values[..., 0] if values.shape[2] == 1 else values.transpose(2, 0, 1)

    def mode_and_palette(self) -> tuple[str, bytes]:
        """Return Pillow's mode, and the colours of the mode P."""
        if self._plain:
            return self._plain.mode, self._plain.palette
        with self.opened() as image:
            return image.mode, bytes(image.getpalette() or ()) if image.mode == "P" else b""

    def has_deep_colours(self) -> bool:
        if self._plain:
            return False
        with self.opened() as image:
            return has_deep_colours(image, self.data)

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """Give Pillow's image, not yet turned. What goes wrong in decoding it makes a bad sample."""
        image = self._image or self._open()
        try:
            with _under_our_rules():
                yield image
        except DataError:
            raise
        except Exception as error:
            raise _undecodable(error, self.data) from None

    def pil(self) -> Image.Image:
        return Image.fromarray(self.pixels())

    def check(self) -> None:
        """Raise if the file is cut short. It is decoded only if its last bytes leave a doubt."""
        data = self.data
        whole = {
            "JPEG": data.endswith(jpeg.END),
            "PNG": data.endswith(b"IEND\xaeB`\x82"),
            "WEBP": int.from_bytes(data[4:8], "little") + 8 == len(data),
        }
        if not whole.get(self.format):
            self.pixels()


def check_scale(name: str, size: Shape, image_size: Shape) -> None:
    """Raise unless a paired image or mask has the image's aspect ratio, give or take a pixel of the smaller one."""
    (small_height, small_width), (height, width) = sorted([size, image_size], key=math.prod)
    if abs(small_height * width - small_width * height) > max(height, width):
        is_turned = size == image_size[::-1]
        remedy = ". If it ignores the image's EXIF rotation, set exif_transpose=False" if is_turned else ""
        raise SampleError(
            f"has {name!r} of {size[1]} x {size[0]} pixels, which is no scale of its image's "
            f"{image_size[1]} x {image_size[0]}{remedy}"
        )
