"""The samples of a folder, in torchvision's order, cached until one of its directories changes."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

from wdsmodule.formats.folder.volume import Tree, has_settled, holds_media
from wdsmodule.formats.folder.zip_archive import volume_of
from wdsmodule.formats.names import (
    COMPANION_SUFFIXES,
    IMAGE_SUFFIXES,
    NUMPY_SUFFIXES,
    PLUGIN_SUFFIXES,
    SAFETENSORS,
    TABLE_SUFFIXES,
    alternatives,
    composed,
    fields_named,
    is_media,
    may_hold_labels,
    plugin_suffixes,
    suffix,
    wildcards,
)
from wdsmodule.formats.source import ReadOptions
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.records import Records, Rows

_LISTING_VERSION = 6
_WHOLE_ENDING = ("_", "-")  # such an ending follows the stem without a dot
_TEXT_ORDER = ("txt", "caption", "cls", "json")
_KOHYA_TEXT_ENCODINGS = ("_te_outputs.npz", "_flux_te.npz", "_sd3_te.npz")  # which lie beside its latents


@dataclass(frozen=True)
class ListingRules:
    """All that decides a listing, besides the names of the files."""

    main_field: str | None
    asked: Sequence[str]  # the endings of further images that belong to a sample
    plugin_suffixes: frozenset[str]
    only: frozenset[str] | None  # the paths that a pattern matched


def listing_rows(tree: Tree, rules: ListingRules) -> Rows:
    """One record per sample: its relative path, then the endings of the files that share its stem.

    An image is a sample of its own, unless it has one of the endings `asked` for and lies beside another.
    """
    asked, only = rules.asked, rules.only
    present = {suffix(name) for names in tree.values() for name in names}
    media = _media_suffixes(present if only is None else set(map(suffix, only)), rules)
    lacking = PLUGIN_SUFFIXES - media if media & (IMAGE_SUFFIXES | PLUGIN_SUFFIXES) or not media & present else set()
    companion_suffixes = present & ((COMPANION_SUFFIXES | NUMPY_SUFFIXES) - media)
    if "npz" in media:
        asked = list(dict.fromkeys([*asked, *_KOHYA_TEXT_ENCODINGS]))
    field_sets: dict[tuple[str, ...], None] = {}
    sizes: dict[str, int] = {}  # of the top-level folders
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
                field_sets[(suffix(name), *(field_and_ending(own)[0] for own in endings))] = None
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
        names = [name for name in tree[folder] if (suffix(name) in TABLE_SUFFIXES if folder else may_hold_labels(name))]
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
        tail = re.compile(f"(?:{wildcards(with_ending('', field)).pattern})$", re.IGNORECASE)
        for name, match in ((name, match) for name in names if (match := tail.search(name))):
            stem, ending = name[: match.start()], match.group().removeprefix(".")
            if suffixes_of_stem.get(composed(stem), set()).difference(asked if field in media else ()):
                yield name, (stem, f"{field}/{ending}" if "*" in field else ending)


def field_and_ending(companion: str) -> tuple[str, str]:
    """A file that was asked for with a star is listed after that name.

    >>> field_and_ending("TXT"), field_and_ending("_*.npz/_64x48.npz")
    (('txt', 'TXT'), ('_*.npz', '_64x48.npz'))
    """
    field, _, ending = companion.rpartition("/")
    return field or ending.lower(), ending


def with_ending(stem: str, ending: str) -> str:
    """
    >>> with_ending("a", "png"), with_ending("a", "_mask.png")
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


class Listing:
    """Of the files under `root`, or `only` those of them that a pattern matched."""

    def __init__(self, root: str, options: ReadOptions, only: Sequence[str] | None) -> None:
        self._root = root
        self._volume = volume_of(root, options)
        main_field = options.main_field
        if options.joined_on is not None and not holds_media(self._volume, root, is_media):
            main_field = ";".join(_TEXT_ORDER)  # a joined folder may hold only these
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
        rows = self._stored.read(numbers, lambda: self._rows(self._tree()), self._root)
        return [os.fsdecode(row).split("\0") for row in rows]

    def _rows(self, tree: Tree) -> Rows:
        return listing_rows(tree, self._rules)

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
        """Listings are named by their content, so that runs share them."""
        began = time.time_ns()
        stamps: dict[str, int] = {}
        tree = self._tree(stamps)
        folders = [digest_of(folder, sorted(tree[folder])) for folder in sorted(tree)]
        name = digest_of(key, folders)
        stored = cache.get(name, lambda: self._rows(tree), slot=digest_of("latest", key))
        if stamps and all(has_settled(stamp, began) for stamp in stamps.values()):
            cache.remember(key, {"stamps": stamps, "listing": name})
        return stored
