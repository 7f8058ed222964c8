"""What a schema says: which columns hold files, and what the numbers of others stand for."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from wdsmodule.errors import required
from wdsmodule.formats.names import (
    FILE_COLUMNS,
    IMAGE_COLUMN_SUFFIX,
    alternatives,
    column_name,
    field_kind,
    is_media_field,
)
from wdsmodule.formats.source import ReadOptions


def import_pyarrow(origin: object) -> Any:
    required("pyarrow.parquet", origin, "parquet")
    return required("pyarrow", origin, "parquet")


@dataclass(frozen=True)
class Columns:
    images: list[str]  # structs of `bytes` and `path`
    binaries: list[str]
    others: list[str]
    class_names: dict[str, list[str]]  # by column
    lists: dict[str, str]  # the others that hold nested lists of numbers, each with the dtype of its array
    nested: list[str]  # lists and structs with images somewhere in them, which are read only if they are asked for
    arrays: list[str] = field(default_factory=list)  # those of the lists that are asked for, and are read as files

    @classmethod
    def of(cls, schema: Any) -> Columns:
        features: dict[str, Any] = {}
        with suppress(*_MALFORMED):
            features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        images, binaries, others, class_names = [], [], [], {}
        lists: dict[str, str] = {}
        nested = []
        for column in schema:
            kind, feature = str(column.type), features.get(column.name)
            feature = feature if isinstance(feature, dict) else {}
            if re.match(r"struct<(path: \w+, )?bytes: \w*binary", kind) and feature.get("_type", "Image") == "Image":
                images.append(column.name)
            elif re.fullmatch(r"\w*binary\w*(\[\d+\])?", kind):
                binaries.append(column.name)
            elif "binary" not in kind:
                others.append(column.name)
                lists |= {column.name: dtype} if (dtype := _dtype_of_lists(column.type)) else {}
            elif "bytes: " in kind and "Audio" not in str(feature):
                nested.append(column.name)
            if names := feature.get("names") or dict(feature.get("feature") or {}).get("names"):
                class_names[column.name] = list(map(str, names))
        return cls(images, binaries, others, class_names, lists, nested)

    def as_asked(self, options: ReadOptions) -> Columns:
        """Nested images and lists are files where a key names them, or where the rows have no other."""
        main, further = _columns_named(options.main_field), _columns_named(*options.file_fields)
        is_table = options.joined_on is not None or any(column_name(name) in FILE_COLUMNS for name in self.others)
        has_files = self.images or self.binaries or is_table
        arrays = [name for name in self.lists if name.lower() in main]
        nested = [name for name in self.nested if name.lower() in main | further or not (has_files or arrays)]
        return replace(self, arrays=arrays, nested=nested, others=[name for name in self.others if name not in arrays])

    def field_of(self, column: str) -> str:
        name = column.lower()
        if column in self.arrays:
            return f"{name}.npy"
        return name + IMAGE_COLUMN_SUFFIX if column not in self.binaries and field_kind(name) != "image" else name

    @property
    def fields(self) -> list[str]:
        return [*map(self.field_of, self.images + self.binaries + self.arrays), "json"]

    def holds_images(self, main_field: str | None) -> bool:
        """Otherwise it is a table of file names."""
        if self.arrays or self.nested:
            return True
        if _columns_named(main_field) & set(map(str.lower, self.others)):
            return False
        named_so = any(is_media_field(name.lower()) for name in self.binaries)
        names_files = any(column_name(name) in FILE_COLUMNS for name in self.others)
        return bool(self.images or named_so or (self.binaries and (main_field or not names_files)))

    def field_meant(self, main_field: str | None) -> str | None:
        """Return the field that `main_field` means, or the only one that can be meant."""
        candidates = self.images + self.binaries + self.arrays
        if main_field:
            return next((self.field_of(name) for name in candidates if name.lower() == main_field.lower()), main_field)
        return self.field_of(candidates[0]) if len(candidates) == 1 else None


def _columns_named(*keys: str | None) -> set[str]:
    names = {name for key in keys if key for name, _ in alternatives(key)}
    return names | {name.partition(".")[0] for name in names}


def _dtype_of_lists(kind: Any) -> str | None:
    """Doubles are what Python's floats are stored as, and become float32 like the numbers of JSON."""
    depth = 0
    while "list" in str(kind := getattr(kind, "storage_type", kind)).partition("<")[0]:
        kind, depth = kind.value_type, depth + 1
    name = {"halffloat": "float16", "float": "float32", "double": "float32"}.get(str(kind), str(kind))
    return name if depth and re.fullmatch(r"(float|u?int)\d+", name) else None


_MALFORMED = (ValueError, TypeError, KeyError)
