"""Images with the channels and the depth that their files have."""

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
from wdsmodule.transforms.depth import PNM_HEADER, bits_of

_PLAIN_TIFF_MODES = ("L", "RGB", "RGBA", "CMYK", "P", "1")


def stored_pixels(data: bytes, limits: Limits, *, exif_transpose: bool) -> NDArray[Any]:
    """Return (channels, height, width). A palette gives its colours."""
    if is_beyond_pillow(data, limits):
        return _tiff_bands(data, limits)
    picture = Picture(data, limits, exif_transpose=exif_transpose)
    with picture.opened() as image:
        values = _unchanged_values(image, data)
    values = values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False)
    return oriented(np.atleast_3d(values), picture.orientation).transpose(2, 0, 1)


def is_beyond_pillow(data: bytes, limits: Limits) -> bool:
    return data.startswith(TIFF_MAGIC) and not _is_plain_tiff(data, limits)


def _without_palette(image: Image.Image) -> Image.Image:
    return image.convert("RGBA" if image.has_transparency_data else "RGB") if image.mode in ("P", "PA") else image


def _unchanged_values(image: Any, data: bytes) -> NDArray[Any]:
    """Pillow narrows deep colours to 8 bits, and stretches other depths to 8 or 16."""
    if header := PNM_HEADER.match(data):
        kind, width, height, white = map(int, header.groups())
        shape = height, width, 3 if kind == 6 else 1
        return np.frombuffer(data, ">u2" if white > 255 else "u1", math.prod(shape), header.end()).reshape(shape)
    bits = bits_of(image, data)
    if bits <= 8 or (image.mode[0] in "IF" and bits >= 16):
        return np.asarray(_without_palette(image))
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B"):
        return _deep_png(image, data)
    return _by_opencv(data, f"A {image.format} image of {bits} bits")


def _deep_png(image: Any, data: bytes) -> NDArray[np.uint16]:
    """Decode it twice: Pillow keeps the high bytes, or the low ones if told that they are little-endian."""
    again: Any = Image.open(io.BytesIO(data), formats=["PNG"])
    again.tile = [tile._replace(args=tile.args.replace(";16B", ";16L")) for tile in again.tile]
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)


def _opencv(needed_by: str) -> Any:
    return required("cv2", needed_by, "opencv", package="opencv-python-headless")


def _with_red_and_blue_swapped(values: NDArray[Any]) -> NDArray[Any]:
    return values if values.ndim == 2 or values.shape[2] < 3 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def _by_opencv(data: bytes, what: str) -> NDArray[Any]:
    cv2 = _opencv(what)
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype == np.uint8:
        raise SampleError("cannot be decoded with all its bits. Store it as a PNG, a TIFF or an npy array")
    return _with_red_and_blue_swapped(values)


def png_of_deep_colours(values: NDArray[np.uint16]) -> bytes:
    """Encode (height, width, channels), which Pillow cannot."""
    return _opencv("Writing 16-bit colours").imencode(".png", _with_red_and_blue_swapped(values))[1].tobytes()


def _is_plain_tiff(data: bytes, limits: Limits) -> bool:
    """Say whether Pillow reads all that a TIFF holds."""
    try:
        with Picture(data, limits, exif_transpose=False).opened() as image:
            tags: Any = image.getexif()
            bands, bits = tags.get(277, 1), np.max(tags.get(258, 1))
            is_whole = bands == len(image.getbands()) and getattr(image, "n_frames", 1) == 1
            is_signed = np.max(tags.get(339, 1)) == 2
            changes_sign = (bits == 8 and is_signed) or (bits == 32 and image.mode == "I" and not is_signed)
            return is_whole and not changes_sign and (bands == 1 or (bits <= 8 and image.mode in _PLAIN_TIFF_MODES))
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
