"""What every container provides once it is open: numbered samples with keys and raw fields."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.config.rules import PathName
from wdsmodule.doubts import Doubts
from wdsmodule.forking import cached_property
from wdsmodule.hashing import digest_of, hash_of_text, hashed
from wdsmodule.ids import Ids, chunks, starts_of
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.storage.bounded import Protected
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import File
from wdsmodule.storage.service import Access

ALL_BYTES = 1 << 62
Wanted = Callable[[str], int]  # how many bytes of a field to read
Seeds = Sequence[int]


def everything(field: str) -> int:
    return ALL_BYTES


@dataclass(frozen=True)
class ReadOptions:
    """How to reach data, and how to cut it into samples and fields. What those mean is no container's business."""

    cache: Cache = field(default_factory=Cache)
    limits: Limits = field(default_factory=Limits)
    doubts: Doubts = field(default_factory=Doubts)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    on_bad_shard: Literal["warn", "raise"] = "raise"
    webdataset: bool | None = None  # True accepts only shards, and False only loose files
    file_root: PathName | None = None  # that names of files start from
    exif_transpose: bool = True  # for pictures that come decoded
    main_field: str | None = None  # the suffix, member or column of which each one makes a sample
    file_fields: Sequence[str] = ()  # further ones, whose files belong to that sample
    extra_fields: Sequence[str] = ()  # the same, except that a table's cells stay text
    value_fields: Sequence[str] = ()  # those of `file_fields` and others that hold values, and never pictures
    reads_edm_table: bool = False  # a folder's dataset.json then lists its samples
    plain_folders: Sequence[str] = ()  # names of folders that are neither splits nor the wrapper of a zip
    joined_on: str | None = None  # set for data that is joined: its field, or "" for the key

    @property
    def access(self) -> Access:
        return Access(self.limits, self.cache, self.doubts)


@dataclass(frozen=True)
class Fingerprints:
    """What tells this data from other data, wherever it lies. One that cannot be had without a download is empty."""

    names: str  # of relative names and counts
    content: str
    sizes: str  # of its shards
    packed: str  # of its shards' bytes, as a manifest gives them

    @classmethod
    def of_content(cls, digest: str) -> Fingerprints:
        return cls(digest, digest, digest, digest)


def same_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Compare the fingerprints that both have. Content outranks names, so that renamed shards are the same."""
    shared = [name for name in ("content", "packed", "data", "sizes") if before.get(name) and now.get(name)]
    deciding = {"content", "packed"} & set(shared) if "content" in shared else shared
    return all(before[name] == now[name] for name in deciding)


@dataclass(frozen=True)
class Contents:
    """What is known of a source's samples without reading them."""

    field_sets: Sequence[Sequence[str]] = ()  # the combinations of fields that are known to occur
    is_complete: bool = True  # False while some shards have not been fetched
    main_field: str | None = None  # what the samples call it, where the container has chosen or renamed it
    is_costly_to_scan: bool = False  # reading any value means reading its image too
    provenance: Sequence[Mapping[str, Any]] = ()  # of the data that SampleWriter made it from
    file_root: str | None = None  # the directory that its keys start from, if they name files

    # Of a directory, on a disk or in an archive:
    top_folders: Sequence[tuple[str, int]] | None = None  # runs of samples by their folder in it, or "" for none
    top_depth: int = 0  # how many folders of a key lead to that directory
    has_empty_edm_table: bool = False
    # Of tars whose samples have no metadata:
    folder_paths: frozenset[str] = frozenset()
    # Of both:
    tables: Sequence[str] = ()  # a few that lie among the folders, and are not read

    # Of a table:
    file_column: str = ""  # empty if its rows hold arrays
    second_column: str = ""  # if it has only two

    @property
    def names_files(self) -> bool:
        """A sample is then a row with the file that it names, and two rows may name the same."""
        return bool(self.file_column)


@dataclass(frozen=True)
class DeclaredNames:
    """What a manifest, a schema or a Dataset says that stored numbers stand for."""

    # Of a manifest, or of classnames.txt:
    names: Sequence[str] | None = None
    field: str | None = None  # that holds those numbers, if its name is unusual
    unlisted_shards: Sequence[File] = ()  # that lie beside the manifest, which does not vouch for them
    has_foreign_pack: bool = False  # `pack` wrote those
    # Of data with columns:
    by_column: Mapping[str, Sequence[str]] | None = None
    columns: Sequence[str] = ()


class StagedBlock(Protocol):
    """A block that is read from a copy in the cache."""

    @property
    def name(self) -> str:
        """Of its entry in the cache."""

    @property
    def cache_bytes(self) -> int: ...

    def prefetch(self, protected: Protected) -> None: ...


@dataclass(frozen=True)
class Storage:
    """Where a source's bytes lie."""

    kind: str  # for reports only
    shards: Sequence[File] = ()  # if each block is a file
    digests: Sequence[str | None] = ()  # of those, where a manifest gives them
    staged: Sequence[StagedBlock | None] = ()  # for each block, if any is read through the cache
    tree: str | None = None  # the directory all of whose files belong to the source
    problems: Sequence[str] = ()  # with shards that are used all the same
    layout: str = ""  # a key of the settings that cut its shards into samples and fields

    @cached_property
    def remote(self) -> bool:
        return any(file.location.kind != "local" for file in self.shards)

    @property
    def cache_bytes(self) -> int:
        return sum(block.cache_bytes for block in self.staged if block)


class Stream(Protocol):
    """Shards that are read front to back, with no index and no count."""

    @property
    def shards(self) -> Sequence[File]: ...

    def read(self, shard: int, wanted: Wanted) -> Generator[Sample | BadSample, None, None]: ...


class UnopenedSource(Protocol):
    """A container that has been recognised. One that is cheap to open is a Source at once."""

    origin: str  # its path, as messages show it
    declared_names: DeclaredNames = DeclaredNames()

    @property
    def kind(self) -> str:
        """For messages only."""

    @property
    def shards(self) -> Sequence[File]: ...

    def open(self, *, recount: bool = False) -> Source:
        """Open it, and download what has to be counted. `recount` distrusts the counts of sidecars."""

    def open_if_counted(self) -> Source | None:
        """Open it, unless that means downloading it to count its samples."""
        return self.open()

    def index_share(self, share: slice, *, recount: bool) -> None:
        """Do for some of its shards what `open` would, into the cache."""
        return

    def stream(self) -> Stream | None:
        """Return None if it cannot be streamed."""
        return None

    def followed_by(self, other: UnopenedSource) -> UnopenedSource | None:
        """Return one source of both, if nothing but their declared names has kept them apart."""
        return None

    def first_shard(self) -> UnopenedSource:
        """Return only the first shard if opening all of them would download them."""
        return self


class Source(UnopenedSource, Protocol):
    """A source is picklable, and opens its files in the process that reads."""

    block_sizes: Ids  # runs that are cheap to read together, such as the samples of each shard
    fingerprints: Fingerprints
    contents: Contents
    storage: Storage

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]: ...

    def read_seeded(self, ids: Ids, wanted: Wanted, seeds: Seeds) -> list[Sample | BadSample]:
        """The same for a source that may draw at random, with a seed for each sample."""
        return self.read(ids, wanted)

    def without_loose_files(self) -> Source:
        """Leave out the files at the top of a directory. An archive keeps them."""
        return self

    def identities(self, ids: Ids) -> Ids:
        """Return a hash of where each sample is stored, which is the same in any other source that holds it."""
        return hashed(hash_of_text(self.origin), ids).view(np.int64)

    def revision(self, *, of_images: bool = False) -> str:
        """Return a digest that changes when a label, caption or other value does, and if asked when an image does."""

    def revision_of_own_files(self) -> str:
        """Return a digest that changes when a sample's image does, and not with the columns that are asked for."""
        return self.revision(of_images=True)

    @property
    def kind(self) -> str:
        return self.storage.kind

    @property
    def shards(self) -> Sequence[File]:
        return self.storage.shards

    def open(self, *, recount: bool = False) -> Source:
        return self

    def __len__(self) -> int:
        return int(self.block_sizes.sum())

    @property
    def within_reach(self) -> int:
        """How many of the first samples can be looked at cheaply: of shards that must be fetched, those of one."""
        return int(self.block_sizes[self.block_sizes > 0][0]) if self.storage.staged and len(self) else len(self)


class Subset(Source):
    """`ids`, in rising order, are all of the source's by default. `marks` only become part of the fingerprints."""

    def __init__(self, source: Source, *, ids: Ids | None = None, marks: NDArray[np.integer] | None = None) -> None:
        self.whole = source
        self._ids = ids
        self.origin = source.origin
        self.storage = source.storage
        self.contents = source.contents
        self.block_sizes = source.block_sizes
        if ids is not None:
            self.block_sizes = np.diff(np.searchsorted(ids, starts_of(source.block_sizes)))
        arrays = [array for array in (ids, marks) if array is not None]
        self._digest = digest_of([xxhash.xxh3_128_hexdigest(array.tobytes()) for array in arrays])
        of_whole = source.fingerprints
        self.fingerprints = replace(
            of_whole,
            names=digest_of(of_whole.names, self._digest),
            content=of_whole.content and digest_of(of_whole.content, self._digest),
        )

    @classmethod
    def marked(cls, source: Source, marks: NDArray[np.integer]) -> Subset:
        """Return the same samples under fingerprints that also change with `marks`, as checkpoints have them."""
        whole, ids = (source.whole, source._ids) if isinstance(source, Subset) else (source, None)
        marked = cls(whole, ids=ids, marks=marks)
        marked.contents = source.contents
        return marked

    def ids_in_whole(self, ids: Ids) -> Ids:
        return ids if self._ids is None else self._ids[ids]

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return self.whole.read(self.ids_in_whole(ids), wanted)

    def identities(self, ids: Ids) -> Ids:
        return self.whole.identities(self.ids_in_whole(ids))

    def revision(self, *, of_images: bool = False) -> str:
        return digest_of(self.whole.revision(of_images=of_images), self._digest)


def keys_of(source: Source) -> Iterator[str]:
    for ids in chunks(0, len(source), 8192):
        yield from (sample.key for sample in source.read(ids, lambda field: 0))
