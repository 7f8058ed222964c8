"""Loose files, on a disk or in a zip: their source, and the formats that claim them."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from wdsmodule.doubts import Doubt
from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.cards import README, SAVED_SPLITS, Card
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.identities import file_identities, identities_in
from wdsmodule.formats.listing import Listing, field_and_ending, with_ending
from wdsmodule.formats.names import (
    TABLE_SUFFIXES,
    is_media,
    is_shard,
    path_parts,
    split_folders,
    suffix,
)
from wdsmodule.formats.rival_tables import relabels
from wdsmodule.formats.source import (
    MOST_LEFT_OUT_NAMES,
    Contents,
    Fingerprints,
    LeftOut,
    ReadOptions,
    Source,
    Storage,
    Subset,
    UnopenedSource,
    Wanted,
    everything,
    keys_of,
)
from wdsmodule.formats.table import EDM_TABLE, Tables, TableSource, edm_table
from wdsmodule.formats.volume import (
    as_spelt_on,
    holds_media,
    is_in_zip,
    require_local,
    volume_of,
    zip_of,
)
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks, in_pieces
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import File, Location


class _FolderSource(Source):
    """The files under `root`, or `only` those of them that a pattern matched."""

    def __init__(
        self, root: str, options: ReadOptions, only: Sequence[str] | None = None, *, has_empty_edm_table: bool = False
    ) -> None:
        self.origin = root
        self._limits = options.limits
        self._volume = volume_of(root, options)
        self._cache = options.cache
        self._listing = Listing(root, options, only)
        about = self._listing.records.about
        self._endings_after_suffix = about["after the suffix"]
        self._begin_at(0)
        self.contents = Contents(
            about["field_sets"],
            file_root=root,
            top_folders=list(about["sizes"].items()),
            has_empty_edm_table=has_empty_edm_table,
            left_out=[LeftOut(root, *fields) for fields in about["left out"]],
            tables=self._rival_tables(options),
            other_files=about["other files"],
            has_fields_after_suffix=bool(self._endings_after_suffix),
        )
        self.storage = Storage("zip" if zip_of(root) else "folder", tree=root, stamp=self._listing.stamp)

    def _rival_tables(self, options: ReadOptions) -> list[str]:
        about = self._listing.records.about
        folders = sorted(filter(None, about["sizes"]))
        if not folders or not options.reads_label_tables or options.plain_folders:
            return []

        def is_rival(name: str) -> bool:
            path = os.path.join(self.origin, name)

            def read() -> bool:
                with self._volume.open(path, self._limits) as file:
                    return relabels(file, name, folders)

            with suppress(OSError):
                key = digest_of("relabels", path, self._volume.size(path), self._volume.stamp(path), folders)
                return self._cache.permanent_value(key, read)
            return True

        return list(filter(is_rival, about["tables"]))

    def _begin_at(self, first: int) -> None:
        records = self._listing.records
        self._first = first
        self.block_sizes = np.array([records.count - first], np.int64)
        self.fingerprints = Fingerprints.of_content(digest_of(records.digest, first))

    def without_loose_files(self) -> Source:
        loose = self._listing.records.about["sizes"].get("", 0)  # they come first in the listing
        names = [key for key, *_ in self._entries(np.arange(min(loose, MOST_LEFT_OUT_NAMES)))]
        reason = "lies outside the class folders. Move it into one, or name the folders' files with a pattern"
        rest = copy.copy(self)
        rest._begin_at(loose)
        left_out = [*self.contents.left_out, LeftOut(self.origin, names, loose, reason)]
        rest.contents = replace(self.contents, left_out=left_out)
        return rest

    def _entries(self, ids: Ids) -> list[list[str]]:
        return self._listing.entries((ids + self._first).tolist())

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return [self._sample(key, endings, wanted) for key, *endings in self._entries(ids)]

    def _sample(self, key: str, companions: list[str], wanted: Wanted) -> Sample | BadSample:
        stem, _, main_ending = key.rpartition(".")
        fields = {}
        try:
            for field, ending in map(field_and_ending, (main_ending, *companions)):
                if "*" in field and field in fields:
                    raise SampleError(f"has several files that fit {field!r}. Keep one, or write more of the name")
                path = as_spelt_on(self._volume, self.origin, with_ending(stem, ending))
                fields[field] = self._volume.read(path, wanted(field), self._limits)
            for field in self._endings_after_suffix:
                if field not in fields and wanted(field):
                    path = as_spelt_on(self._volume, self.origin, f"{key}.{field}")
                    fields |= (
                        {field: self._volume.read(path, wanted(field), self._limits)}
                        if self._volume.is_file(path)
                        else {}
                    )
        except SampleError as error:
            return BadSample(self.origin, key, str(error))
        for name in fields.keys() & {"txt", "caption"}:
            fields[name] = _without_final_newline(fields[name])
        return Sample(self.origin, key, fields)

    def identities(self, ids: Ids) -> Ids:
        return file_identities(self.origin, (key for piece in in_pieces(ids) for key, *_ in self._entries(piece)))

    def identities_of_files(self) -> Ids:
        return identities_in(folders) if (folders := self._listing.folders) else super().identities_of_files()

    def revision(self, *, of_images: bool = False) -> str:
        key = digest_of("revision", self.fingerprints.content, self.origin, of_images)
        has_companions = self._endings_after_suffix or any(len(fields) > 1 for fields in self.contents.field_sets)
        if not of_images and not has_companions:
            return key
        return self._cache.value_for_this_run(
            key, lambda _: digest_of(key, self._volume.digest(self._paths(of_images)))
        )

    def _paths(self, with_images: bool) -> Iterator[str]:
        for ids in chunks(0, len(self), 4096):
            for key, *endings in self._entries(ids):
                if with_images:
                    yield f"{self.origin}/{key}"
                stem = f"{self.origin}/{key.rpartition('.')[0]}"
                yield from (with_ending(stem, field_and_ending(companion)[1]) for companion in endings)
                if not with_images:  # outputs store the other revision, so the way it is made must never change
                    yield from (f"{self.origin}/{key}.{ending}" for ending in self._endings_after_suffix)


def _without_final_newline(data: bytes) -> bytes:
    """Editors end a text file with a newline, which is no part of the caption."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "ascii")
    return data.removesuffix("\n".encode(encoding)).removesuffix("\r".encode(encoding))


class FolderTables(Tables):
    """A directory that is read through the table in it."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        tables = [
            name for name in directory.files if name.lower().startswith("metadata.") and suffix(name) in TABLE_SUFFIXES
        ]
        if len(tables) > 1:
            raise ConfigError(
                f"{directory.location} has several tables, {listed(tables)}. Give the path of the one to read."
            )
        if not tables and edm_table(directory.location, context) == "filled":
            tables = [EDM_TABLE]
        return self.claims(map(directory.location.child, tables)) or None

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        return None

    def source(self, file: File, context: Context) -> Source:
        table = self.table(file, context)
        root = file.location.parent.url
        if table.contents.file_root != root or context.options.joined_on is not None:
            return table
        source, folders = _rows_of_split(table, file.location.parent, context)
        files = _FolderSource(root, replace(context.options, main_field=None, reads_label_tables=False))
        key = digest_of("unlisted", table.revision(), files.fingerprints.content, folders)
        names, count = context.options.cache.permanent_value(key, partial(_unlisted, files, table, folders))
        context.options.cache.supersede(digest_of("latest unlisted", root, folders), key)
        reason = f"is not in {file.location.name}. Add it, or give that table's path to read only its rows"
        source.contents = replace(source.contents, left_out=[LeftOut(root, names, count, reason)] if count else ())
        return source


def _rows_of_split(table: Source, directory: Location, context: Context) -> tuple[Source, list[str]]:
    """Return the rows and the folders of one split, if all of a table's files lie in the folders of several."""
    splits = split_folders(Directory.listed(directory, context.options).folders)
    if context.split is None or len(splits) < 2 or set(splits) <= set(context.options.plain_folders):
        return table, []
    numbers = context.options.cache.array(
        partial(_numbers_of_folders, table, splits), slot=digest_of("split folders", table.origin), length=len(table)
    )
    if numbers.min() < 0 or numbers.min() == numbers.max():
        return table, []
    chosen = context.of_this_split(map(directory.child, splits), directory)
    subset = Subset(table, ids=np.flatnonzero(np.isin(numbers, [splits.index(place.name) for place in chosen])))
    subset.declared_names = table.declared_names
    return subset, [place.name for place in chosen]


def _numbers_of_folders(table: Source, folders: list[str]) -> Ids:
    tops = (next(iter(path_parts(key.replace("\\", "/"))), "") for key in keys_of(table))
    return np.fromiter((folders.index(top) if top in folders else -1 for top in tops), np.int64)


def _unlisted(files: Source, table: TableSource, of_split: list[str]) -> tuple[list[str], int]:
    """Return the first of the files that a table leaves out, and their number. Other folders may hold anything."""
    keys = np.array(list(keys_of(files)), object)
    is_listed = np.isin(files.identities(np.arange(len(files))), table.named_files())
    folders = set(map(os.path.dirname, keys[is_listed]))
    unlisted = [key for key in keys[~is_listed] if os.path.dirname(key) in folders]
    unlisted = [key for key in unlisted if not of_split or key.partition("/")[0] in of_split]
    return unlisted[:MOST_LEFT_OUT_NAMES], len(unlisted)


class SplitFolders(Format):
    """A directory whose folders are splits, each of any format."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        card = _card_of_several_splits(directory, context)
        declared = card.split_folders() if card else {}
        splits = list(declared or map(directory.location.child, split_folders(directory.folders)))
        if not splits or not context.split:
            return None
        chosen = context.of_this_split(splits, directory.location, declared)
        return [claim for folder in chosen for claim in context.claim_directory(folder)]


def _card_of_several_splits(directory: Directory, context: Context) -> Card | None:
    has_card = context.split and {README, SAVED_SPLITS} & set(directory.files) and not is_in_zip(directory.location)
    card = context.card(directory.location) if has_card else None
    return card if card and len(card.default_patterns) > 1 else None


class Folders(Format):
    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if context.options.webdataset:
            return None
        has_media = directory.images or holds_media(context.volume(directory.location), directory.location.url)
        may_hold_only_text = context.options.joined_on is not None and not any(map(is_shard, directory.files))
        if has_media and (card := _card_of_several_splits(directory, context)):
            finding = f"{directory.location} declares its splits by patterns: {dict(card.default_patterns)}."
            context.options.doubts.settle([Doubt("unclear_split", finding, "Give each split its own as its path.")])
        return self.claims([directory.location]) if has_media or may_hold_only_text else None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        return [
            _FolderSource(place.url, context.options, has_empty_edm_table=edm_table(place, context) == "empty")
            for place in places
        ]


class SafetensorsFolders(Folders):
    """A folder of safetensors files that holds nothing else to read."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place = directory.location
        is_claimed = not context.options.webdataset and holds_media(context.volume(place), place.url, is_media)
        return self.claims([place]) if is_claimed else None


class ZipWrappers(Format):
    """The one folder that a zip keeps everything in, as zipping a directory gives."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if not is_in_zip(directory.location) or directory.images or len(directory.folders) != 1:
            return None
        (name,) = directory.folders
        inner = Directory.listed(directory.location.child(name), context.options)
        has_table = any(suffix(file) in TABLE_SUFFIXES or file == EDM_TABLE for file in inner.files)
        is_wrapper = has_table or (inner.folders and not inner.images)
        if is_wrapper and name not in context.options.plain_folders:
            return context.claim_directory(inner.location)
        return None


class LooseFiles(Format):
    """Images or arrays that are named one by one, or by a pattern."""

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if not is_media(place.name) or is_in_zip(place):
            return None
        require_local(place)
        return self.claims([place])

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        paths = [file.location.url for file in context.stat(places)]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [_FolderSource(root, context.options, only=paths)]
