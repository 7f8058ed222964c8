"""A table with a column of file names as a source. A sample's fields are its file and, as `json`, its row."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

from wdsmodule.errors import ConfigError, SampleError, listed, warn
from wdsmodule.formats.names import (
    CAPTION_KEYS,
    FILE_COLUMNS,
    LABEL_KEYS,
    UNNAMED_TARGET,
    column_name,
    is_media,
    suffix,
)
from wdsmodule.formats.source import Contents, Fingerprints, ReadOptions, Source, Storage, Wanted, everything
from wdsmodule.formats.table.implied_labels import implied_labels
from wdsmodule.formats.table.rows import TableRow, read_table
from wdsmodule.formats.volumes.choosing import volume_of
from wdsmodule.formats.volumes.volume import as_spelt_on
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.file import File
from wdsmodule.storage.location import local_path
from wdsmodule.storage.records import Rows
from wdsmodule.storage.text import LEGACY_NOTE

_TABLE_VERSION = 1
_NAMED_COLUMNS = (*LABEL_KEYS, *CAPTION_KEYS, "id", "index", "idx", "unnamed:_0", "split")
_GUESSED_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".webp", ".JPG", ".PNG", ".tif", ".npy")
_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"


def _file_column(path: str, rows: list[TableRow], asked: Sequence[str]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    by_name = {column_name(name): name for name in columns}
    if asked:
        choices = [by_name[name] for name in asked if name in by_name][:1]
    elif "file_name" in by_name:
        choices = [by_name["file_name"]]
    else:
        known = [name for name in columns if column_name(name) in FILE_COLUMNS]
        filled = _naming_files(columns, rows)
        first_of_two = columns[:1] if len(columns) == 2 else []
        choices = [name for name in known if name in filled] or known or filled or first_of_two
        if len(filled) == 1 and not set(known) & set(filled) and column_name(filled[0]) not in CAPTION_KEYS:
            choices = filled
    if len(choices) != 1:
        finding = f"several columns of file names, {listed(choices)}" if choices else "no column of file names"
        finding = f"no column {asked[0]!r}" if asked else finding
        offered = choices or _naming_files(columns, rows) or columns
        raise ConfigError(f"{path} has {finding}. Set image_key to one of {listed(offered)}.")
    return choices[0]


def _naming_files(columns: list[str], rows: list[TableRow]) -> list[str]:
    return [name for name in columns if 2 * sum(is_media(str(row.get(name)).strip()) for row in rows) > len(rows)]


def _cell(row: TableRow, column: str) -> Any:
    """The rows of JSON Lines may each spell a name in their own way."""
    if column in row:
        return row[column]
    return next((value for name, value in row.items() if column_name(name) == column_name(column)), None)


def _rows(file: BinaryIO, path: str, image_key: str | None) -> Rows:
    """One record per row: the file's name, a NUL, and the row as JSON."""
    asked = [column_name(name) for name in image_key.split(";")] if image_key else []
    table = read_table(file, path, asked or FILE_COLUMNS)
    rows = table.rows
    head = list(islice(rows, 100))
    if not head:
        raise ConfigError(f"{path} has no rows. It needs a column of file names and one row per sample.")
    column = _file_column(path, head, asked)
    others = list(dict.fromkeys(name for row in head for name in row if name != column))
    kaggle = others == ["PredictionString"]
    unnamed = others[0] if len(others) == 1 and column_name(others[0]) not in _NAMED_COLUMNS else None
    split_column, splits = next((name for name in others if column_name(name) == "split"), None), set[str]()
    encode = json.JSONEncoder(default=str, separators=(",", ":")).encode
    for row in chain(head, rows):
        if unnamed is not None and unnamed in row:
            row[UNNAMED_TARGET] = str(row[unnamed]).partition(" ")[0] if kaggle else row[unnamed]
        if split_column is not None and len(splits) < 2:
            splits.add(str(row.get(split_column)))
        name = _cell(row, column)
        name = "" if name is None else str(name).strip().replace("\0", "")
        yield name.encode(errors="backslashreplace") + b"\0" + encode(row).encode()
    return {"legacy": table.has_legacy_encoding, "kaggle": kaggle, "column": column, "splits": len(splits) > 1}


def _image_root(table: str, options: ReadOptions, split: str | None, *, is_kaggle: bool) -> str:
    given = options.reading.image_root_for(split)
    if given is not None:
        return local_path(os.fspath(given))
    beside = os.path.dirname(table)
    kaggle_val = f"{beside}/{_KAGGLE_IMAGES}/val"
    return kaggle_val if is_kaggle and volume_of(table, options).is_directory(kaggle_val) else beside


class TableSource(Source):
    def __init__(self, file: File, options: ReadOptions, classes: Sequence[str] | None, split: str | None) -> None:
        self.origin = file.location.url
        self._options = options
        self._key = digest_of("table", _TABLE_VERSION, file.identity, options.reading.image_key)
        self._table = options.cache.get(
            self._key, self._build, slot=digest_of("latest table", self.origin, options.reading.image_key)
        )
        records = self._table.records
        if records.about["legacy"]:
            warn(f"{self.origin}: {LEGACY_NOTE}")
        self.storage = Storage("table")
        self._root = _image_root(self.origin, options, split, is_kaggle=records.about["kaggle"])
        self._volume = volume_of(self._root, options)
        self._implied = None
        if options.reading.folders_may_be_classes and split != "predict":
            head = [json.loads(row) for _, row in self._entries(np.arange(min(records.count, 100)))]
            self._implied = implied_labels(head, records.about["column"], self.origin)
        self.contents = Contents(
            classes=classes if self._implied is None else self._implied.classes,
            tabular=True,
            has_split_column=records.about["splits"],
            file_root=self._root,
        )
        self.block_sizes = np.array([records.count], np.int64)
        self.fingerprints = Fingerprints.of_content(records.digest)
        names = [name for name, _ in self._entries(np.linspace(0, records.count - 1, 32).astype(np.int64))]
        if not any(name and self._volume.is_file(self._find(name)) for name in names):
            raise ConfigError(
                f"{self.origin} names files such as {names[0]!r} that are not in {self._root}. "
                "Set image_root to the directory that the names start from."
            )
        header = records.about["column"]
        is_guessed = column_name(header) not in FILE_COLUMNS and not options.reading.image_key
        if is_guessed and self._volume.is_file(self._find(header)):
            raise ConfigError(
                f"{self.origin} begins with {header!r}, which is one of its files and not the name of a column. "
                "Add a header row, such as file,label."
            )

    def _build(self) -> Rows:
        try:
            file = volume_of(self.origin, self._options).open(self.origin, self._options.limits)
        except OSError as error:
            raise ConfigError(f"{self.origin} cannot be read: {error.strerror}. Check its permissions.") from None
        with file:
            return (yield from _rows(file, self.origin, self._options.reading.image_key))

    def _entries(self, ids: Ids) -> Iterator[tuple[str, bytes]]:
        for record in self._table.read(ids.tolist(), self._build, self.origin):
            name, _, row = record.partition(b"\0")
            yield name.decode(), row

    def _find(self, name: str) -> str:
        """Return the file that a cell means, which may be a Windows path or lack its suffix."""
        plain = as_spelt_on(self._volume, self._root, name)
        if is_media(name) and "\\" not in name and ":" not in name:
            return plain
        parts = name.replace("\\", "/").split("/")
        from_another_machine = re.match(r"[A-Za-z]:[\\/]|\\\\", name)
        tails = ["/".join(parts[start:]) for start in range(len(parts) if from_another_machine else 1)]
        paths = [plain, *(as_spelt_on(self._volume, self._root, tail) for tail in tails)]
        endings = ("",) if is_media(name) else ("", *_GUESSED_SUFFIXES)
        return next((path + end for path in paths for end in endings if self._volume.is_file(path + end)), plain)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        samples: list[Sample | BadSample] = []
        for number, (name, row) in zip(ids.tolist(), self._entries(ids), strict=True):
            try:
                if not name:
                    raise SampleError("names no file")
                path = self._find(name)
                field = suffix(path) if is_media(path) else "img"
                fields = {field: self._volume.read(path, wanted(field), self._options.limits), "json": row}
                if self._implied is not None:
                    fields["cls"] = self._implied.label(json.loads(row)).encode()
                samples.append(Sample(self.origin, name, fields))
            except SampleError as error:
                samples.append(BadSample(self.origin, name or f"row {number + 1}", str(error)))
        return samples

    def revision(self, *, of_images: bool = False) -> str:
        key = digest_of(self._key, self._root)
        if not of_images:
            return key
        paths = (self._find(name) for ids in chunks(0, len(self), 4096) for name, _ in self._entries(ids))
        return self._options.cache.answers.for_this_start(key, lambda _: digest_of(key, self._volume.digest(paths)))
