"""Finding a sample's image, target and other values among its fields."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wdsmodule.dataset.arrays import load_array
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.names import (
    CAPTION_KEYS,
    LABEL_KEYS,
    UNNAMED_TARGET,
    alternatives,
    column_name,
    field_kind,
    is_media_field,
)
from wdsmodule.formats.source import ALL_BYTES, Quota, ReadOptions
from wdsmodule.sample import GIB, Limits, Sample
from wdsmodule.storage.text import LEGACY_NOTE, decode_text

_ABSENT = object()


class MissingField(SampleError):
    """A sample lacks what was asked of it."""


@lru_cache(maxsize=1024)
def _only(fields: tuple[str, ...], kinds: tuple[str, ...], option: str) -> str | None:
    for kind in kinds:
        found = [field for field in fields if field_kind(field) == kind]
        if len(found) > 1:
            raise Ambiguous(f"has several {kind} fields. Set {option} to one of {listed(found)}.")
        if found:
            return found[0]
    return None


def _lookup(document: Any, path: str) -> Any:
    """Follow a dotted path. A key that has dots itself, or another letter case, is found too."""
    if not isinstance(document, dict):
        return _ABSENT
    if path in document:
        return document[path]
    for name, value in document.items():
        if column_name(name) == column_name(path):
            return value
    head, dot, rest = path.partition(".")
    return _lookup(_lookup(document, head), rest) if dot else _ABSENT


class Fields:
    """One sample's fields, parsed when they are asked for."""

    __slots__ = ("_documents", "limits", "sample")

    def __init__(self, sample: Sample, limits: Limits) -> None:
        self.sample = sample
        self.limits = limits
        self._documents: dict[str, Any] = {}

    def data(self, field: str) -> bytes:
        data = self.sample.fields[field]
        if not (field.endswith(".gz") and data):
            return data
        try:
            stream = zlib.decompressobj(wbits=31)
            data = stream.decompress(data, int(self.limits.max_member_gb * GIB) + 1)
        except zlib.error as error:
            raise SampleError(f"has damaged gzip data in {field!r}: {error}") from None
        self.limits.check_member(field, len(data))
        if not stream.eof:
            raise SampleError(f"has truncated gzip data in {field!r}")
        return data

    def text(self, field: str) -> str:
        text, legacy = decode_text(self.data(field))
        if legacy:
            self.sample.note = LEGACY_NOTE
        return text

    def document(self, field: str) -> Any:
        if field not in self._documents:
            try:
                self._documents[field] = json.loads(self.text(field))
            except (ValueError, RecursionError) as error:
                raise SampleError(f"has invalid JSON in {field!r}: {error}") from None
        return self._documents[field]

    def _field_value(self, field: str, path: str) -> Any:
        kind = field_kind(field)
        if kind == "array":
            return load_array(self.data(field), path, self.limits)
        if kind == "image":
            return self.data(field)
        if path or kind == "json":
            return _lookup(self.document(field), path) if path else self.document(field)
        return self.text(field)

    def get(self, key: str, option: str) -> Any:
        """Return a field, a `json:path` within one, or a top-level JSON value such as a table's column."""
        for (field, path), typed in zip(alternatives(key), key.split(";"), strict=True):
            if field in self.sample.fields:
                value = self._field_value(field, path)
            else:
                value = _lookup(self.document("json"), typed.strip()) if "json" in self.sample.fields else _ABSENT
            if value is not _ABSENT and value is not None:
                return value
        raise MissingField(f"has no {key!r}. Set {option} to one of {self.choices()}")

    def choices(self) -> str:
        names = sorted(self.sample.fields)
        for field in names[:]:
            if field_kind(field) == "json" and self.sample.fields[field] and isinstance(self.document(field), dict):
                names += [f"{field}:{name}" for name in self.document(field)]
        return listed(names, 40)


@dataclass(frozen=True)
class Picker:
    """Applies `image_key` and `target_key` to each sample, or detects what they would be."""

    options: ReadOptions

    def quota(self, *, media_bytes: int = ALL_BYTES, target: bool = True, keys: Sequence[str] = ()) -> Quota:
        """Return a quota under which only the image, the target and `keys` are read."""
        options = self.options
        images = {field for field, _ in alternatives(options.image_key)} if options.image_key else set()
        wants_target = target and options.target_type != "none"
        keys = [*keys, options.target_key] if wants_target and options.target_key else keys
        named = {field for key in keys for field, _ in alternatives(key)}
        detected = {"label" if options.target_type == "c2i" else "caption"} if wants_target else set()

        @lru_cache(maxsize=1024)
        def quota(field: str) -> int:
            kind = field_kind(field)
            if field in named or kind in detected or (kind == "json" and (keys or wants_target)):
                return ALL_BYTES
            is_image = field in images if images else is_media_field(field)
            return (ALL_BYTES if media_bytes and field.endswith(".gz") else media_bytes) if is_image else 0

        return quota

    def image_field(self, fields: tuple[str, ...]) -> tuple[str, str] | None:
        """Return the field that holds the image or array, and the name within it for an `npz`."""
        if self.options.image_key:
            return next((option for option in alternatives(self.options.image_key) if option[0] in fields), None)
        found = _only(fields, ("image", "array"), "image_key")
        return (found, "") if found else None

    def image(self, fields: Fields) -> tuple[str, str]:
        if found := self.image_field(tuple(fields.sample.fields)):
            return found
        what = repr(self.options.image_key) if self.options.image_key else "image or array"
        raise MissingField(f"has no {what}. Set image_key to one of {listed(sorted(fields.sample.fields))}")

    def target_key(self, fields: Fields) -> str | None:
        """Return the key of the sample's label or caption, or None if that is the folder it lies in."""
        if self.options.target_key or fields.sample.folder is not None:
            return self.options.target_key
        kind, keys = ("label", LABEL_KEYS) if self.options.target_type == "c2i" else ("caption", CAPTION_KEYS)
        names = tuple(fields.sample.fields)
        if field := _only(names, (kind,), "target_key"):
            return field
        if (field := _only(names, ("json",), "target_key")) and isinstance(document := fields.document(field), dict):
            found = [f"{field}:{name}" for name in _target_keys(tuple(document), keys)]
            if len(found) > 1:
                raise Ambiguous(f"has several {kind}s. Set target_key to one of {found}.")
            if found:
                return found[0]
        raise MissingField(f"has no {kind}. Set target_key to one of {fields.choices()}, or change target_type")

    def target(self, fields: Fields) -> Any:
        """Return the label or caption as it is stored."""
        key = self.target_key(fields)
        if key is None:
            return fields.sample.folder
        return (
            fields.text(key)
            if key in fields.sample.fields and not self.options.target_key
            else fields.get(key, "target_key")
        )

    def check_unambiguous(self, origin: str, field_sets: Sequence[Sequence[str]]) -> None:
        try:
            for fields in map(tuple, field_sets):
                self.image_field(fields)
                if self.options.target_type != "none" and not self.options.target_key:
                    _only(fields, ("label" if self.options.target_type == "c2i" else "caption",), "target_key")
        except Ambiguous as error:
            raise ConfigError(f"{origin}: a sample {error}") from None


@lru_cache(maxsize=256)
def _target_keys(present: tuple[str, ...], known: tuple[str, ...]) -> list[str]:
    """`label` beside `class_name` is one thing said twice, but `caption` beside `text` may be two."""
    found = [name for name in present if column_name(name) in known]
    plain = [name for name in found if column_name(name) not in ("class_name", "synset", "category")]
    return plain or found or [name for name in present if column_name(name) == UNNAMED_TARGET][:1]
