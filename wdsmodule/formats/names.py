"""What the names of files, fields and columns say about their content."""

from __future__ import annotations

import importlib
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from importlib.util import find_spec
from typing import Literal

IMAGE_SUFFIXES = frozenset(
    ["jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "jp2"]
)
PLUGIN_SUFFIXES = frozenset(["heic", "heif", "jxl"])  # images that Pillow decodes only with a plugin
UNREAD_IMAGE_SUFFIXES = frozenset(
    ["dcm", "dicom", "nii", "exr", "hdr", "dng", "cr2", "cr3", "nef", "arw", "psd", "tga", "pbm", "pnm", "j2k", "jpx"]
)
PICKLE_SUFFIXES = frozenset(["pyd", "pkl", "pickle", "pth", "pt"])
PICKLE_REMEDY = "Such files are pickles, which are never loaded. Store them as npy or safetensors, or pass a Dataset"
NUMPY_SUFFIXES = frozenset(["npy", "npz", "ten"])  # the last is WebDataset's own
SAFETENSORS = "safetensors"  # often a model's weights, so it makes samples only where no other file does
ARRAY_SUFFIXES = NUMPY_SUFFIXES | {SAFETENSORS}
COMPANION_SUFFIXES = frozenset(["txt", "caption", "cls", "json"])  # such a file belongs to the image of its stem
TABLE_SUFFIXES = frozenset(["csv", "tsv", "jsonl", "ndjson", "parquet"])
LABEL_KEYS = ("label", "labels", "cls", "class", "class_id", "class_name", "category", "synset")
CAPTION_KEYS = ("caption", "captions", "text", "txt", "prompt", "title")
FILE_COLUMNS = (
    *("file_name", "file", "image", "filename", "filepath", "file_path", "path", "image_path", "image_file"),
    *("image_name", "img", "img_path", "img_name", "imageid", "image_id", "name"),
)
IMAGE_COLUMN_SUFFIX = ".img"  # marks the field of an image column whose name does not say so
STORED_TARGET = "stored_target"  # where SampleWriter keeps a target that is no plain label or caption
UNNAMED_TARGET = "target"  # what a table of two columns calls its second, if the header says nothing

_SHARD = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|dev)|"
    r"(?P<test>test(?:ing)?|eval(?:uation)?))(?:set|data)?(?![a-z])"
)
_LABEL_FILE = re.compile(r"label|annot|ground_?truth|(?<![a-z])(train|val|test)", re.IGNORECASE)
_LIST_SUFFIXES = ("txt", "json", "xls", "xlsx")
_LITTER = frozenset(["__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"])

FieldKind = Literal["image", "array", "plugin image", "label", "caption", "json", "other"]
MEDIA_KINDS: tuple[FieldKind, ...] = ("image", "array", "plugin image")
_PLUGINS = {"pillow_heif": ("heic", "heif"), "pi_heif": ("heic", "heif"), "pillow_jxl": ("jxl",)}
INSTALL_PLUGINS = "Run `pip install pillow-heif` for HEIC, or `pip install pillow-jxl-plugin` for JPEG XL"


def suffix(name: str) -> str:
    _, dot, last = name.rpartition(".")
    return last.lower() if dot else ""


def is_media(name: str) -> bool:
    return (last := suffix(name)) in IMAGE_SUFFIXES or last in ARRAY_SUFFIXES or last in PLUGIN_SUFFIXES


def is_surely_media(name: str) -> bool:
    return is_media(name) and suffix(name) != SAFETENSORS


def may_hold_labels(name: str) -> bool:
    """Say whether a file among images is named like a table of their labels."""
    return suffix(name) in TABLE_SUFFIXES or (suffix(name) in _LIST_SUFFIXES and is_named_like_labels(name))


def is_named_like_labels(name: str) -> bool:
    return bool(_LABEL_FILE.search(name.rpartition("/")[2]))


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def shard_stem(name: str) -> str:
    return _SHARD.sub("", name)


def composed(text: str) -> str:
    """Normalise text to NFC, since macOS writes accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in _LITTER


@lru_cache(maxsize=1 << 16)
def split_of(name: str) -> str | None:
    """Return the split that a file name mentions last.

    >>> split_of("imagenet1k-validation-07.tar"), split_of("latest-0.tar")
    ('val', None)
    """
    return next((match.lastgroup for match in reversed(list(_SPLIT.finditer(name.lower())))), None)


def is_split_name(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name.lower()))


def split_folders(folders: Collection[str]) -> list[str]:
    """Return the folders that are splits. Among many folders, "train" and "test" alone may well be classes.

    >>> split_folders(["seg_train", "seg_test", "docs"]), split_folders(["bullet_train", "test_tube"])
    (['seg_train', 'seg_test'], [])
    """
    families: dict[str, list[str]] = {}
    for name in filter(split_of, folders):
        families.setdefault(_SPLIT.sub("", name.lower()), []).append(name)
    for rest, names in sorted(families.items()):
        splits = set(map(split_of, names))
        if (len(splits) > 1 and ("val" in splits or len(folders) < 10)) or (not rest and len(names) == len(folders)):
            return names
    return []


def split_in_path(path: str) -> str | None:
    """Return the split that a path ends in, or lies directly in.

    >>> [split_in_path(path) for path in ("coco/val2017", "set/train/images/", "test/set/images")]
    ['val', 'train', None]
    """
    *_, above, name = ["", *path.rstrip("/").split("/")]
    return split_of(name) or (split_of(above) if is_split_name(above) else None)


@lru_cache(maxsize=4096)
def field_kind(field: str) -> FieldKind:
    """
    >>> [field_kind(field) for field in ("img.png", "cls.txt", "txt.gz", "img_name")]
    ['image', 'label', 'caption', 'other']
    """
    *before, last = field.removesuffix(".gz").split(".")
    if last in IMAGE_SUFFIXES or last in ("img_content", "image", "img"):
        return "image"
    if last in ARRAY_SUFFIXES:
        return "array"
    if last in PLUGIN_SUFFIXES:
        return "plugin image"
    if (before[-1] if before and last == "txt" else last) in ("cls", "class", "label"):
        return "label"
    if last in ("txt", "text", "caption"):
        return "caption"
    return "json" if last == "json" else "other"


def is_media_field(field: str) -> bool:
    return field_kind(field) in MEDIA_KINDS


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    """Normalise a header, so that "File Name", "file-name" and "file_name" are the same column."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@lru_cache(maxsize=256)
def alternatives(key: str) -> tuple[tuple[str, str], ...]:
    """Split a key into (field, path within it) pairs.

    >>> alternatives("CLS;json:meta.label")
    (('cls', ''), ('json', 'meta.label'))
    """
    pairs = (option.strip().partition(":") for option in key.split(";"))
    return tuple((field.lower().lstrip("."), path) for field, _, path in pairs)


@lru_cache(maxsize=256)
def fields_named(*keys: str | None) -> frozenset[str]:
    """Return every field that the keys may mean. An array's or a column's field may be named without its suffix."""
    names = (name for key in keys if key for name, _ in alternatives(key))
    return frozenset(field for name in names for field in spellings(name))


@lru_cache(maxsize=256)
def spellings(name: str) -> tuple[str, ...]:
    return name, f"{name}.npy", name + IMAGE_COLUMN_SUFFIX


@lru_cache(maxsize=256)
def wildcards(name: str) -> re.Pattern[str]:
    """Compile a name in which a star stands for one part, between underscores.

    >>> [bool(wildcards("latents_*").fullmatch(name)) for name in ("latents_96x128", "latents_flipped_96x128")]
    [True, False]
    """
    return re.compile("[^_]+".join(map(re.escape, name.split("*"))))


def without_media_suffix(key: str) -> str:
    """Return a key in the form that is the same for a file, a member of a shard and a table's row.

    >>> [without_media_suffix(key) for key in ("./cat/1.png", "cat/1", "cat/v1.2")]
    ['cat/1', 'cat/1', 'cat/v1.2']
    """
    key = key.replace("\\", "/").removeprefix("./")
    stem, _, ending = key.rpartition(".")
    has_suffix = stem and (is_media(key) or ending.lower() in COMPANION_SUFFIXES)
    return composed(stem if has_suffix else key)


def path_parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def folder_levels(folder_paths: Iterable[str]) -> tuple[list[list[str]], int]:
    """Return the parts of each non-empty path, and the first depth at which the paths differ, or else the deepest.

    >>> folder_levels(["./set/cat", "set/dog/young", ""])
    ([['set', 'cat'], ['set', 'dog', 'young']], 1)
    """
    paths = [parts for parts in map(path_parts, folder_paths) if parts]
    levels = [set(names) for names in zip(*paths, strict=False)]
    shared = next((depth for depth, names in enumerate(levels) if len(names) > 1), len(levels))
    return paths, min(shared, max(map(len, paths), default=1) - 1)


def has_metadata(fields: Iterable[str]) -> bool:
    return any(field_kind(field) in ("label", "json") for field in fields)


def _installed_plugins() -> list[str]:
    return [name for name in _PLUGINS if name in sys.modules or find_spec(name)]


def plugin_suffixes() -> frozenset[str]:
    return frozenset(ending for name in _installed_plugins() for ending in _PLUGINS[name])


def register_plugins() -> None:
    """Pillow's plugins for HEIC and JPEG XL are used if the user has installed one."""
    for name in _installed_plugins():
        plugin = importlib.import_module(name)  # importing is enough to register JPEG XL
        if hasattr(plugin, "register_heif_opener"):
            plugin.register_heif_opener()
