"""Shards that have been found, and the ways to open them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from wdsmodule.errors import ConfigError
from wdsmodule.formats.sidecars import scattered_counts
from wdsmodule.formats.source import ReadOptions
from wdsmodule.formats.tar.class_folders import ClassFolders, carries_labels
from wdsmodule.formats.tar.index import Summary
from wdsmodule.formats.tar.local import build_index, index_key
from wdsmodule.formats.tar.source import ShardSource
from wdsmodule.formats.tar.staged import StagedShard
from wdsmodule.formats.tar.stream import TarStream
from wdsmodule.parallel import cores, map_processes, map_threads, progress
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.file import File
from wdsmodule.storage.location import Location

_DOWNLOADS_AT_ONCE = 4
_EMPTY_TAR_BYTES = 10240
_WORTH_PROCESSES_BYTES = 16 << 20


@dataclass(eq=False)
class ShardList:
    """`counts`, `listed_classes` and `digests` are what the sidecars say."""

    origin: str
    shards: list[File]
    options: ReadOptions
    counts: dict[File, int] = field(default_factory=dict)
    listed_classes: list[str] | None = None
    digests: dict[File, str | None] = field(default_factory=dict)
    _source: ShardSource | None = field(default=None, init=False)
    _has_searched: bool = field(default=False, init=False)  # for counts beyond the directory's own sidecars
    kind = "shards"

    def open(self, *, recount: bool = False) -> ShardSource:
        if recount:
            return self._opened(self._indexed(), {})
        return self.open_if_counted() or self._opened(self._indexed(), self.counts)

    def open_if_counted(self) -> ShardSource | None:
        if self._source is not None:
            return self._source
        indexed = self._indexed()
        if not self._has_searched:
            self._has_searched = True
            self._search_for_counts(self._uncounted(indexed))
        return None if self._uncounted(indexed) else self._opened(indexed, self.counts)

    def first_shard(self) -> ShardList:
        if self.shards[0].location.kind == "local":
            return self
        return replace(self, shards=self.shards[:1], counts={})

    def stream(self, classes: Sequence[str] | None) -> TarStream:
        stream = TarStream(self.shards, self.options, self.listed_classes)
        if self.listed_classes or not self.options.reading.folders_may_be_classes:
            return stream
        first = stream.first_sample()
        if first is None or carries_labels(first.fields) or "/" not in first.key.lstrip("./"):
            return stream
        class_folders = ClassFolders.named(classes or (), first.key)
        if class_folders is None and (source := self.open_if_counted()):
            class_folders = source.class_folders
        if class_folders is None:
            raise ConfigError(
                f"{self.origin} is labelled by folders, as in {first.key!r}, and a stream cannot list them in advance. "
                "List them in classes, or run `wdsmodule index --recount` on the shards once."
            )
        return replace(stream, class_folders=class_folders)

    def _indexed(self) -> dict[File, StoredRecords | Summary]:
        return {file: found for file in self.shards if (found := _recall(file, self.options))}

    def _uncounted(self, indexed: Collection[File]) -> list[File]:
        remote = (file for file in self.shards if file.location.kind != "local")
        return [file for file in remote if file not in indexed and file not in self.counts]

    def _search_for_counts(self, uncounted: list[File]) -> None:
        by_directory: dict[Location, list[File]] = {}
        for file in uncounted:
            if file.location.kind != "pipe":
                by_directory.setdefault(file.location.parent, []).append(file)
        for files in by_directory.values():
            self.counts |= scattered_counts(files, self.options.access)

    def _opened(self, indexed: dict[File, StoredRecords | Summary], counts: dict[File, int]) -> ShardSource:
        def can_wait(file: File) -> bool:
            if file.location.kind == "local" or file not in counts:
                return False
            # A shard that is said to be empty is never read, so nothing else would show that to be wrong.
            return counts[file] > 0 or (file.size or 0) <= _EMPTY_TAR_BYTES

        indexed |= _survey([file for file in self.shards if file not in indexed and not can_wait(file)], self.options)
        self._source = ShardSource(
            self.origin,
            {file: indexed[file] if file in indexed else counts[file] for file in self.shards},
            self.options,
            classes=self.listed_classes,
            digests=[self.digests.get(file) for file in self.shards],
        )
        return self._source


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
