"""A plain tar on a local disk, read in place through its cached index."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from wdsmodule.errors import Changed, ShardError
from wdsmodule.formats.source import ReadOptions, Wanted
from wdsmodule.formats.tar.index import INDEX_VERSION, Stale, index_rows, read_samples
from wdsmodule.hashing import digest_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.compression import HEAD_BYTES, is_compressed
from wdsmodule.storage.file import File
from wdsmodule.storage.open_files import open_file
from wdsmodule.storage.records import ReadAt, Rows
from wdsmodule.storage.services.disk import local_file


def index_key(file: File, options: ReadOptions) -> str:
    return digest_of("index", INDEX_VERSION, file.identity, options.reading.image_key)


@contextmanager
def _unchanged(file: File) -> Iterator[ReadAt]:
    """Open `file`, and fail at the end of the block if it is no longer the file that was listed."""
    try:
        shard = open_file(file.location.url)
        yield shard.read_at
        now = local_file(file.location, os.fstat(shard.descriptor))
    except OSError as error:
        raise ShardError(f"{file.location} cannot be read: {error.strerror}. Check the file and its disk.") from None
    if now != file:
        raise _changed(file)


def _changed(file: File) -> Changed:
    return Changed(f"{file.location} has changed since it was indexed. Start the run again to index it anew.")


def _rows(file: File, options: ReadOptions) -> Rows:
    with _unchanged(file) as read_at:
        return (yield from index_rows(read_at, file.size or 0, options.reading.image_key, copy=False))


def build_index(file: File, options: ReadOptions) -> StoredRecords | None:
    """Index `file` into the cache, unless it is compressed."""
    with _unchanged(file) as read_at:
        if is_compressed(read_at(HEAD_BYTES, 0)):
            return None
    key = index_key(file, options)
    index = options.cache.store(key, lambda: _rows(file, options))
    options.cache.supersede(digest_of("latest index", file.location.url, options.reading.image_key), key)
    return index


@dataclass
class LocalShard:
    file: File
    index: StoredRecords
    options: ReadOptions

    def read(self, numbers: list[int], wanted: Wanted) -> list[Sample | BadSample]:
        origin = self.file.location.url
        rows = self.index.read(numbers, lambda: _rows(self.file, self.options), origin)
        try:
            with _unchanged(self.file) as read_at:
                return read_samples(read_at, rows, origin, wanted, self.options.limits)
        except Stale:
            with suppress(OSError, ValueError):
                os.unlink(self.index.where)  # the new shard may have the old one's size and time
            raise _changed(self.file) from None
