"""Splits and labels that lie in the names of tars, or of the folders in them."""

from __future__ import annotations

import re
from itertools import groupby
from typing import Any

import numpy as np

from wdsmodule.errors import listed, warn
from wdsmodule.formats.format import Context
from wdsmodule.formats.names import is_media_field, shard_stem, split_folders, split_of
from wdsmodule.formats.rearranged import Rearranged, keys_of
from wdsmodule.formats.shards.class_folders import ClassFolders, path_parts
from wdsmodule.formats.shards.source import ShardSource
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.formats.tar.imagenet import labelled_by_devkit
from wdsmodule.hashing import digest_of

_SYNSET = re.compile(r"n\d+")
_NUMBERED_SHARD = re.compile(
    r"(?<![a-z])(shard|part|chunk|batch|split|data|image|sample|file)s?(?![a-z])|^[0-9a-f_-]{6,}$"
)


def arranged(source: ShardSource, context: Context) -> Source:
    options = context.options
    by_folders = options.derives_labels and source.has_no_labels
    if (one_split := _own_split(source, context, by_folders=by_folders)) is not None:
        return one_split
    if not by_folders:
        return source
    if (validation := labelled_by_devkit(source)) is not None:
        return validation
    source.label_by_folders(options.named_classes)
    return source if source.contents.class_folders else _tar_per_class(source, options)


def _own_split(source: ShardSource, context: Context, *, by_folders: bool) -> Source | None:
    """Take one split's folder from a tar that holds several."""
    if context.split is None or len(source.shards) > 1 or not len(source) or not source.fingerprints.content:
        return None
    first_key = source.read(np.zeros(1, np.int64), lambda field: 0)[0].key
    if not any(map(split_of, {part for path in [*source.folders, first_key] for part in path_parts(path)})):
        return None

    def folder_of_each() -> dict[str, Any]:
        runs = groupby(key.rpartition("/")[0] for key in keys_of(source))
        return {"runs": [[folder, sum(1 for _ in run)] for folder, run in runs]}

    runs = context.options.cache.for_good(digest_of("folders", source.revision()), folder_of_each)["runs"]
    top = ClassFolders.among(folder for folder, _ in runs)
    splits = split_folders(top.names) if top else []
    if top is None or len(splits) < 2 or set(splits) <= set(context.options.named_classes):
        return None
    where = source.shards[0].location
    own = {place.name for place in context.own_split(map(where.child, splits), where)}
    inside = [path_parts(folder)[top.depth :] for folder, _ in runs]
    sizes = [size for _, size in runs]
    is_own = [bool(parts) and parts[0] in own for parts in inside]
    ids = np.flatnonzero(np.repeat(is_own, sizes))
    class_of_run = [parts[1] if mine and len(parts) > 1 else None for parts, mine in zip(inside, is_own, strict=True)]
    classes = sorted(set(filter(None, class_of_run)))
    if not by_folders or not classes:
        return Rearranged(source, ids=ids)
    places: dict[str | None, int] = {name: place for place, name in enumerate(classes)}
    labels = np.repeat([places.get(name, -1) for name in class_of_run], sizes)[ids]
    return Rearranged(source, ids=ids, classes=classes, labels=labels)


def _tar_per_class(source: ShardSource, options: ReadOptions) -> Source:
    """Take each tar for a class, unless their names only number them."""
    names = [shard_stem(file.location.name) for file in source.shards]
    has_only_images = all(is_media_field(field) for fields in source.contents.field_sets for field in fields)
    are_synsets = all(map(_SYNSET.fullmatch, names))
    is_settled = are_synsets or set(names) <= set(options.named_classes)
    are_numbered = len({re.sub(r"\d+", "", name) for name in names}) == 1
    sound_like_shards = any(_NUMBERED_SHARD.search(name.lower()) for name in names) or all(map(split_of, names))
    if not has_only_images or len(names) < 2 or (not is_settled and (are_numbered or sound_like_shards)):
        return source
    if not is_settled:
        warn(
            f"{source.origin} has no labels, so each tar is taken for a class: {listed(names, 5)}. "
            "List them in classes if that is right, or set target_type='none'."
        )
    classes = sorted(set(names))
    places = {name: place for place, name in enumerate(classes)}
    labels = np.repeat(np.array([places[name] for name in names], np.int32), source.block_sizes)
    return Rearranged(source, classes=classes, labels=labels)
