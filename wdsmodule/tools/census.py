"""What `inspect` learns by looking at samples."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import SampleError, ShardError
from wdsmodule.ids import Ids, chunks, spread
from wdsmodule.kinds.targets import Caption, Label
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.sample import BadSample
from wdsmodule.schema.columns import Example
from wdsmodule.tools.encoding import checked

_EXAMINED = 512
_CHUNK = 128


@dataclass
class Census:
    """What has been seen of the samples."""

    counts: dict[str, Counter[Any]] = field(default_factory=dict)
    ranges: dict[str, Counter[int]] = field(default_factory=dict)  # counts of which only the range is reported
    bad: list[BadSample] = field(default_factory=list)
    bad_shards: dict[str, None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Counter[Any]:
        return self.counts.setdefault(name, Counter())

    def merge(self, other: Census) -> None:
        self.bad += other.bad
        self.bad_shards |= other.bad_shards
        for name, numbers in other.ranges.items():
            self.ranges.setdefault(name, Counter()).update(numbers)
        for name, counts in other.counts.items():
            self[name].update(counts)

    def add(self, example: Example | BadSample, *, decode: bool) -> None:
        if isinstance(example, BadSample):
            self.bad.append(example)
            return
        try:
            picture = checked(example, decode=decode)
        except SampleError as error:
            self.bad.append(BadSample(example.sample.origin, example.sample.key, str(error)))
            return
        self["fields"].update(list(example.sample.fields))
        self["image_key"][example.image.field] += 1
        if picture is None:
            array = example.image.value
            self["formats"][f"{array.dtype}{list(array.shape)}"] += 1
        else:
            self["formats"][picture.format] += 1
            self.ranges.setdefault("width", Counter())[picture.width] += 1
            self.ranges.setdefault("height", Counter())[picture.height] += 1
        self["target_key"][example.target.key] += 1
        if isinstance(example.schema.target_kind, Label):
            self["labels"][example.target.value] += 1
        if isinstance(example.schema.target_kind, Caption):
            self.ranges.setdefault("caption_characters", Counter()).update(map(len, example.target.value))
        notice = example.sample.notice
        if isinstance(notice, str) and notice.startswith(example.sample.origin):
            self.bad_shards[notice] = None


def _census_of(dataset: Dataset, ids: Ids, *, decode: bool) -> tuple[Census, int]:
    census = Census()
    try:
        for example in dataset.read(ids):
            census.add(example, decode=decode)
    except ShardError as error:
        census.bad_shards[str(error)] = None
    return census, len(ids)


def examine(dataset: Dataset, *, verify: bool) -> Census:
    """Probe at a few hundred samples or, to `verify`, decode all."""
    total = Census()
    work = chunks(0, len(dataset), _CHUNK) if verify else np.array_split(spread(dataset.within_reach, _EXAMINED), 8)
    processes = min(cores(), math.ceil(len(dataset) / _CHUNK)) if verify else 1
    with progress("Examining", len(dataset) if verify else _EXAMINED, "sample") as bar:
        for census, count in map_processes(partial(_census_of, dataset, decode=verify), work, processes):
            total.merge(census)
            bar.update(count)
    return total
