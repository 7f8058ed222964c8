"""What detection needs to know of a local directory."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import COMPANION_SUFFIXES, is_media, suffix
from wdsmodule.formats.source import ReadOptions
from wdsmodule.formats.volumes.choosing import volume_of
from wdsmodule.formats.volumes.volume import has_settled
from wdsmodule.hashing import digest_of
from wdsmodule.storage.location import Location

_WORTH_CACHING_ENTRIES = 5_000


@dataclass(frozen=True)
class Directory:
    """Its visible entries, sorted."""

    location: Location
    files: list[str]  # without the images and arrays, and the files that share a stem with one
    folders: list[str]
    images: int  # or arrays

    @classmethod
    def listed(cls, location: Location, options: ReadOptions) -> Directory:
        cache, volume = options.cache, volume_of(location.url, options)
        key, began = digest_of("directory", location.url), time.time_ns()
        try:
            stamp = volume.stamp(location.url)
            if (last := cache.recall(key)) and last["stamp"] == stamp:
                return cls(location, **last["entries"])
            entries = volume.entries(location.url)
        except OSError as error:
            raise ConfigError(f"{location} cannot be listed: {error.strerror}. Check its permissions.") from None
        files = [name for name, is_dir in entries if not is_dir]
        stems = [name.rpartition(".")[0] for name in files if is_media(name)]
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
