"""Folders of images or arrays: class trees, flat folders, and files with same-stem captions."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import xxhash

from wdsmodule.errors import ConfigError, SampleError, listed, warn
from wdsmodule.formats.files import read_file
from wdsmodule.formats.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES, alternatives, field_kind, is_hidden, suffix
from wdsmodule.formats.source import Quota, ReadOptions, Source, everything
from wdsmodule.ids import Ids
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords, digest_of
from wdsmodule.storage.records import Rows

_LISTING_VERSION = 1
_COMPANIONS = frozenset(["txt", "caption", "cls", "json"])
SETTLED_NS = 2_000_000_000  # a directory changed more recently may change again without a new time stamp

Tree = dict[str, list[str]]  # each relative directory's file names


def walk_tree(root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield the visible files of each visible directory, following links but not loops of them."""
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        relative, ancestors = pending.pop()
        try:
            status = os.stat(path := os.path.join(root, relative))
            if (here := (status.st_dev, status.st_ino)) in ancestors:
                continue
            entries = [(entry.name, entry.is_dir()) for entry in os.scandir(path) if not is_hidden(entry.name)]
        except OSError as error:
            if os.path.basename(relative) == "lost+found":
                continue
            raise ConfigError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
        if stamps is not None:
            stamps[relative] = status.st_mtime_ns
        pending += [(os.path.join(relative, name), ancestors | {here}) for name, is_dir in entries if is_dir]
        yield relative, [name for name, is_dir in entries if not is_dir]


def _rows(tree: Tree, image_key: str | None, only: frozenset[str] | None) -> Rows:
    """One record per sample, in torchvision's order: its relative path, then its companions' suffixes."""
    present = {suffix(name) for names in tree.values() for name in names}
    asked = {field for field, _ in alternatives(image_key or "")} & present
    media = asked or present & IMAGE_SUFFIXES or ARRAY_SUFFIXES
    companions = present & (_COMPANIONS | (ARRAY_SUFFIXES - media))
    field_sets: dict[tuple[str, ...], None] = {}
    sizes: dict[str, int] = {}
    for folder in sorted(tree, key=lambda folder: (folder.partition("/")[0], folder)):
        beside: dict[str, list[str]] = {}
        names = sorted(tree[folder])
        for name in names if companions else ():
            if suffix(name) in companions:
                stem, _, ending = name.rpartition(".")
                beside.setdefault(stem, []).append(ending)
        top = folder.partition("/")[0]
        sizes.setdefault(top, 0)
        for name in names:
            if (own := suffix(name)) in media:
                path = f"{folder}/{name}" if folder else name
                if only is None or path in only:
                    endings = beside.get(name.rpartition(".")[0], ())
                    field_sets[(own, *map(str.lower, endings))] = None
                    sizes[top] += 1
                    yield os.fsencode("\0".join([path, *endings]))
    return {"sizes": sizes, "field_sets": list(field_sets)}


class FolderSource(Source):
    """The files under `root`, or `only` those of them that a pattern matched."""

    backend = "folder"

    def __init__(
        self, root: str, options: ReadOptions, only: Sequence[str] | None = None, *, keep_loose: bool = False
    ) -> None:
        self.origin = root
        self._options = options
        self._only = None if only is None else frozenset(os.path.relpath(path, root) for path in only)
        self._listing = self._load_listing()
        records = self._listing.records
        sizes = dict(records.about["sizes"])
        self.field_sets = records.about["field_sets"]
        loose, self._first = sizes.pop("", 0), 0
        labelled = any(field_kind(field) == "label" for fields in self.field_sets for field in fields)
        if options.target_type == "c2i" and options.target_key is None and not labelled and any(sizes.values()):
            self.classes, self.class_folders, self._first = list(sizes), True, 0 if keep_loose else loose
            if self._first:
                warn(f"{root} has {loose:,} images outside its class folders, which are left out. Move them into one.")
            if empty := [name for name, size in sizes.items() if not size]:
                warn(f"{root} has class folders without images, which still count as classes: {listed(empty)}.")
        self.block_sizes = np.array([records.count - self._first], np.int64)
        self.fingerprint = self.content = digest_of(records.digest, self._first)

    def _tree(self, stamps: dict[str, int] | None = None) -> Tree:
        if self._only is None:
            return dict(walk_tree(self.origin, stamps))
        folders = {os.path.dirname(path) for path in self._only}
        return {folder: os.listdir(os.path.join(self.origin, folder)) for folder in folders}

    def _load_listing(self) -> StoredRecords:
        """Reuse the last listing if no directory has changed. Listings are named by content, so runs share them."""
        cache, image_key = self._options.cache, self._options.image_key
        key = digest_of("folder", _LISTING_VERSION, self.origin, image_key)
        if self._only is None and (last := cache.recall(key)):
            with suppress(OSError):
                fresh = all(os.stat(f"{self.origin}/{d}").st_mtime_ns == ns for d, ns in last["stamps"].items())
                if fresh and (listing := cache.load(last["listing"])):
                    return listing
        began, stamps = time.time_ns(), dict[str, int]()
        tree = self._tree(stamps)
        name = digest_of(key, [digest_of(f, sorted(tree[f])) for f in sorted(tree)], sorted(self._only or ()))
        listing = cache.get(name, lambda: _rows(tree, image_key, self._only))
        if stamps and max(stamps.values()) < began - SETTLED_NS:
            cache.remember(key, {"stamps": stamps, "listing": name})
        return listing

    def _entries(self, ids: Ids) -> Iterator[list[str]]:
        def rebuild() -> Rows:
            return _rows(self._tree(), self._options.image_key, self._only)

        for row in self._listing.read((ids + self._first).tolist(), rebuild, self.origin):
            yield os.fsdecode(row).split("\0")

    def read(self, ids: Ids, quota: Quota = everything) -> list[Sample | BadSample]:
        samples: list[Sample | BadSample] = []
        limits = self._options.limits
        for key, *endings in self._entries(ids):
            stem, _, own = f"{self.origin}/{key}".rpartition(".")
            try:
                fields = {e.lower(): read_file(f"{stem}.{e}", quota(e.lower()), limits) for e in (own, *endings)}
            except SampleError as error:
                samples.append(BadSample(self.origin, key, str(error)))
                continue
            for name in fields.keys() & {"txt", "caption"}:
                fields[name] = _without_final_newline(fields[name])
            folder, inside, _ = key.partition("/")
            samples.append(Sample(self.origin, key, fields, folder if self.classes and inside else None))
        return samples

    def revision(self) -> str:
        digest = xxhash.xxh3_128(self.fingerprint.encode() + os.fsencode(self.origin))
        for start in range(0, len(self) if any(len(fields) > 1 for fields in self.field_sets) else 0, 4096):
            for key, *endings in self._entries(np.arange(start, min(start + 4096, len(self)))):
                for ending in endings:
                    with suppress(OSError):
                        status = os.stat(f"{self.origin}/{key.rpartition('.')[0]}.{ending}")
                        digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
        return digest.hexdigest()


def _without_final_newline(data: bytes) -> bytes:
    """Editors end a text file with one; it is no part of the caption."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "ascii")
    return data.removesuffix("\n".encode(encoding)).removesuffix("\r".encode(encoding))
