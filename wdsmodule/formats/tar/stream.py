"""Tars read front to back. Their members are grouped by the same code as those of an indexed tar."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from wdsmodule.errors import SampleError
from wdsmodule.formats.shards.container import bad_shard
from wdsmodule.formats.source import ALL_BYTES, ReadOptions, Wanted
from wdsmodule.formats.tar.grouping import Group, as_text, group_members, key_and_field
from wdsmodule.formats.tar.headers import BadTar, Member, Members, ends_inside, read_members
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.compression import BadCompression, Chunks, expanded
from wdsmodule.storage.fetch import download
from wdsmodule.storage.location import File
from wdsmodule.storage.records import ReadAt

_WINDOW_MEMBERS = 256
_WINDOW_BYTES = 32 << 20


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
    """Neighbouring members with their data. A sample's members must lie within one."""

    listing: Members = dataclasses.field(default_factory=Members)
    data: dict[int, bytes | SampleError] = dataclasses.field(default_factory=dict)  # by offset
    size: int = 0
    visible: int = 0  # members outside hidden folders
    last_key: bytes = b""

    @property
    def is_full(self) -> bool:
        return self.visible >= _WINDOW_MEMBERS or self.size >= _WINDOW_BYTES


@dataclass(frozen=True)
class TarStream:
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
