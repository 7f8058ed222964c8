"""A JSON file that lists the shards to read: a wids index, or any other sidecar."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from wdsmodule.errors import ConfigError
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import is_media, is_shard, is_split_name, suffix
from wdsmodule.formats.sidecars import MALFORMED, MANIFEST, parse_sidecar
from wdsmodule.formats.tar import Shards
from wdsmodule.formats.volume import is_in_zip
from wdsmodule.storage.fetch import read_sidecar, stat
from wdsmodule.storage.location import Location, literal

_SCHEMES_IN_AN_INDEX = ("http", "https", "s3", "gs", "hf")
_MOST_NESTED_INDEXES = 8
_MOST_DOCUMENTS_TRIED = 4

_Entry = tuple[Location, int, str]  # a shard, its count, and the name of the split or data set that lists it


@dataclass(frozen=True)
class ShardIndexes(Format):
    shards: Shards

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if place.kind == "pipe" or suffix(place.name) != "json" or is_in_zip(place):
            return None
        stat(place, context.options.access)
        if place.kind == "local" and not _mentions_shards(place.url):
            return None  # a table, which may be too large to parse at every start
        entries = _entries(place, context)
        lists_shards = not all(is_media(shard.name) for shard, _, _ in entries)
        if place.kind == "local" and not lists_shards and place.name != MANIFEST:
            return None  # it may be a table
        if not entries:
            raise ConfigError(f"{place} is no list of shards. Give a wids index, a manifest, or an array of records.")
        context.counts |= {shard: count for shard, count, _ in entries}
        shards = dict.fromkeys(shard for shard, _, _ in entries)
        return self.shards.claims(context.of_this_split(shards, place, _declared_splits(entries)))

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        """Shards are read through an index beside them if that gives them splits."""
        documents = [name for name in directory.files if suffix(name) == "json" and not name.endswith("_stats.json")]
        if not any(map(is_shard, directory.files)) or is_in_zip(directory.location):
            return None
        for place in map(directory.location.child, documents[:_MOST_DOCUMENTS_TRIED]):
            with open(place.url, "rb") as file:
                is_nested_index = b'"datasets"' in (start := file.read(1 << 16)) and b'"wids_version"' in start
            if is_nested_index and _declared_splits(_entries(place, context)):
                return self.claim_file(place, context)
        return None


def _declared_splits(entries: list[_Entry]) -> dict[Location, str]:
    """Data sets named "train" and "test" are splits, while "laion" and "coyo_train" are parts of one set."""
    names = {shard: name for shard, _, name in entries}
    return names if any(map(is_split_name, names.values())) and all(names.values()) else {}


def _mentions_shards(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    return len(start) < 1 << 16 or bool(re.search(rb"shard|\.tar|\.tgz", start))


def _entries(index: Location, context: Context) -> list[_Entry]:
    content = read_sidecar(index, context.options.access, "the shards to read") or b""
    document = None
    with suppress(ValueError, RecursionError):
        document = json.loads(content)
    if isinstance(document, dict) and ("shardlist" in document or "wids_version" in document):
        try:
            return list(_wids_entries(document, index, "", context))
        except ConfigError:
            raise
        except MALFORMED as error:
            raise ConfigError(f"{index} is no valid wids index ({error!r}). Write it again.") from None
    sidecar = parse_sidecar(index, content, context.options.doubts)
    counts = sidecar.counts if sidecar else {}
    return [(_listed(name, index, index.parent), count, "") for name, count in counts.items()]


def _wids_entries(
    document: dict[str, Any], index: Location, name: str, context: Context, depth: int = 0
) -> Iterator[_Entry]:
    if depth > _MOST_NESTED_INDEXES:
        raise ConfigError(f"{index} is one of several indexes that point to each other. Break that circle.")
    base = _listed(document["base"], index, index.parent) if document.get("base") else index.parent
    for shard in document.get("shardlist", ()):
        yield _listed(shard["url"], index, base), int(shard["nsamples"]), name
    for dataset in document.get("datasets", ()):
        inner, inner_index = {"base": document.get("base"), **dataset}, index
        if "source_url" in dataset:
            inner_index = _listed(dataset["source_url"], index, base)
            stat(inner_index, context.options.access)
            inner = json.loads(read_sidecar(inner_index, context.options.access, "shards to read") or b"")
        inner_name = name or str(dataset.get("name") or inner.get("name") or "")
        yield from _wids_entries(inner, inner_index, inner_name, context, depth + 1)


def _listed(name: str, index: Location, base: Location) -> Location:
    """Return the place that an index names. A relative name starts from `base`."""
    scheme, is_url, _ = name.partition("://")
    if name.startswith("pipe:") or (is_url and scheme not in _SCHEMES_IN_AN_INDEX):
        raise ConfigError(
            f"{index} lists a command or an unusual URL, which is never opened from a file. Name the shards yourself."
        )
    is_absolute = is_url or (index.kind == "local" and os.path.isabs(name))
    if not is_absolute:
        return base.child(name)
    is_same_store = index.kind == "fsspec" and scheme == index.scheme  # no other server gets the user's credentials
    return replace(literal(name), options=index.options if is_same_store else {})
