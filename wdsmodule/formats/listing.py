"""The samples among loose files, in torchvision's order: which files make one, and which are left out."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wdsmodule.formats.names import (
    COMPANION_SUFFIXES,
    IMAGE_SUFFIXES,
    INSTALL_PLUGINS,
    NUMPY_SUFFIXES,
    PLUGIN_SUFFIXES,
    SAFETENSORS,
    TABLE_SUFFIXES,
    UNREAD_IMAGE_SUFFIXES,
    alternatives,
    composed,
    field_kind,
    fields_named,
    is_media,
    may_hold_labels,
    plugin_suffixes,
    suffix,
    wildcards,
)
from wdsmodule.formats.source import (
    MOST_LEFT_OUT_NAMES,
    ReadOptions,
)
from wdsmodule.formats.volume import (
    Tree,
    has_settled,
    holds_media,
    volume_of,
    zip_of,
)
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.records import Records, Rows

_LISTING_VERSION = 7
_WHOLE_ENDING = ("_", "-")  # such an ending follows the stem without a dot
_TEXT_ORDER = ("txt", "caption", "cls", "json")
_KOHYA_TEXT_ENCODINGS = ("_te_outputs.npz", "_flux_te.npz", "_sd3_te.npz")  # they lie beside kohya's latents
_MAY_FOLLOW_A_SUFFIX = ("txt", "caption", "json")  # as in a.jpg.txt
_MOST_NAMED = 3


@dataclass(frozen=True)
class ListingRules:
    """All that decides a listing, besides the names of the files. The class's name is part of the cache key."""

    main_field: str | None
    asked: Sequence[str]  # the endings of further images that belong to a sample
    plugin_suffixes: frozenset[str]
    only: frozenset[str] | None  # the paths that a pattern matched
    keeps_all_files: bool


def _listing_rows(tree: Tree, rules: ListingRules) -> Rows:
    """One record per sample: its relative path, then the endings of the files that share its stem.

    An image is a sample of its own, unless it has an ending in `rules.asked` and lies beside another image.
    """
    asked, only = rules.asked, rules.only
    present = {suffix(name) for names in tree.values() for name in names}
    media = _media_suffixes(present if only is None else set(map(suffix, only)), rules)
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
        if rules.keeps_all_files:
            _add_other_companions(companions, [name for name in names if name not in paired], media)
        top = folder.partition("/")[0]
        sizes.setdefault(top, 0)
        for name in names:
            path = f"{folder}/{name}" if folder else name
            if suffix(name) in media and name not in paired and (only is None or path in only):
                endings = companions.get(composed(name.rpartition(".")[0]), ())
                field_sets[(suffix(name), *(field_and_ending(companion)[0] for companion in endings))] = None
                sizes[top] += 1
                yield os.fsencode("\0".join([path, *endings]))
    return {
        "sizes": sizes,
        "field_sets": list(field_sets),
        "tables": _tables(tree),
        "left out": list(_left_out(tree, present, media, sizes, rules)),
        "other files": _other_files(tree, present - media),
        # These stay out of the records, whose digest checkpoints keep.
        "after the suffix": [ending for ending in _MAY_FOLLOW_A_SUFFIX if ending in present and _follows(ending, tree)],
    }


def _follows(ending: str, tree: Tree) -> bool:
    names = (name for names in tree.values() for name in names if name.endswith(ending))
    return any(is_media(name.removesuffix(f".{ending}")) for name in names)


def _other_files(tree: Tree, suffixes: set[str]) -> list[str]:
    """Return one file of each of a few suffixes."""
    paths = (os.path.join(folder, name) for folder in sorted(tree) for name in sorted(tree[folder]))
    first_of_suffix: dict[str, str] = {}
    for path in paths if suffixes else ():
        if suffix(os.path.basename(path)) in suffixes:
            first_of_suffix.setdefault(suffix(os.path.basename(path)), path)
        if len(first_of_suffix) == min(len(suffixes), _MOST_NAMED):
            break
    return list(first_of_suffix.values())


def _add_other_companions(companions: dict[str, list[str]], names: list[str], media: Set[str]) -> None:
    """Give each image every file whose name goes on after its stem, such as a.xml, a.jpg.xml and a.depth.npy."""
    stems = {composed(name.rpartition(".")[0]) for name in names if suffix(name) in media}
    for name in (name for name in names if suffix(name) not in media | IMAGE_SUFFIXES):
        starts = (dot.start() for dot in reversed(list(re.finditer(r"\.", name))))
        if (end := next((end for end in starts if composed(name[:end]) in stems), None)) is None:
            continue
        ending, known = name[end + 1 :], companions.setdefault(composed(name[:end]), [])
        is_read_anyway = ending in known or (
            is_media(f".{ending.rpartition('.')[0]}") and suffix(name) in _MAY_FOLLOW_A_SUFFIX
        )
        if not is_read_anyway:
            # Under its own name, a further label or caption would change how the sample is read.
            is_inert = field_kind(ending.lower()) in ("other", "array", "plugin image")
            known.append(ending if is_inert else f"original_{ending.lower().replace('.', '_')}/{ending}")


def _left_out(
    tree: Tree, present: set[str], media: Set[str], sizes: Mapping[str, int], rules: ListingRules
) -> Iterator[list[Any]]:
    """Yield the fields of a `LeftOut`, after its origin, for each reason for which images give no samples."""
    if rules.only is not None:
        return
    if media <= NUMPY_SUFFIXES:
        reasons = {"has no array beside it. Encode it too": IMAGE_SUFFIXES}
    elif media <= IMAGE_SUFFIXES | PLUGIN_SUFFIXES | {SAFETENSORS} and not rules.main_field:
        reasons = {
            f"cannot be decoded. {INSTALL_PLUGINS}": PLUGIN_SUFFIXES - media,
            "is of a format that is not read. Convert it, or pass a Dataset that reads it": UNREAD_IMAGE_SUFFIXES,
        }
    else:
        return
    for reason, suffixes in reasons.items():
        paths = _without_a_sample(tree, suffixes & present, media)
        are_apart_from_arrays = media <= NUMPY_SUFFIXES and len(paths) == _count(tree, suffixes)
        if paths and not are_apart_from_arrays:
            folders = {path.partition("/")[0] for path in paths if "/" in path}
            yield [paths[:MOST_LEFT_OUT_NAMES], len(paths), reason, sorted(top for top in folders if not sizes[top])]


def _count(tree: Tree, suffixes: Set[str]) -> int:
    return sum(suffix(name) in suffixes for names in tree.values() for name in names)


def _without_a_sample(tree: Tree, suffixes: Set[str], media: Set[str]) -> list[str]:
    """Return the files of some suffixes whose stem no sample has."""
    paths = []
    for folder in sorted(tree) if suffixes else ():
        stems = {name.rpartition(".")[0] for name in tree[folder] if suffix(name) in media}
        names = (name for name in tree[folder] if suffix(name) in suffixes and name.rpartition(".")[0] not in stems)
        paths += [os.path.join(folder, name) for name in sorted(names)]
    return paths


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
    return tables[:_MOST_NAMED]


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
    """Split a companion as the listing stores it. A file that matched a field with a star is stored as field/ending.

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
        self._rules = ListingRules(main_field, asked, plugin_suffixes(), self._only, options.keeps_all_files)
        key = key_of(_LISTING_VERSION, root, self._rules)
        self._stamps: dict[str, int] = {}  # of its folders
        self._stored = self._unchanged(options.cache, key) or self._made_anew(options.cache, key)

    @property
    def records(self) -> Records:
        return self._stored.records

    @property
    def folders(self) -> list[str]:
        """The folders on a disk that hold its files. Empty for a zip or a pattern."""
        return [] if zip_of(self._root) else [os.path.join(self._root, folder) for folder in self._stamps]

    @property
    def stamp(self) -> str:
        return digest_of(sorted(self._stamps.items()))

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
                self._stamps = last["stamps"]
                return cache.load(last["listing"])
        return None

    def _made_anew(self, cache: Cache, key: str) -> StoredRecords:
        """List the files again. A listing is named by its content, so that runs share it."""
        began = time.time_ns()
        stamps = self._stamps = {}
        tree = self._tree(stamps)
        folders = [digest_of(folder, sorted(tree[folder])) for folder in sorted(tree)]
        name = digest_of(key, folders)
        stored = cache.get(name, lambda: _listing_rows(tree, self._rules), slot=digest_of("latest", key))
        if stamps and all(has_settled(stamp, began) for stamp in stamps.values()):
            cache.remember(key, {"stamps": stamps, "listing": name})
        return stored
