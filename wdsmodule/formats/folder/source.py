"""A folder as a source."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wdsmodule.doubts import Doubt
from wdsmodule.errors import SampleError
from wdsmodule.formats.folder.listing import Listing, field_and_ending, with_ending
from wdsmodule.formats.folder.volume import as_spelt_on, file_identities
from wdsmodule.formats.folder.zip_archive import volume_of, zip_of
from wdsmodule.formats.names import INSTALL_PLUGINS
from wdsmodule.formats.source import Contents, Fingerprints, ReadOptions, Source, Storage, Wanted, everything
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks
from wdsmodule.sample import BadSample, Sample


class FolderSource(Source):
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
        options.doubts.settle(_unread_images(root, about))
        self._begin_at(0)
        self.contents = Contents(
            about["field_sets"],
            file_root=root,
            top_folders=list(about["sizes"].items()),
            has_empty_edm_table=has_empty_edm_table,
            tables=about["tables"],
        )
        self.storage = Storage("zip" if zip_of(root) else "folder", tree=root)

    def _begin_at(self, first: int) -> None:
        records = self._listing.records
        self._first = first
        self.block_sizes = np.array([records.count - first], np.int64)
        self.fingerprints = Fingerprints.of_content(digest_of(records.digest, first))

    def without_loose_files(self) -> Source:
        rest = copy.copy(self)
        rest._begin_at(self._listing.records.about["sizes"].get("", 0))  # they come first in the listing
        return rest

    def _entries(self, ids: Ids) -> list[list[str]]:
        return self._listing.entries((ids + self._first).tolist())

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return [self._sample(key, endings, wanted) for key, *endings in self._entries(ids)]

    def _sample(self, key: str, companions: list[str], wanted: Wanted) -> Sample | BadSample:
        stem, _, own = key.rpartition(".")
        fields = {}
        try:
            for field, ending in map(field_and_ending, (own, *companions)):
                if "*" in field and field in fields:
                    raise SampleError(f"has several files that fit {field!r}. Keep one, or write more of the name")
                path = as_spelt_on(self._volume, self.origin, with_ending(stem, ending))
                fields[field] = self._volume.read(path, wanted(field), self._limits)
        except SampleError as error:
            return BadSample(self.origin, key, str(error))
        for name in fields.keys() & {"txt", "caption"}:
            fields[name] = without_final_newline(fields[name])
        return Sample(self.origin, key, fields)

    def identities(self, ids: Ids) -> Ids:
        return file_identities(self.origin, (key for key, *_ in self._entries(ids)))

    def revision(self, *, of_images: bool = False) -> str:
        key = digest_of("revision", self.fingerprints.content, self.origin, of_images)
        if not of_images and all(len(fields) == 1 for fields in self.contents.field_sets):
            return key
        return self._cache.for_this_start(key, lambda _: digest_of(key, self._volume.digest(self._paths(of_images))))

    def _paths(self, with_images: bool) -> Iterator[str]:
        for ids in chunks(0, len(self), 4096):
            for key, *endings in self._entries(ids):
                if with_images:
                    yield f"{self.origin}/{key}"
                stem = f"{self.origin}/{key.rpartition('.')[0]}"
                yield from (with_ending(stem, field_and_ending(own)[1]) for own in endings)


def _unread_images(root: str, about: Mapping[str, Any]) -> Iterator[Doubt]:
    if undecodable := about["undecodable"]:
        counts = " and ".join(f"{count:,} .{ending}" for ending, count in undecodable.items())
        finding = f"{root} has {counts} images, which cannot be decoded and are left out."
        yield Doubt("unread_files", finding, f"{INSTALL_PLUGINS}.")
    if lacking := about["without arrays"]:
        finding = f"{root} has {lacking:,} images with no array beside them, which are left out."
        yield Doubt("unread_files", finding, "Encode them too.")


def without_final_newline(data: bytes) -> bytes:
    """Editors end a text file with one; it is no part of the caption."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "ascii")
    return data.removesuffix("\n".encode(encoding)).removesuffix("\r".encode(encoding))
