"""Rows of a table in any supported format, judged by content."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TextIO

from wdsmodule.errors import ConfigError
from wdsmodule.formats.arrow.columns import import_pyarrow
from wdsmodule.formats.names import column_name, is_media
from wdsmodule.formats.table.json_documents import TableRow, json_records
from wdsmodule.formats.table.spreadsheet import is_spaced_list, spaced_rows, spreadsheet_rows
from wdsmodule.text import decode_text

_ID = re.compile(r"[\w./-]+")
_BARE_PATH = re.compile(r"[^\t,;|#]+/[^\s,;|#/]+")


@dataclass(frozen=True)
class Table:
    rows: Iterator[TableRow]
    has_legacy_encoding: bool = False


def read_table(file: BinaryIO, path: str, file_columns: Collection[str]) -> Table:
    """`file_columns` are the headers by which the header row of a CSV is known."""
    head = file.read(8)
    if head.startswith(b"PAR1"):
        return Table(_parquet(file, path))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError(f"{path} is a workbook or zip archive. Save the sheet as CSV.")
    text, legacy = decode_text(head + file.read())
    start = text[:4096].lstrip()
    if path.lower().endswith(".json") and (records := json_records(text, path)) is not None:
        return Table(iter(records), legacy)
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO takes four bytes a letter
    if start.startswith("{") or path.lower().endswith((".jsonl", ".ndjson")):
        return Table(_json_lines(stream, path), legacy)
    first_lines = start.splitlines()[: -1 if len(text) > 4096 else None]
    if is_spaced_list(start.splitlines()[:-1] or start.splitlines()):
        return Table(spaced_rows(stream, path), legacy)
    if _is_list_of_bare_paths(first_lines) or (path.endswith(".txt") and _is_list_of_ids(first_lines, file_columns)):
        return Table(({"column 1": line.strip()} for line in stream if line.strip()), legacy)
    return Table(spreadsheet_rows(stream, path, file_columns) if start else iter(()), legacy)


def _is_list_of_bare_paths(lines: list[str]) -> bool:
    """Such lines, as `pie/17`, have neither a suffix nor a header by which a CSV's first row is known."""
    lines = [line.strip() for line in lines if line.strip()]
    return bool(lines) and all(_BARE_PATH.fullmatch(line) and not is_media(line) for line in lines)


def _is_list_of_ids(lines: list[str], file_columns: Collection[str]) -> bool:
    """As in Pascal VOC's ImageSets. An id is told from a header by its digits."""
    lines = [line.strip() for line in lines if line.strip()]
    are_ids = all(_ID.fullmatch(line) and not is_media(line) for line in lines)
    return bool(lines) and are_ids and any(map(str.isdigit, lines[0])) and column_name(lines[0]) not in file_columns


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


def _parquet(file: BinaryIO, path: str) -> Iterator[TableRow]:
    pyarrow = import_pyarrow(path)
    try:
        table = pyarrow.parquet.ParquetFile(file)
        columns = [field.name for field in table.schema_arrow if "binary" not in str(field.type)]
        for batch in table.iter_batches(8192, columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is a damaged Parquet file ({error}). Fetch or write it again.") from None
