"""Files on a web server, and repositories on the Hugging Face Hub."""

from __future__ import annotations

import os
import posixpath
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from fsspec.utils import glob_translate

from wdsmodule.errors import ShardError, required
from wdsmodule.hashing import digest_of
from wdsmodule.parallel import map_threads
from wdsmodule.sample import Limits
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location, strong_tag
from wdsmodule.storage.service import CHUNK_BYTES, REQUESTS_AT_ONCE, Access, Matches, Missing, fixed_directory, resumed

_LEAST_BYTES_PER_S = 2048  # a server that sends less over a whole timeout has stalled
_GATHERED_BYTES = 1 << 16
_REPLICA_PROBES = 8

_DEFAULT_ENDPOINT = "https://huggingface.co"
_HUB_PATH = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<name>(?!datasets/|spaces/)[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/?(?P<path>.*)"
)

_HubTree = dict[str, list[Any]]  # each file's size and blob id, by its path in the repository


class Http:
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        key = digest_of("heads", [location.unsigned for location in locations])

        def ask(earlier: list[Any] | None) -> list[Any]:
            pairs = zip(locations, earlier or [None] * len(locations), strict=True)
            return list(map_threads(lambda pair: _described(*pair, access), pairs, REQUESTS_AT_ONCE))

        files = []
        for location, answer in zip(locations, access.cache.value_for_this_run(key, ask), strict=True):
            if isinstance(answer, str):
                raise Missing(answer)
            files.append(File(location, *answer))
        return files

    def matches(self, pattern: Location, access: Access) -> Matches:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        def ask(_: object) -> list[str]:
            timeout = aiohttp.ClientTimeout(access.limits.timeout_s)
            # Only with trust_env does aiohttp read ~/.netrc and the proxy variables.
            client = {"timeout": timeout, "trust_env": True, "headers": _headers(pattern)}
            pages = HTTPFileSystem(client_kwargs=client, skip_instance_cache=True)
            listing = access.retrying(pattern, lambda: pages.glob(pattern.path, detail=True))
            depth = directory.count("/") + 1
            return [name.split("/", depth)[-1] for name, info in sorted(listing.items()) if info.get("type") == "file"]

        directory = fixed_directory(pattern.path)
        names = access.cache.value_for_this_run(digest_of("links", pattern.unsigned), ask)
        query = pattern.url[len(pattern.path) :]
        return {replace(pattern, url=f"{directory}/{name}{query}"): None for name in names}

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        def check(headers: Mapping[str, str]) -> None:
            if file.version and not _is_same(file, _file_of(file.location, headers), limits):
                raise file.changed()

        request = {"url": file.location.url, "headers": _headers(file.location)}
        return resumed(file, limits, start, stop, lambda done: _body(request, done, stop, limits, check))


def _headers(location: Location) -> dict[str, str]:
    return dict(location.options.get("headers", {}))


def _described(location: Location, earlier: list[Any] | str | None, access: Access) -> list[Any] | str:
    """Return a file's size, version and time, or why it is missing.

    A file that has not changed keeps its `earlier` description, even if another replica gives another ETag.
    """
    try:
        file = access.retrying(location, lambda: _head(location, access.limits))
    except Missing as error:
        return str(error)
    if isinstance(earlier, list):
        known = File(location, *earlier)
        if known.version and access.retrying(location, lambda: _is_same(known, file, access.limits)) and file.version:
            return earlier
    return [file.size, file.version, file.modified]


def _head(location: Location, limits: Limits) -> File:
    import requests

    headers = {**_headers(location), "Accept-Encoding": "identity"}
    response = requests.head(location.url, headers=headers, timeout=limits.timeout_s, allow_redirects=True)
    if response.status_code in (400, 403, 405, 501):  # a signed URL is good for GET alone
        headers["Range"] = "bytes=0-0"
        response = requests.get(location.url, headers=headers, timeout=limits.timeout_s, stream=True)
    with response:
        response.raise_for_status()
        return _file_of(location, response.headers)


def _file_of(location: Location, headers: Mapping[str, str]) -> File:
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    modified = headers.get("Last-Modified", "")
    version = strong_tag(headers["ETag"]) if headers.get("ETag") else modified
    is_stated = size.isdecimal() and int(size) > 0
    return File(location, int(size) if is_stated else None, version, modified)


def _is_same(known: File, seen: File, limits: Limits) -> bool:
    """Each replica behind one name may have an ETag of its own, so another ETag alone proves no change."""
    if known.size and seen.size and known.size != seen.size:
        return False
    if seen.version in ("", known.version):
        return True
    has_same_time = bool(known.modified) and known.modified == seen.modified
    versions = {seen.version}
    for _ in range(_REPLICA_PROBES):
        versions.add(_head(known.location, limits).version)
        if known.version in versions:
            return True
    return has_same_time and len(versions) > 1


def _body(
    request: dict[str, Any], start: int, stop: int | None, limits: Limits, check: Callable[[Mapping[str, str]], None]
) -> Chunks:
    """Make one attempt at a download. `request` holds arguments for `requests.get`."""
    import requests

    headers = {**request.get("headers", {}), "Accept-Encoding": "identity"}
    if start or stop:
        headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
    with requests.get(**{**request, "headers": headers}, timeout=limits.timeout_s, stream=True) as response:
        response.raise_for_status()
        check(response.headers)
        position = 0  # a server that ignores ranges begins again
        if response.status_code == 206:
            position = int(response.headers["Content-Range"].split()[1].partition("-")[0])
        if position > start:
            raise ConnectionError(f"asked for byte {start} and got byte {position}")
        for chunk in _paced(lambda: response.raw.read1(CHUNK_BYTES), limits.timeout_s):
            if position + len(chunk) > start:
                yield chunk[max(0, start - position) :]
            position += len(chunk)


def _paced(read: Callable[[], bytes], timeout_s: float) -> Chunks:
    """Gather small reads, so that a trickle counts as a stall and never as progress."""
    gathered, since = b"", time.monotonic()
    while True:
        try:
            chunk = read()
        except Exception:
            if gathered:
                yield gathered
            raise
        gathered += chunk
        elapsed_s = time.monotonic() - since
        is_overdue = elapsed_s > timeout_s
        if chunk and is_overdue and len(gathered) < _LEAST_BYTES_PER_S * elapsed_s:
            raise TimeoutError(f"the server has stalled, with {len(gathered):,} bytes in {elapsed_s:.1f} s")
        if not chunk or is_overdue or len(gathered) >= _GATHERED_BYTES:
            if gathered:
                yield gathered
            gathered, since = b"", time.monotonic()
        if not chunk:
            return


class Hub:
    """Repositories on the Hugging Face Hub.

    The Hub allows few API calls. So a revision is resolved to a commit once, each directory of that commit is listed
    once for all who share the cache, and files are read through `/resolve/`, which has a quota of its own.
    """

    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        files = []
        for location in locations:
            repository, path = _Repository.of(location)
            entry = repository.tree(posixpath.dirname(path), access).get(path)
            if entry is None:
                raise Missing(f"{location} was not found. Check the name and the pattern's range.")
            files.append(File(location, entry[0], entry[1], commit=repository.commit(access)))
        return files

    def matches(self, pattern: Location, access: Access) -> Matches:
        repository, path = _Repository.of(pattern)
        root = pattern.url.rstrip("/").removesuffix(path)
        directory = fixed_directory(pattern.url).removeprefix(root.rstrip("/")).strip("/")
        reaches_down = "**" in path or posixpath.dirname(path) != directory
        tree, commit = repository.tree(directory, access, recursive=reaches_down), repository.commit(access)
        is_match = re.compile(glob_translate(path)).match
        matched: Matches = {}
        for name in sorted(filter(is_match, tree)):
            location = replace(pattern, url=root + name)
            matched[location] = File(location, tree[name][0], tree[name][1], commit=commit)
        return matched

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        repository, path = _Repository.of(file.location)
        request = repository.content_request(path, file.commit)
        return resumed(file, limits, start, stop, lambda done: _body(request, done, stop, limits, lambda headers: None))


@dataclass(frozen=True)
class _Repository:
    location: Location
    kind: str
    name: str
    revision: str

    @classmethod
    def of(cls, location: Location) -> tuple[_Repository, str]:
        """Return the repository, and the location's path within it."""
        match = _HUB_PATH.fullmatch(location.url)
        if match is None:
            raise Missing(f"{location} names no repository. Write it as hf://datasets/ORGANISATION/NAME/PATH.")
        revision = unquote(match["revision"] or "main").replace("~parquet", "refs/convert/parquet")
        return cls(location, match["kind"] or "model", match["name"], revision), match["path"].strip("/")

    @property
    def _endpoint(self) -> str:
        return (self.location.options.get("endpoint") or os.environ.get("HF_ENDPOINT") or _DEFAULT_ENDPOINT).rstrip("/")

    @property
    def _api(self) -> str:
        return f"{self._endpoint}/api/{self.kind}s/{self.name}"

    def _request(self, url: str) -> dict[str, Any]:
        get_token = required("huggingface_hub", self.location, "hf").get_token
        if _is_set("HF_HUB_OFFLINE"):
            raise ShardError(f"{self.location} is not in the cache, and HF_HUB_OFFLINE is set. Unset it to fetch that.")
        token = self.location.options.get("token")
        if token is True or (token is None and not _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            token = get_token()

        def authorise(request: Any) -> Any:
            if token and url.startswith(f"{self._endpoint}/"):
                request.headers["Authorization"] = f"Bearer {token}"
            return request

        return {"url": url, "auth": authorise}

    def _page(self, url: str, access: Access) -> tuple[Any, str | None]:
        """Return an API call's answer, and the address of its next page."""
        import requests

        def ask() -> tuple[Any, str | None]:
            response = requests.get(**self._request(url), timeout=access.limits.timeout_s)
            response.raise_for_status()
            return response.json(), response.links.get("next", {}).get("url")

        return access.retrying(self.location, ask)

    def commit(self, access: Access) -> str:
        url = f"{self._api}/revision/{quote(self.revision, safe='')}?expand=sha"

        def ask(earlier: str | None) -> str:
            return earlier if earlier and _is_set("HF_HUB_OFFLINE") else self._page(url, access)[0]["sha"]

        return access.cache.value_for_this_run(digest_of("commit", url), ask)

    def tree(self, directory: str, access: Access, *, recursive: bool = False) -> _HubTree:
        inner = f"/{quote(directory, safe='')}" if directory else ""
        first_page = f"{self._api}/tree/{self.commit(access)}{inner}?recursive={recursive}&expand=False"

        def ask() -> _HubTree:
            tree: _HubTree = {}
            url: str | None = first_page
            while url:
                try:
                    entries, url = self._page(url, access)
                except Missing:
                    if tree:
                        raise
                    break  # this commit has no such directory
                tree |= {entry["path"]: [entry["size"], entry["oid"]] for entry in entries if entry["type"] == "file"}
            return tree

        return access.cache.permanent_value(digest_of("tree", first_page), ask)

    def content_request(self, path: str, commit: str) -> dict[str, Any]:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return self._request(f"{self._endpoint}/{prefix}{self.name}/resolve/{commit}/{quote(path)}")


def _is_set(variable: str) -> bool:
    """Read a boolean environment variable as huggingface_hub does."""
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")
