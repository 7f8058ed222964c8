"""Sources joined, narrowed and interpreted: ids in, examples out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.dataset.joined_data import JoinedData, read_records
from wdsmodule.dataset.places import Record
from wdsmodule.dataset.scan import Scan, measured
from wdsmodule.dataset.schema import Column, Example, Schema
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import ALL_BYTES, Fingerprints, Seeds, Source, StagedBlock, Wanted, everything
from wdsmodule.hashing import digest_of, hash_of_text
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.kinds.images import Array
from wdsmodule.kinds.targets import Classified, Target
from wdsmodule.sample import BadSample
from wdsmodule.sampling.extent import Blocks, Extent
from wdsmodule.storage.cache import Cache

Measure = Callable[[Column, Record], Any]  # gives plain data


@dataclass(frozen=True, eq=False)
class Part:
    """A source with its joins and its meaning, or the `chosen` ids of it in rising order."""

    source: Source
    joins: Sequence[JoinedData]
    schema: Schema
    cache: Cache
    chosen: Ids | None = None

    @cached_property
    def wanted(self) -> Sequence[Wanted]:
        return self.schema.wanted()

    def records(self, ids: Ids, wanted: Sequence[Wanted], seeds: Seeds | None = None) -> list[Record | BadSample]:
        """`ids` are the source's."""
        return read_records(self.source, self.joins, ids, wanted, self.schema.limits, seeds)

    @property
    def identity(self) -> tuple[str, ...]:
        """What two parts share if they were opened from the same data."""
        return self.source.origin, self.source.fingerprints.names, self.source.revision()

    def revision(self, *, of_images: bool = False) -> str:
        joined = [source.revision(of_images=True) for join in self.joins for source in join.sources if of_images]
        return digest_of(self.source.revision(of_images=of_images), [join.revision for join in self.joins], joined)

    def scan(
        self, what: str, column: Column, measure: Measure, *, tally: bool = False, first_bytes: int = ALL_BYTES
    ) -> Scan:
        """Measure one column of every sample of the source, by its `first_bytes` where those give a result."""
        schema, revision = self.schema.only(column), self.revision(of_images=column.kind.is_file)
        return Scan(
            self.source,
            self.cache,
            what,
            partial(self._measure, schema, measure, first_bytes),
            revision,
            schema.digest,
            tally,
        )

    def _measure(self, schema: Schema, measure: Measure, first_bytes: int, ids: Ids) -> list[Any]:
        of_record = partial(measure, schema.columns[0])
        values = [measured(record, of_record) for record in self.records(ids, schema.wanted(first_bytes))]
        for place in (place for place, value in enumerate(values) if value is None and first_bytes < ALL_BYTES):
            (values[place],) = self._measure(schema, measure, ALL_BYTES, ids[place : place + 1])
        return values

    def key_hashes(self) -> Ids:
        """Return a hash of each chosen sample's key."""
        scan = Scan(self.source, self.cache, "keys", self._read_key_hashes, self.source.revision(), "as they are")
        return self.chosen_of(scan.column(list, np.int64, meaning="hashes"))

    def _read_key_hashes(self, ids: Ids) -> list[int]:
        return [hash_of_text(sample.key) for sample in self.source.read(ids, lambda field: 0)]

    def __len__(self) -> int:
        return len(self.source) if self.chosen is None else len(self.chosen)

    def source_ids(self, ids: Ids) -> Ids:
        return ids if self.chosen is None else self.chosen[ids]

    def chosen_of(self, column: NDArray[Any]) -> NDArray[Any]:
        """Narrow an array that has a value for each sample of the source."""
        return column if self.chosen is None else column[self.chosen]

    def choice_digest(self) -> str | None:
        return None if self.chosen is None else xxhash.xxh3_128_hexdigest(self.chosen.tobytes())

    def where(self, keep: np.ndarray) -> Part:
        return replace(self, chosen=self.source_ids(np.flatnonzero(keep)))

    @property
    def block_sizes(self) -> Ids:
        if self.chosen is None:
            return self.source.block_sizes
        return np.diff(np.searchsorted(self.chosen, starts_of(self.source.block_sizes)))


class Dataset:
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
        """The parts' targets differ only in how they are decoded."""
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
        own = [part.source.fingerprints for part in self.parts]

        def joined(digests: list[str], *more: object) -> str:
            return digest_of(digests, *more) if all(digests) else ""

        return Fingerprints(
            names=joined([one.names for one in own], choices),
            content=joined([one.content for one in own], choices),
            sizes=joined([one.sizes for one in own]),
            packed=joined([one.packed for one in own]),
        )

    @cached_property
    def description(self) -> Mapping[str, Any]:
        """What a checkpoint keeps of the data. The keys are a stored format."""
        kind = self.target_kind
        names = sorted(kind.labeler.places.items()) if isinstance(kind, Classified) else None
        return {
            "samples": len(self),
            "data": self.fingerprints.names,
            "content": self.fingerprints.content,
            "sizes": self.fingerprints.sizes,
            "packed": self.fingerprints.packed,
            "the class list": f"{len(names)} names ({digest_of(names)[:8]})" if names else None,
        }

    @cached_property
    def staged_blocks(self) -> list[StagedBlock]:
        return [block for block, size in zip(self._staged, self.block_sizes.tolist(), strict=True) if block and size]

    @cached_property
    def extent(self) -> Extent:
        storages = [part.source.storage for part in self.parts]
        return Extent(
            self.origin,
            len(self),
            [
                Blocks(part.block_sizes, bool(own.shards), bool(own.staged))
                for part, own in zip(self.parts, storages, strict=True)
            ],
            self.remote,
            staged_bytes=[block.cache_bytes for block in self.staged_blocks],
            cache_limit=self.cache.bounded.limit,
        )

    @property
    def within_reach(self) -> int:
        """How many of the first samples can be looked at cheaply: of shards that must be fetched, those of one."""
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
            records = part.records(part.source_ids(within[places]), wanted, seeds and [seeds[own] for own in places])
            examples.update(zip(places, map(part.schema.example, records), strict=True))
        return [examples[place] for place in range(len(ids))]
