"""The one class list of all splits, and how each source's labels map to it. These functions read no data."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from wdsmodule.dataset.imagenet import synsets_of_numbers
from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats.names import composed
from wdsmodule.kinds.labeler import Labeler, are_mostly_words, as_number

_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+|\d+[.,]?)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"[\s,;|+]+")
_SETTLE = "If they are class names, list them in classes."


@dataclass(frozen=True)
class ClassList:
    """Either may be unknown: names for plain numbers, and the count for data that has not been scanned."""

    names: Sequence[str] | None = None
    count: int | None = None
    owner: str = field(default="the classes argument", compare=False, repr=False)  # of given names, as messages call it


@dataclass(frozen=True)
class Vocabulary:
    """What one source says of its classes."""

    origin: str
    names: Sequence[str] | None = None
    by_name: bool = False  # its samples carry names, and not numbers
    count: int | None = None  # one more than its highest number, or 0 without any; None if its labels were not read

    @classmethod
    def of_labels(cls, origin: str, tally: Mapping[str, int], names: Collection[str] = ()) -> Vocabulary:
        """`tally` counts each stored label. Labels that are all among `names` are names, even if they are digits."""
        by_name = bool(tally) and (are_mostly_words(tally) or tally.keys() <= set(names))
        count = max((number + 1 for number in map(as_number, tally) if number is not None and number >= 0), default=0)
        return cls(origin, _distinct(tally) if by_name else None, by_name, count)


def resolve_classes(given: ClassList, vocabularies: Sequence[Vocabulary]) -> ClassList:
    """Return the class list that follows from the arguments and the sources of the training data.

    >>> resolve_classes(ClassList(), [Vocabulary("a", ["dog"], True), Vocabulary("b", ["cat"], True)])
    ClassList(names=['cat', 'dog'], count=2)
    """
    if given.names is not None:
        return ClassList(given.names, given.count or len(given.names))
    lists = [list(vocabulary.names) for vocabulary in vocabularies if vocabulary.names is not None]
    if not lists:
        return ClassList(None, given.count or counted_classes(vocabularies))
    origin = vocabularies[0].origin
    union = {name for own in lists for name in own}
    complete_lists = (own for own in lists if set(map(composed, union)) <= set(map(composed, own)))
    names = next(complete_lists, None) or _distinct(union)
    if len(lists) < len(vocabularies) and any(own != names for own in lists):
        raise ConfigError(
            f"{origin} is joined with sources whose class lists differ, and some have only "
            "numbers. Give the one list that the numbers refer to in classes."
        )
    if given.count is not None and len(names) > given.count:
        raise ConfigError(f"{origin} has {len(names)} classes, but num_classes={given.count}. Leave it unset.")
    if given.count is not None and len(names) < given.count:
        warn(
            f"{origin} has {len(names):,} classes, which get the labels 0 to {len(names) - 1}, but "
            f"num_classes={given.count}. If they are some of a larger set, give all its names in classes. Otherwise "
            f"set num_classes={len(names)}."
        )
    if any(vocabulary.by_name for vocabulary in vocabularies):
        _warn_of_numeric_names(origin, names)
    return ClassList(names, given.count or len(names))


def counted_classes(vocabularies: Sequence[Vocabulary]) -> int | None:
    counts = [vocabulary.count for vocabulary in vocabularies if vocabulary.count is not None]
    if len(counts) < len(vocabularies):
        return None
    return max(counts, default=0) or None


def _distinct(names: Iterable[str]) -> list[str]:
    """Sort names, and keep one of those that differ only in how their accents are spelt."""
    return sorted({composed(name): name for name in sorted(names)}.values())


def _places(names: Sequence[str]) -> dict[str, int]:
    """A name that is listed twice gets its first place."""
    return {name: place for place, name in reversed(list(enumerate(names)))}


def labeler_for(vocabulary: Vocabulary, classes: ClassList, given: ClassList) -> Labeler:
    names, own = classes.names, vocabulary.names
    places = _places(names or ())
    if own is None:
        return Labeler(places, classes.count, by_name=set(places) == {"-1", "1"})
    if vocabulary.by_name and (numbered := synsets_of_numbers(own, names or ())):
        return Labeler(places, classes.count, by_name=False, own_names=numbered)
    if vocabulary.by_name:
        named_after_numbers = names is None and all(name.isdecimal() for name in own)
        return Labeler(places, classes.count, by_name=not named_after_numbers)
    is_same_list = names is None or list(own) == list(names)
    is_renamed = given.names is not None and len(own) == len(given.names) and not places.keys() & own
    return Labeler(places, classes.count, by_name=False, own_names=None if is_same_list or is_renamed else own)


def unknown_classes(vocabulary: Vocabulary, labeler: Labeler) -> list[str]:
    """Return the names of a source's classes that the common list lacks."""
    if not labeler.by_name and not labeler.own_names:
        return []
    meant = map(labeler.name if vocabulary.by_name else labeler.spelt, vocabulary.names or ())
    return [name for name in meant if name is not None and name not in labeler.places]


def is_of_classes(vocabulary: Vocabulary, classes: ClassList) -> bool:
    """Say whether data has the classes of a list from elsewhere, such as a checkpoint's, or others altogether."""
    if vocabulary.names is None:
        return (vocabulary.count or 0) <= (classes.count or 0)
    if classes.names is None and not vocabulary.by_name:
        return len(vocabulary.names) == classes.count
    labeler = labeler_for(vocabulary, classes, given=ClassList())
    total, unknown = len(vocabulary.names), len(unknown_classes(vocabulary, labeler))
    is_other_data = 2 * unknown > total
    if is_other_data and (unknown < total or (classes.names is None and total < (classes.count or 0))):
        warn(
            f"{vocabulary.origin} has classes that {classes.owner} does not name, so it keeps a list of its own. "
            "If its labels must match the model's, give the model's names in classes."
        )
    return not is_other_data


def refuse_unknown_classes(
    vocabulary: Vocabulary, labeler: Labeler, given: ClassList, keep: Collection[str | int] | None
) -> None:
    unknown = unknown_classes(vocabulary, labeler)
    if keep is not None:
        kept = set(keep)
        unknown = [name for name in unknown if name in kept]
    if unknown:
        lacking = given.owner if given.names is not None else "the training data"
        raise ConfigError(
            f"{vocabulary.origin} has classes that {lacking} lacks: {listed(unknown)}. "
            "List every class in classes, or choose some with keep_classes."
        )


def _warn_of_numeric_names(origin: str, names: Sequence[str]) -> None:
    if all(name.isdecimal() for name in names):
        moved = [(name, place) for place, name in enumerate(names) if int(name) != place]
        if moved:
            warn(
                f"{origin} has numeric class names, which are sorted as text, as torchvision does: {moved[0][0]!r} "
                f"gets the label {moved[0][1]}. For another order, list the names in classes."
            )


def class_labels(wanted: Collection[str | int], names: Sequence[str] | None, count: int | None) -> list[int]:
    """Return the labels of classes given by name or, as integers, by label."""
    places = _places(list(map(composed, names or ())))
    labels = []
    for item in wanted:
        if isinstance(item, str) and composed(item) in places:
            labels.append(places[composed(item)])
        elif str(item).isdecimal() and (count is None or int(item) < count):
            labels.append(int(item))
            if names and places.get(str(item), item) != item:
                warn(f"The number {item} means the label of the class {names[int(item)]!r}. For '{item}', use quotes.")
        else:
            raise ConfigError(f"There is no class {item!r}. Choose from {listed(names or range(count or 0))}.")
    return labels


def warn_of_odd_labels(
    vocabulary: Vocabulary, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool
) -> None:
    """Tell of labels that can be read as they are, but were probably meant otherwise."""
    if not vocabulary.by_name:
        _warn_of_odd_numbers(vocabulary.origin, tally, given, defines_classes=defines_classes)
    elif given.names is None:
        _warn_of_odd_names(vocabulary.origin, tally)


def _warn_of_odd_names(origin: str, tally: Mapping[str, int]) -> None:
    fractions = [text for text in tally if _FRACTION.fullmatch(text) and as_number(text) is None]
    if fractions and 2 * sum(map(bool, map(_FRACTION.fullmatch, tally))) > len(tally):
        warn(
            f"{origin} has labels that are not whole numbers, such as {listed(fractions, 3)}, and each becomes a "
            f"class. For scores, set target_type='value'. {_SETTLE}"
        )
    elif several := [text for text in tally if _lists_several(text, tally)]:
        warn(
            f"{origin} seems to have several labels in one, such as {listed(several, 3)}, and each combination becomes "
            f"a class. To keep them apart, set target_type='multilabel'. {_SETTLE}"
        )


def _lists_several(text: str, known: Collection[str]) -> bool:
    parts = _SEPARATORS.split(text)
    is_written_as_list = text.startswith("[") and text.endswith("]")
    are_all_labels = all(part in known or part.isdecimal() for part in parts)
    return len(parts) > 1 and (is_written_as_list or are_all_labels or ("|" in text and parts[0] in known))


def _warn_of_odd_numbers(origin: str, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool) -> None:
    numbers = {number for number in map(as_number, tally) if number is not None}
    if numbers == {-1, 1} and set(given.names or ()) != {"-1", "1"}:
        warn(
            f"{origin} has only the labels 1 and -1, and -1 means unlabelled, so those samples are left out. "
            "If they are the negative examples, set classes=['-1', '1']."
        )
    if not numbers or min(numbers) != 1 or len(numbers) < 2:
        return
    count = len(given.names) if given.names else given.count
    finding = f"{origin} has labels from 1 to {max(numbers)}, but classes count from 0"
    if max(numbers) == count:
        remedy = "Put a placeholder first in classes" if given.names else f"Set num_classes={count + 1}"
        if given.names and len(numbers) == count:
            raise ConfigError(f"{finding}, so each would get the next one's name. {remedy}, or renumber the labels.")
        warn(f"{finding}, so the last class is out of range and left out. {remedy}, or renumber the labels.")
    elif count is None and defines_classes and len(numbers) == max(numbers):
        warn(f"{finding}, so there is an empty class 0. Renumber the labels, or set num_classes={max(numbers) + 1}.")
