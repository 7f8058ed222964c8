"""What every way to reach data provides, and which failures of a request are worth another try."""

from __future__ import annotations

import logging
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Protocol, TypeVar

from wdsmodule.doubts import Doubts
from wdsmodule.errors import DataError, ShardError
from wdsmodule.sample import Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location

R = TypeVar("R")

log = logging.getLogger("wdsmodule")

FIRST_WAIT_S = 0.2
_LONGEST_BACKOFF_S = 60.0
_LONGEST_ASKED_WAIT_S = 3600.0
_CREDENTIALS = {
    "hf": "Run `hf auth login` or set HF_TOKEN, and accept the data set's terms if it is gated.",
    "s3": (
        "Check AWS_PROFILE or AWS_ACCESS_KEY_ID, and the bucket's policy. For a public bucket, set "
        "storage_options={'anon': True} or export FSSPEC_S3_ANON=true."
    ),
    "http": "Put the credentials in ~/.netrc, or renew the signed URL.",
}
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone

Matches = dict[Location, File | None]  # with each file's description, where the listing gives it

CHUNK_BYTES = 1 << 20
REQUESTS_AT_ONCE = 32


class Missing(ShardError):
    """There is nothing at a location."""


class Unreachable(ShardError):
    """A server kept failing, so there is no telling what it has."""


def _status(error: BaseException) -> int | None:
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if type(cause).__name__ == "HttpError":  # gcsfs keeps the status in `code`
            status = getattr(cause, "code", None)
        if isinstance(status, int):
            return status
        cause = cause.__cause__
    is_forbidden = str(error).startswith("Forbidden")  # as gcsfs says it, in a plain OSError
    if isinstance(error, PermissionError) or is_forbidden or "Credentials" in type(error).__name__:
        return 403
    return 404 if isinstance(error, FileNotFoundError) else None


def _asked_wait_s(error: Exception) -> float | None:
    """Return how long the server asks us to stay away, by `Retry-After` or the Hub's `RateLimit`."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    waits = []
    if after := str(headers.get("Retry-After", "")).strip():
        with suppress(ValueError):
            is_seconds = after.replace(".", "", 1).isdecimal()
            waits.append(float(after) if is_seconds else parsedate_to_datetime(after).timestamp() - time.time())
    if _status(error) == 429:
        waits += map(float, re.findall(r"\b(?:t|reset)=(\d+)", str(headers.get("RateLimit", ""))))
    return min(max(0.0, *waits), _LONGEST_ASKED_WAIT_S) if waits else None


class Retries:
    """Counts failures in a row at one location."""

    def __init__(self, location: Location, allowed: int) -> None:
        self.location = location
        self.allowed = allowed
        self.failures = 0

    def call(self, request: Callable[[], R]) -> R:
        while True:
            try:
                result = request()
            except DataError:
                raise
            except Exception as error:
                verdict = self._judge(error)
            else:
                self.failures = 0
                return result
            if isinstance(verdict, ShardError):
                raise verdict  # outside the handler: the library's error, which may quote a secret, is not attached
            time.sleep(verdict)

    def _judge(self, error: Exception) -> ShardError | float:
        """Return the error to end with, or the seconds to wait."""
        status, place = _status(error), self.location
        hint = _CREDENTIALS.get("http" if place.kind == "http" else place.scheme, "Check your login.")
        if status in (404, 410):
            return Missing(
                f"{place} was not found ({status}). Check the name and the pattern's range. If private: {hint}"
            )
        if status in (401, 403):
            return ShardError(f"{place} refused access ({status}). {hint}")
        self.failures += 1
        hopeless = status and 400 <= status < 500 and status not in (408, 425, 429)
        if hopeless or self.failures > self.allowed:
            return (ShardError if hopeless else Unreachable)(
                f"{place} failed {self.failures} times in a row, last with {type(error).__name__}: "
                f"{place.scrub(str(error))}. Check the connection, or raise limits.retries and limits.timeout_s."
            )
        backoff = min(FIRST_WAIT_S * 2 ** (self.failures - 1) * _jitter.uniform(1, 1.5), _LONGEST_BACKOFF_S)
        asked = _asked_wait_s(error)
        if not asked:
            return backoff
        log.warning(f"{place}: the server limits requests ({status}), so we wait {asked:.0f} s as it asks.")
        return asked + backoff


@dataclass(frozen=True)
class Access:
    """What a request needs: the limits on retries and time, the cache that ranks share, and where doubts go."""

    limits: Limits = field(default_factory=Limits)
    cache: Cache = field(default_factory=Cache)
    doubts: Doubts = field(default_factory=Doubts)

    def retrying(self, location: Location, request: Callable[[], R]) -> R:
        return Retries(location, self.limits.retries).call(request)


class Service(Protocol):
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        """Describe each location. Raise Missing if one of them does not exist."""

    def matches(self, pattern: Location, access: Access) -> Matches: ...

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        """Yield the bytes from `start` to at least `stop`, each once, and never those of another version."""


def resumed(file: File, limits: Limits, start: int, stop: int | None, attempt_from: Callable[[int], Chunks]) -> Chunks:
    """Join attempts at a download, each of which goes on where the last one failed."""
    done = start
    end = stop or file.size
    attempt: Chunks | None = None

    def advance() -> bytes:
        nonlocal attempt
        attempt = attempt or attempt_from(done)
        try:
            chunk = next(attempt, b"")
            if not chunk and done < (end or 0):
                raise ConnectionError(f"the body ended after {done:,} of {end:,} bytes")
        except Exception:
            attempt = None
            raise
        return chunk

    retries = Retries(file.location, limits.retries)
    try:
        while chunk := retries.call(advance):
            done += len(chunk)
            if file.size is not None and done > file.size:
                raise file.changed()
            yield chunk
            if end is not None and done >= end:
                break
    finally:
        if attempt is not None:
            attempt.close()


def fixed_directory(pattern: str) -> str:
    """Return the part of a URL before the first name that has a wildcard.

    >>> fixed_directory("s3://bucket/set/*/a.tar")
    's3://bucket/set'
    """
    wildcard = re.compile(r"[*?\[]").search(pattern, pattern.find("://") + 3)
    return pattern[: wildcard.start() if wildcard else None].rpartition("/")[0]
