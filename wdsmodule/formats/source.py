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
MOST_LEFT_OUT_NAMES = 100
Wanted = Callable[[str], int]  # how many bytes of a field to read
Seeds = Sequence[int]


def everything(field: str) -> int:
    return ALL_BYTES


@dataclass(frozen=True)
class ReadOptions:
    """How to reach data, and how to cut it into samples and fields. Containers do not know what a field means."""

    cache: Cache = field(default_factory=Cache)
    limits: Limits = field(default_factory=Limits)
    doubts: Doubts = field(default_factory=Doubts)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    on_bad_shard: Literal["warn", "raise"] = "raise"
    webdataset: bool | None = None  # True accepts only shards, and False only loose files
    file_root: PathName | None = None  # the directory that relative file names start from
    exif_transpose: bool = True  # applies to pictures that a Dataset returns already decoded
    main_field: str | None = None  # the suffix, member or column that occurs once in each sample
    file_fields: Sequence[str] = ()  # further suffixes, members or columns whose files belong to the sample
    extra_fields: Sequence[str] = ()  # like `file_fields`, except that a table's cells stay text
    value_fields: Sequence[str] = ()  # fields, in `file_fields` or not, that hold values and never pictures
    reads_label_tables: bool = False  # whether to look into the tables among a directory's folders, such as EDM's
    plain_folders: Sequence[str] = ()  # names of folders that are neither splits nor the wrapper of a zip
    keeps_all_files: bool = False  # whether a loose file of any suffix belongs to the image of its stem
    joined_on: str | None = None  # for the data of a join: the field to match by, or "" for the key

    @property
    def access(self) -> Access:
        return Access(self.limits, self.cache, self.doubts)


@dataclass(frozen=True)
class Fingerprints:
    """Digests that tell this data from other data, wherever it lies. A digest that would take a download is empty."""

    names: str  # a digest of relative names and counts
    # A digest of a folder's listing, a table's rows, a tar's headers, or a Dataset's class and length. No image is read
    # for it, unless it lies in a Parquet or Arrow file.
    content: str
    sizes: str  # a digest of the shards' sizes
    packed: str  # a digest of the shards' digests, as a manifest gives them

    @property
    def record(self) -> dict[str, str]:
        """The digests as `same_data` compares them. The keys are a stored format."""
        return {"data": self.names, "content": self.content, "sizes": self.sizes, "packed": self.packed}

    @classmethod
    def of_content(cls, digest: str) -> Fingerprints:
        return cls(digest, digest, digest, digest)


def same_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Compare the fingerprints that both have. Content outranks names, so that renamed shards are the same."""
    shared = [name for name in ("content", "packed", "data", "sizes") if before.get(name) and now.get(name)]
    deciding = {"content", "packed"} & set(shared) if "content" in shared else shared
    return all(before[name] == now[name] for name in deciding)


@dataclass(frozen=True)
class LeftOut:
    """Files that lie in the data and give no samples. They count as bad samples do."""

    origin: str
    names: Sequence[str]  # of the first few
    samples: int
    reason: str  # completes a sentence that begins with one of them, and ends with a remedy
    folders: Sequence[str] = ()  # the top folders that hold nothing else

    def as_bad_samples(self) -> list[BadSample]:
        return [BadSample(self.origin, name, self.reason) for name in self.names]


@dataclass(frozen=True)
class Contents:
    """What is known of a source's samples without reading them."""

    field_sets: Sequence[Sequence[str]] = ()  # the combinations of fields that are known to occur
    is_complete: bool = True  # False while some shards have not been fetched
    main_field: str | None = None  # its name in the samples, if the container has chosen or renamed it
    is_costly_to_scan: bool = False  # reading any value means reading its image too
    provenance: Sequence[Mapping[str, Any]] = ()  # describes the data that SampleWriter made this source from
    file_root: str | None = None  # the directory that its keys start from, if they name files
    left_out: Sequence[LeftOut] = ()
    has_fields_after_suffix: bool = False  # as a.jpg has in a.jpg.txt

    # For a directory, on a disk or in an archive:
    top_folders: Sequence[tuple[str, int]] | None = None  # runs of samples, as (top folder or "", count)
    top_depth: int = 0  # how many folders of a key lead to that directory
    has_empty_edm_table: bool = False
    # For tars whose samples have no metadata:
    folder_paths: frozenset[str] = frozenset()
    # For directories and such tars:
    tables: Sequence[str] = ()  # tables among the folders that label the files otherwise, and are not read
    other_files: Sequence[str] = ()  # a few files that belong to no sample

    # For a table:
    file_column: str = ""  # empty if the rows hold arrays
    second_column: str = ""  # set only if the table has just two columns

    @property
    def names_files(self) -> bool:
        """Whether each sample is a table's row with the file that it names. Two rows may name the same file."""
        return bool(self.file_column)


@dataclass(frozen=True)
class DeclaredNames:
    """What a manifest, a schema or a Dataset says that stored numbers stand for."""

    # From a manifest or classnames.txt:
    names: Sequence[str] | None = None
    field: str | None = None  # the field that holds the numbers, if its name is unusual
    unlisted_shards: Sequence[File] = ()  # shards beside the manifest that it does not describe
    # From data with columns:
    by_column: Mapping[str, Sequence[str]] | None = None
    columns: Sequence[str] = ()


class StagedBlock(Protocol):
    """A block that is read from a copy in the cache."""

    @property
    def name(self) -> str:
        """The name of the block's entry in the cache."""

    @property
    def cache_bytes(self) -> int: ...

    def prefetch(self, protected: Protected) -> None: ...


@dataclass(frozen=True)
class Storage:
    """Where a source's bytes lie."""

    kind: str  # for reports only
    shards: Sequence[File] = ()  # if each block is a file
    digests: Sequence[str | None] = ()  # one for each shard, where a manifest gives it
    staged: Sequence[StagedBlock | None] = ()  # for each block, if any is read through the cache
    tree: str | None = None  # the directory all of whose files belong to the source
    stamp: str = ""  # changes when a file in that directory is replaced
    problems: Sequence[str] = ()  # what is wrong with shards that are used anyway
    varied_blocks: Sequence[int] = ()  # those that are known to be the first with some combination of fields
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
    """A container that has been recognised. A container that is cheap to open is a Source from the start."""

    origin: str  # its path, as messages show it
    declared_names: DeclaredNames = DeclaredNames()

    @property
    def kind(self) -> str:
        """For messages only."""

    @property
    def shards(self) -> Sequence[File]: ...

    def open(self, *, recount: bool = False) -> Source:
        """Open the source, downloading any shard that has to be counted. `recount` ignores the counts of sidecars."""

    def open_if_counted(self) -> Source | None:
        """Open the source, or return None if counting its samples would take a download."""
        return self.open()

    def index_share(self, share: slice, *, recount: bool) -> None:
        """Index only the shards in `share` into the cache, as `open` would."""
        return

    def stream(self) -> Stream | None:
        """Return None if it cannot be streamed."""
        return None

    def followed_by(self, other: UnopenedSource) -> UnopenedSource | None:
        """Return this source and `other` as one, if nothing but their declared names has kept them apart."""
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
        """Like `read`, with a seed for each sample, for a source that may draw random numbers."""
        return self.read(ids, wanted)

    def without_loose_files(self) -> Source:
        """Leave out the files at the top of a directory. A source that is no folder stays as it is."""
        return self

    def identities(self, ids: Ids) -> Ids:
        """Return a hash of where each sample is stored, which is the same in any other source that holds it."""
        return hashed(hash_of_text(self.origin), ids).view(np.int64)

    def identities_of_files(self) -> Ids:
        """Return at least the identities of all samples, in the quickest way. Shards are compared by their files."""
        return self.identities(np.arange(len(self)))

    def revision(self, *, of_images: bool = False) -> str:
        """Return a digest that changes with any label, caption or other value, and with images too if `of_images`."""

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
    def cheap_samples(self) -> int:
        """How many of the first samples are cheap to read: all, or one shard's if shards go through the cache."""
        return int(self.block_sizes[self.block_sizes > 0][0]) if self.storage.staged and len(self) else len(self)


class Subset(Source):
    """The samples of a source that have the rising `ids`, or all of them. `marks` only change the fingerprints."""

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
        fingerprints = source.fingerprints
        self.fingerprints = replace(
            fingerprints,
            names=digest_of(fingerprints.names, self._digest),
            content=fingerprints.content and digest_of(fingerprints.content, self._digest),
        )

    @classmethod
    def fingerprinted_with(cls, source: Source, marks: NDArray[np.integer]) -> Subset:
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

    def identities_of_files(self) -> Ids:
        return self.whole.identities_of_files()

    def revision(self, *, of_images: bool = False) -> str:
        return digest_of(self.whole.revision(of_images=of_images), self._digest)


def keys_of(source: Source) -> Iterator[str]:
    for ids in chunks(0, len(source), 8192):
        yield from (sample.key for sample in source.read(ids, lambda field: 0))
