"""What differs between the kinds of shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from wdsmodule.errors import ShardError
from wdsmodule.formats.source import Contents, ReadOptions, Stream, Wanted
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import Draft
from wdsmodule.storage.location import File
from wdsmodule.storage.records import ReadAt, Rows

INDEX_VERSION = 2


class Stale(Exception):
    """The bytes at an indexed offset are not the ones that were indexed."""


@dataclass(frozen=True)
class Summary:
    """What is worth knowing of a shard without opening it."""

    samples: int
    tar_bytes: int
    content: str  # a digest of its members' headers
    field_sets: list[list[str]]
    folders: list[str]  # of its samples, if they have no metadata; with it, each sample may have a folder
    problem: str | None
    tables: list[str] = field(default_factory=list)  # a few that lie among those folders


class NotInPlace(Exception):
    """A local shard has to be expanded into the cache before its samples can be read one by one."""


class Container(Protocol):
    """A frozen dataclass whose fields are all that decides a shard's index, since they make its key in the cache."""

    @property
    def kind(self) -> str:
        """For reports."""

    @property
    def key(self) -> str:
        """`key_of` the container."""

    def is_never_in_place(self, file: File) -> bool:
        """Say so if that is known without reading the shard."""

    def index_in_place(self, file: File, read_at: ReadAt, options: ReadOptions) -> Rows:
        """Yield a record for each sample and return a Summary's fields, or raise NotInPlace."""

    def copy(self, file: File, draft: Draft, options: ReadOptions) -> Rows:
        """Write the shard's content to `draft`, and return the index of that."""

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
    return ShardError(
        f"{file.location} {problem}. Fetch or write it again, or set on_bad_shard='warn' to use its whole samples."
    )
