"""How a kind of container takes part in detection."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.directory import Directory
from wdsmodule.formats.sidecars import Sidecar, directory_sidecar
from wdsmodule.formats.source import Found, ReadOptions
from wdsmodule.formats.splits import own_split_by, split_tags
from wdsmodule.formats.volumes.choosing import volume_of
from wdsmodule.formats.volumes.volume import Volume
from wdsmodule.formats.written import refuse_unfinished_output
from wdsmodule.storage.file import File
from wdsmodule.storage.location import Location
from wdsmodule.storage.reaching import matches, stat_all
from wdsmodule.storage.retry import Missing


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
        """Choose from the matches of a pattern, or from a remote listing. The other files are then ignored."""
        return None

    def open(self, places: list[Location], context: Context) -> Sequence[Found]:
        raise NotImplementedError

    def claims(self, places: Iterable[Location]) -> list[Claim]:
        return [Claim(self, place) for place in places]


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
        has = listed(directory.files + directory.folders, 8)
        if self.options.reading.webdataset:
            raise ConfigError(
                f"{place} holds no shards (.tar, .tgz); it has {has}. Check the path, or leave webdataset unset."
            )
        raise ConfigError(
            f"{place} holds no shards, images, arrays, Parquet or Arrow files, or metadata table; "
            f"it has {has}. Check the path."
        )

    def volume(self, place: Location) -> Volume:
        return volume_of(place.url, self.options)

    def own_split(self, places: Iterable[Location], where: Location) -> list[Location]:
        places = list(places)
        tags = split_tags(places)
        self.seen_splits |= set(filter(None, tags))
        return own_split_by(tags, places, self.split, where)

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
