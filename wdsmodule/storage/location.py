"""Paths, URLs and commands as users type them, and how to show them without their secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from wdsmodule.errors import Changed, ConfigError
from wdsmodule.storage.secrets import option_entries, redact, with_texts_mapped

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://")
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|signature|sig|hmac|(access_)?token|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|s[tepvr]|spr|sk(oid|tid|t|e|s|v))=",
    re.IGNORECASE,
)

_LocationKind = Literal["local", "http", "fsspec", "pipe"]
_SERVICE_VARIABLES = ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "HF_ENDPOINT")


def _expand_variables(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"{redact(text)} uses {match[0]}, which is not set. Export {match[1]} before starting.")
        return os.environ[match[1]]

    return _VARIABLE.sub(value, text)


def local_path(text: str) -> str:
    return os.path.abspath(text if os.path.lexists(text) else os.path.expanduser(_expand_variables(text)))


@dataclass(frozen=True)
class Location:
    """One file, directory, glob or command. `str()` is safe to print; `url` is not."""

    kind: _LocationKind
    url: str = field(repr=False)
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # (value, "${NAME}")
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # `storage_options`

    def __str__(self) -> str:
        return self.url if self.kind == "local" else self.scrub(self.url)

    def scrub(self, message: str) -> str:
        """Take this location's secrets out of a library's message."""
        for value, name in self.variables:
            if len(value) > 3:
                message = message.replace(value, name).replace(quote(value, safe=""), name)
        for _, value in option_entries(self.options):
            if isinstance(value, str) and len(value) > 3 and value not in self.path:
                message = message.replace(value, "***")
        if self.kind == "http" and (query := self.url.partition("?")[2]):
            message = re.sub(r"\?\S+", "?***", message.replace(query, "***"))
        return redact(message)

    @property
    def path(self) -> str:
        """The URL without its query."""
        return self.url.partition("?")[0] if self.kind == "http" else self.url

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def unsigned(self) -> str:
        """The URL without the parts of its query that change when it is signed anew."""
        path, _, query = self.url.partition("?")
        if self.kind != "http" or not query:
            return self.url
        return "?".join(filter(None, [path, "&".join(part for part in query.split("&") if not _SIGNING.match(part))]))

    @property
    def name(self) -> str:
        if self.kind == "pipe":
            named = re.findall(r"[^\s/'\"?]+\.(?:tar|tgz)[\w.]*", str(self))
            return named[-1] if named else str(self)
        last = self.path.rstrip("/").rpartition("/")[2]
        return unquote(last) if self.kind == "http" else last

    @property
    def is_glob(self) -> bool:
        if self.kind == "pipe" or (self.kind == "local" and os.path.lexists(self.url)):
            return False
        return bool(re.search(r"[*?\[]", re.sub(r"^\w+://[^/]*", "", self.path)))

    @property
    def parent(self) -> Location:
        return self._at(self.path.rstrip("/").rpartition("/")[0] or "/")

    def child(self, name: str) -> Location:
        return self._at(f"{self.path.rstrip('/')}/{quote(name) if self.kind == 'http' else name}")

    def globbed(self, pattern: str) -> Location:
        return self._at(f"{self.path.rstrip('/')}/{pattern}")

    def _at(self, path: str) -> Location:
        return Location(self.kind, path + self.url[len(self.path) :], self.variables, self.options)


def literal(url: str, variables: tuple[tuple[str, str], ...] = ()) -> Location:
    """Return a path or URL exactly as given: nothing in it is expanded, and it is never a command."""
    scheme = match[1].lower() if (match := _SCHEME.match(url)) else None
    if scheme in (None, "file"):
        return Location("local", os.path.abspath(url.removeprefix("file://")))
    return Location("http" if scheme in ("http", "https") else "fsspec", url, variables)


def with_options(places: list[Location], options: Mapping[str, Any] | None) -> list[Location]:
    """Give `storage_options` to the URLs among `places`."""
    if not options or not any(place.kind in ("http", "fsspec") for place in places):
        return places
    expanded = with_texts_mapped(options, _expand_variables)
    return [replace(place, options=expanded) if place.kind in ("http", "fsspec") else place for place in places]


def parse(spec: str | os.PathLike[str]) -> list[Location]:
    """Expand what the user typed: `::` lists, brace patterns, `${VAR}` and `~`. Globs are left for later."""
    text = os.fspath(spec)
    if not text.strip():
        raise ConfigError("A data path is empty. Give a directory, file, pattern or URL.")
    if os.path.lexists(text):
        return [Location("local", os.path.abspath(text))]
    if not isinstance(spec, str):  # pathlib folds the two slashes of a URL into one
        text = re.sub(r"^(\w{2,}):/(?!/)", r"\1://", text)
    separator = r"::(?=pipe:)" if text.startswith("pipe:") else r"::(?![0-9a-fA-F:]*\])"
    return [_locate(name) for pattern in re.split(separator, text) for name in _expand_braces(pattern)]


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    try:
        names = list(braceexpand(_VARIABLE.sub("\0\\1\1", pattern), escape=False))
    except ValueError:
        raise ConfigError(f"{redact(pattern)} has unbalanced braces. Write a range as {{0000..0031}}.") from None
    return [name.replace("\0", "${").replace("\1", "}") for name in names]


def _locate(text: str) -> Location:
    variables = tuple((os.environ.get(name, ""), f"${{{name}}}") for name in _VARIABLE.findall(text))
    if text.startswith("pipe:"):
        variables += tuple((os.environ.get(name, ""), f"${name}") for name in re.findall(r"\$([A-Za-z_]\w*)", text))
        return Location("pipe", text, variables)  # the shell expands the variables, so that a value stays text
    return literal(os.path.expanduser(_expand_variables(text)), variables)


@dataclass(frozen=True)
class File:
    """A file as it was when we looked at it. A command has neither size nor version."""

    location: Location
    size: int | None
    version: str
    modified: str = field(default="", compare=False)  # an HTTP server's Last-Modified
    commit: str = field(default="", compare=False)  # of the Hub repository that it is read from
    inode: tuple[int, int] | None = field(default=None, compare=False)  # of a local file, after its device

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
    """Return what decides, besides its text, which server or data a location stands for."""
    if place.kind == "pipe":
        return [os.getcwd(), place.variables]
    if place.kind != "fsspec":
        return None
    options = option_entries(place.options)
    endpoints = [str(value) for name, value in options if re.search("endpoint|host|account_name", str(name))]
    return [*map(os.environ.get, _SERVICE_VARIABLES), *endpoints]


def strong_tag(etag: str) -> str:
    """Spell an ETag in one way.

    >>> strong_tag('W/"a"'), strong_tag("a")
    ('"a"', '"a"')
    """
    return '"{}"'.format(etag.removeprefix("W/").strip('"'))
