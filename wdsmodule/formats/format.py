"""The interface by which a format claims files and directories, and the state of one search for a split's data."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from wdsmodule.doubts import Doubt
from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.names import (
    COMPANION_SUFFIXES,
    PICKLE_REMEDY,
    PICKLE_SUFFIXES,
    is_media,
    is_split_name,
    is_surely_media,
    shard_stem,
    split_folders,
    split_of,
    suffix,
)
from wdsmodule.formats.sidecars import Sidecar, directory_sidecar
from wdsmodule.formats.source import ReadOptions, UnopenedSource
from wdsmodule.formats.volume import Volume, has_settled, is_in_zip, volume_of
from wdsmodule.formats.written import refuse_unfinished_output
from wdsmodule.hashing import digest_of
from wdsmodule.storage.fetch import matches, stat_all
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.service import Missing

_WORTH_CACHING_ENTRIES = 5_000
_NAMES_LOOKED_AT = 1_000


class NoSuchSplit(ConfigError):
    """A path holds several splits, but not the one that is asked for."""


@dataclass(frozen=True)
class Directory:
    """What detection needs to know of a local directory: its visible entries, sorted."""

    location: Location
    files: list[str]  # without the images and arrays, and the files that share a stem with one
    folders: list[str]
    images: int  # how many images or arrays it holds

    @classmethod
    def listed(cls, location: Location, options: ReadOptions) -> Directory:
        cache, volume = options.cache, volume_of(location.url, options)
        key, began = digest_of("directory", location.url), time.time_ns()
        try:
            stamp = volume.stamp(location.url)
            if (cached := cache.recall(key)) and cached["stamp"] == stamp:
                return cls(location, **cached["entries"])
            entries = volume.entries(location.url)
        except OSError as error:
            raise ConfigError(f"{location} cannot be listed: {error.strerror}. Check its permissions.") from None
        files = [name for name, is_dir in entries if not is_dir]
        stems = [name.rpartition(".")[0] for name in files if is_surely_media(name)]
        summary: dict[str, Any] = {
            "files": sorted(filter(partial(_stands_alone, set(stems)), files)),
            "folders": sorted(name for name, is_dir in entries if is_dir),
            "images": len(stems),
        }
        if len(entries) >= _WORTH_CACHING_ENTRIES and has_settled(stamp, began):
            cache.remember(key, {"stamp": stamp, "entries": summary})
        return cls(location, **summary)


def _stands_alone(image_stems: set[str], name: str) -> bool:
    is_companion = suffix(name) in COMPANION_SUFFIXES and name.rpartition(".")[0] in image_stems
    return not is_media(name) and not is_companion


@dataclass(frozen=True)
class Claim:
    """A file or directory, and the format that will open it."""

    format: Format
    place: Location


class Format:
    """A format claims what it recognises, and then opens each run of neighbouring claims.

    Each way of claiming returns None to leave the place to the later formats. Formats have no state.
    """

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        return None

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        return None

    def claim_among(self, files: list[Location], where: Location, context: Context) -> list[Claim] | None:
        """Choose from the matches of a pattern, or from a remote listing. The files not chosen are ignored."""
        return None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        raise NotImplementedError

    def claims(self, places: Iterable[Location]) -> list[Claim]:
        return [Claim(self, place) for place in places]


@dataclass(frozen=True)
class Nested(Format):
    """Claims another format's files at any depth below a directory that holds nothing else to read."""

    format: Format

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place = directory.location
        if is_in_zip(place):
            return None
        paths = sorted(os.path.join(folder, name) for folder, names in Volume().walk(place.url) for name in names)
        return self.format.claim_among(list(map(place.child, paths)), place, context)


class Context:
    """One search for one split's data, and what it has learnt so far. With `split` None, every split is taken."""

    def __init__(self, formats: Sequence[Format], options: ReadOptions, split: str | None, origin: str) -> None:
        self.formats = formats
        self.options = options
        self.split = split
        self.origin = origin  # the user's paths, as messages show them
        self.seen_splits: set[str] = set()
        self.counts: dict[Location, int] = {}  # from an index file that the user named
        self._sidecars: dict[Location, Sidecar] = {}
        self._listed: dict[Location, File | None] = {}

    def first_claims(self, claim: Callable[[Format], list[Claim] | None]) -> list[Claim] | None:
        return next((claims for claims in map(claim, self.formats) if claims is not None), None)

    def claim_directory(self, place: Location) -> list[Claim]:
        refuse_unfinished_output(place)
        directory = Directory.listed(place, self.options)
        claims = self.first_claims(lambda format: format.claim_directory(directory, self))
        if claims is not None:
            return claims
        contents = listed(directory.files + directory.folders, 8)
        if self.options.webdataset:
            raise ConfigError(
                f"{place} holds no shards (.tar, .tgz); it has {contents}. Check the path, or leave webdataset unset."
            )
        names = (name for _, names in self.volume(place).walk(place.url) for name in names)
        endings = Counter(filter(None, map(suffix, islice(names, _NAMES_LOOKED_AT))))
        remedy = "Give the path of a table, or pass a Dataset that reads such files" if endings else "Check the path"
        if endings.keys() & PICKLE_SUFFIXES:
            remedy = PICKLE_REMEDY
        if endings:
            kinds = [f".{ending}" for ending, _ in endings.most_common()]
            contents += f", with files of the kinds {listed(kinds, 5)}"
        raise ConfigError(
            f"{place} holds no shards, images, arrays, Parquet or Arrow files, or metadata table; "
            f"it has {contents}. {remedy}."
        )

    def volume(self, place: Location) -> Volume:
        return volume_of(place.url, self.options)

    def of_this_split(self, places: Iterable[Location], where: Location) -> list[Location]:
        places = list(places)
        tags = _split_tags(places)
        self.seen_splits |= set(filter(None, tags))
        chosen = places_of_split(tags, places, self, where)
        names = {re.sub(r"[-_]?\d+(-of-\d+)?$", "", shard_stem(place.name).lower()) for place in chosen}
        if len(set(tags)) > 1 and self.split and any(map(is_split_name, names)) and len(names) > 1:
            finding = f"{where}: {self.split} takes the shards of {listed(sorted(names))}."
            self.options.doubts.settle([Doubt("unclear_split", finding, "To take only some, give a pattern.")])
        return chosen

    def sidecar(self, directory: Location) -> Sidecar:
        if directory not in self._sidecars:
            self._sidecars[directory] = directory_sidecar(directory, self.options.access)
        return self._sidecars[directory]

    def matches(self, pattern: Location) -> list[Location]:
        matched = matches(pattern, self.options.access)
        self._listed |= matched
        return list(matched)

    def stat(self, places: list[Location]) -> list[File]:
        unlisted = [place for place in places if not self._listed.get(place)]
        try:
            self._listed |= zip(unlisted, stat_all(unlisted, self.options.access), strict=True)
        except Missing as error:
            raise ConfigError(str(error)) from None
        return [file for place in places if (file := self._listed[place])]


def places_of_split(
    tags: list[str | None], places: list[Location], context: Context, where: Location
) -> list[Location]:
    """Keep the places of the split that is searched for. `tags` has each place's split, if it has one."""
    split, doubts = context.split, context.options.doubts
    present = sorted({tag for tag in tags if tag})
    if split is None:
        return places
    if len(present) < 2:
        if present and None in tags:
            finding = f"{where} has shards with and without {present[0]!r} in their names, and {split} takes them all."
            doubts.settle([Doubt("unclear_split", finding, "If they are different splits, give each its own pattern.")])
        return places
    if split == "predict":
        split = "test" if "test" in present else "val"
    if split not in present:
        raise NoSuchSplit(f"{where} holds the splits {present} but not {split!r}. Name the shards with a pattern.")
    if untagged := [place.name for place, tag in zip(places, tags, strict=True) if tag is None]:
        finding = f"{where} has shards of several splits, and these belong to none and are left out"
        remedy = "To read them, name the shards with a pattern."
        doubts.settle([Doubt("unread_files", f"{finding}: {listed(untagged, 5)}.", remedy)])
    return [place for place, tag in zip(places, tags, strict=True) if tag == split]


def _split_tags(places: list[Location]) -> list[str | None]:
    """Return each place's split by its name or, if only the folders tell several splits apart, by its folder."""
    by_name = [split_of(place.name) for place in places]
    if _has_several(by_name):
        return by_name
    directories = [place.path.rstrip("/").rpartition("/")[0] for place in places]
    name_of_directory = {path: place.parent.name for path, place in dict(zip(directories, places, strict=True)).items()}
    parents = [name_of_directory[path] for path in directories]
    split_of_folder = {name: split_of(name) for name in split_folders(set(parents))}
    by_folder = [split_of_folder.get(name) for name in parents]
    return by_folder if _has_several(by_folder) else by_name


def _has_several(tags: list[str | None]) -> bool:
    return len(set(tags) - {None}) > 1
