"""Images of more than 8 bits: which value is white, and whether 8 bits would crush or clip them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from wdsmodule.doubts import Doubt

KEEP_DEPTH = "To keep the values as they are, set image_mode='stored'."
PNM_HEADER = re.compile(rb"P([56])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")  # kind, width, height and white
_MOST_UNIT_FLOAT = 2.0
_FLOAT_MARGIN = 0.1  # of white, by which resampling and reflectances pass the range
_DARK_SHARE = 0.25  # of white; below it, under 64 levels are left
_LEAST_DEEP_SHARE = 0.1  # of the images; fewer are strays


def bits_of(image: Any, data: bytes) -> int:
    """Return the bits of each channel of a file, which Pillow may narrow to 8 or widen to 16 without a sign."""
    if image.format == "JPEG2000" and (start := data.find(b"\xff\x4f\xff\x51")) >= 0:
        return (data[start + 42] & 0x7F) + 1  # of the first component in the SIZ segment
    if image.format == "AVIF" and (start := data.find(b"av1C")) >= 0:
        flags = data[start + 6]
        return 8 + (2 if flags & 0x40 else 0) + (2 if flags & 0x20 else 0)
    if image.format == "PPM" and (header := PNM_HEADER.match(data)):
        return int(header[4]).bit_length()
    return 16 if any(";16" in str(tile.args) for tile in getattr(image, "tile", ())) and image.format != "BMP" else 8


def has_deep_colours(image: Image.Image, data: bytes) -> bool:
    return image.mode[0] not in "IF" and bits_of(image, data) > 8


@dataclass(frozen=True)
class Levels:
    """The range of one image's values, as Pillow gives them."""

    least: float
    most: float
    white: int
    are_floats: bool

    @classmethod
    def of(cls, image: Image.Image, float_white: int) -> Levels:
        values = np.nan_to_num(np.asarray(image))
        values = values[..., :-1] if image.mode in ("RGBA", "LA") else values
        least, most = float(values.min()), float(values.max())
        if image.mode == "F":
            return cls(least, most, float_white or (1 if most < _MOST_UNIT_FLOAT else 255), are_floats=True)
        return cls(least, most, 65535 if image.mode[0] == "I" else 255, are_floats=False)

    def clipping(self) -> Doubt | None:
        """The finding completes a sentence that names the image."""
        margin = _FLOAT_MARGIN * self.white if self.are_floats else 0
        if -margin <= self.least and self.most <= self.white + margin:
            return None
        kind = "float values" if self.are_floats else "values"
        finding = f"has {kind} from {self.least:g} to {self.most:g}, which would be clipped to 0 and {self.white:,}."
        return Doubt("deep_images", finding, KEEP_DEPTH)


def common_float_white(levels: Sequence[Levels]) -> int:
    """Return the white of most float images, or 0 without any. A black image tells nothing."""
    whites = [image.white for image in levels if image.are_floats and image.most > 0]
    return max(sorted(set(whites), reverse=True), key=whites.count, default=0)


def doubts_of_depth(levels: Sequence[Levels], images: int) -> Iterator[Doubt]:
    """Judge a set by the deep ones among some of its `images`. A dark image among bright ones is just dark."""
    if clipping := next(filter(None, map(Levels.clipping, levels)), None):
        yield clipping.at("has an image that")
    elif (
        len(levels) > _LEAST_DEEP_SHARE * images
        and 0 < max(image.most / image.white for image in levels) <= _DARK_SHARE
    ):
        finding = (
            "has images of more than 8 bits that use only the bottom of their range, as with 12 bits in 16. They would "
            "become dark, and lose most of their levels."
        )
        yield Doubt("deep_images", finding, KEEP_DEPTH)
