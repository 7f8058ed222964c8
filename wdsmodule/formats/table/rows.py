"""Rows of a table in any supported format, judged by content."""

from __future__ import annotations

import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from wdsmodule.errors import ConfigError
from wdsmodule.formats.table.spreadsheet import spreadsheet_rows
from wdsmodule.storage.text import decode_text

TableRow = dict[str, Any]


@dataclass(frozen=True)
class Table:
    rows: Iterator[TableRow]
    has_legacy_encoding: bool = False


def read_table(path: str, file_columns: Collection[str]) -> Table:
    """`file_columns` are the headers by which the header row of a CSV is known."""
    try:
        with open(path, "rb") as file:
            head = file.read(8)
            if head.startswith(b"PAR1"):
                return Table(_parquet(path))
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise ConfigError(f"{path} is a workbook or zip archive. Save the sheet as CSV.")
            text, legacy = decode_text(head + file.read())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO takes four bytes a letter
    start = text[:4096].lstrip()
    if start.startswith("{") or path.lower().endswith((".jsonl", ".ndjson")):
        return Table(_json_lines(stream, path), legacy)
    return Table(spreadsheet_rows(stream, path, file_columns) if start else iter(()), legacy)


def _json_lines(stream: TextIO, path: str) -> Iterator[TableRow]:
    for number, line in enumerate(stream, start=1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                row = error
            if not isinstance(row, dict):
                finding = getattr(row, "msg", f"found a {type(row).__name__}")
                raise ConfigError(
                    f"{path}, line {number}: {finding}. JSON Lines has one whole JSON object on each line."
                )
            yield row


def _parquet(path: str) -> Iterator[TableRow]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"{path} needs pyarrow. Run `pip install pyarrow` (the extra wdsmodule[parquet]).") from None
    try:
        with open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            columns = [field.name for field in table.schema_arrow if "binary" not in str(field.type)]
            for batch in table.iter_batches(8192, columns=columns, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is a damaged Parquet file ({error}). Fetch or write it again.") from None
