"""Choosing samples without repacking: by class, by a stored value, and by `exclude`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.conditions import Condition
from wdsmodule.config.keys import KeySet
from wdsmodule.dataset.dataset import Dataset, Measure, Part, ProbedSource
from wdsmodule.dataset.joins import JoinedData, outlines
from wdsmodule.dataset.marks import Marks, ids_with_mark, marks_of
from wdsmodule.dataset.scan import Scan, can_scan
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.source import everything
from wdsmodule.ids import Ids
from wdsmodule.kinds.kind import Plain
from wdsmodule.kinds.targets import Classified, Label, Target
from wdsmodule.schema import advice
from wdsmodule.schema.columns import Choice, SourceColumn
from wdsmodule.schema.places import Record, places_named

PASSES, FAILS, HAS_NO_VALUE = 0, 1, 2  # the results of a filter


def _tallied_label(column: SourceColumn, record: Record) -> str | None:
    assert isinstance(column.kind, Classified)
    cell = column.find(record)
    return None if cell is None else column.kind.tallied(cell.value)


def label_scan(probed: ProbedSource, column: SourceColumn | None = None) -> Scan:
    return probed.scan_of_json("labels", column or probed.inference.target, _tallied_label, tally=True)


def labels_of(part: Part) -> NDArray[np.int32]:
    """Return each sample's label, or -1 where it has no usable one."""
    scan = label_scan(part)
    labels: dict[str, int] = {}
    for text in scan.counts():
        with suppress(SampleError):
            labels[text] = min(part.schema.target_kind.decode(text), np.iinfo(np.int32).max)
    return part.chosen_of(scan.column(partial(looked_up, labels, -1), "int32"))


def looked_up(numbers: Mapping[str, int], default: int, texts: list[str]) -> list[int]:
    return [numbers.get(text, default) for text in texts]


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
        else:
            chosen = None if part.chosen is None else np.asarray(part.chosen)
            slot = scan.slot("class counts", chosen)
            counts += part.cache.result(partial(_sum_of_marks, scan, chosen, kind), slot=slot)
    return np.rint(counts).astype(int).tolist()


def _sum_of_marks(scan: Scan, chosen: Ids | None, kind: Target) -> list[float]:
    texts = np.array([text for chunk in scan.chunks() for text in chunk], object)
    total = kind.missing().astype(np.float64)
    for text, count in Counter((texts if chosen is None else texts[chosen]).tolist()).items():
        with suppress(SampleError):
            total += 0 if text is None else count * kind.decode(text)
    return total.tolist()


def scalar_in(column: SourceColumn, record: Record) -> Any:
    cell = column.find(record)
    return cell.value if cell and isinstance(cell.value, (str, int, float)) else None


def column_of_values(key: str, joins: Sequence[JoinedData] = ()) -> SourceColumn:
    return SourceColumn(key, (Choice(key, places_named(key, outlines(joins))),), Plain(key))


def scan_of_values(part: ProbedSource, what: str, key: str, measure: Measure, *, tally: bool = False) -> Scan:
    return part.scan_of_json(f"{what} of {key!r}", column_of_values(key, part.joins), measure, tally=tally)


def _as_text(column: SourceColumn, record: Record) -> str | None:
    return None if (value := scalar_in(column, record)) is None else str(value).strip()


def distinct_values(part: Part, key: str) -> set[str]:
    scan = scan_of_values(part, "values", key, _as_text, tally=True)
    if part.chosen is None:
        return set(scan.counts())
    values = list(scan.counts())
    numbers = scan.column(partial(looked_up, {value: number for number, value in enumerate(values)}, -1), "int32")
    return {values[number] for number in np.unique(part.chosen_of(numbers)).tolist() if number >= 0}


def filter_keys(part: Part) -> list[str]:
    """Return the keys that a filter could use, as the first sample shows them."""
    (first,) = part.records(np.zeros(1, np.int64), [everything] * len(part.wanted))
    return advice.value_keys(first) if isinstance(first, Record) else []


def value_choices(part: Part) -> str:
    keys = filter_keys(part)
    return listed(keys, 40) if keys else "its fields, or join a table that has it"


def filter_scan(probed: ProbedSource, condition: Condition) -> Scan:
    return scan_of_values(probed, "values", condition.key, scalar_in)


def filter_results(part: Part, condition: Condition) -> Marks:
    """Return PASSES, FAILS or HAS_NO_VALUE for each sample of the part's source."""
    origin = part.source.origin
    try:
        results = marks_of(filter_scan(part, condition), partial(_tested, condition), kinds=3)
    except Ambiguous as error:
        raise ConfigError(f"{origin}: {condition.key!r} {error}") from None
    if results.count(HAS_NO_VALUE) == len(part.source):
        raise ConfigError(
            f"{origin}: no sample has a {condition.key!r} to compare with {condition.value!r}. "
            f"Filter on one of {value_choices(part)}."
        )
    return results


def _class_results(part: Part, labels: Collection[int]) -> Marks:
    return marks_of(label_scan(part), partial(_has_label, part.schema.target_kind, sorted(labels)), kinds=3)


def _has_label(kind: Target, labels: list[int], texts: list[str | None]) -> list[int]:
    wanted, results = set(labels), {}
    for text in set(texts) - {None}:
        with suppress(SampleError):
            results[text] = PASSES if kind.decode(text) in wanted else FAILS
    return [results.get(text, HAS_NO_VALUE) for text in texts]


def _tested(condition: Condition, values: list[Any]) -> list[int]:
    return [HAS_NO_VALUE if passes is None else PASSES if passes else FAILS for passes in map(condition.test, values)]


def select(dataset: Dataset, labels: Collection[int] | None, conditions: Sequence[Condition]) -> Dataset:
    """`dataset` has all samples of its sources."""
    if labels is None and not conditions:
        return dataset
    parts = []
    for part in dataset.filled_parts:
        results = [filter_results(part, condition) for condition in conditions]
        results += [] if labels is None else [_class_results(part, labels)]
        parts.append(replace(part, chosen=ids_with_mark(results, PASSES, part.source.origin)))
    if not any(map(len, parts)):
        raise ConfigError(f"{dataset.origin}: no sample is left after choosing classes and filtering. Loosen them.")
    return Dataset(parts)


def has_known_keys(parts: Sequence[Part]) -> bool:
    return all(can_scan(part.source, part.cache) for part in parts)


def is_kept(dataset: Dataset, keys: KeySet) -> NDArray[np.bool_]:
    return ~np.isin(np.concatenate([part.key_hashes() for part in dataset.parts]), keys.hashes)


def without(dataset: Dataset, keys: KeySet) -> Dataset:
    keep = is_kept(dataset, keys) if keys else None
    return dataset if keep is None or keep.all() else dataset.where(keep)
