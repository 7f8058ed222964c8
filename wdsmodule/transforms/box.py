"""A rectangle of pixels."""

from __future__ import annotations

from dataclasses import dataclass

from wdsmodule.sample import Shape


@dataclass(frozen=True, slots=True)
class Box:
    top: int
    left: int
    height: int
    width: int

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.height)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.width)

    def as_stored(self, orientation: int, stored_size: Shape) -> Box:
        """Return where this box of an image that EXIF has turned lies in the stored one."""
        top, left, height, width = self.top, self.left, self.height, self.width
        if orientation > 4:
            top, left, height, width = left, top, width, height
        if orientation in (3, 4, 6, 7):
            top = stored_size[0] - top - height
        if orientation in (2, 3, 7, 8):
            left = stored_size[1] - left - width
        return Box(top, left, height, width)

    def reduced(self, factor: int) -> Box:
        top, left = round(self.top / factor), round(self.left / factor)
        return Box(top, left, round(self.rows.stop / factor) - top, round(self.columns.stop / factor) - left)
