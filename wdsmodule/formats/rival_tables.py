"""Whether a table that lies among class folders labels their files otherwise."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from typing import BinaryIO

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import (
    CAPTION_KEYS,
    FILE_COLUMNS,
    LABEL_KEYS,
    UNNAMED_TARGET,
    column_name,
    is_media,
    is_named_like_labels,
    path_parts,
    suffix,
)
from wdsmodule.formats.table_index import file_column
from wdsmodule.formats.table_rows import TableRow, read_table
from wdsmodule.sample import Limits

_DESCRIBES_A_FILE = re.compile(
    r"(.*_)?(author|creator|credit|licen[cs]e|source|url|link|width|height|size|hash|md5|sha\d*|date|time|split|index)s?"
)


def relabels(file: BinaryIO, name: str, folders: Collection[str]) -> bool:
    """Credits, captions, a list of classes and a table that repeats the folders do not."""
    try:
        rows = read_table(file, name, FILE_COLUMNS, Limits()).rows
        head = list(islice(rows, 100))
        files = file_column(name, head, ()) if head else ""
        names_files = column_name(files) != "name" and files != "column 1"
        if not head or not (names_files or any(is_media(str(row.get(files))) for row in head)):
            return False
        columns = _possible_labels([column for column in head[0] if column != files], name)
        return bool(columns) and not _repeats_folders(chain(head, rows), files, columns, set(folders))
    except ConfigError:
        return suffix(name) in ("xls", "xlsx")  # which is named like labels, and cannot be read


def _possible_labels(columns: Sequence[str], table_name: str) -> list[str]:
    named = [column for column in columns if column_name(column) in (*LABEL_KEYS, UNNAMED_TARGET)]
    others = [
        column
        for column in columns
        if column_name(column) not in CAPTION_KEYS and not _DESCRIBES_A_FILE.fullmatch(column_name(column))
    ]
    return others if named or len(columns) == 1 or is_named_like_labels(table_name) else []


def _repeats_folders(rows: Iterable[TableRow], files: str, columns: Sequence[str], folders: set[str]) -> bool:
    """Say whether some column has one value for each folder. Beside bare file names, it must hold their names."""
    pairs: dict[str, set[tuple[str, str]]] = {column: set() for column in columns}
    for row in rows:
        parts = path_parts(str(row.get(files)).replace("\\", "/"))[:-1]
        folder = next(filter(folders.__contains__, parts), "")
        for column in list(pairs):
            value = str(row.get(column)).strip()
            pairs[column].add((folder or value, value))
            if (folder or value) not in folders or len(pairs[column]) > len(folders):
                del pairs[column]
        if not pairs:
            return False
    return any(len(seen) == len(dict(seen)) == len({value for _, value in seen}) for seen in pairs.values())
