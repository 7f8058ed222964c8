"""A file of numbered byte strings that is read without loading it. Indexes, listings and tables are stored so.

Layout: the records, each after a CRC-32 seeded with its number; their offsets; a JSON summary; a footer. Offsets
are absolute and the footer comes last, so the whole may follow other content in the same file.
"""

from __future__ import annotations

import json
import os
import struct
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any
from zlib import crc32

import numpy as np
import xxhash

_VERSION = 1
_MAGIC = b"wdsmodul"
_FOOTER = struct.Struct("<III8s")  # the summary's length and CRC, the version, the magic
_SPAN = struct.Struct("<QQ")

ReadAt = Callable[[int, int], bytes]  # (size, offset), as os.pread
Rows = Generator[bytes, None, dict[str, Any]]  # yields the records, then returns their `Records.about`


class Damaged(Exception):
    """A cache file is absent, of another version, or not what was written."""


@dataclass(frozen=True)
class Records:
    count: int
    digest: str
    offsets_at: int
    about: dict[str, Any]

    @classmethod
    def write(cls, rows: Rows, write: Callable[[bytes], object], start: int = 0) -> Records:
        offsets, digest, pending = array("Q", [start]), xxhash.xxh3_128(), bytearray()
        for number in count():
            try:
                row = next(rows)
            except StopIteration as end:
                about = end.value
                break
            pending += crc32(row, number).to_bytes(4, "little")
            pending += row
            offsets.append(start + len(pending))
            if len(pending) > 1 << 20:
                digest.update(pending)
                write(bytes(pending))
                start, pending = offsets[-1], bytearray()
        chunk = bytes(pending)
        digest.update(chunk)
        records = cls(len(offsets) - 1, digest.hexdigest(), offsets[-1], about)
        summary = json.dumps(vars(records)).encode()
        write(chunk + np.asarray(offsets, "<u8").tobytes())
        write(summary + _FOOTER.pack(len(summary), crc32(summary), _VERSION, _MAGIC))
        return records

    @classmethod
    def load(cls, read_at: ReadAt, size: int) -> Records:
        if size < _FOOTER.size:
            raise Damaged
        length, checksum, version, magic = _FOOTER.unpack(read_at(_FOOTER.size, size - _FOOTER.size))
        if (magic, version) != (_MAGIC, _VERSION) or length > size - _FOOTER.size:
            raise Damaged
        summary = read_at(length, size - _FOOTER.size - length)
        if crc32(summary) != checksum:
            raise Damaged
        return cls(**json.loads(summary))

    def read(self, read_at: ReadAt, numbers: Iterable[int]) -> list[bytes]:
        rows = []
        for number in numbers:
            span = read_at(_SPAN.size, self.offsets_at + 8 * number)
            start, end = _SPAN.unpack(span) if len(span) == _SPAN.size else (0, 0)
            if not start + 4 <= end <= self.offsets_at:
                raise Damaged
            stored = read_at(end - start, start)
            if crc32(row := stored[4:], number) != int.from_bytes(stored[:4], "little"):
                raise Damaged
            rows.append(row)
        return rows


@contextmanager
def opened(where: str | bytes) -> Iterator[tuple[ReadAt, int]]:
    """Give a reader and the size of a file, or of bytes that stand in for one."""
    if isinstance(where, bytes):
        yield (lambda size, offset: where[offset : offset + size]), len(where)
        return
    try:
        with open(where, "rb", buffering=0) as file:
            yield reader(file.fileno()), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise Damaged from error


def reader(descriptor: int) -> ReadAt:
    return partial(os.pread, descriptor)


def no_rows(about: dict[str, Any]) -> Rows:
    yield from ()
    return about


def gathered_rows(rows: Rows) -> Rows:
    """Run `rows` to its end now, and return a generator that gives the same."""
    about: dict[str, Any] = {}

    def noting_its_result() -> Iterator[bytes]:
        about.update((yield from rows))

    def replayed(kept: list[bytes]) -> Rows:
        yield from kept
        return about

    return replayed(list(noting_its_result()))
