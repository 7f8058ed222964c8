"""WebDataset shards as one source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wdsmodule.errors import listed, warn
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import Quota, ReadOptions, Source, everything
from wdsmodule.formats.tar.index import Summary
from wdsmodule.formats.tar.local import LocalShard, build_index, index_key
from wdsmodule.formats.tar.sidecars import scattered_counts
from wdsmodule.formats.tar.staged import StagedShard, bad_shard
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.parallel import cores, map_processes, map_threads, progress
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import StoredRecords, digest_of
from wdsmodule.storage.listing import File

_DOWNLOADS_AT_ONCE = 4
_EMPTY_TAR_BYTES = 10240
_WORTH_PROCESSES_BYTES = 16 << 20


@dataclass(eq=False)
class ShardList:
    """Shards that have been found but not opened, with what their sidecars say."""

    origin: str
    files: list[File]
    counts: dict[File, int] = field(default_factory=dict)
    classes: list[str] | None = None
    digests: dict[File, str | None] = field(default_factory=dict)


def _recall(file: File, options: ReadOptions) -> StoredRecords | Summary | None:
    index = options.cache.load(index_key(file, options)) if file.location.kind == "local" else None
    return index or StagedShard(file, options).recall()


def _survey(files: Sequence[File], options: ReadOptions) -> dict[File, StoredRecords | Summary]:
    """Index local shards on all cores, and count the others by fetching them."""

    def look(file: File) -> StoredRecords | Summary:
        index = build_index(file, options) if file.location.kind == "local" else None
        return index or StagedShard(file, options).survey()

    local = [file for file in files if file.location.kind == "local"]
    remote = [file for file in files if file.location.kind != "local"]
    worthwhile = sum(file.size or 0 for file in local) > _WORTH_PROCESSES_BYTES
    found: dict[File, StoredRecords | Summary] = {}
    with progress("Indexing", len(files), "shard") as bar:
        for group, results in (
            (local, map_processes(look, local, min(cores(), len(local)) if worthwhile else 1)),
            (remote, map_threads(look, remote, _DOWNLOADS_AT_ONCE)),
        ):
            for file, result in zip(group, results, strict=True):
                found[file] = options.cache.checked(result) if isinstance(result, StoredRecords) else result
                bar.update()
    return found


def open_shards(shards: ShardList, options: ReadOptions, *, count: bool, recount: bool = False) -> ShardSource | None:
    """Return the shards as a source. If remote ones lack counts, fetch them to `count`, or else return None."""
    known = {file: found for file in shards.files if (found := _recall(file, options))}
    promised = {} if recount else dict(shards.counts)
    uncounted = [f for f in shards.files if f.location.kind != "local" and f not in known and f not in promised]
    for directory in (
        () if recount else dict.fromkeys(f.location.parent for f in uncounted if f.location.kind != "pipe")
    ):
        promised |= scattered_counts([f for f in uncounted if f.location.parent == directory], options.limits)
    if not count and any(file not in promised for file in uncounted):
        return None
    unknown = [f for f in shards.files if f not in known and (f.location.kind == "local" or f not in promised)]
    # A shard that is said to be empty is never read, so nothing else would show that to be wrong.
    unknown += [f for f, n in promised.items() if not n and f not in known and (f.size or 0) > _EMPTY_TAR_BYTES]
    known |= _survey(list(dict.fromkeys(unknown)), options)
    return ShardSource(shards, known, promised, options)


class ShardSource(Source):
    backend = "shards"

    def __init__(
        self,
        shards: ShardList,
        known: Mapping[File, StoredRecords | Summary],
        promised: Mapping[File, int],
        options: ReadOptions,
    ) -> None:
        self.origin = shards.origin
        self.files = shards.files
        self.problems: list[str] = []
        self._shards: list[LocalShard | StagedShard] = []
        counts, contents, folders = [], [], set[str]()
        field_sets: dict[tuple[str, ...], None] = {}
        for file in shards.files:
            found = known.get(file)
            if found is None:
                self._shards.append(StagedShard(file, options, promised[file]))
                counts.append(promised[file])
                continue
            if isinstance(found, StoredRecords):
                summary = Summary(**found.records.about)
                self._shards.append(LocalShard(file, replace(found, records=replace(found.records, about={})), options))
            else:
                summary = found
                self._shards.append(StagedShard(file, options, summary.samples, summary.tar_bytes))
            self._report(file, summary, options)
            counts.append(summary.samples)
            contents.append(summary.content)
            folders.update(summary.folders)
            field_sets.update(dict.fromkeys(map(tuple, summary.field_sets)))
        self.block_sizes = np.array(counts, np.int64)
        self._starts = starts_of(counts)
        self.fingerprint = digest_of([file.location.name for file in shards.files], counts)
        self.content = digest_of(contents, counts) if len(contents) == len(counts) else ""
        self.digests = [shards.digests.get(file) for file in shards.files]
        marks: dict[str, list[Any]] = {"sizes": [file.size for file in shards.files], "packed": self.digests}
        self.marks = {name: "" if None in values else digest_of(values) for name, values in marks.items()}
        self.field_sets = list(field_sets)
        self.remote = any(file.location.kind != "local" for file in shards.files)
        if any(isinstance(shard, StagedShard) for shard in self._shards):
            self.staged = [shard if isinstance(shard, StagedShard) else None for shard in self._shards]
        self.classes = shards.classes
        self._class_depth: int | None = None
        if options.target_type == "c2i" and options.target_key is None and self.content:
            self._find_class_folders(folders)

    def _report(self, file: File, summary: Summary, options: ReadOptions) -> None:
        if summary.problem and options.on_bad_shard == "raise":
            raise bad_shard(file, summary.problem)
        if summary.problem:
            self.problems.append(f"{file.location} {summary.problem}")
            warn(f"{self.problems[-1]}. Its {summary.samples:,} whole samples are used, and any others are lost.")

    def _find_class_folders(self, folders: set[str]) -> None:
        """Take classes from the first level at which the folders differ, if no sample has a label of its own."""
        if any(field_kind(field) in ("label", "json") for fields in self.field_sets for field in fields):
            return
        paths = [parts for folder in folders if (parts := _parts(folder))]
        if paths:
            levels = [set(names) for names in zip(*paths, strict=False)]
            shared = next((depth for depth, names in enumerate(levels) if len(names) > 1), len(levels))
            depth = min(shared, max(map(len, paths)) - 1)
            self._class_depth, self.class_folders = depth, True
            self.classes = sorted({parts[depth] for parts in paths if len(parts) > depth})
            if len(self.classes) == 1:
                warn(
                    f"{self.origin} has no labels and one folder, so every sample gets the class "
                    f"{listed(self.classes)}. For unlabelled data set target_type='none'."
                )

    def read(self, ids: Ids, quota: Quota = everything) -> list[Sample | BadSample]:
        shard_numbers, numbers = locate(self._starts, ids)
        wanted: dict[int, dict[int, int]] = {}
        order = np.argsort(ids, kind="stable")  # each shard is opened once and read front to back
        for place, shard, number in zip(
            order.tolist(), shard_numbers[order].tolist(), numbers[order].tolist(), strict=True
        ):
            wanted.setdefault(shard, {})[place] = number
        samples: dict[int, Sample | BadSample] = {}
        for shard, places in wanted.items():
            samples.update(zip(places, self._shards[shard].read(list(places.values()), quota), strict=True))
        if (depth := self._class_depth) is not None:
            for sample in samples.values():
                if isinstance(sample, Sample) and len(parts := _parts(sample.key)) > depth + 1:
                    sample.folder = parts[depth]
        return [samples[place] for place in range(len(ids))]

    def revision(self) -> str:
        return digest_of([file.identity for file in self.files], self.block_sizes.tolist())


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]
