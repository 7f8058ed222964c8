"""Which columns have an entry for each box of another column, and so lose it when that box leaves the view."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wdsmodule.kinds.boxes import Boxes
from wdsmodule.kinds.kind import Plain
from wdsmodule.kinds.object_masks import ObjectMasks
from wdsmodule.kinds.pairs import Mask
from wdsmodule.kinds.points import Points
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.places import Record, measured
from wdsmodule.schema.probe import Probe

_OF_OBJECTS = re.compile(r"\b(objects?|annotations|instances|masks|area|iscrowd|difficult)\b")
_LEAST_MATCHING = 0.9  # of the probed samples, some of which may be bad


def with_owner(column: SourceColumn, others: Sequence[SourceColumn], probe: Probe) -> SourceColumn:
    kind = column.kind
    if not isinstance(kind, (Plain, Mask)) and not (isinstance(kind, Points) and kind.are_of_objects):
        return column
    all_boxes = [other for other in others if isinstance(other.kind, Boxes)]
    nearest_first = sorted(all_boxes, key=lambda boxes: _parent_of(boxes) != _parent_of(column))
    owner = next((boxes for boxes in nearest_first if _belongs_to(column, boxes, probe)), None)
    if owner is None:
        return column
    if isinstance(kind, Mask):
        stored = next(cell.value for record in probe.records if (cell := measured(record, column.find)))
        kind = ObjectMasks(kind.name, kind.scale, fill=kind.fill, dtype=stored.dtype.name)
    return replace(column, kind=kind, owner=owner.name)


def _belongs_to(column: SourceColumn, boxes: SourceColumn, probe: Probe) -> bool:
    """A length that never changes may be chance, as with an image's two sides beside two boxes."""
    pairs = [(count, _count(column, record)) for record in probe.records if (count := _count(boxes, record))]
    matching = [count for count, length in pairs if count == length]
    if not matching or len(matching) < _LEAST_MATCHING * len(pairs):
        return False
    is_named_so = isinstance(column.kind, Points) or _OF_OBJECTS.search(column.choices[0].key)
    return len(set(matching)) > 1 or bool(is_named_so and _parent_of(column) == _parent_of(boxes))


def _count(column: SourceColumn, record: Record) -> int | None:
    def count(record: Record) -> int | None:
        if (cell := column.find(record)) is None:
            return None
        value = column.kind.decode(cell.value).rows if column.kind.has_coordinates else cell.value
        if isinstance(value, np.ndarray):
            return len(value) if value.ndim >= (3 if isinstance(column.kind, Mask) else 1) else None
        return len(value) if isinstance(value, list) else None

    return measured(record, count)


def _parent_of(column: SourceColumn) -> str:
    return column.choices[0].key.removeprefix("json:").rpartition(".")[0]
