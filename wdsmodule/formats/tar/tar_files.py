"""Recognising shards."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats.folder.volume import Volume, holds_media
from wdsmodule.formats.folder.zip_archive import is_in_zip
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import is_media, is_shard, suffix
from wdsmodule.formats.shards.shard_list import ShardList, refuse_repeated
from wdsmodule.formats.sidecars import MANIFEST, Sidecar, parse_sidecar
from wdsmodule.formats.source import UnopenedSource
from wdsmodule.formats.tar.container import Tar
from wdsmodule.formats.tar.layouts import arranged
from wdsmodule.formats.written import Written, refuse_unfinished_output
from wdsmodule.storage.location import File, Location, literal
from wdsmodule.storage.reaching import read_sidecar, stat

_SCHEMES_IN_AN_INDEX = ("http", "https", "s3", "gs", "hf")


class Shards(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        return self.claims([place]) if place.kind == "pipe" or is_shard(place.name) else None

    def claim_among(self, files: list[Location], where: Location, context: Context) -> list[Claim] | None:
        shards = [file for file in files if is_shard(file.name)]
        return self.claims(context.own_split(shards, where)) if shards else None

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place, webdataset = directory.location, context.options.webdataset
        names = [name for name in directory.files if is_shard(name)]
        if not names or webdataset is False or is_in_zip(place):
            return None
        if webdataset is None and _holds_images_too(directory, len(names)):
            raise ConfigError(
                f"{place} holds both shards, such as {names[0]!r}, and image files. "
                "Set webdataset=True to read the shards, or webdataset=False to read the files."
            )
        refuse_unfinished_output(place)
        if absent := sorted(context.sidecar(place).counts.keys() - set(names)):
            warn(f"{place} lacks shards that its manifest lists, {listed(absent, 5)}. Fetch them if they belong.")
        return self.claims(context.own_split(map(place.child, names), place))

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        """Shards stay apart only if their labels stand for different class lists."""
        files = context.stat(places)
        refuse_repeated(places)
        found: list[ShardList] = []
        made_from = None
        for _, neighbours in groupby(files, lambda file: file.location.path.rpartition("/")[0]):
            shards = list(neighbours)
            directory = shards[0].location.parent
            if directory.kind == "local":
                refuse_unfinished_output(directory)
            sidecar = context.sidecar(directory)
            classes = sidecar.classes_for(context.options.label_field)
            if not found or found[-1].listed_classes != classes or sidecar.made_from != made_from:
                made_from = sidecar.made_from
                arrange = partial(Written, provenance=made_from) if made_from else partial(arranged, context=context)
                found.append(
                    ShardList(context.origin, [], Tar(), context.options, listed_classes=classes, arrange=arrange)
                )
            _add_shards(found[-1], shards, sidecar, context)
            if sidecar.ours and classes and context.options.has_labels and not context.options.named_classes:
                _check_unlisted([file for file in shards if sidecar.count(file) is None], context)
        return found


def _check_unlisted(shards: list[File], context: Context) -> None:
    """A manifest's class names hold only for the shards that it lists."""
    if not shards:
        return
    names = listed([file.location.name for file in shards], 3)
    finding = f"{shards[0].location.parent} has shards that its manifest does not list, or with other sizes: {names}"
    remedy = "Keep each pack in its own directory, and list those. If all share one class list, set classes."
    if shards[0].location.kind == "local" and _is_packed(shards[0], context):
        raise ConfigError(f"{finding}. They are from another `pack`, whose labels may mean other classes. {remedy}")
    warn(f"{finding}. Their labels get that manifest's class names. {remedy}")


def _is_packed(shard: File, context: Context) -> bool:
    source = ShardList(context.origin, [shard], Tar(), context.options).open()
    return any("name" in fields for fields in source.contents.field_sets)


def _add_shards(found: ShardList, shards: list[File], sidecar: Sidecar, context: Context) -> None:
    found.shards += shards
    if not sidecar.counts and not context.counts:
        return
    for file in shards:
        if (count := context.counts.get(file.location, sidecar.count(file))) is not None:
            found.counts[file] = count
        found.digests[file] = sidecar.digest(file)


@dataclass(frozen=True)
class ShardIndexes(Format):
    """A wids index, or any other sidecar, which lists the shards to read."""

    shards: Shards

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if suffix(place.name) != "json" or is_in_zip(place):
            return None
        stat(place, context.options.access)
        if place.kind == "local" and not _mentions_shards(place.url):
            return None  # a table, which may be too large to parse at every start
        sidecar = parse_sidecar(place, read_sidecar(place, context.options.access, "its shards"))
        lists_shards = sidecar is not None and sidecar.counts and not all(map(is_media, sidecar.counts))
        if place.kind == "local" and not lists_shards and place.name != MANIFEST:
            return None  # it may be a table
        if not sidecar or not sidecar.counts:
            raise ConfigError(f"{place} is no list of shards. Give a wids index, a manifest, or an array of records.")
        counts = {_listed_shard(name, place): count for name, count in sidecar.counts.items()}
        context.counts |= counts
        return self.shards.claims(context.own_split(counts, place))


def _mentions_shards(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    return len(start) < 1 << 16 or bool(re.search(rb"shard|\.tar|\.tgz", start))


def _listed_shard(name: str, index: Location) -> Location:
    scheme, is_url, _ = name.partition("://")
    if name.startswith("pipe:") or (is_url and scheme not in _SCHEMES_IN_AN_INDEX):
        raise ConfigError(
            f"{index} lists a command or an unusual URL, which is never opened from a file. Name the shards yourself."
        )
    is_absolute = is_url or (index.kind == "local" and os.path.isabs(name))
    if not is_absolute:
        return index.parent.child(name)
    is_same_store = index.kind == "fsspec" and scheme == index.scheme  # no other server gets the user's credentials
    return replace(literal(name), options=index.options if is_same_store else {})


def _holds_images_too(directory: Directory, shards: int) -> bool:
    """A preview picture beside the shards does not count."""
    if directory.images > shards:
        return True
    return any(holds_media(Volume(), f"{directory.location.url}/{folder}") for folder in directory.folders)
