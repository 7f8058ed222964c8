"""The type of each extra's column, settled at setup so that all batches agree."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import Scan, measure_fields
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.formats.source import Source
from wdsmodule.ids import Ids

_SAMPLES_LOOKED_AT = 48


class ExtraType(IntEnum):
    """Each holds all the values of those before it."""

    BOOL = 0
    INT64 = 1
    FLOAT32 = 2
    OTHER = 3  # arrays of one shape are stacked, and anything else stays a list

    @classmethod
    def of(cls, value: Any) -> ExtraType:
        if isinstance(value, bool):
            return cls.BOOL
        if isinstance(value, int):
            return cls.INT64 if abs(value) < 2**63 else cls.OTHER
        return cls.FLOAT32 if isinstance(value, float) else cls.OTHER


def extra_types(names: Sequence[str], data: Dataset | ExampleStream) -> dict[str, ExtraType]:
    """Judge by a few samples."""
    examples = data.some_examples(_SAMPLES_LOOKED_AT) if names else []
    return {
        name: max((ExtraType.of(example.extras[name]) for example in examples), default=ExtraType.OTHER)
        for name in names
    }


def scanned_extra_types(names: Sequence[str], dataset: Dataset) -> dict[str, ExtraType]:
    """Where a few samples show only whole numbers, read all the local ones: JSON may write 5 for 5.0."""
    types = extra_types(names, dataset)
    for name in names:
        for part in dataset.filled_parts:
            if types[name] < ExtraType.FLOAT32 and not part.source.storage.remote:
                scan = Scan(part.source, part.reader, f"types of {name!r}", partial(_measure, name=name), tally=True)
                types[name] = ExtraType(max([types[name], *scan.counts()]))
    return types


def _measure(source: Source, reader: Reader, ids: Ids, *, name: str) -> list[Any]:
    wanted = reader.wanted(image_bytes=0, target=False, keys=[name])
    return measure_fields(source, reader, ids, wanted, lambda fields: int(ExtraType.of(fields.get(name, "extras"))))


def extra_column(name: str, values: list[Any], settled: ExtraType) -> tuple[Any, str | None]:
    """Return the column, and a warning if its values do not fit the settled type. None of them is ever cut to fit."""
    needed = max(settled, *map(ExtraType.of, values))
    note = None
    if needed != settled:
        note = (
            f"The extra {name!r} was {settled.name.lower()} in the samples looked at during setup, but some batches "
            "need another type. Store one type of value, or convert it in the model."
        )
    if needed != ExtraType.OTHER:
        return np.array(values, needed.name.lower()), note
    if not all(isinstance(value, np.ndarray) for value in values):
        return values, note
    if len({value.shape for value in values}) == 1:
        return np.stack(values), note
    return [value.copy() for value in values], note
