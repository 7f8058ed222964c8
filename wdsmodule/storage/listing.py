"""What is at a location: names, sizes and versions."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from wdsmodule.errors import ConfigError, ShardError
from wdsmodule.parallel import map_threads
from wdsmodule.sample import Limits
from wdsmodule.storage.location import Location
from wdsmodule.storage.retry import Missing, Retries

_EXTRAS = {"s3": "s3", "s3a": "s3", "hf": "hf"}
_PACKAGES = {"s3": "s3fs", "hf": "huggingface_hub"}
_VERSION_KEYS = (
    "ETag",
    "etag",
    "blob_id",
    "generation",
    "md5Hash",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)
_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class File:
    """A file as it was when we looked. A command has neither size nor version."""

    location: Location
    size: int | None
    version: str

    @property
    def identity(self) -> list[object]:
        """What must stay equal for a cached copy to be valid. It may hold secrets: store only its digest."""
        place = self.location
        if place.kind == "local":
            return [place.url, self.size, self.version]
        service = [os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "HF_ENDPOINT")]
        context = {"pipe": [os.getcwd(), place.variables], "fsspec": service}.get(place.kind)
        return [place.url, self.size, self.version, context]


def filesystem(location: Location) -> tuple[Any, str]:
    """Return fsspec's filesystem for this process, and the path within it."""
    import fsspec

    scheme = location.url.partition(":")[0]
    try:
        return fsspec.core.url_to_fs(location.url, use_listings_cache=False)
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        remedy = f"Run `pip install {_PACKAGES[extra]}` (the extra wdsmodule[{extra}])." if extra else f"{error}."
        raise ConfigError(f"{location} needs a package that is not installed. {remedy}") from None
    except ValueError:
        raise ConfigError(f"{location}: fsspec knows no protocol {scheme!r}. Check its spelling.") from None


def local_file(location: Location, status: os.stat_result) -> File:
    return File(location, status.st_size, str(status.st_mtime_ns))


def http_version(headers: Any) -> str:
    return headers.get("ETag") or headers.get("Last-Modified") or ""


def described(location: Location, info: dict[str, Any]) -> File:
    """Turn what fsspec says of a file into a File."""
    return File(location, info.get("size"), str(next((info[key] for key in _VERSION_KEYS if info.get(key)), "")))


def stat(location: Location, limits: Limits) -> File:
    if location.kind == "pipe":
        return File(location, None, "")
    if location.kind == "local":
        try:
            return local_file(location, os.stat(location.url))
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{location} does not exist. Check the name and the pattern's range.") from None
        except OSError as error:
            raise ShardError(f"{location} cannot be read: {error.strerror}. Check its permissions.") from None
    if location.kind == "http":
        return Retries(location, limits.retries).call(lambda: _stat_http(location, limits))
    fs, path = filesystem(location)
    return described(location, Retries(location, limits.retries).call(lambda: fs.info(path)))


def _stat_http(location: Location, limits: Limits) -> File:
    import requests

    headers = {"Accept-Encoding": "identity"}
    response = requests.head(location.url, headers=headers, timeout=limits.timeout_s, allow_redirects=True)
    if response.status_code in (400, 403, 405, 501):  # a signed URL is good for GET alone
        response = requests.get(
            location.url, headers={**headers, "Range": "bytes=0-0"}, timeout=limits.timeout_s, stream=True
        )
    with response:
        response.raise_for_status()
        size = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
        size = size.rpartition("/")[2]
        return File(location, int(size) if size.isdecimal() and int(size) else None, http_version(response.headers))


def stat_all(locations: Sequence[Location], limits: Limits) -> list[File]:
    if all(location.kind in ("local", "pipe") for location in locations):
        return [stat(location, limits) for location in locations]
    return list(map_threads(lambda location: stat(location, limits), locations, _REQUESTS_AT_ONCE))


def matches(pattern: Location, limits: Limits) -> dict[Location, File | None]:
    """Return what a glob matches, sorted, with each file's description where the listing gives it."""
    if pattern.kind == "local":
        return {replace(pattern, url=path): None for path in sorted(glob.glob(_escaped(pattern.url), recursive=True))}
    fs, path = filesystem(replace(pattern, url=pattern.path))
    if pattern.kind == "http":
        import aiohttp

        fs = type(fs)(client_kwargs={"timeout": aiohttp.ClientTimeout(limits.timeout_s)}, skip_instance_cache=True)
    found = Retries(pattern, limits.retries).call(lambda: fs.glob(path, detail=True))
    result: dict[Location, File | None] = {}
    # The user's own prefix is kept, since a listing drops credentials and may respell a revision.
    stem = pattern.path[
        : min(pattern.path.find(c, pattern.path.find("://") + 3) % (len(pattern.path) + 1) for c in "*?[")
    ]
    prefix = stem.rpartition("/")[0]
    depth = path[: len(path) - len(pattern.path) + len(prefix)].count("/") + 1
    for name, info in sorted(found.items()):
        if info.get("type") == "file" and not name.rpartition("/")[2].startswith("."):
            url = "/".join([prefix, *name.split("/")[depth:]]) + pattern.url[len(pattern.path) :]
            location = replace(pattern, url=url)
            result[location] = None if pattern.kind == "http" else described(location, info)
    return result


def _escaped(pattern: str) -> str:
    """Keep the directories that exist as they are, even with brackets in their names."""
    head = pattern
    while not os.path.isdir(head):
        head = os.path.dirname(head)
    return glob.escape(head) + pattern[len(head) :]
