"""A table with a column of file names as a source. A sample's fields are its file and, as `json`, its row."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from wdsmodule.config.keys import drawn_from
from wdsmodule.errors import ConfigError, SampleError, shortened
from wdsmodule.formats.format import Claim, Context, Format
from wdsmodule.formats.identities import file_identities
from wdsmodule.formats.names import (
    ARRAY_SUFFIXES,
    FILE_COLUMNS,
    IMAGE_COLUMN_SUFFIX,
    PICKLE_REMEDY,
    PICKLE_SUFFIXES,
    TABLE_SUFFIXES,
    alternatives,
    column_name,
    is_media,
    suffix,
)
from wdsmodule.formats.source import (
    Contents,
    DeclaredNames,
    Fingerprints,
    ReadOptions,
    Source,
    Storage,
    UnopenedSource,
    Wanted,
    everything,
)
from wdsmodule.formats.table_index import Frame, cell_of, table_records
from wdsmodule.formats.table_rows import OverLimit
from wdsmodule.formats.volume import as_spelt_on, require_local, volume_of
from wdsmodule.formats.written import provenance_file
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import Ids, chunks, in_pieces
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import File, Location, local_path
from wdsmodule.storage.records import Rows
from wdsmodule.text import decode_text, legacy_text_in, without_formula_guard

_BASE64 = re.compile(r"(data:[\w/+-]+;base64,)?[A-Za-z0-9+/=_-]{100,}")
_MAY_BE_A_FILE = re.compile(r"[^\s#,;\[\]{}]+")

_TABLE_VERSION = 4
_GUESSED_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".webp", ".JPG", ".PNG", ".tif", ".npy")
_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"

_SUFFIXES_WHEN_NAMED = TABLE_SUFFIXES | {"txt", "tab", "xlsx", "xls", "json", "lst", "list"}
EDM_TABLE = "dataset.json"


class _TableFile:
    def __init__(self, file: File, options: ReadOptions) -> None:
        self.origin = file.location.url
        self.directory = os.path.dirname(self.origin)
        self.identity = file.identity
        self._options = options

    def open(self) -> BinaryIO:
        try:
            return volume_of(self.origin, self._options).open(self.origin, self._options.limits)
        except OSError as error:
            raise ConfigError(f"{self.origin} cannot be read: {error.strerror}. Check its permissions.") from None


class TableSource(Source):
    def __init__(self, file: _TableFile | Frame, options: ReadOptions) -> None:
        self.origin = file.origin
        self._file = file
        self._options = options
        self._is_joined = options.joined_on is not None
        self._main_field = None if self._is_joined else options.main_field
        self._read_records = partial(
            table_records, main_field=self._main_field, joined_on=options.joined_on, limits=options.limits
        )
        self._key = self.cache_identity = key_of(_TABLE_VERSION, file.identity, self._read_records)
        self._table = options.cache.get(self._key, self._build, slot=key_of(self.origin, self._read_records))
        keys = [*options.file_fields, *drawn_from(options.main_field)]
        self._file_columns = list(dict.fromkeys(name for key in keys for name, path in alternatives(key) if not path))
        records = self._table.records
        if records.about["legacy"]:
            options.doubts.settle([legacy_text_in(self.origin)])
        is_written = records.about["has stored target"] or provenance_file(Path(self.origin)).exists()
        self._guards_formulas = is_written and suffix(self.origin) == "csv"  # as SampleWriter does
        self.storage = Storage("table")
        self._root = _image_root(file.directory, options, is_kaggle=records.about["kaggle"])
        self._volume = volume_of(self._root, options)
        self._has_main_file = not self._is_joined and not records.about["arrays"]
        self._starts_at_root = False  # whether even a name that begins with a slash is relative to the root
        self.contents = Contents(
            file_root=None if records.about["arrays"] else self._root,
            file_column="" if records.about["arrays"] else records.about["column"],
            second_column=records.about["unnamed"],
        )
        self.block_sizes = np.array([records.count], np.int64)
        self.fingerprints = Fingerprints.of_content(records.digest)
        if self._has_main_file:
            self._check_files()

    def _check_files(self) -> None:
        records = self._table.records
        names = [name for name, _ in self._entries(np.linspace(0, records.count - 1, 32).astype(np.int64))]
        header = records.about["column"]

        def are_found() -> bool:
            return any(name and self._volume.is_file(self._find(name)) for name in names)

        self._starts_at_root = not are_found()
        if not are_found() or suffix(names[0]) in PICKLE_SUFFIXES:
            finding, may_be_misread = _absent_files(names[0], header, self._root)
            raise ConfigError(f"{self.origin} {finding} {self._dataframe_advice() if may_be_misread else ''}".strip())
        is_guessed = column_name(header) not in FILE_COLUMNS and not self._main_field
        if is_guessed and self._volume.is_file(self._find(header)):
            raise ConfigError(
                f"{self.origin} begins with {header!r}, which is one of its files and not the name of a column. "
                "Add a header row, such as file,label."
            )

    def _build(self) -> Rows:
        with self._file.open() as file:
            try:
                return (yield from self._read_records(file, self.origin))
            except OverLimit:
                raise
            except ConfigError as error:
                raise ConfigError(f"{error} {self._dataframe_advice()}".strip()) from None

    def _dataframe_advice(self) -> str:
        if isinstance(self._file, Frame):
            return ""
        with self._file.open() as file:
            start = file.read(1024)
        is_text = not start.startswith((b"PAR1", b"PK", b"\xd0\xcf"))
        first_line = decode_text(start)[0].strip().partition("\n")[0].strip() if is_text else ""
        shown = f"Its first line is {shortened(first_line, 120)!r}. " if first_line else ""
        return f"{shown}For any other layout, read it yourself, and pass a DataFrame with a column of file names."

    def _entries(self, ids: Ids) -> Iterator[tuple[str, bytes]]:
        for record in self._table.read(ids.tolist(), self._build, self.origin):
            name, _, row = record.partition(b"\0")
            yield name.decode(), _unguarded(row) if self._guards_formulas and b"\"'" in row else row

    def _find(self, name: str) -> str:
        """Return the file that a cell means, which may be a Windows path or lack its suffix."""
        name = name.lstrip("/") if self._starts_at_root else name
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
                files = self._files_of(name, row).items()
                fields = {field: self._volume.read(path, wanted(field), self._options.limits) for field, path in files}
                samples.append(Sample(self.origin, name, {**fields, "json": row}))
            except SampleError as error:
                samples.append(BadSample(self.origin, name or f"row {number + 1}", str(error)))
        return samples

    def identities(self, ids: Ids) -> Ids:
        if not self._has_main_file:
            return super().identities(ids)
        names = (name for piece in in_pieces(ids) for name, _ in self._entries(piece))
        own = digest_of(self.origin)  # a row without a file is like no other
        return self._identities_of(name or f"{own} {row}" for row, name in zip(ids.tolist(), names, strict=True))

    def _identities_of(self, names: Iterable[str]) -> Ids:
        return file_identities(self._root, (name.lstrip("/") if self._starts_at_root else name for name in names))

    def named_files(self) -> Ids:
        """Identify the files that any cell names."""
        ids = np.arange(len(self))
        rows = (json.loads(row) for piece in in_pieces(ids) for _, row in self._entries(piece))
        names = (name for row in rows for name in _file_names_in(row))
        return np.concatenate([self.identities(ids), self._identities_of(names)])

    def _files_of(self, name: str, row: bytes) -> dict[str, str]:
        """Return a row's files by field: its main file, and the files of the further columns that are asked for."""
        files = {}
        if self._has_main_file and not drawn_from(self._main_field):
            path = self._find(name)
            files[suffix(path) if is_media(path) else "img"] = path
        values = json.loads(row) if self._file_columns else {}
        for column in self._file_columns:
            cell = cell_of(values, column)
            if isinstance(cell, str) and is_media(cell.strip()):
                ending = ".npy" if suffix(cell.strip()) in ARRAY_SUFFIXES else IMAGE_COLUMN_SUFFIX
                files[column + ending] = self._find(cell.strip())
        return files

    def revision(self, *, of_images: bool = False) -> str:
        if not of_images:
            return digest_of(self._key, self._root, self._file_columns)
        # Outputs store this revision, so the way it is made must never change.
        settings = [self._main_field, *([self._options.joined_on] if self._is_joined else [])]
        key = digest_of(digest_of("table", 1, self._file.identity, *settings), self._root, self._file_columns)
        entries = (entry for ids in chunks(0, len(self), 4096) for entry in self._entries(ids))
        paths = (path for name, row in entries for path in self._files_of(name, row).values())
        return self._options.cache.value_for_this_run(key, lambda _: digest_of(key, self._volume.digest(paths)))

    def revision_of_own_files(self) -> str:
        names = (name for ids in chunks(0, len(self), 4096) for name, _ in self._entries(ids))
        paths = map(self._find, names if self._has_main_file else ())
        key = digest_of("own files", self._key, self._root)
        return self._options.cache.value_for_this_run(key, lambda _: self._volume.digest(paths))


def _file_names_in(value: object) -> Iterator[str]:
    if isinstance(value, str) and is_media(value.strip()):
        yield value.strip()
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _file_names_in(item)


def _unguarded(row: bytes) -> bytes:
    return json.dumps({name: without_formula_guard(cell) for name, cell in json.loads(row).items()}).encode()


def _image_root(directory: str, options: ReadOptions, *, is_kaggle: bool) -> str:
    if options.file_root is not None:
        return local_path(os.fspath(options.file_root))
    beside = os.path.abspath(directory)
    kaggle_val = f"{beside}/{_KAGGLE_IMAGES}/val"
    return kaggle_val if is_kaggle and volume_of(beside, options).is_directory(kaggle_val) else beside


def _absent_files(name: str, column: str, root: str) -> tuple[str, bool]:
    """Explain why the cell `name` is no file, and say whether the table's layout may have been misread.

    The explanation completes a sentence that begins with the table's name.
    """
    shown = repr(shortened(name, 80))
    if _BASE64.fullmatch(name):
        return f"has base64 text in {column!r}, not file names. Pass a Dataset that returns the decoded bytes.", False
    if name.startswith("["):
        return f"has lists in {column!r}, not file names. If they are arrays, set image_key={column!r}.", False
    if re.match(r"\w+://", name):
        return f"has URLs in {column!r}, such as {shown}. Download the images first, as img2dataset does.", False
    if suffix(name) in PICKLE_SUFFIXES:
        return f"names files such as {shown}. {PICKLE_REMEDY}.", False
    if is_media(name) or _MAY_BE_A_FILE.fullmatch(name):
        remedy = "Set image_root to the directory that the names start from."
        return f"names files such as {shown} that are not in {root}. {remedy}", not is_media(name)
    return f"has {shown} in {column!r}, which is no file in {root}.", True


class Tables(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if suffix(place.name) not in _SUFFIXES_WHEN_NAMED:
            return None
        require_local(place)
        return self.claims([place])

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        return [self.source(_described(place, context), context) for place in places]

    def source(self, file: File, context: Context) -> Source:
        return self.table(file, context)

    def table(self, file: File, context: Context) -> TableSource:
        sidecar = context.sidecar(file.location.parent)
        source = TableSource(_TableFile(file, context.options), context.options)
        if sidecar.is_manifest:
            source.declared_names = DeclaredNames(sidecar.classes, sidecar.label_field)
        return source


def _described(place: Location, context: Context) -> File:
    volume = context.volume(place)
    try:
        return File(place, volume.size(place.url), str(volume.stamp(place.url)))
    except OSError as error:
        raise ConfigError(f"{place} does not exist or cannot be read ({error.strerror}). Check the name.") from None


def edm_table(directory: Location, context: Context) -> Literal["filled", "empty"] | None:
    """Say what the dataset.json of EDM and StyleGAN lists, if the directory has one and it is to be read."""
    volume, path = context.volume(directory), directory.child(EDM_TABLE).url
    if not context.options.reads_label_tables or not volume.is_file(path):
        return None
    with volume.open(path, context.options.limits) as file:
        start = re.match(rb'\s*\{\s*"labels"\s*:\s*(\[\s*\[|null)', file.read(256))
    if start is None:
        return None
    return "empty" if start[1] == b"null" else "filled"
