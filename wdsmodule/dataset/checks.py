"""The doubts about opened data. Each check is a plain function of settled values, and yields what it finds."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.keys import KeySet
from wdsmodule.config.sections import Selection
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.selection import FAILS, HAS_NO_VALUE, filter_keys, filter_results
from wdsmodule.doubts import Doubt
from wdsmodule.errors import listed
from wdsmodule.formats.names import column_name, split_folders
from wdsmodule.formats.shard_list import shard_identities
from wdsmodule.formats.source import DeclaredNames, Source, UnopenedSource
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, starts_of
from wdsmodule.kinds.labeler import as_number
from wdsmodule.schema.classes import ClassList, Vocabulary, labeler_for, unknown_classes
from wdsmodule.schema.infer import Inference

_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+|\d+[.,]?)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"[\s,;|+]+")
_IF_THEY_ARE_NAMES = "If they are class names, list them in classes."

_FOLD_COLUMN = re.compile(r"json:k?fold", re.IGNORECASE)
_NAMED_KEYS = 5


def unlisted_shards(declared: DeclaredNames) -> Iterator[Doubt]:
    """Find shards that their manifest does not list, for which its class names may be wrong."""
    if not (shards := declared.unlisted_shards):
        return
    names = listed([file.location.name for file in shards], 3)
    finding = f"{shards[0].location.parent} has shards that its manifest does not list, or with other sizes: {names}."
    remedy = "Keep each pack in its own directory, and list those. If all share one class list, set classes."
    if declared.has_foreign_pack:
        yield Doubt(
            "foreign_shards", f"{finding} They are from another `pack`, whose labels may mean other classes.", remedy
        )
    else:
        yield Doubt("unlisted_shards", f"{finding} Their labels get that manifest's class names.", remedy)


def splits_as_classes(vocabulary: Vocabulary, given: ClassList) -> Iterator[Doubt]:
    splits = split_folders(vocabulary.names or ()) if vocabulary.by_name and not given.names else []
    if len(splits) > 1:
        yield Doubt(
            "splits_as_classes",
            f"{vocabulary.origin} has the folders {listed(splits)}, which are splits and not classes.",
            "Give each split a path or tar of its own. If they are classes, list them in classes.",
        )


def guessed_classes(inferences: Sequence[Inference], origin: str, classes: ClassList) -> Iterator[Doubt]:
    """Doubt a class list that was made from folder names. `inferences` are those of the sources with these folders."""
    if doubts := [doubt for inference in inferences for doubt in inference.folder_doubts]:
        yield doubts[0]
    elif inferences and len(classes.names or ()) == 1:
        yield Doubt(
            "guessed_classes",
            f"{origin} has one folder, so every sample gets the class {listed(classes.names or ())}.",
            "For unlabelled data set target_type='none'. Otherwise list it in classes.",
        )


def odd_class_list(classes: ClassList, vocabularies: Sequence[Vocabulary]) -> Iterator[Doubt]:
    """Check a class list that was learnt from the data, and not given by the user."""
    origin, names = vocabularies[0].origin, classes.names or ()
    if 0 < len(names) < (classes.count or 0):
        yield Doubt(
            "class_count",
            f"{origin} has {len(names):,} classes, which get the labels 0 to {len(names) - 1}, but "
            f"num_classes={classes.count}.",
            f"If they are some of a larger set, give all its names in classes. Otherwise set num_classes={len(names)}.",
        )
    if any(vocabulary.by_name for vocabulary in vocabularies) and all(name.isdecimal() for name in names):
        moved = ((name, label) for label, name in enumerate(names) if int(name) != label)
        for name, label in islice(moved, 1):
            yield Doubt(
                "odd_labels",
                f"{origin} has numeric class names, which are sorted as text, as torchvision does: {name!r} gets the "
                f"label {label}.",
                "For another order, list the names in classes.",
            )


def partly_other_classes(vocabulary: Vocabulary, classes: ClassList) -> Iterator[Doubt]:
    """Check data that keeps its own class list, although one from elsewhere, such as a checkpoint's, was at hand."""
    if vocabulary.names is None or (classes.names is None and not vocabulary.by_name):
        return
    total = len(vocabulary.names)
    unknown = len(unknown_classes(vocabulary, labeler_for(vocabulary, classes, given=ClassList())))
    if unknown < total or (classes.names is None and total < (classes.count or 0)):
        yield Doubt(
            "changed_evaluation",
            f"{vocabulary.origin} has classes that {classes.owner} does not name, so it keeps a list of its own.",
            "If its labels must match the model's, give the model's names in classes.",
        )


def fewer_classes_than_training(split: str, classes: Collection[str], of_training: set[str]) -> Iterator[Doubt]:
    """Where training takes no labels, an evaluation split makes the class list. Check that it lacks no class."""
    if classes and set(classes) < of_training:
        yield Doubt(
            "class_count",
            f"The labels count the {len(classes):,} classes of {split}_dir, since training takes none, "
            f"but train_dir has {len(of_training):,}.",
            "To count those, list them in classes.",
        )


def target_unlike_training(part: Part, training: Sequence[Part]) -> Iterator[Doubt]:
    """Doubt a guessed target column that is not training's target.

    A table without its labels may be left with just one other column, which is then mistaken for the labels.
    """
    tables = [table for table in training if table.source.contents.names_files]
    origins = {table.schema.target.origin for table in tables} - {"", "json:column 2"}  # "column 2" is no real name
    if origins and part.schema.target.origin not in origins:
        yield Doubt(
            "guessed_target",
            f"{part.source.origin} has only the column {part.inference.guessed_target!r} to take as its target, "
            f"while training's is {min(origins)!r}.",
            "If that is right, give target_key by split. For data to predict on without targets, take the column out.",
        )


def odd_labels(vocabulary: Vocabulary, given: ClassList, *, defines_classes: bool) -> Iterator[Doubt]:
    """Find labels that can be read as they are, but were probably meant otherwise."""
    tally = vocabulary.tally or {}
    if not vocabulary.by_name:
        yield from _odd_numbers(vocabulary.origin, tally, given, defines_classes=defines_classes)
    elif given.names is None:
        yield from _odd_names(vocabulary.origin, tally)


def _odd_names(origin: str, tally: Mapping[str, int]) -> Iterator[Doubt]:
    fractions = [text for text in tally if _FRACTION.fullmatch(text) and as_number(text) is None]
    if fractions and 2 * sum(map(bool, map(_FRACTION.fullmatch, tally))) > len(tally):
        yield Doubt(
            "odd_labels",
            f"{origin} has labels that are not whole numbers, such as {listed(fractions, 3)}, and each becomes a "
            "class.",
            f"For scores, set target_type='value'. {_IF_THEY_ARE_NAMES}",
        )
    elif several := [text for text in tally if _lists_several(text, tally)]:
        yield Doubt(
            "odd_labels",
            f"{origin} seems to have several labels in one, such as {listed(several, 3)}, and each combination becomes "
            "a class.",
            f"To keep them apart, set target_type='multilabel'. {_IF_THEY_ARE_NAMES}",
        )


def _lists_several(text: str, known: Collection[str]) -> bool:
    parts = _SEPARATORS.split(text)
    is_written_as_list = text.startswith("[") and text.endswith("]")
    are_all_labels = all(part in known or part.isdecimal() for part in parts)
    return len(parts) > 1 and (is_written_as_list or are_all_labels or ("|" in text and parts[0] in known))


def _odd_numbers(origin: str, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool) -> Iterator[Doubt]:
    numbers = {number for number in map(as_number, tally) if number is not None}
    if numbers == {-1, 1} and set(given.names or ()) != {"-1", "1"}:
        yield Doubt(
            "odd_labels",
            f"{origin} has only the labels 1 and -1, and -1 means unlabelled, so those samples are left out.",
            "If they are the negative examples, set classes=['-1', '1'].",
        )
    if len(numbers) < 2 or min(numbers) != 1:
        return
    count = len(given.names) if given.names else given.count
    finding = f"{origin} has labels from 1 to {max(numbers)}, but classes count from 0"
    if max(numbers) == count:
        remedy = "Put a placeholder first in classes" if given.names else f"Set num_classes={count + 1}"
        remedy += ", or renumber the labels."
        if given.names and len(numbers) == count:
            yield Doubt("labels_from_one", f"{finding}, so each would get the next one's name.", remedy)
        else:
            yield Doubt("odd_labels", f"{finding}, so the last class is out of range and left out.", remedy)
    elif count is None and defines_classes and len(numbers) == max(numbers):
        remedy = f"Renumber the labels, or set num_classes={max(numbers) + 1}."
        yield Doubt("odd_labels", f"{finding}, so there is an empty class 0.", remedy)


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
    keys = [selection.split_by, *(condition.key for condition in conditions)]
    guessed = part.inference.guessed_target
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
    """Find keys in `exclude` that match several samples or none. `are_all` says that `parts` are all of the data."""
    hashes = np.concatenate([np.empty(0, np.int64), *(part.key_hashes() for part in parts)])
    matched, uses = np.unique(hashes[np.isin(hashes, keys.hashes)], return_counts=True)
    if len(several := matched[uses > 1]):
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
    elif len(unknown := np.setdiff1d(keys.hashes, matched, assume_unique=True)):
        example = next(part.source.read(np.zeros(1, np.int64), lambda field: 0)[0].key for part in parts if len(part))
        yield Doubt(
            "unclear_selection",
            f"exclude has keys that match nothing: {listed(keys.names_of(unknown), _NAMED_KEYS)}.",
            f"Give them as batches do, such as {example!r}.",
        )


def may_overlap(source: UnopenedSource, other: UnopenedSource) -> bool:
    """Say whether two sources may share samples.

    Shards are compared without opening them, so that evaluation opens the training data only if it has to.
    """
    if source.shards or other.shards:
        return bool(_is_among(source, other).any())
    trees = [source.open().storage.tree, other.open().storage.tree]
    if None in trees:  # a table's rows may name any file
        return True
    first, second = (Path(os.path.realpath(tree or "")) for tree in trees)
    return first.is_relative_to(second) or second.is_relative_to(first)


def _is_among(source: UnopenedSource, other: UnopenedSource) -> NDArray[np.bool_]:
    """Mark the shards of `source` that `other` has too."""
    return np.isin(shard_identities(source.shards), shard_identities(other.shards))


def _identities(part: Part, other: Part) -> Ids:
    """Return a number that identifies each of a part's samples, leaving out the shards that `other` lacks."""
    source = part.source
    if source.contents.file_root is not None:
        revision = digest_of(source.revision(), os.path.realpath(source.contents.file_root))
        return part.chosen_of(Scan(source, part.cache, "file paths", _read_identities, revision).hashes())
    starts = starts_of(part.block_sizes)
    blocks = np.flatnonzero(_is_among(source, other.source)) if source.shards else [0]
    ids = np.concatenate([np.arange(starts[block], starts[block + 1]) for block in blocks])
    return source.identities(part.source_ids(ids))


def _read_identities(source: Source, ids: Ids) -> list[int]:
    return source.identities(ids).tolist()


def _shared_samples(part: Part, trained: Sequence[Part]) -> int:
    """Count a part's samples that training holds."""
    shared = np.empty(0, np.int64)
    for other in trained:
        if len(other) and may_overlap(part.source, other.source):
            identities = _identities(part, other)
            in_both = identities[np.isin(identities, _identities(other, part))]
            shared = np.concatenate([shared, in_both[~np.isin(in_both, shared)]])
    return len(shared)


def shared_image_root(part: Part, trained: Sequence[Part]) -> Iterator[Doubt]:
    """Find a table to predict on that names training's files. It often means files of those names in another folder."""
    is_training_table = any(table.source.origin == part.source.origin for table in trained)
    if not is_training_table and (count := _shared_samples(part, trained)):
        yield Doubt(
            "overlap",
            f"{part.source.origin} names {count:,} of training's files in {part.source.contents.file_root}.",
            "If its own lie elsewhere, or to settle this, give image_root={'train': ..., 'predict': ...}.",
        )


def overlap(
    dataset: Dataset, config: Config, trained: Sequence[Part], training_sources: Sequence[UnopenedSource]
) -> Iterator[Doubt]:
    """Find evaluation samples that are trained on. `trained` is empty for a stream, which uses all of its sources."""
    count = 0
    for part in dataset.filled_parts:
        if trained:
            count += _shared_samples(part, trained)
        elif part.source.shards:
            is_streamed = np.any([_is_among(part.source, source) for source in training_sources], axis=0)
            count += int(part.block_sizes[is_streamed].sum())
    if count:
        yield Doubt(
            "overlap",
            f"{count:,} of the {len(dataset):,} {config.split} samples of {dataset.origin} are training samples too.",
            f"{_overlap_remedy(dataset.filled_parts[0], config, trained)}. "
            "To hold out a part of the training data, set val_split in the place of val_dir.",
        )


def _overlap_remedy(part: Part, config: Config, trained: Sequence[Part]) -> str:
    split = config.split
    has_filters = config.selection.train_filter or config.selection.val_filter
    is_same_source = any(other.source.origin == part.source.origin for other in trained)
    column = part.inference.split_column if is_same_source else ""
    if has_filters and is_same_source:
        remedy = "Give train_filter and val_filter conditions that no sample meets both of"
    elif column:
        remedy = f"Choose by its column: train_filter='{column} == train' and val_filter='{column} == {split}'"
    elif part.source.contents.names_files and is_same_source:
        remedy = "Give each split its own rows, as a DataFrame or by filters"
    elif part.source.contents.names_files:
        remedy = f"If each table has its own folder of images, set image_root={{'train': ..., '{split}': ...}}"
    else:
        remedy = "Give each split a path of its own"
    return remedy
