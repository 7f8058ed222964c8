"""Recognising shards."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats import manifest
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import is_media, is_shard, suffix
from wdsmodule.formats.sidecars import parse_sidecar
from wdsmodule.formats.source import Found
from wdsmodule.formats.tar.shard_list import ShardList
from wdsmodule.formats.walking import holds_media, walk_tree
from wdsmodule.storage.download import read_sidecar
from wdsmodule.storage.listing import stat
from wdsmodule.storage.location import Location, literal

_SCHEMES_IN_AN_INDEX = ("http", "https", "s3", "gs", "hf")


class Shards(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        return self.claims([place]) if place.kind == "pipe" or is_shard(place.name) else None

    def claim_among(self, files: list[Location], where: Location, context: Context) -> list[Claim] | None:
        shards = [file for file in files if is_shard(file.name)]
        return self.claims(context.own_split(shards, where)) if shards else None

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place, webdataset = directory.location, context.options.reading.webdataset
        names = [name for name in directory.files if is_shard(name)]
        if not names or webdataset is False:
            return None
        if webdataset is None and _holds_images_too(directory, len(names)):
            raise ConfigError(
                f"{place} holds both shards, such as {names[0]!r}, and image files. "
                "Set webdataset=True to read the shards, or webdataset=False to read the files."
            )
        _refuse_unfinished(place)
        if absent := sorted(context.sidecar(place).counts.keys() - set(names)):
            warn(f"{place} lacks shards that its manifest lists, {listed(absent, 5)}. Fetch them if they belong.")
        return self.claims(context.own_split(map(place.child, names), place))

    def open(self, places: list[Location], context: Context) -> Sequence[Found]:
        """Shards stay apart only if their labels stand for different class lists."""
        files = context.stat(places)
        for directory in {place.parent for place in places if place.kind == "local"}:
            _refuse_unfinished(directory)
        _refuse_repeated(places)
        sidecars = {file: context.sidecar(file.location.parent) for file in files}
        target_key = context.options.reading.target_key
        found = []
        for classes, group in groupby(files, lambda file: sidecars[file].classes_for(target_key)):
            shards = list(group)
            counts = {file: context.counts.get(file.location, sidecars[file].count(file)) for file in shards}
            found.append(
                ShardList(
                    context.origin,
                    shards,
                    context.options,
                    counts={file: count for file, count in counts.items() if count is not None},
                    listed_classes=classes,
                    digests={file: sidecars[file].digest(file) for file in shards},
                )
            )
        return found


@dataclass(frozen=True)
class NestedShards(Format):
    """Shards anywhere below a directory that holds nothing else to read."""

    shards: Shards

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place = directory.location
        paths = sorted(os.path.join(folder, name) for folder, names in walk_tree(place.url) for name in names)
        return self.shards.claim_among(list(map(place.child, paths)), place, context)


@dataclass(frozen=True)
class ShardIndexes(Format):
    """A wids index, or any other sidecar, which lists the shards to read."""

    shards: Shards

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if suffix(place.name) != "json":
            return None
        stat(place, context.options.limits)
        sidecar = parse_sidecar(place, read_sidecar(place, context.options.limits))
        if not sidecar or not sidecar.counts:
            raise ConfigError(f"{place} is no list of shards. Give a wids index, a manifest, or a JSON Lines table.")
        counts = {_listed_shard(name, place): count for name, count in sidecar.counts.items()}
        context.counts |= counts
        return self.shards.claims(context.own_split(counts, place))


def _listed_shard(name: str, index: Location) -> Location:
    scheme, is_url, _ = name.partition("://")
    if name.startswith("pipe:") or (is_url and scheme not in _SCHEMES_IN_AN_INDEX):
        raise ConfigError(
            f"{index} lists a command or an unusual URL, which is never opened from a file. Name the shards yourself."
        )
    is_absolute = is_url or (index.kind == "local" and os.path.isabs(name))
    return literal(name) if is_absolute else index.parent.child(name)


def _holds_images_too(directory: Directory, shards: int) -> bool:
    """A preview picture beside the shards does not count."""
    if sum(map(is_media, directory.files)) > shards:
        return True
    return any(holds_media(f"{directory.location.url}/{folder}") for folder in directory.folders)


def _refuse_unfinished(directory: Location) -> None:
    if os.path.exists(f"{directory.url}/{manifest.UNFINISHED}"):
        raise ConfigError(f"{directory} is an unfinished `wdsmodule pack`. Run the same command again to finish it.")


def _refuse_repeated(places: list[Location]) -> None:
    if len(set(places)) < len(places):
        ((twice, _),) = Counter(places).most_common(1)
        raise ConfigError(f"{twice} is named twice, which would repeat its samples. To repeat data, use train_weights.")
