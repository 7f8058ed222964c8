"""The entry points of a source's JPEGs on local disk, shared by a node's ranks and later runs.

A file holds a mark for each of some samples, and then a slot for each. The first read of a sample only sets its mark,
so that a run which never repeats a sample scans none. A slot begins with a checksum over the image's bytes and the
slot's own, which stale, torn and damaged slots all fail. So writers need no lock, and a kill does no harm.
"""

from __future__ import annotations

import os
import struct
import time
from bisect import bisect_right
from contextlib import suppress

import numpy as np
import xxhash

from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.reader import Example
from wdsmodule.errors import ConfigError, reraise_if_foreign
from wdsmodule.formats.source import Source
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks, starts_of
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.storage.eviction import ENTRY_POINTS, NoRoom, Protected
from wdsmodule.storage.open_files import OpenFile
from wdsmodule.transforms import jpeg as jpeg_format
from wdsmodule.transforms.compiled import kernels, load_kernels
from wdsmodule.transforms.entry_points import EntryPoints, scanned_entry_points

_VERSION = 1
_SHARE_OF_DATA = 0.04
_LEAST_IMAGE_BYTES = 4096  # smaller images are not worth the kernels
_MOST_SLOT_BYTES = 1 << 18
_FILE_BYTES = 64 << 20
_IMAGES_MEASURED = 64
_SHARE_LEFT_TO_SHARDS = 0.8  # of the cache: copies that need more leave no room for entry points
_UNUSED_S = 24 * 3600  # after which another entry may be evicted for them
_TOUCH_EVERY_S = 600
_HEAD = struct.Struct("<QII")  # the checksum, the stride and the number of entries


def typical_bytes(part: Part) -> int:
    """Return about the size of a sample's image, without a download."""
    source = part.source
    sizes = [file.size or 0 for file in source.storage.shards]
    if sizes and all(sizes):
        return sum(sizes) // max(1, len(source))

    def measured() -> int:
        whole = Dataset([Part(source, part.reader)])
        lengths = [len(example.data) for example in whole.some_examples(_IMAGES_MEASURED)]
        return sum(lengths) // max(1, len(lengths))

    return part.reader.options.cache.for_good(digest_of("image bytes", source.origin), measured)


def _identity(source: Source) -> list[object]:
    """Slots are checked against each image's bytes, so this only has to keep data sets apart."""
    return [source.fingerprints.sizes if source.storage.shards else source.origin, len(source)]


def is_worth_kernels(dataset: Dataset) -> bool:
    if dataset.is_known_to_hold_only_arrays:
        return False
    return any(typical_bytes(part) >= _LEAST_IMAGE_BYTES for part in dataset.filled_parts)


class EntryPointCache:
    def __init__(self, part: Part) -> None:
        self._store = part.reader.options.cache.bounded
        self._samples = len(part.source)
        self._slot_bytes = min(int(_SHARE_OF_DATA * typical_bytes(part)), _MOST_SLOT_BYTES) // 8 * 8
        self._slots = max(1, min(_FILE_BYTES, self._store.limit // 16) // max(8, self._slot_bytes))
        self._key = digest_of("entry points", _VERSION, _identity(part.source), self._slot_bytes, self._slots)
        self._touched_at: dict[str, float] = {}
        self._absent: set[str] = set()  # files that are tried again only when they are due
        self._may_create = part.source.storage.cache_bytes <= _SHARE_LEFT_TO_SHARDS * self._store.limit
        self._is_off = self._slot_bytes < _SHARE_OF_DATA * _LEAST_IMAGE_BYTES - 8

    def look_up(self, number: int, jpeg: bytes, *, at_first_sight: bool = False) -> EntryPoints | None:
        """Return a sample's entry points if they are stored, or find them now if it has been seen before."""
        compiled = kernels()
        file_number, slot = divmod(number, self._slots)
        slots = min(self._slots, self._samples - file_number * self._slots)
        file = None if self._is_off or compiled is None else self._file(file_number, slots)
        if file is None or compiled is None:
            return None
        offset = slots + slot * self._slot_bytes
        image_hash = xxhash.xxh3_64_intdigest(jpeg)
        try:
            if (points := _checked(file.read_at(self._slot_bytes, offset), image_hash)) is not None:
                return points
            if not at_first_sight and file.read_at(1, slot) != b"\1":
                os.pwrite(file.descriptor, b"\1", slot)
                return None
            points = scanned_entry_points(jpeg, (self._slot_bytes - _HEAD.size) // 8, compiled.jpeg_cutting)
            os.pwrite(file.descriptor, _slot_content(points, image_hash), offset)
        except OSError as error:
            reraise_if_foreign(error)
            self._is_off = True  # the disk is full, and scanning at every read would only cost
            return None
        return points

    def _file(self, number: int, slots: int) -> OpenFile | None:
        name = f"{self._key[:20]}{number:012x}{ENTRY_POINTS}"
        now = time.time()
        is_due = now - self._touched_at.get(name, 0) > _TOUCH_EVERY_S
        if is_due:
            self._touched_at[name] = now
            if not self._store.touch(name) and self._may_create:
                with suppress(NoRoom, OSError):
                    self._store.create_empty(
                        name, slots * (1 + self._slot_bytes), Protected(used_since=now - _UNUSED_S)
                    )
        elif name in self._absent:
            return None
        file = self._store.unguarded(name)
        if file is None:
            self._absent.add(name)
        else:
            self._absent.discard(name)
        return file


def _slot_content(points: EntryPoints, image_hash: int) -> bytes:
    body = _HEAD.pack(0, points.stride, len(points.entries))[8:] + points.entries.tobytes()
    return xxhash.xxh3_64_intdigest(body, image_hash).to_bytes(8, "little") + body


def _checked(slot: bytes, image_hash: int) -> EntryPoints | None:
    if len(slot) < _HEAD.size:
        return None
    checksum, stride, count = _HEAD.unpack_from(slot)
    end = _HEAD.size + 8 * count
    if end > len(slot) or checksum != xxhash.xxh3_64_intdigest(memoryview(slot)[8:end], image_hash):
        return None
    return EntryPoints(stride, np.frombuffer(slot, np.int64, count, _HEAD.size))


class DatasetEntryPoints:
    """Those of every part of a dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._parts = dataset.parts
        self._starts = starts_of([len(part) for part in dataset.parts]).tolist()
        self._caches = [EntryPointCache(part) if len(part) else None for part in dataset.parts]

    def look_up(self, number: int, jpeg: bytes) -> EntryPoints | None:
        place = bisect_right(self._starts, number) - 1
        part, cache, within = self._parts[place], self._caches[place], number - self._starts[place]
        return cache.look_up(within if part.chosen is None else int(part.chosen[within]), jpeg) if cache else None


def store_entry_points(part: Part) -> None:
    """Scan every JPEG of a source now, on all cores."""
    dataset = Dataset([part])
    try:
        if not len(dataset) or not is_worth_kernels(dataset):
            return
    except ConfigError:  # it has several images a sample, and no image_key to choose one
        return
    load_kernels()
    cache = EntryPointCache(part)

    def scan(ids: Ids) -> int:
        with suppress(ConfigError):
            for number, example in zip(ids.tolist(), dataset.read(ids), strict=True):
                if isinstance(example, Example) and example.data.startswith(jpeg_format.MAGIC):
                    cache.look_up(number, example.data, at_first_sight=True)
        return len(ids)

    with progress("Finding entry points", len(dataset), "image") as bar:
        for count in map_processes(scan, chunks(0, len(dataset), 256), min(cores(), len(dataset) // 256)):
            bar.update(count)
