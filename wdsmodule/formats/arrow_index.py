"""Parquet and Arrow files as a kind of shard.

pyarrow decodes a whole row group to give one row. So each file is passed over once, and its index then has every
image's offset: in the file itself if the bytes lie there as they are, and else in a plain copy in the cache.
A record is a line of JSON with the key and those offsets, followed by the row's other columns as JSON.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from tempfile import SpooledTemporaryFile
from typing import Any
from urllib.parse import unquote

import numpy as np
import xxhash

from wdsmodule.errors import SampleError
from wdsmodule.forking import cached_property
from wdsmodule.formats.arrow_footer import (
    ARROW_FILE_MAGIC,
    CONTINUATION,
    BadFile,
    Columns,
    Footer,
    Header,
    chunks_of,
    damage_named,
    footer_of,
    import_pyarrow,
    is_parquet,
    parquet_metadata,
)
from wdsmodule.formats.shard import NotInPlace, Stale, Summary
from wdsmodule.formats.source import Contents, ReadOptions, Wanted
from wdsmodule.formats.volume import read_file
from wdsmodule.hashing import key_of
from wdsmodule.sample import GIB, BadSample, Limits, Sample
from wdsmodule.storage.bounded import Draft
from wdsmodule.storage.compression import ChunkReader, Chunks
from wdsmodule.storage.fetch import download, download_range
from wdsmodule.storage.location import File, Location, local_path
from wdsmodule.storage.records import ReadAt, Rows, gathered_rows
from wdsmodule.storage.service import Access

_PlaceValue = Callable[[str, bytes], int]  # gives the offset of a column's next value

_KEY_COLUMN = "__key__"
_FIRST_STRIDE_BYTES, _MOST_STRIDE_BYTES = 1 << 10, 1 << 23
_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 32 << 20  # limits a batch of expanded rows, and a remote row group that stays in memory
_BUFFER_BYTES = 1 << 20  # for each column


@dataclass(frozen=True)
class ArrowContainer:
    kind: str
    footers: Mapping[File, Footer] = field(compare=False)  # files that cannot be read are left out
    columns: Columns
    main_field: str | None = field(compare=False)  # a row is a sample whichever column is read, so one copy serves

    @cached_property
    def key(self) -> str:
        return key_of(self)

    def is_never_in_place(self, file: File) -> bool:
        return bool(self.columns.arrays) or (file in self.footers and self.footers[file].is_compressed)

    def expanded_bytes(self, file: File) -> int:
        return self.footers[file].content_bytes if file in self.footers else 0

    def contents(self, summaries: Mapping[File, Summary]) -> Contents:
        return Contents([self.columns.fields], main_field=self.main_field)

    def stream(self, shards: Sequence[File], options: ReadOptions) -> None:
        return None

    def index_in_place(self, file: File, read_at: ReadAt, options: ReadOptions) -> Rows:
        if file not in self.footers or self.is_never_in_place(file):
            raise NotInPlace
        return (yield from self._rows(file, options, _Finder(read_at).place))

    def copy(self, file: File, draft: Draft, options: ReadOptions) -> Rows:
        def append(column: str, data: bytes) -> int:
            draft.write(data)
            return draft.size - len(data)

        return gathered_rows(self._rows(file, options, append))

    def _rows(self, file: File, options: ReadOptions, place: _PlaceValue) -> Rows:
        count, problem, content_bytes = 0, None, 0
        digest, stem = xxhash.xxh3_128(), file.location.name.rpartition(".")[0]
        is_written = self.columns.arrays and not self.columns.images and "key" in self.columns.others  # by SampleWriter
        key_column = "key" if is_written else _KEY_COLUMN
        encode = json.JSONEncoder(default=str, separators=(",", ":")).encode
        try:
            if file not in self.footers:
                footer_of(file, options.access)  # raises a BadFile that says what is wrong
            columns = self.columns
            with closing(record_batches(file, options.access)) as batches:
                for row in (row for batch in batches for row in _as_rows(batch, columns)):
                    places: dict[str, Any] = {}
                    for column, data in _take_files(row, columns):
                        if isinstance(data, bytes):
                            data_hash = xxhash.xxh3_64_intdigest(data)
                            places[columns.field_of(column)] = [place(column, data), len(data), data_hash]
                            content_bytes += len(data)
                            digest.update(b"%d " % data_hash)
                        else:
                            places[columns.field_of(column)] = data
                    values = encode(row).encode()
                    digest.update(values)
                    yield encode([str(row.get(key_column) or f"{stem}/{count}"), places]).encode() + b"\n" + values
                    count += 1
        except BadFile as error:
            problem = str(error)
        return vars(Summary(count, content_bytes, digest.hexdigest(), [self.columns.fields], [], problem))

    def read(
        self, read_at: ReadAt, rows: list[bytes], file: File, wanted: Wanted, options: ReadOptions
    ) -> list[Sample | BadSample]:
        origin = str(file.location)
        partitions = _partitions_of(file.location)
        samples: list[Sample | BadSample] = []
        for row in rows:
            head, _, values = row.partition(b"\n")
            key, places = json.loads(head)
            try:
                fields = {name: _read(read_at, name, where, file, wanted, options) for name, where in places.items()}
                fields["json"] = json.dumps(partitions | json.loads(values)).encode() if partitions else values
                samples.append(Sample(origin, key, fields))
            except SampleError as error:
                samples.append(BadSample(origin, key, str(error)))
        return samples


def _as_rows(batch: Any, columns: Columns) -> list[dict[str, Any]]:
    with damage_named():
        rows = batch.select(
            [*columns.images, *columns.binaries, *columns.nested, *columns.arrays, *columns.others]
        ).to_pylist()
        for column in columns.arrays:
            shape = getattr(batch.schema.field(column).type, "shape", None)  # a tensor's values come flat
            for row in rows:
                row[column] = _as_npy(row[column], columns.lists[column], shape)
        return rows


def _as_npy(values: list[Any] | None, dtype: str, shape: Sequence[int] | None) -> bytes | None:
    """Lists that make no array, such as ragged ones, give empty bytes and so a bad sample."""
    if values is None:
        return None
    buffer = io.BytesIO()
    with suppress(ValueError, TypeError):
        array = np.array(values, dtype)
        np.save(buffer, array if shape is None or None in shape else array.reshape(shape), allow_pickle=False)
    return buffer.getvalue()


def _take_files(row: dict[str, Any], columns: Columns) -> Iterator[tuple[str, bytes | str]]:
    """Take the files out of a row, and yield each with its column.

    An image without bytes gives its path instead, and a null image is left out.
    """
    for column in columns.nested:
        yield from _images_within(row[column], column)
        row[column] = _without_bytes(row[column])
    for column in (*columns.binaries, *columns.arrays):
        if (data := row.pop(column)) is not None:
            yield column, data
    for column in columns.images:
        image = row[column] or {}
        row[column] = {"path": image.get("path")}
        if (data := image.get("bytes") or image.get("path")) is not None:
            yield column, data


def _images_within(value: Any, name: str) -> Iterator[tuple[str, bytes]]:
    """Yield each image in a nested value, named by the path to it, as `images.0` or `views.left`."""
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        yield name, value["bytes"]
    elif isinstance(value, (dict, list)):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _images_within(item, f"{name}.{place}")


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_bytes(item) for name, item in value.items() if not isinstance(item, bytes)}
    return list(map(_without_bytes, value)) if isinstance(value, list) else value


def _partitions_of(location: Location) -> dict[str, str]:
    """Return the columns that Spark and Hive keep only in the names of folders, as in `label=ant`."""
    folders = takewhile(is_partition, reversed(location.path.split("/")[:-1]))
    return {name: unquote(value) for name, _, value in (folder.partition("=") for folder in folders)}


def is_partition(folder: str) -> bool:
    return bool(re.fullmatch(r"\w+=.+", folder))


def _read(read_at: ReadAt, name: str, where: Any, file: File, wanted: Wanted, options: ReadOptions) -> bytes:
    most_bytes = wanted(name)
    if not most_bytes:
        return b""
    if isinstance(where, str):
        if file.location.kind != "local":
            raise SampleError(f"has only the path {where!r} in {name!r}, which remote data cannot follow")
        root = options.file_root or file.location.parent.url
        return read_file(os.path.join(local_path(os.fspath(root)), where), most_bytes, options.limits)
    offset, size, digest = where
    options.limits.check_member(name, size)
    data = read_at(min(size, most_bytes), offset)
    if len(data) < min(size, most_bytes) or (len(data) == size and xxhash.xxh3_64_intdigest(data) != digest):
        raise Stale
    return data


class _Finder:
    """Finds the offsets of values in an uncompressed file. A column's values lie in order, so each search is short."""

    def __init__(self, read_at: ReadAt) -> None:
        self._read_at = read_at  # a memory map would kill the process if the file were cut
        self._ends: dict[str, int] = {}  # where each column's last value ends
        self._seen: dict[bytes, int] = {}  # a dictionary page holds a repeated value once

    def place(self, column: str, data: bytes) -> int:
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._seen:
            offset = self._find(data, self._ends.get(column, 0))
            self._seen[digest], self._ends[column] = offset, offset + len(data)
        return self._seen[digest]

    def _find(self, data: bytes, start: int) -> int:
        stride = _FIRST_STRIDE_BYTES
        while (at := (window := self._read_at(len(data) + stride, start)).find(data)) < 0:
            if len(window) < len(data) + stride:
                raise NotInPlace
            start, stride = start + stride, min(8 * stride, _MOST_STRIDE_BYTES)
        return start + at


class _Ranges(io.RawIOBase):
    """Looks like a whole file to pyarrow, though `read_at` has to serve only the row group that is being read."""

    def __init__(self, size: int, read_at: ReadAt) -> None:
        self._size = size
        self._position = 0
        self.read_at = read_at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(size, self._position)
        self._position += len(data)
        return data


def record_batches(file: File, access: Access) -> Generator[Any, None, None]:
    """Yield a file's rows as validated batches. Raise BadFile at the first thing that is wrong."""
    pyarrow = import_pyarrow(file.location)
    read = _parquet_batches if is_parquet(file) else _arrow_batches
    total = 0
    with damage_named(), io.BufferedReader(ChunkReader(download(file, access.limits))) as stream:
        for batch in read(pyarrow, file, stream, access):
            batch.validate(full=True)  # or wrong offsets could crash the process
            total += batch.nbytes
            _check_growth(total, file, access.limits)
            yield batch


def _check_growth(total: int, file: File, limits: Limits) -> None:
    if total - (file.size or 0) > limits.max_expanded_gb * GIB:
        raise BadFile(f"expands by over {limits.max_expanded_gb:g} GiB; raise limits.max_expanded_gb if it should")


def _check_piece(growth: int, limits: Limits) -> None:
    """Refuse a piece that grows too much, since pyarrow can only expand it all at once."""
    if growth > limits.max_member_gb * GIB:
        raise BadFile(
            f"has a piece that expands by {growth:,} bytes, over the limit of {limits.max_member_gb:g} GiB; raise "
            "limits.max_member_gb if it should"
        )


def _arrow_batches(pyarrow: Any, file: File, stream: Any, access: Access) -> Iterator[Any]:
    if stream.peek(8).startswith(ARROW_FILE_MAGIC):
        stream.read(len(ARROW_FILE_MAGIC))
    checked = io.BufferedReader(ChunkReader(_checked_messages(stream, file, access.limits)))
    for batch in pyarrow.ipc.open_stream(checked, options=pyarrow.ipc.IpcReadOptions(use_threads=False)):
        batch.validate(full=True)
        rows = _rows_at_once(batch.nbytes // max(1, len(batch)))
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _checked_messages(stream: Any, file: File, limits: Limits) -> Chunks:
    def read(length: int) -> bytes:
        data = stream.read(length) if length <= (file.size or 0) else b""
        if len(data) < length:
            raise BadFile("is truncated or damaged: it ends inside a message")
        return data

    total = 0
    while stream.peek(1) and (prefix := read(8)) != CONTINUATION + bytes(4):
        header = read(int.from_bytes(prefix[4:], "little"))
        message = Header(header)
        body = read(message.body_bytes)
        total += (size := message.expanded_bytes(body))
        _check_growth(total, file, limits)
        _check_piece(size - len(body), limits)
        yield from filter(None, (prefix + header, body))


def _rows_at_once(row_bytes: int) -> int:
    return min(max(_BYTES_AT_ONCE // max(1, row_bytes), 1), _ROWS_AT_ONCE)


def _parquet_batches(pyarrow: Any, file: File, stream: Any, access: Access) -> Iterator[Any]:
    limits = access.limits
    metadata, _ = parquet_metadata(pyarrow, file, limits)
    ranges = _Ranges(file.size or 0, lambda size, offset: download_range(file, offset, offset + size, limits))
    options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
    parquet = pyarrow.parquet.ParquetFile(ranges, metadata=metadata, **options)
    position = total = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        total += group.total_byte_size
        _check_growth(total, file, limits)
        if not group.num_rows:
            continue
        chunks = chunks_of(group)
        row_bytes = sum(_most_value_bytes(chunk, group.num_rows) for chunk in chunks)
        _check_piece(row_bytes - sum(chunk.total_compressed_size for chunk in chunks), limits)
        end = max(_start(chunk) + chunk.total_compressed_size for chunk in chunks)
        if not position < end <= (file.size or 0):
            raise BadFile(f"is damaged: row group {number} lies outside the file, or before the last one")
        with SpooledTemporaryFile(_BYTES_AT_ONCE, dir=str(access.cache.bounded.directory)) as spool:
            if file.location.kind != "local":  # pyarrow reads columns side by side, but a download only goes forwards
                for start in range(position, end, _BUFFER_BYTES):
                    spool.write(stream.read(min(_BUFFER_BYTES, end - start)))
                ranges.read_at = partial(_read_spooled, spool, position)
            yield from parquet.iter_batches(_rows_at_once(row_bytes), row_groups=[number], use_threads=False)
        position = end


def _read_spooled(spool: Any, start: int, size: int, offset: int) -> bytes:
    spool.seek(offset - start)
    return spool.read(size)


def _most_value_bytes(chunk: Any, rows: int) -> int:
    """Estimate the size of a column chunk's largest value. Every row may repeat one that fills the dictionary."""
    stored_dictionary = chunk.data_page_offset - _start(chunk)
    dictionary = stored_dictionary * chunk.total_uncompressed_size // max(1, chunk.total_compressed_size)
    return max(chunk.total_uncompressed_size // rows, dictionary)


def _start(chunk: Any) -> int:
    return min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
