"""The fast way through an opaque, still WebP: the libwebp that Pillow has loaded decodes only a part, straight to RGB.

Pillow's own way goes through an RGBA canvas of the whole image. The structures are those of libwebp's decode.h.
"""

from __future__ import annotations

import ctypes
import importlib
from ctypes import c_int, c_size_t, c_uint8, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAGIC = b"RIFF"

_ABI_VERSION = 0x0209  # libwebp refuses it if its structures are others
_HAS_EXIF = 0x08  # among the flags of the extended format
_CHROMA_MARGIN = 2  # pixels, from which subsampled colours are smoothed


def _ints(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int) for name in names.split()]


class _Features(ctypes.Structure):
    _fields_ = (*_ints("width height has_alpha has_animation format"), ("pad", c_uint32 * 5))


class _Buffer(ctypes.Structure):
    _fields_ = (
        *_ints("colorspace width height is_external_memory"),  # the colour space 0 is RGB
        *(("rgba", c_void_p), ("stride", c_int), ("size", c_size_t), ("rest_of_union", c_uint8 * 56)),
        *(("pad", c_uint32 * 4), ("private_memory", c_void_p)),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        *_ints("bypass_filtering no_fancy_upsampling use_cropping crop_left crop_top crop_width crop_height"),
        ("others", c_int * 12),
    )


class _Config(ctypes.Structure):
    _fields_ = (("input", _Features), ("output", _Buffer), ("options", _Options))


@cache
def _libwebp() -> Any:
    """Return None where Pillow has no WebP, or does not share the library's functions."""
    try:
        library = ctypes.CDLL(importlib.import_module("PIL._webp").__file__)
        library.WebPGetFeaturesInternal.argtypes = ctypes.c_char_p, c_size_t, c_void_p, c_int
        library.WebPDecode.argtypes = ctypes.c_char_p, c_size_t, c_void_p
    except (ImportError, OSError, AttributeError):
        return None
    return library if ctypes.sizeof(c_void_p) == 8 else None


@dataclass(slots=True)
class WebP:
    width: int
    height: int
    data: bytes

    format = "WEBP"
    mode = "RGB"
    palette = b""

    def decode(self, rows: slice, columns: slice) -> NDArray[np.uint8] | None:
        """None means that Pillow should try."""
        (top, height), (left, width) = _with_margin(rows, self.height), _with_margin(columns, self.width)
        pixels, config = np.empty((height, width, 3), np.uint8), _Config()
        config.output = _Buffer(is_external_memory=1, rgba=pixels.ctypes.data, stride=3 * width, size=pixels.nbytes)
        config.options = _Options(use_cropping=1, crop_left=left, crop_top=top, crop_width=width, crop_height=height)
        if _libwebp().WebPDecode(self.data, len(self.data), ctypes.byref(config)):
            return None
        return pixels[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]


def _with_margin(wanted: slice, side: int) -> tuple[int, int]:
    """Return a start and a length. libwebp crops at even places only."""
    start = max(0, wanted.start - _CHROMA_MARGIN) // 2 * 2
    return start, min(side, wanted.stop + _CHROMA_MARGIN) - start


def read_header(data: bytes) -> WebP | None:
    """Anything unusual gives None and is left to Pillow, as does a file that is cut short."""
    library, features = _libwebp(), _Features()
    if library is None or int.from_bytes(data[4:8], "little") + 8 != len(data):
        return None
    if library.WebPGetFeaturesInternal(data, len(data), ctypes.byref(features), _ABI_VERSION):
        return None
    has_exif = data[12:16] == b"VP8X" and data[20] & _HAS_EXIF
    if features.has_alpha or features.has_animation or has_exif:
        return None
    return WebP(features.width, features.height, data)
