"""Image sizes from their headers, and the aspect-ratio bucket that each falls in."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.arrays import array_shape
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.fields import Fields
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import Scan, measure_fields
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import Source
from wdsmodule.ids import Ids
from wdsmodule.sample import Shape
from wdsmodule.sampling.extent import Buckets, nearest
from wdsmodule.transforms.decode import Picture

_HEADER_BYTES = 1 << 14
_UNREADABLE = -1


def _measure(source: Source, reader: Reader, ids: Ids) -> list[Any]:
    reading = reader.options.reading

    def size(fields: Fields) -> Shape | None:
        data = fields.data(reader.image(fields)[0])
        if len(data) == _HEADER_BYTES and not data.startswith((b"\xff\xd8", b"\x89PNG")):
            return None  # other formats may keep their size or EXIF at the end
        picture = Picture(data, reading.limits, exif_transpose=reading.exif_transpose)
        return picture.height, picture.width

    sizes = measure_fields(source, reader, ids, reader.wanted(image_bytes=_HEADER_BYTES, target=False), size)
    whole = reader.wanted(target=False)
    return [found or measure_fields(source, reader, ids[n : n + 1], whole, size)[0] for n, found in enumerate(sizes)]


def _measure_arrays(source: Source, reader: Reader, ids: Ids) -> list[Any]:
    def shape(fields: Fields) -> str:
        field, inner = reader.image(fields)
        return json.dumps(array_shape(fields.data(field), inner, fields.limits))

    shapes = measure_fields(source, reader, ids, reader.wanted(image_bytes=_HEADER_BYTES, target=False), shape)
    whole = reader.wanted(target=False)
    return [found or measure_fields(source, reader, ids[n : n + 1], whole, shape)[0] for n, found in enumerate(shapes)]


def _stored_buckets(dataset: Dataset) -> Buckets:
    """Each stored shape is a bucket. An unreadable array goes into the fullest, and is reported when its turn comes."""
    scans = [
        (part, Scan(part.source, part.reader, "array shapes", _measure_arrays, tally=True, of_images=True))
        for part in dataset.filled_parts
    ]
    tally = sum((Counter(scan.counts()) for _, scan in scans), Counter[str]())
    shapes = sorted(tally, key=json.loads)
    if not shapes:
        raise ConfigError(f"{dataset.origin} has no array whose shape can be read. Check it with `wdsmodule inspect`.")
    if len(shapes) > np.iinfo(np.int16).max:
        raise ConfigError(
            f"{dataset.origin} has {len(shapes):,} shapes, too many for buckets. Pad them in a collate_fn."
        )
    places = {shape: place for place, shape in enumerate(shapes)}
    fullest = places[max(shapes, key=tally.__getitem__)]
    columns = [
        part.chosen_of(
            scan.column(lambda own: [places.get(s, fullest) for s in own], np.int16, meaning=[shapes, fullest])
        )
        for part, scan in scans
    ]
    planes = [(1, 1, *json.loads(shape))[-2:] for shape in shapes]
    return Buckets([(height, width) for height, width in planes], np.concatenate(columns), are_stored=True)


def buckets_for(dataset: Dataset, shapes: Sequence[Shape]) -> Buckets:
    return _stored_buckets(dataset) if dataset.holds_arrays else Buckets(shapes, _nearest_buckets(dataset, shapes))


def _nearest_buckets(dataset: Dataset, shapes: Sequence[Shape]) -> NDArray[np.int16]:
    """Return each sample's bucket. An unreadable one counts as square, and is reported when its turn comes."""

    def assign(sizes: list[Any]) -> NDArray[np.intp]:
        buckets = nearest(np.log([size[0] / size[1] if size else 1.0 for size in sizes]), shapes)
        return np.where([size is None for size in sizes], _UNREADABLE, buckets)

    scans = [
        (part, Scan(part.source, part.reader, "image sizes", _measure, of_images=True)) for part in dataset.filled_parts
    ]
    buckets = np.concatenate([part.chosen_of(scan.column(assign, np.int16, meaning=shapes)) for part, scan in scans])
    if (buckets == _UNREADABLE).all():
        raise ConfigError(f"{dataset.origin} has no images whose size can be read. Check it with `wdsmodule inspect`.")
    buckets[buckets == _UNREADABLE] = nearest(0.0, shapes)
    return buckets
