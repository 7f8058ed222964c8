"""The fast way through a JPEG: only down to the last row needed, and at reduced size where that is enough."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wdsmodule.errors import SampleError, reraise_if_foreign

Pixels = NDArray[np.uint8]  # height, width, RGB

MAGIC, END = b"\xff\xd8\xff", b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = (0xC0, 0xC1), 0xC2, 0xDA, 0xDD, 0xE1
_ARITHMETIC = (0xC9, 0xCA)  # Pillow decodes these only up to 64 KiB
_UPSAMPLING_ROWS = 2  # the rows above a cut take their colour from the rows below it


@dataclass(slots=True)
class Frame:
    width: int
    height: int
    height_at: int  # where the header states it
    top_down: bool  # one scan without restart markers, so that decoding can stop at any row
    exif: bytes | None


def read_frame(data: bytes) -> Frame | None:
    """Parse the header of an ordinary grey or colour JPEG. Anything unusual gives None and is left to Pillow."""
    frame, exif, restarts, components, at = None, None, False, 0, 2
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE or marker in _ARITHMETIC:
            height, width, components = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8], data[at + 9]
            if frame or data[at + 4] != 8 or components not in (1, 3) or not height * width:
                return None
            frame = Frame(width, height, at + 5, marker in _SEQUENTIAL, None)
        elif marker == _APP1 and exif is None and data[at + 4 : at + 10] == b"Exif\0\0":
            exif = data[at + 4 : end]
        elif marker == _RESTARTS:
            restarts = True
        elif marker == _SCAN:
            if frame:
                frame.top_down &= not restarts and data[at + 4] == components
                frame.exif = exif
            return frame
        elif marker == 0xFF or 0xD0 <= marker <= 0xD9 or marker < 0xC0:
            return None
        at = end
    return None


def decode(data: bytes, frame: Frame, rows: int, reduce: int) -> Pixels | None:
    """Decode at least the first `rows` rows, at 1/`reduce` of the size. None means that Pillow should try."""
    height = frame.height
    source: bytes | bytearray = data
    # A file without its end marker is decoded whole, so that a truncation is noticed wherever the crop lies.
    if frame.top_down and rows + _UPSAMPLING_ROWS * reduce < height - 16 and data.endswith(END):
        height = rows + _UPSAMPLING_ROWS * reduce
        source = bytearray(data)
        source[frame.height_at : frame.height_at + 2] = height.to_bytes(2, "big")
    pixels = np.empty((-(-height // reduce), -(-frame.width // reduce), 3), np.uint8)
    try:
        shape = simplejpeg.decode_jpeg(
            source, min_width=pixels.shape[1] * (reduce > 1), buffer=pixels, strict=True
        ).shape
    except ValueError as error:
        reraise_if_foreign(error)
        message = str(error).lower()
        if source is not data and message.endswith("extraneous bytes before marker 0xd9"):
            return pixels  # those are the rows that we left out, and libjpeg says so after the last one we asked for
        if "premature end" in message:  # Pillow might fill the missing part with grey
            raise SampleError("is a truncated JPEG") from None
        return None
    return pixels if shape == pixels.shape else None
