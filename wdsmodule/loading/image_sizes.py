"""Image sizes from their headers, and the aspect-ratio bucket that each falls in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.fields import Fields
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import Scan, measure_fields
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import Source
from wdsmodule.ids import Ids
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import nearest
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


def buckets_of(dataset: Dataset, shapes: Sequence[Shape]) -> NDArray[np.int16]:
    """Return each sample's bucket. An unreadable one counts as square, and is reported when its turn comes."""

    def assign(sizes: list[Any]) -> NDArray[np.intp]:
        buckets = nearest(np.log([size[0] / size[1] if size else 1.0 for size in sizes]), shapes)
        return np.where([size is None for size in sizes], _UNREADABLE, buckets)

    scans = [
        (part, Scan(part.source, part.reader, "image sizes", _measure, of_images=True)) for part in dataset.filled_parts
    ]
    buckets = np.concatenate([part.chosen_of(scan.column(assign, np.int16, meaning=shapes)) for part, scan in scans])
    if (buckets == _UNREADABLE).all():
        raise ConfigError(f"{dataset.origin} has no images whose size can be read. For arrays, choose another recipe.")
    buckets[buckets == _UNREADABLE] = nearest(0.0, shapes)
    return buckets
