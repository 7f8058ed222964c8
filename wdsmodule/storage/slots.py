"""A slot on local disk for each of a data set's samples, shared by a node's ranks and by later runs.

A slot begins with a checksum over its content and the bytes that it was derived from. Stale, half-written and damaged
slots all fail it and count as empty, so writers need no lock and a kill does no harm.
"""

from __future__ import annotations

import os
import shutil
import struct
import time
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from wdsmodule.errors import reraise_if_foreign
from wdsmodule.hashing import digest_of
from wdsmodule.sample import GIB
from wdsmodule.storage.bounded import BoundedStore, NoRoom, Protected
from wdsmodule.storage.open_files import OpenFile

_HEAD = struct.Struct("<QQ")  # the checksum, and the length of the content
HEAD_BYTES = _HEAD.size
_FILE_BYTES = 64 << 20
_TOUCH_EVERY_S = 600
_LEFT_FREE_BYTES, _LEFT_FREE_SHARE = 10 * GIB, 0.2  # the lesser stays free, as checkpoints may share the disk
_WRITERS_AT_ONCE = 128  # this many may each use up their allowance before they check the disk again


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
        self._open: WeakValueDictionary[int, OpenFile] = WeakValueDictionary()  # while the pool keeps them
        self._most_files = store.limit // (self._per_file * self._slot_bytes)  # later slots could never be kept
        self._no_room_at = 0.0
        self._allowance = 0  # the bytes that may be written before the free space is checked again
        self._is_writable = True  # until the disk proves full or read-only
        self.note: str | None = None  # something to tell the user once

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=WeakValueDictionary())

    def takes(self, number: int) -> bool:
        """Say whether content for a slot would be kept, and so is worth making."""
        if self._is_writable and self._allowance <= 0:
            self._renew_allowance()
        return self._is_writable and self._place(number)[0] is not None

    def _renew_allowance(self) -> None:
        try:
            disk = shutil.disk_usage(self._store.directory)
        except OSError:  # the directory is made with the first file
            return
        spare = disk.free - min(_LEFT_FREE_BYTES, _LEFT_FREE_SHARE * disk.total)
        self._allowance = int(min(spare / _WRITERS_AT_ONCE, _FILE_BYTES))
        if spare < self._slot_bytes:
            self._is_writable = False
            self.note = (
                f"The disk of the cache {self._store.directory.parent} is nearly full, so no more entry points or "
                "decoded pixels are kept, and loading stays slower. Free some space, or set cache_dir to another disk."
            )

    def read(self, number: int, source_hash: int) -> memoryview | None:
        """Return the content that was stored for the bytes whose hash is `source_hash`."""
        file_number, place = divmod(number, self._per_file)
        # An evicted file reads as empty, so only a write has to check that an open file is still there.
        is_due = time.time() - self._touched_at.get(file_number, 0) > _TOUCH_EVERY_S
        file = (None if is_due else self._open.get(file_number)) or self._file(file_number)
        try:
            slot = b"" if file is None else file.read_at(self._slot_bytes, place * self._slot_bytes)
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
        if file is None or HEAD_BYTES + len(content) > self._slot_bytes or not self.takes(number):
            return
        self._allowance -= self._slot_bytes
        head = _HEAD.pack(xxhash.xxh3_64_intdigest(content, source_hash), len(content))
        try:
            os.pwrite(file.descriptor, head + content, offset)
        except OSError as error:
            reraise_if_foreign(error)
            self._is_writable = False

    def _place(self, number: int) -> tuple[OpenFile | None, int]:
        file_number, slot = divmod(number, self._per_file)
        return self._file(file_number), slot * self._slot_bytes

    def _file(self, number: int) -> OpenFile | None:
        if number >= self._most_files:
            return None
        name = f"{self._key[:20]}{number:012x}{self._suffix}"
        now = time.time()
        if now - self._touched_at.get(number, 0) > _TOUCH_EVERY_S:
            self._touched_at[number] = now
            self._absent.discard(number)
            if not self._store.touch(name) and now - self._no_room_at > _TOUCH_EVERY_S:
                self._create(name, min(self._per_file, self._count - number * self._per_file))
        file = None if number in self._absent else self._store.unguarded(name)
        if file is None:
            self._absent.add(number)
        else:
            self._open[number] = file
        return file

    def _create(self, name: str, slots: int) -> None:
        try:
            if self._protected is not None:
                self._store.create_empty(name, slots * self._slot_bytes, self._protected)
        except (NoRoom, OSError):
            self._no_room_at = time.time()  # each try takes the cache's lock, and the next file would fare no better
