"""A zip, read in place like the folder that it holds."""

from __future__ import annotations

import errno
import io
import os
import posixpath
import re
import struct
import weakref
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import BinaryIO

import numpy as np

from wdsmodule.errors import ConfigError, SampleError, ShardError
from wdsmodule.formats.folder.volume import Volume
from wdsmodule.formats.folder.zip_index import ZipMember, name_hash, zip_rows
from wdsmodule.formats.source import ALL_BYTES, ReadOptions
from wdsmodule.hashing import digest_of
from wdsmodule.sample import GIB, Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.fetch import stat
from wdsmodule.storage.file_systems import local_file
from wdsmodule.storage.location import File, Location, literal
from wdsmodule.storage.open_files import open_file

_INDEX_VERSION = 2
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and the extra data after it
_USUAL_EXTRA_BYTES = 128
_AFTER_SLASH = chr(ord("/") + 1)
_CHUNK = 4096
_archives: weakref.WeakKeyDictionary[Cache, dict[File, ZipArchive]] = weakref.WeakKeyDictionary()


class ZipArchive(Volume):
    """Names are found by their sorted hashes, which take 12 bytes a file and are shared with forked workers."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        self._file = file
        self.path = file.location.url
        key, slot = digest_of("zip", _INDEX_VERSION, file.identity), digest_of("latest zip", self.path)
        self._index = options.cache.get(key, partial(zip_rows, self.path), slot=slot)
        self._count = self._index.records.count - 1
        limit_gb = options.limits.max_expanded_gb
        if self._index.records.about["growth"] > limit_gb * GIB:
            raise ShardError(
                f"{self.path} expands by over {limit_gb:g} GiB. Raise limits.max_expanded_gb if it should."
            )
        hashes = np.frombuffer(self._records([self._count])[0], np.uint64)
        self._numbers = np.argsort(hashes).astype(np.uint32)
        self._hashes = hashes[self._numbers]

    def _records(self, numbers: Iterable[int]) -> list[bytes]:
        return self._index.read(numbers, partial(zip_rows, self.path), self.path)

    def _member_at(self, number: int) -> ZipMember:
        return ZipMember.of(self._records([number])[0])

    def _inner(self, path: str) -> str:
        return os.path.normpath(path).removeprefix(self.path).lstrip("/")

    def _member(self, path: str) -> ZipMember | None:
        name = self._inner(path)
        wanted = np.uint64(name_hash(name))
        place = int(self._hashes.searchsorted(wanted))
        while place < self._count and self._hashes[place] == wanted:
            if (member := self._member_at(int(self._numbers[place]))).name == name:
                return member
            place += 1
        return None

    def _first_from(self, name: str) -> int:
        return bisect_left(range(self._count), name, key=lambda number: self._member_at(number).name)

    def _below(self, directory: str) -> tuple[str, range]:
        """Return the prefix of the names in a directory, and their numbers."""
        inner = self._inner(directory)
        if not inner:
            return "", range(self._count)
        return f"{inner}/", range(self._first_from(f"{inner}/"), self._first_from(inner + _AFTER_SLASH))

    def read(self, path: str, most_bytes: int, limits: Limits) -> bytes:
        if not most_bytes:
            return b""
        member = self._member(path)
        if member is None:
            raise SampleError(f"is not in the zip at {path}")
        limits.check_member(member.name, max(member.size, member.stored_size))
        data = self._stored_bytes(member)
        try:
            if member.is_deflated:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
        except zlib.error as error:
            raise SampleError(f"is damaged in the zip: {error}") from None
        if len(data) != member.size or zlib.crc32(data) != member.crc:
            raise SampleError("is damaged in the zip: its checksum is wrong")
        return data[:most_bytes]

    def _stored_bytes(self, member: ZipMember) -> bytes:
        try:
            archive = open_file(self.path)
            guess = _LOCAL_HEADER.size + len(member.name) + _USUAL_EXTRA_BYTES
            content = archive.read_at(guess + member.stored_size, member.offset)
            if local_file(self._file.location, os.fstat(archive.descriptor)) != self._file:
                raise self._file.changed()
            signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(content.ljust(_LOCAL_HEADER.size))
            if signature != b"PK\x03\x04":
                raise SampleError("is damaged in the zip: its header is not where the directory says")
            start = _LOCAL_HEADER.size + name_bytes + extra_bytes
            if start > guess:
                return archive.read_at(member.stored_size, member.offset + start)
            return content[start : start + member.stored_size]
        except OSError as error:
            raise ShardError(f"{self.path} cannot be read: {error.strerror}. Check the file and its disk.") from None

    def open(self, path: str, limits: Limits) -> BinaryIO:
        try:
            return io.BytesIO(self.read(path, ALL_BYTES, limits))
        except SampleError as error:
            raise ConfigError(f"{path} {error}.") from None

    def is_file(self, path: str) -> bool:
        return self._member(path) is not None

    def is_directory(self, path: str) -> bool:
        return not self._inner(path) or bool(self._below(path)[1])

    def entries(self, directory: str) -> list[tuple[str, bool]]:
        prefix, numbers = self._below(directory)
        found, number = [], numbers.start
        while number < numbers.stop:
            name, slash, _ = self._member_at(number).name.removeprefix(prefix).partition("/")
            found.append((name, bool(slash)))
            number = self._first_from(prefix + name + _AFTER_SLASH) if slash else number + 1
        return found

    def walk(self, root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
        """A directory may come several times, each with some of its files."""
        if stamps is not None:
            stamps[""] = self.stamp(root)
        prefix, numbers = self._below(root)
        for start in range(0, len(numbers), _CHUNK):
            paths = [
                ZipMember.of(record).name.removeprefix(prefix) for record in self._records(numbers[start:][:_CHUNK])
            ]
            for folder, run in groupby(paths, posixpath.dirname):
                yield folder, list(map(posixpath.basename, run))

    def stamp(self, path: str) -> int:
        return os.stat(self.path).st_mtime_ns

    def size(self, path: str) -> int:
        member = self._member(path)
        if member is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return member.size

    def digest(self, paths: Iterable[str]) -> str:
        return self._index.records.digest


def zip_of(path: str) -> str | None:
    """Return the zip that `path` names or goes through."""
    ends = (match.end() for match in re.finditer(r"\.zip(?=/|$)", path, re.IGNORECASE))
    return next((path[:end] for end in ends if os.path.isfile(path[:end])), None)


def is_in_zip(place: Location) -> bool:
    return place.kind == "local" and zip_of(place.url) is not None


def volume_of(path: str, options: ReadOptions) -> Volume:
    archive = zip_of(path)
    if archive is None:
        return Volume()
    file = stat(literal(archive), options.access)
    opened = _archives.setdefault(options.cache, {})
    if file not in opened:
        opened[file] = ZipArchive(file, options)
    return opened[file]


def require_local(place: Location) -> None:
    if place.kind != "local":
        raise ConfigError(
            f"{place}: only shards, and Parquet or Arrow files that hold their images, are read remotely. "
            "Download it, or publish `wdsmodule pack` output."
        )
