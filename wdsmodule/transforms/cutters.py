"""Ways to cut a view from a sample's picture that save work on later readings. All give the same pixels."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
import xxhash

from wdsmodule.hashing import digest_of
from wdsmodule.storage.bounded import ENTRY_POINTS, PIXELS, BoundedStore, Protected
from wdsmodule.storage.slots import HEAD_BYTES, Slots
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.jpeg import EntryPoints, Pixels, scanned_entry_points

LEAST_IMAGE_BYTES = 4096  # smaller images are not worth entry points
_PIXELS_VERSION = 3
_ENTRY_POINTS_VERSION = 2
_SHARE_OF_DATA = 0.04  # the size of an image's entry points, as a share of the image's bytes
_MOST_SLOT_BYTES = 1 << 18
_UNUSED_S = 24 * 3600  # after which another entry may be evicted for entry points


class Cutter:
    """Cuts each view anew, and caches nothing. `number` is the sample's id."""

    def cut(self, number: int, picture: Picture, view: View) -> Pixels:
        return view.cut(picture)


class DecodedCache(Cutter):
    """Keeps the pixels of a fixed crop. `key` must name all that decides them, apart from the image and their shape."""

    def __init__(self, store: BoundedStore, key: str, *, samples: int, most_values: int) -> None:
        # If not all samples fit, keep those that do: under a shuffle, evicting them for others would never give a hit.
        protected = Protected(used_since=time.time() - 1)
        key = digest_of("decoded", _PIXELS_VERSION, key)
        self._slots = Slots(store, key, PIXELS, count=samples, most_bytes=most_values, protected=protected)

    def cut(self, number: int, picture: Picture, view: View) -> Pixels:
        height, width = view.shape
        source_hash = xxhash.xxh3_64_intdigest(picture.data, height << 32 | width)
        if (planes := self._slots.read(number, source_hash)) is not None:
            return np.frombuffer(planes, np.uint8).reshape(3, height, width).transpose(1, 2, 0)
        pixels = view.cut(picture)
        self._slots.write(number, source_hash, pixels.transpose(2, 0, 1).tobytes())
        picture.notice = picture.notice or self._slots.note
        return pixels


class EntryPointCache(Cutter):
    """Keeps the entry points of JPEGs, as their stride and then their entries."""

    def __init__(self, store: BoundedStore, key: str, *, samples: int, image_bytes: int, may_grow: bool) -> None:
        slot_bytes = min(int(_SHARE_OF_DATA * image_bytes), _MOST_SLOT_BYTES)
        self._most_entries = (slot_bytes - HEAD_BYTES) // 8 - 1
        self._slots = Slots(
            store,
            digest_of("entry points", _ENTRY_POINTS_VERSION, key),
            ENTRY_POINTS,
            count=samples,
            most_bytes=8 * (1 + self._most_entries),
            protected=Protected(used_since=time.time() - _UNUSED_S) if may_grow else None,
        )

    def cut(self, number: int, picture: Picture, view: View) -> Pixels:
        picture.entry_points = partial(self.look_up, number)  # only a cut that needs them pays for reading them
        pixels = view.cut(picture)
        picture.notice = picture.notice or self._slots.note
        return pixels

    def look_up(self, number: int, jpeg: bytes) -> EntryPoints | None:
        """Return a sample's entry points. They are found at first sight, but only if they can then be kept."""
        source_hash = xxhash.xxh3_64_intdigest(jpeg)
        if stored := self._slots.read(number, source_hash):
            numbers = np.frombuffer(stored, np.int64)
            return EntryPoints(int(numbers[0]), numbers[1:])
        if not self._slots.takes(number):
            return None
        points = scanned_entry_points(jpeg, self._most_entries)
        self._slots.write(number, source_hash, np.int64(points.stride).tobytes() + points.entries.tobytes())
        return points
