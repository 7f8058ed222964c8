"""Which volume a path lies in."""

from __future__ import annotations

import os
import re
import weakref

from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import ReadOptions
from wdsmodule.formats.volumes.local_disk import LocalDisk
from wdsmodule.formats.volumes.volume import Volume
from wdsmodule.formats.volumes.zip_archive import ZipArchive
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.file import File
from wdsmodule.storage.location import Location, literal
from wdsmodule.storage.reaching import stat

_archives: weakref.WeakKeyDictionary[Cache, dict[File, ZipArchive]] = weakref.WeakKeyDictionary()


def zip_of(path: str) -> str | None:
    """Return the zip that `path` names or goes through."""
    ends = (match.end() for match in re.finditer(r"\.zip(?=/|$)", path, re.IGNORECASE))
    return next((path[:end] for end in ends if os.path.isfile(path[:end])), None)


def is_in_zip(place: Location) -> bool:
    return place.kind == "local" and zip_of(place.url) is not None


def volume_of(path: str, options: ReadOptions) -> Volume:
    archive = zip_of(path)
    if archive is None:
        return LocalDisk()
    file = stat(literal(archive), options.access)
    opened = _archives.setdefault(options.cache, {})
    if file not in opened:
        opened[file] = ZipArchive(file, options)
    return opened[file]


def require_local(place: Location) -> None:
    if place.kind != "local":
        raise ConfigError(
            f"{place}: only shards, and Parquet or Arrow files that hold their images, are read remotely. "
            "Download it, or publish `wdsmodule pack` output."
        )
