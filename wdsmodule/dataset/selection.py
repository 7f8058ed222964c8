"""Choosing samples without repacking: by class, and by a stored value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.conditions import Condition
from wdsmodule.dataset import advice
from wdsmodule.dataset.dataset import Dataset, Measure, Part
from wdsmodule.dataset.joined_data import outlines
from wdsmodule.dataset.keys import places_named
from wdsmodule.dataset.places import Record
from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.schema import Choice, Column
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed, warn
from wdsmodule.formats.source import everything
from wdsmodule.kinds.plain import Plain
from wdsmodule.kinds.targets import Classified, Label


def tallied_label(column: Column, record: Record) -> str | None:
    assert isinstance(column.kind, Classified)
    cell = column.find(record)
    return None if cell is None else column.kind.tallied(cell.value)


def label_scan(part: Part) -> Scan:
    return part.scan("labels", part.schema.target, tallied_label, tally=True)


def labels_of(part: Part) -> NDArray[np.int32]:
    """Return each sample's label, or -1 where it has no usable one."""
    scan = label_scan(part)
    labels: dict[str, int] = {}
    for text in scan.counts():
        with suppress(SampleError):
            labels[text] = min(part.schema.target_kind.decode(text), np.iinfo(np.int32).max)
    return part.chosen_of(scan.column(lambda texts: [labels.get(text, -1) for text in texts], np.int32, meaning=labels))


def all_labels(dataset: Dataset) -> NDArray[np.int32]:
    return np.concatenate([labels_of(part) for part in dataset.filled_parts])


def class_counts(dataset: Dataset, classes: int) -> list[int]:
    """Count the samples of each class. One with several labels counts for each."""
    counts = np.zeros(classes)
    for part in dataset.filled_parts:
        kind, scan = part.schema.target_kind, label_scan(part)
        if isinstance(kind, Label):
            labels = labels_of(part)
            counts += np.bincount(labels[labels >= 0], minlength=classes)[:classes]
            continue
        stored = part.chosen_of(np.array([text for chunk in scan.chunks() for text in chunk], object))
        for text, count in Counter(stored.tolist()).items():
            with suppress(SampleError):
                counts += 0 if text is None else count * kind.decode(text)
    return np.rint(counts).astype(int).tolist()


def _scalar(column: Column, record: Record) -> Any:
    cell = column.find(record)
    return cell.value if cell and isinstance(cell.value, (str, int, float)) else None


def scan_of_values(part: Part, what: str, key: str, measure: Measure) -> Scan:
    column = Column(key, (Choice(key, places_named(key, outlines(part.joins))),), Plain(key))
    return part.scan(f"{what} of {key!r}", column, measure)


def value_keys(part: Part) -> list[str]:
    """Return the keys that a filter could use, as the first sample shows them."""
    (first,) = part.records(np.zeros(1, np.int64), [everything] * len(part.wanted))
    return advice.value_keys(first) if isinstance(first, Record) else []


def value_choices(part: Part) -> str:
    keys = value_keys(part)
    return listed(keys, 40) if keys else "its fields, or join a table that has it"


def _passing(part: Part, condition: Condition) -> NDArray[np.bool_]:
    source, scan = part.source, scan_of_values(part, "values", condition.key, _scalar)
    codes = {True: 1, False: 0, None: -1}
    try:
        results = scan.column(
            lambda values: [codes[condition.test(v)] for v in values], np.int8, meaning=repr(condition)
        )
    except Ambiguous as error:
        raise ConfigError(f"{source.origin}: {condition.key!r} {error}") from None
    if (unknown := int((results < 0).sum())) == len(results):
        raise ConfigError(
            f"{source.origin}: no sample has a {condition.key!r} to compare with {condition.value!r}. "
            f"Filter on one of {value_choices(part)}."
        )
    if condition.comparison == "!=" and "," in str(condition.value) and not (results == 0).any():
        warn(
            f"{source.origin}: no {condition.key!r} is {condition.value!r}. For several values, list a filter for each."
        )
    if unknown:
        warn(f"{source.origin}: {unknown:,} samples have no {condition.key!r} to compare, and are left out.")
    return part.chosen_of(results) > 0


def select(dataset: Dataset, labels: Collection[int] | None, conditions: Sequence[Condition]) -> Dataset:
    if labels is None and not conditions:
        return dataset
    parts = []
    for part in dataset.filled_parts:
        if labels is not None:
            part = part.where(np.isin(labels_of(part), list(labels)))
        for condition in conditions:
            part = part.where(_passing(part, condition))
        parts.append(part)
    if not any(map(len, parts)):
        raise ConfigError(f"{dataset.origin}: no sample is left after choosing classes and filtering. Loosen them.")
    return Dataset(parts)
