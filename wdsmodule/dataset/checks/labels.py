"""Doubts about labels, and about the class list that they make."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from wdsmodule.dataset.dataset import Part
from wdsmodule.doubts import Doubt
from wdsmodule.errors import listed
from wdsmodule.formats.names import split_folders
from wdsmodule.formats.source import DeclaredNames
from wdsmodule.kinds.labeler import as_number
from wdsmodule.schema.classes import ClassList, Vocabulary, labeler_for, unknown_classes
from wdsmodule.schema.infer import Inference

_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+|\d+[.,]?)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"[\s,;|+]+")
_IF_THEY_ARE_NAMES = "If they are class names, list them in classes."


def unlisted_shards(declared: DeclaredNames) -> Iterator[Doubt]:
    """A manifest's class names hold only for the shards that it lists."""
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
    """`inferences` are those of the data whose folders have made the class list."""
    if doubts := [doubt for inference in inferences for doubt in inference.folder_doubts]:
        yield doubts[0]
    elif inferences and len(classes.names or ()) == 1:
        yield Doubt(
            "guessed_classes",
            f"{origin} has one folder, so every sample gets the class {listed(classes.names or ())}.",
            "For unlabelled data set target_type='none'. Otherwise list it in classes.",
        )


def odd_class_list(classes: ClassList, vocabularies: Sequence[Vocabulary]) -> Iterator[Doubt]:
    """Check a list that follows from the data."""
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
    """Where training takes no labels, evaluation's classes are numbered by themselves."""
    if classes and set(classes) < of_training:
        yield Doubt(
            "class_count",
            f"The labels count the {len(classes):,} classes of {split}_dir, since training takes none, "
            f"but train_dir has {len(of_training):,}.",
            "To count those, list them in classes.",
        )


def target_unlike_training(part: Part, training: Sequence[Part]) -> Iterator[Doubt]:
    """A table without its labels may be left with just one other column, which then passes for them."""
    tables = [table for table in training if table.source.contents.names_files]
    origins = {table.schema.target.origin for table in tables} - {"", "json:column 2"}  # which has no name to go by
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
