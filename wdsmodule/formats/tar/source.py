"""WebDataset shards as one source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from wdsmodule.errors import listed, warn
from wdsmodule.formats.source import Contents, Fingerprints, ReadOptions, Source, Storage, Wanted, everything
from wdsmodule.formats.tar.class_folders import ClassFolders, carries_labels
from wdsmodule.formats.tar.index import Summary
from wdsmodule.formats.tar.local import LocalShard
from wdsmodule.formats.tar.staged import StagedShard, bad_shard
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, read_by_block, starts_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.file import File

Knowledge = StoredRecords | Summary | int  # of a shard: its index, what fetching it showed, or a sidecar's count


class ShardSource(Source):
    def __init__(
        self,
        origin: str,
        shards: Mapping[File, Knowledge],
        options: ReadOptions,
        *,
        classes: Sequence[str] | None,
        digests: Sequence[str | None],
    ) -> None:
        self.origin = origin
        files = list(shards)
        opened = [_open_shard(file, known, options) for file, known in shards.items()]
        self._shards = [shard for shard, _, _ in opened]
        counts = [count for _, count, _ in opened]
        summaries = {file: summary for file, (_, _, summary) in zip(files, opened, strict=True) if summary}
        all_seen = len(summaries) == len(files)

        self.block_sizes = np.array(counts, np.int64)
        self._starts = starts_of(counts)
        self.fingerprints = Fingerprints(
            names=digest_of([file.location.name for file in files], counts),
            content=digest_of([summary.content for summary in summaries.values()], counts) if all_seen else "",
            sizes=_digest_if_whole([file.size for file in files]),
            packed=_digest_if_whole(list(digests)),
        )
        staged = [shard if isinstance(shard, StagedShard) else None for shard in self._shards]
        self.storage = Storage(
            "shards",
            shards=files,
            digests=digests,
            staged=staged if any(staged) else (),
            problems=_tolerated_problems(summaries, options),
        )
        field_sets = list(dict.fromkeys(tuple(names) for summary in summaries.values() for names in summary.field_sets))
        self.class_folders: ClassFolders | None = None
        if options.reading.folders_may_be_classes and all_seen and not any(map(carries_labels, field_sets)):
            self.class_folders = self._find_class_folders(summaries.values())
        if self.class_folders is not None:
            classes = self.class_folders.names
        self.contents = Contents(field_sets, classes, class_folders=self.class_folders is not None)

    def _find_class_folders(self, summaries: Iterable[Summary]) -> ClassFolders | None:
        found = ClassFolders.among({folder for summary in summaries for folder in summary.folders})
        if found is not None and len(found.names) == 1:
            warn(
                f"{self.origin} has no labels and one folder, so every sample gets the class "
                f"{listed(found.names)}. For unlabelled data set target_type='none'."
            )
        return found

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        samples = read_by_block(self._starts, ids, lambda shard, numbers: self._shards[shard].read(numbers, wanted))
        if self.class_folders is not None:
            for sample in samples:
                self.class_folders.label(sample)
        return samples

    def revision(self, *, of_images: bool = False) -> str:
        return self._revision

    @cached_property
    def _revision(self) -> str:
        return digest_of([file.identity for file in self.storage.shards], self.block_sizes.tolist())


def _open_shard(
    file: File, known: Knowledge, options: ReadOptions
) -> tuple[LocalShard | StagedShard, int, Summary | None]:
    if isinstance(known, int):
        return StagedShard(file, options, known), known, None
    if isinstance(known, Summary):
        return StagedShard(file, options, known.samples, known.tar_bytes), known.samples, known
    summary = Summary(**known.records.about)
    without_summary = replace(known, records=replace(known.records, about={}))  # every worker holds a copy
    return LocalShard(file, without_summary, options), summary.samples, summary


def _digest_if_whole(values: list[Any]) -> str:
    return "" if None in values else digest_of(values)


def _tolerated_problems(summaries: Mapping[File, Summary], options: ReadOptions) -> list[str]:
    problems = []
    for file, summary in summaries.items():
        if summary.problem and options.reading.on_bad_shard == "raise":
            raise bad_shard(file, summary.problem)
        if summary.problem:
            problems.append(f"{file.location} {summary.problem}")
            warn(f"{problems[-1]}. Its {summary.samples:,} whole samples are used, and any others are lost.")
    return problems
