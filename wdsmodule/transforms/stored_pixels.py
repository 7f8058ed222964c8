"""Images with the channels and the depth of their files, which Pillow keeps only for some."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import SampleError, required, reraise_if_foreign
from wdsmodule.sample import Limits
from wdsmodule.transforms.decode import TIFF_MAGIC, Picture, oriented

_PLAIN_TIFF_MODES = ("L", "RGB", "RGBA", "CMYK", "P", "1")


def stored_pixels(data: bytes, limits: Limits, *, exif_transpose: bool) -> NDArray[Any]:
    """Return (channels, height, width). A palette gives its colours."""
    if data.startswith(TIFF_MAGIC) and not _is_plain_tiff(data, limits):
        return _tiff_bands(data, limits)
    picture = Picture(data, limits, exif_transpose=exif_transpose)
    with picture.opened() as image:
        values = _deep_colours(image, data) if _has_deep_colours(image) else np.asarray(_without_palette(image))
    values = values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False)
    return oriented(np.atleast_3d(values), picture.orientation).transpose(2, 0, 1)


def _without_palette(image: Image.Image) -> Image.Image:
    return image.convert("RGBA" if image.has_transparency_data else "RGB") if image.mode in ("P", "PA") else image


def _has_deep_colours(image: Any) -> bool:
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile)


def _deep_colours(image: Any, data: bytes) -> NDArray[np.uint16]:
    """Pillow keeps the high byte of a PNG's 16 bits. Told that they are little-endian, it keeps the low one."""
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
