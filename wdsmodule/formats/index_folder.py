"""The index that `wdsmodule index` writes for all nodes: beside the shards, or below WDSMODULE_INDEX_DIR.

Its folder is named after the shards' names and sizes, so it holds wherever they are copied to. A reader learns what is
there from contents.json, which is written last. Like a cache entry, an index can always be made again.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wdsmodule.errors import ConfigError, ShardError
from wdsmodule.forking import cached_property
from wdsmodule.hashing import digest_of
from wdsmodule.storage.fetch import read_file_if_there
from wdsmodule.storage.location import File, Location, literal, parse, with_options
from wdsmodule.storage.service import Access
from wdsmodule.storage.sharing import published

BESIDE = "wdsmodule-index"
VARIABLE = "WDSMODULE_INDEX_DIR"
COUNTS = "counts"  # contents.json holds this entry and the next whole
_REVISION = "revision"
_CONTENTS = "contents.json"


def _alone(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class Indexing:
    """One task of `wdsmodule index`. By default, a process that opens data to load it."""

    is_command: bool = False
    rank: int = 0
    size: int = 1
    gathered: Callable[[Any], list[Any]] = _alone  # waits for all tasks
    processes: int = 0  # that the task may use; 0 for all cores
    out: Path | None = None
    writes_beside: bool = False
    recounts: bool = False  # tables, sidecars and earlier indexes are not believed
    written: dict[str, str] = field(default_factory=dict)  # the folder of each directory of shards

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def takes(self, shard: int) -> bool:
        return shard % self.size == self.rank


indexing = ContextVar("indexing", default=Indexing())  # noqa: B039


class IndexFolder:
    """The index of one list of shards."""

    def __init__(self, shards: Sequence[File], access: Access, revision: str | None = None) -> None:
        """With a `revision` of the shards, only their counts are taken from an index that was made of another."""
        self._revision = revision
        self._shards = shards
        self._access = access
        self._task = indexing.get()
        self.is_written = bool(self._task.out or self._task.writes_beside)

    @cached_property
    def _name(self) -> str:
        return digest_of([(file.location.name, file.size) for file in self._shards])

    def _below(self, root: Location) -> Location:
        """Other sets may have shards of the same names and sizes, so the place of the shards counts here too."""
        first = self._shards[0].location
        return root.child(digest_of(first.unsigned if first.kind == "pipe" else first.parent.unsigned)).child(
            self._name
        )

    def _candidates(self) -> list[Location]:
        first, out, shared = self._shards[0].location, self._task.out, os.environ.get(VARIABLE)
        beside = [] if first.kind == "pipe" else [first.parent.child(BESIDE).child(self._name)]
        if self._task.writes_beside and first.kind != "local":
            raise ConfigError(f"{first} is not on a disk, so no index can be written beside it. Give --out instead.")
        if self.is_written:
            return [self._below(literal(str(out)))] if out else beside
        roots = with_options(parse(shared), first.options) if shared else []
        if any(root.kind == "local" and not os.path.isdir(root.url) for root in roots):
            raise ConfigError(f"{VARIABLE} is {roots[0]}, which is no directory. Correct it, or unset it.")
        return [*map(self._below, roots), *beside]

    @cached_property
    def _found(self) -> tuple[Location | None, dict[str, str]]:
        for folder in self._candidates():
            contents = self._contents_of(folder)
            if self._revision not in (None, contents.get(_REVISION)):
                contents = {COUNTS: contents[COUNTS]} if COUNTS in contents else {}
            if contents or self.is_written:
                return folder, contents
        return None, {}

    @property
    def is_of_other_files(self) -> bool:
        return self._revision not in (None, self.version_of(_REVISION))

    @property
    def is_in_use(self) -> bool:
        return self.is_written or self.version_of(_REVISION) is not None

    def _contents_of(self, folder: Location) -> dict[str, str]:
        def ask(_: object = None) -> dict[str, str]:
            with suppress(ValueError):  # such as the error page of a server that has no such file
                contents = json.loads(read_file_if_there(folder.child(_CONTENTS), self._access) or b"{}")
                return contents if isinstance(contents, dict) else {}
            return {}

        if folder.kind == "local":
            return ask()
        return self._access.cache.value_for_this_run(digest_of("index", folder.unsigned), ask)

    def version_of(self, name: str) -> str | None:
        """Return what contents.json says of an entry, if it lists that."""
        return self._found[1].get(name)

    def read(self, name: str) -> bytes | None:
        folder = self._found[0]
        return None if folder is None else read_file_if_there(folder.child(name), self._access)

    def write(self, name: str, content: bytes) -> None:
        folder = self._found[0]
        assert folder is not None
        try:
            with published(Path(folder.child(name).url)) as file:
                file.write(content)
        except OSError as error:
            raise ShardError(f"{folder} cannot be written: {error.strerror}. Give another place as --out.") from None
        self._task.written[str(self._shards[0].location.parent)] = folder.url

    def announce(self, versions: Mapping[str, str]) -> None:
        """Every task calls this once all have written their entries. The first task's `versions` count."""
        contents = self._found[1]
        contents |= self._task.gathered(dict(versions))[0]
        contents |= {} if self._revision is None else {_REVISION: self._revision}
        if self._task.is_first:
            self.write(_CONTENTS, json.dumps(contents, indent=1).encode())
