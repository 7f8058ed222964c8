"""From a stored sample to its image, target and extras."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from wdsmodule.config.keys import drawn_from
from wdsmodule.dataset.fields import Fields, MissingField, only_field
from wdsmodule.dataset.labels import Labeler
from wdsmodule.dataset.target import Stored, Target
from wdsmodule.dataset.targets import TARGETS
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.names import (
    MEDIA_KINDS,
    PICKLE_SUFFIXES,
    STORED_TARGET,
    alternatives,
    field_kind,
    fields_named,
    is_media_field,
    spellings,
    suffix,
)
from wdsmodule.formats.source import ALL_BYTES, Contents, ReadOptions, Wanted
from wdsmodule.sample import BadSample, Sample

_ARRAY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04")


def _may_be_an_image(field: str) -> bool:
    return field_kind(field) == "other" and suffix(f".{field}") not in PICKLE_SUFFIXES


class Media(NamedTuple):
    """An image or array that is still encoded."""

    field: str
    data: bytes
    array_name: str | None  # None for an image; "" for a lone array


@dataclass(slots=True)
class Example:
    """A sample whose target is known and whose image or array is still encoded."""

    sample: Sample
    field: str
    data: bytes
    array_name: str | None
    target: Stored
    extras: dict[str, Any]
    pairs: dict[str, Media]
    weighted: Sequence[tuple[float, Media]] = ()  # all that training draws from, if image_key has weights
    has_target: bool = True


@dataclass(frozen=True)
class Reader:
    """Applies `image_key` and `target_key` to the samples of one source, or detects what they would be."""

    options: ReadOptions
    image_key: str | None
    target: Target
    target_optional: bool = False  # for prediction

    @classmethod
    def of(cls, options: ReadOptions, contents: Contents) -> Reader:
        """Return a reader that finds labels, but cannot number them before it is given a labeler."""
        reading = options.reading
        image_key = None if contents.names_files else reading.image_key  # there it has chosen a column already
        image_key = contents.main_field or (reading.image_key if drawn_from(reading.image_key) else image_key)
        return cls(options, image_key, TARGETS[reading.target_type](reading))

    def labelling(self, labeler: Labeler) -> Reader:
        return replace(self, target=replace(self.target, labeler=labeler))

    def wanted(self, *, image_bytes: int = ALL_BYTES, target: bool = True, keys: Sequence[str] = ()) -> Wanted:
        """Ask for the image or its beginning, the target, and `keys`."""
        images, named = fields_named(self.image_key), fields_named(*keys)

        @lru_cache(maxsize=1024)
        def wanted(field: str) -> int:
            if field in named or (keys and field_kind(field) == "json") or (target and self.target.wants(field)):
                return ALL_BYTES
            is_image = field in images if images else is_media_field(field) and field not in self._spoken_for
            if not is_image or not image_bytes:
                return 0
            return ALL_BYTES if field.endswith(".gz") else image_bytes

        return wanted

    def wanted_for_examples(self) -> Wanted:
        """The JSON is always taken, since an array's may say how its image was cropped."""
        reading = self.options.reading
        return self.wanted(keys=("json", *reading.extras, *reading.pairs.values()))

    @cached_property
    def _spoken_for(self) -> frozenset[str]:
        """The fields that other arguments name, and that are therefore not the image."""
        reading = self.options.reading
        return fields_named(STORED_TARGET, reading.target_key, *reading.pairs.values())

    def fields(self, sample: Sample) -> Fields:
        return Fields(sample, self.options.limits)

    def image(self, fields: Fields) -> tuple[str, str]:
        """Return the field that holds the image or array, and the name within it for an `npz`."""
        if found := self._image_among(tuple(fields.sample.fields)):
            return found
        what = repr(self.image_key) if self.image_key else "image or array"
        names = sorted(fields.sample.fields)
        choices = list(filter(is_media_field, names)) or list(filter(_may_be_an_image, names))
        if not choices:
            raise MissingField(f"has no {what}, only {listed(names)}. Check the path; pickles are never loaded")
        raise MissingField(f"has no {what}. Set image_key to one of {listed(choices)}")

    def _image_among(self, fields: tuple[str, ...]) -> tuple[str, str] | None:
        if self.image_key:
            options = ((field, inner) for name, inner in alternatives(self.image_key) for field in spellings(name))
            return next((option for option in options if option[0] in fields), None)
        candidates = tuple(field for field in fields if field not in self._spoken_for)
        try:
            found = only_field(candidates, MEDIA_KINDS, "image_key")
        except Ambiguous:
            extras = fields_named(*self.options.reading.extras)
            found = only_field(tuple(field for field in candidates if field not in extras), MEDIA_KINDS, "image_key")
        return (found, "") if found else None

    def check_unambiguous(self, origin: str, field_sets: Sequence[Sequence[str]]) -> None:
        try:
            for fields in map(tuple, field_sets):
                self._image_among(fields)
                self.target.check_unambiguous(fields)
        except Ambiguous as error:
            raise ConfigError(f"{origin}: a sample {error}") from None

    def example(self, sample: Sample | BadSample) -> Example | BadSample:
        if isinstance(sample, BadSample):
            return sample
        fields = self.fields(sample)
        try:
            reading = self.options.reading
            image = _media(fields, *self.image(fields))
            extras = {key: fields.get(key, "extras") for key in reading.extras}
            pairs = {name: media_of(fields, key) for name, key in reading.pairs.items()}
            target = self._target(fields)
            stored = target or Stored(self.target.missing_value())
            return Example(sample, *image, stored, extras, pairs, self._weighted(fields), has_target=target is not None)
        except SampleError as error:
            return BadSample(sample.origin, sample.key, str(error))
        except Ambiguous as error:
            raise error.at(sample.origin, sample.key) from None

    def _weighted(self, fields: Fields) -> list[tuple[float, Media]]:
        weighted = []
        for key, weight in drawn_from(self.image_key).items():
            with suppress(MissingField):
                weighted.append((weight, media_of(fields, key)))
        return weighted

    def _target(self, fields: Fields) -> Stored | None:
        try:
            return self.target.read(fields)
        except SampleError:
            if not self.target_optional:
                raise
            return None


def _media(fields: Fields, name: str, inner: str) -> Media:
    data, kind = fields.data(name), field_kind(name)
    may_be_either = kind != "image" or name == "image"
    is_array = kind == "array" or (may_be_either and data.startswith(_ARRAY_MAGIC))
    return Media(name, data, inner if is_array else None)


def media_of(fields: Fields, key: str) -> Media:
    for name, inner in alternatives(key):
        if present := fields.present(name):
            return _media(fields, present, inner)
    choices = listed(name for name in sorted(fields.sample.fields) if is_media_field(name))
    raise MissingField(f"has no image or array {key!r}. Name one of {choices}, or a table's column of file names")
