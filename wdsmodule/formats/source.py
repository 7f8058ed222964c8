"""What every backend provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from wdsmodule.ids import Ids
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.listing import File

if TYPE_CHECKING:
    from wdsmodule.formats.tar.staged import StagedShard

ALL_BYTES = 1 << 62
Quota = Callable[[str], int]  # how many bytes of a field to read


def everything(field: str) -> int:
    return ALL_BYTES


@dataclass(frozen=True)
class ReadOptions:
    """The DataModule's arguments that say how data is read."""

    cache: Cache = field(default_factory=Cache)
    limits: Limits = field(default_factory=Limits)
    webdataset: bool | None = None
    target_type: Literal["c2i", "t2i", "none"] = "c2i"
    image_key: str | None = None
    target_key: str | None = None
    image_root: str | None = None
    extras: tuple[str, ...] = ()
    caption_separator: str | None = None
    on_bad_shard: Literal["warn", "raise"] = "raise"


class Source(ABC):
    """Numbered samples. A source is picklable and holds no open file."""

    backend: str
    origin: str
    block_sizes: Ids  # runs that are cheap to read together: samples per shard
    fingerprint: str  # of relative names and counts, so that data can move
    content: str = ""  # a finer fingerprint, where it can be had without a download
    marks: Mapping[str, str] = {}  # further ones, where it has them: of its shards' "sizes" and "packed" bytes
    classes: Sequence[str] | None = None  # its class folders, or what its numeric labels stand for
    class_folders: bool = False  # its samples are labelled by the folder that they lie in
    field_sets: Sequence[Sequence[str]] = ()  # the combinations of fields that are known to occur
    files: Sequence[File] = ()  # its shards
    digests: Sequence[str | None] = ()  # theirs, if a manifest gives them
    staged: Sequence[StagedShard | None] = ()  # per block, if any block is read through the cache
    remote: bool = False
    split_column: bool = False  # a column of that name has several values

    def __len__(self) -> int:
        return int(self.block_sizes.sum())

    @abstractmethod
    def read(self, ids: Ids, quota: Quota = everything) -> list[Sample | BadSample]: ...

    @abstractmethod
    def revision(self) -> str:
        """Return a digest that changes when a label, caption or other value does. It keys cached scans."""
