"""Shards that have been found, and the one source that they open as."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.doubts import Remark
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.formats.index_folder import COUNTS, IndexFolder, indexing
from wdsmodule.formats.shard import INDEX_VERSION, Container, LocalShard, NotInPlace, StagedShard, Summary, bad_shard
from wdsmodule.formats.sidecars import scattered_counts
from wdsmodule.formats.source import (
    DeclaredNames,
    Fingerprints,
    LeftOut,
    ReadOptions,
    Source,
    Storage,
    Stream,
    UnopenedSource,
    Wanted,
    everything,
)
from wdsmodule.hashing import digest_of, hash_of_text, hashed, key_of
from wdsmodule.ids import Ids, locate, read_by_block, starts_of
from wdsmodule.parallel import cores, garbage_collection_paused, map_processes, map_threads, progress
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.location import File, Location

Shard = LocalShard | StagedShard

_DOWNLOADS_AT_ONCE = 4
_EMPTY_TAR_BYTES = 10240
_WORTH_PROCESSES_BYTES = 16 << 20
_WORTH_ONE_LIST = 64  # from this many shards on, their summaries are cached together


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
            sizes=_digest_if_all_known([file.size for file in files]),
            packed=_digest_if_all_known(list(digests)),
        )
        staged = [shard if isinstance(shard, StagedShard) else None for shard in shards]
        self.storage = Storage(
            container.kind,
            shards=files,
            digests=digests,
            staged=staged if any(staged) else (),
            problems=_tolerated_problems(summaries, options),
            varied_blocks=_first_with_each_field_set(shards),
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
    """Identify shards, alike for all links to one. Some file systems give every file the inode 0."""
    places = (file.inode if file.inode and file.inode[1] else file.location.unsigned for file in shards)
    return np.array([hash_of_text(str(place)) for place in places], np.int64)


def _first_with_each_field_set(shards: Sequence[Shard]) -> list[int]:
    first_with: dict[frozenset[str], int] = {}
    for number, shard in enumerate(shards):
        for fields in shard.summary.field_sets if shard.summary and shard.samples else ():
            first_with.setdefault(frozenset(fields), number)
    return sorted(set(first_with.values()))


def _digest_if_all_known(values: list[Any]) -> str:
    return "" if None in values else digest_of(values)


def _tolerated_problems(summaries: Mapping[File, Summary], options: ReadOptions) -> list[str]:
    problems = []
    for file, summary in summaries.items():
        if summary.problem and options.on_bad_shard == "raise":
            raise bad_shard(file, summary.problem)
        if summary.problem:
            problems.append(f"{file.location} {summary.problem}")
            outcome = f"Its {summary.samples:,} whole samples are used, and any others are lost."
            options.doubts.settle([] if options.doubts.only_collects else [Remark(f"{problems[-1]}. {outcome}")])
    return problems


@dataclass(eq=False)
class ShardList:
    """Shards that are not yet open. `counts`, `declared_names` and `digests` come from sidecars or footers."""

    origin: str
    shards: list[File]
    container: Container
    options: ReadOptions
    counts: dict[File, int] = field(default_factory=dict)
    declared_names: DeclaredNames = field(default_factory=DeclaredNames)
    digests: dict[File, str | None] = field(default_factory=dict)
    arrange: Callable[[ShardSource], Source] | None = None  # selects one split, or restores SampleWriter's keys
    group: object = None  # neighbouring lists of one group may be read as one
    left_out: list[LeftOut] = field(default_factory=list)
    _source: Source | None = field(default=None, init=False)
    _has_searched: bool = field(default=False, init=False)  # for counts beyond the directory's own sidecars

    @property
    def kind(self) -> str:
        return self.container.kind

    def open(self, *, recount: bool = False) -> Source:
        if recount:
            return self._opened(self._known(), {})
        source = self.open_if_counted()
        return self._opened(self._known(), self.counts) if source is None else source

    @garbage_collection_paused()  # opening makes several lasting objects for each shard
    def open_if_counted(self) -> Source | None:
        if self._source is not None:
            return self._source
        known = self._known()
        if not self._has_searched:
            self._has_searched = True
            self._search_for_counts(self._uncounted(known))
        return None if self._uncounted(known) else self._opened(known, self.counts)

    def index_share(self, share: slice, *, recount: bool) -> None:
        unknown = [file for file in self.shards[share] if self._recall(file) is None]
        if not recount:
            self._search_for_counts(self._uncounted([None] * len(self.shards)))
            unknown = [file for file in unknown if not self._can_wait(file, self.counts)]
        self._surveyed(unknown)

    def lacks_counts(self, *, recount: bool) -> bool:
        """Say whether some remote shard has to be downloaded to be counted, whatever this machine's cache knows."""
        if not recount:
            self._search_for_counts(self._uncounted([None] * len(self.shards)))
        return any(file.location.kind != "local" and (recount or file not in self.counts) for file in self.shards)

    def all_counts(self) -> list[int]:
        """Count every shard whole, also where only a split of its samples is used."""
        return replace(self, arrange=None).open().block_sizes.tolist()

    def first_shard(self) -> ShardList:
        if self.shards[0].location.kind == "local" and not self.container.is_never_in_place(self.shards[0]):
            return self
        return replace(self, shards=self.shards[:1], counts={})

    def stream(self) -> Stream | None:
        return self.container.stream(self.shards, self.options)

    def followed_by(self, other: UnopenedSource) -> ShardList | None:
        if not isinstance(other, ShardList) or self.group is None or other.group != self.group:
            return None
        return replace(
            self,
            shards=self.shards + other.shards,
            counts=self.counts | other.counts,
            digests=self.digests | other.digests,
            left_out=self.left_out + other.left_out,
        )

    @cached_property
    def _list_key(self) -> str:
        identities = [file.identity for file in self.shards]
        return digest_of("summaries", INDEX_VERSION, identities, self.container.key)

    def _known(self) -> list[Shard | None]:
        """Return the shards that the cache knows, without opening any."""
        listed = self.options.cache.recall(self._list_key) if len(self.shards) >= _WORTH_ONE_LIST else None
        if listed is None:
            return list(map(self._recall, self.shards))
        return [
            LocalShard(file, self.container, self.options, Summary(*summary), list_key=self._list_key)
            for file, summary in zip(self.shards, listed["summaries"], strict=True)
        ]

    def _recall(self, file: File) -> Shard | None:
        local = LocalShard(file, self.container, self.options).recall() if file.location.kind == "local" else None
        return local or StagedShard(file, self.container, self.options).recall()

    def _remember_as_list(self, shards: list[Shard]) -> None:
        """Cache all the summaries in one file, so that a warm start need not open every index."""
        stored = [shard for shard in shards if isinstance(shard, LocalShard) and shard.index and shard.summary]
        if len(stored) == len(shards) >= _WORTH_ONE_LIST:
            cache = self.options.cache
            cache.remember(
                self._list_key,
                {"summaries": [list(vars(shard.summary).values()) for shard in stored if shard.summary]},
            )
            cache.supersede(digest_of("latest summaries", self.origin, self.container.key), self._list_key)
            for shard in stored:
                shard.list_key = self._list_key

    def _uncounted(self, known: list[Shard | None]) -> list[File]:
        unknown = (file for file, shard in zip(self.shards, known, strict=True) if shard is None)
        return [file for file in unknown if file.location.kind != "local" and file not in self.counts]

    def _search_for_counts(self, uncounted: list[File]) -> None:
        self.counts |= self._counts_in_index() if uncounted else {}
        uncounted = [file for file in uncounted if file not in self.counts]
        by_directory: dict[Location, list[File]] = {}
        for file in uncounted:
            if file.location.kind != "pipe":
                by_directory.setdefault(file.location.parent, []).append(file)
        for files in by_directory.values():
            self.counts |= scattered_counts(files, self.options.access)

    def _counts_in_index(self) -> dict[File, int]:
        index = IndexFolder(self.shards, self.options.access)
        if indexing.get().recounts or not (counts := index.version_of(COUNTS)):
            return {}
        return dict(zip(self.shards, map(int, counts.split()), strict=True))

    def _can_wait(self, file: File, counts: dict[File, int]) -> bool:
        """Say whether a shard need not be fetched until it is read, because its count is known."""
        is_copied = file.location.kind != "local" or self.container.is_never_in_place(file)
        if not is_copied or file not in counts:
            return False
        # A shard that is said to be empty is never read, so nothing else would show that to be wrong.
        return counts[file] > 0 or (file.size or 0) <= _EMPTY_TAR_BYTES

    def _opened(self, known: list[Shard | None], counts: dict[File, int]) -> Source:
        pairs = list(zip(self.shards, known, strict=True))
        surveyed = self._surveyed([file for file, shard in pairs if shard is None and not self._can_wait(file, counts)])
        shards = [
            shard or surveyed.get(file) or StagedShard(file, self.container, self.options, counts[file])
            for file, shard in pairs
        ]
        self._remember_as_list(shards)
        digests = [self.digests.get(file) for file in self.shards] if self.digests else [None] * len(shards)
        source = ShardSource(self.origin, shards, self.options, digests)
        source.contents = replace(source.contents, left_out=self.left_out)
        self._source = source if self.arrange is None else self.arrange(source)
        return self._source

    def _surveyed(self, files: Sequence[File]) -> dict[File, Shard]:
        """Index local shards on all cores, and count the others by fetching them."""
        local = [file for file in files if file.location.kind == "local"]
        remote = [file for file in files if file.location.kind != "local"]
        worthwhile = sum(file.size or 0 for file in local) > _WORTH_PROCESSES_BYTES
        look_at = partial(_look_at, self.container, self.options)
        shards: dict[File, Shard] = {}
        with progress("Indexing", len(files), "shard") as bar:
            for group, results in (
                (local, map_processes(look_at, local, min(cores(), len(local)) if worthwhile else 1)),
                (remote, map_threads(look_at, remote, _DOWNLOADS_AT_ONCE)),
            ):
                for file, (summary, index) in zip(group, results, strict=True):
                    assert summary is not None
                    if index is None:
                        shards[file] = StagedShard(file, self.container, self.options, summary.samples, summary)
                    else:
                        checked = self.options.cache.checked(index)
                        shards[file] = LocalShard(file, self.container, self.options, summary, checked)
                    bar.update()
        return shards


def _look_at(container: Container, options: ReadOptions, file: File) -> tuple[Summary | None, StoredRecords | None]:
    """Return the summary, and the index unless the shard is read from a copy."""
    if file.location.kind == "local":
        with suppress(NotInPlace):
            shard = LocalShard(file, container, options).indexed()
            return shard.summary, shard.index
    return StagedShard(file, container, options).surveyed().summary, None


def refuse_repeated(places: list[Location]) -> None:
    if len(set(places)) < len(places):
        ((twice, _),) = Counter(places).most_common(1)
        raise ConfigError(f"{twice} is named twice, which would repeat its samples. To repeat data, use train_weights.")
