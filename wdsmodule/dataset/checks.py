"""Doubts about which samples are chosen, and about the masks of several sources."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Integral

import numpy as np

from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Part
from wdsmodule.dataset.selection import FAILS, HAS_NO_VALUE, distinct_values, filter_keys, filter_results
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import listed
from wdsmodule.formats.names import column_name, split_of
from wdsmodule.kinds.boxes import Boxes
from wdsmodule.kinds.pairs import MIXED_MODES, modes_clash

_MOST_SCANNED_SAMPLES = 5_000_000
_FOLD_COLUMN = re.compile(r"json:k?fold", re.IGNORECASE)


def unclear_selection(part: Part, selection: Selection, split: str) -> Iterator[Notice]:
    origin, conditions = part.source.origin, selection.filter_of(split)
    for condition in conditions:
        results = filter_results(part, condition)
        if condition.comparison == "!=" and "," in str(condition.value) and not results.count(FAILS):
            finding = f"{origin}: no {condition.key!r} is {condition.value!r}."
            yield Doubt("unclear_selection", finding, "For several values, list a filter for each.")
        if unknown := results.count(HAS_NO_VALUE):
            yield Remark(
                f"{origin}: {unknown:,} samples have no {condition.key!r} to compare, so the filter drops them."
            )
    # The second column of a table may be its fold or its patient, and no label.
    guessed = part.inference.guessed_target
    if _is_among(guessed, [selection.split_by, *(condition.key for condition in conditions)]):
        yield Doubt(
            "guessed_target",
            f"{origin} has only the column {guessed!r} to take as its target, but samples are chosen by it too.",
            "If it is the target, name it in target_key. Otherwise add a column of labels, or name a joined one in "
            "target_key.",
        )


def _is_among(column: str, keys: Iterable[str | None]) -> bool:
    return column_name(column.removeprefix("json:")) in {column_name(key.removeprefix("json:")) for key in keys if key}


def unused_split_column(part: Part, selection: Selection, split: str) -> Iterator[Doubt]:
    """Find samples that a stored value assigns to different splits. Of large or remote data, only the probe tells."""
    column, conditions = part.inference.split_column, selection.filter_of(split)
    if not column or split == "predict" or _is_among(column, (condition.key for condition in conditions)):
        return
    source = part.source
    is_quick_to_scan = not source.storage.remote and not source.contents.is_costly_to_scan
    if source.contents.names_files or (is_quick_to_scan and len(source) <= _MOST_SCANNED_SAMPLES):
        yield from mixed_splits(part.source.origin, column, distinct_values(part, f"json:{column}"))
    elif not conditions:
        yield from mixed_splits(part.source.origin, column, part.inference.split_values)


def mixed_splits(origin: str, column: str, values: Collection[str]) -> Iterator[Doubt]:
    values = sorted(set(values) - {""})
    if column_name(column).startswith("is_"):
        is_mixed = len(values) > 1
        of_training = max(values, default="") if split_of(column) == "train" else min(values, default="")
    elif column_name(column) in ("split", "partition") and set(values) <= {"0", "1", "2"}:  # as in CelebA
        is_mixed, of_training = len(values) > 1, "0"
    else:
        is_mixed = len(set(map(split_of, values))) > 1
        of_training = next((value for value in values if split_of(value) == "train"), "train")
    if is_mixed:
        yield Doubt(
            "mixed_splits",
            f"{origin} has the column {column!r} with the values {listed(values, 5)}, and nothing chooses by it.",
            f"Set train_filter='{column} == {of_training}', and val_filter likewise.",
        )


def mixed_split_folders(origin: str, folders: Collection[str]) -> Iterator[Doubt]:
    if len(set(map(split_of, folders))) > 1:
        yield Doubt(
            "mixed_splits",
            f"{origin} has samples in the folders {listed(sorted(folders))}, and all would be read as one split.",
            "Give each split a path or a pattern of its own, after unpacking any tars. If they are classes, list "
            "them in classes.",
        )


def unlike_masks(parts: Sequence[Part]) -> Iterator[Doubt]:
    """Find sources whose masks differ in their mode. Those of one source are compared by their kind."""
    first_with: dict[str, tuple[str, str]] = {}
    for part in parts:
        for name, mode in part.schema.mask_modes.items():
            origin, first_mode = first_with.setdefault(name, (part.source.origin, mode))
            if modes_clash(mode, first_mode):
                finding = (
                    f"{origin} has masks of the mode {first_mode} in {name!r}, and {part.source.origin} of {mode}."
                )
                yield Doubt("mask_values", finding, MIXED_MODES)


def numbers_that_are_names(wanted: Collection[str | int], names: Sequence[str] | None) -> Iterator[Doubt]:
    for label in wanted:
        if isinstance(label, Integral) and names and str(label) in names and names[int(label)] != str(label):
            finding = f"The number {label} means the label of the class {names[int(label)]!r}."
            yield Doubt("unclear_selection", finding, f"Write '{label}' or {names[int(label)]!r}, in quotes.")


def stored_folds(part: Part, selection: Selection) -> Iterator[Doubt]:
    """Stored folds often keep a patient's images together, which new ones would not."""
    if not selection.val_split or selection.split_by is not None or not part.source.contents.names_files:
        return
    column = next(filter(_FOLD_COLUMN.fullmatch, filter_keys(part)), None)
    if column and not _is_among(column, (condition.key for condition in selection.train_filter)):
        name = column.removeprefix("json:")
        yield Doubt(
            "stored_folds",
            f"{part.source.origin} has the column {name!r}, but val_split draws folds of its own.",
            f"To keep the stored ones, give it as val_dir too, with train_filter='{name} != 0' and "
            f"val_filter='{name} == 0' in the place of val_split.",
        )


def one_box_in_each_row(part: Part) -> Iterator[Doubt]:
    """Each row of a table is a sample, which would lack the other objects of its image."""
    names = [column.name for column in part.schema.columns if isinstance(column.kind, Boxes)]
    if names and part.source.contents.names_files and len(np.unique(part.key_hashes())) < len(part):
        yield Doubt(
            "unclear_boxes",
            f"{part.source.origin} has several rows for one image, each of which would get only its own {names[0]!r}.",
            "Pass a DataFrame with one row for each image, whose cells hold lists.",
        )
