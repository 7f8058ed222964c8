"""Local files."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Sequence

from wdsmodule.errors import ShardError
from wdsmodule.sample import Limits
from wdsmodule.storage.compression import Chunks
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.retry import Missing
from wdsmodule.storage.services.service import CHUNK_BYTES, Access, Matches


def local_file(location: Location, status: os.stat_result) -> File:
    return File(location, status.st_size, str(status.st_mtime_ns))


class Disk:
    def stat(self, locations: Sequence[Location], access: Access) -> list[File]:
        return list(map(_stat, locations))

    def matches(self, pattern: Location, access: Access) -> Matches:
        return {Location("local", path): None for path in sorted(glob.glob(_escaped(pattern.url), recursive=True))}

    def download(self, file: File, limits: Limits, start: int, stop: int | None) -> Chunks:
        try:
            with open(file.location.url, "rb") as stream:
                if start:
                    stream.seek(start)
                while chunk := _unchanged(stream.read(CHUNK_BYTES), file, stream.fileno()):
                    yield chunk
        except OSError as error:
            raise ShardError(f"{file.location} cannot be read: {error.strerror}. Check the file.") from None


def _unchanged(chunk: bytes, file: File, descriptor: int) -> bytes:
    status = os.fstat(descriptor)
    if file.version and stat.S_ISREG(status.st_mode) and local_file(file.location, status) != file:
        raise file.changed()
    return chunk


def _stat(location: Location) -> File:
    try:
        return local_file(location, os.stat(location.url))
    except (FileNotFoundError, NotADirectoryError):
        raise Missing(f"{location} does not exist. Check the name and the pattern's range.") from None
    except OSError as error:
        raise ShardError(f"{location} cannot be read: {error.strerror}. Check its permissions.") from None


def _escaped(pattern: str) -> str:
    """Keep the directories that exist as they are, even with brackets in their names."""
    head = pattern
    while not os.path.isdir(head):
        head = os.path.dirname(head)
    return glob.escape(head) + pattern[len(head) :]
