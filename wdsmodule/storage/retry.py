"""Which failures of a request are worth another try, and how long to wait."""

from __future__ import annotations

import logging
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from wdsmodule.errors import DataError, ShardError
from wdsmodule.storage.location import Location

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


class Missing(ShardError):
    """There is nothing at a location."""


class Unreachable(ShardError):
    """A server kept failing, so there is no telling what it has."""


def _status(error: BaseException) -> int | None:
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if type(cause).__name__ == "HttpError":  # gcsfs's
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
