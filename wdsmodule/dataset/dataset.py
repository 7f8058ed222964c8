"""Sources joined, narrowed and interpreted: ids in, examples out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from wdsmodule.dataset.classes import Labeler, label_text
from wdsmodule.dataset.fields import Fields, MissingField, Picker
from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import Quota, Source
from wdsmodule.formats.tar.staged import StagedShard
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.cache import digest_of

Target = int | list[str] | None  # a label, the captions to choose from, or nothing


@dataclass(slots=True)
class Example:
    """A sample whose target is known and whose image or array is still encoded."""

    sample: Sample
    field: str
    data: bytes
    array_name: str | None  # None for an image; "" for a lone array
    target: Target
    extras: dict[str, Any]


@dataclass(frozen=True)
class Reader:
    """Turns the samples of one source into examples."""

    picker: Picker
    labeler: Labeler | None = None
    target_optional: bool = False  # for prediction

    def quota(self) -> Quota:
        return self.picker.quota(keys=self.picker.options.extras)

    def example(self, sample: Sample | BadSample) -> Example | BadSample:
        if isinstance(sample, BadSample):
            return sample
        options = self.picker.options
        fields = Fields(sample, options.limits)
        try:
            name, inner = self.picker.image(fields)
            data = fields.data(name)
            kind = field_kind(name)
            is_array = kind == "array" or (kind != "image" and data.startswith((b"\x93NUMPY", b"PK\x03\x04")))
            extras = {key: fields.get(key, "extras") for key in options.extras}
            return Example(sample, name, data, inner if is_array else None, self._target(fields), extras)
        except SampleError as error:
            return BadSample(sample.origin, sample.key, str(error))
        except Ambiguous as error:
            raise error.at(sample.origin, sample.key) from None

    def _target(self, fields: Fields) -> Target:
        options = self.picker.options
        if options.target_type == "none":
            return None
        try:
            value = self.picker.target(fields)
            if self.labeler is not None:
                return self.labeler(label_text(value))
            return _captions(value, options.caption_separator)
        except SampleError:
            if not self.target_optional:
                raise
            return -1 if self.labeler is not None else [""]


def _captions(value: Any, separator: str | None) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(one, (str, int, float)) for one in values):
        raise MissingField(f"has {value!r:.60} where a caption should be. Set target_key to the text within it")
    if separator is None:
        return [str(one) for one in values]
    return [piece.strip() for one in values for piece in str(one).split(separator) if piece.strip()] or [""]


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
        self.origin = ", ".join(dict.fromkeys(part.source.origin for part in parts))
        self.remote = any(part.source.remote for part in parts)
        self._staged = [
            shard for part in parts for shard in part.source.staged or [None] * len(part.source.block_sizes)
        ]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_quotas"}

    @cached_property
    def _quotas(self) -> list[Quota]:
        return [part.reader.quota() for part in self.parts]

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """Return the coarse fingerprint, and the fine one or "" if some source has none."""
        choices = [None if p.chosen is None else xxhash.xxh3_128_hexdigest(p.chosen.tobytes()) for p in self.parts]
        contents = [part.source.content for part in self.parts]
        coarse = digest_of([part.source.fingerprint for part in self.parts], choices)
        return coarse, digest_of(contents, choices) if all(contents) else ""

    @cached_property
    def description(self) -> Mapping[str, Any]:
        """What tells this data from other data, wherever it lies. A fingerprint that cannot be had is empty."""
        found: dict[str, Any] = {"samples": len(self), "data": self.fingerprints[0], "content": self.fingerprints[1]}
        for name in ("sizes", "packed"):
            marks = [part.source.marks.get(name, part.source.content) for part in self.parts]
            found[name] = digest_of(marks) if all(marks) else ""
        labeler = self.parts[0].reader.labeler
        names = sorted(labeler.places.items()) if labeler else None
        return {**found, "the class list": f"{len(names)} names ({digest_of(names)[:8]})" if names else None}

    @property
    def staged_shards(self) -> list[StagedShard]:
        return [shard for shard, size in zip(self._staged, self.block_sizes.tolist(), strict=True) if shard and size]

    def shards_for(self, ids: Ids) -> Iterator[StagedShard]:
        """Yield the shards that must be in the cache for `ids`, in order of need."""
        blocks, _ = locate(starts_of(self.block_sizes), ids)
        return (shard for block in dict.fromkeys(blocks.tolist()) if (shard := self._staged[block]))

    def read(self, ids: Ids, quota: Quota | None = None) -> list[Example | BadSample]:
        numbers, within = locate(self._starts, ids)
        examples: dict[int, Example | BadSample] = {}
        for number in np.unique(numbers).tolist():
            part, places = self.parts[number], np.flatnonzero(numbers == number)
            samples = part.source.read(part.source_ids(within[places]), quota or self._quotas[number])
            examples.update(zip(places.tolist(), map(part.reader.example, samples), strict=True))
        return [examples[place] for place in range(len(ids))]
