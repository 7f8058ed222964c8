"""Cropped uint8 pixels on local disk, so that a fixed crop is decoded once.

A slot holds a checksum over the encoded image, the crop's settings and the pixels. Stale, half-written and
damaged slots all fail it and are simply decoded again, so writers need no lock and a kill does no harm.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.storage.bounded import BoundedStore, Draft, NoRoom, Spare
from wdsmodule.storage.cache import digest_of

_VERSION = 1
_CHUNK_BYTES = 64 << 20
_HEADER = struct.Struct("<16s4q")  # the checksum; the original height and width; the crop's top and left

Geometry = tuple[int, int, int, int]
Cropped = tuple[NDArray[np.uint8], Geometry]  # channels first


class DecodedCache:
    def __init__(self, store: BoundedStore, data: str, settings: str, samples: int, most_values: int) -> None:
        self._store = store
        self._key = digest_of("decoded", _VERSION, data, settings, most_values)
        self._samples = samples
        self._slot_bytes = _HEADER.size + most_values
        self._slots = max(1, min(_CHUNK_BYTES, store.limit // 16) // self._slot_bytes)
        # A set that does not fit keeps the part that does: under a shuffle, evicting it would never give a hit.
        self._spare = Spare(used_since=time.time() - 1)
        self._full = False

    def get(self, number: int, encoded: bytes, shape: tuple[int, int], crop: Callable[[], Cropped]) -> Cropped:
        chunk, slot = divmod(number, self._slots)
        name, offset = f"{self._key[:20]}{chunk:012x}", slot * self._slot_bytes
        source = xxhash.xxh3_128(encoded)
        source.update(f"{self._key}{shape}".encode())

        def checksum(body: bytes | memoryview) -> bytes:
            digest = source.copy()
            digest.update(body)
            return digest.digest()

        size = _HEADER.size + 3 * shape[0] * shape[1]
        with suppress(OSError), self._store.open(name) as descriptor:
            stored = b"" if descriptor is None else os.pread(descriptor, size, offset)
            if len(stored) == size and stored[:16] == checksum(memoryview(stored)[16:]):
                pixels = np.frombuffer(stored, np.uint8, offset=_HEADER.size).reshape(3, *shape)
                return pixels, _HEADER.unpack_from(stored)[1:]
        pixels, geometry = crop()
        body = _HEADER.pack(b"", *geometry)[16:] + (pixels := np.ascontiguousarray(pixels)).tobytes()
        try:
            if not self._full:
                self._create(name, min(self._slots, self._samples - chunk * self._slots) * self._slot_bytes)
            with self._store.open(name, os.O_RDWR) as descriptor:
                if descriptor is not None:
                    os.pwrite(descriptor, checksum(body) + body, offset)
        except (NoRoom, OSError):
            self._full = True
        return pixels, geometry

    def _create(self, name: str, size: int) -> None:
        def leave_empty(draft: Draft) -> None:
            draft.size = size

        self._store.try_fill(name, size, leave_empty, self._spare)
