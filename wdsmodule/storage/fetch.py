"""Describing, listing and reading whatever a location names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby

from wdsmodule.doubts import Doubt, Notice
from wdsmodule.errors import Changed, ShardError
from wdsmodule.hashing import digest_of
from wdsmodule.sample import GIB, Limits
from wdsmodule.storage.compression import BadCompression, Chunks, expanded
from wdsmodule.storage.file_systems import Disk, ObjectStore
from wdsmodule.storage.http import Http, Hub
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.pipe import Command
from wdsmodule.storage.service import Access, Matches, Service, Unreachable

_SIDECAR_GB = 0.25
_SERVICES: dict[str, Service] = {"local": Disk(), "http": Http(), "pipe": Command(), "fsspec": ObjectStore()}
_HUB = Hub()


def _service(location: Location) -> Service:
    is_repository = location.url.startswith("hf://") and not location.url.startswith("hf://buckets/")
    return _HUB if is_repository else _SERVICES[location.kind]


def stat_all(locations: Sequence[Location], access: Access) -> list[File]:
    return [file for service, run in groupby(locations, _service) for file in service.stat(list(run), access)]


def stat(location: Location, access: Access) -> File:
    return stat_all([location], access)[0]


def matches(pattern: Location, access: Access) -> Matches:
    """Return the visible files that a glob matches, sorted."""
    matched = _service(pattern).matches(pattern, access)
    if pattern.kind == "local":
        return matched
    return {location: file for location, file in matched.items() if not location.name.startswith(".")}


def download(file: File, limits: Limits) -> Chunks:
    """Yield the bytes of `file`, each once, and never those of another version."""
    return _service(file.location).download(file, limits, 0, None)


def download_range(file: File, start: int, stop: int, limits: Limits) -> bytes:
    content = bytearray()
    with closing(_service(file.location).download(file, limits, start, stop)) as chunks:
        while len(content) < stop - start and (chunk := next(chunks, b"")):
            content += chunk
    return bytes(content[: stop - start])


def read_sidecar(location: Location, access: Access, needed_for: str = "") -> bytes | None:
    """Return a small file's content, or None if it cannot be had.

    `needed_for` says what could be wrong without it. It is empty for a file that only saves time.
    """
    try:
        file = stat(location, access)
        if location.kind == "local" or not file.version:
            return read_small_file(file, access.limits)

        def ask() -> str:
            return read_small_file(file, access.limits).decode("latin-1")  # JSON holds no bytes

        return access.cache.permanent_value(digest_of("sidecar", file.identity), ask).encode("latin-1")
    except (Unreachable, Changed) as error:
        access.doubts.settle([unreachable_sidecar(error, needed_for)])
    except (ShardError, BadCompression) as error:
        # Many servers refuse access to a name that is not there, so only a disk tells that a file is unreadable.
        if location.kind == "local" and os.path.isfile(location.url):
            access.doubts.settle([unreachable_sidecar(error, needed_for)])
    return None


def unreachable_sidecar(error: Exception, needed_for: str = "") -> Notice:
    if not needed_for:
        return f"{error} If that file exists, this start takes longer without it."
    return Doubt("unread_sidecar", str(error), f"If that file exists, it gives {needed_for}.")


def read_file_if_there(location: Location, access: Access) -> bytes | None:
    """Many servers refuse access to a name that is not there, so only one that keeps failing raises an error."""
    try:
        file = File(location, None, "") if location.kind == "http" else stat(location, access)
        return b"".join(download(file, access.limits))
    except Unreachable:
        raise
    except ShardError:
        return None


def read_small_file(file: File, limits: Limits) -> bytes:
    """Read a whole sidecar. A server may keep it compressed, or compress it on the way and so change its size."""
    if file.location.kind == "http":
        file = File(file.location, None, "")
    content = bytearray()
    with closing(expanded(download(file, limits), _SIDECAR_GB)) as chunks:
        for chunk in chunks:
            content += chunk
            if len(content) > _SIDECAR_GB * GIB:
                raise ShardError(f"{file.location} is over {_SIDECAR_GB} GiB, too large for a list of counts.")
    return bytes(content)
