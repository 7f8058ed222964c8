"""A file, URL or command as one stream of bytes that survives a failing network."""

from __future__ import annotations

import io
from collections.abc import Generator
from contextlib import closing
from typing import Any

from wdsmodule.errors import DataError, ShardError, warn
from wdsmodule.sample import Limits
from wdsmodule.storage.listing import File, described, filesystem, http_version
from wdsmodule.storage.location import Location
from wdsmodule.storage.retry import Retries, Unreachable

Chunks = Generator[bytes, None, None]

_CHUNK_BYTES = 1 << 20
_RANGE_BYTES = 32 << 20  # per request through fsspec
_SIDECAR_BYTES = 256 << 20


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


def download(file: File, limits: Limits) -> Chunks:
    """Yield the bytes of `file`, each once, and never those of another version."""
    if file.location.kind == "local":
        yield from _local(file.location)
    elif file.location.kind == "pipe":
        yield from _piped(file.location)
    else:
        yield from _resumed(file, limits)


def read_sidecar(location: Location, limits: Limits, loss: str | None = None) -> bytes | None:
    """Return a small file's content, or None if it cannot be had. A failing server gets a warning of the `loss`."""
    content = bytearray()
    impatient = Limits(timeout_s=limits.timeout_s, retries=min(limits.retries, 2))
    try:
        with closing(download(File(location, None, ""), impatient)) as chunks:
            for chunk in chunks:
                content += chunk
                if len(content) > _SIDECAR_BYTES:
                    return None
    except DataError as error:
        if loss and isinstance(error, Unreachable):
            warn(f"{error} If that file exists, this run lacks {loss}.")
        return None
    return bytes(content)


def _local(location: Location) -> Chunks:
    try:
        with open(location.url, "rb") as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")
    except OSError as error:
        raise ShardError(f"{location} cannot be read: {error.strerror}. Check the file.") from None


def _piped(location: Location) -> Chunks:
    from webdataset.gopen import gopen_pipe

    pipe = gopen_pipe(location.url, "rb")
    pipe.ignore_errors = True  # its own error quotes the command, secrets included
    try:
        yield from iter(lambda: pipe.stream.read1(_CHUNK_BYTES), b"")
    except GeneratorExit:
        pipe.proc.terminate()
        raise
    finally:
        pipe.close()
    if pipe.status:
        raise ShardError(f"{location} ended with status {pipe.status}. Run the command by hand to see why.")


def _resumed(file: File, limits: Limits) -> Chunks:
    done = 0
    attempt: Chunks | None = None

    def advance() -> bytes:
        nonlocal attempt
        attempt = attempt or (_http if file.location.kind == "http" else _fsspec)(file, done, limits)
        try:
            chunk = next(attempt, b"")
            if not chunk and done < (file.size or 0):
                raise ConnectionError(f"the body ended after {done:,} of {file.size:,} bytes")
        except Exception:
            attempt = None
            raise
        return chunk

    retries = Retries(file.location, limits.retries)
    try:
        while chunk := retries.call(advance):
            done += len(chunk)
            if file.size is not None and done > file.size:
                raise _changed(file)
            yield chunk
            if done == file.size:
                break
    finally:
        if attempt is not None:
            attempt.close()


def _changed(file: File) -> ShardError:
    return ShardError(f"{file.location} has changed since this run began. Restore it, or start the run again.")


def _http(file: File, start: int, limits: Limits) -> Chunks:
    import requests

    headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})}
    with requests.get(file.location.url, headers=headers, timeout=limits.timeout_s, stream=True) as response:
        response.raise_for_status()
        if file.version and http_version(response.headers) not in ("", file.version):
            raise _changed(file)
        position = 0  # a server that ignores ranges begins again
        if response.status_code == 206:
            position = int(response.headers["Content-Range"].split()[1].partition("-")[0])
        if position > start:
            raise ConnectionError(f"asked for byte {start} and got byte {position}")
        while chunk := response.raw.read1(_CHUNK_BYTES):
            if position + len(chunk) > start:
                yield chunk[max(0, start - position) :]
            position += len(chunk)


def _fsspec(file: File, start: int, limits: Limits) -> Chunks:
    fs, path = filesystem(file.location)
    fs.invalidate_cache(path)
    with fs.open(path, "rb", cache_type="none") as stream:
        now = described(file.location, getattr(stream, "details", None) or fs.info(path))
        if file.size is not None and (now.size != file.size or (now.version and now.version != file.version)):
            raise _changed(file)
        size = now.size or 0
        while start < size:
            stream.seek(start)
            wanted = min(_RANGE_BYTES, size - start)
            chunk = stream.read(wanted)
            if len(chunk) == size:  # the whole file, perhaps because the server ignores ranges
                chunk = chunk[start:]
            elif len(chunk) != wanted:
                raise ConnectionError(f"asked for {wanted:,} bytes and got {len(chunk):,}")
            start += len(chunk)
            yield chunk
