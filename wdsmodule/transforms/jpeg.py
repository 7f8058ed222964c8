"""The fast ways through a JPEG: down to the last row needed, at reduced size, or only a part by its entry points."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wdsmodule.errors import SampleError, reraise_if_foreign
from wdsmodule.sample import Box
from wdsmodule.transforms.compiled import kernels

Pixels = NDArray[np.uint8]  # height, width, RGB

MAGIC, END = b"\xff\xd8\xff", b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = (0xC0, 0xC1), 0xC2, 0xDA, 0xDD, 0xE1
_ARITHMETIC = (0xC9, 0xCA)  # Pillow decodes these only up to 64 KiB
_UPSAMPLING_ROWS = 2  # the rows above a cut take their colour from the rows below it

_CLOSEST_PIXELS = 16  # between two entry points of a row
_LEAST_CUT_PIXELS = 32  # across; libjpeg smooths the colours of narrower images in another way
_CHROMA_MARGIN = 2  # pixels, from which subsampled colours are smoothed
_WORTH_CUTTING = 0.9  # the largest cut, as a share of the units that decoding from the top would pass
_HEADER_BYTES = 4096
_PADDING_BYTES = 4096  # libjpeg reads Huffman codes the slow way when fewer bytes than a unit could take are left


@dataclass(slots=True)
class Frame:
    width: int
    height: int
    height_at: int  # the offset in the file at which the header states the height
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
            return pixels  # the extra bytes are the rows that we left out; all rows that we asked for are decoded
        if "premature end" in message:  # Pillow might fill the missing part with grey
            raise SampleError("is a truncated JPEG") from None
        return None
    return pixels if shape == pixels.shape else None


@dataclass(frozen=True, slots=True)
class EntryPoints:
    stride: int  # units from one entry point to the next; 0 for a file that cannot be cut
    entries: NDArray[np.int64]


def _layout(data: NDArray[np.uint8]) -> list[int] | None:
    """Return the width and height of the image and of a unit."""
    from wdsmodule.transforms.kernels.jpeg_cutting import LAYOUT_SIZE, UNIT_HEIGHT  # it imports Numba

    layout = np.empty(LAYOUT_SIZE, np.int64)
    return layout[: UNIT_HEIGHT + 1].tolist() if kernels.read_layout(data, layout) else None


def scanned_entry_points(jpeg: bytes, most: int) -> EntryPoints:
    """Find up to `most` entry points of a JPEG, spaced as closely as that number allows."""
    data, entries = np.frombuffer(jpeg, np.uint8), np.empty(most, np.int64)
    if layout := _layout(data):
        width, height, unit_width, unit_height = layout
        stretches_per_row = most // -(-height // unit_height) - 1
        if stretches_per_row >= 1:
            stride = max(-(-width // (unit_width * stretches_per_row)), -(-_CLOSEST_PIXELS // unit_width))
            if count := kernels.find_entry_points(data, stride, entries):
                return EntryPoints(stride, entries[:count])
    return EntryPoints(0, entries[:0])


def decode_part(jpeg: bytes, points: EntryPoints, box: Box, reduce: int) -> Pixels | None:
    """Return `box` of the image at 1/`reduce` of its size, or None if the whole has to be decoded."""
    data = np.frombuffer(jpeg, np.uint8)
    layout = _layout(data) if points.stride else None
    if layout is None:
        return None
    width, height, unit_width, unit_height = layout
    stretch = points.stride * unit_width
    top, bottom = _span(box.rows, reduce, height, unit_height, is_subsampled=unit_height > 8)
    left, right = _span(box.columns, reduce, width, stretch, is_subsampled=unit_width > 8)
    while left and min(width, right * stretch) - left * stretch < _LEAST_CUT_PIXELS:
        left -= 1
    right = max(right, -(-min(width, _LEAST_CUT_PIXELS) // stretch))
    cut_height = min(height, bottom * unit_height) - top * unit_height
    cut_width = min(width, right * stretch) - left * stretch
    if cut_height * cut_width > _WORTH_CUTTING * (top * unit_height + cut_height) * width:
        return None
    out = np.empty(2 * len(data) + 32 * (bottom - top) + _HEADER_BYTES + _PADDING_BYTES, np.uint8)
    size = kernels.cut(data, points.entries, points.stride, top, bottom, left, right, out[:-_PADDING_BYTES])
    out[size : size + _PADDING_BYTES] = 0
    pixels = _decoded(out[: size + _PADDING_BYTES], cut_height, cut_width, reduce) if size else None
    if pixels is None:
        return None
    first_row, first_column = box.top - top * unit_height // reduce, box.left - left * stretch // reduce
    return pixels[first_row:, first_column:][: box.height, : box.width]


def _span(wanted: slice, reduce: int, side: int, step: int, *, is_subsampled: bool) -> tuple[int, int]:
    """Along one axis, return the range of blocks of `step` pixels that covers the `wanted` reduced pixels."""
    margin = _CHROMA_MARGIN if is_subsampled else 0
    start, stop = max(0, (wanted.start - margin) * reduce), min(side, (wanted.stop + margin) * reduce)
    return start // step, -(-stop // step)


def _decoded(jpeg: NDArray[np.uint8], height: int, width: int, reduce: int) -> Pixels | None:
    pixels = np.empty((-(-height // reduce), -(-width // reduce), 3), np.uint8)
    try:
        shape = simplejpeg.decode_jpeg(jpeg, min_width=pixels.shape[1] * (reduce > 1), buffer=pixels, strict=True).shape
    except ValueError as error:
        reraise_if_foreign(error)
        return None
    return pixels if shape == pixels.shape else None
