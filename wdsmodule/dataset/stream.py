"""Streams shared among their readers, and shuffled through a buffer."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import count, islice
from random import Random

import numpy as np

from wdsmodule.dataset.checks import mixed_split_folders
from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import is_split_name, path_parts
from wdsmodule.formats.source import Stream
from wdsmodule.hashing import Purpose, permute, seed_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.schema.columns import Example, Schema
from wdsmodule.schema.fields import Fields
from wdsmodule.schema.places import Record

_EMPTY_PASSES = 20  # after which a reader that shares tiny shards takes whole ones


@dataclass(frozen=True)
class _Share:
    """Every `readers`-th sample of a shard, from `first`."""

    shard: int
    first: int = 0
    readers: int = 1


def shares(shards: int, reader: int, readers: int, key: int) -> list[_Share]:
    """Return one reader's part of a pass. Shards that do not divide among the readers are split by sample.

    >>> [len(shares(5, reader, 4, key=0)) for reader in range(4)]
    [2, 2, 2, 2]
    """
    order = permute(np.arange(shards), shards, key).tolist()
    spare = shards % readers
    reader_shares = [_Share(shard) for shard in order[spare + reader :: readers]]
    if spare:
        first, place = divmod(reader, spare)
        reader_shares.append(_Share(order[place], first, len(range(place, readers, spare))))
    return reader_shares


class ExampleStream:
    def __init__(self, origin: str, parts: Sequence[tuple[Stream, Schema]], split_folders: Set[str]) -> None:
        """`split_folders` are those that the first samples lie in, if they are named as splits."""
        self.origin = origin
        self._split_folders = split_folders
        self.shards = [file for stream, _ in parts for file in stream.shards]
        self.schemas = [schema for _, schema in parts]
        self._parts = [(stream, number, schema) for stream, schema in parts for number in range(len(stream.shards))]

    def examples(
        self, *, seed: int, reader: int, readers: int, buffer: int
    ) -> Generator[Example | BadSample, None, None]:
        """Yield pass after pass, each with its own order of shards and its own shuffle."""
        import webdataset

        empty_passes = 0
        for number in count():
            key = seed_of(seed, Purpose.STREAM, number)
            if empty_passes < _EMPTY_PASSES:
                reader_shares = shares(len(self.shards), reader, readers, key)
            else:
                reader_shares = shares(len(self.shards), reader=0, readers=1, key=key)
            shuffled = webdataset.shuffle(buffer, initial=min(buffer, 1000), rng=Random(seed_of(key, reader)))
            empty_passes += 1
            for example in shuffled(example for share in reader_shares for example in self._read(share)):
                empty_passes = 0
                yield example
            if empty_passes > _EMPTY_PASSES:
                raise ConfigError(f"{self.origin} holds no samples. Check the shards with `wdsmodule inspect`.")

    def _read(self, share: _Share) -> Iterator[Example | BadSample]:
        stream, shard, schema = self._parts[share.shard]
        for sample in islice(stream.read(shard, *schema.wanted()), share.first, None, share.readers):
            if self._split_folders and isinstance(sample, Sample):
                self._doubt_other_split(sample)
            yield schema.example(Record(Fields(sample, schema.limits))) if isinstance(sample, Sample) else sample

    def _doubt_other_split(self, sample: Sample) -> None:
        """The probe has seen only the start of a tar, in which validation's folder may follow training's."""
        folders = path_parts(sample.key)[:-1]
        if self._split_folders.isdisjoint(folders):
            seen = self._split_folders | set(filter(is_split_name, folders))
            sample.notice = next(mixed_split_folders(self.origin, seen), sample.notice)
