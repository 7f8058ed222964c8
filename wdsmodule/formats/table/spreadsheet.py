"""Rows of a CSV or TSV file, as spreadsheets and people save them, and of Caffe's lists of a path and a label."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES, column_name, is_media

_SEPARATORS = ",\t;|"
_HEAD_LINES = 200
_MEDIA = "|".join(sorted(IMAGE_SUFFIXES | ARRAY_SUFFIXES))
_SPACED_LINE = re.compile(rf'([^"\t,;|]+?\.(?:{_MEDIA})) +([^\s,;|][^\t]*)', re.IGNORECASE)
_ANY_SPACED_LINE = re.compile(rf"(.+?\.(?:{_MEDIA}))\s+(.+)", re.IGNORECASE)  # once the first lines have settled it
_SPACED_HEADER = re.compile(r"([A-Za-z_]+) +([A-Za-z_]+)")


@dataclass(frozen=True)
class _Layout:
    separator: str
    columns: list[str]  # "" for one that is left out
    first_row: int
    padded: bool  # a space follows each separator


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(1 << 28)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _try_layout(
    head: list[str], separator: str, file_columns: Collection[str]
) -> tuple[tuple[int, ...], _Layout] | None:
    """Find the header under one separator, and score how well it fits."""
    try:
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return None
    data = next((n for n, row in enumerate(rows) if any(is_media(cell.strip()) for cell in row)), None)
    named = [n for n, row in enumerate(rows[:data]) if any(column_name(cell) in file_columns for cell in row)]
    above = [n for n, row in enumerate(rows[:data]) if _filled(row)]
    if named:
        header = max(named, key=lambda n: (_filled(rows[n]), n if data is not None else -n))
    elif data is None:
        header = next((n for n in above if _filled(rows[n]) > 1), -1)
        if header < 0:
            return None
    elif above and _filled(rows[above[-1]]) >= min(2, _filled(rows[data])):
        header = above[-1]
    else:
        width = max(place + 1 for row in rows[data:] for place, cell in enumerate(row) if cell.strip())
        columns = [f"column {place + 1}" for place in range(min(width, max(2, len(rows[data]))))]
        return (0, 1, len(columns)), _Layout(separator, columns, data, padded=False)
    columns = [cell.strip() for cell in rows[header]]
    raw = next(islice(csv.reader(head, delimiter=separator), header, None), [])
    padded = len(raw) > 1 and all(cell.startswith(" ") for cell in raw[1:])
    return (bool(named), data is not None, _filled(columns)), _Layout(separator, columns, header + 1, padded)


def spreadsheet_rows(stream: TextIO, origin: str, file_columns: Collection[str]) -> Iterator[dict[str, str]]:
    """Yield each row by column name. A row that cannot be told from its neighbours is an error, never a guess."""
    with _long_cells():
        head = list(islice(stream, _HEAD_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
        tried = [_try_layout(head, s, file_columns) for s in (declared[1] if declared else _SEPARATORS)]
        if not any(tried):
            raise ConfigError(
                f"{origin} has no column of file names. Name one {listed(list(file_columns)[:3])} or set image_key, "
                "and separate the columns with commas, semicolons, tabs or bars."
            )
        layout = max(filter(None, tried), key=lambda pair: pair[0])[1]
        names = [column_name(name) for name in layout.columns if name]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ConfigError(f"{origin} has two columns named {twice[0]!r}. Rename one.")
        literal_quotes = layout.separator == "\t" and not _is_quoted_properly(stream, layout, origin)
        yield from _rows(stream, layout, origin, literal_quotes=literal_quotes)


def _is_quoted_properly(stream: TextIO, layout: _Layout, origin: str) -> bool:
    """Many programs write tab-separated text with no quoting at all."""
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
        raise ConfigError(
            f"{origin}, line {line + 1}: the quotation marks do not pair up ({error}). "
            'Put the cell in double quotes and write each mark inside it as "".'
        ) from None


def is_spaced_list(first_lines: list[str]) -> bool:
    lines = [line.strip() for line in first_lines if line.strip()]
    rows = lines[1:] if lines and _SPACED_HEADER.fullmatch(lines[0]) else lines
    return bool(rows) and all(_SPACED_LINE.fullmatch(line) for line in rows[:5])


def spaced_rows(stream: TextIO, origin: str) -> Iterator[dict[str, str]]:
    """A path may have spaces of its own, since its suffix shows where it ends."""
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
