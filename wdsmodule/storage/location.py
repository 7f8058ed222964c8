"""Paths, URLs and commands as users type them, and how to show them without their secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from wdsmodule.errors import Changed, ConfigError, warn

_SENSITIVE = r"[\w-]*(?:sig|token|key|secret|credential|passw|auth|hmac)[\w-]*"
_LITERAL = r"(?!['\"]?\$\{?\w+\}?(?:[\s'\"&@;]|$)|['\"]?\$\()"  # not a reference to a variable or a command
_VALUE = rf"{_LITERAL}(?:'[^']*'|\"[^\"]*\"|[^\s'\"]+)"
_SCHEMES = r"(?:bearer|basic|token)\s+"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(://[^/\s:@]*:)(?!\d+/|//){_LITERAL}[^\s?]+(?=@)",
        rf"(https?://){_LITERAL}[^/\s:@]+(?=@)",
        rf"([?&](?:{_SENSITIVE}|code)=){_LITERAL}[^&\s'\"]+",
        rf"(['\"](?:{_SENSITIVE}|cookie):\s*(?:{_SCHEMES})?)(?!\s|{_SCHEMES}){_LITERAL}[^'\"]+",
        rf"(\b(?:bearer|basic)\s+|\s--{_SENSITIVE}[= ]|\s(?:-u\s*|--user[= ])['\"]?[^\s:]+:){_VALUE}",
        rf"((?:^pipe:|[\s'\"]){_SENSITIVE}(?:=|:\s*))(?!\s|{_SCHEMES}){_VALUE}",
        r"(\bhf_)[A-Za-z0-9]{30,}",
    )
]
_QUERY = re.compile(r"(https?://[^\s?'\"]*\?)[^\s'\"]+")
_SECRET_OPTION = re.compile(rf"{_SENSITIVE}|cookie|connection_string", re.IGNORECASE)
_REFERENCE = re.compile(r"(\w+ )?\$\{\w+\}")
_NAMED_METHODS = ("anon", "cloud", "google_default", "browser", "cache")  # gcsfs takes these as a `token`

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://")
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|signature|sig|hmac|(access_)?token|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|s[tepvr]|spr|sk(oid|tid|t|e|s|v))=",
    re.IGNORECASE,
)

_LocationKind = Literal["local", "http", "fsspec", "pipe"]
_SERVICE_VARIABLES = ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "HF_ENDPOINT")


def redact(text: str) -> str:
    """Hide passwords, tokens and URL queries.

    >>> redact("https://me:pw@host/a.tar?X-Amz-Signature=abc")
    'https://me:***@host/a.tar?***'
    """
    for pattern in (*_SECRETS, _QUERY):
        text = pattern.sub(r"\1***", text)
    return text


def holds_secret(text: str) -> bool:
    return ("://" in text or text.startswith("pipe:")) and any(pattern.search(text) for pattern in _SECRETS)


def _is_secret_option(name: object, value: object) -> bool:
    """Say whether an entry of `storage_options` has a secret typed into it.

    >>> _is_secret_option("key", "AKIA"), _is_secret_option("key", "${KEY}"), _is_secret_option("region", "eu")
    (True, False, False)
    """
    if not isinstance(value, str) or _REFERENCE.fullmatch(value) or value in _NAMED_METHODS:
        return False
    return holds_secret(value) or bool(_SECRET_OPTION.fullmatch(str(name)) and name != "signature_version")


def _option_entries(options: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the entries at every depth."""
    for name, value in options.items():
        yield from _option_entries(value) if isinstance(value, Mapping) else [(name, value)]


def with_secrets_replaced(options: Mapping[Any, Any], replacement: str) -> dict[Any, Any]:
    def cleaned(name: object, value: object) -> object:
        if isinstance(value, Mapping):
            return with_secrets_replaced(value, replacement)
        return replacement if _is_secret_option(name, value) else value

    return {name: cleaned(name, value) for name, value in options.items()}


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
        for name, value in _option_entries(self.options):
            if _is_secret_option(name, value) and len(value) > 3:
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


def _expanded_options(options: Mapping[str, Any]) -> dict[str, Any]:
    def expanded(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _expanded_options(value)
        return _expand_variables(value) if isinstance(value, str) else value

    return {name: expanded(value) for name, value in options.items()}


def with_options(places: list[Location], options: Mapping[str, Any] | None) -> list[Location]:
    """Give `storage_options` to the URLs among `places`."""
    if not options or not any(place.kind in ("http", "fsspec") for place in places):
        return places
    for name, value in _option_entries(options):
        if _is_secret_option(name, value):
            warn(
                f"storage_options seems to hold a secret in {name!r}. It is hidden in all that wdsmodule writes, but "
                "stays in your config. Put it in an environment variable and write ${NAME} in its place."
            )
    expanded = _expanded_options(options)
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
    if holds_secret(text):
        warn(
            f"{redact(text)} seems to hold a secret. It is hidden in all that wdsmodule writes, but stays in your "
            "config and shell history. Put it in an environment variable and write ${NAME} in its place."
        )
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
    options = _option_entries(place.options)
    endpoints = [str(value) for name, value in options if re.search("endpoint|host|account_name", str(name))]
    return [*map(os.environ.get, _SERVICE_VARIABLES), *endpoints]


def strong_tag(etag: str) -> str:
    """Spell an ETag in one way.

    >>> strong_tag('W/"a"'), strong_tag("a")
    ('"a"', '"a"')
    """
    return '"{}"'.format(etag.removeprefix("W/").strip('"'))
