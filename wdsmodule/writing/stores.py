"""The two forms of SampleWriter's output: shards, and a table."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.arrow.columns import import_pyarrow
from wdsmodule.formats.names import STORED_TARGET, is_hidden
from wdsmodule.formats.sidecars import MANIFEST, directory_sidecar, write_manifest
from wdsmodule.formats.tar.headers import BLOCK
from wdsmodule.formats.written import WRITING, member_key
from wdsmodule.hashing import digest_of
from wdsmodule.ids import starts_of
from wdsmodule.kinds.targets import Target
from wdsmodule.storage.location import literal
from wdsmodule.storage.open_files import open_file
from wdsmodule.storage.services.service import Access
from wdsmodule.storage.sharing import published
from wdsmodule.text import never_a_formula
from wdsmodule.writing.outputs import Values
from wdsmodule.writing.parts import PartFile, Workspace

_SHARD_NAME = "shard-{:06d}.tar"
_END_OF_TAR = bytes(2 * BLOCK)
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
    workspace: Workspace

    def earlier_output(self) -> list[Path]:
        """Return the files that finishing would replace. Raise if they are not SampleWriter's to replace."""

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        """`repeat` counts the earlier samples of the same key in the part."""

    def finish(self, parts: list[PartFile], origin: Origin) -> None: ...


def store_at(out: Path) -> Store:
    return TableStore(out) if out.suffix.lower() in (".csv", ".jsonl", ".parquet") else ShardStore(out)


class ShardStore:
    def __init__(self, out: Path) -> None:
        self._out = out
        self.workspace = Workspace(out / WRITING)

    def earlier_output(self) -> list[Path]:
        out = self._out
        if out.is_file():
            raise ConfigError(f"{out} is a file. Give a directory, or a name that ends in .csv, .jsonl or .parquet.")
        present = [path for path in out.glob("*") if not is_hidden(path.name)]
        listing = directory_sidecar(literal(str(out)), Access())
        ours = {MANIFEST, *listing.counts} if listing.made_from else set()
        if self.workspace.directory.exists():  # it was killed while it put its shards in place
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
                np.save(buffer := io.BytesIO(), value, allow_pickle=False)
                fields[f"{name}.npy"] = buffer.getvalue()
            else:
                plain[name] = _as_json(value)
        fields["json"] = json.dumps(plain).encode()
        key = member_key(entry.key, repeat)
        return b"".join(_member(f"{key}.{name}", data) for name, data in fields.items())

    def finish(self, parts: list[PartFile], origin: Origin) -> None:
        """Each step can be repeated after a kill, and the workspace, which blocks reading, goes last."""
        for path in self.earlier_output():
            path.unlink()
        shards = []
        for number, part in enumerate(parts):
            with open(part.path, "r+b") as file:
                file.truncate(part.size)
                file.seek(part.size)
                file.write(_END_OF_TAR)
            name = _SHARD_NAME.format(number)
            _link_or_copy(part.path, self._out / name)
            shards.append([name, len(part.ids), part.size + len(_END_OF_TAR), digest_of(part.journal.read_text())])
        write_manifest(self._out / MANIFEST, shards, origin.classes, made_from=origin.provenance)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)


def _member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size, header.mode = len(data), 0o444
    return header.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % BLOCK)


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


class TableStore:
    """Its parts are JSON Lines, which are put in the data's order at the end."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self.workspace = Workspace(out.with_name(f".{out.name}{WRITING}"))

    def earlier_output(self) -> list[Path]:
        return [self._out] if os.path.lexists(self._out) else []

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        row: Values = {"key": entry.key}
        for name, value in entry.values.items():
            row[name] = _as_json(value)
            if origin.classes and _CLASS_OUTPUT.fullmatch(name) and f"{name}_name" not in entry.values:
                row |= _class_names(f"{name}_name", row[name], origin.classes)
        if entry.target is not None and (shown := origin.target.shown(entry.target)):
            row[STORED_TARGET] = shown
        return json.dumps(row).encode() + b"\n"

    def finish(self, parts: list[PartFile], origin: Origin) -> None:
        columns = list({name: None for row in _rows_in_order(parts) for name in row})
        write = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}[self._out.suffix.lower()]
        with published(self._out) as file:
            write(file, columns, partial(_rows_in_order, parts))


def _class_names(column: str, value: Any, classes: Sequence[str]) -> Values:
    labels = value if isinstance(value, list) else [value]
    if not all(type(label) is int and 0 <= label < len(classes) for label in labels):
        return {}
    return {column: [classes[label] for label in labels] if isinstance(value, list) else classes[value]}


def _rows_in_order(parts: list[PartFile]) -> Iterator[Values]:
    places = []  # each sample's id, part, offset and length
    for number, part in enumerate(parts):
        with open(part.path, "rb") as file:
            lengths = [len(line) for line in islice(file, len(part.ids))]
        places.append(np.column_stack([part.ids, np.full(len(lengths), number), starts_of(lengths)[:-1], lengths]))
    all_places = np.concatenate(places)
    for _, number, offset, length in all_places[all_places[:, 0].argsort()]:
        yield json.loads(open_file(str(parts[number].path)).read_at(length, offset))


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


def _write_parquet(file: BinaryIO, columns: list[str], rows: TableRows) -> None:
    pyarrow = import_pyarrow("A Parquet table")

    def groups() -> Iterator[Any]:
        remaining = rows()
        while group := list(islice(remaining, _ROWS_PER_GROUP)):
            yield pyarrow.table({name: [row.get(name) for row in group] for name in columns})

    schema = pyarrow.unify_schemas([group.schema for group in groups()], promote_options="permissive")
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in groups():
            writer.write_table(group.cast(schema))
