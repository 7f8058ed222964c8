"""What every way to reach data provides."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from wdsmodule.doubts import Doubts
from wdsmodule.sample import Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.retry import Retries

R = TypeVar("R")
Matches = dict[Location, File | None]  # with each file's description, where the listing gives it

CHUNK_BYTES = 1 << 20
REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class Access:
    """How patient to be, and where a node's ranks share what they learn."""

    limits: Limits = field(default_factory=Limits)
    cache: Cache = field(default_factory=Cache)
    doubts: Doubts = field(default_factory=Doubts)

    def retrying(self, location: Location, request: Callable[[], R]) -> R:
        return Retries(location, self.limits.retries).call(request)


class Service(Protocol):
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        """Raise Missing for one that is not there."""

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
