"""Shards as one source."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from wdsmodule.errors import warn
from wdsmodule.forking import cached_property
from wdsmodule.formats.shards.class_folders import ClassFolders, carries_labels, path_parts
from wdsmodule.formats.shards.container import Summary, bad_shard
from wdsmodule.formats.shards.local import LocalShard
from wdsmodule.formats.shards.staged import StagedShard
from wdsmodule.formats.source import Fingerprints, ReadOptions, Source, Storage, Wanted, everything
from wdsmodule.hashing import digest_of, hash_of_text, hashed
from wdsmodule.ids import Ids, locate, read_by_block, starts_of
from wdsmodule.parallel import garbage_collection_paused
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import File, Location

Shard = LocalShard | StagedShard


class ShardSource(Source):
    def __init__(
        self,
        origin: str,
        shards: Sequence[Shard],
        options: ReadOptions,
        *,
        classes: Sequence[str] | None,
        digests: Sequence[str | None],
    ) -> None:
        self.origin = origin
        self._shards = shards
        container = shards[0].container
        files = [shard.file for shard in shards]
        counts = [shard.samples or 0 for shard in shards]
        summaries = {shard.file: shard.summary for shard in shards if shard.summary}
        all_seen = len(summaries) == len(files)

        self.block_sizes = np.array(counts, np.int64)
        self._starts = starts_of(counts)
        self.fingerprints = Fingerprints(
            names=digest_of([file.location.name for file in files], counts),
            content=digest_of([summary.content for summary in summaries.values()], counts) if all_seen else "",
            sizes=_digest_if_whole([file.size for file in files]),
            packed=_digest_if_whole(list(digests)),
        )
        staged = [shard if isinstance(shard, StagedShard) else None for shard in shards]
        self.storage = Storage(
            container.kind,
            shards=files,
            digests=digests,
            staged=staged if any(staged) else (),
            problems=_tolerated_problems(summaries, options),
        )
        self.contents = container.contents(summaries, classes)
        self.folders = {folder for summary in summaries.values() for folder in summary.folders}
        self.has_no_labels = all_seen and not any(map(carries_labels, self.contents.field_sets))
        self.class_folders: ClassFolders | None = None
        # The folders of shards that are still to be fetched are known only by the names that the user has listed.
        # One that is named by digits would be taken for a label.
        may_be_folders = options.derives_labels and not all_seen
        self._unseen_folders = {name for name in options.named_classes if may_be_folders and not name.isdecimal()}

    def label_by_folders(self, named_classes: Sequence[str]) -> None:
        self.class_folders = ClassFolders.among(self.folders, named_classes)
        if self.class_folders is not None:
            self.contents = replace(self.contents, classes=self.class_folders.names, class_folders=True)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        samples = read_by_block(self._starts, ids, lambda shard, numbers: self._shards[shard].read(numbers, wanted))
        if self.class_folders is not None:
            for sample in samples:
                self.class_folders.label(sample)
        for sample in samples if self._unseen_folders else ():
            if isinstance(sample, Sample) and "/" in sample.key and not carries_labels(sample.fields):
                sample.folder = next((own for own in path_parts(sample.key)[:-1] if own in self._unseen_folders), None)
        return samples

    def identities(self, ids: Ids) -> Ids:
        shards, numbers = locate(self._starts, ids)
        return hashed(shard_identities(self.shards)[shards], numbers).view(np.int64)

    def revision(self, *, of_images: bool = False) -> str:
        return self._revision

    @cached_property
    @garbage_collection_paused()
    def _revision(self) -> str:
        return digest_of([file.identity for file in self.storage.shards], self.block_sizes.tolist())


def shard_identities(shards: Sequence[File]) -> Ids:
    """Hash where shards lie. Only links to their directories are followed, as each look is a round trip."""
    real_directory = cache(os.path.realpath)

    def place(location: Location) -> str:
        directory, _, name = location.url.rpartition("/")
        return f"{real_directory(directory)}/{name}" if location.kind == "local" else location.unsigned

    return np.array([hash_of_text(place(file.location)) for file in shards], np.int64)


def _digest_if_whole(values: list[Any]) -> str:
    return "" if None in values else digest_of(values)


def _tolerated_problems(summaries: Mapping[File, Summary], options: ReadOptions) -> list[str]:
    problems = []
    for file, summary in summaries.items():
        if summary.problem and options.on_bad_shard == "raise":
            raise bad_shard(file, summary.problem)
        if summary.problem:
            problems.append(f"{file.location} {summary.problem}")
            warn(f"{problems[-1]}. Its {summary.samples:,} whole samples are used, and any others are lost.")
    return problems
