"""Decoding only a part of a JPEG, with the entry points that `kernels.jpeg_cutting` finds and uses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wdsmodule.errors import reraise_if_foreign
from wdsmodule.sample import Box
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.jpeg import Pixels

_CLOSEST_PIXELS = 16  # between two entry points of a row
_LEAST_CUT_PIXELS = 32  # across; libjpeg smooths the colours of narrower images in another way
_CHROMA_MARGIN = 2  # pixels, from which subsampled colours are smoothed
_WORTH_CUTTING = 0.9  # of the units that decoding from the top would pass
_HEADER_BYTES = 4096
_PADDING_BYTES = 4096  # libjpeg reads Huffman codes the slow way when fewer bytes than a unit could take are left


@dataclass(frozen=True, slots=True)
class EntryPoints:
    stride: int  # units from one to the next; 0 for a file that cannot be cut
    entries: NDArray[np.int64]


def _layout(data: NDArray[np.uint8]) -> list[int] | None:
    """Return the width and height of the image and of a unit."""
    from wdsmodule.transforms.kernels.jpeg_cutting import LAYOUT_SIZE, UNIT_HEIGHT  # it imports Numba

    layout = np.empty(LAYOUT_SIZE, np.int64)
    return layout[: UNIT_HEIGHT + 1].tolist() if kernels.read_layout(data, layout) else None


def scanned_entry_points(jpeg: bytes, most: int) -> EntryPoints:
    """Space them as closely as `most` of them allow."""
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
    return pixels[box.top - top * unit_height // reduce :, box.left - left * stretch // reduce :][
        : box.height, : box.width
    ]


def _span(wanted: slice, reduce: int, side: int, step: int, *, is_subsampled: bool) -> tuple[int, int]:
    """Return the first and the end of the steps that cover some reduced pixels."""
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
