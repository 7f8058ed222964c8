"""The record batches of a file, from one pass over its bytes."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterator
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
from wdsmodule.sample import GIB, Limits
from wdsmodule.storage.compression import ChunkReader
from wdsmodule.storage.location import File
from wdsmodule.storage.reaching import download

_ROWS_AT_ONCE = 256


class _Span(io.RawIOBase):
    """Stands for a whole file, of which only one row group's bytes are at hand."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0
        self.start, self.content = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        at = self._position - self.start
        data = self.content[at : at + size] if at >= 0 else b""
        self._position += len(data)
        return data


def record_batches(file: File, limits: Limits) -> Generator[Any, None, None]:
    """Raise BadFile at the first thing that is wrong."""
    pyarrow = import_pyarrow(file.location)
    read = _parquet_batches if is_parquet(file) else _arrow_batches
    total = 0
    with damage_named(), io.BufferedReader(ChunkReader(download(file, limits))) as stream:
        for batch in read(pyarrow, file, stream, limits):
            batch.validate(full=True)  # or wrong offsets could crash the process
            total += batch.nbytes
            _check_growth(total, file, limits)
            yield batch


def _check_growth(total: int, file: File, limits: Limits) -> None:
    if total - (file.size or 0) > limits.max_expanded_gb * GIB:
        raise BadFile(f"expands by over {limits.max_expanded_gb:g} GiB; raise limits.max_expanded_gb if it should")


def _arrow_batches(pyarrow: Any, file: File, stream: Any, limits: Limits) -> Iterator[Any]:
    if stream.peek(8).startswith(ARROW_FILE_MAGIC):
        stream.read(len(ARROW_FILE_MAGIC))
    for batch in pyarrow.ipc.open_stream(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False)):
        batch.validate(full=True)
        yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def _parquet_batches(pyarrow: Any, file: File, stream: Any, limits: Limits) -> Iterator[Any]:
    metadata, _ = parquet_metadata(pyarrow, file, limits)
    span = _Span(file.size or 0)
    parquet = pyarrow.parquet.ParquetFile(span, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
    position = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        _check_growth(group.total_byte_size, file, limits)
        if not group.num_rows:
            continue
        end = max(_start(chunk) + chunk.total_compressed_size for chunk in chunks_of(group))
        if not position < end <= (file.size or 0):
            raise BadFile(f"is damaged: row group {number} lies outside the file, or before the last one")
        span.start, span.content = position, stream.read(end - position)
        position = end
        yield from parquet.iter_batches(_ROWS_AT_ONCE, row_groups=[number], use_threads=False)


def _start(chunk: Any) -> int:
    return min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
