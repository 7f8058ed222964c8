"""Labels that a table holds without a column named so."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass

from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import LABEL_KEYS, UNNAMED_TARGET, column_name
from wdsmodule.formats.table.json_documents import TableRow

_ZERO_OR_ONE = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_NUMBER = re.compile(r"[-+]?[\d.]+")


def _flag(cell: object) -> int | None:
    return _ZERO_OR_ONE.get(str(cell).strip().lower())


@dataclass(frozen=True)
class OneHot:
    """A column of zeros and ones for each class."""

    classes: list[str]

    def label(self, row: TableRow) -> str:
        marked = [name for name in self.classes if _flag(row.get(name))]
        if len(marked) != 1:
            raise SampleError(
                f"has {len(marked)} ones in its one-hot columns. For several, set target_type='multilabel'"
            )
        return str(self.classes.index(marked[0]))


@dataclass(frozen=True)
class NameColumn:
    """In a list without a header, the one column of text beside the file and some numbers, such as a box."""

    column: str
    classes = None

    def label(self, row: TableRow) -> str:
        return str(row.get(self.column, ""))


@dataclass(frozen=True)
class FolderOfFile:
    """In a list of nothing but paths, the folder that each file lies in."""

    column: str
    classes = None

    def label(self, row: TableRow) -> str:
        return posixpath.basename(posixpath.dirname(str(row.get(self.column, "")).replace("\\", "/")))


def implied_labels(head: list[TableRow], file_column: str, origin: str) -> OneHot | NameColumn | FolderOfFile | None:
    others = list(dict.fromkeys(name for row in head for name in row if name != file_column))
    if not others:
        by_folder = FolderOfFile(file_column)
        return by_folder if all(map(by_folder.label, head)) else None
    if any(column_name(name) in (*LABEL_KEYS, UNNAMED_TARGET) for name in others):
        return None
    flags = [name for name in others if all(_flag(row.get(name)) is not None for row in head)]
    if len(flags) > 1 and len(flags) >= len(others) - 1:
        ones = [sum(_flag(row[name]) or 0 for name in flags) for row in head]
        if ones.count(1) >= 0.9 * len(ones) and max(ones) == 1:
            return OneHot(flags)
        if max(ones) > 1:
            raise ConfigError(
                f"{origin} marks several labels in a row, so its columns are not one-hot. "
                f"Set target_type='multilabel' and target_key={flags}."
            )
    has_no_header = all(name.startswith("column ") for name in others)
    words = [name for name in others if not all(_NUMBER.fullmatch(str(row.get(name, "")).strip()) for row in head)]
    return NameColumn(words[0]) if has_no_header and len(words) == 1 else None
