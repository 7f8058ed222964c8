"""From a stored sample to its image, target and extras."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from wdsmodule.dataset.fields import Fields, MissingField, only_field
from wdsmodule.dataset.labels import Labeler
from wdsmodule.dataset.targets import TARGETS, Stored, Target
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.names import MEDIA_KINDS, PICKLE_SUFFIXES, alternatives, field_kind, is_media_field, suffix
from wdsmodule.formats.source import ALL_BYTES, Contents, ReadOptions, Wanted
from wdsmodule.sample import BadSample, Sample

_ARRAY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04")


def _may_be_an_image(field: str) -> bool:
    return field_kind(field) == "other" and suffix(f".{field}") not in PICKLE_SUFFIXES


@dataclass(slots=True)
class Example:
    """A sample whose target is known and whose image or array is still encoded."""

    sample: Sample
    field: str
    data: bytes
    array_name: str | None  # None for an image; "" for a lone array
    target: Stored
    extras: dict[str, Any]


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
        image_key = None if contents.tabular else reading.image_key  # there it has chosen a column already
        image_key = contents.image_field or image_key
        return cls(options, image_key, TARGETS[reading.target_type](reading))

    def labelling(self, labeler: Labeler) -> Reader:
        return replace(self, target=replace(self.target, labeler=labeler))

    def wanted(self, *, image_bytes: int = ALL_BYTES, target: bool = True, keys: Sequence[str] = ()) -> Wanted:
        """Ask for the image or its beginning, the target, and `keys`."""
        images = {field for field, _ in alternatives(self.image_key)} if self.image_key else set()
        named = {field for key in keys for field, _ in alternatives(key)}

        @lru_cache(maxsize=1024)
        def wanted(field: str) -> int:
            if field in named or (keys and field_kind(field) == "json") or (target and self.target.wants(field)):
                return ALL_BYTES
            is_image = field in images if images else is_media_field(field)
            if not is_image or not image_bytes:
                return 0
            return ALL_BYTES if field.endswith(".gz") else image_bytes

        return wanted

    def wanted_for_examples(self) -> Wanted:
        return self.wanted(keys=self.options.reading.extras)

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
            return next((option for option in alternatives(self.image_key) if option[0] in fields), None)
        found = only_field(fields, MEDIA_KINDS, "image_key")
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
            name, inner = self.image(fields)
            data = fields.data(name)
            kind = field_kind(name)
            is_array = kind == "array" or ((kind != "image" or name == "image") and data.startswith(_ARRAY_MAGIC))
            extras = {key: fields.get(key, "extras") for key in self.options.reading.extras}
            return Example(sample, name, data, inner if is_array else None, self._target(fields), extras)
        except SampleError as error:
            return BadSample(sample.origin, sample.key, str(error))
        except Ambiguous as error:
            raise error.at(sample.origin, sample.key) from None

    def _target(self, fields: Fields) -> Stored:
        try:
            return self.target.read(fields)
        except SampleError:
            if not self.target_optional:
                raise
            return Stored(self.target.missing)
