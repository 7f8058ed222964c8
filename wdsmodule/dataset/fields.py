"""Finding values among a sample's fields."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from wdsmodule.dataset.arrays import load_array
from wdsmodule.errors import Ambiguous, SampleError, listed, reraise_if_foreign
from wdsmodule.formats.names import (
    MEDIA_KINDS,
    PICKLE_SUFFIXES,
    alternatives,
    column_name,
    field_kind,
    is_media,
    spellings,
    suffix,
)
from wdsmodule.sample import GIB, Limits, Sample
from wdsmodule.storage.text import LEGACY_NOTE, decode_text

MOST_JSON_LEVELS = 100  # deeper values could not be passed between processes
_ABSENT = object()
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_MOST_LABEL_BYTES = 16
_decode_label = lru_cache(maxsize=1 << 15)(decode_text)  # labels repeat, and decoding one costs more than reading it


class MissingField(SampleError):
    """A sample lacks what was asked of it."""


@lru_cache(maxsize=1024)
def only_field(fields: tuple[str, ...], kinds: tuple[str, ...], option: str) -> str | None:
    """Return the field of the first of `kinds` that occurs. Among several, `option` has to choose."""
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


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while containers := [value for value in level if isinstance(value, (dict, list))]:
        depth += 1
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
    return depth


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
        if suffix(f".{field}") in PICKLE_SUFFIXES or _PICKLE.match(self.sample.fields[field]):
            raise Ambiguous(f"has a pickle in {field!r}, which is never loaded. Store its value as text, JSON or npy.")
        data = self.data(field)
        text, legacy = _decode_label(data) if len(data) <= _MOST_LABEL_BYTES else decode_text(data)
        if legacy:
            self.sample.note = LEGACY_NOTE
        return text

    def document(self, field: str) -> Any:
        if field not in self._documents:
            try:
                document = json.loads(text := self.text(field))
            except (ValueError, RecursionError) as error:
                reraise_if_foreign(error)
                raise SampleError(f"has invalid JSON in {field!r}: {error}") from None
            if text.count("[") + text.count("{") > MOST_JSON_LEVELS and _depth(document) > MOST_JSON_LEVELS:
                raise SampleError(f"has JSON in {field!r} that is nested deeper than the limit of {MOST_JSON_LEVELS}")
            self._documents[field] = document
        return self._documents[field]

    def present(self, name: str) -> str | None:
        """Return the field that a name means, if the sample has it."""
        fields = self.sample.fields
        return name if name in fields else next((field for field in spellings(name) if field in fields), None)

    def _field_value(self, field: str, path: str) -> Any:
        kind = field_kind(field)
        if kind == "array":
            return load_array(self.data(field), path, self.limits)
        if kind in ("image", "plugin image"):
            return self.data(field)
        if path or kind == "json":
            return _lookup(self.document(field), path) if path else self.document(field)
        return self.text(field)

    def get(self, key: str, option: str) -> Any:
        """Return a field, a `json:path` within one, or a top-level JSON value such as a table's column."""
        for (field, path), typed in zip(alternatives(key), key.split(";"), strict=True):
            if present := self.present(field):
                value = self._field_value(present, path)
            else:
                value = _lookup(self.document("json"), typed.strip()) if "json" in self.sample.fields else _ABSENT
            if value is not _ABSENT and value is not None:
                return value
        choices = self.choices(values_only=option != "extras")
        remedy = f"It has no value that {option} could name" if choices == "[]" else f"Set {option} to one of {choices}"
        raise MissingField(f"has no {key!r}. {remedy}")

    def choices(self, *, values_only: bool = True, also: Sequence[str] = ()) -> str:
        """List the keys that would work. With `values_only`, that is those of a label, caption or number."""
        names, within = [], []
        for field in sorted(self.sample.fields):
            kind = field_kind(field)
            if kind == "json" and self.sample.fields[field] and isinstance(document := self.document(field), dict):
                usable = _value_paths(document) if values_only else document
                within += [f"{field}:{name}" for name in usable]
            is_value = kind not in (*MEDIA_KINDS, "json")
            if suffix(f".{field}") not in PICKLE_SUFFIXES and (is_value or not values_only):
                names.append(field)
        return listed([*also, *names, *within], 40)


def _value_paths(document: dict[str, Any]) -> Iterator[str]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from (f"{name}.{path}" for path in _value_paths(value))
        elif _is_value(value):
            yield name


def _is_value(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, (str, int, float)) and not is_media(str(item)) for item in items)
