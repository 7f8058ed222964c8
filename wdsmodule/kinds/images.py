"""The kinds of a batch's main column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.kinds.kind import Kind, SampleContext
from wdsmodule.sample import Limits
from wdsmodule.transforms.decode import stored_pixels


class ImageOrArray(Kind):
    """For data that holds both, or that cannot be looked at without a download."""

    is_file = True

    def render(self, value: Any, context: SampleContext) -> Any:
        return _cut(value, context) if isinstance(value, bytes) else _chosen_copy(value, context)


class Image(ImageOrArray):
    """An image stays encoded until it is rendered, so that only the part that its view shows is decoded."""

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

    def render(self, value: Any, context: SampleContext) -> Any:
        array = _chosen_copy(value, context)
        if array.ndim > 1:
            context.image_size = array.shape[-2:]  # so that paired images and masks can come at that size
        return array


def _cut(data: bytes, context: SampleContext) -> Any:
    settings = context.settings
    if settings.stored_augmentations and not settings.recipe.is_users_code:
        raise Ambiguous("holds images, but stored_augmentations is for arrays. Unset it.")
    picture = settings.open_picture(data)
    context.image_size, context.is_turned = picture.size, picture.orientation > 1
    context.view = settings.recipe.draw(picture.size, context.shape, settings.framing, context.rng)
    pixels = context.cutters["image"].cut(context.number, picture, context.view)
    context.notice = picture.notice
    return pixels


def _chosen_copy(array: Any, context: SampleContext) -> Any:
    if not context.settings.stored_augmentations:
        return array
    if not array.ndim or not len(array):
        raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
    # One random number serves twice: its whole part chooses the copy, and the independent remainder the caption.
    copy_number, context.choice = divmod(context.choice * len(array), 1)
    context.copy_number = int(copy_number)
    return np.asarray(array[context.copy_number])
