"""Sources joined, narrowed and interpreted: ids in, examples out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from wdsmodule.dataset.joins import JoinedData, either, refuse_unmatched
from wdsmodule.dataset.scan import Scan, can_scan
from wdsmodule.dataset.shard_tables import InTable
from wdsmodule.dataset.surveys import Surveys, is_surveyed
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import ALL_BYTES, Fingerprints, Seeds, Source, StagedBlock, Wanted, everything
from wdsmodule.hashing import digest_of, hash_of_text, key_of
from wdsmodule.ids import ByBlock, Ids, locate, starts_of
from wdsmodule.kinds.images import Array
from wdsmodule.kinds.targets import Classified, Target
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.sampling.schedule import Blocks, Extent
from wdsmodule.schema.columns import Example, Schema, SourceColumn, wanted_fields
from wdsmodule.schema.fields import Fields
from wdsmodule.schema.infer import Inference
from wdsmodule.schema.places import Record, as_records, measured
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.service import Access

Measure = Callable[[SourceColumn, Record], Any]  # gives plain data


@dataclass(frozen=True, eq=False)
class JoinedSource:
    """A source with its joins. It gives records, and knows nothing yet of what they mean."""

    source: Source
    joins: Sequence[JoinedData]
    limits: Limits
    cache: Cache
    surveys: Surveys | None

    @classmethod
    def of(cls, source: Source, joins: Sequence[JoinedData], access: Access) -> JoinedSource:
        joined = cls(source, joins, access.limits, access.cache, None)
        if not is_surveyed(source, access):
            return joined
        return replace(joined, surveys=Surveys(source, access, joined.revision(of_images=True), has_joins=bool(joins)))

    @property
    def cache_identity(self) -> object:
        source, joins = self.source, [(join.origin, join.named_after) for join in self.joins]
        return source.origin, source.contents, source.storage.layout, joins, self.revision(), self.limits

    def revision(self, *, of_images: bool = False) -> str:
        joined = [source.revision(of_images=True) for join in self.joins for source in join.sources if of_images]
        return key_of(self.source.revision(of_images=of_images), self.joins, joined)

    def records(self, ids: Ids, wanted: Sequence[Wanted], seeds: Seeds | None = None) -> list[Record | BadSample]:
        """`ids` are the source's. `wanted` has an entry for the source, and one for each join."""
        source_wanted, *joins_wanted = wanted
        for join in self.joins:
            source_wanted = either(source_wanted, join.sample_key.wanted)
        source = self.source
        samples = source.read(ids, source_wanted) if seeds is None else source.read_seeded(ids, source_wanted, seeds)
        records = as_records(samples, self.limits)
        for join, join_wanted in zip(self.joins, joins_wanted, strict=True):
            records = list(join.joined(records, join_wanted))
        return records

    def scan(
        self,
        what: str,
        column: SourceColumn,
        measure: Measure,
        *,
        tally: bool = False,
        first_bytes: int = ALL_BYTES,
        in_table: InTable | None = None,
    ) -> Scan:
        """Measure one column of every sample. A field is read whole only if its `first_bytes` give no result."""
        revision = key_of(self.revision(of_images=column.kind.is_file), self.limits)
        measure_all = partial(_measured_column, column, measure, first_bytes)
        return Scan(self.source, self.cache, what, measure_all, revision, self, tally, self.surveys, in_table)

    def scan_of_json(self, what: str, column: SourceColumn, measure: Measure, *, tally: bool = False) -> Scan:
        """Measure a column that a table beside a shard has too, if it lies in the samples' JSON."""
        paths = tuple(place.path for place in column.places if place.field == "json" and place.path)
        in_table = InTable(paths, partial(_measured_row, column, measure, self.limits)) if paths else None
        return self.scan(what, column, measure, tally=tally, in_table=in_table)


def _measured_row(column: SourceColumn, measure: Measure, limits: Limits, row: dict[str, Any]) -> Any:
    record = Record(Fields(Sample("A table", "", {"json": b"{}"}, document=row), limits))
    return measured(record, partial(measure, column))


def _measured_column(
    column: SourceColumn, measure: Measure, first_bytes: int, data: JoinedSource, ids: Ids
) -> list[Any]:
    records = data.records(ids, wanted_fields(column.places, len(data.joins), first_bytes))
    refuse_unmatched(records)
    values = [measured(record, partial(measure, column)) for record in records]
    for place in (place for place, value in enumerate(values) if value is None and first_bytes < ALL_BYTES):
        (values[place],) = _measured_column(column, measure, ALL_BYTES, data, ids[place : place + 1])
    return values


def _key_hash_in_row(prefix: str, row: dict[str, Any]) -> int | None:
    return hash_of_text(prefix + row["key"]) if isinstance(row.get("key"), str) else None


def _read_key_hashes(prefix: str, source: Source, ids: Ids) -> list[int]:
    return [hash_of_text(prefix + sample.key) for sample in source.read(ids, lambda field: 0)]


@dataclass(frozen=True, eq=False)
class ProbedSource(JoinedSource):
    """A source whose columns have their places and kinds, but whose labels are not numbered yet."""

    inference: Inference


@dataclass(frozen=True, eq=False)
class Part(ProbedSource):
    """A source with its schema, or the `chosen` ids of it in rising order."""

    schema: Schema
    chosen: Ids | ByBlock | None = None
    key_prefix: str = ""  # which batches put before each of its keys

    @cached_property
    def wanted(self) -> Sequence[Wanted]:
        return self.schema.wanted()

    @property
    def identity(self) -> tuple[str, ...]:
        """What two parts share if they were opened from the same data."""
        return self.source.origin, self.source.fingerprints.names, self.source.revision()

    def key_hashes(self, *, as_stored: bool = False) -> Ids:
        """Return a hash of each chosen sample's key."""
        prefix = "" if as_stored else self.key_prefix
        measure = partial(_read_key_hashes, prefix)
        source = self.source
        revision = source.fingerprints.content if source.contents.file_root else source.revision()
        scan = Scan(source, self.cache, "keys", measure, revision)
        if not can_scan(source, self.cache):
            in_table = InTable(("key",), partial(_key_hash_in_row, prefix), may_be_null=False)
            scan = replace(scan, surveys=self.surveys, in_table=in_table)
        return self.chosen_of(scan.hashes())

    def example(self, record: Record | BadSample) -> Example | BadSample:
        example = self.schema.example(record)
        if not self.key_prefix:
            return example
        if isinstance(example, BadSample):
            return replace(example, key=self.key_prefix + example.key)
        example.sample.key = self.key_prefix + example.sample.key
        return example

    def __len__(self) -> int:
        return len(self.source) if self.chosen is None else len(self.chosen)

    def source_ids(self, ids: Ids) -> Ids:
        return ids if self.chosen is None else self.chosen[ids]

    def chosen_of(self, column: ArrayLike) -> NDArray[Any]:
        """Narrow an array that has a value for each sample of the source."""
        return np.asarray(column) if self.chosen is None else np.asarray(column)[np.asarray(self.chosen)]

    def choice_digest(self) -> str | None:
        if isinstance(self.chosen, ByBlock):
            return self.chosen.cache_identity
        return None if self.chosen is None else xxhash.xxh3_128_hexdigest(self.chosen.tobytes())

    def where(self, keep: np.ndarray) -> Part:
        return replace(self, chosen=self.source_ids(np.flatnonzero(keep)))

    @property
    def block_sizes(self) -> Ids:
        if self.chosen is None:
            return self.source.block_sizes
        if isinstance(self.chosen, ByBlock):
            return self.chosen.sizes
        return np.diff(np.searchsorted(self.chosen, starts_of(self.source.block_sizes)))

    def chosen_by_block(self) -> ByBlock | None:
        if isinstance(self.chosen, np.ndarray):
            return ByBlock.of(self.chosen, self.block_sizes, self.choice_digest() or "")
        return self.chosen


class Dataset:
    """The parts of one split or evaluation set, whose samples are numbered one part after another."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        self._starts = starts_of([len(part) for part in parts])
        self.block_sizes = np.concatenate([part.block_sizes for part in parts])
        self._block_starts = starts_of(self.block_sizes)
        self.origin = ", ".join(dict.fromkeys(part.source.origin for part in parts))
        self.remote = any(part.source.storage.remote for part in parts)
        self._staged = [
            block for part in parts for block in part.source.storage.staged or [None] * len(part.source.block_sizes)
        ]

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def schemas(self) -> list[Schema]:
        return [part.schema for part in self.parts]

    @property
    def target_kind(self) -> Target:
        """The first part's kind, which stands for all: their targets differ only in how they are decoded."""
        return self.parts[0].schema.target_kind

    @property
    def cache(self) -> Cache:
        return self.parts[0].cache

    @property
    def holds_arrays(self) -> bool:
        return all(isinstance(part.schema.image.kind, Array) for part in self.filled_parts)

    @property
    def filled_parts(self) -> list[Part]:
        return [part for part in self.parts if len(part)]

    @cached_property
    def fingerprints(self) -> Fingerprints:
        choices = [part.choice_digest() for part in self.parts]
        sources = [part.source.fingerprints for part in self.parts]

        def joined(digests: list[str], *more: object) -> str:
            return digest_of(digests, *more) if all(digests) else ""

        return Fingerprints(
            names=joined([source.names for source in sources], choices),
            content=joined([source.content for source in sources], choices),
            sizes=joined([source.sizes for source in sources]),
            packed=joined([source.packed for source in sources]),
        )

    @cached_property
    def description(self) -> Mapping[str, Any]:
        """What a checkpoint keeps of the data. The keys are a stored format."""
        return {
            "samples": len(self),
            **self.fingerprints.record,
            "the class list": self._class_list(),
        }

    def _class_list(self, first: float = math.inf) -> str | None:
        kind = self.target_kind
        labels = kind.labeler.label_of.items() if isinstance(kind, Classified) else ()
        names = sorted((name, label) for name, label in labels if label < first)
        return f"{len(names)} names ({digest_of(names)[:8]})" if names else None

    def keeps_labels(self, earlier: Mapping[str, Any]) -> bool:
        """Say whether the class list begins with that of an earlier description. Bare numbers never move."""
        before, now = earlier.get("the class list"), self.description["the class list"]
        return not before or not now or before in (now, self._class_list(first=int(before.split()[0])))

    @cached_property
    def staged_blocks(self) -> list[StagedBlock]:
        return [block for block, size in zip(self._staged, self.block_sizes.tolist(), strict=True) if block and size]

    @cached_property
    def extent(self) -> Extent:
        return Extent(
            self.origin,
            len(self),
            [
                Blocks(part.block_sizes, bool(part.source.storage.shards), bool(part.source.storage.staged))
                for part in self.parts
            ],
            self.remote,
            staged_bytes=[block.cache_bytes for block in self.staged_blocks],
            cache_limit=self.cache.bounded.limit,
        )

    @property
    def cheap_samples(self) -> int:
        """How many of the first samples can be read cheaply: all, or only the first shard's if shards are fetched."""
        return int(self.block_sizes[self.block_sizes > 0][0]) if self.staged_blocks else len(self)

    def staged_blocks_for(self, ids: Ids) -> Iterator[StagedBlock]:
        """Yield the blocks that must be in the cache for `ids`, in order of need."""
        numbers, _ = locate(self._block_starts, ids)
        return (block for number in dict.fromkeys(numbers.tolist()) if (block := self._staged[number]))

    def where(self, keep: NDArray[np.bool_]) -> Dataset:
        pieces = np.split(keep, self._starts[1:-1])
        return Dataset([part.where(piece) for part, piece in zip(self.parts, pieces, strict=True)])

    def read(self, ids: Ids, seeds: Seeds | None = None, *, whole: bool = False) -> list[Example | BadSample]:
        """With `whole`, the fields that no column needs are read too."""
        numbers, within = locate(self._starts, ids)
        examples: dict[int, Example | BadSample] = {}
        for number in np.unique(numbers).tolist():
            part, places = self.parts[number], np.flatnonzero(numbers == number).tolist()
            wanted = [everything] * len(part.wanted) if whole else part.wanted
            part_seeds = seeds and [seeds[place] for place in places]
            records = part.records(source_ids := part.source_ids(within[places]), wanted, part_seeds)
            if part.surveys is not None:
                part.surveys.confirm(source_ids)
            examples.update(zip(places, map(part.example, records), strict=True))
        return [examples[place] for place in range(len(ids))]
