"""Lists whose lines are a path, a space and a label, as Caffe's were."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES

_MEDIA = "|".join(sorted(IMAGE_SUFFIXES | ARRAY_SUFFIXES))
_LINE = re.compile(rf'([^"\t,;|]+?\.(?:{_MEDIA})) +([^\s,;|][^\t]*)', re.IGNORECASE)
_ANY_LINE = re.compile(rf"(.+?\.(?:{_MEDIA}))\s+(.+)", re.IGNORECASE)  # once the first lines have settled it
_HEADER = re.compile(r"([A-Za-z_]+) +([A-Za-z_]+)")


def is_spaced_list(first_lines: list[str]) -> bool:
    lines = [line.strip() for line in first_lines if line.strip()]
    rows = lines[1:] if lines and _HEADER.fullmatch(lines[0]) else lines
    return bool(rows) and all(_LINE.fullmatch(line) for line in rows[:5])


def spaced_rows(stream: TextIO, origin: str) -> Iterator[dict[str, str]]:
    """A path may have spaces of its own, since its suffix shows where it ends."""
    columns: Sequence[str] = ("column 1", "column 2")
    is_first = True
    for number, line in enumerate(map(str.strip, stream), start=1):
        if not line:
            continue
        if is_first and (header := _HEADER.fullmatch(line)):
            columns = header.groups()
        elif row := _ANY_LINE.fullmatch(line):
            yield dict(zip(columns, row.groups(), strict=True))
        else:
            raise ConfigError(f"{origin}, line {number}: {line!r:.80} is not a path, a space and a label. Correct it.")
        is_first = False
