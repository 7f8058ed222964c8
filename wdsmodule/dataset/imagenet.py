"""ImageNet-1k's classes, and the sets whose folders are named after their labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files


@cache
def synsets() -> list[str]:
    """Return the WordNet ids of ILSVRC 2012, in the order of their labels."""
    return files("wdsmodule.dataset").joinpath("imagenet_synsets.txt").read_text().split()


def synsets_of_numbers(folders: Sequence[str], classes: Sequence[str]) -> Sequence[str] | None:
    """ImageNet-V2 names its folders by label. Return the list that such numbers refer to, if `classes` are synsets."""
    are_numbers = all(name.isdecimal() for name in folders)
    are_synsets = 0 < len(classes) <= len(synsets()) and all(re.fullmatch(r"n\d+", name) for name in classes)
    if not are_numbers or not are_synsets:
        return None
    return synsets() if set(classes) <= set(synsets()) else classes
