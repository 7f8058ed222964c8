"""The kinds of a batch's main column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.kinds.kind import Kind, Scene
from wdsmodule.sample import Limits
from wdsmodule.transforms.stored_pixels import stored_pixels


class ImageOrArray(Kind):
    """For data that holds both, or that cannot be looked at without a download."""

    is_file = True

    def render(self, value: Any, scene: Scene) -> Any:
        return _cut(value, scene) if isinstance(value, bytes) else _chosen_copy(value, scene)


class Image(ImageOrArray):
    """It stays encoded until it is rendered, so that only the part that its view shows is decoded."""

    def decode(self, stored: Any) -> bytes:
        if not isinstance(stored, bytes):
            raise SampleError("has an array where the other samples have an image")
        return stored


class Array(ImageOrArray):
    def decode(self, stored: Any) -> Any:
        if isinstance(stored, bytes):
            raise SampleError("has no array where the other samples have one")
        return stored


@dataclass(frozen=True)
class StoredImage(Array):
    """An image that is decoded whole, with its file's channels and depth, and is an array from then on."""

    limits: Limits
    exif_transpose: bool

    def decode(self, stored: Any) -> Any:
        is_image = isinstance(stored, bytes)
        return stored_pixels(stored, self.limits, exif_transpose=self.exif_transpose) if is_image else stored

    def render(self, value: Any, scene: Scene) -> Any:
        array = _chosen_copy(value, scene)
        if array.ndim > 1:
            scene.image_size = array.shape[-2:]  # which lets pairs come at that size
        return array


def _cut(data: bytes, scene: Scene) -> Any:
    style = scene.style
    if style.stored_augmentations and not style.recipe.is_users_code:
        raise Ambiguous("holds images, but stored_augmentations is for arrays. Unset it.")
    picture = style.open_picture(data)
    scene.image_size, scene.is_turned = picture.size, picture.orientation > 1
    scene.view = style.recipe.draw(picture.size, scene.shape, style.framing, scene.rng)
    pixels = scene.cutters["image"].cut(scene.number, picture, scene.view)
    scene.notice = picture.notice
    return pixels


def _chosen_copy(array: Any, scene: Scene) -> Any:
    if not scene.style.stored_augmentations:
        return array
    if not array.ndim or not len(array):
        raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
    # The remainder chooses the caption, and is independent of the copy.
    copy_number, scene.choice = divmod(scene.choice * len(array), 1)
    scene.copy_number = int(copy_number)
    return np.asarray(array[scene.copy_number])
