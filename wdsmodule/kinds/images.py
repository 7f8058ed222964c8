"""The kinds of a batch's main column."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wdsmodule.doubts import Doubt
from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.kinds.kind import Kind, OpenPicture, SampleContext, open_header
from wdsmodule.sample import Limits
from wdsmodule.transforms import jpeg
from wdsmodule.transforms.decode import TIFF_MAGIC
from wdsmodule.transforms.depth import Levels, common_float_white, doubts_of_depth
from wdsmodule.transforms.stored import stored_pixels


def levels_of(values: Sequence[Any], open_picture: OpenPicture, float_white: int = 0) -> list[Levels]:
    """Return the ranges of those images that have more than 8 bits."""
    levels = []
    for data in (value for value in values if isinstance(value, bytes) and not value.startswith(jpeg.MAGIC)):
        with suppress(SampleError):
            levels.append(open_picture(data).levels(float_white))
    return list(filter(None, levels))


@dataclass(frozen=True, kw_only=True)
class ImageOrArray(Kind):
    """For data that holds both, or that cannot be looked at without a download."""

    float_white: int = 0  # the value of white in all its float images, or 0 to judge each by itself

    is_file = True

    def fitted(self, values: Sequence[Any]) -> Kind:
        tiffs = [value for value in values if isinstance(value, bytes) and value.startswith(TIFF_MAGIC)]
        return replace(self, float_white=common_float_white(levels_of(tiffs, open_header)))

    def doubts(self, values: Sequence[Any], open_picture: OpenPicture) -> list[Doubt]:
        return list(doubts_of_depth(levels_of(values, open_picture, self.float_white), len(values)))

    def merged(self, other: ImageOrArray) -> Kind:
        return self if self.float_white == other.float_white else replace(self, float_white=0)

    def begin(self, value: Any, context: SampleContext) -> None:
        settings = context.settings
        if not isinstance(value, bytes) or context.picture is not None:
            return
        if settings.stored_augmentations and not settings.recipe.is_users_code:
            raise Ambiguous("holds images, but stored_augmentations is for arrays. Unset it.")
        context.picture = picture = settings.open_picture(value)
        picture.float_white = self.float_white
        context.image_size, context.orientation = picture.size, picture.orientation
        context.view = settings.recipe.draw(picture.size, context.shape, settings.framing, context.rng)

    def render(self, value: Any, context: SampleContext) -> Any:
        self.begin(value, context)
        picture, view = context.picture, context.view
        if picture is None or view is None:
            return _chosen_copy(value, context)
        pixels = context.cutters["image"].cut(context.number, picture, view)
        context.doubt, context.notice = picture.doubt, picture.notice
        context.picture = None  # which may hold the whole decoded image
        return pixels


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

    def fitted(self, values: Sequence[Any]) -> Kind:
        return self

    def doubts(self, values: Sequence[Any], open_picture: OpenPicture) -> list[Doubt]:
        return []

    def decode(self, stored: Any) -> Any:
        is_image = isinstance(stored, bytes)
        return stored_pixels(stored, self.limits, exif_transpose=self.exif_transpose) if is_image else stored

    def render(self, value: Any, context: SampleContext) -> Any:
        array = _chosen_copy(value, context)
        if array.ndim > 1:
            context.image_size = array.shape[-2:]  # so that paired images and masks can come at that size
        return array


def _chosen_copy(array: Any, context: SampleContext) -> Any:
    if not context.settings.stored_augmentations:
        return array
    if not array.ndim or not len(array):
        raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
    # One random number serves twice: its whole part chooses the copy, and the independent remainder the caption.
    copy_number, context.choice = divmod(context.choice * len(array), 1)
    context.copy_number = int(copy_number)
    return np.asarray(array[context.copy_number])
