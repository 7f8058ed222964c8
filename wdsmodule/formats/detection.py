"""From the user's paths to the containers that they name."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import cast

from wdsmodule.config.rules import DataPaths, DatasetObject, FrameObject, PathName, data_paths
from wdsmodule.errors import ConfigError
from wdsmodule.formats.arrow import ArrowFiles
from wdsmodule.formats.folder import Folders, FolderTables, LooseFiles, SafetensorsFolders, SplitFolders, ZipWrappers
from wdsmodule.formats.format import Claim, Context, Nested
from wdsmodule.formats.names import suffix
from wdsmodule.formats.shard_index import ShardIndexes
from wdsmodule.formats.source import ReadOptions, UnopenedSource
from wdsmodule.formats.table import Tables, TableSource
from wdsmodule.formats.table_index import Frame
from wdsmodule.formats.tar import Shards
from wdsmodule.formats.user_dataset import object_sources
from wdsmodule.formats.volume import require_local
from wdsmodule.parallel import garbage_collection_paused
from wdsmodule.storage.location import Location, parse, with_options
from wdsmodule.storage.service import Missing

_SHARDS = Shards()
_ARROW = ArrowFiles()
FORMATS = (
    ShardIndexes(_SHARDS),
    _SHARDS,
    _ARROW,
    Tables(),
    FolderTables(),
    SplitFolders(),
    ZipWrappers(),
    Folders(),
    LooseFiles(),
    Nested(_SHARDS),
    Nested(_ARROW),
    SafetensorsFolders(),
)


def find(
    paths: DataPaths, options: ReadOptions, split: str | None, seen_splits: set[str] | None = None
) -> list[UnopenedSource]:
    """Return the sources that `paths` name, in order, with neighbouring shards joined.

    Every split that the search meets is added to `seen_splits`.
    """
    entries = data_paths("A data path", paths)
    if not entries:
        raise ConfigError("A list of data paths is empty. Give a directory, file, pattern or URL.")
    sources: list[UnopenedSource] = []
    for are_objects, run in groupby(entries, lambda entry: isinstance(entry, DatasetObject)):
        if are_objects:
            sources += [source for entry in run for source in _object_sources(cast(DatasetObject, entry), options)]
        else:
            places = [place for entry in run for place in parse(cast(PathName, entry))]
            sources += _find_at(with_options(places, options.storage_options), options, split, seen_splits)
    return sources


def _object_sources(entry: DatasetObject, options: ReadOptions) -> Sequence[UnopenedSource]:
    if isinstance(entry, FrameObject):
        return [TableSource(Frame(entry), options)]
    return object_sources(entry.dataset, options)


@garbage_collection_paused()  # the search makes several lasting objects for each file
def _find_at(
    places: list[Location], options: ReadOptions, split: str | None, seen_splits: set[str] | None
) -> list[UnopenedSource]:
    origin = str(places[0]) + (f" and {len(places) - 1:,} more" if len(places) > 1 else "")
    context = Context(FORMATS, options, split, origin)
    if seen_splits is not None:
        context.seen_splits = seen_splits
    claims = [claim for place in places for claim in _claim(place, context, alone=len(places) == 1)]
    sources: list[UnopenedSource] = []
    for format, run in groupby(claims, lambda claim: claim.format):
        opened = format.open([claim.place for claim in run], context)
        _check_webdataset(opened[0], options.webdataset, is_shards=format is _SHARDS)
        sources += opened
    return sources


def _check_webdataset(source: UnopenedSource, webdataset: bool | None, *, is_shards: bool) -> None:
    if webdataset is not None and webdataset != is_shards:
        held = source.kind if is_shards else f"a {source.kind}"
        raise ConfigError(
            f"{source.origin} holds {held}, but webdataset={webdataset}. "
            "Use ImageDataModule and leave webdataset unset, or give another path."
        )


def _claim(place: Location, context: Context, *, alone: bool) -> list[Claim]:
    if place.name.lower().endswith((".yaml", ".yml")):
        raise ConfigError(
            f"{place} is YAML, which lists no samples. For YOLO's, give the folders of images that it names."
        )
    if not place.is_glob:
        return _claim_one(place, context, alone=alone)
    matched = context.matches(place)
    if not matched:
        raise ConfigError(f"The pattern {place} matches nothing. Check the directory and the file names.")
    claims = _claim_among(matched, place, context)
    return claims or [claim for match in matched for claim in _claim_one(match, context, alone=False)]


def _claim_among(files: list[Location], where: Location, context: Context) -> list[Claim] | None:
    return context.first_claims(lambda format: format.claim_among(files, where, context))


def _claim_one(place: Location, context: Context, *, alone: bool) -> list[Claim]:
    if place.kind == "local" and context.volume(place).is_directory(place.url):
        return context.claim_directory(place)
    if place.kind in ("http", "fsspec") and suffix(place.name) == "zip":
        require_local(place)
    claims = context.first_claims(lambda format: format.claim_file(place, context))
    if claims is None and place.kind != "local":
        claims = _claim_remote_directory(place, context, alone=alone)
    return claims or _SHARDS.claims([place])  # a shard may have any name


def _claim_remote_directory(place: Location, context: Context, *, alone: bool) -> list[Claim] | None:
    if place.kind == "http" and (named := context.sidecar(place).counts):
        return _claim_among([place.child(name) for name in named], place, context)
    files: list[Location] = []
    if place.url == place.path:  # a signed URL cannot be listed
        with suppress(Missing):
            files = context.matches(place.globbed("*"))
            if claims := _claim_among(files, place, context):
                return claims
            if place.kind != "http":
                files = context.matches(place.globbed("*/*"))
                if claims := _claim_among(files, place, context):
                    return claims
                files = context.matches(place.globbed("*/*/*")) or files
    claims = _claim_among(files, place, context)
    if claims is None and alone and (files or place.path.endswith("/")):
        raise ConfigError(f"{place} lists no shards and has no manifest. Name the shards with a brace pattern.")
    return claims
