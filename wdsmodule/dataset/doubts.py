"""Labels that can be read as they are, but were probably meant otherwise."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from wdsmodule.dataset.classes import ClassList, Vocabulary
from wdsmodule.dataset.labels import as_number
from wdsmodule.errors import ConfigError, listed, warn

_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+|\d+[.,]?)([eE][+-]?\d+)?")
_SEPARATORS = re.compile(r"[\s,;|+]+")
_SETTLE = "If they are class names, list them in classes."


def doubt_labels(vocabulary: Vocabulary, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool) -> None:
    if not vocabulary.by_name:
        _doubt_numbers(vocabulary.origin, tally, given, defines_classes=defines_classes)
    elif given.names is None:
        _doubt_names(vocabulary.origin, tally)


def _doubt_names(origin: str, tally: Mapping[str, int]) -> None:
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


def _doubt_numbers(origin: str, tally: Mapping[str, int], given: ClassList, *, defines_classes: bool) -> None:
    numbers = {number for number in map(as_number, tally) if number is not None}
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
