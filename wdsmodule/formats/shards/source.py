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
from wdsmodule.formats.shards.container import Summary, bad_shard
from wdsmodule.formats.shards.local import LocalShard
from wdsmodule.formats.shards.staged import StagedShard
from wdsmodule.formats.source import Fingerprints, ReadOptions, Source, Storage, Wanted, everything
from wdsmodule.hashing import digest_of, hash_of_text, hashed, key_of
from wdsmodule.ids import Ids, locate, read_by_block, starts_of
from wdsmodule.parallel import garbage_collection_paused
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import File, Location

Shard = LocalShard | StagedShard


class ShardSource(Source):
    def __init__(
        self, origin: str, shards: Sequence[Shard], options: ReadOptions, digests: Sequence[str | None]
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
            layout=key_of(container.key, options.file_root),
        )
        self.contents = replace(container.contents(summaries), is_complete=all_seen)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return read_by_block(self._starts, ids, lambda shard, numbers: self._shards[shard].read(numbers, wanted))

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
