"""Compression, judged by content and bounded in what it may expand to."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator
from typing import Any

from wdsmodule.sample import GIB

Chunks = Generator[bytes, None, None]

HEAD_BYTES = 512
_CHUNK_BYTES = 1 << 20
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


class ChunkReader(io.RawIOBase):
    """Lets code that wants a file read from a generator."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._chunks.close()
        super().close()


class BadCompression(Exception):
    """The message completes a sentence that begins with the shard's name."""


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_OPENERS))


def expanded(chunks: Chunks, limit_gb: float) -> Chunks:
    """Yield the content of `chunks`, decompressed if need be."""
    head = b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, b"")):
        head += chunk

    def whole() -> Chunks:
        yield head
        yield from chunks

    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
    try:
        if opener is None:
            yield from whole()
            return
        total = 0
        with opener(io.BufferedReader(ChunkReader(whole()))) as stream:
            while chunk := stream.read1(_CHUNK_BYTES):
                if (total := total + len(chunk)) > limit_gb * GIB:
                    raise BadCompression(f"expands to over {limit_gb:g} GiB; raise limits.max_expanded_gb if it should")
                yield chunk
    except EOFError:
        raise BadCompression("is truncated: its compressed data ends early") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise BadCompression(f"is damaged: its compressed data does not decode ({error})") from None
    finally:
        chunks.close()
