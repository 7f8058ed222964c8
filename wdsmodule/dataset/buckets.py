"""Image sizes from their headers, and the aspect-ratio bucket that each falls in."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import looked_up
from wdsmodule.errors import ConfigError
from wdsmodule.sample import Shape
from wdsmodule.sampling.schedule import Buckets, nearest
from wdsmodule.schema.columns import Column
from wdsmodule.schema.fields import array_shape, array_suffix
from wdsmodule.schema.places import Place, Record
from wdsmodule.transforms.decode import Picture

_HEADER_BYTES = 1 << 14
_UNREADABLE = -1
_SEVERAL_SHAPES = "several"


def buckets_for(dataset: Dataset, shapes: Sequence[Shape] | None, *, training: bool) -> Buckets | None:
    if shapes is None:
        return None
    if dataset.holds_arrays:
        return _stored_buckets(dataset, training=training)
    return Buckets(shapes, _nearest_buckets(dataset, shapes))


def _files_at(places: Sequence[Place], record: Record) -> Iterator[tuple[bytes, str]]:
    """Yield the fields that a sample has at some places, which may have been read in part, and the paths in them."""
    for place in places:
        fields = record.sources[place.source]
        if fields is not None and (location := place.locate(fields)):
            field, path = location
            if field != "json":
                yield fields.data(field), path


def _image_size(exif_transpose: bool, column: Column, record: Record) -> Shape | None:
    for data, _ in _files_at(column.places, record):
        may_end_with_its_size = len(data) == _HEADER_BYTES and not data.startswith((b"\xff\xd8", b"\x89PNG"))
        if may_end_with_its_size:
            return None  # so that the scan reads the whole file
        return Picture(data, record.fields.limits, exif_transpose=exif_transpose).size
    return None


def _shape_at(places: Sequence[Place], column: Column, record: Record) -> tuple[int, ...] | None:
    """Return an array's shape from its file's header. Only a list in JSON and a stored image have to be decoded."""
    for data, path in _files_at(places, record):
        if array_suffix(data) and (shape := array_shape(data, path, record.fields.limits)) is not None:
            return shape
    cell = record.find(places, is_file=True)
    return None if cell is None else column.kind.decode(cell.value).shape


def _array_shape(column: Column, record: Record) -> str | None:
    shapes = set()
    for choice in column.choices:
        if (shape := _shape_at(choice.places, column, record)) is not None:
            shapes.add(json.dumps(shape))
    return _SEVERAL_SHAPES if len(shapes) > 1 else next(iter(shapes), None)


def _as_evaluated(column: Column) -> Column:
    """Merge a column's choices into one, since evaluation draws nothing and takes the first that a sample has."""
    return replace(column, choices=(replace(column.choices[0], places=tuple(column.places)),))


def _stored_buckets(dataset: Dataset, *, training: bool) -> Buckets:
    """Make a bucket of each stored shape. An unreadable array goes into the fullest, and is reported when loaded."""
    scans = []
    for part in dataset.filled_parts:
        column = part.schema.image if training else _as_evaluated(part.schema.image)
        scans.append((part, part.scan("array shapes", column, _array_shape, tally=True, first_bytes=_HEADER_BYTES)))
    tally = sum((Counter(scan.counts()) for _, scan in scans), Counter[str]())
    if _SEVERAL_SHAPES in tally:
        raise ConfigError(
            f"{dataset.origin} has {tally[_SEVERAL_SHAPES]:,} samples in which the arrays that image_key draws from "
            "differ in shape, so they belong to no one bucket. Draw among arrays of one shape, or name just one."
        )
    shapes = sorted(tally, key=json.loads)
    if not shapes:
        raise ConfigError(f"{dataset.origin} has no array whose shape can be read. Check it with `wdsmodule inspect`.")
    if len(shapes) > np.iinfo(np.int16).max:
        raise ConfigError(
            f"{dataset.origin} has {len(shapes):,} shapes, too many for buckets. Pad them in a collate_fn."
        )
    places = {shape: place for place, shape in enumerate(shapes)}
    fullest = places[max(shapes, key=tally.__getitem__)]
    columns = [part.chosen_of(scan.column(partial(looked_up, places, fullest), "int16")) for part, scan in scans]
    planes = [(1, 1, *json.loads(shape))[-2:] for shape in shapes]
    return Buckets([(height, width) for height, width in planes], np.concatenate(columns), are_stored=True)


def _nearest_buckets(dataset: Dataset, shapes: Sequence[Shape]) -> NDArray[np.int16]:
    """Return each sample's bucket. An unreadable image counts as square, and is reported when it is loaded."""
    buckets_of_parts = []
    for part in dataset.filled_parts:
        measure = partial(_image_size, part.schema.exif_transpose)
        scan = part.scan("image sizes", part.schema.image, measure, first_bytes=_HEADER_BYTES)
        buckets_of_parts.append(part.chosen_of(scan.column(partial(_buckets_of_sizes, shapes), "int16")))
    buckets = np.concatenate(buckets_of_parts)
    if (buckets == _UNREADABLE).all():
        raise ConfigError(f"{dataset.origin} has no images whose size can be read. Check it with `wdsmodule inspect`.")
    buckets[buckets == _UNREADABLE] = nearest(0.0, shapes)
    return buckets


def _buckets_of_sizes(shapes: Sequence[Shape], sizes: list[Any]) -> NDArray[np.intp]:
    buckets = nearest(np.log([size[0] / size[1] if size else 1.0 for size in sizes]), shapes)
    return np.where([size is None for size in sizes], _UNREADABLE, buckets)
