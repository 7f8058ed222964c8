"""The one class list of all splits, and how each source's labels map to it. These functions read no data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.names import composed
from wdsmodule.kinds.labeler import Labeler, are_mostly_words, as_number
from wdsmodule.schema.imagenet import synsets_of_numbers


@dataclass(frozen=True)
class ClassList:
    """`names` is None if the labels are plain numbers, and `count` is None if the data has not been scanned."""

    names: Sequence[str] | None = None
    count: int | None = None
    owner: str = field(default="the classes argument", compare=False, repr=False)  # who gave the names, for messages
    are_ids: bool = field(default=False, repr=False)  # a stored number is a name, and no label
    is_of_validation: bool = field(default=False, repr=False)  # training had no labels, so it binds no other data


@dataclass(frozen=True)
class Vocabulary:
    """What one source says of its classes."""

    origin: str
    names: Sequence[str] | None = None
    by_name: bool = False  # its samples carry names, and not numbers
    count: int | None = None  # one more than its highest number, or 0 without any; None if its labels were not read
    tally: Mapping[str, int] | None = None  # how often each stored label occurs, if the labels were read

    @classmethod
    def of_labels(cls, origin: str, tally: Mapping[str, int], names: Collection[str] = ()) -> Vocabulary:
        """`tally` counts each stored label. Labels that are all among `names` are names, even if they are digits."""
        by_name = bool(tally) and (are_mostly_words(tally) or tally.keys() <= set(names))
        count = max((number + 1 for number in map(as_number, tally) if number is not None and number >= 0), default=0)
        return cls(origin, _distinct(tally) if by_name else None, by_name, count, tally)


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
    union = {name for name_list in lists for name in name_list}
    complete_lists = (name_list for name_list in lists if set(map(composed, union)) <= set(map(composed, name_list)))
    names = next(complete_lists, None) or _distinct(union)
    if len(lists) < len(vocabularies) and any(name_list != names for name_list in lists):
        raise ConfigError(
            f"{origin} is joined with sources whose class lists differ, and some have only "
            "numbers. Give the one list that the numbers refer to in classes."
        )
    if given.count is not None and len(names) > given.count:
        raise ConfigError(f"{origin} has {len(names)} classes, but num_classes={given.count}. Leave it unset.")
    return ClassList(names, given.count or len(names))


def counted_classes(vocabularies: Sequence[Vocabulary]) -> int | None:
    counts = [vocabulary.count for vocabulary in vocabularies if vocabulary.count is not None]
    if len(counts) < len(vocabularies):
        return None
    return max(counts, default=0) or None


def _distinct(names: Iterable[str]) -> list[str]:
    """Sort names, and keep one of those that differ only in how their accents are spelt."""
    return sorted({composed(name): name for name in sorted(names)}.values())


def _label_of_name(names: Sequence[str]) -> dict[str, int]:
    """Return the label of each name. A name that is listed twice gets its first place."""
    return {name: label for label, name in reversed(list(enumerate(names)))}


def extended(earlier: ClassList, found: ClassList, given: ClassList) -> ClassList:
    """Keep the labels of a run's earlier names, and give new names the next ones.

    >>> extended(ClassList(["cat", "dog"], 2), ClassList(["ant", "dog"], 2), ClassList())
    ClassList(names=['cat', 'dog', 'ant'], count=3)
    """
    if earlier.names is None or found.names is None or list(earlier.names) == list(found.names):
        return found
    known = set(map(composed, earlier.names))
    names = [*earlier.names, *(name for name in found.names if composed(name) not in known)]
    shared = len(earlier.names) + len(found.names) - len(names)
    if 2 * shared < min(len(earlier.names), len(found.names)):
        return found  # another data set altogether
    if len(names) > (given.count or len(names)):
        raise ConfigError(
            f"With the classes of the run so far there are {len(names):,}, but num_classes={given.count}. Raise it, or "
            "list the classes to go on with in classes."
        )
    return ClassList(names, given.count or len(names))


def with_new_identities(known: ClassList, of_splits: Iterable[Sequence[Vocabulary]], *, are_ids: bool) -> ClassList:
    """Give the names that only evaluation has the next labels, split after split. Bare numbers may then be any.

    >>> splits = [[Vocabulary("val", ["x", "a"], True)], [Vocabulary("test", ["w", "x"], True)]]
    >>> with_new_identities(ClassList(["a"], 1), splits, are_ids=False).names
    ['a', 'x', 'w']
    """
    names, has_names = list(known.names or ()), False
    for vocabularies in of_splits:
        found = [vocabulary.names or (vocabulary.tally if are_ids else None) or () for vocabulary in vocabularies]
        names += sorted(set().union(*found) - set(names))
        has_names |= any(found)
    return ClassList(names, len(names), are_ids=are_ids) if has_names else ClassList()


def labeler_for(vocabulary: Vocabulary, classes: ClassList, given: ClassList) -> Labeler:
    """Map one source's labels to the common class list.

    Names map by name, numbers with a list of their own map through its names, and bare numbers stay as they are.
    """
    names, source_names = classes.names, vocabulary.names
    label_of = _label_of_name(names or ())
    labeler = partial(Labeler, label_of, classes.count, names=names or ())
    if source_names is None:
        return labeler(by_name=classes.are_ids or set(label_of) == {"-1", "1"})
    if vocabulary.by_name and (synsets := synsets_of_numbers(source_names, names or ())):
        return labeler(by_name=False, source_names=synsets)
    if vocabulary.by_name:
        are_named_after_labels = names is None and all(name.isdecimal() for name in source_names)
        return labeler(by_name=not are_named_after_labels)
    is_same_list = names is None or list(source_names) == list(names)
    # A list of the user's that is as long as the source's, and shares no name with it, renames its classes in order.
    is_renamed = len(source_names) == len(given.names or ()) and label_of.keys().isdisjoint(source_names)
    keeps_numbers = is_same_list or is_renamed
    return labeler(by_name=False, source_names=None if keeps_numbers else source_names)


def unknown_classes(vocabulary: Vocabulary, labeler: Labeler) -> list[str]:
    """Return the names of a source's classes that the common list lacks."""
    if not labeler.by_name and not labeler.source_names:
        return []
    meant = map(labeler.name if vocabulary.by_name else labeler.spelt, vocabulary.names or ())
    return [name for name in meant if name is not None and name not in labeler.label_of]


def is_of_classes(vocabulary: Vocabulary, classes: ClassList) -> bool:
    """Say whether data has the classes of a list from elsewhere, such as a checkpoint's, or others altogether."""
    if vocabulary.names is None:
        return (vocabulary.count or 0) <= (classes.count or 0)
    if classes.names is None and not vocabulary.by_name:
        return len(vocabulary.names) == classes.count
    labeler = labeler_for(vocabulary, classes, given=ClassList())
    return 2 * len(unknown_classes(vocabulary, labeler)) <= len(vocabulary.names)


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


def refuse_repeated_names(vocabulary: Vocabulary, labeler: Labeler, *, has_names: bool) -> None:
    """A name may repeat only where the labels are numbers that stay as they are."""
    if len(labeler.label_of) == len(labeler.names) or not (labeler.by_name or labeler.source_names or has_names):
        return
    repeated = [name for name, count in Counter(labeler.names).items() if count > 1]
    if used := [name for name in repeated if vocabulary.names is None or name in vocabulary.names]:
        raise ConfigError(
            f"{vocabulary.origin} is labelled by names, but the class list repeats {listed(used, 3)}. "
            "Give each class a name of its own."
        )


def class_labels(wanted: Collection[str | int], names: Sequence[str] | None, count: int | None) -> list[int]:
    """Return the labels of classes given by name or, as integers, by label."""
    labels_of: dict[str, list[int]] = {}
    for label, name in enumerate(names or ()):
        labels_of.setdefault(composed(name), []).append(label)
    labels = []
    for item in wanted:
        if isinstance(item, str) and composed(item) in labels_of:
            labels += labels_of[composed(item)]
        elif str(item).isdecimal() and (count is None or int(item) < count):
            labels.append(int(item))
        else:
            raise ConfigError(f"There is no class {item!r}. Choose from {listed(names or range(count or 0))}.")
    return labels
