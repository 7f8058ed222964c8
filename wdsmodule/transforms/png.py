"""The fast way through an ordinary PNG: libdeflate inflates it, and a kernel restores the rows that are needed."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass

import deflate
import numpy as np
from numpy.typing import NDArray

from wdsmodule.transforms.compiled import kernels

MAGIC = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"

_HEADER = struct.Struct(">IIBB3s")  # width, height, bits, colour type, and three methods that are 0 in a plain file
_CHUNK = struct.Struct(">I4s")  # length and type, which the data and a checksum of 4 bytes follow
_FIRST_CHUNK = 8
_MODES = {0: "L", 2: "RGB", 3: "P", 4: "LA", 6: "RGBA"}  # by colour type
_CHANGE_THE_PIXELS = (b"tRNS", b"eXIf", b"acTL", b"fcTL")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")


@dataclass(slots=True)
class Png:
    width: int
    height: int
    mode: str  # Pillow's
    palette: bytes
    parts: list[memoryview]  # of the compressed rows

    format = "PNG"

    def decode(self, rows: slice, columns: slice) -> NDArray[np.uint8] | None:
        """Return the stored values, with the channels last. None means that Pillow should try."""
        channels = len(self.mode)
        size = self.height * (1 + channels * self.width)
        try:
            filtered = deflate.zlib_decompress(b"".join(self.parts), size)
        except deflate.DeflateError:
            return None
        with_margin = np.zeros((1 + rows.stop, 1 + self.width, channels), np.uint8)
        flat_rows = with_margin.reshape(len(with_margin), -1)
        if len(filtered) != size or not kernels.unfilter(np.frombuffer(filtered, np.uint8), channels, flat_rows):
            return None
        return with_margin[1:, 1:][rows, columns]


def read_header(data: bytes) -> Png | None:
    """Parse a whole PNG of 8 bits. Anything unusual gives None and is left to Pillow."""
    view, at, palette, parts = memoryview(data), _FIRST_CHUNK, b"", []
    while at + _CHUNK.size + 4 <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        start, end = at + _CHUNK.size, at + _CHUNK.size + length
        if kind == b"IDAT":  # the compressed rows have a checksum of their own
            parts.append(view[start:end])
        elif kind == b"IEND":
            return _png(data, palette, parts) if parts else None
        elif (
            zlib.crc32(view[at + 4 : end]).to_bytes(4, "big") != data[end : end + 4]
            or kind in _CHANGE_THE_PIXELS
            or (kind in _TEXTS and data.startswith(b"exif\0", start))
        ):
            return None
        elif kind == b"PLTE":
            palette = data[start:end]
        at = end + 4
    return None


def _png(data: bytes, palette: bytes, parts: list[memoryview]) -> Png | None:
    width, height, bits, colour_type, methods = _HEADER.unpack_from(data, len(MAGIC))
    mode = _MODES.get(colour_type)
    has_colours = mode != "P" or (0 < len(palette) <= 3 * 256 and len(palette) % 3 == 0)
    if mode is None or bits != 8 or any(methods) or not width * height or not has_colours:
        return None
    return Png(width, height, mode, palette, parts)
