"""Reading tars: through an index with one record per sample, or front to back as a stream.

A record is the key and then, for each field, its name, offset, size, header CRC and data hash, joined by NUL.
"""

from __future__ import annotations

import dataclasses
import io
from array import array
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from zlib import crc32

import xxhash

from wdsmodule.errors import SampleError
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import TABLE_SUFFIXES, has_metadata, path_parts, suffix
from wdsmodule.formats.rival_tables import relabels
from wdsmodule.formats.shard import NotInPlace, Stale, Summary, bad_shard
from wdsmodule.formats.source import ALL_BYTES, Contents, ReadOptions, Wanted
from wdsmodule.formats.tar_members import (
    BLOCK,
    BadTar,
    Group,
    Member,
    Members,
    as_text,
    ends_inside,
    group_members,
    key_and_field,
    read_members,
    walk,
    with_inner_tars,
)
from wdsmodule.hashing import key_of
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.storage.bounded import Draft
from wdsmodule.storage.compression import HEAD_BYTES, BadCompression, Chunks, expanded, is_compressed
from wdsmodule.storage.fetch import download
from wdsmodule.storage.location import File
from wdsmodule.storage.records import ReadAt, Rows, reader

_MOST_FIELD_SETS = 64
_MOST_TABLES = 3
_MOST_SKIPPED_BYTES = 1 << 14
_MOST_HASHED_BYTES = 64 << 20

_WINDOW_MEMBERS = 256
_WINDOW_BYTES = 32 << 20


@dataclass(frozen=True)
class Tar:
    main_field: str | None

    kind = "shards"

    @cached_property
    def key(self) -> str:
        return key_of(self)

    def is_never_in_place(self, file: File) -> bool:
        return False

    def index_in_place(self, file: File, read_at: ReadAt, options: ReadOptions) -> Rows:
        if is_compressed(read_at(HEAD_BYTES, 0)):
            raise NotInPlace
        return _index_rows(read_at, file.size or 0, self.main_field, copy=False)

    def copy(self, file: File, draft: Draft, options: ReadOptions) -> Rows:
        limits, problem = options.limits, None
        try:
            with closing(expanded(download(file, limits), limits.max_expanded_gb)) as chunks:
                for chunk in chunks:
                    draft.write(chunk)
        except BadCompression as error:
            problem = str(error)
        return _index_rows(reader(draft.descriptor), draft.size, self.main_field, copy=True, problem=problem)

    def read(
        self, read_at: ReadAt, rows: list[bytes], file: File, wanted: Wanted, options: ReadOptions
    ) -> list[Sample | BadSample]:
        return _read_samples(read_at, rows, str(file.location), wanted, options.limits)

    def expanded_bytes(self, file: File) -> int:
        return file.size or 0

    def contents(self, summaries: Mapping[File, Summary]) -> Contents:
        field_sets = dict.fromkeys(tuple(names) for summary in summaries.values() for names in summary.field_sets)
        tables = [name for summary in summaries.values() for name in summary.tables]
        folder_paths = frozenset(folder for summary in summaries.values() for folder in summary.folders)
        return Contents(list(field_sets), folder_paths=folder_paths, tables=tables[:3])

    def stream(self, shards: Sequence[File], options: ReadOptions) -> _TarStream:
        return _TarStream(shards, options)


def _index_rows(read_at: ReadAt, size: int, main_field: str | None, *, copy: bool, problem: str | None = None) -> Rows:
    """Index a tar. For a `copy` in our cache the data is hashed too, since nothing else would show damage to it."""
    contents = with_inner_tars(walk(read_at, size), read_at)
    contents.problem = problem or contents.problem
    groups, problem = group_members(contents, main_field)
    for key, members in groups:
        for field, (_, offset, length, check) in members.items():
            hashed = copy and offset > 0 and length <= _MOST_HASHED_BYTES
            digest = xxhash.xxh3_64_intdigest(read_at(length, offset)) if hashed else 0
            key += b"\0%b\0%d\0%d\0%d\0%d" % (field, offset, length, check, digest)
        yield key
    distinct = list(dict.fromkeys(tuple(members) for _, members in groups))[:_MOST_FIELD_SETS]
    field_sets = [[as_text(field) for field in fields] for fields in distinct]
    folders: list[str] = []
    if not any(map(has_metadata, field_sets)):
        folders = sorted(map(as_text, {key.rpartition(b"/")[0] for key, _ in groups}))
    content = xxhash.xxh3_128_hexdigest(array("I", [member[3] for member in contents.members]).tobytes())
    tables = _rival_tables(contents.members, folders, read_at) if any(folders) else []
    return vars(Summary(len(groups), size, content, field_sets, folders, problem, tables))


def _rival_tables(members: Sequence[Member], folders: Sequence[str], read_at: ReadAt) -> list[str]:
    names = {name for folder in folders for name in path_parts(folder)}
    tables = (member for member in members if suffix(as_text(member[0])) in TABLE_SUFFIXES and member[1] >= 0)
    return [
        as_text(name)
        for name, offset, size, _ in islice(tables, _MOST_TABLES)
        if relabels(io.BytesIO(read_at(size, offset)), as_text(name), names)
    ]


# Where a field's wanted bytes lie, and how to check them: their offset and size, the field, its header's CRC, and
# the data's hash or else 0. It is a plain tuple because one is made for every field of every sample.
_Place = tuple[int, int, str, int, int]


def _read_samples(
    read_at: ReadAt, rows: Iterable[bytes], origin: str, wanted: Wanted, limits: Limits
) -> list[Sample | BadSample]:
    samples: list[Sample | BadSample] = []
    for row in rows:
        key, *parts = as_text(row).split("\0")
        try:
            fields = dict.fromkeys(parts[::5], b"")
            for run in _runs(_wanted_places(parts, wanted, limits)):
                _read_run(read_at, run, fields)
            samples.append(Sample(origin, key, fields))
        except SampleError as error:
            samples.append(BadSample(origin, key, str(error)))
    return samples


def _wanted_places(parts: list[str], wanted: Wanted, limits: Limits) -> list[_Place]:
    places = []
    for at in range(0, len(parts), 5):
        field = parts[at]
        if most_bytes := wanted(field):
            offset, size, header_crc, data_hash = map(int, parts[at + 1 : at + 5])
            if offset < 0:
                raise SampleError(f"has a link for {field!r} that leads out of the shard")
            limits.check_member(field, size)
            is_whole = size <= most_bytes
            places.append((offset, size if is_whole else most_bytes, field, header_crc, data_hash if is_whole else 0))
    return sorted(places)


def _runs(places: list[_Place]) -> list[list[_Place]]:
    """Group the members that lie close enough to take in one read."""
    runs: list[list[_Place]] = []
    end = -_MOST_SKIPPED_BYTES
    for place in places:
        offset, size = place[:2]
        if not end <= offset < end + _MOST_SKIPPED_BYTES:
            runs.append([])
        runs[-1].append(place)
        end = offset + size
    return runs


def _read_run(read_at: ReadAt, run: list[_Place], fields: dict[str, bytes]) -> None:
    first_offset, (last_offset, last_size) = run[0][0], run[-1][:2]
    start = first_offset - BLOCK
    content = _read_all(read_at, last_offset + last_size - start, start)
    for offset, size, field, header_crc, data_hash in run:
        at = offset - start
        data = content[at : at + size]
        if crc32(content[at - BLOCK : at]) != header_crc or (data_hash and xxhash.xxh3_64_intdigest(data) != data_hash):
            raise Stale
        fields[field] = data


def _read_all(read_at: ReadAt, size: int, offset: int) -> bytes:
    data = read_at(size, offset)
    while len(data) < size:  # one call returns at most 2 GiB
        if not (more := read_at(size - len(data), offset + len(data))):
            raise Stale
        data += more
    return data


class _Forwards:
    """Reads a stream like a file, at offsets that never fall."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._buffer = bytearray()
        self._start = 0  # the offset of the buffer's first byte

    def read_at(self, size: int, offset: int) -> bytes:
        self._drop_before(offset)
        while self._start + len(self._buffer) < offset + size:
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            self._buffer += chunk
            self._drop_before(offset)
        return bytes(self._buffer[:size])

    def _drop_before(self, offset: int) -> None:
        dropped = min(offset - self._start, len(self._buffer))
        del self._buffer[:dropped]
        self._start += dropped


@dataclass
class _Window:
    """Neighbouring members with their data. A sample's members must lie within one window."""

    listing: Members = dataclasses.field(default_factory=Members)
    data: dict[int, bytes | SampleError] = dataclasses.field(default_factory=dict)  # by offset
    size: int = 0
    visible: int = 0  # members outside hidden folders
    last_key: bytes = b""

    @property
    def is_full(self) -> bool:
        return self.visible >= _WINDOW_MEMBERS or self.size >= _WINDOW_BYTES


@dataclass(frozen=True)
class _TarStream:
    shards: Sequence[File]
    options: ReadOptions

    def read(self, shard: int, wanted: Wanted) -> Generator[Sample | BadSample, None, None]:
        file = self.shards[shard]
        origin = str(file.location)
        with closing(self._windows(file, wanted)) as windows:
            for window in windows:
                groups, problem = group_members(window.listing, self.options.main_field)
                if problem and self.options.on_bad_shard == "raise":
                    raise bad_shard(file, problem)
                for group in groups:
                    yield self._sample(origin, group, window, wanted)
                if problem:
                    yield BadSample(origin, "(the rest)", f"may be lost: the shard {problem}")

    def _sample(self, origin: str, group: Group, window: _Window, wanted: Wanted) -> Sample | BadSample:
        key, members = group
        fields = {}
        for name, (_, offset, _, _) in members.items():
            if offset < 0 and wanted(as_text(name)):
                return BadSample(origin, as_text(key), "has a link, which cannot be followed while streaming")
            data = window.data.get(offset, b"")
            if isinstance(data, SampleError):
                return BadSample(origin, as_text(key), str(data))
            fields[as_text(name)] = data
        return Sample(origin, as_text(key), fields)

    def _windows(self, file: File, wanted: Wanted) -> Generator[_Window, None, None]:
        limits = self.options.limits
        window, has_visible = _Window(), False
        try:
            with closing(expanded(download(file, limits), limits.max_expanded_gb)) as chunks:
                read_at = _Forwards(chunks).read_at
                for member in read_members(read_at, ALL_BYTES, []):
                    is_visible = key_and_field(member[0]) is not None
                    has_visible |= is_visible
                    parts = key_and_field(member[0], in_hidden_folders=not has_visible)
                    if parts is None:
                        continue
                    if window.is_full and parts[0] != window.last_key:
                        yield window
                        window = _Window()
                    data = self._data(member, as_text(parts[1]), read_at, wanted)
                    window.listing.members.append(member)
                    window.data[member[1]] = data
                    window.size += len(data) if isinstance(data, bytes) else 0
                    window.visible += is_visible
                    window.last_key = parts[0]
        except BadTar as error:
            window.listing.problem, window.listing.cut_member = str(error), error.cut_member
        except BadCompression as error:
            window.listing.problem = str(error)
        yield window

    def _data(self, member: Member, field: str, read_at: ReadAt, wanted: Wanted) -> bytes | SampleError:
        name, offset, size, _ = member
        # Grouping may yet find that the field's name begins at the last dot.
        if offset < 0 or not (wanted(field) or wanted(field.rpartition(".")[2])):
            return b""
        try:
            self.options.limits.check_member(as_text(name), size)
        except SampleError as error:
            return error
        data = read_at(size, offset)
        if len(data) < size:
            raise ends_inside(name)
        return data
