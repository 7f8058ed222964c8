"""Tars as a kind of shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from wdsmodule.formats.shards.container import NotInPlace, Summary
from wdsmodule.formats.source import Contents, ReadOptions, Wanted
from wdsmodule.formats.tar.index import index_rows, read_samples
from wdsmodule.formats.tar.stream import TarStream
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import Draft
from wdsmodule.storage.compression import HEAD_BYTES, BadCompression, expanded, is_compressed
from wdsmodule.storage.file import File
from wdsmodule.storage.reaching import download
from wdsmodule.storage.records import ReadAt, Rows, reader


@dataclass(frozen=True)
class Tar:
    kind: str = "shards"

    @property
    def settings(self) -> list[object]:
        return []

    def is_never_in_place(self, file: File) -> bool:
        return False

    def index_in_place(self, file: File, read_at: ReadAt, options: ReadOptions) -> Rows:
        if is_compressed(read_at(HEAD_BYTES, 0)):
            raise NotInPlace
        return index_rows(read_at, file.size or 0, options.main_field, copy=False)

    def copy(self, file: File, draft: Draft, options: ReadOptions) -> Rows:
        limits, problem = options.limits, None
        try:
            with closing(expanded(download(file, limits), limits.max_expanded_gb)) as chunks:
                for chunk in chunks:
                    draft.write(chunk)
        except BadCompression as error:
            problem = str(error)
        return index_rows(reader(draft.descriptor), draft.size, options.main_field, copy=True, problem=problem)

    def read(
        self, read_at: ReadAt, rows: list[bytes], file: File, wanted: Wanted, options: ReadOptions
    ) -> list[Sample | BadSample]:
        return read_samples(read_at, rows, str(file.location), wanted, options.limits)

    def expanded_bytes(self, file: File) -> int:
        return file.size or 0

    def contents(self, summaries: Mapping[File, Summary], classes: Sequence[str] | None) -> Contents:
        field_sets = dict.fromkeys(tuple(names) for summary in summaries.values() for names in summary.field_sets)
        return Contents(list(field_sets), classes)

    def stream(self, shards: Sequence[File], options: ReadOptions, classes: Sequence[str] | None) -> TarStream:
        return TarStream(shards, options, classes)
