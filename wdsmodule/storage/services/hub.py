"""Repositories on the Hugging Face Hub.

The Hub allows few API calls. So a revision is resolved to a commit once, each directory of that commit is listed once
for all who share the cache, and files are read through `/resolve/`, which has a quota of its own.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from fsspec.utils import glob_translate

from wdsmodule.errors import ShardError, required
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Limits
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.retry import Missing
from wdsmodule.storage.services.http import body
from wdsmodule.storage.services.service import Access, Matches, fixed_directory, resumed

_DEFAULT_ENDPOINT = "https://huggingface.co"
_PATH = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<name>(?!datasets/|spaces/)[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/?(?P<path>.*)"
)

Tree = dict[str, list[Any]]  # each file's size and blob id, by its path in the repository


def _is_set(variable: str) -> bool:
    """Read a switch as huggingface_hub does."""
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


@dataclass(frozen=True)
class _Repository:
    location: Location
    kind: str
    name: str
    revision: str

    @classmethod
    def of(cls, location: Location) -> tuple[_Repository, str]:
        """Return it, and the location's path within it."""
        match = _PATH.fullmatch(location.url)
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

        return access.cache.for_this_start(digest_of("commit", url), ask)

    def tree(self, directory: str, access: Access, *, recursive: bool = False) -> Tree:
        inner = f"/{quote(directory, safe='')}" if directory else ""
        first_page = f"{self._api}/tree/{self.commit(access)}{inner}?recursive={recursive}&expand=False"

        def ask() -> Tree:
            tree: Tree = {}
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

        return access.cache.for_good(digest_of("tree", first_page), ask)

    def content_request(self, path: str, commit: str) -> dict[str, Any]:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return self._request(f"{self._endpoint}/{prefix}{self.name}/resolve/{commit}/{quote(path)}")


class Hub:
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
        found: Matches = {}
        for name in sorted(filter(is_match, tree)):
            location = replace(pattern, url=root + name)
            found[location] = File(location, tree[name][0], tree[name][1], commit=commit)
        return found

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        repository, path = _Repository.of(file.location)
        request = repository.content_request(path, file.commit)
        return resumed(file, limits, start, stop, lambda done: body(request, done, stop, limits, lambda headers: None))
