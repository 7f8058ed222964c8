"""Shards read front to back through the webdataset library's pipeline, with no index and no count."""

from __future__ import annotations

import io
import random
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from wdsmodule.dataset.dataset import Example, Reader
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.tar.grouping import key_and_field, regrouped, text
from wdsmodule.formats.tar.headers import BLOCK, not_a_tar
from wdsmodule.formats.tar.staged import bad_shard
from wdsmodule.hashing import Purpose, permute, seed_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.compression import BadCompression, expanded
from wdsmodule.storage.download import ChunkReader, download
from wdsmodule.storage.listing import File

_EMPTY_PASSES = 20  # after which a reader that shares tiny shards takes whole ones


@dataclass(frozen=True)
class Share:
    """Every `readers`-th sample of a shard, from `first`."""

    shard: int
    first: int = 0
    readers: int = 1


def shares(shards: int, reader: int, readers: int, key: int) -> list[Share]:
    """Return one reader's part of a pass. Shards that do not divide among the readers are split by sample.

    >>> [len(shares(5, reader, 4, key=0)) for reader in range(4)]
    [2, 2, 2, 2]
    """
    order = permute(np.arange(shards), shards, key).tolist()
    spare = shards % readers
    own = [Share(shard) for shard in order[spare + reader :: readers]]
    if spare:
        first, place = divmod(reader, spare)
        own.append(Share(order[place], first, len(range(place, readers, spare))))
    return own


class _Header(tarfile.TarInfo):
    """Makes a missing end marker and a damaged header errors; `tarfile` takes both for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


@dataclass(frozen=True)
class ShardStream:
    origin: str
    files: Sequence[File]
    readers: Sequence[Reader]  # one for each file

    def examples(self, *, seed: int, reader: int, readers: int, buffer: int) -> Iterator[Example | BadSample]:
        """Yield pass after pass, each with its own order of shards and its own shuffle."""
        import webdataset

        empty = 0
        for number in count():
            key = seed_of(seed, Purpose.STREAM, number)
            mine = shares(len(self.files), *((reader, readers) if empty < _EMPTY_PASSES else (0, 1)), key)
            pipeline = webdataset.DataPipeline(
                lambda mine=mine: iter(mine),
                lambda parts: (example for part in parts for example in self._read(part)),
                webdataset.shuffle(buffer, initial=min(buffer, 1000), rng=random.Random(seed_of(key, reader))),
            )
            empty += 1
            for example in pipeline:
                empty = 0
                yield example
            if empty > _EMPTY_PASSES:
                raise ConfigError(f"{self.origin} holds no samples. Check the shards with `wdsmodule inspect`.")

    def _read(self, share: Share) -> Iterator[Example | BadSample]:
        file, reader = self.files[share.shard], self.readers[share.shard]
        try:
            yield from map(reader.example, islice(_samples(file, reader), share.first, None, share.readers))
        except _Unreadable as problem:
            if reader.picker.options.on_bad_shard == "raise":
                raise bad_shard(file, str(problem)) from None
            yield BadSample(str(file.location), "(the rest)", f"is lost: the shard {problem}")


class _Unreadable(Exception):
    """The message completes a sentence that begins with the shard's name."""


def _members(file: File, reader: Reader) -> Iterator[dict[str, Any]]:
    """Yield what `group_by_keys` takes. The library's own reader bounds no size and misses a truncation."""
    limits, quota = reader.picker.options.limits, reader.quota()
    chunks = expanded(download(file, limits), limits.max_expanded_gb)
    started, head = False, b""
    try:
        with closing(io.BufferedReader(ChunkReader(chunks), 1 << 20)) as stream:
            head = stream.peek(BLOCK)[:BLOCK]
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, bufsize=1 << 16, encoding="utf-8") as archive:
                started = True
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    name = member.name.encode(errors="surrogateescape")
                    if (parts := key_and_field(name)) and not member.isdir():
                        data: bytes | SampleError = b""
                        try:
                            if quota(text(parts[1])):
                                if not member.isreg():
                                    raise SampleError("has a link, which cannot be followed while streaming")
                                limits.check_member(member.name, member.size)
                                data = archive.extractfile(member).read()  # type: ignore[union-attr]
                        except SampleError as error:
                            data = error
                        yield {"fname": member.name, "data": (name, data), "__url__": ""}
            while stream.read(1 << 20):  # lets a command's status and a checksum be seen
                pass
    except tarfile.TarError as error:
        raise _Unreadable(f"is truncated or damaged: {error}" if started else not_a_tar(head)) from None
    except BadCompression as error:
        raise _Unreadable(str(error)) from None


def _samples(file: File, reader: Reader) -> Iterator[Sample | BadSample]:
    from webdataset.tariterators import group_by_keys

    def duplicate(error: Exception) -> bool:
        raise _Unreadable(f"has a duplicate key, {str(error.args[0]).partition(': duplicate')[0]!r}")

    origin = str(file.location)
    for grouped in group_by_keys(_members(file, reader), handler=duplicate):
        found = {f.encode(errors="surrogateescape"): v for f, v in grouped.items() if f not in ("__key__", "__url__")}
        contents = dict(found.values())
        members = {field: (name, 0, 0, 0) for field, (name, _) in found.items()}
        group = (grouped["__key__"].encode(errors="surrogateescape"), members)
        for key, piece in regrouped(group, reader.picker.options.image_key):
            fields = {text(field): contents[member[0]] for field, member in piece.items()}
            error = next((data for data in fields.values() if isinstance(data, SampleError)), None)
            yield BadSample(origin, text(key), str(error)) if error else Sample(origin, text(key), fields)
