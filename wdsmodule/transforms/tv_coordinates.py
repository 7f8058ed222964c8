"""Boxes and points through those steps of torchvision's v2 that run as they are written."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule.errors import ConfigError
from wdsmodule.transforms.coordinates import COORDINATES, Coordinates
from wdsmodule.transforms.user_pipeline import Values, name_of

_BOXES, _NUMBERS, _POINTS = "(boxes)", "(numbers)", "(points)"
# These take a point for a pixel's number, where the other steps take it for a place.
_AXIS_OF_FLIP = {v2.RandomHorizontalFlip: 0, v2.RandomVerticalFlip: 1}


def _numbers_in(sample: Values) -> torch.Tensor:
    return sample[_NUMBERS]


def keeping_labels(step: Any) -> Any:
    """Have a step that removes boxes tell which, wherever the user has told it to find their labels."""
    if type(step) is not v2.SanitizeBoundingBoxes:
        return step
    return v2.SanitizeBoundingBoxes(step.min_size, step.min_area, labels_getter=_numbers_in)


def through_step(step: Any, sample: Values) -> Values:
    """Run one step on a sample's images and masks, and on its coordinates if it has any."""
    if COORDINATES not in sample:
        return step(sample)
    coordinates: Coordinates = sample[COORDINATES]
    pictures = {name: value for name, value in sample.items() if name != COORDINATES}
    if type(step) is v2.SanitizeBoundingBoxes:  # which would take a mask's rows for objects
        result = pictures | step(_as_tensors(coordinates, step))
    else:
        result = step(pictures | _as_tensors(coordinates, step))
    boxes = v2.functional.convert_bounding_box_format(result[_BOXES], new_format=tv_tensors.BoundingBoxFormat.XYXY)
    points = result[_POINTS].numpy().astype(float) if _POINTS in result else coordinates.points
    was_mirrored = coordinates.is_mirrored
    kept_boxes, kept_points = result[_NUMBERS].numpy(), np.arange(len(points))
    coordinates.follow(tuple(boxes.canvas_size), boxes.numpy().astype(float), kept_boxes, points, kept_points)
    if type(step) in _AXIS_OF_FLIP and coordinates.is_mirrored != was_mirrored:
        coordinates.points[:, _AXIS_OF_FLIP[type(step)]] += 1
    return {name: result.get(name, coordinates) for name in sample}


def _as_tensors(coordinates: Coordinates, step: Any) -> Values:
    size, boxes = coordinates.size, torch.from_numpy(coordinates.boxes).float()
    tensors = {
        _BOXES: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
        _NUMBERS: torch.arange(len(boxes)),
    }
    if not len(coordinates.points):
        return tensors
    if not hasattr(v2, "SanitizeKeyPoints"):  # until then, points were pushed back into the image
        raise ConfigError(f"{name_of(step)} can move points only from torchvision 0.24 on. Upgrade it.")
    points = torch.from_numpy(coordinates.points_with_neighbours()).float()
    return tensors | {_POINTS: tv_tensors.KeyPoints(points, canvas_size=size)}
