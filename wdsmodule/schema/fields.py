"""A sample's fields as text, JSON, arrays or the bytes of an image."""

from __future__ import annotations

import json
import re
import zlib
from functools import lru_cache
from typing import Any

import numpy as np

from wdsmodule.errors import Ambiguous, SampleError, reraise_if_foreign
from wdsmodule.formats.names import (
    MEDIA_KINDS,
    PICKLE_SUFFIXES,
    column_name,
    field_kind,
    spellings,
    suffix,
)
from wdsmodule.sample import GIB, Limits, Sample
from wdsmodule.schema.arrays import array_of_list, array_suffix, load_array
from wdsmodule.text import LEGACY_TEXT, decode_text

MOST_JSON_LEVELS = 100  # deeper values could not be passed between processes
ABSENT = object()
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_MOST_LABEL_BYTES = 16
_decode_label = lru_cache(maxsize=1 << 15)(decode_text)  # labels repeat, and decoding one costs more than reading it


def _lookup(document: Any, path: str) -> Any:
    """Follow a dotted path. A key that has dots itself, or another letter case, is found too."""
    if not isinstance(document, dict):
        return ABSENT
    if path in document:
        return document[path]
    for name, value in document.items():
        if column_name(name) == column_name(path):
            return value
    head, dot, rest = path.partition(".")
    return _lookup(_lookup(document, head), rest) if dot else ABSENT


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
        self._documents: dict[str, Any] = {} if sample.document is None else {"json": sample.document}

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
            self.sample.notice = LEGACY_TEXT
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
        for field in spellings(name):
            if field in fields:
                return field
        return None

    def value(self, field: str, path: str, *, is_file: bool) -> Any:
        """Return a field or what `path` names within it, or else ABSENT. A file is an image's bytes or an array."""
        kind = field_kind(field)
        if kind == "json" or (path and not is_file and kind not in MEDIA_KINDS):
            value = _lookup(self.document(field), path) if path else self.document(field)
            if is_file and isinstance(value, list):
                value = array_of_list(value)
            return value if not is_file or isinstance(value, np.ndarray) else ABSENT
        if not is_file and kind not in MEDIA_KINDS:
            return self.text(field)
        data = self.data(field)
        may_be_either = is_file and (kind != "image" or field == "image")
        if kind == "array" or (may_be_either and array_suffix(data)):
            array = load_array(data, path, self.limits)
            return ABSENT if array is None else array
        return data
