"""The record batches of a file, from one pass over its bytes."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterator
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

from wdsmodule.formats.arrow.columns import import_pyarrow
from wdsmodule.formats.arrow.footers import (
    ARROW_FILE_MAGIC,
    BadFile,
    chunks_of,
    damage_named,
    is_parquet,
    parquet_metadata,
)
from wdsmodule.formats.arrow.messages import CONTINUATION, Header
from wdsmodule.sample import GIB, Limits
from wdsmodule.storage.compression import ChunkReader, Chunks
from wdsmodule.storage.fetch import download, download_range
from wdsmodule.storage.location import File
from wdsmodule.storage.records import ReadAt
from wdsmodule.storage.service import Access

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 32 << 20  # of expanded rows, and of a remote row group that stays in memory
_BUFFER_BYTES = 1 << 20  # of each column


class _Ranges(io.RawIOBase):
    """A whole file to pyarrow, of which `read_at` has to give only the row group at hand."""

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
    """Raise BadFile at the first thing that is wrong."""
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
    """Refuse what pyarrow could only expand at once."""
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
            if file.location.kind != "local":  # its columns are read side by side, which a download cannot be
                for start in range(position, end, _BUFFER_BYTES):
                    spool.write(stream.read(min(_BUFFER_BYTES, end - start)))
                ranges.read_at = partial(_read_spooled, spool, position)
            yield from parquet.iter_batches(_rows_at_once(row_bytes), row_groups=[number], use_threads=False)
        position = end


def _read_spooled(spool: Any, start: int, size: int, offset: int) -> bytes:
    spool.seek(offset - start)
    return spool.read(size)


def _most_value_bytes(chunk: Any, rows: int) -> int:
    """Estimate them. Every row may repeat one value that fills the whole dictionary."""
    stored_dictionary = chunk.data_page_offset - _start(chunk)
    dictionary = stored_dictionary * chunk.total_uncompressed_size // max(1, chunk.total_compressed_size)
    return max(chunk.total_uncompressed_size // rows, dictionary)


def _start(chunk: Any) -> int:
    return min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
