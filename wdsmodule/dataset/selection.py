"""Choosing samples without repacking: by class, by a stored value, and a held-out split."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.dataset.catalog import labels_of
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.fields import Fields, Picker
from wdsmodule.dataset.scan import Scan, measure_fields
from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats.source import Source
from wdsmodule.hashing import Groups, Purpose, hashed
from wdsmodule.ids import Ids, apportion
from wdsmodule.sample import Sample

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(==|!=|>=|<=|>|<)\s*([^<>=\s].*?)\s*")


@dataclass(frozen=True)
class Condition:
    """`key operator value`, parsed and never evaluated as code."""

    key: str
    comparison: str
    value: str | float | bool

    @classmethod
    def parse(cls, text: str) -> Condition:
        """
        >>> Condition.parse("json:aesthetic >= 5")
        Condition(key='json:aesthetic', comparison='>=', value=5)
        """
        match = _CONDITION.fullmatch(text)
        if not match or (match[3][0] not in "'\"" and re.search(r"[<>]|[=!]=", match[3])):
            raise ConfigError(
                f"The filter {text!r} is not 'key operator value' with one of {list(_COMPARISONS)}. "
                "Write it like 'json:aesthetic >= 5', and several as a list."
            )
        key, comparison, written = match.groups()
        try:
            value = json.loads(written.lower() if written in ("True", "False") else written)
        except ValueError:
            value = written.strip("'")
        if not isinstance(value, (str, int, float)) or (isinstance(value, str) and comparison not in ("==", "!=")):
            raise ConfigError(f"The filter {text!r} compares with {written}, which is no number. Write it like 5.5.")
        return cls(key, comparison, value)

    def test(self, stored: Any) -> bool | None:
        """Return None if the stored value is absent or of another kind. A CSV holds its numbers as text."""
        if stored is None:
            return None
        if isinstance(self.value, bool):
            stored = {"true": True, "1": True, "false": False, "0": False}.get(str(stored).strip().lower())
        elif isinstance(self.value, str):
            stored = str(stored)
        else:
            try:
                stored = float(stored)
            except ValueError:
                return None
        return None if stored is None or stored != stored else _COMPARISONS[self.comparison](stored, self.value)

    def measure(self, source: Source, picker: Picker, ids: Ids) -> list[Any]:
        def scalar(fields: Fields) -> Any:
            return value if isinstance(value := fields.get(self.key, "the filter"), (str, int, float)) else None

        return measure_fields(source, picker, ids, picker.quota(media_bytes=0, target=False, keys=[self.key]), scalar)


def conditions(filters: str | Sequence[str] | None) -> list[Condition]:
    return [Condition.parse(text) for text in ([filters] if isinstance(filters, str) else filters or ())]


def _passing(part: Part, condition: Condition) -> NDArray[np.bool_]:
    source, picker = part.source, part.reader.picker
    scan = Scan(source, picker, f"values of {condition.key!r}", condition.measure)
    codes = {True: 1, False: 0, None: -1}
    results = scan.column(lambda values: [codes[condition.test(value)] for value in values], np.int8)
    if (unknown := int((results < 0).sum())) == len(results):
        (first,) = source.read(np.zeros(1, np.int64))
        choices = Fields(first, picker.options.limits).choices() if isinstance(first, Sample) else "its fields"
        raise ConfigError(
            f"{source.origin}: no sample has a {condition.key!r} to compare with {condition.value!r}. "
            f"Filter on one of {choices}."
        )
    if unknown:
        warn(f"{source.origin}: {unknown:,} samples have no {condition.key!r} to compare, and are left out.")
    return (results if part.chosen is None else results[part.chosen]) > 0


def class_labels(wanted: Collection[str | int], names: Sequence[str] | None, count: int | None) -> list[int]:
    """Return the labels of classes given by name or, as integers, by label."""
    labels = []
    for item in wanted:
        if isinstance(item, str) and names and item in names:
            labels.append(list(names).index(item))
        elif str(item).isdecimal() and (count is None or int(item) < count):
            labels.append(int(item))
        else:
            raise ConfigError(f"There is no class {item!r}. Choose from {listed(names or range(count or 0))}.")
    return labels


def select(dataset: Dataset, labels: Collection[int] | None, conditions: Sequence[Condition]) -> Dataset:
    if labels is None and not conditions:
        return dataset
    parts = []
    for part in (part for part in dataset.parts if len(part)):
        if labels is not None:
            part = part.where(np.isin(labels_of(part), list(labels)))
        for condition in conditions:
            part = part.where(_passing(part, condition))
        parts.append(part)
    if not any(map(len, parts)):
        raise ConfigError(f"{dataset.origin}: no sample is left after choosing classes and filtering. Loosen them.")
    return Dataset(parts)


def held_out(strata: NDArray[np.integer], ids: Ids, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Mark a seeded `fraction` of each stratum. Each id has a fixed lot, so a changed filter moves few samples."""
    by_lot = np.argsort(hashed(seed, Purpose.HOLD_OUT, ids), kind="stable")
    groups = Groups(strata[by_lot].astype(np.int64) + 1)
    quotas = apportion(groups.sizes, round(fraction * len(ids)))
    rank = np.arange(len(ids)) - np.repeat(groups.starts[:-1], groups.sizes)
    marked = np.zeros(len(ids), bool)
    marked[by_lot[groups.members[rank < np.repeat(quotas, groups.sizes)]]] = True
    return marked


def _files(part: Part) -> Ids:
    """Number the files that a table's rows name."""

    def measure(source: Source, _: Picker, ids: Ids) -> list[Any]:
        return [xxhash.xxh3_64_intdigest(sample.key.encode()) >> 1 for sample in source.read(ids, lambda _: 0)]

    return Scan(part.source, part.reader.picker, "file names", measure).column(list, np.int64)


def split_off(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Return the rest and the held-out part, stratified by class where the labels are at hand."""
    rest, held = [], []
    for part in (part for part in dataset.parts if len(part)):
        stratified = part.reader.labeler is not None and not part.source.remote
        strata = labels_of(part) if stratified else np.zeros(len(part), np.int8)
        ids = part.source_ids(np.arange(len(part)))
        if part.source.backend == "table":  # several rows may name one file, which must stay in one split
            _, first, file_of_row = np.unique(_files(part)[ids], return_index=True, return_inverse=True)
            marked = held_out(strata[first], ids[first], fraction, seed)[file_of_row]
        else:
            marked = held_out(strata, ids, fraction, seed)
        rest.append(part.where(~marked))
        held.append(part.where(marked))
    if not any(map(len, held)) or not any(map(len, rest)):
        raise ConfigError(
            f"val_split={fraction} of the {len(dataset):,} samples of {dataset.origin} leaves a split empty. Change it."
        )
    return Dataset(rest), Dataset(held)
