"""Files on a disk, and on S3, Google Cloud Storage and whatever else fsspec knows."""

from __future__ import annotations

import glob
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wdsmodule.errors import ConfigError, ShardError
from wdsmodule.hashing import digest_of
from wdsmodule.parallel import map_threads
from wdsmodule.sample import Limits
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location, service_of, strong_tag
from wdsmodule.storage.service import CHUNK_BYTES, REQUESTS_AT_ONCE, Access, Matches, Missing, fixed_directory, resumed

_RANGE_BYTES = 32 << 20  # per request
_WORTH_A_LISTING = 4  # files
_VERSION_KEYS = ("blob_id", "generation", "md5Hash", "LastModified", "last_modified", "mtime", "created")
_HTTP_OPTIONS = ("headers",)  # meant for https:// paths in the same run, and not for fsspec


def local_file(location: Location, status: os.stat_result) -> File:
    return File(location, status.st_size, str(status.st_mtime_ns), inode=(status.st_dev, status.st_ino))


class Disk:
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        return list(map(_stat, locations))

    def matches(self, pattern: Location, access: Access) -> Matches:
        return {Location("local", path): None for path in sorted(glob.glob(_escaped(pattern.url), recursive=True))}

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        try:
            with open(file.location.url, "rb") as stream:
                if start:
                    stream.seek(start)
                while chunk := _unchanged(stream.read(CHUNK_BYTES), file, stream.fileno()):
                    yield chunk
        except OSError as error:
            raise ShardError(f"{file.location} cannot be read: {error.strerror}. Check the file.") from None


def _unchanged(chunk: bytes, file: File, descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    if file.version and stat.S_ISREG(status.st_mode) and local_file(file.location, status) != file:
        raise file.changed()
    return chunk


def _stat(location: Location) -> File:
    try:
        return local_file(location, os.stat(location.url))
    except (FileNotFoundError, NotADirectoryError):
        raise Missing(f"{location} does not exist. Check the name and the pattern's range.") from None
    except OSError as error:
        raise ShardError(f"{location} cannot be read: {error.strerror}. Check its permissions.") from None


def _escaped(pattern: str) -> str:
    """Escape the directories of a glob that exist, since their names may hold brackets."""
    head = pattern
    while not os.path.isdir(head):
        head = os.path.dirname(head)
    return glob.escape(head) + pattern[len(head) :]


def _forget_event_loop() -> None:
    """A forked process lacks the thread of fsspec's event loop, and older releases would wait for it for ever."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


os.register_at_fork(after_in_child=_forget_event_loop)


def _filesystem(location: Location) -> tuple[Any, str]:
    """Return fsspec's filesystem for this process, and the path within it."""
    import fsspec

    options = {name: value for name, value in location.options.items() if name not in _HTTP_OPTIONS}
    options["use_listings_cache"] = False
    try:
        if location.scheme in ("gs", "gcs"):
            from gcsfs.core import GCSFileSystem  # its default class opens a gRPC channel, which no fork survives

            return GCSFileSystem(**options), location.url.partition("://")[2]
        return fsspec.core.url_to_fs(location.url, **options)
    except ImportError as error:
        remedy = "Run `pip install s3fs` (the extra wdsmodule[s3])" if location.scheme.startswith("s3") else error
        raise ConfigError(f"{location} needs a package that is not installed. {remedy}.") from None
    except ValueError as error:
        if location.scheme in fsspec.available_protocols():
            raise ConfigError(f"{location}: {location.scrub(str(error))}. Check storage_options.") from None
        raise ConfigError(f"{location}: fsspec knows no protocol {location.scheme!r}. Check its spelling.") from None


def _size_and_version(info: dict[str, Any]) -> list[Any]:
    if etag := info.get("ETag") or info.get("etag"):
        return [info.get("size"), strong_tag(str(etag))]
    return [info.get("size"), str(next((info[key] for key in _VERSION_KEYS if info.get(key)), ""))]


class ObjectStore:
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        listed: Matches = {}
        if len(locations) > _WORTH_A_LISTING:
            for directory in {location.parent for location in locations}:
                with suppress(ShardError):  # one listing spares a request per shard, where it is allowed
                    listed |= self.matches(directory.globbed("*"), access)

        def stat_one(location: Location) -> File:
            filesystem, path = _filesystem(location)
            return File(location, *_size_and_version(access.retrying(location, lambda: filesystem.info(path))))

        return list(map_threads(lambda place: listed.get(place) or stat_one(place), locations, REQUESTS_AT_ONCE))

    def matches(self, pattern: Location, access: Access) -> Matches:
        # The user's own prefix is kept, since a listing drops credentials and may respell it.
        directory = fixed_directory(pattern.url)

        def ask(_: object) -> dict[str, Any]:
            filesystem, path = _filesystem(pattern)
            listing = access.retrying(pattern, lambda: filesystem.glob(path, detail=True))
            depth = path[: len(path) - len(pattern.url) + len(directory)].count("/") + 1
            files = sorted((name, info) for name, info in listing.items() if info.get("type") == "file")
            return {name.split("/", depth)[-1]: _size_and_version(info) for name, info in files}

        answer = access.cache.value_for_this_run(digest_of("objects", pattern.url, service_of(pattern)), ask)
        files = [File(replace(pattern, url=f"{directory}/{name}"), *about) for name, about in answer.items()]
        return {file.location: file for file in files}

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        return resumed(file, limits, start, stop, lambda done: _ranges(file, done, stop))


def _ranges(file: File, start: int, stop: int | None) -> Chunks:
    filesystem, path = _filesystem(file.location)
    filesystem.invalidate_cache(path)
    with filesystem.open(path, "rb", cache_type="none") as stream:
        size, version = _size_and_version(getattr(stream, "details", None) or filesystem.info(path))
        if file.size is not None and (size != file.size or (version and version != file.version)):
            raise file.changed()
        end = stop or size or 0
        while start < end:
            stream.seek(start)
            wanted = min(_RANGE_BYTES, end - start)
            chunk = stream.read(wanted)
            if len(chunk) == size:  # the whole file, perhaps because the server ignores ranges
                chunk = chunk[start:]
            elif len(chunk) != wanted:
                raise ConnectionError(f"asked for {wanted:,} bytes and got {len(chunk):,}")
            start += len(chunk)
            yield chunk
