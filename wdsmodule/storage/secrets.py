"""What may be shown or saved of a URL, a command or `storage_options`: only what is known to be harmless.

No name is taken for a sign of a secret, since any header, query or option may hold one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_VARIABLE = r"\$(?:\{\w+\}|\w+)"
_ONLY_VARIABLES = re.compile(rf"(?:{_VARIABLE})+")
_USER = re.compile(r"(?<=://)(?P<user>[^/\s:@]*)(?::(?!\d+/|//)(?P<password>[^\s?]+))?(?=@)")
_QUERY = re.compile(r"(?P<url>https?://[^\s?'\"]*\?|\w://[^\s?'\"]*\?(?=[\w-]+=))(?P<query>[^\s'\"]+)")
_QUERY_OF_VARIABLES = re.compile(rf"(?:(?:[\w-]+=)?{_VARIABLE}&?)+")
# Such as "Bearer ${TOKEN}", or "X-Key: $KEY" in a command.
_REFERENCE = re.compile(rf"(?:[\w-]+[:=]\s*)?(?:[A-Za-z]+ )?(?:{_VARIABLE}|\$\([\w ./~-]+\))(?::{_VARIABLE})?")
_NAMED_METHODS = ("anon", "cloud", "google_default", "browser", "cache")  # gcsfs takes these as a `token`

_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\$\([^)]*\)|[^\s'"]|['"])+""")
_FLAG = re.compile(r"-[A-Za-z]{1,6}-?|--[a-z][a-z0-9-]*")
_OPERATOR = re.compile(r"[|&;(]+")
_NUMBER = r"(?:\d{1,6}[kKMG]?|\{\d+\.\.\d+\})"
_SHARD_OR_SCRIPT = r"(?![^/]*:.*@)[^\s=]*\.(?:tar|tgz|tbz2?|txz|zst|gz|py|sh)\b[\w.]*"
_PLACE = rf"\w+://\S*|(?:[~.]{{1,2}}|\$\{{?\w+\}}?|/[a-z]+)/\S*|{_SHARD_OR_SCRIPT}"
_SUBCOMMAND = r"s3|s3api|storage|blob|cp|cat|get|get-object|copy|download"
_HARMLESS_WORD = re.compile(rf"{_PLACE}|{_NUMBER}|{_SUBCOMMAND}|[-|&;<>()]+|\d?>\S+")
_PROGRAM_OR_HOST = re.compile(r"[\w./@-]+;?")


def redact(text: str) -> str:
    """Hide the passwords and queries of URLs, and the values that a `pipe:` command is given.

    >>> redact("https://me:pw@host/a.tar?X-Amz-Signature=abc")
    'https://me:***@host/a.tar?***'
    >>> redact("pipe:curl -s -H 'X-Session: abc' --retry 3 https://host/a.tar")
    'pipe:curl -s -H *** --retry 3 https://host/a.tar'
    """
    before, pipe, command = text.partition("pipe:")
    text = before + pipe + _harmless_command(command)
    return _QUERY.sub(_harmless_query, _USER.sub(_harmless_user, text))


def holds_secret(text: str) -> bool:
    """Say whether a path, URL or command has a part that is not known to be harmless."""
    return ("://" in text or text.startswith("pipe:")) and redact(text) != text


def _harmless_user(match: re.Match[str]) -> str:
    user, password = match["user"], match["password"]
    if password is not None:
        return match[0] if _ONLY_VARIABLES.fullmatch(password) else f"{user}:***"
    may_be_token = match.string[: match.start()].lower().endswith(("http://", "https://"))
    return "***" if may_be_token and not _ONLY_VARIABLES.fullmatch(user) else user


def _harmless_query(match: re.Match[str]) -> str:
    return match[0] if _QUERY_OF_VARIABLES.fullmatch(match["query"]) else f"{match['url']}***"


def _harmless_command(command: str) -> str:
    expects_program = True

    def shown(match: re.Match[str]) -> str:
        nonlocal expects_program
        is_program, word = expects_program, match[0].strip("'\"")
        name, _, value = word.partition("=") if re.match(r"[\w-]+=", word) else ("", "", word)
        value = value.strip("'\"").removeprefix("pipe:")
        expects_program = bool(
            _OPERATOR.fullmatch(word) or word.endswith(";") or word == "ssh" or (is_program and name)
        )
        is_known = any(pattern.fullmatch(value.removesuffix(";")) for pattern in (_FLAG, _HARMLESS_WORD, _REFERENCE))
        if is_known or (is_program and not name and _PROGRAM_OR_HOST.fullmatch(value)):
            return match[0]
        return f"{name}=***" if name else "***"

    return _WORD.sub(shown, command)


def with_texts_mapped(options: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the values that are text, at any depth."""
    if isinstance(options, Mapping):
        return {name: with_texts_mapped(value, change) for name, value in options.items()}
    if type(options) in (list, tuple):
        return type(options)(with_texts_mapped(value, change) for value in options)
    return change(options) if isinstance(options, str) else options


def with_literals_replaced(options: Any, replacement: str) -> Any:
    """Keep only the texts of `storage_options` that refer to a variable.

    >>> with_literals_replaced({"auth": ["me", "${PASSWORD}"], "anon": False}, "***")
    {'auth': ['***', '${PASSWORD}'], 'anon': False}
    """
    return with_texts_mapped(options, lambda text: text if _is_harmless_option(text) else replacement)


def _is_harmless_option(text: str) -> bool:
    return text in _NAMED_METHODS or ("${" in text and bool(_REFERENCE.fullmatch(text)))


def option_entries(options: Any, name: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yield the values at every depth, each with the nearest name above it."""
    if isinstance(options, Mapping):
        for inner_name, value in options.items():
            yield from option_entries(value, inner_name)
    elif isinstance(options, (list, tuple)):
        for value in options:
            yield from option_entries(value, name)
    else:
        yield name, options
