"""One tar, Parquet or Arrow file, read through its index: in place, or from a plain copy in the cache."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import xxhash

from wdsmodule.doubts import Remark
from wdsmodule.errors import Changed, ShardError
from wdsmodule.forking import cached_property
from wdsmodule.formats.sidecars import forget_counts
from wdsmodule.formats.source import Contents, ReadOptions, Stream, Wanted, everything
from wdsmodule.hashing import digest_of
from wdsmodule.ids import chunks
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import Draft, Protected
from wdsmodule.storage.cache import Cache, StoredRecords
from wdsmodule.storage.file_systems import local_file
from wdsmodule.storage.location import File
from wdsmodule.storage.open_files import OpenFile, open_file
from wdsmodule.storage.pipe import check_output
from wdsmodule.storage.records import Damaged, ReadAt, Records, Rows, reader

INDEX_VERSION = 2

_INDEX_BYTES_PER_SAMPLE = 160  # about what three fields take
_READS_TRIED = 5  # another node, which our locks may not reach, can evict a copy in the middle of a read
_FETCHES_TRIED = 20  # another node can also evict a copy between its download and the read
_CROWDED_EVICTIONS = 2


class Stale(Exception):
    """The bytes at an indexed offset are not the ones that were indexed."""


class NotInPlace(Exception):
    """A local shard has to be expanded into the cache before its samples can be read one by one."""


@dataclass(frozen=True)
class Summary:
    """What is worth knowing of a shard without opening it."""

    samples: int
    content_bytes: int
    content: str  # a digest of its members' headers
    field_sets: list[list[str]]
    folders: list[str]  # left empty if the samples have metadata, since each may then have a folder of its own
    problem: str | None
    tables: list[str] = field(default_factory=list)  # a few tables that lie among the folders


class Container(Protocol):
    """How one kind of shard is indexed and read.

    It is a frozen dataclass whose fields are all that decides a shard's index, since they make its key in the cache.
    """

    @property
    def kind(self) -> str:
        """For reports."""

    @property
    def key(self) -> str:
        """The container's `key_of`, which is part of the cache keys of its indexes and copies."""

    def is_never_in_place(self, file: File) -> bool:
        """Return True if it is known, without reading the shard, that it has to be copied into the cache."""

    def index_in_place(self, file: File, read_at: ReadAt, options: ReadOptions) -> Rows:
        """Yield a record for each sample and return a Summary's fields, or raise NotInPlace."""

    def copy(self, file: File, draft: Draft, options: ReadOptions) -> Rows:
        """Write the shard's content to `draft`, and return the index of the copy."""

    def read(
        self, read_at: ReadAt, rows: list[bytes], file: File, wanted: Wanted, options: ReadOptions
    ) -> list[Sample | BadSample]:
        """Raise Stale if the bytes are not those that were indexed."""

    def expanded_bytes(self, file: File) -> int:
        """Return about the size of the content that `copy` writes."""

    def contents(self, summaries: Mapping[File, Summary]) -> Contents: ...

    def stream(self, shards: Sequence[File], options: ReadOptions) -> Stream | None:
        """Return a stream, or None if this kind has none."""


def bad_shard(file: File, problem: str) -> ShardError:
    remedy = "Fetch or write it again, or set on_bad_shard='warn' to use its whole samples."
    if re.search(r"\d", file.location.name) and re.search("truncated|not a tar", problem):
        remedy += " If the numbered files are the pieces of one archive, join them in order with `cat`."
    return ShardError(f"{file.location} {problem}. {remedy}")


@dataclass
class LocalShard:
    """A shard that is read where it lies, through an index in the cache."""

    file: File
    container: Container
    options: ReadOptions
    summary: Summary | None = None
    index: StoredRecords | None = None  # loaded on first use, if the summary came from a list of many
    list_key: str | None = None  # the cache key of that list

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
            shard = self.recall() or self.indexed()
            if shard.index is None or shard.summary != self.summary:
                raise Stale
            self.index = shard.index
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


@dataclass
class StagedShard:
    """A remote or compressed shard, which is read from a plain copy in the cache."""

    file: File
    container: Container
    options: ReadOptions
    samples: int | None = None  # as promised by a sidecar or an earlier count
    summary: Summary | None = None  # what fetching it has shown

    @cached_property
    def name(self) -> str:
        limit_gb = self.options.limits.max_expanded_gb  # a copy is cut off at this limit
        return digest_of("copy", INDEX_VERSION, self.file.identity, self.container.key, limit_gb)

    @property
    def cache_bytes(self) -> int:
        """Roughly the room that the copy and its index take."""
        size = self.summary.content_bytes if self.summary else self.container.expanded_bytes(self.file)
        return size + 1024 + (size // 32 if self.samples is None else self.samples * _INDEX_BYTES_PER_SAMPLE)

    def recall(self) -> StagedShard | None:
        about = self.options.cache.recall(self.name)
        summary = Summary(**about) if about else None
        return None if summary is None or self._may_be_transient(summary) else self._with(summary)

    def _with(self, summary: Summary) -> StagedShard:
        return replace(self, samples=summary.samples, summary=summary)

    def _may_be_transient(self, summary: Summary) -> bool:
        """Say whether what is wrong with a copy may be the download's fault: an error page, or a cut command."""
        if summary.problem is None or self.file.location.kind == "local":
            return False
        return not summary.samples or not self.file.version or self.file.size is None

    def surveyed(self) -> StagedShard:
        """Count the shard by fetching it, and keep the result beyond the copy's eviction."""
        with self._open() as (_, _, summary):
            pass
        if summary.problem and self.options.on_bad_shard == "raise":
            self.options.cache.bounded.discard(self.name)  # the next try may fetch a better copy
        elif not self._may_be_transient(summary):
            self.options.cache.remember(self.name, vars(summary))
        return self._with(summary)

    def prefetch(self, protected: Protected) -> None:
        self.options.cache.bounded.try_fill(self.name, self.cache_bytes, self._copy, protected)

    def read(self, numbers: list[int], wanted: Wanted) -> list[Sample | BadSample]:
        origin = str(self.file.location)
        for _ in range(_READS_TRIED):
            with suppress(Damaged, Stale, OSError), self._open() as (read_at, records, summary):
                note = self._check(summary)
                present = [number for number in numbers if number < records.count]
                rows = records.read(read_at, present)
                samples = self.container.read(read_at, rows, self.file, wanted, self.options)
                by_number = dict(zip(present, samples, strict=True))
                for sample in by_number.values():
                    if isinstance(sample, Sample):
                        sample.notice = Remark(note) if note else _crowding_note(self.options.cache)
                return [by_number.get(n) or BadSample(origin, f"#{n}", f"is not there: {note}") for n in numbers]
            self.options.cache.bounded.discard(self.name)
        raise ShardError(f"The cached copy of {origin} does not read back as written. Check the disk of cache_dir.")

    def _check(self, summary: Summary) -> str | None:
        """Raise, or return what to tell the user, if the shard is not what was promised."""
        if summary.samples == self.samples and ((self.summary and self.summary.content_bytes) or not summary.problem):
            return None  # any problem that `surveyed` found has been reported at setup
        problem = summary.problem or f"holds {summary.samples:,} samples, but its count says {self.samples:,}"
        forget_counts(self.file, self.options.cache)
        if self.options.on_bad_shard == "warn":
            return f"{self.file.location} {problem}."
        if summary.problem:
            self.options.cache.bounded.discard(self.name)
            raise bad_shard(self.file, problem)
        raise ShardError(
            f"{self.file.location} {problem}. Correct the sidecar, or run `wdsmodule index --recount` on these "
            "shards, or set on_bad_shard='warn'."
        )

    @contextmanager
    def _open(self) -> Iterator[tuple[ReadAt, Records, Summary]]:
        store = self.options.cache.bounded
        for _ in range(_FETCHES_TRIED):
            with store.reading(self.name) as copy:
                if copy is not None:
                    copy.memo = copy.memo or self._index_of(copy)
                    if copy.memo and not self._is_outdated(*copy.memo[1:]):
                        records, summary, _ = copy.memo
                        yield copy.read_at, records, summary
                        return
                    store.discard(self.name)
            store.fill(self.name, self.cache_bytes, self._copy, str(self.file.location))
        raise ShardError(
            f"{self.file.location} was fetched {_FETCHES_TRIED} times, and its copy was gone or damaged each time. "
            "Check the disk of cache_dir, raise cache_gb, or give each job its own cache_dir."
        )

    def _index_of(self, copy: OpenFile) -> tuple[Records, Summary, float] | None:
        try:
            records = Records.load(copy.read_at, os.fstat(copy.descriptor).st_size)
        except (Damaged, OSError):
            return None
        fetched = records.about.pop("fetched", 0.0)
        return records, Summary(**records.about), fetched

    def _is_outdated(self, summary: Summary, fetched: float) -> bool:
        """Nothing but running a command again tells whether its output has changed."""
        return (self._is_of_a_command or self._may_be_transient(summary)) and fetched < self.options.cache.began

    @property
    def _is_of_a_command(self) -> bool:
        return self.file.location.kind == "pipe"

    def _copy(self, draft: Draft) -> None:
        rows = self.container.copy(self.file, draft, self.options)
        Records.write(_dated(rows, always=self._is_of_a_command), draft.write, start=draft.size)
        if self._is_of_a_command and (digest := self._digest_of_samples(draft)):
            check_output(self.file, digest, self.options.cache)

    def _digest_of_samples(self, draft: Draft) -> str | None:
        """Leave out the headers, in which a command that makes its tar anew writes other times."""
        read_at, digest = reader(draft.descriptor), xxhash.xxh3_128()
        records = Records.load(read_at, draft.size)
        for numbers in chunks(0, records.count, 64):
            rows = records.read(read_at, numbers.tolist())
            for sample in self.container.read(read_at, rows, self.file, everything, self.options):
                for content in (
                    os.fsencode(sample.key),
                    *(sample.fields.values() if isinstance(sample, Sample) else ()),
                ):
                    digest.update(content)
        return None if records.about["problem"] else digest.hexdigest()


def _crowding_note(cache: Cache) -> str | None:
    if cache.bounded.evictor.evictions_of_reserved < _CROWDED_EVICTIONS:
        return None
    return (
        f"The cache {cache.root} is too small for all that is read through it at once, perhaps by another job too, so "
        "shards are evicted before their use and downloaded again. Raise cache_gb, or give each job its own cache_dir."
    )


def _dated(rows: Rows, *, always: bool) -> Rows:
    """Add the time to the summary of a copy that only this run may use, so that a later one can tell that it is old."""
    about = yield from rows
    return {**about, "fetched": time.time()} if always or about["problem"] else about
