"""Which shards or folders belong to a split. The rule is the same for all containers."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.names import is_split_name, shard_stem, split_folders, split_of
from wdsmodule.storage.location import Location

_NUMBER_AND_SUFFIX = re.compile(r"([-_.]?\d+(-of-\d+.*)?)?(\.(parquet|arrow|feather))?$")
_NAMED_BY_THE_HUB = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_SEPARATOR = re.compile(r"[-_.]")
_MANY_NAMES = 10  # from so many on, names without a number may be those of classes


class NoSuchSplit(ConfigError):
    """A path holds several splits, but not the one that is asked for."""


@dataclass(frozen=True)
class SplitNames:
    """The name of each place's split as the data spells it, such as "validation_ood", or else ""."""

    where: Location  # the path that has given the places
    of_place: Mapping[Location, str]
    is_declared: bool  # so a name needs no split word, and a place without a name is not part of the data

    @classmethod
    def of(
        cls, places: Sequence[Location], where: Location, declared: Mapping[Location, str], classes: Collection[str]
    ) -> SplitNames:
        """`classes` are names that the user has said are no splits."""
        by_file, by_folder = _file_names(places, classes), _folder_names(places)
        names = [file or folder for file, folder in zip(by_file, by_folder, strict=True)]
        if len(_splits_among(names)) < 2 and len(_splits_among(by_folder)) > 1:
            names = by_folder  # as in val/train-0.tar
        declared = declared or ({} if where.is_glob else _named_by_the_hub(places))
        declared_names = set(declared.values())
        says_less_than_names = len(declared_names) == 1 and len(_splits_among(names)) > 1
        is_overridden = where.is_glob and len(declared) < len(places)  # the user has asked for other files too
        if _splits_among(declared_names) and not says_less_than_names and not is_overridden:
            return cls(where, {place: declared.get(place, "").lower() for place in places}, is_declared=True)
        return cls(where, dict(zip(places, names, strict=True)), is_declared=False)

    @property
    def splits(self) -> list[str]:
        return _splits_among(self.of_place.values())

    def chosen(self, split: str) -> tuple[list[Location], list[Notice]]:
        """Return the places of a split, and what there is to say of the others."""
        names = set(self.of_place.values())
        unnamed = [place.name for place, name in self.of_place.items() if not name]
        if not self.splits or (self.where.is_glob and len(self.splits) == 1 and all(map(split_of, names))):
            return list(self.of_place), []
        candidates = self._names_of(split, names - {""})
        taken = candidates - _variants(candidates)
        places = [place for place, name in self.of_place.items() if name in taken]
        return places, list(self._notices(split, taken, candidates - taken, unnamed))

    def _names_of(self, split: str, names: set[str]) -> set[str]:
        if len(self.splits) == 1 and all(map(split_of, names)):
            return names  # the files of one split serve any
        if split == "predict":
            split = "test" if "test" in self.splits else "val"
        if split not in self.splits:
            held = sorted({split_of(name) or name for name in names})
            raise NoSuchSplit(
                f"{self.where} holds the splits {held} but not {split!r}. Name the shards with a pattern, such as "
                f"'{held[0]}-*' in their directory, or set val_split."
            )
        return {name for name in names if split_of(name) == split}

    def _notices(self, split: str, taken: set[str], variants: set[str], unnamed: list[str]) -> Iterator[Notice]:
        remedy = "Name those to read with a pattern, or a list of patterns."
        if unnamed and self.is_declared:
            yield Remark(f"{self.where} declares no split for {listed(unnamed, 5)}, so they are not read.")
        elif unnamed:
            finding = f"{self.where} has shards of the splits {self.splits}, and others of none: {listed(unnamed, 5)}."
            yield Doubt("unclear_split", finding, remedy)
        if self.is_declared and (others := {name for name in self.of_place.values() if name and not split_of(name)}):
            yield Remark(f"{self.where} also has the splits {listed(sorted(others))}, which are not read.")
        if len(taken) > 1 and any(map(is_split_name, taken)):
            yield Doubt("unclear_split", f"{self.where} has {listed(sorted(taken))}, and each may be {split}.", remedy)
        if variants:
            finding = f"{self.where}: {split} takes {listed(sorted(taken))}, and not {listed(sorted(variants))}."
            # A second set to evaluate on is usual, while train_extra may well be meant as part of training.
            is_plain = self.is_declared or split != "train"
            yield Remark(finding) if is_plain else Doubt("unclear_split", finding, remedy)


def _splits_among(names: Collection[str]) -> list[str]:
    return sorted(set(filter(None, map(split_of, set(names)))))


def _variants(names: set[str]) -> set[str]:
    """Return the names that only qualify another one of the same split.

    >>> _variants({"cc-val", "cc-val_ood"}), _variants({"val", "ood_val"}), _variants({"rs3-train", "pub11-train"})
    ({'cc-val_ood'}, {'ood_val'}, set())
    """
    if exact := set(filter(is_split_name, names)):
        return names - exact
    plain = {name for name in names if is_split_name(_SEPARATOR.split(name)[-1])}
    return {name for name in names if any(name[: gap.start()] in plain for gap in _SEPARATOR.finditer(name))}


def _named_by_the_hub(places: Sequence[Location]) -> dict[Location, str]:
    """In `data/holdout-00000-of-00002.parquet`, any first word is a split."""
    named = {}
    for place in places:
        if not (match := _NAMED_BY_THE_HUB.fullmatch(place.name)):
            return {}
        named[place] = match[1]
    return named if len(set(named.values())) > 1 and any(map(is_split_name, named.values())) else {}


def _file_names(places: Sequence[Location], classes: Collection[str]) -> list[str]:
    stems = [shard_stem(place.name) for place in places]
    classes = set(classes)
    if len(stems) >= _MANY_NAMES and not any(re.search(r"\d", stem) for stem in stems):
        classes |= set(stems) - set(split_folders(stems))  # such as bullet_train.tar
    return [_without_number(stem.lower()) if split_of(stem) and stem not in classes else "" for stem in stems]


def _without_number(stem: str) -> str:
    return _NUMBER_AND_SUFFIX.sub("", stem, count=1)


def _folder_names(places: Sequence[Location]) -> list[str]:
    """Return the nearest folder of each place that is named as a split, below the folder that holds them all."""
    directories = [place.path.rstrip("/").rpartition("/")[0] for place in places]
    paths = {directory: directory.split("/") for directory in directories}
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*paths.values(), strict=False)))
    split_parents = set(split_folders({path[-1] for path in paths.values()}))

    def nearest(path: list[str]) -> str:
        folders = (folder for folder in reversed(path[shared:]) if is_split_name(folder) or folder in split_parents)
        return next(folders, "").lower()

    name_of = {directory: nearest(path) for directory, path in paths.items()}
    return [name_of[directory] for directory in directories]
