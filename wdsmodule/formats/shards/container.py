"""What differs between the kinds of shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from wdsmodule.errors import ShardError
from wdsmodule.formats.source import Contents, ReadOptions, Wanted
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.bounded import Draft
from wdsmodule.storage.location import File
from wdsmodule.storage.records import ReadAt, Rows

INDEX_VERSION = 1


class Stale(Exception):
    """The bytes at an indexed offset are not the ones that were indexed."""


@dataclass(frozen=True)
class Summary:
    """What is worth knowing of a shard without opening it."""

    samples: int
    tar_bytes: int
    content: str  # a digest of its members' headers
    field_sets: list[list[str]]
    folders: list[str]  # of its samples, if they carry no label of their own
    problem: str | None
    tables: list[str] = field(default_factory=list)  # a few that lie among those folders

    def stored(self) -> dict[str, Any]:
        """Leave out what is new and empty, so that jobs of release 0.2 can go on sharing the cache."""
        return {name: value for name, value in vars(self).items() if name != "tables" or value}


class NotInPlace(Exception):
    """A local shard has to be expanded into the cache before its samples can be read one by one."""


class Container(Protocol):
    @property
    def kind(self) -> str:
        """For reports."""

    @property
    def settings(self) -> list[object]:
        """What decides an index, besides the shard and `main_field`."""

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

    def contents(self, summaries: Mapping[File, Summary], classes: Sequence[str] | None) -> Contents: ...

    def stream(self, shards: Sequence[File], options: ReadOptions, classes: Sequence[str] | None) -> Any:
        """Return a stream, or None if this kind has none."""


def bad_shard(file: File, problem: str) -> ShardError:
    return ShardError(
        f"{file.location} {problem}. Fetch or write it again, or set on_bad_shard='warn' to use its whole samples."
    )
