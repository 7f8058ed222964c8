"""Streams shared among their readers, and shuffled through a buffer."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, count, islice
from random import Random

import numpy as np

from wdsmodule.dataset.checks import mixed_split_folders
from wdsmodule.dataset.stream_choice import StreamChoice
from wdsmodule.dataset.stream_progress import ALL, Spot, StreamProgress
from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import is_split_name, path_parts
from wdsmodule.formats.source import Stream
from wdsmodule.hashing import Purpose, permute, seed_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.schema.columns import Example, Schema
from wdsmodule.schema.fields import Fields
from wdsmodule.schema.places import Record

_MOST_PASSED_OVER = 1_000_000  # samples in a row that the filters drop
_EMPTY_PASSES = 20  # after which a reader that shares tiny shards takes whole ones


@dataclass(frozen=True)
class _Share:
    """Every `readers`-th sample of a shard, from `first`."""

    shard: int
    first: int = 0
    readers: int = 1


@dataclass
class _Reading:
    """One reader's way through a shard."""

    whole: Spot  # stands for all of the shard
    share: _Share
    waiting: int = 0  # samples in the shuffle's buffer
    has_ended: bool = False

    def delivering(self, position: int) -> Spot:
        self.waiting -= 1
        is_finished = self.has_ended and not self.waiting and self.share.readers == 1
        return self.whole if is_finished else self.whole._replace(position=position)


Streamed = tuple[Example | BadSample, Spot]


def shares(shards: int, reader: int, readers: int, key: int) -> list[_Share]:
    """Return one reader's part of a pass. Shards that do not divide among the readers are split by sample.

    >>> [len(shares(5, reader, 4, key=0)) for reader in range(4)]
    [2, 2, 2, 2]
    """
    if not shards:
        return []
    order = permute(np.arange(shards), shards, key).tolist()
    spare = shards % readers
    reader_shares = [_Share(shard) for shard in order[spare + reader :: readers]]
    if spare:
        first, place = divmod(reader, spare)
        reader_shares.append(_Share(order[place], first, len(range(place, readers, spare))))
    return reader_shares


class ExampleStream:
    def __init__(
        self, origin: str, parts: Sequence[tuple[Stream, Schema]], split_folders: Set[str], choice: StreamChoice
    ) -> None:
        """`split_folders` are those that the first samples lie in, if they are named as splits."""
        self._choice = choice
        self._passed_over = 0
        self.origin = origin
        self._split_folders = split_folders
        self.shards = [file for stream, _ in parts for file in stream.shards]
        self.schemas = [schema for _, schema in parts]
        self._parts = [(stream, number, schema) for stream, schema in parts for number in range(len(stream.shards))]

    def examples(
        self,
        *,
        number: int,
        seed: int,
        reader: int,
        readers: int,
        buffer: int,
        shared_out: StreamProgress,
        delivered: StreamProgress,
    ) -> Generator[Streamed, None, None]:
        """Yield pass after pass, each with its own order of shards and its own shuffle.

        `number` is that of this stream. The readers share what `shared_out` leaves, and skip what is `delivered`.
        """
        import webdataset

        empty_passes = 0
        for pass_number in count(delivered.first_pass(number)):
            key = seed_of(seed, Purpose.STREAM, pass_number)
            left = [shard for shard in range(len(self.shards)) if shared_out.marks(number, pass_number, shard) != ALL]
            if empty_passes < _EMPTY_PASSES:
                reader_shares = shares(len(left), reader, readers, key)
            else:
                reader_shares = shares(len(left), reader=0, readers=1, key=key)
            readings = (_Reading(Spot(number, pass_number, left[share.shard], ALL), share) for share in reader_shares)
            read = chain.from_iterable(self._read(reading, delivered) for reading in readings)
            shuffled = webdataset.shuffle(buffer, initial=min(buffer, 1000), rng=Random(seed_of(key, reader)))
            empty_passes += 1
            for reading, position, example in shuffled(read):
                empty_passes = 0
                yield example, reading.delivering(position)
            if empty_passes > _EMPTY_PASSES:
                raise self._empty()

    def _empty(self) -> ConfigError:
        if self._choice.is_set:
            return ConfigError(f"{self.origin}: no sample is left after choosing classes and filtering. Loosen them.")
        return ConfigError(f"{self.origin} holds no samples. Check the shards with `wdsmodule inspect`.")

    def _read(
        self, reading: _Reading, delivered: StreamProgress
    ) -> Iterator[tuple[_Reading, int, Example | BadSample]]:
        stream, shard, schema = self._parts[reading.whole.shard]
        if (marks := delivered.marks(*reading.whole[:3])) == ALL:
            return
        samples = enumerate(stream.read(shard, self._choice.wanted(schema)))
        for position, sample in islice(samples, reading.share.first, None, reading.share.readers):
            if not marks >> position & 1 and (example := self._example(sample, schema)) is not None:
                reading.waiting += 1
                yield reading, position, example
        reading.has_ended = True

    def _example(self, sample: Sample | BadSample, schema: Schema) -> Example | BadSample | None:
        if isinstance(sample, BadSample):
            return sample
        if self._split_folders:
            self._doubt_other_split(sample)
        example = self._choice.example(Record(Fields(sample, schema.limits)), schema)
        self._passed_over = self._passed_over + 1 if example is None else 0
        if self._passed_over > _MOST_PASSED_OVER:
            raise self._empty()
        return example

    def _doubt_other_split(self, sample: Sample) -> None:
        """The probe has seen only the start of a tar, in which validation's folder may follow training's."""
        folders = path_parts(sample.key)[:-1]
        if self._split_folders.isdisjoint(folders):
            seen = self._split_folders | set(filter(is_split_name, folders))
            sample.notice = next(mixed_split_folders(self.origin, seen), sample.notice)
