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

from wdsmodule.dataset.dataset import Dataset, Part, ProbedSource
from wdsmodule.dataset.marks import Marks, counted, marks_of, narrowed
from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.selection import looked_up
from wdsmodule.dataset.shard_tables import InTable
from wdsmodule.dataset.surveys import is_kept_by_shard
from wdsmodule.errors import ConfigError
from wdsmodule.ids import ByBlock, starts_of
from wdsmodule.kinds.images import Image
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import Buckets, nearest
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.fields import array_shape, array_suffix
from wdsmodule.schema.places import Place, Record
from wdsmodule.transforms.decode import Picture

_HEADER_BYTES = 1 << 14
_SEVERAL_SHAPES = "several"

Tiers = Sequence[Sequence[Shape]]  # the buckets' shapes for each size, from the smallest


def buckets_for(dataset: Dataset, tiers: Tiers | None, *, training: bool) -> Buckets | None:
    if tiers is None:
        return None
    if dataset.holds_arrays:
        return _stored_buckets(dataset, training=training)
    return _nearest_buckets(dataset, tiers)


def _files_at(places: Sequence[Place], record: Record) -> Iterator[tuple[bytes, str]]:
    """Yield the fields that a sample has at some places, which may have been read in part, and the paths in them."""
    for place in places:
        fields = record.sources[place.source]
        if fields is not None and (location := place.locate(fields)):
            field, path = location
            if field != "json":
                yield fields.data(field), path


def _image_size(exif_transpose: bool, column: SourceColumn, record: Record) -> Shape | None:
    for data, _ in _files_at(column.places, record):
        may_end_with_its_size = len(data) == _HEADER_BYTES and not data.startswith((b"\xff\xd8", b"\x89PNG"))
        if may_end_with_its_size:
            return None  # so that the scan reads the whole file
        return Picture(data, record.fields.limits, exif_transpose=exif_transpose).size
    return None


def _shape_at(places: Sequence[Place], column: SourceColumn, record: Record) -> tuple[int, ...] | None:
    """Return an array's shape from its file's header. Only a list in JSON and a stored image have to be decoded."""
    for data, path in _files_at(places, record):
        if array_suffix(data) and (shape := array_shape(data, path, record.fields.limits)) is not None:
            return shape
    cell = record.find(places, is_file=True)
    return None if cell is None else column.kind.decode(cell.value).shape


def _array_shape(column: SourceColumn, record: Record) -> str | None:
    shapes = set()
    for choice in column.choices:
        if (shape := _shape_at(choice.places, column, record)) is not None:
            shapes.add(json.dumps(shape))
    return _SEVERAL_SHAPES if len(shapes) > 1 else next(iter(shapes), None)


def _as_evaluated(column: SourceColumn) -> SourceColumn:
    """Merge a column's choices into one, since evaluation draws nothing and takes the first that a sample has."""
    return replace(column, choices=(replace(column.choices[0], places=tuple(column.places)),))


def size_scan(probed: ProbedSource, exif_transpose: bool) -> Scan:
    column = replace(probed.inference.image, kind=Image())  # only its places count
    in_table = InTable(("width", "height"), _size_in_row, may_be_null=False, stored_as=_turned)
    measure = partial(_image_size, exif_transpose)
    return probed.scan("image sizes", column, measure, first_bytes=_HEADER_BYTES, in_table=in_table)


def _turned(size: list[int] | None) -> list[int] | None:
    """img2dataset's sizes ignore the EXIF orientation. Stopping a run for such a photo would be worse than its crop."""
    return size and size[::-1]


def _size_in_row(row: dict[str, Any]) -> list[int] | None:
    size: list[Any] = [row.get("height"), row.get("width")]
    return [int(side) for side in size] if all(isinstance(side, (int, float)) and side >= 1 for side in size) else None


def shape_scan(probed: ProbedSource, *, training: bool) -> Scan:
    column = probed.inference.image if training else _as_evaluated(probed.inference.image)
    return probed.scan("array shapes", column, _array_shape, tally=True, first_bytes=_HEADER_BYTES)


def _stored_buckets(dataset: Dataset, *, training: bool) -> Buckets:
    """Make a bucket of each stored shape. An unreadable array goes into the fullest, and is reported when loaded."""
    scans = {part: shape_scan(part, training=training) for part in dataset.filled_parts}
    tally = sum((Counter(scan.counts()) for scan in scans.values()), Counter[str]())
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
    convert = partial(looked_up, places, places[max(shapes, key=tally.__getitem__)])
    marks = [_of_chosen(part, marks_of(scan, convert, len(shapes))) for part, scan in scans.items()]
    planes = [(1, 1, *json.loads(shape))[-2:] for shape in shapes]
    return Buckets([(height, width) for height, width in planes], *_joined(marks), are_stored=True)


def _nearest_buckets(dataset: Dataset, tiers: Tiers) -> Buckets:
    """An unreadable image counts as square, and is reported when it is loaded."""
    shapes, marks = [shape for tier in tiers for shape in tier], []
    for part in dataset.filled_parts:
        scan = size_scan(part, part.schema.exif_transpose)
        marks.append(_of_chosen(part, marks_of(scan, partial(_buckets_of_sizes, tiers), len(shapes) + 1)))
    of_id, counts = _joined(marks)
    if not counts[:, :-1].any():
        raise ConfigError(f"{dataset.origin} has no images whose size can be read. Check it with `wdsmodule inspect`.")
    bucket_of_mark = np.append(np.arange(len(shapes)), nearest(0.0, tiers[0])).astype(np.int16)
    counts[:, bucket_of_mark[-1]] += counts[:, -1]
    of_id = ByBlock(of_id.sizes, partial(_mapped, bucket_of_mark, of_id))
    return Buckets(shapes, of_id, counts[:, :-1], tiers=[place for place, tier in enumerate(tiers) for _ in tier])


def _mapped(table: NDArray[np.int16], of_id: ByBlock, block: int) -> NDArray[np.int16]:
    return table[of_id.block(block)]


def _buckets_of_sizes(tiers: Tiers, sizes: list[Any]) -> NDArray[np.intp]:
    """Take the nearest ratio in the largest tier that an image fills. One past the last bucket marks no size."""
    known = np.array([size or (1, 1) for size in sizes])
    log_ratios, firsts = np.log(known[:, 0] / known[:, 1]), starts_of([len(tier) for tier in tiers])
    buckets = nearest(log_ratios, tiers[0])
    for first, tier in zip(firsts[1:], tiers[1:], strict=False):
        in_tier = nearest(log_ratios, tier)
        buckets = np.where((known >= np.array(tier)[in_tier]).all(axis=1), first + in_tier, buckets)
    return np.where([size is None for size in sizes], firsts[-1], buckets)


def _of_chosen(part: Part, marks: Marks) -> Marks:
    """Shards that go through the cache stay apart. All other samples are one block, and so are shuffled as one."""
    if is_kept_by_shard(part.source):
        return narrowed(marks, part.chosen_by_block(), part.source.origin)
    of_id = ByBlock.of(part.chosen_of(marks.of_id), part.block_sizes if part.source.storage.staged else None)
    return Marks(of_id, counted(map(of_id.block, range(len(of_id.sizes))), marks.counts.shape[1]))


def _joined(marks: Sequence[Marks]) -> tuple[ByBlock, NDArray[np.int32]]:
    return ByBlock.joined([each.of_id for each in marks]), np.concatenate([each.counts for each in marks])
