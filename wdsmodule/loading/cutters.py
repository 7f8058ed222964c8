"""Which cache, if any, helps to cut a data set's images."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.errors import ConfigError
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import Ids, chunks, starts_of
from wdsmodule.loading.render import Cutters, Rendering
from wdsmodule.parallel import map_processes, progress
from wdsmodule.sample import Shape
from wdsmodule.schema.columns import Example
from wdsmodule.transforms import jpeg
from wdsmodule.transforms.compiled import JPEG_KERNELS, kernels
from wdsmodule.transforms.cutters import LEAST_IMAGE_BYTES, Cutter, DecodedCache, EntryPointCache
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.jpeg import Pixels

_SHARE_LEFT_TO_SHARDS = 0.8  # if copies of shards need more of the cache than this, entry points get no room


def typical_bytes(part: Part) -> int:
    """Return about the size of a sample's image, without a download."""
    source = part.source
    sizes = [file.size or 0 for file in source.shards]
    if sizes and all(sizes):
        return sum(sizes) // max(1, len(source))
    return part.schema.image.typical_bytes


def _has_large_images(dataset: Dataset) -> bool:
    return not dataset.holds_arrays and any(typical_bytes(part) >= LEAST_IMAGE_BYTES for part in dataset.filled_parts)


def cutters_for(dataset: Dataset, rendering: Rendering, shapes: Sequence[Shape]) -> Cutters:
    recipe, columns = rendering.recipe, ["image", *rendering.paired_images]
    cuts_parts = recipe.decodes_parts and _has_large_images(dataset)
    cutters = {name: DatasetEntryPoints(dataset, name) if cuts_parts else Cutter() for name in columns}
    if rendering.config.loading.cache_decoded and (settings := recipe.fixed_cut(rendering.framing)):
        cutters["image"] = _decoded_cache(dataset, recipe.cut_shapes(list(shapes)), settings)
    return cutters


def _decoded_cache(dataset: Dataset, shapes: Sequence[Shape], settings: object) -> DecodedCache:
    images = [(schema.image, schema.exif_transpose) for schema in dataset.schemas]
    key = key_of(dataset.fingerprints.names, images, shapes, settings)
    most_values = 3 * max(map(math.prod, shapes))
    return DecodedCache(dataset.cache.bounded, key, samples=len(dataset), most_values=most_values)


def _entry_point_cache(part: Part, name: str = "image") -> EntryPointCache | None:
    """A slot holds the entry points of one image, so a column that draws among several images gets no cache."""
    column = next(column for column in part.schema.columns if column.name == name)
    image_bytes = typical_bytes(part) if name == "image" else column.typical_bytes
    if not len(part) or column.is_drawn or image_bytes < LEAST_IMAGE_BYTES:
        return None
    source, store = part.source, part.cache.bounded
    may_grow = source.storage.cache_bytes <= _SHARE_LEFT_TO_SHARDS * store.limit
    # Slots are checked against each image's bytes, so the key only has to keep data sets apart.
    identity = [source.fingerprints.sizes if source.shards else source.origin, len(source)]
    key = digest_of(identity, *([] if name == "image" else [name]))
    return EntryPointCache(store, key, samples=len(source), image_bytes=image_bytes, may_grow=may_grow)


class DatasetEntryPoints(Cutter):
    """Finds each sample's entry points under its id in its source, so that all selections of a source share them."""

    def __init__(self, dataset: Dataset, column: str) -> None:
        self._parts = dataset.parts
        self._starts = starts_of([len(part) for part in dataset.parts]).tolist()
        self._cutters = [_entry_point_cache(part, column) or Cutter() for part in dataset.parts]

    def cut(self, number: int, picture: Picture, view: View) -> Pixels:
        place = bisect_right(self._starts, number) - 1
        chosen, within = self._parts[place].chosen, number - self._starts[place]
        return self._cutters[place].cut(within if chosen is None else int(chosen[within]), picture, view)


def store_entry_points(part: Part, task: int, tasks: int, processes: int) -> None:
    """Scan one task's stretch of a source's JPEGs now."""
    dataset = Dataset([part])
    cache = _entry_point_cache(part) if _has_large_images(dataset) else None
    if cache is None:
        return
    kernels.cache_dir = part.cache.root
    kernels.load(JPEG_KERNELS)  # before the helpers start, or each would compile the kernels
    scan = partial(_scan_for_entry_points, dataset, cache)
    start, stop = len(dataset) * task // tasks, len(dataset) * (task + 1) // tasks
    with progress("Finding entry points", stop - start, "image", shown=task == 0) as bar:
        for count in map_processes(scan, chunks(start, stop, 256), min(processes, (stop - start) // 256)):
            bar.update(count)


def _scan_for_entry_points(dataset: Dataset, cache: EntryPointCache, ids: Ids) -> int:
    kernels.cache_dir = dataset.cache.root  # a helper that was not forked reads the kernels from the cache
    with suppress(ConfigError):
        for number, example in zip(ids.tolist(), dataset.read(ids), strict=True):
            if isinstance(example, Example) and example.data.startswith(jpeg.MAGIC):
                cache.look_up(number, example.data)
    return len(ids)
