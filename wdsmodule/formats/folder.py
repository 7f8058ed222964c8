"""Loose files, on a disk or in a zip: their cached listing in torchvision's order, their source and their formats."""

from __future__ import annotations

import copy
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsmodule.doubts import Doubt
from wdsmodule.errors import SampleError
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import (
    COMPANION_SUFFIXES,
    IMAGE_SUFFIXES,
    INSTALL_PLUGINS,
    NUMPY_SUFFIXES,
    PLUGIN_SUFFIXES,
    SAFETENSORS,
    TABLE_SUFFIXES,
    alternatives,
    composed,
    fields_named,
    is_media,
    is_shard,
    may_hold_labels,
    plugin_suffixes,
    split_folders,
    suffix,
    wildcards,
)
from wdsmodule.formats.source import (
    Contents,
    Fingerprints,
    ReadOptions,
    Source,
    Storage,
    UnopenedSource,
    Wanted,
    everything,
)
from wdsmodule.formats.table import EDM_TABLE, edm_table
from wdsmodule.formats.volume import (
    Tree,
    as_spelt_on,
    file_identities,
    has_settled,
    holds_media,
    is_in_zip,
    require_local,
    volume_of,
    zip_of,
)
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import Ids, chunks
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.location import Location
from wdsmodule.storage.records import Records, Rows

_LISTING_VERSION = 6
_WHOLE_ENDING = ("_", "-")  # such an ending follows the stem without a dot
_TEXT_ORDER = ("txt", "caption", "cls", "json")
_KOHYA_TEXT_ENCODINGS = ("_te_outputs.npz", "_flux_te.npz", "_sd3_te.npz")  # they lie beside kohya's latents


@dataclass(frozen=True)
class ListingRules:
    """All that decides a listing, besides the names of the files. The class's name is part of the cache key."""

    main_field: str | None
    asked: Sequence[str]  # the endings of further images that belong to a sample
    plugin_suffixes: frozenset[str]
    only: frozenset[str] | None  # the paths that a pattern matched


def _listing_rows(tree: Tree, rules: ListingRules) -> Rows:
    """One record per sample: its relative path, then the endings of the files that share its stem.

    An image is a sample of its own, unless it has an ending in `rules.asked` and lies beside another image.
    """
    asked, only = rules.asked, rules.only
    present = {suffix(name) for names in tree.values() for name in names}
    media = _media_suffixes(present if only is None else set(map(suffix, only)), rules)
    expects_images = media & (IMAGE_SUFFIXES | PLUGIN_SUFFIXES) or not media & present
    lacking = PLUGIN_SUFFIXES - media if expects_images else set()
    companion_suffixes = present & ((COMPANION_SUFFIXES | NUMPY_SUFFIXES) - media)
    if "npz" in media:
        asked = list(dict.fromkeys([*asked, *_KOHYA_TEXT_ENCODINGS]))
    field_sets: dict[tuple[str, ...], None] = {}
    sizes: dict[str, int] = {}  # the number of samples in each top-level folder
    for folder in sorted(tree, key=lambda folder: (folder.partition("/")[0], folder)):
        names = sorted(tree[folder])
        paired = dict(_paired_files(names, asked, media)) if asked else {}
        companions = _companions([name for name in names if name not in paired], companion_suffixes)
        for stem, ending in paired.values():
            companions.setdefault(composed(stem), []).append(ending)
        top = folder.partition("/")[0]
        sizes.setdefault(top, 0)
        for name in names:
            path = f"{folder}/{name}" if folder else name
            if suffix(name) in media and name not in paired and (only is None or path in only):
                endings = companions.get(composed(name.rpartition(".")[0]), ())
                field_sets[(suffix(name), *(_field_and_ending(companion)[0] for companion in endings))] = None
                sizes[top] += 1
                yield os.fsencode("\0".join([path, *endings]))
    undecodable = Counter(ending for names in tree.values() for ending in map(suffix, names) if ending in lacking)
    about = {"sizes": sizes, "field_sets": list(field_sets), "undecodable": undecodable, "tables": _tables(tree)}
    are_arrays_chosen = only is None and media <= NUMPY_SUFFIXES and present & IMAGE_SUFFIXES
    return about | {"without arrays": _images_without(media, tree) if are_arrays_chosen else 0}


def _images_without(arrays: Set[str], tree: Tree) -> int:
    """Count the images that lack an array of their stem, if others have one."""
    images, stems = list[tuple[str, str]](), set[tuple[str, str]]()
    for folder, names in tree.items():
        images += [(folder, name.rpartition(".")[0]) for name in names if suffix(name) in IMAGE_SUFFIXES]
        stems |= {(folder, name.rpartition(".")[0]) for name in names if suffix(name) in arrays}
    lacking = sum(image not in stems for image in images)
    return lacking if lacking < len(images) else 0


def _tables(tree: Tree) -> list[str]:
    """Return a few tables at the top, or directly in a top folder, that belong to no image."""
    tables: list[str] = []
    for folder in sorted(folder for folder in tree if "/" not in folder):
        if folder:
            names = [name for name in tree[folder] if suffix(name) in TABLE_SUFFIXES]
        else:
            names = list(filter(may_hold_labels, tree[folder]))
        stems = {name.rpartition(".")[0] for name in tree[folder] if is_media(name)} if names else set()
        tables += sorted(os.path.join(folder, name) for name in names if name.rpartition(".")[0] not in stems)
    return tables[:3]


def _media_suffixes(present: set[str], rules: ListingRules) -> Set[str]:
    """Return the suffixes of the files that each make a sample."""
    asked = {field for field, _ in alternatives(rules.main_field or "")}
    if texts := [ending for ending in _TEXT_ORDER if ending in asked & present]:
        return {texts[0]}
    images, arrays = (IMAGE_SUFFIXES | rules.plugin_suffixes) & present, NUMPY_SUFFIXES & present
    return asked & present or images or arrays or {SAFETENSORS}


def _paired_files(names: list[str], asked: Sequence[str], media: Set[str]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield the files that belong to an image with another suffix or a shorter name, each with its stem and ending."""
    suffixes_of_stem: dict[str, set[str]] = {}
    for name in names:
        if suffix(name) in media:
            suffixes_of_stem.setdefault(composed(name.rpartition(".")[0]), set()).add(suffix(name))
    for field in asked:
        tail = re.compile(f"(?:{wildcards(_with_ending('', field)).pattern})$", re.IGNORECASE)
        for name, match in ((name, match) for name in names if (match := tail.search(name))):
            stem, ending = name[: match.start()], match.group().removeprefix(".")
            if suffixes_of_stem.get(composed(stem), set()).difference(asked if field in media else ()):
                yield name, (stem, f"{field}/{ending}" if "*" in field else ending)


def _field_and_ending(companion: str) -> tuple[str, str]:
    """Split a companion as the listing stores it. A file that matched a field with a star is stored as field/ending.

    >>> _field_and_ending("TXT"), _field_and_ending("_*.npz/_64x48.npz")
    (('txt', 'TXT'), ('_*.npz', '_64x48.npz'))
    """
    field, _, ending = companion.rpartition("/")
    return field or ending.lower(), ending


def _with_ending(stem: str, ending: str) -> str:
    """
    >>> _with_ending("a", "png"), _with_ending("a", "_mask.png")
    ('a.png', 'a_mask.png')
    """
    return stem + ending if ending.startswith(_WHOLE_ENDING) else f"{stem}.{ending}"


def _companions(names: list[str], suffixes: Set[str]) -> dict[str, list[str]]:
    by_stem: dict[str, list[str]] = {}
    if suffixes:
        for name in names:
            if suffix(name) in suffixes:
                stem, _, ending = name.rpartition(".")
                by_stem.setdefault(composed(stem), []).append(ending)
    return by_stem


class _Listing:
    """The cached list of the samples under `root`, or of `only` those files that a pattern matched."""

    def __init__(self, root: str, options: ReadOptions, only: Sequence[str] | None) -> None:
        self._root = root
        self._volume = volume_of(root, options)
        main_field = options.main_field
        if options.joined_on is not None and not holds_media(self._volume, root, is_media):
            main_field = ";".join(_TEXT_ORDER)  # a joined folder may hold only text files
        self._only = None if only is None else frozenset(os.path.relpath(path, root) for path in only)
        named = fields_named(*options.file_fields, *options.extra_fields)
        named |= {field for field in fields_named(options.main_field) if field.startswith(_WHOLE_ENDING)}
        asked = sorted(field for field in named if is_media(f".{field}") and field not in NUMPY_SUFFIXES)
        self._rules = ListingRules(main_field, asked, plugin_suffixes(), self._only)
        key = key_of(_LISTING_VERSION, root, self._rules)
        self._stored = self._unchanged(options.cache, key) or self._made_anew(options.cache, key)

    @property
    def records(self) -> Records:
        return self._stored.records

    def entries(self, numbers: list[int]) -> list[list[str]]:
        """Return each sample's relative path, followed by its companions' suffixes."""
        rows = self._stored.read(numbers, lambda: _listing_rows(self._tree(), self._rules), self._root)
        return [os.fsdecode(row).split("\0") for row in rows]

    def _tree(self, stamps: dict[str, int] | None = None) -> Tree:
        if self._only is None:
            tree: Tree = {}
            for folder, names in self._volume.walk(self._root, stamps):
                tree.setdefault(folder, []).extend(names)
            return tree
        folders = {os.path.dirname(path) for path in self._only}
        return {folder: os.listdir(os.path.join(self._root, folder)) for folder in folders}

    def _unchanged(self, cache: Cache, key: str) -> StoredRecords | None:
        last = cache.recall(key) if self._only is None else None
        with suppress(OSError):
            if last and all(self._volume.stamp(f"{self._root}/{name}") == ns for name, ns in last["stamps"].items()):
                cache.use(last["listing"])
                return cache.load(last["listing"])
        return None

    def _made_anew(self, cache: Cache, key: str) -> StoredRecords:
        """List the files again. A listing is named by its content, so that runs share it."""
        began = time.time_ns()
        stamps: dict[str, int] = {}
        tree = self._tree(stamps)
        folders = [digest_of(folder, sorted(tree[folder])) for folder in sorted(tree)]
        name = digest_of(key, folders)
        stored = cache.get(name, lambda: _listing_rows(tree, self._rules), slot=digest_of("latest", key))
        if stamps and all(has_settled(stamp, began) for stamp in stamps.values()):
            cache.remember(key, {"stamps": stamps, "listing": name})
        return stored


class _FolderSource(Source):
    """The files under `root`, or `only` those of them that a pattern matched."""

    def __init__(
        self, root: str, options: ReadOptions, only: Sequence[str] | None = None, *, has_empty_edm_table: bool = False
    ) -> None:
        self.origin = root
        self._limits = options.limits
        self._volume = volume_of(root, options)
        self._cache = options.cache
        self._listing = _Listing(root, options, only)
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
        rest._begin_at(self._listing.records.about["sizes"].get("", 0))  # loose files come first in the listing
        return rest

    def _entries(self, ids: Ids) -> list[list[str]]:
        return self._listing.entries((ids + self._first).tolist())

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return [self._sample(key, endings, wanted) for key, *endings in self._entries(ids)]

    def _sample(self, key: str, companions: list[str], wanted: Wanted) -> Sample | BadSample:
        stem, _, main_ending = key.rpartition(".")
        fields = {}
        try:
            for field, ending in map(_field_and_ending, (main_ending, *companions)):
                if "*" in field and field in fields:
                    raise SampleError(f"has several files that fit {field!r}. Keep one, or write more of the name")
                path = as_spelt_on(self._volume, self.origin, _with_ending(stem, ending))
                fields[field] = self._volume.read(path, wanted(field), self._limits)
        except SampleError as error:
            return BadSample(self.origin, key, str(error))
        for name in fields.keys() & {"txt", "caption"}:
            fields[name] = _without_final_newline(fields[name])
        return Sample(self.origin, key, fields)

    def identities(self, ids: Ids) -> Ids:
        return file_identities(self.origin, (key for key, *_ in self._entries(ids)))

    def revision(self, *, of_images: bool = False) -> str:
        key = digest_of("revision", self.fingerprints.content, self.origin, of_images)
        if not of_images and all(len(fields) == 1 for fields in self.contents.field_sets):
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
                yield from (_with_ending(stem, _field_and_ending(companion)[1]) for companion in endings)


def _unread_images(root: str, about: Mapping[str, Any]) -> Iterator[Doubt]:
    if undecodable := about["undecodable"]:
        counts = " and ".join(f"{count:,} .{ending}" for ending, count in undecodable.items())
        finding = f"{root} has {counts} images, which cannot be decoded and are left out."
        yield Doubt("unread_files", finding, f"{INSTALL_PLUGINS}.")
    if lacking := about["without arrays"]:
        finding = f"{root} has {lacking:,} images with no array beside them, which are left out."
        yield Doubt("unread_files", finding, "Encode them too.")


def _without_final_newline(data: bytes) -> bytes:
    """Editors end a text file with a newline, which is no part of the caption."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "ascii")
    return data.removesuffix("\n".encode(encoding)).removesuffix("\r".encode(encoding))


class SplitFolders(Format):
    """A directory whose folders are splits, each of any format."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        splits = split_folders(directory.folders) if context.split else []
        if not splits:
            return None
        chosen = context.of_this_split(map(directory.location.child, splits), directory.location)
        return [claim for folder in chosen for claim in context.claim_directory(folder)]


class Folders(Format):
    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if context.options.webdataset:
            return None
        has_media = directory.images or holds_media(context.volume(directory.location), directory.location.url)
        may_hold_only_text = context.options.joined_on is not None and not any(map(is_shard, directory.files))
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
