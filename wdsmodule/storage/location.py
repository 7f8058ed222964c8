"""Paths, URLs and commands as users type them, and how to show them without their secrets."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import Literal
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from wdsmodule.errors import ConfigError, warn

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://")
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

Kind = Literal["local", "http", "fsspec", "pipe"]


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

    kind: Kind
    url: str = field(repr=False)
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # (value, "${NAME}")

    def __str__(self) -> str:
        return self.url if self.kind == "local" else self.scrub(self.url)

    def scrub(self, message: str) -> str:
        """Take this location's secrets out of a library's message."""
        for value, name in self.variables:
            if len(value) > 3:
                message = message.replace(value, name).replace(quote(value, safe=""), name)
        if self.kind == "http" and (query := self.url.partition("?")[2]):
            message = re.sub(r"\?\S+", "?***", message.replace(query, "***"))
        return redact(message)

    @property
    def path(self) -> str:
        """The URL without its query."""
        return self.url.partition("?")[0] if self.kind == "http" else self.url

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
        return replace(self, url=path + self.url[len(self.path) :])


def literal(url: str, variables: tuple[tuple[str, str], ...] = ()) -> Location:
    """Return a path or URL exactly as given: nothing in it is expanded, and it is never a command."""
    scheme = match[1].lower() if (match := _SCHEME.match(url)) else None
    if scheme in (None, "file"):
        return Location("local", os.path.abspath(url.removeprefix("file://")))
    return Location("http" if scheme in ("http", "https") else "fsspec", url, variables)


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
        return Location("pipe", text, variables)  # the shell expands them, so that a value stays text
    return literal(os.path.expanduser(_expand_variables(text)), variables)
