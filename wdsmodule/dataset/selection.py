"""Choosing samples without repacking: by class, by a stored value, and a held-out split."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.config.conditions import Condition
from wdsmodule.dataset import advice
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.joined_data import outlines
from wdsmodule.dataset.keys import places_named
from wdsmodule.dataset.places import Record
from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.schema import Choice, Column
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed, warn
from wdsmodule.formats.source import Source, everything
from wdsmodule.hashing import Groups, Purpose, digest_of, hashed
from wdsmodule.ids import Ids, apportion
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


def _scalar(column: Column, record: Record) -> Any:
    cell = column.find(record)
    return cell.value if cell and isinstance(cell.value, (str, int, float)) else None


def _passing(part: Part, condition: Condition) -> NDArray[np.bool_]:
    source, key = part.source, condition.key
    column = Column(key, (Choice(key, places_named(key, outlines(part.joins))),), Plain(key))
    scan = part.scan(f"values of {key!r}", column, _scalar)
    codes = {True: 1, False: 0, None: -1}
    try:
        results = scan.column(
            lambda values: [codes[condition.test(v)] for v in values], np.int8, meaning=repr(condition)
        )
    except Ambiguous as error:
        raise ConfigError(f"{source.origin}: {condition.key!r} {error}") from None
    if (unknown := int((results < 0).sum())) == len(results):
        (first,) = part.records(np.zeros(1, np.int64), [everything] * len(part.wanted))
        choices = listed(advice.value_keys(first), 40) if isinstance(first, Record) else "its fields"
        raise ConfigError(
            f"{source.origin}: no sample has a {condition.key!r} to compare with {condition.value!r}. "
            f"Filter on one of {choices}."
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


def held_out(strata: NDArray[np.integer], ids: Ids, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Mark a seeded `fraction` of each stratum. Each id has a fixed lot, so a changed filter moves few samples."""
    by_lot = np.argsort(hashed(seed, Purpose.HOLD_OUT, ids), kind="stable")
    groups = Groups(strata[by_lot].astype(np.int64) + 1)
    quotas = apportion(groups.sizes, round(fraction * len(ids)))
    rank = np.arange(len(ids)) - np.repeat(groups.starts[:-1], groups.sizes)
    marked = np.zeros(len(ids), bool)
    marked[by_lot[groups.members[rank < np.repeat(quotas, groups.sizes)]]] = True
    return marked


def _file_numbers(source: Source, ids: Ids) -> list[int]:
    return [xxhash.xxh3_64_intdigest(sample.key.encode()) >> 1 for sample in source.read(ids, lambda field: 0)]


def _files(part: Part) -> Ids:
    """Number the files that a table's rows name."""
    source = part.source
    return Scan(source, part.cache, "file names", partial(_file_numbers, source), source.revision(), "").column(
        list, np.int64, meaning="numbers"
    )


def _held_out_of(part: Part, fraction: float, seed: int) -> NDArray[np.bool_]:
    source = part.source
    stratified = isinstance(part.schema.target_kind, Label) and not source.storage.remote
    strata = labels_of(part) if stratified else np.zeros(len(part), np.int8)
    ids = part.source_ids(np.arange(len(part)))

    def compute() -> NDArray[np.bool_]:
        if not source.contents.names_files:
            return held_out(strata, ids, fraction, seed)
        # Several rows may name one file, which must stay in one split.
        _, first, file_of_row = np.unique(_files(part)[ids], return_index=True, return_inverse=True)
        return held_out(strata[first], ids[first], fraction, seed)[file_of_row]

    slot = digest_of("held out", source.origin, fraction, seed)
    inputs = xxhash.xxh3_128_hexdigest(strata.tobytes()), part.choice_digest(), source.fingerprints.names
    return part.cache.array(digest_of(slot, inputs), compute, slot=slot, length=len(part))


def split_off(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Return the rest and the held-out part, stratified by class where the labels are at hand."""
    rest, held = [], []
    for part in dataset.filled_parts:
        marked = _held_out_of(part, fraction, seed)
        rest.append(part.where(~marked))
        held.append(part.where(marked))
    if not any(map(len, held)) or not any(map(len, rest)):
        raise ConfigError(
            f"val_split={fraction} of the {len(dataset):,} samples of {dataset.origin} leaves a split empty. Change it."
        )
    return Dataset(rest), Dataset(held)


def shared_files(one: Part, other: Part) -> int:
    """Count the files that two different tables both name."""
    roots = one.source.contents.file_root, other.source.contents.file_root
    if roots[0] is None or roots[0] != roots[1] or one.source.origin == other.source.origin:
        return 0
    return int(np.isin(np.unique(one.chosen_of(_files(one))), _files(other)).sum())
