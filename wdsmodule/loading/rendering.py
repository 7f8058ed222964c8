"""One example to one row of a batch: decoded, cropped and augmented, with its target chosen."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from random import Random
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.whole import Config
from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.extras import ExtraType
from wdsmodule.dataset.fields import Fields
from wdsmodule.dataset.reader import Example, Media
from wdsmodule.dataset.target import Target
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.sample import BadSample, Shape
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.decode import Picture, check_scale
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.pairs import paired_image, paired_mask
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.views import Framing, View

GEOMETRY = ("original_size", "crop_top_left", "target_size")
_DRAWS_OF_KEYS = 1 << 64  # added to a sample's seed, so that these draws leave the others as they were

T = TypeVar("T")
Geometry = dict[str, Sequence[int]]
Cut = Callable[[Picture, View], Pixels]


def cut_afresh(picture: Picture, view: View) -> Pixels:
    return view.cut(picture)


@dataclass(slots=True)
class Row:
    example: Example
    value: Any  # channels-first uint8 if `is_pixels`, else an array or whatever the user's transform gave
    is_pixels: bool
    view: View | None = None  # None for an array
    target: Any = None
    dropped: bool = False
    paired_images: dict[str, Pixels] = field(default_factory=dict)
    paired_masks: dict[str, NDArray[Any]] = field(default_factory=dict)
    geometry: Geometry | None = None  # with aspect-ratio buckets
    seed: int = 0


@dataclass(frozen=True)
class Rendering:
    """What the samples of one split become."""

    config: Config
    recipe: Recipe
    framing: Framing
    target: Target
    extra_types: Mapping[str, ExtraType] = field(default_factory=dict)
    num_classes: int | None = None  # known where mixing or dropout needs it
    keeps_records: bool = False  # for SampleWriter
    open_picture: type[Picture] = Picture  # `bench` passes one that is timed

    @property
    def training(self) -> bool:
        return self.framing.training

    @property
    def shape(self) -> Shape:
        return self.framing.crop_size, self.framing.crop_size

    @cached_property
    def bucket_shapes(self) -> list[Shape] | None:
        return self.recipe.bucket_shapes(self.framing.crop_size)

    @property
    def crops_are_fixed(self) -> bool:
        return not self.recipe.is_users_code and (not self.training or self.recipe.fixed_train_crop)

    def row(self, example: Example | BadSample, shape: Shape, seed: int, cut: Cut = cut_afresh) -> Row | BadSample:
        if isinstance(example, BadSample):
            return example
        rng = Random(seed)
        # Drawn first and always, so that turning a caption option on leaves the pixels as they were.
        choice, dropout = rng.random(), rng.random()
        if self.training:
            _draw_keys(example, seed)
        else:
            choice = 0.0
        try:
            row, choice = self._decoded(example, shape, rng, choice, cut)
        except (SampleError, Ambiguous) as error:
            return _as_bad_sample(error, example)

        # The user's own code runs out here, where nothing that it raises is taken for a bad sample.
        if row.view is None:
            row.value, row.is_pixels = self.recipe.apply_to_array(row.value, rng)
        else:
            row.value, row.is_pixels = self.recipe.apply(row.value, row.view, rng)
        row.seed = seed
        row.dropped = self.training and dropout < self.config.batches.target_dropout
        row.target = self.target.choose(example.target, choice)
        if not self.config.batches.runs_users_code:
            if self.config.batches.target_transform is not None and not self.recipe.is_users_code:
                GlobalSeeds.draw(rng).apply()
            row.target = self.final_target(row.target, dropped=row.dropped)
        return row

    def final_target(self, target: Any, *, dropped: bool) -> Any:
        if dropped:
            target = self.target.null(target, self.num_classes)
        target_transform = self.config.batches.target_transform
        return target if target_transform is None else target_transform(target)

    def fault(self, example: Example | BadSample, shape: Shape) -> BadSample | None:
        """Say whether `row` would find a sample bad, without running any code of the user's."""
        if isinstance(example, BadSample):
            return example
        try:
            self._decoded(example, shape, Random(0), 0.0, cut_afresh)
        except (SampleError, Ambiguous) as error:
            return _as_bad_sample(error, example)
        return None

    def _decoded(self, example: Example, shape: Shape, rng: Random, choice: float, cut: Cut) -> tuple[Row, float]:
        """Do all that bad data can make fail. Return too what is left of the draw `choice`."""
        if example.array_name is not None:
            return self._array_row(example, example.array_name, choice)
        picture = self._picture(example)
        view = self.recipe.draw(picture.size, shape, self.framing, rng)
        row = Row(example, cut(picture, view), is_pixels=True, view=view)
        example.sample.note = example.sample.note or picture.note
        if self.bucket_shapes:
            row.geometry = dict(zip(GEOMETRY, (picture.size, view.crop_top_left, view.shape), strict=True))
        for name, media in example.pairs.items():
            self._add_pair(row, name, media, view, picture.size)
        return row, choice

    def _add_pair(self, row: Row, name: str, media: Media, view: View, image_size: Shape) -> None:
        reading = self.config.reading
        is_mask = name in (reading.paired_masks or ())
        if media.array_name is not None:
            values = load_array(media.data, media.array_name, reading.limits)
            if not is_mask or values.ndim not in (2, 3) or not values.size:
                raise SampleError(f"has an array of {values.shape} for {name!r}. Only a mask of 2 or 3 axes may be one")
            check_scale(name, (values.shape[-2], values.shape[-1]), image_size)
            row.paired_masks[name] = paired_mask(values, view, image_size)
            return
        picture = Picture(media.data, reading.limits, exif_transpose=reading.exif_transpose)
        check_scale(name, picture.size, image_size)
        if is_mask:
            row.paired_masks[name] = paired_mask(picture.stored_values(), view, image_size)
        else:
            row.paired_images[name] = paired_image(picture, view, image_size)

    def _picture(self, example: Example) -> Picture:
        if self.config.images.stored_augmentations and not self.recipe.is_users_code:
            raise ConfigError(
                f"{example.sample.origin} holds images, but stored_augmentations is for arrays. Unset it."
            )
        reading = self.config.reading
        return self.open_picture(example.data, reading.limits, exif_transpose=reading.exif_transpose)

    def _array_row(self, example: Example, name: str, choice: float) -> tuple[Row, float]:
        """The draw that is returned for the caption is independent of the augmentation chosen."""
        if example.pairs:
            raise ConfigError(
                f"{example.sample.origin} holds arrays, which have no view for pairs to share. Use extras."
            )
        array = load_array(example.data, name, self.config.reading.limits)
        copy_number = 0.0
        if self.config.images.stored_augmentations:
            if not array.ndim or not len(array):
                raise SampleError(f"has the shape {array.shape}, with no stored augmentation to draw")
            copy_number, choice = divmod(choice * len(array), 1)
            array = np.asarray(array[int(copy_number)])
        geometry = self._stored_geometry(example, int(copy_number)) if self.bucket_shapes else None
        return Row(example, array, is_pixels=False, geometry=geometry), choice

    def _stored_geometry(self, example: Example, copy_number: int) -> Geometry | None:
        """Each value is a pair, or a list with a pair for each stored augmentation."""
        sample = example.sample
        document = Fields(sample, self.config.reading.limits).document("json") if sample.fields.get("json") else None
        if not isinstance(document, dict) or not document.keys() >= set(GEOMETRY):
            return None
        try:
            pairs = [np.array(document[name], np.int64).reshape(-1, 2) for name in GEOMETRY]
            return {name: own[copy_number % len(own)].tolist() for name, own in zip(GEOMETRY, pairs, strict=True)}
        except (ValueError, TypeError, ZeroDivisionError):
            raise SampleError(f"has values for {list(GEOMETRY)} that are not pairs of numbers") from None


def _draw_keys(example: Example, seed: int) -> None:
    """Settle which of several weighted fields are the image and the target this time."""
    if not example.weighted and not example.target.weighted:
        return
    rng = Random(seed + _DRAWS_OF_KEYS)
    for_image, for_target = rng.random(), rng.random()
    if example.weighted:
        example.field, example.data, example.array_name = _drawn(example.weighted, for_image)
    if example.target.weighted:
        example.target = _drawn(example.target.weighted, for_target)


def _drawn(weighted: Sequence[tuple[float, T]], draw: float) -> T:
    ends = list(accumulate(weight for weight, _ in weighted))
    return weighted[min(bisect_right(ends, draw * ends[-1]), len(ends) - 1)][1]


def _as_bad_sample(error: SampleError | Ambiguous, example: Example) -> BadSample:
    if isinstance(error, Ambiguous):
        raise error.at(example.sample.origin, example.sample.key) from None
    return BadSample(example.sample.origin, example.sample.key, str(error))
