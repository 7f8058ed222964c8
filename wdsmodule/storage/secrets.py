"""Finding and hiding the secrets in paths and in `storage_options`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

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


_SECRET_OPTION = re.compile(rf"{_SENSITIVE}|cookie|connection_string", re.IGNORECASE)
_REFERENCE = re.compile(r"(\w+ )?\$\{\w+\}")
_NAMED_METHODS = ("anon", "cloud", "google_default", "browser", "cache")  # gcsfs takes these as a `token`


def is_secret_option(name: object, value: object) -> bool:
    """Say whether an entry of `storage_options` has a secret typed into it.

    >>> is_secret_option("key", "AKIA"), is_secret_option("key", "${KEY}"), is_secret_option("region", "eu")
    (True, False, False)
    """
    if not isinstance(value, str) or _REFERENCE.fullmatch(value) or value in _NAMED_METHODS:
        return False
    return holds_secret(value) or bool(_SECRET_OPTION.fullmatch(str(name)) and name != "signature_version")


def option_entries(options: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the entries at every depth."""
    for name, value in options.items():
        yield from option_entries(value) if isinstance(value, Mapping) else [(name, value)]


def with_secrets_replaced(options: Mapping[Any, Any], replacement: str) -> dict[Any, Any]:
    def cleaned(name: object, value: object) -> object:
        if isinstance(value, Mapping):
            return with_secrets_replaced(value, replacement)
        return replacement if is_secret_option(name, value) else value

    return {name: cleaned(name, value) for name, value in options.items()}
