"""SampleWriter's output as a table."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wdsmodule.formats.arrow_footer import import_pyarrow
from wdsmodule.formats.names import STORED_TARGET
from wdsmodule.formats.written import WRITING, provenance_file
from wdsmodule.ids import starts_of
from wdsmodule.storage import open_files
from wdsmodule.text import never_a_formula
from wdsmodule.writing.outputs import SINGLE_PRECISION, Values, as_json
from wdsmodule.writing.parts import PartFile
from wdsmodule.writing.store import Origin, Prediction
from wdsmodule.writing.workspace import Workspace

TABLE_SUFFIXES = (".csv", ".jsonl", ".parquet")
_CLASS_OUTPUT = re.compile(r"(.*_)?(pred|predicted|prediction|label|class|top\d*)s?")
_ROWS_PER_GROUP = 10_000


class TableStore:
    """Its parts are JSON Lines, which are put in the data's order at the end."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.workspace = Workspace(out.with_name(f".{out.name}{WRITING}"))

    def earlier_output(self) -> list[Path]:
        return [self.out] if os.path.lexists(self.out) else []

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        row: Values = {"key": entry.key}
        for name, value in entry.values.items():
            row[name] = as_json(value)
            if origin.classes and _CLASS_OUTPUT.fullmatch(name) and f"{name}_name" not in entry.values:
                row |= _class_names(f"{name}_name", row[name], origin.classes)
        if entry.target is not None and (shown := origin.target.shown(entry.target)):
            row[STORED_TARGET] = shown
        return json.dumps(row).encode() + b"\n"

    def rows_in(self, content: bytes) -> list[bytes]:
        return content.splitlines(keepends=True)

    def decoded(self, row: bytes) -> Values:
        return json.loads(row)

    def files(self, parts: list[PartFile], origin: Origin) -> dict[Path, Path]:
        columns = list({name: None for row in _rows_in_order(parts) for name in row})
        single = {name for part in parts for entry in part.entries for name in entry.about.get(SINGLE_PRECISION, ())}
        writers: dict[str, Callable[..., None]] = {
            ".csv": _write_csv,
            ".jsonl": _write_json_lines,
            ".parquet": partial(_write_parquet, single_precision=single),
        }
        table, provenance = self.workspace.new_file(".table"), self.workspace.new_file(".json")
        try:
            with open(table, "xb") as file:
                writers[self.out.suffix.lower()](file, columns, partial(_rows_in_order, parts))
        except OSError:
            table.unlink(missing_ok=True)  # or each try would leave the disk fuller
            raise
        finally:
            open_files.close_all()
        provenance.write_text(json.dumps({"bytes": table.stat().st_size, "made_from": origin.provenance}))
        return {provenance_file(self.out): provenance, self.out: table}


def _class_names(column: str, value: Any, classes: Sequence[str]) -> Values:
    labels = value if isinstance(value, list) else [value]
    if not all(type(label) is int and 0 <= label < len(classes) for label in labels):
        return {}
    return {column: [classes[label] for label in labels] if isinstance(value, list) else classes[value]}


def _rows_in_order(parts: list[PartFile]) -> Iterator[Values]:
    places = []  # each sample's id, part, offset and length
    for number, part in enumerate(parts):
        with open(part.path, "rb") as file:
            lengths = [len(line) for line in islice(file, part.count)]
        places.append(np.column_stack([part.ids, np.full(len(lengths), number), starts_of(lengths)[:-1], lengths]))
    all_places = np.concatenate(places)
    for _, number, offset, length in all_places[all_places[:, 0].argsort()]:
        yield json.loads(open_files.open_file(str(parts[number].path)).read_at(length, offset))


TableRows = Callable[[], Iterator[Values]]


def _write_json_lines(file: BinaryIO, columns: list[str], rows: TableRows) -> None:
    file.writelines(json.dumps(row).encode() + b"\n" for row in rows())


def _write_csv(file: BinaryIO, columns: list[str], rows: TableRows) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, (list, dict)) else never_a_formula(value)

    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        table = csv.DictWriter(text, columns)
        table.writeheader()
        table.writerows({name: cell(value) for name, value in row.items()} for row in rows())


def _write_parquet(file: BinaryIO, columns: list[str], rows: TableRows, single_precision: Collection[str]) -> None:
    pyarrow = import_pyarrow("A Parquet table")

    def groups() -> Iterator[Any]:
        remaining = rows()
        while group := list(islice(remaining, _ROWS_PER_GROUP)):
            yield pyarrow.table({name: [row.get(name) for row in group] for name in columns})

    def narrowed(kind: Any) -> Any:
        if pyarrow.types.is_list(kind):
            return pyarrow.list_(narrowed(kind.value_type))
        return pyarrow.float32() if pyarrow.types.is_floating(kind) else kind

    found = pyarrow.unify_schemas([group.schema for group in groups()], promote_options="permissive")
    schema = pyarrow.schema(own.with_type(narrowed(own.type)) if own.name in single_precision else own for own in found)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in groups():
            writer.write_table(group.cast(schema))
