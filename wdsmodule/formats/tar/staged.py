"""A remote, piped or compressed shard, read from a plain copy in the cache. Its index follows it in the same file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property

from wdsmodule.errors import ShardError
from wdsmodule.formats.source import ReadOptions, Wanted
from wdsmodule.formats.tar.index import INDEX_VERSION, Stale, Summary, index_rows, read_samples
from wdsmodule.hashing import digest_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import Draft, Protected
from wdsmodule.storage.compression import BadCompression, expanded
from wdsmodule.storage.download import download
from wdsmodule.storage.listing import File
from wdsmodule.storage.records import Damaged, ReadAt, Records, reader

_INDEX_BYTES_PER_SAMPLE = 160  # about what three fields take


def bad_shard(file: File, problem: str) -> ShardError:
    return ShardError(
        f"{file.location} {problem}. Fetch or write it again, or set on_bad_shard='warn' to use its whole samples."
    )


@dataclass
class StagedShard:
    file: File
    options: ReadOptions
    samples: int | None = None  # as promised by a sidecar or an earlier count
    tar_bytes: int = 0

    @cached_property
    def name(self) -> str:
        options = self.options
        return digest_of(
            "copy", INDEX_VERSION, self.file.identity, options.reading.image_key, options.limits.max_expanded_gb
        )

    @property
    def cache_bytes(self) -> int:
        """Roughly the room that it takes."""
        size = self.tar_bytes or self.file.size or 0
        return size + 1024 + (size // 32 if self.samples is None else self.samples * _INDEX_BYTES_PER_SAMPLE)

    def recall(self) -> Summary | None:
        about = self.options.cache.recall(self.name)
        return Summary(**about) if about else None

    def survey(self) -> Summary:
        """Count the shard by fetching it, and keep the result beyond the copy's eviction."""
        with self._open() as (_, records):
            summary = Summary(**records.about)
        if summary.problem and self.options.reading.on_bad_shard == "raise":
            self.options.cache.bounded.discard(self.name)  # the next try may fetch a better copy
        else:
            self.options.cache.remember(self.name, asdict(summary))
        return summary

    def prefetch(self, protected: Protected) -> None:
        self.options.cache.bounded.try_fill(self.name, self.cache_bytes, self._copy, protected)

    def read(self, numbers: list[int], wanted: Wanted) -> list[Sample | BadSample]:
        origin = str(self.file.location)
        for _ in range(2):
            with suppress(Damaged, Stale), self._open() as (read_at, records):
                note = self._check(Summary(**records.about))
                present = [number for number in numbers if number < records.count]
                rows = records.read(read_at, present)
                found = dict(
                    zip(present, read_samples(read_at, rows, origin, wanted, self.options.limits), strict=True)
                )
                for sample in found.values():
                    if isinstance(sample, Sample):
                        sample.note = note
                return [found.get(n) or BadSample(origin, f"#{n}", f"is not there: {note}") for n in numbers]
            self.options.cache.bounded.discard(self.name)
        raise ShardError(f"The cached copy of {origin} does not read back as written. Check the disk of cache_dir.")

    def _check(self, summary: Summary) -> str | None:
        """Raise, or return what to tell the user, if the shard is not what was promised."""
        if summary.samples == self.samples and (self.tar_bytes or not summary.problem):
            return None  # what a survey found has been reported at setup
        problem = summary.problem or f"holds {summary.samples:,} samples, but its count says {self.samples:,}"
        if self.options.reading.on_bad_shard == "warn":
            return f"{self.file.location} {problem}."
        if summary.problem:
            self.options.cache.bounded.discard(self.name)
            raise bad_shard(self.file, problem)
        raise ShardError(
            f"{self.file.location} {problem}. Correct the sidecar, or run `wdsmodule index --recount` on these "
            "shards, or set on_bad_shard='warn'."
        )

    @contextmanager
    def _open(self) -> Iterator[tuple[ReadAt, Records]]:
        store = self.options.cache.bounded
        while True:
            with store.open(self.name) as descriptor:
                if descriptor is not None:
                    try:
                        records = Records.load(reader(descriptor), os.fstat(descriptor).st_size)
                    except Damaged:
                        store.discard(self.name)
                    else:
                        yield reader(descriptor), records
                        return
            store.fill(self.name, self.cache_bytes, self._copy, str(self.file.location))

    def _copy(self, draft: Draft) -> None:
        limits, problem = self.options.limits, None
        try:
            with closing(expanded(download(self.file, limits), limits.max_expanded_gb)) as chunks:
                for chunk in chunks:
                    draft.write(chunk)
        except BadCompression as error:
            problem = str(error)
        rows = index_rows(
            reader(draft.descriptor), draft.size, self.options.reading.image_key, copy=True, problem=problem
        )
        Records.write(rows, draft.write, start=draft.size)
