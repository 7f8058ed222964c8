"""Doubts about the arguments that choose samples: classes, filters, folds and `exclude`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral

import numpy as np

from wdsmodule.config.keys import KeySet
from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Part
from wdsmodule.dataset.selection import FAILS, HAS_NO_VALUE, filter_keys, filter_results
from wdsmodule.doubts import Doubt
from wdsmodule.errors import listed
from wdsmodule.formats.names import column_name

_FOLD_COLUMN = re.compile(r"json:k?fold", re.IGNORECASE)
_NAMED_KEYS = 5


def unclear_selection(part: Part, selection: Selection, split: str) -> Iterator[Doubt]:
    origin, conditions = part.source.origin, selection.filter_of(split)
    for condition in conditions:
        results = filter_results(part, condition)
        if condition.comparison == "!=" and "," in str(condition.value) and not (results == FAILS).any():
            finding = f"{origin}: no {condition.key!r} is {condition.value!r}."
            yield Doubt("unclear_selection", finding, "For several values, list a filter for each.")
        if unknown := int((results == HAS_NO_VALUE).sum()):
            finding = f"{origin}: {unknown:,} samples have no {condition.key!r} to compare, and are left out."
            yield Doubt("unclear_selection", finding, "To keep them, give each a value.")
    # The second column of a table may be its fold or its patient, and no label.
    keys, guessed = [selection.split_by, *(condition.key for condition in conditions)], part.inference.guessed_target
    if column_name(guessed) in {column_name(key.removeprefix("json:")) for key in keys if key}:
        yield Doubt(
            "guessed_target",
            f"{origin} has only the column {guessed!r} to take as its target, but samples are chosen by it too.",
            "If it is the target, name it in target_key. Otherwise add a column of labels, or name a joined one in "
            "target_key.",
        )


def numbers_that_are_names(wanted: Collection[str | int], names: Sequence[str] | None) -> Iterator[Doubt]:
    for label in wanted:
        if isinstance(label, Integral) and names and str(label) in names and names[int(label)] != str(label):
            finding = f"The number {label} means the label of the class {names[int(label)]!r}."
            yield Doubt("unclear_selection", finding, f"For '{label}', use quotes.")


def stored_folds(part: Part, selection: Selection) -> Iterator[Doubt]:
    if selection.fold is None or selection.split_by is not None or not part.source.contents.names_files:
        return
    if column := next(filter(_FOLD_COLUMN.fullmatch, filter_keys(part)), None):
        yield Doubt(
            "stored_folds",
            f"{part.source.origin} has the column {column!r}, but fold={selection.fold} draws folds of its own.",
            "To keep the stored ones, use train_filter and val_filter. Otherwise set split_by, or take the column out.",
        )


def unclear_exclude(parts: Sequence[Part], keys: KeySet, *, are_all: bool) -> Iterator[Doubt]:
    """Unless the `parts` are all of the data, a key that they lack may be in the rest."""
    hashes = np.concatenate([np.empty(0, np.int64), *(part.key_hashes() for part in parts)])
    found, uses = np.unique(hashes[np.isin(hashes, keys.hashes)], return_counts=True)
    if len(several := found[uses > 1]):
        yield Doubt(
            "unclear_selection",
            "exclude has keys of several samples, in one split or in more, which are all left out: "
            f"{listed(keys.names_of(several), _NAMED_KEYS)}.",
            "To leave out only one, give the samples different keys.",
        )
    if not are_all:
        yield Doubt(
            "unclear_selection",
            "Not all keys of the data can be read in advance, so a key in exclude that matches nothing is not told.",
            "Give them as batches do.",
        )
    elif len(unknown := np.setdiff1d(keys.hashes, found, assume_unique=True)):
        example = next(part.source.read(np.zeros(1, np.int64), lambda field: 0)[0].key for part in parts if len(part))
        yield Doubt(
            "unclear_selection",
            f"exclude has keys that match nothing: {listed(keys.names_of(unknown), _NAMED_KEYS)}.",
            f"Give them as batches do, such as {example!r}.",
        )
