"""A table's rows as cached records, each under the name of its file. A DataFrame is read as JSON Lines."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

import xxhash

from wdsmodule.config.rules import FrameObject, frame_library
from wdsmodule.errors import ConfigError, listed
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import (
    CAPTION_KEYS,
    FILE_COLUMNS,
    LABEL_KEYS,
    STORED_TARGET,
    UNNAMED_TARGET,
    column_name,
    is_media,
)
from wdsmodule.formats.table_rows import TableRow, long_row, read_table
from wdsmodule.sample import MIB, Limits
from wdsmodule.storage.records import Rows

_NAMED_COLUMNS = (*LABEL_KEYS, *CAPTION_KEYS, "id", "index", "idx", "unnamed:_0", "split")
_KEY_COLUMNS = ("key", "__key__", "sample_key", *FILE_COLUMNS, "id")


def table_records(file: BinaryIO, path: str, main_field: str | None, joined_on: str | None, limits: Limits) -> Rows:
    """One record per row: the file's name, a NUL, and the row as JSON.

    A table of two columns has its second under UNNAMED_TARGET too. Checkpoints keep a digest of these very bytes.
    """
    asked = [column_name(name) for name in main_field.split(";")] if main_field else []
    usual_headers = FILE_COLUMNS if joined_on is None else (column_name(joined_on), *_KEY_COLUMNS)
    table = read_table(file, path, asked or usual_headers, limits)
    rows = table.rows
    head = list(islice(rows, 100))
    if not head:
        raise ConfigError(f"{path} has no rows. It needs a column of file names and one row per sample.")
    column = file_column(path, head, asked) if joined_on is None else _key_column(path, head, joined_on)
    others = list(dict.fromkeys(name for row in head for name in row if name != column))
    kaggle = others == ["PredictionString"]
    has_unnamed = joined_on is None and len(others) == 1 and column_name(others[0]) not in _NAMED_COLUMNS
    unnamed = others[0] if has_unnamed else None
    holds_arrays = joined_on is None and bool(asked) and isinstance(cell_of(head[0], column), list)
    if holds_arrays:  # its rows name no file
        column = next((name for name in others if column_name(name) in ("key", "__key__")), "")
    encode = json.JSONEncoder(default=str, separators=(",", ":")).encode
    most_bytes = (2 if unnamed else 1) * limits.max_row_mb * MIB
    for number, row in enumerate(chain(head, rows)):
        if unnamed is not None and unnamed in row:
            row[UNNAMED_TARGET] = str(row[unnamed]).partition(" ")[0] if kaggle else row[unnamed]
        name = cell_of(row, column) if column else number
        name = "" if name is None else str(name).strip().replace("\0", "")
        encoded = encode(row).encode()
        if len(encoded) > most_bytes:
            raise long_row(f"{path}, row {number + 1}", limits)
        yield name.encode(errors="backslashreplace") + b"\0" + encoded
    about = {"legacy": table.has_legacy_encoding, "kaggle": kaggle, "column": column, "arrays": holds_arrays}
    about["has stored target"] = STORED_TARGET in others
    return about | {"unnamed": "" if kaggle or unnamed in (None, UNNAMED_TARGET) else unnamed}


def _key_column(path: str, rows: list[TableRow], on: str) -> str:
    """Choose the column by which a joined table is matched."""
    by_name = {column_name(name): name for row in rows for name in row}
    asked = [column_name(on.removeprefix("json:"))] if on else []
    candidates = [*asked, *(_KEY_COLUMNS if on in ("", "name") else ())]
    choices = [by_name[name] for name in candidates if name in by_name]
    if not choices and not on:
        choices = _naming_files(list(by_name.values()), rows)
    if not choices:
        finding = f"no column {on!r}" if on else "no column of keys or file names"
        raise ConfigError(f"{path} has {finding} to join by. Set the Join's on to one of {listed(by_name.values())}.")
    return choices[0]


def file_column(path: str, rows: list[TableRow], asked: Sequence[str]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    by_name = {column_name(name): name for name in columns}
    if asked:
        choices = [by_name[name] for name in asked if name in by_name][:1]
    elif "file_name" in by_name:
        choices = [by_name["file_name"]]
    else:
        known = [name for name in columns if column_name(name) in FILE_COLUMNS]
        filled = _naming_files(columns, rows)
        first_of_two = columns[:1] if len(columns) == 2 or columns == ["column 1"] else []
        if column_name(columns[0]) in LABEL_KEYS and isinstance(rows[0].get(columns[-1]), list):
            first_of_two = []  # a label and its array
        choices = [name for name in known if name in filled] or known or filled or first_of_two
        if len(filled) == 1 and not set(known) & set(filled) and column_name(filled[0]) not in CAPTION_KEYS:
            choices = filled
    if len(choices) != 1:
        finding = f"several columns of file names, {listed(choices)}" if choices else "no column of file names"
        finding = f"no column {asked[0]!r}" if asked else finding
        lists = [name for name in columns if isinstance(rows[0].get(name), list)]
        texts = [name for name in columns if isinstance(rows[0].get(name), str)]
        offered = choices or _naming_files(columns, rows) or [*lists, *texts] or columns
        raise ConfigError(f"{path} has {finding}. Set image_key to one of {listed(offered)}.")
    return choices[0]


def _naming_files(columns: list[str], rows: list[TableRow]) -> list[str]:
    """Return the columns in which most cells are names of images or arrays."""
    return [name for name in columns if 2 * sum(is_media(str(row.get(name)).strip()) for row in rows) > len(rows)]


def cell_of(row: TableRow, column: str) -> Any:
    """Return a row's cell or None, however the row spells the column. Rows of JSON Lines may each differ in that."""
    if column in row:
        return row[column]
    return next((value for name, value in row.items() if column_name(name) == column_name(column)), None)


class Frame:
    """A DataFrame as a table. It is named by its content, so an equal frame resumes exactly and shares cached rows."""

    directory = "."

    def __init__(self, entry: FrameObject) -> None:
        self._frame = entry.dataset

    @cached_property
    def identity(self) -> list[object]:
        return [xxhash.xxh3_128_hexdigest(self._json_lines())]

    @property
    def origin(self) -> str:
        return f"{type(self._frame).__name__} {str(self.identity[0])[:8]}"

    def open(self) -> BinaryIO:
        return io.BytesIO(self._json_lines())

    def _json_lines(self) -> bytes:
        write = {"pandas": _of_pandas, "polars": _of_polars, "pyarrow": _of_pyarrow}[frame_library(self._frame) or ""]
        try:
            return write(self._frame).encode()
        except (ValueError, TypeError, OverflowError) as error:
            raise ConfigError(
                f"A {type(self._frame).__name__} cannot be read as a table: {error}. Give each column its own name, "
                "and keep text, numbers and lists in it. For images in memory, pass a Dataset."
            ) from None


def _of_pandas(frame: Any) -> str:
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named_levels) if named_levels else frame
    return frame.to_json(orient="records", lines=True, double_precision=15, date_format="iso", default_handler=_plain)


def _of_polars(frame: Any) -> str:
    if any(kind.is_object() or str(kind) == "Binary" for kind in frame.dtypes):
        return "\n".join(json.dumps(row, default=_plain) for row in frame.iter_rows(named=True))
    return frame.write_ndjson()


def _of_pyarrow(table: Any) -> str:
    encode = json.JSONEncoder(default=_plain).encode
    return "\n".join(encode(row) for batch in table.to_batches(8192) for row in batch.to_pylist())


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        raise TypeError("it holds bytes")
    return value.tolist() if hasattr(value, "tolist") else str(value)
