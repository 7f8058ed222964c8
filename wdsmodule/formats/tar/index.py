"""A shard's index: one record per sample, and reading samples by it.

A record is the key and then, for each field, its name, offset, size, header CRC and data hash, joined by NUL.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from zlib import crc32

import xxhash

from wdsmodule.errors import SampleError
from wdsmodule.formats.source import Wanted
from wdsmodule.formats.tar.class_folders import carries_labels
from wdsmodule.formats.tar.grouping import as_text, group_members
from wdsmodule.formats.tar.headers import BLOCK, walk
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.storage.records import ReadAt, Rows

INDEX_VERSION = 1
_MOST_FIELD_SETS = 64
_MOST_HASHED_BYTES = 64 << 20


class Stale(Exception):
    """The bytes at an indexed offset are not the ones that were indexed."""


@dataclass(frozen=True)
class Summary:
    """What is worth knowing of a shard without opening it."""

    samples: int
    tar_bytes: int
    content: str  # a digest of its members' headers
    field_sets: list[list[str]]
    folders: list[str]  # of its samples, if they carry no label of their own
    problem: str | None


def index_rows(read_at: ReadAt, size: int, image_key: str | None, *, copy: bool, problem: str | None = None) -> Rows:
    """Index a tar. For a `copy` in our cache the data is hashed too, since nothing else vouches for it."""
    contents = walk(read_at, size)
    contents.problem = problem or contents.problem
    groups, problem = group_members(contents, image_key)
    for key, members in groups:
        for field, (_, offset, length, check) in members.items():
            hashed = copy and offset > 0 and length <= _MOST_HASHED_BYTES
            digest = xxhash.xxh3_64_intdigest(read_at(length, offset)) if hashed else 0
            key += b"\0%b\0%d\0%d\0%d\0%d" % (field, offset, length, check, digest)
        yield key
    distinct = list(dict.fromkeys(tuple(members) for _, members in groups))[:_MOST_FIELD_SETS]
    field_sets = [[as_text(field) for field in fields] for fields in distinct]
    labelled = any(map(carries_labels, field_sets))
    folders = [] if labelled else sorted(map(as_text, {key.rpartition(b"/")[0] for key, _ in groups}))
    content = xxhash.xxh3_128_hexdigest(array("I", [member[3] for member in contents.members]).tobytes())
    return asdict(Summary(len(groups), size, content, field_sets, folders, problem))


def read_samples(
    read_at: ReadAt, rows: Iterable[bytes], origin: str, wanted: Wanted, limits: Limits
) -> list[Sample | BadSample]:
    samples: list[Sample | BadSample] = []
    for row in rows:
        parts = as_text(row).split("\0")
        fields = {}
        try:
            for at in range(1, len(parts), 5):
                name, offset, size = parts[at], int(parts[at + 1]), int(parts[at + 2])
                data = b""
                if most_bytes := wanted(name):
                    if offset < 0:
                        raise SampleError(f"has a link for {name!r} that leads out of the shard")
                    limits.check_member(name, size)
                    if crc32(read_at(BLOCK, offset - BLOCK)) != int(parts[at + 3]):
                        raise Stale
                    data = _read_all(read_at, min(size, most_bytes), offset)
                    if (
                        parts[at + 4] != "0"
                        and size <= most_bytes
                        and xxhash.xxh3_64_intdigest(data) != int(parts[at + 4])
                    ):
                        raise Stale
                fields[name] = data
            samples.append(Sample(origin, parts[0], fields))
        except SampleError as error:
            samples.append(BadSample(origin, parts[0], str(error)))
    return samples


def _read_all(read_at: ReadAt, size: int, offset: int) -> bytes:
    data = read_at(size, offset)
    while len(data) < size:  # one call returns at most 2 GiB
        if not (more := read_at(size - len(data), offset + len(data))):
            raise Stale
        data += more
    return data
