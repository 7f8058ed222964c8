"""The rows of a table in any supported format, as programs, spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, TextIO

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.arrow_footer import import_pyarrow
from wdsmodule.formats.coco import coco_rows, is_coco
from wdsmodule.formats.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES, UNNAMED_TARGET, column_name, is_media
from wdsmodule.sample import GIB, MIB, Limits
from wdsmodule.text import decode_text

TableRow = dict[str, Any]

_SEPARATORS = ",\t;|"
_HEAD_LINES = 200
_MOST_COLUMNS = 1_000_000
_MEDIA = "|".join(sorted(IMAGE_SUFFIXES | ARRAY_SUFFIXES))
_SPACED_LINE = re.compile(rf'([^"\t,;|]+?\.(?:{_MEDIA})) +([^\s,;|][^\t]*)', re.IGNORECASE)
_ANY_SPACED_LINE = re.compile(rf"(.+?\.(?:{_MEDIA}))\s+(.+)", re.IGNORECASE)  # once the layout is known
_SPACED_HEADER = re.compile(r"([A-Za-z_]+) +([A-Za-z_]+)")

_ID = re.compile(r"[\w./-]+")
_BARE_PATH = re.compile(r"[^\t,;|#]+/[^\s,;|#/]+")


class OverLimit(ConfigError):
    """A table is too large to read, whatever its layout."""


@dataclass(frozen=True)
class Table:
    rows: Iterator[TableRow]
    has_legacy_encoding: bool = False


def read_table(file: BinaryIO, path: str, file_columns: Collection[str], limits: Limits) -> Table:
    """Detect the format of a table and read it. The header row of a CSV is recognised by one of `file_columns`."""
    head = file.read(8)
    if head.startswith(b"PAR1"):
        return Table(_parquet(file, path))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError(f"{path} is a workbook or zip archive. Save the sheet as CSV.")
    if file.seek(0, io.SEEK_END) > limits.max_expanded_gb * GIB:
        raise OverLimit(f"{path} is over {limits.max_expanded_gb:g} GiB. Raise limits.max_expanded_gb to read it.")
    file.seek(0)
    text, legacy = decode_text(file.read())
    start = text[:4096].lstrip()
    if path.lower().endswith(".json") and (records := _json_records(text, path)) is not None:
        return Table(iter(records), legacy)
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO takes four bytes a letter
    _refuse_long_lines(stream, path, limits)
    if start.startswith("{") or path.lower().endswith((".jsonl", ".ndjson")):
        return Table(_json_lines(stream, path), legacy)
    first_lines = start.splitlines()[: -1 if len(text) > 4096 else None]
    if _is_spaced_list(start.splitlines()[:-1] or start.splitlines()):
        return Table(_spaced_rows(stream, path), legacy)
    if _is_list_of_bare_paths(first_lines) or (path.endswith(".txt") and _is_list_of_ids(first_lines, file_columns)):
        return Table(({"column 1": line.strip()} for line in stream if line.strip()), legacy)
    return Table(_spreadsheet_rows(stream, path, file_columns, limits) if start else iter(()), legacy)


def long_row(place: str, limits: Limits) -> OverLimit:
    return OverLimit(
        f"{place} is longer than {limits.max_row_mb:g} MiB. Keep images and large arrays in files of their own, or "
        "raise limits.max_row_mb."
    )


def _refuse_long_lines(stream: TextIO, path: str, limits: Limits) -> None:
    """Parsing a line takes many times its size."""
    most = int(limits.max_row_mb * MIB)
    for number, length in enumerate(map(len, iter(partial(stream.readline, most + 1), "")), start=1):
        if length > most:
            raise long_row(f"{path}, line {number}", limits)
    stream.seek(0)


def _parquet(file: BinaryIO, path: str) -> Iterator[TableRow]:
    pyarrow = import_pyarrow(path)
    try:
        table = pyarrow.parquet.ParquetFile(file)
        columns = [field.name for field in table.schema_arrow if "binary" not in str(field.type)]
        for batch in table.iter_batches(8192, columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"{path} is a damaged Parquet file ({error}). Fetch or write it again.") from None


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


def _json_records(text: str, path: str) -> list[TableRow] | None:
    """Return the rows of a .json file, or None if it holds JSON Lines despite its suffix."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) == "Extra data":
            return None
        raise ConfigError(f"{path} is no valid JSON: {error}. Write it again.") from None
    records = _records_of_object(document, path) if isinstance(document, dict) else document
    for number, record in enumerate(records if isinstance(records, list) else [None], start=1):
        if not isinstance(record, dict):
            raise ConfigError(f"{path}: entry {number} is no object. Write an array with one object for each sample.")
    return records


def _records_of_object(document: dict[str, Any], path: str) -> list[Any]:
    if isinstance(pairs := document.get("labels"), list):
        return [{"file_name": pair[0], "label": pair[1]} if _is_pair(pair) else pair for pair in pairs]
    if is_coco(document):
        return coco_rows(document, path)
    column = "file_name" if all(map(is_media, document)) else "key"
    if column == "key" and len(set(map(type, document.values()))) > 1:
        raise ConfigError(f"{path} is an object with values of several kinds, and so no mapping from keys to records.")
    return [
        {**value, column: key} if isinstance(value, dict) else {column: key, UNNAMED_TARGET: value}
        for key, value in document.items()
    ]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


@dataclass(frozen=True)
class _Layout:
    separator: str
    columns: list[str]  # "" for a column that is left out
    first_row: int
    padded: bool  # a space follows each separator


def _spreadsheet_rows(
    stream: TextIO, origin: str, file_columns: Collection[str], limits: Limits
) -> Iterator[dict[str, str]]:
    """Yield each row by column name. A row that cannot be told from its neighbours is an error, never a guess."""
    with _long_cells(origin, limits):
        head = list(islice(stream, _HEAD_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        tried = [_try_layout(head, s, file_columns) for s in (declared[1] if declared else _SEPARATORS)]
        if not any(tried):
            raise ConfigError(
                f"{origin} has no column of file names. Name one {listed(list(file_columns)[:3])} or set image_key, "
                "and separate the columns with commas, semicolons, tabs or bars."
            )
        layout = max(filter(None, tried), key=lambda pair: pair[0])[1]
        names = Counter(column_name(name) for name in layout.columns if name)
        if twice := sorted(name for name, count in names.items() if count > 1):
            raise ConfigError(f"{origin} has two columns named {twice[0]!r}. Rename one.")
        literal_quotes = layout.separator == "\t" and not _is_quoted_properly(stream, layout, origin)
        yield from _rows(stream, layout, origin, literal_quotes=literal_quotes)


@contextmanager
def _long_cells(origin: str, limits: Limits) -> Iterator[None]:
    before = csv.field_size_limit(int(limits.max_row_mb * MIB))
    try:
        yield
    except csv.Error:
        raise long_row(f"{origin} has a quoted cell, or a quotation mark that is never closed, which", limits) from None
    finally:
        csv.field_size_limit(before)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _try_layout(
    head: list[str], separator: str, file_columns: Collection[str]
) -> tuple[tuple[int, ...], _Layout] | None:
    """Find the header under one separator, and score how well it fits."""
    if any(line.count(separator) > _MOST_COLUMNS for line in head[:1]):
        return None
    try:
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return None
    first_data = next((n for n, row in enumerate(rows) if any(is_media(cell.strip()) for cell in row)), None)
    named = [n for n, row in enumerate(rows[:first_data]) if any(column_name(cell) in file_columns for cell in row)]
    above = [n for n, row in enumerate(rows[:first_data]) if _filled(row)]
    if named:
        header = max(named, key=lambda n: (_filled(rows[n]), n if first_data is not None else -n))
    elif first_data is None:
        header = next((n for n in above if _filled(rows[n]) > 1), -1)
        if header < 0:
            return None
    elif above and _filled(rows[above[-1]]) >= min(2, _filled(rows[first_data])):
        header = above[-1]
    else:
        width = max(place + 1 for row in rows[first_data:] for place, cell in enumerate(row) if cell.strip())
        columns = [f"column {place + 1}" for place in range(min(width, max(2, len(rows[first_data]))))]
        return (0, 1, len(columns)), _Layout(separator, columns, first_data, padded=False)
    columns = [cell.strip() for cell in rows[header]]
    raw = next(islice(csv.reader(head, delimiter=separator), header, None), [])
    padded = len(raw) > 1 and all(cell.startswith(" ") for cell in raw[1:])
    return (bool(named), first_data is not None, _filled(columns)), _Layout(separator, columns, header + 1, padded)


def _is_quoted_properly(stream: TextIO, layout: _Layout, origin: str) -> bool:
    """Say whether the whole table parses with quoting. Many programs write tab-separated text with none at all."""
    try:
        for _ in _rows(stream, layout, origin, literal_quotes=False):
            pass
    except ConfigError:
        return False
    return True


def _rows(stream: TextIO, layout: _Layout, origin: str, *, literal_quotes: bool) -> Iterator[dict[str, str]]:
    stream.seek(0)
    columns, width = layout.columns, len(layout.columns)
    while not columns[width - 1]:
        width -= 1
    reader = csv.reader(
        stream,
        delimiter=layout.separator,
        skipinitialspace=layout.padded,
        strict=True,
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
    )
    swallowed_row = re.compile(rf"[\r\n][^\r\n]*\.({_MEDIA}){re.escape(layout.separator)}\S", re.IGNORECASE)
    line = 0
    try:
        for number, row in enumerate(reader):
            first_line, line = line + 1, reader.line_num
            if number < layout.first_row or not "".join(row).strip() or row == columns:
                continue
            if len(row) > width and _filled(row[width:]):
                raise ConfigError(
                    f"{origin}, line {first_line}: there are more cells than the columns {listed(columns[:width])}. "
                    f"Put text that contains {layout.separator!r} in double quotes."
                )
            if line > first_line and any(swallowed_row.search(cell) for cell in row):
                raise ConfigError(
                    f"{origin}, line {first_line}: a quotation mark opens a cell that swallows the next rows. "
                    'Put the cell in double quotes and write each mark inside it as "".'
                )
            yield {name: cell for name, cell in zip(columns, row, strict=False) if name}
    except csv.Error as error:
        if "field limit" in str(error):
            raise
        raise ConfigError(
            f"{origin}, line {line + 1}: the quotation marks do not pair up ({error}). "
            'Put the cell in double quotes and write each mark inside it as "".'
        ) from None


def _is_spaced_list(first_lines: list[str]) -> bool:
    lines = [line.strip() for line in first_lines if line.strip()]
    rows = lines[1:] if lines and _SPACED_HEADER.fullmatch(lines[0]) else lines
    return bool(rows) and all(_SPACED_LINE.fullmatch(line) for line in rows[:5])


def _spaced_rows(stream: TextIO, origin: str) -> Iterator[dict[str, str]]:
    """Yield lines of a path, a space and a label. The path may hold spaces, since its suffix shows where it ends."""
    columns: Sequence[str] = ("column 1", "column 2")
    is_first = True
    for number, line in enumerate(map(str.strip, stream), start=1):
        if not line:
            continue
        if is_first and (header := _SPACED_HEADER.fullmatch(line)):
            columns = header.groups()
        elif row := _ANY_SPACED_LINE.fullmatch(line):
            yield dict(zip(columns, row.groups(), strict=True))
        else:
            raise ConfigError(f"{origin}, line {number}: {line!r:.80} is not a path, a space and a label. Correct it.")
        is_first = False


def _is_list_of_bare_paths(lines: list[str]) -> bool:
    """Recognise lines like `pie/17`, which have neither a suffix nor a header to show where a CSV's rows begin."""
    lines = [line.strip() for line in lines if line.strip()]
    return bool(lines) and all(_BARE_PATH.fullmatch(line) and not is_media(line) for line in lines)


def _is_list_of_ids(lines: list[str], file_columns: Collection[str]) -> bool:
    """Recognise one id on each line, as in Pascal VOC's ImageSets. An id is told from a header by its digits."""
    lines = [line.strip() for line in lines if line.strip()]
    are_ids = all(_ID.fullmatch(line) and not is_media(line) for line in lines)
    return bool(lines) and are_ids and any(map(str.isdigit, lines[0])) and column_name(lines[0]) not in file_columns
