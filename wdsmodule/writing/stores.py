"""The two forms of SampleWriter's output: shards and a table."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.arrow_footer import import_pyarrow
from wdsmodule.formats.names import STORED_TARGET, is_hidden
from wdsmodule.formats.written import WRITING, key_of_member, member_key, provenance_file
from wdsmodule.hashing import digest_of
from wdsmodule.ids import starts_of
from wdsmodule.kinds.targets import Target
from wdsmodule.storage import open_files
from wdsmodule.text import never_a_formula
from wdsmodule.writing.outputs import SINGLE_PRECISION, Values, as_json
from wdsmodule.writing.tars import END_OF_TAR, Shard, files_of_shards, listed_as_ours, member
from wdsmodule.writing.workspace import PartFile, Workspace

_PATTERN = "shard-%06d.tar"

TABLE_SUFFIXES = (".csv", ".jsonl", ".parquet")
_CLASS_OUTPUT = re.compile(r"(.*_)?(pred|predicted|prediction|label|class|top\d*)s?")
_ROWS_PER_GROUP = 10_000


@dataclass(frozen=True)
class Prediction:
    """One sample to store."""

    id: int
    key: str
    target: Any  # as it is decoded, or None
    values: Values


@dataclass(frozen=True)
class Origin:
    """What is known of the data that was predicted on."""

    target: Target
    classes: Sequence[str] | None
    provenance: list[dict[str, Any]]


class Store(Protocol):
    out: Path
    workspace: Workspace

    def earlier_output(self) -> list[Path]:
        """Return the files that finishing would replace. Raise if they are not SampleWriter's to replace."""

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        """Return one sample's row. `repeat` counts the earlier samples of the same key in the part."""

    def rows_in(self, content: bytes) -> list[bytes]:
        """Split the bytes of one journal entry into the rows that `encoded` gave."""

    def decoded(self, row: bytes) -> Values: ...

    def files(self, parts: list[PartFile], origin: Origin) -> dict[Path, Path]:
        """Make the output's files in the workspace, and return the source of each. No sample is in two parts."""


class ShardStore:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.workspace = Workspace(out / WRITING)

    def earlier_output(self) -> list[Path]:
        out = self.out
        if out.is_file():
            raise ConfigError(f"{out} is a file. Give a directory, or a name that ends in .csv, .jsonl or .parquet.")
        present = [path for path in out.glob("*") if not is_hidden(path.name)]
        ours = listed_as_ours(out, present, by_sample_writer=True)
        if plan := self.workspace.plan():
            ours |= {*plan.removals, *(target for _, target, _ in plan.moves)}
        elif self.workspace.job() is not None and not self.workspace.run():  # release 0.2 placed shards with no plan
            ours |= {path.name for path in present if re.fullmatch(r"shard-\d{6}\.tar", path.name)}
        if foreign := sorted(path.name for path in present if path.name not in ours):
            raise ConfigError(
                f"{out} already holds {listed(foreign, 3)}, which SampleWriter did not write. "
                "Choose an empty directory."
            )
        return present

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        values, fields = dict(entry.values), {}
        if entry.target is not None:
            fields = origin.target.encode(entry.target)
            if not fields:
                values[STORED_TARGET] = origin.target.kept(entry.target)
        plain = {}
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.ndim:
                buffer = io.BytesIO()
                np.save(buffer, value, allow_pickle=False)
                fields[f"{name}.npy"] = buffer.getvalue()
            else:
                plain[name] = as_json(value)
        fields["json"] = json.dumps(plain).encode()
        key = member_key(entry.key, repeat)
        return b"".join(piece for name, data in fields.items() for piece in member(f"{key}.{name}", data))

    def rows_in(self, content: bytes) -> list[bytes]:
        with _opened(content) as tar:
            starts = {header.name.partition(".")[0]: header.offset for header in reversed(tar.getmembers())}
        return [content[start:end] for start, end in pairwise([*sorted(starts.values()), len(content)])]

    def decoded(self, row: bytes) -> Values:
        values: Values = {}
        with _opened(row) as tar:
            for header in tar:
                key, _, field = header.name.partition(".")
                data = row[header.offset_data :][: header.size]
                if field == "json":
                    values |= {"key": key_of_member(key), **json.loads(data)}
                elif field.endswith(".npy"):
                    values[field.removesuffix(".npy")] = np.load(io.BytesIO(data), allow_pickle=False)
                else:
                    values[field] = data
        return values

    def files(self, parts: list[PartFile], origin: Origin) -> dict[Path, Path]:
        shards = [
            Shard(part.path, part.count, part.size, digest_of([entry.checksum for entry in part.entries]))
            for part in parts
        ]
        return files_of_shards(
            self.workspace, self.out, _PATTERN, shards, classes=origin.classes, made_from=origin.provenance
        )


def _opened(members: bytes) -> tarfile.TarFile:
    return tarfile.open(fileobj=io.BytesIO(members + END_OF_TAR), mode="r:")


class TableStore:
    """One table file. The parts hold JSON Lines, which are put in the data's order at the end."""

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


_TableRows = Callable[[], Iterator[Values]]


def _write_json_lines(file: BinaryIO, columns: list[str], rows: _TableRows) -> None:
    file.writelines(json.dumps(row).encode() + b"\n" for row in rows())


def _write_csv(file: BinaryIO, columns: list[str], rows: _TableRows) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, (list, dict)) else never_a_formula(value)

    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        table = csv.DictWriter(text, columns)
        table.writeheader()
        table.writerows({name: cell(value) for name, value in row.items()} for row in rows())


def _write_parquet(file: BinaryIO, columns: list[str], rows: _TableRows, single_precision: Collection[str]) -> None:
    pyarrow = import_pyarrow("A Parquet table")

    def groups() -> Iterator[Any]:
        remaining = rows()
        while group := list(islice(remaining, _ROWS_PER_GROUP)):
            yield pyarrow.table({name: [row.get(name) for row in group] for name in columns})

    def narrowed(kind: Any) -> Any:
        if pyarrow.types.is_list(kind):
            return pyarrow.list_(narrowed(kind.value_type))
        return pyarrow.float32() if pyarrow.types.is_floating(kind) else kind

    inferred = pyarrow.unify_schemas([group.schema for group in groups()], promote_options="permissive")
    schema = pyarrow.schema(
        column.with_type(narrowed(column.type)) if column.name in single_precision else column for column in inferred
    )
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in groups():
            writer.write_table(group.cast(schema))
