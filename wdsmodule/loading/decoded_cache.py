"""Cropped uint8 pixels on local disk, so that a fixed crop is decoded once.

A slot holds a checksum over the encoded image, the crop's settings and the pixels. Stale, half-written and
damaged slots all fail it and are simply decoded again, so writers need no lock and a kill does no harm.
"""

from __future__ import annotations

import math
import time
from contextlib import suppress

import numpy as np
import xxhash

from wdsmodule.hashing import digest_of
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.storage.eviction import PIXELS, NoRoom, Protected
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.views import View

_VERSION = 2
_CHUNK_BYTES = 64 << 20
_CHECKSUM_BYTES = 16


class DecodedCache:
    """`settings` must name all that decides a sample's pixels, apart from its bytes and their shape."""

    def __init__(self, store: BoundedStore, *, data: str, settings: str, samples: int, most_values: int) -> None:
        self._store = store
        self._key = digest_of("decoded", _VERSION, data, settings, most_values)
        self._samples = samples
        self._slot_bytes = _CHECKSUM_BYTES + most_values
        self._slots = max(1, min(_CHUNK_BYTES, store.limit // 16) // self._slot_bytes)
        # A set that does not fit keeps the part that does: under a shuffle, evicting it would never give a hit.
        self._protected = Protected(used_since=time.time() - 1)
        self._full = False

    def cut(self, number: int, picture: Picture, view: View) -> Pixels:
        """Return what `view.cut(picture)` would."""
        chunk, slot = divmod(number, self._slots)
        name = f"{self._key[:20]}{chunk:012x}{PIXELS}"
        offset = slot * self._slot_bytes
        source = xxhash.xxh3_128(picture.data)
        source.update(f"{self._key}{view.shape}".encode())

        def checksum(planes: bytes | memoryview) -> bytes:
            digest = source.copy()
            digest.update(planes)
            return digest.digest()

        size = _CHECKSUM_BYTES + 3 * math.prod(view.shape)
        with suppress(OSError), self._store.reading(name) as file:
            stored = b"" if file is None else file.read_at(size, offset)
            if len(stored) == size and stored[:_CHECKSUM_BYTES] == checksum(memoryview(stored)[_CHECKSUM_BYTES:]):
                return (
                    np.frombuffer(stored, np.uint8, offset=_CHECKSUM_BYTES).reshape(3, *view.shape).transpose(1, 2, 0)
                )
        pixels = view.cut(picture)
        planes = pixels.transpose(2, 0, 1).tobytes()
        try:
            if not self._full:
                slots = min(self._slots, self._samples - chunk * self._slots)
                self._store.create_empty(name, slots * self._slot_bytes, self._protected)
            self._store.write_into(name, checksum(planes) + planes, offset)
        except (NoRoom, OSError):
            self._full = True
        return pixels
