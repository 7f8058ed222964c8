"""Encoded images to RGB, or to their stored channels and depth. Colour profiles are ignored, as in torchvision."""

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
from wdsmodule.errors import SampleError, required, reraise_if_foreign
from wdsmodule.forking import lock_that_forks_wait_for
from wdsmodule.formats.names import INSTALL_PLUGINS, register_plugins
from wdsmodule.sample import Box, Limits, Shape
from wdsmodule.transforms import jpeg
from wdsmodule.transforms.jpeg import EntryPoints, Pixels, decode_part

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000")  # none starts another program
_PLUGIN_FORMATS = ("HEIF", "JXL")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_TIFF_MAGIC = (b"II*\0", b"MM\0*")
_MOST_UNIT_FLOAT = 2.0  # reflectances and renders pass 1 a little
_FLOATS_OUT_OF_RANGE = Doubt(
    "deep_images",
    "Some float images have values outside [0, 1]. Those that stay below 2 are clipped to [0, 1], and the others are "
    "taken to run from 0 to 255.",
    "To keep the values as they are, set image_mode='stored'.",
)
_CLIPPED = Doubt(
    "deep_images",
    "Some images have values outside 0 to 65,535, which are clipped.",
    "To keep them, set image_mode='stored'.",
)
_DARKENED = Doubt(
    "deep_images",
    "Some 16-bit images use only the bottom of their range, as with 12 bits, and so become dark and lose most of "
    "their levels in 8 bits.",
    "To keep them, set image_mode='stored'.",
)
_SETTINGS_LOCK = lock_that_forks_wait_for()

_PLAIN_TIFF_MODES = ("L", "RGB", "RGBA", "CMYK", "P", "1")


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


def _oriented(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.transpose(1, 0, 2) if orientation > 4 else pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535
        if image.mode == "F":
            white = 1 if values.max() < _MOST_UNIT_FLOAT else 255
        grey = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
        if isinstance(clear := image.info.get("transparency"), int):
            grey[values == clear] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _doubt_of_depth(image: Image.Image) -> Doubt | None:
    """Find a deep image that loses most of its levels on its way to 8 bits, or is clipped."""
    values = np.nan_to_num(np.asarray(image))
    least, most = values.min(), values.max()
    if image.mode == "F":
        return _FLOATS_OUT_OF_RANGE if least < 0 or most > 1 else None
    white = 65535 if image.mode[0] == "I" else 255  # Pillow has dropped the low byte of colours already
    if least < 0 or most > white:
        return _CLIPPED
    return _DARKENED if 0 < most <= white // 4 else None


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
    if isinstance(error, UnidentifiedImageError) and data.startswith(_TIFF_MAGIC):
        return SampleError(f"is a TIFF {_described_bands(data)} that Pillow cannot decode. Set image_mode='stored'")
    if isinstance(error, UnidentifiedImageError):
        return SampleError(f"is not an image (it begins with {data[:12]!r})" if data else "is an empty file")
    return SampleError(f"cannot be decoded: {error or type(error).__name__}")


class Picture:
    """An image whose header has been read. `width` and `height` are those after EXIF rotation."""

    __slots__ = ("_frame", "_image", "data", "entry_points", "format", "height", "notice", "orientation", "width")

    def __init__(self, data: bytes, limits: Limits, *, exif_transpose: bool) -> None:
        self.data = data
        self.entry_points: Callable[[bytes], EntryPoints | None] | None = None  # looks up a JPEG's entry points
        self.notice: Notice | None = None
        self._image: Image.Image | None = None
        self._frame = jpeg.read_frame(data) if data.startswith(jpeg.MAGIC) else None
        if self._frame:
            width, height, exif = self._frame.width, self._frame.height, self._frame.exif
            self.format = "JPEG"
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
            has_16_bits = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
            with _under_our_rules() if ImageFile.LOAD_TRUNCATED_IMAGES or self.format != "PNG" else nullcontext():
                image.load()
            if has_16_bits or image.mode[0] in "IF":
                self.notice = _doubt_of_depth(image)
            return np.array(_to_rgb(image))
        except MemoryError:
            raise
        except Exception as error:
            raise _undecodable(error, self.data) from None

    def pixels(self, box: Box | None = None, reduce: int = 1) -> Pixels:
        """Decode `box`, or all. A JPEG may come at 1/`reduce` of its size, with the box rounded to whole pixels."""
        pixels = None
        if self._frame:
            if box is not None and (part := self._by_entry_points(box, reduce)) is not None:
                return _oriented(part, self.orientation)
            rows = box.top + box.height if box and self.orientation <= 2 else self._frame.height
            pixels = jpeg.decode(self.data, self._frame, rows, reduce)
        if pixels is None:
            pixels, reduce = self._decode_with_pillow(), 1
        pixels = _oriented(pixels, self.orientation)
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

    def stored_values(self) -> NDArray[Any]:
        """Return a mask as it is stored: a palette's indices and 16 bits stay, and any channels come first."""
        with self.opened() as image:
            values = _oriented(np.atleast_3d(np.asarray(image)), self.orientation).transpose(2, 0, 1)
        return values[0] if len(values) == 1 else values

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """Give Pillow's image, not yet turned. What goes wrong in decoding it makes a bad sample."""
        image = self._image or self._open()
        try:
            with _under_our_rules():
                yield image
        except SampleError:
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


def stored_pixels(data: bytes, limits: Limits, *, exif_transpose: bool) -> NDArray[Any]:
    """Return (channels, height, width). A palette gives its colours."""
    if data.startswith(_TIFF_MAGIC) and not _is_plain_tiff(data, limits):
        return _tiff_bands(data, limits)
    picture = Picture(data, limits, exif_transpose=exif_transpose)
    with picture.opened() as image:
        values = _deep_colours(image, data) if _has_deep_colours(image) else np.asarray(_without_palette(image))
    values = values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False)
    return _oriented(np.atleast_3d(values), picture.orientation).transpose(2, 0, 1)


def _without_palette(image: Image.Image) -> Image.Image:
    return image.convert("RGBA" if image.has_transparency_data else "RGB") if image.mode in ("P", "PA") else image


def _has_deep_colours(image: Any) -> bool:
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile)


def _deep_colours(image: Any, data: bytes) -> NDArray[np.uint16]:
    """Decode a 16-bit PNG twice: Pillow keeps the high bytes, or the low ones if told that they are little-endian."""
    if image.format != "PNG" or image.tile[0].args not in ("RGB;16B", "RGBA;16B"):
        raise SampleError(f"is a {image.format} of 16 bits whose channels Pillow cannot keep. Store it as an npy array")
    again: Any = Image.open(io.BytesIO(data), formats=["PNG"])
    again.tile = [tile._replace(args=tile.args.replace(";16B", ";16L")) for tile in again.tile]
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)


def _is_plain_tiff(data: bytes, limits: Limits) -> bool:
    """Say whether Pillow reads all that a TIFF holds."""
    try:
        with Picture(data, limits, exif_transpose=False).opened() as image:
            tags: Any = image.getexif()
            bands, bits = tags.get(277, 1), np.max(tags.get(258, 1))
            is_whole = bands == len(image.getbands()) and getattr(image, "n_frames", 1) == 1
            return is_whole and (bands == 1 or (bits <= 8 and image.mode in _PLAIN_TIFF_MODES))
    except SampleError:
        return False


def _tiff_bands(data: bytes, limits: Limits) -> NDArray[Any]:
    tifffile = required("tifffile", "A TIFF with many or deep bands", "tiff")
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            series = tiff.series[0]
            limits.check_member("its pixels", math.prod(series.shape) * series.dtype.itemsize)
            values = np.moveaxis(series.asarray(maxworkers=1), [series.axes.index(axis) for axis in "YX"], [-2, -1])
    except SampleError:
        raise
    except Exception as error:
        reraise_if_foreign(error)
        raise SampleError(f"cannot be decoded: {error}") from None
    return values.reshape(-1, *values.shape[-2:])
