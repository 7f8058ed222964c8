"""Rows of a table in any supported format, judged by content."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from wdsmodule.sample import ConfigError
from wdsmodule.sources.spreadsheet import spreadsheet_rows
from wdsmodule.sources.text import ERRORS, encoding_of

Row = dict[str, Any]


def table_encoding(path: str) -> str | None:
    """Return None for Parquet."""
    try:
        with open(path, "rb") as file:
            head = file.read(8)
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise ConfigError(f"{path} is a workbook or zip archive. Save the sheet as CSV.")
            file.seek(0)
            return None if head.startswith(b"PAR1") else encoding_of(iter(lambda: file.read(1 << 20), b""))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def table_rows(path: str, encoding: str | None, file_columns: Collection[str]) -> Iterator[Row]:
    if encoding is None:
        yield from _parquet(path)
        return
    try:
        with open(path, encoding=encoding, errors=ERRORS, newline="") as stream:
            start = stream.read(4096).lstrip()[:64]
            stream.seek(0)
            if start.startswith("{") or path.lower().endswith((".jsonl", ".ndjson")):
                yield from _json_lines(stream, path)
            elif start:
                yield from spreadsheet_rows(stream, path, file_columns)
    except UnicodeError as error:
        raise ConfigError(f"{path} is not the {encoding} that it begins as ({error}). Save it as UTF-8.") from None


def _json_lines(stream: TextIO, path: str) -> Iterator[Row]:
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


def _parquet(path: str) -> Iterator[Row]:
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
