"""Where the files of folders and tables lie: on a disk, or in a zip that is read in place."""

from __future__ import annotations

import errno
import io
import os
import posixpath
import re
import struct
import unicodedata
import weakref
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from stat import S_ISREG
from typing import BinaryIO, NamedTuple
from zlib import crc32

import numpy as np
import xxhash

from wdsmodule.errors import ConfigError, DataError, SampleError, ShardError, reraise_if_foreign
from wdsmodule.formats.names import is_hidden, is_surely_media
from wdsmodule.formats.source import ALL_BYTES, ReadOptions
from wdsmodule.hashing import digest_of
from wdsmodule.sample import GIB, Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.fetch import stat
from wdsmodule.storage.file_systems import local_file
from wdsmodule.storage.location import File, Location, literal
from wdsmodule.storage.open_files import open_file
from wdsmodule.storage.records import Rows

Tree = dict[str, list[str]]  # each relative directory's file names


_ERRORS_OF_ONE_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)

_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
_UNICODE_PATH = 0x7075  # the id of an extra field
_RECORD_HEAD = struct.Struct("<QQQIB")

_INDEX_VERSION = 2
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and the extra data after it
_USUAL_EXTRA_BYTES = 128
_AFTER_SLASH = chr(ord("/") + 1)
_RECORDS_AT_ONCE = 4096
_archives: weakref.WeakKeyDictionary[Cache, dict[File, _ZipArchive]] = weakref.WeakKeyDictionary()


def read_file(path: str, most_bytes: int, limits: Limits) -> bytes:
    """Raise SampleError if the fault is the file's, and DataError if it is the machine's."""
    if not most_bytes:
        return b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not S_ISREG(status.st_mode):
                raise SampleError(f"is not a regular file at {path}")
            limits.check_member(os.path.basename(path), status.st_size)
            wanted = min(status.st_size, most_bytes)
            data = os.read(descriptor, wanted)
            while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except ValueError as error:
        reraise_if_foreign(error)
        raise SampleError("has a name that no file can have") from None
    except OSError as error:
        reraise_if_foreign(error)
        if error.errno in _ERRORS_OF_ONE_FILE:
            raise SampleError(f"cannot be read at {path}: {error.strerror}") from None
        raise DataError(f"{path} cannot be read: {error.strerror}. Check its disk and the process's limits.") from None


class Volume:
    """A disk, or in a subclass a zip. Paths are absolute, and may be like `/data/set.zip/train/1.png`."""

    def read(self, path: str, most_bytes: int, limits: Limits) -> bytes:
        return read_file(path, most_bytes, limits)

    def open(self, path: str, limits: Limits) -> BinaryIO:
        """Open a table. Raise OSError if it cannot be opened."""
        return open(path, "rb")

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def entries(self, directory: str) -> list[tuple[str, bool]]:
        """Return each visible name, and whether it is a directory's. Raise OSError if it cannot be listed."""
        return [(entry.name, entry.is_dir()) for entry in os.scandir(directory) if not is_hidden(entry.name)]

    def walk(self, root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
        """Yield the visible files of each visible directory, and note its `stamps`. Loops of links are cut."""
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
        while pending:
            relative, ancestors = pending.pop()
            try:
                status = os.stat(path := os.path.join(root, relative))
                if (here := (status.st_dev, status.st_ino)) in ancestors:
                    continue
                entries = self.entries(path)
            except OSError as error:
                if os.path.basename(relative) == "lost+found":
                    continue
                raise ConfigError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
            if stamps is not None:
                stamps[relative] = status.st_mtime_ns
            pending += [(os.path.join(relative, name), ancestors | {here}) for name, is_dir in entries if is_dir]
            yield relative, [name for name, is_dir in entries if not is_dir]

    def stamp(self, path: str) -> int:
        """Return when a file's content or a directory's names last changed, in nanoseconds."""
        return os.stat(path).st_mtime_ns

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def digest(self, paths: Iterable[str]) -> str:
        """Return a digest that changes when one of the files is written, appears or goes."""
        digest = xxhash.xxh3_128()
        for path in paths:
            try:
                status = os.stat(path)
                digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
            except (OSError, ValueError):
                digest.update(b"absent ")
        return digest.hexdigest()


def volume_of(path: str, options: ReadOptions) -> Volume:
    archive = zip_of(path)
    if archive is None:
        return Volume()
    file = stat(literal(archive), options.access)
    opened = _archives.setdefault(options.cache, {})
    if file not in opened:
        opened[file] = _ZipArchive(file, options)
    return opened[file]


def zip_of(path: str) -> str | None:
    """Return the zip that `path` names or goes through."""
    ends = (match.end() for match in re.finditer(r"\.zip(?=/|$)", path, re.IGNORECASE))
    return next((path[:end] for end in ends if os.path.isfile(path[:end])), None)


def is_in_zip(place: Location) -> bool:
    return place.kind == "local" and zip_of(place.url) is not None


def require_local(place: Location) -> None:
    if place.kind != "local":
        raise ConfigError(
            f"{place}: only shards, and Parquet or Arrow files that hold their images, are read remotely. "
            "Download it, or publish `wdsmodule pack` output."
        )


def holds_media(volume: Volume, root: str, counts: Callable[[str], bool] = is_surely_media) -> bool:
    return any(counts(name) for _, names in volume.walk(root) for name in names)


def has_settled(modified_ns: int, now_ns: int) -> bool:
    """Say whether a time stamp is old enough to trust.

    A directory that changed within the last tick of its clock may change again without a new time stamp.
    """
    counts_whole_seconds = modified_ns % 1_000_000_000 == 0
    return now_ns - modified_ns > (2_000_000_000 if counts_whole_seconds else 100_000_000)


def as_spelt_on(volume: Volume, directory: str, name: str) -> str:
    """Join `directory` and `name`, with the name's accents in the Unicode form that the volume has them in."""
    path = os.path.join(directory, name)
    if name.isascii() or volume.is_file(path):
        return path
    spellings = [os.path.join(directory, unicodedata.normalize(form, name)) for form in ("NFC", "NFD")]
    return next(filter(volume.is_file, spellings), path)


class _ZipMember(NamedTuple):
    offset: int  # of its local header
    stored_size: int
    size: int
    crc: int
    is_deflated: bool
    name: str

    @classmethod
    def of(cls, record: bytes) -> _ZipMember:
        offset, stored_size, size, crc, is_deflated = _RECORD_HEAD.unpack_from(record)
        return cls(offset, stored_size, size, crc, bool(is_deflated), record[_RECORD_HEAD.size :].decode())


def _name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace"))


def _zip_rows(path: str) -> Rows:
    """One record per file, and a last one with the hashes of their names."""
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
            members = sorted(zip(_names(infos), infos, strict=True), key=lambda pair: pair[0])
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise ShardError(f"{path} is a truncated or damaged zip ({error}). Fetch or write it again.") from None
    members = [(name, info) for name, info in members if _is_visible_file(name)]
    for (name, info), (following, _) in zip(members, [*members[1:], ("", None)], strict=False):
        _check(path, name, info, is_repeated=name == following)
        is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
        head = _RECORD_HEAD.pack(info.header_offset, info.compress_size, info.file_size, info.CRC, is_deflated)
        yield head + name.encode()
    yield np.array([_name_hash(name) for name, _ in members], np.uint64).tobytes()
    return {"growth": sum(info.file_size - info.compress_size for _, info in members)}


def _names(infos: list[zipfile.ZipInfo]) -> list[str]:
    """Decode the members' names.

    Names that state no encoding are in code page 437, unless all are valid UTF-8, which many programs write.
    """
    stated = list(map(_stated_name, infos))
    unstated = [info.orig_filename.encode("cp437") for info, name in zip(infos, stated, strict=True) if name is None]
    try:
        decoded = iter([name.decode() for name in unstated])
    except UnicodeDecodeError:
        decoded = (name.decode("cp437") for name in unstated)
    names = [next(decoded) if name is None else name for name in stated]
    return [_with_slashes(name.partition("\0")[0]).lstrip("/").removeprefix("./") for name in names]


def _with_slashes(name: str) -> str:
    """Replace the backslashes that some programs on Windows write.

    In a name that also has slashes, a backslash may be half of a letter in Shift JIS or Big5, and then stays.
    """
    is_half_a_letter = "/" in name and re.search(r"[^\x00-\x7f]\\", name)
    return name if is_half_a_letter else name.replace("\\", "/")


def _stated_name(info: zipfile.ZipInfo) -> str | None:
    """Return a member's name if the zip states it in Unicode.

    `info.filename` cannot serve, since only some versions of Python read the Unicode field into it.
    """
    if info.flag_bits & _UTF8_FLAG:
        return info.orig_filename
    extra = info.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        content, extra = extra[4 : 4 + length], extra[4 + length :]
        # The field holds only while the name that it was made for is unchanged.
        if kind == _UNICODE_PATH and content[:5] == struct.pack("<BI", 1, crc32(info.orig_filename.encode("cp437"))):
            return content[5:].decode() or None
    return None


def _is_visible_file(name: str) -> bool:
    return not any(part in ("", ".", "..") or is_hidden(part) for part in name.split("/"))


def _check(path: str, name: str, info: zipfile.ZipInfo, *, is_repeated: bool) -> None:
    if is_repeated or info.header_offset < 0:
        raise ShardError(f"{path} holds {name!r} twice, or at no valid place. Fetch or write it again.")
    if info.flag_bits & _ENCRYPTED_FLAG or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ShardError(f"{path} holds {name!r} encrypted, or neither stored nor deflated. Unpack the zip.")


class _ZipArchive(Volume):
    """A zip that is read in place.

    Names are found by their sorted hashes, which take 12 bytes a file and are shared with forked workers.
    """

    def __init__(self, file: File, options: ReadOptions) -> None:
        self._file = file
        self.path = file.location.url
        key, slot = digest_of("zip", _INDEX_VERSION, file.identity), digest_of("latest zip", self.path)
        self._index = options.cache.get(key, partial(_zip_rows, self.path), slot=slot)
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
        return self._index.read(numbers, partial(_zip_rows, self.path), self.path)

    def _member_at(self, number: int) -> _ZipMember:
        return _ZipMember.of(self._records([number])[0])

    def _inner(self, path: str) -> str:
        return os.path.normpath(path).removeprefix(self.path).lstrip("/")

    def _member(self, path: str) -> _ZipMember | None:
        name = self._inner(path)
        wanted = np.uint64(_name_hash(name))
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
        if len(data) != member.size or crc32(data) != member.crc:
            raise SampleError("is damaged in the zip: its checksum is wrong")
        return data[:most_bytes]

    def _stored_bytes(self, member: _ZipMember) -> bytes:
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
        entries, number = [], numbers.start
        while number < numbers.stop:
            name, slash, _ = self._member_at(number).name.removeprefix(prefix).partition("/")
            entries.append((name, bool(slash)))
            number = self._first_from(prefix + name + _AFTER_SLASH) if slash else number + 1
        return entries

    def walk(self, root: str, stamps: dict[str, int] | None = None) -> Iterator[tuple[str, list[str]]]:
        """A directory may come several times, each with some of its files."""
        if stamps is not None:
            stamps[""] = self.stamp(root)
        prefix, numbers = self._below(root)
        for start in range(0, len(numbers), _RECORDS_AT_ONCE):
            records = self._records(numbers[start:][:_RECORDS_AT_ONCE])
            paths = [_ZipMember.of(record).name.removeprefix(prefix) for record in records]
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
