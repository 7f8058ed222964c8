"""The interface by which a format claims files and directories, and the state of one search for a split's data."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.cards import Card, card_in
from wdsmodule.formats.names import (
    COMPANION_SUFFIXES,
    PICKLE_REMEDY,
    PICKLE_SUFFIXES,
    is_media,
    is_surely_media,
    suffix,
)
from wdsmodule.formats.sidecars import Sidecar, directory_sidecar
from wdsmodule.formats.source import LeftOut, ReadOptions, UnopenedSource
from wdsmodule.formats.split_choice import SplitNames
from wdsmodule.formats.volume import Volume, has_settled, is_in_zip, volume_of
from wdsmodule.formats.written import refuse_unfinished_output
from wdsmodule.hashing import digest_of
from wdsmodule.storage.fetch import matches, stat_all
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.service import Missing

_WORTH_CACHING_ENTRIES = 5_000
_NAMES_LOOKED_AT = 1_000
_MOST_LEVELS_BELOW_A_CARD = 3
_PIECE = re.compile(r".*\.(tar|tgz|zip)(\.gz)?[._-](part)?[._-]?(\d+|[a-z]{2})$")  # as `split` names them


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
        self.absent: dict[Location, list[LeftOut]] = {}  # the shards that each directory's manifest lists in vain
        self._sidecars: dict[Location, Sidecar] = {}
        self._cards: dict[Location, Card | None] = {}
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
        if any(map(_PIECE.match, directory.files)):
            remedy = "If they are the pieces of one archive, join them in order with `cat`"
        if endings:
            kinds = [f".{ending}" for ending, _ in endings.most_common()]
            contents += f", with files of the kinds {listed(kinds, 5)}"
        raise ConfigError(
            f"{place} holds no shards, images, arrays, Parquet or Arrow files, or metadata table; "
            f"it has {contents}. {remedy}."
        )

    def volume(self, place: Location) -> Volume:
        return volume_of(place.url, self.options)

    def of_this_split(
        self, places: Iterable[Location], where: Location, declared: Mapping[Location, str] | None = None
    ) -> list[Location]:
        """Keep the places of the split that is searched for. `declared` has the splits that the data gives them."""
        places = list(places)
        names = SplitNames.of(places, where, declared or {}, self.options.plain_folders)
        self.seen_splits.update(names.splits)
        if self.split is None:
            return places
        chosen, notices = names.chosen(self.split)
        self.options.doubts.settle(notices)
        return chosen

    def card(self, directory: Location) -> Card | None:
        if directory not in self._cards:
            self._cards[directory] = card_in(directory, self.options.access)
        return self._cards[directory]

    def declared_splits(self, files: Sequence[Location], where: Location) -> dict[Location, str]:
        """Return the splits that a card gives to files. It lies at `where`, or above a configuration's folder."""
        if self.split is None:
            return {}
        cards = filter(None, map(self.card, _possible_roots(where)))
        return next(filter(None, (card.split_names(files, where) for card in cards)), {})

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


def _possible_roots(where: Location) -> Iterator[Location]:
    """Above `where`, only a disk and a repository of the Hub are searched."""
    while where.is_glob:
        where = where.parent
    for _ in range(_MOST_LEVELS_BELOW_A_CARD):
        yield where
        is_inside_repository = where.scheme == "hf" and where.path.rstrip("/").count("/") > 4
        if where.kind != "local" and not is_inside_repository:
            return
        where = where.parent
