"""Doubts about labels: signs that the stored ones, or the class list, have a second reading."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from wdsmodule.config.class_names import NamesOfFile, is_placeholder
from wdsmodule.dataset.dataset import Part
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import SampleError, listed
from wdsmodule.formats.names import split_folders
from wdsmodule.formats.source import DeclaredNames
from wdsmodule.kinds.labeler import UNKNOWN_CLASS, Labeler, as_number
from wdsmodule.schema.classes import ClassList, Vocabulary, labeler_for, unknown_classes
from wdsmodule.schema.infer import Inference

_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+|\d+[.,]?)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"[\s,;|+]+")
_IF_THEY_ARE_NAMES = "If they are class names, list them in classes."
_SYNSET = re.compile(r"n\d{8}")
_LEAST_ID, _IDS_PER_CLASS = 100_000, 100  # labels that reach so far, with such gaps, are ids


def unlisted_shards(declared: DeclaredNames) -> Iterator[Doubt]:
    """Find shards that their manifest does not list, for which its class names may be wrong."""
    if not (shards := declared.unlisted_shards):
        return
    names = listed([file.location.name for file in shards], 3)
    finding = f"{shards[0].location.parent} has shards that its manifest does not list, or with other sizes: {names}."
    remedy = "Keep each pack in its own directory, and list those. If all share one class list, set classes."
    yield Doubt("unlisted_shards", f"{finding} Their labels may mean other classes.", remedy)


def header_among_classes(vocabulary: Vocabulary, given: ClassList) -> Iterator[Doubt]:
    names = given.names
    if not isinstance(names, NamesOfFile) or not names.may_have_header:
        return
    used = len(vocabulary.names or ()) if vocabulary.by_name else vocabulary.count
    if used == len(names) - 1 and names[0] not in (vocabulary.names or ()):
        yield Doubt(
            "class_count",
            f"{vocabulary.origin} has one class fewer than the file of classes, whose first line is {names[0]!r}.",
            "If that is a header, change it to 'name'. If it is a class, add such a header.",
        )


def splits_as_classes(vocabulary: Vocabulary, given: ClassList) -> Iterator[Doubt]:
    splits = split_folders(vocabulary.names or ()) if vocabulary.by_name and not given.names else []
    if len(splits) > 1:
        yield Doubt(
            "guessed_classes",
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


def odd_class_list(classes: ClassList, vocabularies: Sequence[Vocabulary], *, is_trained: bool) -> Iterator[Notice]:
    """Check a class list that was learnt from the data, and not given by the user."""
    origin, names = vocabularies[0].origin, classes.names or ()
    if 0 < len(names) < (classes.count or 0):
        finding = (
            f"{origin} has {len(names):,} classes, which get the labels 0 to {len(names) - 1}, but "
            f"num_classes={classes.count}."
        )
        remedy = (
            f"If they are some of a larger set, give all its names in classes. Otherwise set num_classes={len(names)}."
        )
        # A model that learns these labels only has outputs to spare, unless it knows these classes under others.
        is_harmless = is_trained and not all(map(_SYNSET.fullmatch, names))
        yield Remark(finding) if is_harmless else Doubt("class_count", finding, remedy)
    if any(vocabulary.by_name for vocabulary in vocabularies) and (moved := _moved_number(names)):
        yield Remark(f"{origin} has numeric class names, which are sorted as text, as torchvision does: {moved}.")


def _moved_number(names: Sequence[str]) -> str | None:
    """If all names are numbers, describe one that is not its own label."""
    if not all(name.isdecimal() for name in names):
        return None
    return next((f"{name!r} has the label {label}" for label, name in enumerate(names) if int(name) != label), None)


def numbers_beside_numeric_names(vocabulary: Vocabulary, labeler: Labeler) -> Iterator[Doubt]:
    """Check bare numbers against a class list that the user has not given."""
    if vocabulary.names is None and not labeler.by_name and (moved := _moved_number(labeler.names)):
        yield Doubt(
            "odd_labels",
            f"{vocabulary.origin} has numbers as labels, and the classes are named by numbers too, where {moved}. "
            "So a number may be a class's name or its label.",
            "List the names in classes, in the order that makes each number its class's place.",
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
            "If that is right, give target_key by split. For data to predict on without targets, give target_type by "
            "split, with 'none' for predict.",
        )


def odd_labels(vocabulary: Vocabulary, given: ClassList, *, defines_classes: bool) -> Iterator[Notice]:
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


def _odd_numbers(origin: str, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool) -> Iterator[Notice]:
    numbers = {number for number in map(as_number, tally) if number is not None}
    if numbers == {-1, 1} and set(given.names or ()) != {"-1", "1"}:
        yield Doubt(
            "odd_labels",
            f"{origin} has only the labels 1 and -1, and -1 means unlabelled, so those samples would be left out.",
            "If they are the negative examples, set classes=['-1', '1'].",
        )
    if not defines_classes or not numbers:
        return
    if max(numbers) >= max(_LEAST_ID, _IDS_PER_CLASS * len(numbers)):
        yield Doubt(
            "odd_labels",
            f"{origin} has only {len(numbers):,} different labels, but they run up to {max(numbers):,}.",
            "If they are ids, list them in classes. Otherwise set num_classes, beyond which a label is a bad sample.",
        )
    elif min(numbers) == 1 < len(numbers) == max(numbers):
        yield Remark(
            f"{origin} has labels from 1 to {max(numbers)}, so there are {max(numbers) + 1} classes, and 0 is empty."
        )


def lost_classes(vocabulary: Vocabulary, labeler: Labeler, *, is_narrowed: bool) -> Iterator[Doubt]:
    """Find numbers that the class list lacks, and that are too frequent for strays.

    `is_narrowed` says that a filter or `keep_classes` may leave their samples out.
    """
    tally, count = vocabulary.tally, labeler.count
    has_gaps = bool(labeler.names) and is_placeholder(labeler.names[0])
    if not tally or vocabulary.by_name or count is None or ((vocabulary.count or 0) <= count and not has_gaps):
        return
    unknown = {text: samples for text, samples in tally.items() if _is_unknown(text, labeler)}
    if not unknown:
        return
    numbers = {number for number in map(as_number, tally) if number is not None and number >= 0}
    known = [samples for text, samples in tally.items() if text not in unknown]
    if numbers == set(range(1, count + 1)) and count > 1:
        yield Doubt(
            "odd_labels",
            f"{vocabulary.origin} has labels from 1 to {count}, but classes count from 0, so the last would be lost.",
            "Put a placeholder first in classes." if labeler.names else f"Set num_classes={count + 1}.",
        )
    elif not is_narrowed and 2 * max(unknown.values()) > median(known or [0]) and sum(unknown.values()) > 1:
        yield Doubt(
            "odd_labels",
            f"{vocabulary.origin} has the labels {listed(sorted(unknown), 5)}, which the {count:,} classes lack.",
            "Give all in classes or num_classes. To use only some of them, choose those with keep_classes.",
        )


def _is_unknown(text: str, labeler: Labeler) -> bool:
    try:
        labeler(text)
    except SampleError as error:
        return as_number(text) is not None and bool(UNKNOWN_CLASS.match(str(error)))
    return False
