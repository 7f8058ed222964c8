"""A file as it was when we looked at it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from wdsmodule.errors import Changed
from wdsmodule.storage.location import Location, endpoints

_SERVICE_VARIABLES = ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "HF_ENDPOINT")


@dataclass(frozen=True)
class File:
    """A command has neither size nor version."""

    location: Location
    size: int | None
    version: str
    modified: str = field(default="", compare=False)  # an HTTP server's Last-Modified
    commit: str = field(default="", compare=False)  # of the Hub repository that it is read from

    @property
    def identity(self) -> list[object]:
        """What must stay equal for a cached copy to be valid. It may hold secrets: store only its digest."""
        place = self.location
        if place.kind == "local":
            return [place.url, self.size, self.version]
        url = place.unsigned if self.version else place.url
        return [url, self.size, self.version, service_of(place)]

    def changed(self) -> Changed:
        return Changed(f"{self.location} has changed since this run began. Restore it, or start the run again.")


def service_of(place: Location) -> list[object] | None:
    """Return what decides, besides its text, what a location stands for."""
    if place.kind == "pipe":
        return [os.getcwd(), place.variables]
    if place.kind != "fsspec":
        return None
    return [*map(os.environ.get, _SERVICE_VARIABLES), *endpoints(place.options)]


def strong_tag(etag: str) -> str:
    """Spell an ETag in one way.

    >>> strong_tag('W/"a"'), strong_tag("a")
    ('"a"', '"a"')
    """
    return '"{}"'.format(etag.removeprefix("W/").strip('"'))
