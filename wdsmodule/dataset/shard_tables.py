"""The Parquet table that img2dataset writes beside each shard, with the values of each sample's JSON."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from wdsmodule.formats.names import column_name
from wdsmodule.storage.fetch import read_file_if_there
from wdsmodule.storage.location import File
from wdsmodule.storage.service import Access

_STATUS, _STORED = "status", "success"  # the other rows are downloads that failed


def _as_float32(value: Any) -> Any:
    return float(np.float32(value)) if isinstance(value, float) else value


@dataclass(frozen=True)
class InTable:
    """How a scan's value follows from a row."""

    paths: tuple[str, ...]  # in the JSON; each begins with the name of a column
    value: Callable[[dict[str, Any]], Any]
    may_be_null: bool = True
    stored_as: Callable[[Any], Any] = _as_float32  # what a table may rightly say in the place of a true value

    def columns_among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(column_name(path).startswith(column_name(name)) for path in self.paths)]


def can_read_tables() -> bool:
    return find_spec("pyarrow") is not None


def values_from_table(
    shard: File, samples: int, wanted: Sequence[InTable | None], access: Access
) -> list[list[Any] | None]:
    """Return the values of each scan that the table can serve."""
    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet

    none: list[list[Any] | None] = [None] * len(wanted)
    location = shard.location
    content = read_file_if_there(location.parent.child(location.name.partition(".")[0] + ".parquet"), access)
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content or b""))
        names = file.schema_arrow.names
        columns = [scan.columns_among(names) if scan else [] for scan in wanted]
        table = file.read([name for name in names if name == _STATUS or any(name in each for each in columns)], False)
        if _STATUS in names:
            table = table.filter(pyarrow.compute.field(_STATUS) == _STORED)
    except (pyarrow.ArrowException, OSError):
        return none
    if len(table) != samples:
        return none
    return [
        _values(scan, table.select(each)) if scan and each else None for scan, each in zip(wanted, columns, strict=True)
    ]


def _values(scan: InTable, table: Any) -> list[Any] | None:
    values = list(map(scan.value, table.to_pylist()))
    return values if scan.may_be_null or None not in values else None
