"""Sources joined, narrowed and interpreted: ids in, examples out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.dataset.reader import Example, Reader
from wdsmodule.dataset.target import Target
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import Fingerprints, ReadOptions, Source, StagedBlock, Wanted
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, locate, spread, starts_of
from wdsmodule.sample import BadSample
from wdsmodule.sampling.extent import Blocks, Extent


@dataclass(frozen=True)
class Part:
    """A source, or the `chosen` ids of it in rising order."""

    source: Source
    reader: Reader
    chosen: Ids | None = field(default=None, compare=False)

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_wanted"}

    @property
    def target(self) -> Target:
        """The parts' targets differ only in how they read."""
        return self.parts[0].reader.target

    @property
    def options(self) -> ReadOptions:
        return self.parts[0].reader.options

    @property
    def filled_parts(self) -> list[Part]:
        return [part for part in self.parts if len(part)]

    @cached_property
    def _wanted(self) -> list[Wanted]:
        return [part.reader.wanted_for_examples() for part in self.parts]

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
        labeler = self.target.labeler
        names = sorted(labeler.places.items()) if labeler else None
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
            cache_limit=self.options.cache.bounded.limit,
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

    def read(self, ids: Ids, wanted: Wanted | None = None) -> list[Example | BadSample]:
        numbers, within = locate(self._starts, ids)
        examples: dict[int, Example | BadSample] = {}
        for number in np.unique(numbers).tolist():
            part, places = self.parts[number], np.flatnonzero(numbers == number)
            samples = part.source.read(part.source_ids(within[places]), wanted or self._wanted[number])
            examples.update(zip(places.tolist(), map(part.reader.example, samples), strict=True))
        return [examples[place] for place in range(len(ids))]

    @property
    def is_known_to_hold_only_arrays(self) -> bool:
        """Judge by the names of the fields, without reading."""
        for part in self.parts:
            kinds = {field_kind(field) for fields in part.source.contents.field_sets for field in fields}
            if "array" not in kinds or "image" in kinds or "plugin image" in kinds:
                return False
        return True

    @property
    def gives_arrays(self) -> bool:
        """Answer without a download. Joined fields are not known by name, so a few samples are read for those."""
        if self.options.reading.join and not self.staged_blocks:
            return self.holds_arrays
        return self.is_known_to_hold_only_arrays

    @cached_property
    def holds_arrays(self) -> bool:
        """Judge by a few samples."""
        examples = self.some_examples(4)
        return bool(examples) and all(example.array_name is not None for example in examples)

    def some_examples(self, most: int) -> list[Example]:
        """Return the good ones of a few samples, spread over what is within reach."""
        return [example for example in self.read(spread(self.within_reach, most)) if isinstance(example, Example)]
