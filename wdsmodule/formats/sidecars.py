"""Counts and class names from the small files that tools leave beside shards, our manifest among them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.errors import ConfigError, DataError, ShardError
from wdsmodule.hashing import digest_of
from wdsmodule.parallel import map_threads
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.compression import BadCompression
from wdsmodule.storage.fetch import matches, read_sidecar, read_small_file, stat, unreachable_sidecar
from wdsmodule.storage.location import File, Location, service_of
from wdsmodule.storage.service import REQUESTS_AT_ONCE, Access, Unreachable
from wdsmodule.storage.sharing import published
from wdsmodule.text import decode_text

MANIFEST = "wdsmodule.json"
_FORMAT = "wdsmodule-manifest"
_VERSION = 1
UNFINISHED = ".wdsmodule-packing"  # stands beside the shards until `pack` has written them all
_NAMES = (MANIFEST, "_info.json", "info.json", "sizes.json", "shardindex.json")
_CLASS_NAMES = "the class names that the labels stand for"
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


@dataclass
class Sidecar:
    counts: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # a count holds only while its shard has this size
    classes: list[str] | None = None
    is_manifest: bool = False
    digests: dict[str, str] = field(default_factory=dict)
    label_field: str | None = None  # set if the label's field has an unusual name
    made_from: list[dict[str, Any]] | None = None  # for the output of SampleWriter

    def _holds_for(self, file: File) -> bool:
        return file.size is None or self.sizes.get(file.location.name, file.size) == file.size

    def count(self, file: File) -> int | None:
        return self.counts.get(file.location.name) if self._holds_for(file) else None

    def digest(self, file: File) -> str | None:
        return self.digests.get(file.location.name) if self._holds_for(file) else None


def parse_sidecar(location: Location, content: bytes | None, doubts: Doubts) -> Sidecar | None:
    """Read our manifest, timm's info, a wids index or open_clip's sizes, whichever `content` is."""
    if content is None:
        return None
    try:
        document = json.loads(content)
        if document.get("format") == _FORMAT:
            return _parse_manifest(location, document)
        if "shardlist" in document:
            counts = {entry["url"]: entry["nsamples"] for entry in document["shardlist"]}
        elif "splits" in document:
            splits = document["splits"].values()
            counts = {n: c for split in splits for n, c in zip(split["filenames"], split["shard_lengths"], strict=True)}
        else:
            counts = document
        return Sidecar({name: _count(count) for name, count in counts.items()})
    except ConfigError:
        raise
    except MALFORMED:
        is_error_page = location.kind != "local" and content.lstrip().startswith(b"<")  # for a name that is not there
        if location.name == MANIFEST and not is_error_page:
            finding = f"{location} is damaged, so the class names that its labels stand for are unknown."
            doubts.settle([Doubt("unread_sidecar", finding, "Fetch it again, or pack the data again.")])
        return None


def _count(value: Any) -> int:
    if isinstance(value, bool) or int(value) < 0:
        raise ValueError
    return int(value)


def _parse_manifest(location: Location, document: dict[str, Any]) -> Sidecar:
    if document["version"] > _VERSION:
        raise ConfigError(f"{location} has version {document['version']}, from a later release. Upgrade wdsmodule.")
    shards, classes = document["shards"], document.get("classes")
    return Sidecar(
        {entry["name"]: _count(entry["samples"]) for entry in shards},
        {entry["name"]: entry["bytes"] for entry in shards if entry.get("bytes")},
        None if classes is None else [str(name) for name in classes],
        is_manifest=True,
        digests={entry["name"]: str(entry["digest"]) for entry in shards if entry.get("digest")},
        label_field=document.get("label_field"),
        made_from=document.get("made_from"),
    )


def write_manifest(
    path: Path,
    shards: Iterable[Sequence[object]],
    classes: Sequence[str] | None,
    label_field: str | None = None,
    made_from: Sequence[object] | None = None,
) -> None:
    """Write a manifest of (name, samples, bytes, digest) entries. The last two may be None."""
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "classes": None if classes is None else list(classes),
        "label_field": label_field,
        "shards": [dict(zip(("name", "samples", "bytes", "digest"), shard, strict=True)) for shard in shards],
    }
    if made_from:
        document["made_from"] = made_from
    with published(path) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")


def _load(location: Location, access: Access) -> Sidecar | None:
    needed_for = _CLASS_NAMES if location.name == MANIFEST else ""
    return parse_sidecar(location, read_sidecar(location, access, needed_for), access.doubts)


def directory_sidecar(directory: Location, access: Access) -> Sidecar:
    """Merge the sidecars that a directory has under their usual names; our manifest has the last word."""
    merged = Sidecar()
    if directory.kind == "pipe":
        return merged
    names = _NAMES[:1] if directory.kind == "local" else _NAMES  # local shards are counted by their indexes
    for sidecar in reversed(list(map_threads(lambda name: _load(directory.child(name), access), names, len(names)))):
        if sidecar:
            counts = {name.rpartition("/")[2]: count for name, count in sidecar.counts.items()}
            merged = replace(sidecar, counts=merged.counts | counts)
    if not merged.is_manifest:
        merged.classes = _class_names(directory, access)
    return merged


def _class_names(directory: Location, access: Access) -> list[str] | None:
    """Read classnames.txt in the directory or one level above it, where clip-benchmark puts it."""
    inside_host = directory.kind == "local" or directory.parent.path.count("/") >= 2
    for place in (directory, directory.parent) if inside_host else (directory,):
        content = read_sidecar(place.child("classnames.txt"), access, _CLASS_NAMES)
        if content and not content.lstrip().startswith(b"<"):
            return [line.strip() for line in decode_text(content)[0].strip().splitlines()]
    return None


def _counts_key(directory: Location) -> str:
    return digest_of("counts", directory.unsigned, service_of(directory))


def forget_counts(file: File, cache: Cache) -> None:
    """Have the next start read the statistics beside `file` again."""
    cache.forget(_counts_key(file.location.parent))


def scattered_counts(files: Sequence[File], access: Access) -> dict[File, int]:
    """Probe further for the counts of some shards of one directory: img2dataset's statistics, then any wids index."""
    names = {file: digest_of(file.identity) for file in files}

    def ask(earlier: dict[str, int] | None) -> dict[str, int]:
        known = earlier or {}
        fetched = _from_statistics([file for file in files if names[file] not in known or not file.version], access)
        return known | {names[file]: count for file, count in fetched.items()}

    key = _counts_key(files[0].location.parent)
    known = access.cache.value_for_this_run(key, ask, suffices=lambda counts: set(names.values()) <= counts.keys())
    return {file: known[name] for file, name in names.items() if name in known} or _from_any_index(files, access)


def _from_statistics(files: Sequence[File], access: Access) -> dict[File, int]:
    def successes(file: File) -> int | None:
        location = file.location.parent.child(file.location.name.partition(".")[0] + "_stats.json")
        try:
            statistics = File(location, None, "") if location.kind == "http" else stat(location, access)
            return _count(json.loads(read_small_file(statistics, access.limits))["successes"])
        except Unreachable as error:
            access.doubts.settle([unreachable_sidecar(error)])
        except (ShardError, BadCompression, *MALFORMED):
            pass
        return None

    if not files or (first := successes(files[0])) is None:
        return {}
    counts = zip(files, [first, *map_threads(successes, files[1:], REQUESTS_AT_ONCE)], strict=True)
    return {file: count for file, count in counts if count is not None}


def _from_any_index(files: Sequence[File], access: Access) -> dict[File, int]:
    impatient = replace(access, limits=replace(access.limits, retries=1))  # many servers cannot list at all
    with suppress(DataError):
        candidates = matches(files[0].location.parent.globbed("*.json"), impatient)
        for location in [place for place in candidates if place.name not in _NAMES][:8]:
            if sidecar := _load(location, access):
                named = {name.rpartition("/")[2]: count for name, count in sidecar.counts.items()}
                if counts := {file: named[file.location.name] for file in files if file.location.name in named}:
                    return counts
    return {}
