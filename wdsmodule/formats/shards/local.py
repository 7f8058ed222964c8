"""A shard on a local disk, read in place through its cached index."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from wdsmodule.errors import Changed, ShardError
from wdsmodule.formats.shards.container import INDEX_VERSION, Container, NotInPlace, Stale, Summary
from wdsmodule.formats.source import ReadOptions, Wanted
from wdsmodule.hashing import digest_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.file_systems import local_file
from wdsmodule.storage.location import File
from wdsmodule.storage.open_files import open_file
from wdsmodule.storage.records import ReadAt, Rows


@dataclass
class LocalShard:
    file: File
    container: Container
    options: ReadOptions
    summary: Summary | None = None
    index: StoredRecords | None = None  # loaded on first use, if the summary came from a list of many
    list_key: str | None = None  # of that list in the cache

    @property
    def _key(self) -> str:
        return digest_of("index", INDEX_VERSION, self.file.identity, self.container.key)

    @property
    def samples(self) -> int | None:
        return self.summary.samples if self.summary else None

    def recall(self) -> LocalShard | None:
        index = self.options.cache.load(self._key)
        return None if index is None else self._with(index)

    def indexed(self) -> LocalShard:
        """Index the shard into the cache, or raise NotInPlace."""
        cache = self.options.cache
        index = cache.store(self._key, self._rows)
        slot = digest_of("latest index", self.file.location.url, self.container.key)
        cache.supersede(slot, self._key)
        return self._with(index)

    def _with(self, index: StoredRecords) -> LocalShard:
        lean = StoredRecords(index.where, replace(index.records, about={}))
        return replace(self, summary=Summary(**index.records.about), index=lean)

    def read(self, numbers: list[int], wanted: Wanted) -> list[Sample | BadSample]:
        try:
            rows = self._loaded_index().read(numbers, self._rows, self.file.location.url)
            with self._unchanged() as read_at:
                return self.container.read(read_at, rows, self.file, wanted, self.options)
        except (Stale, NotInPlace):
            for key in filter(None, [self._key, self.list_key]):  # the new shard may have the old one's size and time
                self.options.cache.forget(key)
            raise self._changed() from None

    def _loaded_index(self) -> StoredRecords:
        if self.index is None:
            found = self.recall() or self.indexed()
            if found.index is None or found.summary != self.summary:
                raise Stale
            self.index = found.index
        return self.index

    def _rows(self) -> Rows:
        with self._unchanged() as read_at:
            return (yield from self.container.index_in_place(self.file, read_at, self.options))

    @contextmanager
    def _unchanged(self) -> Iterator[ReadAt]:
        """Open the shard, and fail at the end of the block if it is no longer the file that was listed."""
        location = self.file.location
        try:
            shard = open_file(location.url)
            yield shard.read_at
            now = local_file(location, os.fstat(shard.descriptor))
        except OSError as error:
            raise ShardError(f"{location} cannot be read: {error.strerror}. Check the file and its disk.") from None
        if now != self.file:
            raise self._changed()

    def _changed(self) -> Changed:
        return Changed(f"{self.file.location} has changed since it was indexed. Start the run again to index it anew.")
