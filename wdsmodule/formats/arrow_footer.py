"""The columns and the number of rows of a Parquet or Arrow file, read by range and cached."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from wdsmodule.errors import DataError, required, reraise_if_foreign
from wdsmodule.formats.names import (
    FILE_COLUMNS,
    IMAGE_COLUMN_SUFFIX,
    alternatives,
    column_name,
    field_kind,
    is_media_field,
    suffix,
)
from wdsmodule.formats.shard import NotInPlace
from wdsmodule.formats.source import ReadOptions
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Limits
from wdsmodule.storage.bounded import NoRoom
from wdsmodule.storage.fetch import download_range
from wdsmodule.storage.location import File
from wdsmodule.storage.service import Access

ARROW_FILE_MAGIC = b"ARROW1\0\0"
CONTINUATION = b"\xff\xff\xff\xff"  # begins each Arrow message, before the length of its header
_PARQUET_MAGIC = b"PAR1"
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3  # kinds of Arrow message

_FOOTER_VERSION = 2
_TAIL_BYTES = 1 << 16
_HEADER_BYTES = 1 << 12
_MOST_METADATA_BYTES = 256 << 20
_MALFORMED = (ValueError, TypeError, KeyError)


def import_pyarrow(origin: object) -> Any:
    required("pyarrow.parquet", origin, "parquet")
    return required("pyarrow", origin, "parquet")


class BadFile(Exception):
    """The message completes a sentence that begins with the file's name."""


@contextmanager
def damage_named() -> Iterator[None]:
    """Turn the errors that pyarrow raises for a damaged file into BadFile."""
    try:
        yield
    except (DataError, BadFile, NotInPlace, NoRoom):
        raise
    except Exception as error:  # pyarrow raises OSError, ValueError and several of its own
        reraise_if_foreign(error)
        if getattr(error, "errno", None):
            raise
        raise BadFile(f"is truncated or damaged ({str(error).strip():.200})") from None


@dataclass(frozen=True)
class Columns:
    images: list[str]  # structs of `bytes` and `path`
    binaries: list[str]
    others: list[str]
    class_names: dict[str, list[str]]  # by column
    lists: dict[str, str]  # the `others` that hold nested lists of numbers, each with the dtype of its array
    nested: list[str]  # lists and structs with images somewhere in them, which are read only if they are asked for
    arrays: list[str] = field(default_factory=list)  # the `lists` that are asked for, and are read as files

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
                if dtype := _dtype_of_lists(column.type):
                    lists[column.name] = dtype
            elif "bytes: " in kind and "Audio" not in str(feature):
                nested.append(column.name)
            if names := feature.get("names") or dict(feature.get("feature") or {}).get("names"):
                class_names[column.name] = list(map(str, names))
        return cls(images, binaries, others, class_names, lists, nested)

    def as_asked(self, options: ReadOptions) -> Columns:
        """Treat nested images and lists as files where an option names them, or where the rows hold no other file."""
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
        """Say whether the rows hold their images or arrays. If not, the file is a table of file names."""
        if self.arrays or self.nested:
            return True
        if _columns_named(main_field) & set(map(str.lower, self.others)):
            return False
        has_media_name = any(is_media_field(name.lower()) for name in self.binaries)
        names_files = any(column_name(name) in FILE_COLUMNS for name in self.others)
        return bool(self.images or has_media_name or (self.binaries and (main_field or not names_files)))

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
    """Return the dtype of the array that a column of (nested) lists of numbers makes, or None for any other column.

    Python's floats are stored as doubles, so doubles become float32 like the numbers of JSON.
    """
    depth = 0
    while "list" in str(kind := getattr(kind, "storage_type", kind)).partition("<")[0]:
        kind, depth = kind.value_type, depth + 1
    name = {"halffloat": "float16", "float": "float32", "double": "float32"}.get(str(kind), str(kind))
    return name if depth and re.fullmatch(r"(float|u?int)\d+", name) else None


@dataclass(frozen=True)
class Footer:
    columns: Columns
    rows: int
    digest: str | None  # None if the rows were inferred from those of other files
    content_bytes: int  # after decompression
    is_compressed: bool  # whether any column that holds files is compressed


def footer_of(file: File, access: Access) -> Footer:
    """Return the footer, from the cache if the file has a version. Raise BadFile if there is no valid footer."""

    def ask() -> dict[str, Any]:
        pyarrow = import_pyarrow(file.location)
        if not file.size:
            raise BadFile("is empty, or its server does not say its size")
        with damage_named():
            read = _parquet_footer if is_parquet(file) else _arrow_footer
            return asdict(read(pyarrow, file, access.limits))

    key = digest_of("footer", _FOOTER_VERSION, file.identity)
    about = access.cache.permanent_value(key, ask) if file.version else ask()
    return Footer(**{**about, "columns": Columns(**about["columns"])})


def is_parquet(file: File) -> bool:
    return suffix(file.location.name) == "parquet"


def parquet_metadata(pyarrow: Any, file: File, limits: Limits) -> tuple[Any, bytes]:
    size = file.size or 0
    tail = download_range(file, max(0, size - _TAIL_BYTES), size, limits)
    if not tail.endswith(_PARQUET_MAGIC):
        if tail.startswith(b"version https://git-lfs"):
            raise BadFile("is a Git LFS pointer, which `git lfs pull` replaces with the file")
        raise BadFile("is truncated or no Parquet file: it does not end with a footer")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(size, _MOST_METADATA_BYTES):
        raise BadFile("is damaged: its footer is longer than the file")
    footer = tail[-length:] if length <= len(tail) else download_range(file, size - length, size, limits)
    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(_PARQUET_MAGIC + footer)), footer


def chunks_of(group: Any) -> list[Any]:
    return [group.column(number) for number in range(group.num_columns)]


def _parquet_footer(pyarrow: Any, file: File, limits: Limits) -> Footer:
    metadata, footer = parquet_metadata(pyarrow, file, limits)
    columns = Columns.of(metadata.schema.to_arrow_schema())
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    file_columns = {*(f"{name}.bytes" for name in columns.images), *columns.binaries}
    chunks = [chunk for group in groups for chunk in chunks_of(group) if chunk.path_in_schema in file_columns]
    return Footer(
        columns,
        rows=sum(group.num_rows for group in groups),
        digest=xxhash.xxh3_128_hexdigest(footer),
        content_bytes=sum(group.total_byte_size for group in groups),
        is_compressed=any(chunk.compression != "UNCOMPRESSED" for chunk in chunks),
    )


class Header:
    """The header of an Arrow message, read from its FlatBuffers encoding."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        message = self._number("<I", 0)
        self._kind = self._number("<B", self._field(message, 1))
        self.body_bytes = self._number("<Q", self._field(message, 3))
        self._batch = self._table(message, 2) if self._kind in (_DICTIONARY_BATCH, _RECORD_BATCH) else None
        if self._batch is not None and self._kind == _DICTIONARY_BATCH:
            self._batch = self._table(self._batch, 1)

    @property
    def rows(self) -> int:
        return self._number("<Q", self._field(self._batch, 0)) if self._batch and self._kind == _RECORD_BATCH else 0

    def expanded_bytes(self, body: bytes) -> int:
        """Return the size of the message's body after decompression.

        A compressed buffer begins with its full length, or with -1 if it is stored as it is.
        """
        buffers = self._table(self._batch, 2) if self._batch and self._field(self._batch, 3) else None
        if buffers is None:
            return len(body)
        spans = (
            struct.unpack_from("<QQ", self._data, buffers + 4 + 16 * n) for n in range(self._number("<I", buffers))
        )
        return sum(max(length, struct.unpack_from("<q", body, offset)[0]) for offset, length in spans if length)

    def _number(self, form: str, at: int | None) -> int:
        return 0 if at is None else struct.unpack_from(form, self._data, at)[0]

    def _field(self, table: int, slot: int) -> int | None:
        layout = table - self._number("<i", table)
        offset = self._number("<H", layout + 4 + 2 * slot) if 4 + 2 * slot < self._number("<H", layout) else 0
        return table + offset if offset else None

    def _table(self, table: int, slot: int) -> int | None:
        """Follow a field that points to a table or a vector."""
        at = self._field(table, slot)
        return None if at is None else at + self._number("<I", at)


def _arrow_footer(pyarrow: Any, file: File, limits: Limits) -> Footer:
    """An Arrow stream has no footer, so count its rows by hopping from the header of each message to the next."""
    size = file.size or 0
    held_from, held = 0, b""

    def read(start: int, length: int) -> bytes:
        nonlocal held_from, held
        if start + length > size or not 0 <= length <= _MOST_METADATA_BYTES:
            raise BadFile(f"is truncated or damaged: it ends inside the message at byte {start:,}")
        if start + length > held_from + len(held):  # one request gives a message's prefix and header
            held_from, held = start, download_range(file, start, min(size, start + max(length, _HEADER_BYTES)), limits)
        return held[start - held_from :][:length]

    is_stream = read(0, 8) != ARROW_FILE_MAGIC
    at = 0 if is_stream else len(ARROW_FILE_MAGIC)
    schema, rows, digest = None, 0, xxhash.xxh3_128()
    while not (is_stream and at == size):  # a stream need not have its end marker
        prefix = read(at, 8)
        if not prefix.startswith(CONTINUATION):
            raise BadFile(f"is damaged or no Arrow file: there is no message at byte {at:,}")
        header = read(at + 8, int.from_bytes(prefix[4:], "little"))
        if not header and schema is not None:
            break
        digest.update(header)
        schema = schema or pyarrow.ipc.read_schema(pyarrow.py_buffer(prefix + header))
        message = Header(header)
        rows += message.rows
        at += 8 + len(header) + message.body_bytes
    return Footer(Columns.of(schema), rows, digest.hexdigest(), size, is_compressed=False)
