"""What a schema says: which columns hold files, and what the labels stand for."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wdsmodule.errors import required
from wdsmodule.formats.names import (
    FILE_COLUMNS,
    IMAGE_COLUMN_SUFFIX,
    LABEL_KEYS,
    alternatives,
    column_name,
    field_kind,
    is_media_field,
)


def import_pyarrow(origin: object) -> Any:
    required("pyarrow.parquet", origin, "parquet")
    return required("pyarrow", origin, "parquet")


@dataclass(frozen=True)
class Columns:
    images: list[str]  # structs of `bytes` and `path`
    binaries: list[str]
    others: list[str]
    class_names: dict[str, list[str]]  # by column

    @classmethod
    def of(cls, schema: Any) -> Columns:
        features: dict[str, Any] = {}
        with suppress(*_MALFORMED):
            features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        images, binaries, others, class_names = [], [], [], {}
        for column in schema:
            kind, feature = str(column.type), features.get(column.name)
            feature = feature if isinstance(feature, dict) else {}
            if re.match(r"struct<(path: \w+, )?bytes: \w*binary", kind) and feature.get("_type", "Image") == "Image":
                images.append(column.name)
            elif re.fullmatch(r"\w*binary\w*(\[\d+\])?", kind):
                binaries.append(column.name)
            elif "binary" not in kind:
                others.append(column.name)
            if names := feature.get("names") or dict(feature.get("feature") or {}).get("names"):
                class_names[column.name] = list(map(str, names))
        return cls(images, binaries, others, class_names)

    def field_of(self, column: str) -> str:
        name = column.lower()
        return name + IMAGE_COLUMN_SUFFIX if column in self.images and field_kind(name) != "image" else name

    @property
    def fields(self) -> list[str]:
        return [*map(self.field_of, self.images + self.binaries), "json"]

    def holds_images(self, main_field: str | None) -> bool:
        """Otherwise it is a table of file names."""
        if main_field:
            asked = {name for name, _ in alternatives(main_field)}
            if asked & set(map(str.lower, self.others)):
                return False
        named_so = any(is_media_field(name.lower()) for name in self.binaries)
        names_files = any(column_name(name) in FILE_COLUMNS for name in self.others)
        return bool(self.images or named_so or (self.binaries and (main_field or not names_files)))

    def field_meant(self, main_field: str | None) -> str | None:
        """Return the field that `main_field` means, or the only one that can be meant."""
        candidates = self.images + self.binaries
        if main_field:
            return next((self.field_of(name) for name in candidates if name.lower() == main_field.lower()), main_field)
        return self.field_of(candidates[0]) if len(candidates) == 1 else None

    def label_column(self, label_field: str | None) -> str | None:
        """Return the column of numbered classes that `label_field` means, or the only one that can be meant."""
        if label_field:
            wanted = column_name(label_field.removeprefix("json:"))
            return next((name for name in self.class_names if column_name(name) == wanted), None)
        usual = [name for name in self.others if column_name(name) in LABEL_KEYS]
        candidates = [name for name in self.class_names if name in usual or not usual]
        return candidates[0] if len(candidates) == 1 else None


_MALFORMED = (ValueError, TypeError, KeyError)
