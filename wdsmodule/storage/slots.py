"""A slot on local disk for each of a data set's samples, shared by a node's ranks and by later runs.

A slot begins with a checksum over its content and the bytes that it was derived from. Stale, half-written and damaged
slots all fail it and count as empty, so writers need no lock and a kill does no harm.
"""

from __future__ import annotations

import os
import struct
import time
from contextlib import suppress

import xxhash

from wdsmodule.errors import reraise_if_foreign
from wdsmodule.hashing import digest_of
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.storage.eviction import NoRoom, Protected
from wdsmodule.storage.open_files import OpenFile

_HEAD = struct.Struct("<QQ")  # the checksum, and the length of the content
HEAD_BYTES = _HEAD.size
_FILE_BYTES = 64 << 20
_TOUCH_EVERY_S = 600


class Slots:
    """`protected` is what a new file of slots must not push out. With None, no file is created."""

    def __init__(
        self, store: BoundedStore, key: str, suffix: str, *, count: int, most_bytes: int, protected: Protected | None
    ) -> None:
        self._store = store
        self._suffix = suffix
        self._count = count
        self._slot_bytes = HEAD_BYTES + most_bytes
        self._per_file = max(1, min(_FILE_BYTES, store.limit // 16) // self._slot_bytes)
        self._key = digest_of(key, self._slot_bytes, self._per_file)
        self._protected = protected
        self._touched_at: dict[int, float] = {}
        self._absent: set[int] = set()  # files that are tried again only when they are due to be touched
        self.is_writable = True  # until the disk proves full or read-only

    def read(self, number: int, source_hash: int) -> memoryview | None:
        """Return the content that was stored for the bytes whose hash is `source_hash`."""
        file, offset = self._place(number)
        try:
            slot = b"" if file is None else file.read_at(self._slot_bytes, offset)
        except OSError as error:
            reraise_if_foreign(error)
            return None
        if len(slot) < HEAD_BYTES:
            return None
        checksum, length = _HEAD.unpack_from(slot)
        content = memoryview(slot)[HEAD_BYTES:][:length]
        return content if checksum == xxhash.xxh3_64_intdigest(content, source_hash) else None

    def write(self, number: int, source_hash: int, content: bytes) -> None:
        file, offset = self._place(number)
        if file is None or not self.is_writable:
            return
        head = _HEAD.pack(xxhash.xxh3_64_intdigest(content, source_hash), len(content))
        try:
            os.pwrite(file.descriptor, head + content, offset)
        except OSError as error:
            reraise_if_foreign(error)
            self.is_writable = False

    def _place(self, number: int) -> tuple[OpenFile | None, int]:
        file_number, slot = divmod(number, self._per_file)
        return self._file(file_number), slot * self._slot_bytes

    def _file(self, number: int) -> OpenFile | None:
        name = f"{self._key[:20]}{number:012x}{self._suffix}"
        now = time.time()
        if now - self._touched_at.get(number, 0) > _TOUCH_EVERY_S:
            self._touched_at[number] = now
            self._absent.discard(number)
            if not self._store.touch(name) and self._protected is not None:
                slots = min(self._per_file, self._count - number * self._per_file)
                with suppress(NoRoom, OSError):
                    self._store.create_empty(name, slots * self._slot_bytes, self._protected)
        file = None if number in self._absent else self._store.unguarded(name)
        if file is None:
            self._absent.add(number)
        return file
