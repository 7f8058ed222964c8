"""A file's schema and number of rows, read by range and cached."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from wdsmodule.errors import DataError, reraise_if_foreign
from wdsmodule.formats.arrow.columns import Columns, import_pyarrow
from wdsmodule.formats.arrow.messages import CONTINUATION, Header
from wdsmodule.formats.names import suffix
from wdsmodule.formats.shards.container import NotInPlace
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Limits
from wdsmodule.storage.bounded import NoRoom
from wdsmodule.storage.fetch import download_range
from wdsmodule.storage.location import File
from wdsmodule.storage.service import Access

_FOOTER_VERSION = 2
_TAIL_BYTES = 1 << 16
_MOST_METADATA_BYTES = 256 << 20
PARQUET_MAGIC, ARROW_FILE_MAGIC = b"PAR1", b"ARROW1\0\0"
_HEADER_BYTES = 1 << 12


class BadFile(Exception):
    """The message completes a sentence that begins with the file's name."""


@dataclass(frozen=True)
class Footer:
    columns: Columns
    rows: int
    digest: str | None  # None if the rows were inferred from those of other files
    content_bytes: int  # once it is expanded
    is_compressed: bool  # in the columns that hold files


@contextmanager
def damage_named() -> Iterator[None]:
    try:
        yield
    except (DataError, BadFile, NotInPlace, NoRoom):
        raise
    except Exception as error:  # pyarrow raises OSError, ValueError and several of its own
        reraise_if_foreign(error)
        if getattr(error, "errno", None):
            raise
        raise BadFile(f"is truncated or damaged ({str(error).strip():.200})") from None


def footer_of(file: File, access: Access) -> Footer:
    """Raise BadFile if the file has none."""

    def ask() -> dict[str, Any]:
        pyarrow = import_pyarrow(file.location)
        if not file.size:
            raise BadFile("is empty, or its server does not say its size")
        with damage_named():
            read = _parquet_footer if is_parquet(file) else _arrow_footer
            return asdict(read(pyarrow, file, access.limits))

    key = digest_of("footer", _FOOTER_VERSION, file.identity)
    about = access.cache.for_good(key, ask) if file.version else ask()
    return Footer(**{**about, "columns": Columns(**about["columns"])})


def is_parquet(file: File) -> bool:
    return suffix(file.location.name) == "parquet"


def parquet_metadata(pyarrow: Any, file: File, limits: Limits) -> tuple[Any, bytes]:
    size = file.size or 0
    tail = download_range(file, max(0, size - _TAIL_BYTES), size, limits)
    if not tail.endswith(PARQUET_MAGIC):
        if tail.startswith(b"version https://git-lfs"):
            raise BadFile("is a Git LFS pointer, which `git lfs pull` replaces with the file")
        raise BadFile("is truncated or no Parquet file: it does not end with a footer")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(size, _MOST_METADATA_BYTES):
        raise BadFile("is damaged: its footer is longer than the file")
    footer = tail[-length:] if length <= len(tail) else download_range(file, size - length, size, limits)
    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(PARQUET_MAGIC + footer)), footer


def chunks_of(group: Any) -> list[Any]:
    return [group.column(number) for number in range(group.num_columns)]


def _parquet_footer(pyarrow: Any, file: File, limits: Limits) -> Footer:
    metadata, footer = parquet_metadata(pyarrow, file, limits)
    columns = Columns.of(metadata.schema.to_arrow_schema())
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    of_files = {*(f"{name}.bytes" for name in columns.images), *columns.binaries}
    chunks = [chunk for group in groups for chunk in chunks_of(group) if chunk.path_in_schema in of_files]
    return Footer(
        columns,
        rows=sum(group.num_rows for group in groups),
        digest=xxhash.xxh3_128_hexdigest(footer),
        content_bytes=sum(group.total_byte_size for group in groups),
        is_compressed=any(chunk.compression != "UNCOMPRESSED" for chunk in chunks),
    )


def _arrow_footer(pyarrow: Any, file: File, limits: Limits) -> Footer:
    """A stream has no footer, so this hops from the header of each message to the next."""
    size = file.size or 0
    held_from, held = 0, b""

    def read(start: int, length: int) -> bytes:
        nonlocal held_from, held
        if start + length > size or not 0 <= length <= _MOST_METADATA_BYTES:
            raise BadFile(f"is truncated or damaged: it ends inside the message at byte {start:,}")
        if start + length > held_from + len(held):  # one request gives a message's prefix and header
            held_from, held = start, download_range(file, start, min(size, start + max(length, _HEADER_BYTES)), limits)
        return held[start - held_from :][:length]

    is_stream = read(0, 8) != ARROW_FILE_MAGIC
    at = 0 if is_stream else len(ARROW_FILE_MAGIC)
    schema, rows, digest = None, 0, xxhash.xxh3_128()
    while not (is_stream and at == size):  # a stream need not have its end marker
        prefix = read(at, 8)
        if not prefix.startswith(CONTINUATION):
            raise BadFile(f"is damaged or no Arrow file: there is no message at byte {at:,}")
        header = read(at + 8, int.from_bytes(prefix[4:], "little"))
        if not header and schema is not None:
            break
        digest.update(header)
        schema = schema or pyarrow.ipc.read_schema(pyarrow.py_buffer(prefix + header))
        message = Header(header)
        rows += message.rows
        at += 8 + len(header) + message.body_bytes
    return Footer(Columns.of(schema), rows, digest.hexdigest(), size, is_compressed=False)
