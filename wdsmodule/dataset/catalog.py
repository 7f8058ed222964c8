"""The splits of one experiment: opened once, and labelled by one class list."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.classes import ClassList, Labeler, as_number
from wdsmodule.dataset.dataset import Dataset, Part, Reader
from wdsmodule.dataset.fields import Picker
from wdsmodule.dataset.probe import probe, refuse_missing
from wdsmodule.dataset.scan import can_scan, label_scan
from wdsmodule.errors import ConfigError, SampleError, listed, warn
from wdsmodule.formats.detection import Detector, Found, Spec, entries_of
from wdsmodule.formats.names import split_folders
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.formats.tar.source import ShardList, open_shards


class Catalog:
    """`defining` lists the (path, split) pairs whose labels make the class list: normally the training data."""

    def __init__(
        self,
        options: ReadOptions,
        defining: Sequence[tuple[Spec, str | None]],
        classes: Sequence[str] | None = None,
        num_classes: int | None = None,
        keep_classes: Collection[str | int] | None = None,
        *,
        unopened: bool = False,
    ) -> None:
        self._unopened = unopened  # the defining shards are streamed, and are indexed only if num_classes is asked for
        self.options = options
        self._defining = defining
        self._given = ClassList(classes, num_classes)
        self._keep = keep_classes
        self._found: dict[object, list[Found]] = {}
        self._opened: dict[ShardList, Source | None] = {}

    def find(self, spec: Spec, split: str | None) -> list[Found]:
        key = (tuple(entries_of(spec)), split)
        if key not in self._found:
            self._found[key] = Detector(self.options, split).find(spec)
        return self._found[key]

    def open(self, found: Found, *, count: bool, recount: bool = False) -> Source | None:
        """Return None for remote shards without counts, unless told to `count` them."""
        if isinstance(found, Source):
            return found
        if self._opened.get(found) is None and (count or found not in self._opened):
            self._opened[found] = open_shards(found, self.options, count=count, recount=recount)
            if count:  # shards that lacked counts may be among these
                self._opened = {shards: source for shards, source in self._opened.items() if source is not None}
        return self._opened[found]

    def picker(self, source: Found) -> Picker:
        is_table = isinstance(source, Source) and source.backend == "table"  # whose image_key names a column
        return Picker(replace(self.options, image_key=None) if is_table else self.options)

    def dataset(self, spec: Spec, split: str | None, *, count: bool = True) -> Dataset | None:
        opened = [self.open(found, count=count) for found in self.find(spec, split)]
        sources = [source for source in opened if source is not None]
        if len(sources) < len(opened):
            return None
        for source in sources:
            refuse_missing(probe(source, self.picker(source)), needs_target=split != "predict")
        dataset = Dataset([Part(source, self.reader(source, split)) for source in sources])
        if not len(dataset):
            raise ConfigError(f"{dataset.origin} holds no samples. Check the path, and that members have suffixes.")
        return dataset

    def reader(self, source: Found, split: str | None) -> Reader:
        picker, predicting = self.picker(source), split == "predict"
        if self.options.target_type != "c2i":
            return Reader(picker, None, predicting)
        if predicting and isinstance(source, Source) and probe(source, picker).no_target:
            return Reader(picker, Labeler({}, None, by_name=False), predicting)
        names = self.class_list.names
        places = {name: place for place, name in reversed(list(enumerate(names or ())))}
        own, by_name = self._vocabulary(source)
        labeler = Labeler(places, self.class_list.count, by_name)
        if own is not None and not by_name and names is not None and list(own) != list(names):
            renamed = len(own) == len(names) and not places.keys() & own and self._given.names is not None
            labeler = labeler if renamed else replace(labeler, own_names=own)
        if own is not None and by_name and names is None and all(name.isdecimal() for name in own):
            labeler = replace(labeler, by_name=False)  # folders named after the training labels
        elif own is not None and (by_name or labeler.own_names) and not predicting:
            self._refuse_unknown(source.origin, [name for name in own if name not in places])
        return Reader(picker, labeler, predicting)

    def _refuse_unknown(self, origin: str, unknown: list[str]) -> None:
        if unknown := [name for name in unknown if self._keep is None or name in self._keep]:
            lacking = "the classes argument" if self._given.names is not None else "the training data"
            raise ConfigError(
                f"{origin} has classes that {lacking} lacks: {listed(unknown)}. "
                "List every class in classes, or choose some with keep_classes."
            )

    def _vocabulary(self, source: Found) -> tuple[Sequence[str] | None, bool]:
        """Return the class names that a source has, if any, and whether its samples carry them or numbers."""
        if isinstance(source, ShardList):
            return source.classes, False
        if source.class_folders and not self._given.names and len(splits := split_folders(source.classes or ())) > 1:
            raise ConfigError(
                f"{source.origin} has the folders {listed(splits)}, which are splits and not classes. Give each split "
                "a path or tar of its own. If they are classes, list them in classes."
            )
        if source.classes is not None:
            return source.classes, source.class_folders
        if source.remote or (source.backend == "shards" and self._is_counted_by_argument):
            return None, False
        counts = label_scan(source, self.picker(source)).counts()
        numbers = sum(count for text, count in counts.items() if as_number(text) is not None)
        names = self._given.names or (vars(self).get("class_list") or ClassList()).names or ()
        listed_by_name = source.backend == "table" and counts.keys() <= set(names)
        # A stray word among numbers is a bad sample, not a reason to renumber the classes.
        by_name = bool(counts) and (2 * numbers < sum(counts.values()) or listed_by_name)
        return (sorted(counts) if by_name else None), by_name

    @property
    def _is_counted_by_argument(self) -> bool:
        """Whether labels can be taken for numbers unseen; those in JSON are often names."""
        return self._given.count is not None and self.options.target_key is None

    @cached_property
    def class_list(self) -> ClassList:
        """The classes as far as they can be known without a download."""
        names, count = self._given.names, self._given.count
        if names is not None:
            return ClassList(names, len(names))
        sources = self._defining_sources(unopened=self._unopened)
        vocabularies = [self._vocabulary(source) for source in sources]
        lists = [list(own) for own, _ in vocabularies if own is not None]
        if lists:
            union = {name for own in lists for name in own}
            names = next((own for own in lists if union <= set(own)), None) or sorted(union)
            if len(lists) < len(sources) and any(own != names for own in lists):
                raise ConfigError(
                    f"{sources[0].origin} is joined with sources whose class lists differ, and some have only "
                    "numbers. Give the one list that the numbers refer to in classes."
                )
            if count is not None and len(names) > count:
                raise ConfigError(
                    f"{sources[0].origin} has {len(names)} classes, but num_classes={count}. Leave it unset."
                )
            if any(by_name for _, by_name in vocabularies):
                _warn_of_numeric_names(sources[0].origin, names)
            return ClassList(names, count or len(names))
        local = all(isinstance(source, Source) and not source.remote for source in sources)
        return ClassList(None, count or (self._scanned_count(sources) if local else None))

    @cached_property
    def num_classes(self) -> int:
        if self.class_list.count is not None:
            return self.class_list.count
        sources = self._defining_sources(unopened=False)
        for source in sources:
            if isinstance(source, ShardList) or not can_scan(source, self.picker(source)):
                raise ConfigError(
                    f"{source.origin} does not list its classes, and counting them means downloading it all. "
                    "Set num_classes or classes."
                )
        if (count := self._scanned_count(sources)) is None:
            raise ConfigError("The number of classes is unknown, as no sample has a numeric label. Set num_classes.")
        return count

    def _defining_sources(self, *, unopened: bool) -> list[Found]:
        sources: list[Found] = []
        for spec, split in self._defining:
            for found in self.find(spec, split):
                settled = isinstance(found, ShardList) and (unopened or found.classes)
                source = None if settled else self.open(found, count=False)
                if source is not None:
                    refuse_missing(probe(source, self.picker(source)), needs_target=split != "predict")
                sources.append(found if source is None else source)
        return sources

    def _scanned_count(self, sources: Sequence[Found]) -> int | None:
        texts = [t for s in sources if isinstance(s, Source) for t in label_scan(s, self.picker(s)).counts()]
        return max(
            (number + 1 for text in texts if (number := as_number(text)) is not None and number >= 0), default=None
        )


def _warn_of_numeric_names(origin: str, names: Sequence[str]) -> None:
    if all(name.isdecimal() for name in names):
        moved = [(name, place) for place, name in enumerate(names) if int(name) != place]
        if moved:
            warn(
                f"{origin} has numeric class names, which are sorted as text, as torchvision does: {moved[0][0]!r} "
                f"gets the label {moved[0][1]}. For another order, list the names in classes."
            )


def labels_of(part: Part) -> NDArray[np.int32]:
    """Return each sample's label, or -1 where it has no usable one."""
    labeler, scan = part.reader.labeler, label_scan(part.source, part.reader.picker)
    labels: dict[str, int] = {}
    for text in scan.counts() if labeler else ():
        try:
            labels[text] = min(labeler(text), 2**31 - 1) if labeler else -1
        except SampleError:
            continue
    column = scan.column(lambda texts: [labels.get(text, -1) for text in texts], np.int32)
    return column if part.chosen is None else column[part.chosen]
