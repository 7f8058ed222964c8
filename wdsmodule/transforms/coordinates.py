"""The boxes and points of one image, on their way through the moves that its pixels make.

Coordinates are in pixels from the top left corner, so the middle of the first pixel is (0.5, 0.5).
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.ids import Ids
from wdsmodule.sample import Box, Shape
from wdsmodule.transforms.operations import Affine

COORDINATES = "(coordinates)"  # their name among a sample's values
Places = NDArray[np.float64]

_LEAST_SIDE = 0.01  # pixels, which keeps a box's corners apart in float32
_CORNERS = [0, 1, 2, 1, 0, 3, 2, 3]
_AROUND = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
_NEIGHBOURS_APART = 0.02  # of the image's short side


class Coordinates:
    """It has the methods of a `Plan`, so that a view can be replayed on it. What once leaves the image stays lost."""

    def __init__(self, size: Shape, boxes: Places, points: Places) -> None:
        self.size = size
        self.boxes = boxes  # left, top, right and bottom of those that are left
        self.box_numbers = np.arange(len(boxes))
        self.points = points
        self.is_visible = np.ones(len(points), bool)
        self.is_mirrored = False
        self._clip()

    def _clip(self) -> None:
        height, width = self.size
        if len(self.boxes):
            self.boxes = np.minimum(np.maximum(self.boxes, 0), (width, height, width, height))
            self.drop_small_boxes(_LEAST_SIDE)
        if len(self.points):
            self.is_visible = self.is_visible & ((self.points >= 0) & (self.points <= (width, height))).all(axis=1)

    def drop_small_boxes(self, least_side: float, least_area: float = 0) -> None:
        widths, heights = (self.boxes[:, 2:] - self.boxes[:, :2]).T
        is_left = (np.minimum(widths, heights) >= least_side) & (widths * heights >= least_area)
        if not is_left.all():
            self.boxes, self.box_numbers = self.boxes[is_left], self.box_numbers[is_left]

    def _stretch(self, x_factor: float, y_factor: float, x_shift: float = 0, y_shift: float = 0) -> None:
        factors, shifts = np.array([(x_factor, y_factor) * 2, (x_shift, y_shift) * 2], float)
        self.boxes = self.boxes * factors + shifts
        if len(self.points):
            self.points = self.points * factors[:2] + shifts[:2]

    def add(self, operation: Any) -> None:
        """Other operations move nothing."""

    def add_crop(self, box: Box, *_: Any) -> None:
        self._stretch(1, 1, -box.left, -box.top)
        self.size = box.height, box.width
        self._clip()

    def add_resize(self, size: Shape, *_: Any) -> None:
        self._stretch(size[1] / self.size[1], size[0] / self.size[0])
        self.size = size

    def add_mirror(self) -> None:
        self._stretch(-1, 1, x_shift=self.size[1])
        self.boxes, self.is_mirrored = self.boxes[:, [2, 1, 0, 3]], not self.is_mirrored

    def add_upside_down(self) -> None:
        self._stretch(1, -1, y_shift=self.size[0])
        self.boxes, self.is_mirrored = self.boxes[:, [0, 3, 2, 1]], not self.is_mirrored

    def add_move(self, move: Affine) -> None:
        """A box becomes the one around its moved corners."""
        forwards = np.linalg.inv(np.reshape([*move.matrix, 0, 0, 1], (3, 3)))
        linear, shift = forwards[:2, :2].T, forwards[:2, 2]
        corners = self.boxes[:, _CORNERS].reshape(-1, 4, 2) @ linear + shift
        self.boxes, self.points = np.hstack([corners.min(axis=1), corners.max(axis=1)]), self.points @ linear + shift
        self.is_mirrored ^= bool(np.linalg.det(linear) < 0)
        self._clip()

    # Steps that a library runs as they are written

    def points_with_neighbours(self) -> Places:
        """Return each point and four around it, from whose moves `follow` tells whether a step has mirrored."""
        return (self.points[:, None] + _AROUND * max(1, _NEIGHBOURS_APART * min(self.size))).reshape(-1, 2)

    def follow(self, size: Shape, boxes: Places, kept_boxes: Ids, points: Places, kept_points: Ids) -> None:
        """Take what a library has made of `boxes` and `points_with_neighbours`, and the places of those it kept."""
        if len(points):
            before = self.points_with_neighbours()[kept_points]
            covariance = (before - before.mean(axis=0)).T @ (points - points.mean(axis=0))
            self.is_mirrored ^= bool(np.linalg.det(covariance) < 0)
        numbers, places = np.divmod(kept_points, len(_AROUND))
        self.points = np.full_like(self.points, -1)
        self.points[numbers[places == 0]] = points[places == 0]
        self.size, self.boxes, self.box_numbers = size, boxes, self.box_numbers[kept_boxes]
        self._clip()
