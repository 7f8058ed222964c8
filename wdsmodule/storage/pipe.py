"""The output of a `pipe:` command."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from contextlib import closing
from uuid import uuid4

import xxhash

from wdsmodule.children import PARENTS_SIGNALS
from wdsmodule.errors import Changed, ShardError
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.compression import Chunks, is_compressed
from wdsmodule.storage.location import File, Location, service_of
from wdsmodule.storage.service import CHUNK_BYTES, Access, Matches, resumed

_NOT_RUNNABLE = (126, 127)  # the shell's statuses, which no retry changes
_HEAD_BYTES = 1024
# A command ignores a scheduler's signals, which are meant for the rank. It must still obey the three by which we,
# Ctrl-C and `timeout` end it.
_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGALRM}
_IGNORED_SIGNALS = " ".join(str(int(number)) for number in PARENTS_SIGNALS - _ENDING_SIGNALS)


class Command:
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        """A command has a version only once its output has been seen to change."""
        keys = list(map(_version_key, locations))
        versions = {key: (access.cache.recall(key) or {}).get("version", "") for key in set(keys)}
        return [File(location, None, versions[key]) for location, key in zip(locations, keys, strict=True)]

    def matches(self, pattern: Location, access: Access) -> Matches:
        return {}

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        attempts = _Attempts(file, limits.retries)
        return resumed(file, limits, 0, None, attempts.run_from)


def _version_key(command: Location) -> str:
    """Commands that differ only in their numbers give one data set, which usually changes as a whole."""
    return digest_of("version of commands", re.sub(r"\d+", "", command.url), service_of(command))


def check_output(file: File, digest: str, cache: Cache) -> None:
    """Raise if a command has given other samples before, and have the next start forget all that came from them."""
    key = digest_of("output", file.identity)
    if (earlier := cache.recall(key)) is None:
        cache.remember(key, {"digest": digest})
    elif earlier["digest"] != digest:
        cache.remember(_version_key(file.location), {"version": uuid4().hex})
        raise Changed(
            f"{file.location} gives other samples than it did, so what the cache knew of it is dropped. Start again."
        )


class _Attempts:
    """A command cannot seek, so each run skips the bytes that earlier runs gave, and must repeat them exactly."""

    def __init__(self, file: File, retries: int) -> None:
        self._file = file
        self._retries_for_pages = retries
        self._given = xxhash.xxh3_128()

    def run_from(self, start: int) -> Chunks:
        passed, position = xxhash.xxh3_128(), 0
        with closing(self._checked_output()) as chunks:
            for chunk in chunks:
                known = chunk[: max(0, start - position)]
                position += len(chunk)
                passed.update(known)
                if known and position >= start and passed.digest() != self._given.digest():
                    raise self._file.changed()
                if new := chunk[len(known) :]:
                    self._given.update(new)
                    yield new
        if position < start:
            raise ConnectionError(f"it gave {position:,} bytes, and {start:,} before")

    def _checked_output(self) -> Chunks:
        """Fail an attempt whose output is no shard, since `curl -s` prints an error page and succeeds.

        The output of the last attempt is passed on all the same, to be reported as a bad shard.
        """
        with closing(self._output()) as chunks:
            head = b""
            while len(head) < _HEAD_BYTES and (chunk := next(chunks, b"")):
                head += chunk
            is_page = not is_compressed(head) and b"\0" not in head  # every tar header has zeros
            if is_page and self._retries_for_pages:
                self._retries_for_pages -= 1
                raise ConnectionError(f"it gave {head[:40]!r} in place of a shard")
            yield head
            yield from chunks

    def _output(self) -> Chunks:
        from webdataset.gopen import gopen_pipe

        location = self._file.location
        pipe = gopen_pipe(f"pipe:trap '' {_IGNORED_SIGNALS}; {location.url.removeprefix('pipe:')}", "rb")
        pipe.ignore_errors = True  # webdataset's error would quote the command, secrets included
        try:
            yield from iter(lambda: pipe.stream.read1(CHUNK_BYTES), b"")
        except GeneratorExit:
            pipe.proc.terminate()
            raise
        finally:
            pipe.close()
        finding = f"ended with status {pipe.status}. Run the command by hand to see why"
        if pipe.status in _NOT_RUNNABLE:
            raise ShardError(f"{location} {finding}.")
        if pipe.status:
            self._retries_for_pages = max(0, self._retries_for_pages - 1)
            raise ConnectionError(f"it {finding}")
