"""Which of the training samples validate: a seeded share, or a fold of whole groups.

Checkpoints refer to the results, so they must never change.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Dataset, Part, ProbedSource
from wdsmodule.dataset.scan import NO_HASH, Scan
from wdsmodule.dataset.selection import labels_of, scan_of_values, value_choices
from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import composed
from wdsmodule.hashing import Groups, Purpose, digest_of, hash_of_text, hashed
from wdsmodule.ids import Ids, apportion
from wdsmodule.kinds.targets import Label
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.places import Record

Divided = Sequence[tuple[Dataset, Dataset]]  # for each training source, what is trained on and what is held out
_Marks = NDArray[np.bool_]
_WRITTEN_AS_FLOAT = re.compile(r"^(-?\d+)\.0+$")


def split_off(datasets: Sequence[Dataset], selection: Selection) -> Divided:
    """Return the rest and the held-out part of each data set, stratified by class where the labels are at hand."""
    parts = [part for dataset in datasets for part in dataset.filled_parts]
    if selection.split_by is None and selection.fold is None:
        marks = [_share_of(part, selection.val_split, selection.split_seed) for part in parts]
    else:
        marks = np.split(_fold_of(parts, selection), np.cumsum(list(map(len, parts)))[:-1])
    return divided_by(datasets, marks, selection)


def divided_by(datasets: Sequence[Dataset], marks: Sequence[_Marks], selection: Selection) -> Divided:
    """`marks` has the held-out samples of each filled part."""
    parts = [part for dataset in datasets for part in dataset.filled_parts]
    marks_of_part = dict(zip(parts, marks, strict=True))
    divided = []
    for dataset in datasets:
        rest = Dataset([part.where(~marks_of_part[part]) for part in dataset.filled_parts])
        held = Dataset([part.where(marks_of_part[part]) for part in dataset.filled_parts])
        if not len(rest) or not any(part_marks.any() for part_marks in marks):
            raise ConfigError(
                f"val_split={selection.val_split} of the {len(dataset):,} samples of {dataset.origin} leaves a split "
                "empty. Change it."
            )
        divided.append((rest, held))
    return divided


def _strata(part: Part) -> NDArray[np.integer]:
    is_stratified = isinstance(part.schema.target_kind, Label) and not part.source.storage.remote
    return labels_of(part) if is_stratified else np.zeros(len(part), np.int8)


def held_out(strata: NDArray[np.integer], ids: Ids, fraction: float, seed: int) -> _Marks:
    """Mark a seeded `fraction` of each stratum. Ids are ranked by a hash, so a changed filter moves few samples."""
    by_hash = np.argsort(hashed(seed, Purpose.HOLD_OUT, ids), kind="stable")
    groups = Groups(strata[by_hash].astype(np.int64) + 1)
    quotas = apportion(groups.sizes, round(fraction * len(ids)))
    rank = np.arange(len(ids)) - np.repeat(groups.starts[:-1], groups.sizes)
    marked = np.zeros(len(ids), bool)
    marked[by_hash[groups.members[rank < np.repeat(quotas, groups.sizes)]]] = True
    return marked


def _share_of(part: Part, fraction: float, seed: int) -> _Marks:
    strata, ids = _strata(part), part.source_ids(np.arange(len(part)))
    if part.source.contents.names_files:
        compute = partial(_held_out_files, part.key_hashes(as_stored=True), strata, ids, fraction, seed)
    else:
        compute = partial(held_out, strata, ids, fraction, seed)
    return part.cache.array(compute, slot=digest_of("held out", part.source.origin, fraction, seed), length=len(part))


def _held_out_files(file_hashes: Ids, strata: NDArray[np.integer], ids: Ids, fraction: float, seed: int) -> _Marks:
    """Hold out files and not rows, since several rows of a table may name one file, which must stay in one split."""
    _, first, file_of_row = np.unique(file_hashes, return_index=True, return_inverse=True)
    return held_out(strata[first], ids[first], fraction, seed)[file_of_row]


def _group_of(column: SourceColumn, record: Record) -> int | None:
    cell = column.find(record)
    if cell is None or not isinstance(cell.value, (str, int, float)) or cell.value != cell.value:
        return None
    is_whole = isinstance(cell.value, float) and cell.value.is_integer()  # as pandas keeps ids beside a gap
    text = _WRITTEN_AS_FLOAT.sub(r"\1", str(int(cell.value) if is_whole else cell.value).strip())
    return hash_of_text(composed(text)) if text else None


def _groups(part: Part, number: int, split_by: str | None) -> Ids:
    """Return a number for each sample's group. `number` tells the part from the others."""
    if split_by is None:
        if part.source.contents.names_files:
            return part.key_hashes(as_stored=True)
        return hashed(number, part.source_ids(np.arange(len(part)))).view(np.int64)
    return groups_of(part, split_by)


def group_scan(probed: ProbedSource, split_by: str) -> Scan:
    return scan_of_values(probed, "groups", split_by, _group_of)


def groups_of(part: Part, split_by: str, argument: str = "split_by") -> Ids:
    groups = part.chosen_of(group_scan(part, split_by).hashes())
    if lacking := int((groups == NO_HASH).sum()):
        remedy = (
            f"Set {argument} to one of {value_choices(part)}"
            if lacking == len(part)
            else "Give each a group, or leave them out with train_filter"
        )
        raise ConfigError(f"{part.source.origin}: {lacking:,} of {len(part):,} samples have no {split_by!r}. {remedy}.")
    return groups


def _fold_of(parts: Sequence[Part], selection: Selection) -> _Marks:
    """Mark the samples of the held-out fold. All parts are divided together, since a group may span sources."""
    identities = [part.identity for part in parts]  # a source that is listed twice has each sample twice in one group
    groups = np.concatenate([_groups(part, identities.index(part.identity), selection.split_by) for part in parts])
    strata = np.concatenate([_strata(part).astype(np.int64) for part in parts])
    share, seed, origin = selection.val_split, selection.split_seed, parts[0].source.origin
    shares = [share, 1 - share] if selection.fold is None else [1 / selection.folds] * selection.folds

    slot = digest_of("folds", origin, selection.split_by, shares, seed)
    folds = parts[0].cache.array(partial(_filled_folds, groups, strata, shares, seed), slot=slot, length=len(groups))
    if not np.bincount(folds, minlength=len(shares)).all():
        raise ConfigError(
            f"{origin} has {len(np.unique(groups)):,} groups, too few to fill {len(shares)} parts at "
            f"val_split={share}. Raise val_split, or set split_by to a field with more values."
        )
    return folds == (selection.fold or 0)


def _filled_folds(groups: Ids, strata: Ids, shares: Sequence[float], seed: int) -> NDArray[np.int16]:
    """Where each group is a class of its own, as identities are, stratifying would give all to the largest fold."""
    folds = assigned_folds(groups, strata, shares, seed)
    are_filled = np.bincount(folds, minlength=len(shares)).all()
    return folds if are_filled else assigned_folds(groups, np.zeros_like(strata), shares, seed)


def assigned_folds(groups: Ids, strata: Ids, shares: Sequence[float], seed: int) -> NDArray[np.int16]:
    """Give each group, the largest first, to the fold that lacks most of its classes. Return each sample's fold.

    >>> np.bincount(assigned_folds(np.arange(12) // 2, np.arange(12) // 6, [1 / 3] * 3, seed=0)).tolist()
    [4, 4, 4]
    """
    names, group_of_sample, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, class_of_sample, class_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    order = np.lexsort([hashed(seed, Purpose.HOLD_OUT, names), -sizes])
    turn_of_sample = np.argsort(order)[group_of_sample]
    cells, counts = np.unique(turn_of_sample * len(class_sizes) + class_of_sample, return_counts=True)
    turns, classes = np.divmod(cells, len(class_sizes))
    parts_of_classes = zip(turns.tolist(), classes.tolist(), (counts / class_sizes[classes]).tolist(), strict=True)

    held = [[0.0] * len(class_sizes) for _ in shares]  # of each class, the part that each fold has
    totals = [0] * len(shares)
    fold_of_turn = []
    for size, (_, run) in zip(sizes[order].tolist(), groupby(parts_of_classes, itemgetter(0)), strict=True):
        members = list(run)
        # By how much the sum of squared departures from a fold's share would grow. Ties go to the emptier fold.
        costs = [
            (
                round(sum(part * (2 * fold_held[label] + part) for _, label, part in members) / share, 15),
                (total + size) / share,
            )
            for fold_held, total, share in zip(held, totals, shares, strict=True)
        ]
        fold = costs.index(min(costs))
        for _, label, part in members:
            held[fold][label] += part
        totals[fold] += size
        fold_of_turn.append(fold)
    return np.array(fold_of_turn, np.int16)[turn_of_sample]
