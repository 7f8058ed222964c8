"""The class list of each further column of labels. It is training's, and serves all splits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsmodule.config.columns import Column
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import ProbedSource
from wdsmodule.dataset.opener import Opener, Search, UnopenedPart
from wdsmodule.dataset.scan import can_scan
from wdsmodule.dataset.selection import label_scan
from wdsmodule.errors import ConfigError, DataError, listed
from wdsmodule.formats.names import column_name
from wdsmodule.kinds.boxes import BoxLabels
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.targets import Classified, MultiLabel
from wdsmodule.sampling.samplers import sampler_in
from wdsmodule.schema.classes import (
    ClassList,
    Vocabulary,
    extended,
    labeler_for,
    resolve_classes,
    unknown_classes,
    with_new_identities,
)
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.infer import Inference

ColumnNames = Mapping[str, Sequence[str]]  # by column


class ColumnClasses:
    def __init__(self, opener: Opener, searches: Mapping[str, Sequence[Search]], earlier: ColumnNames) -> None:
        """`searches` find the data of each split. The `earlier` names of a run keep their labels."""
        self._opener = opener
        self._searches = searches
        self._earlier = earlier
        self.lists: dict[str, ClassList] = {}

    def names(self) -> dict[str, list[str]]:
        """Return the names of each list. Bare numbers give their digits."""
        for unopened in self._parts_of(next(iter(self._searches))):
            self.numbered(unopened, *self._looked_at(unopened))
        lists = {name: classes for name, classes in self.lists.items() if classes.count}
        return {name: list(classes.names or map(str, range(classes.count or 0))) for name, classes in lists.items()}

    def state(self) -> dict[str, list[str]]:
        lists = {name: list(classes.names) for name, classes in self.lists.items() if classes.names}
        return {name: list(names) for name, names in self._earlier.items()} | lists

    def numbered(self, unopened: UnopenedPart, inference: Inference, probed: ProbedSource | None) -> dict[str, Kind]:
        """Return the kinds of a source's further columns of labels, with their lists. A stream has no `probed`."""
        columns = [column for column in inference.columns[2:] if isinstance(column.kind, Classified)]
        return {column.name: self._numbered(unopened, column, probed) for column in columns}

    def _numbered(self, unopened: UnopenedPart, column: SourceColumn, probed: ProbedSource | None) -> Kind:
        kind, config = column.kind, unopened.config
        assert isinstance(kind, Classified)
        given = _given(config.reading.further_columns.get(column.name))
        if column.name not in self.lists:
            self.lists[column.name] = self._learnt(column.name, given)
        classes, vocabulary = self.lists[column.name], _vocabulary(unopened, column, probed, given)
        if config.split != "train" and _may_be_new(column, config):
            widened = self._with_new_identities(classes, column.name, config.split)
            classes = classes if kind.has_names and not widened.names else widened
        labeler = labeler_for(vocabulary, classes, given)
        origin = f"{vocabulary.origin}: {column.name!r}"
        if kind.has_names and not labeler.label_of:
            remedy = "Take labels that are numbers" if isinstance(kind, BoxLabels) else "List them in its labels"
            raise ConfigError(f"{origin} holds names, and cannot be read whole in advance. {remedy}.")
        if config.split != "predict" and (unknown := unknown_classes(vocabulary, labeler)):
            lacking = "its labels lack" if given.names else "training lacks"
            raise ConfigError(f"{origin} has classes that {lacking}: {listed(unknown)}. List all in its labels.")
        if isinstance(kind, MultiLabel) and not _has_one_length(kind.marks, labeler.count):
            raise ConfigError(f"{origin} needs its true number of classes. Give it, or their names, as its labels.")
        return replace(kind, labeler=labeler)

    def _learnt(self, name: str, given: ClassList) -> ClassList:
        """The first split that has the column and can be opened makes the list."""
        found = next(filter(None, (self._vocabularies(name, split, given) for split in self._searches)), [])
        classes, earlier = resolve_classes(given, found), self._earlier.get(name)
        return extended(ClassList(earlier, len(earlier)), classes, given) if earlier and not given.names else classes

    def _with_new_identities(self, classes: ClassList, name: str, split: str) -> ClassList:
        splits = [each for each in dict.fromkeys(("val", split)) if each in self._searches]
        found = [self._vocabularies(name, each, ClassList()) for each in splits]
        trained = self._vocabularies(name, next(iter(self._searches)), classes)
        are_ids = any(labeler_for(vocabulary, classes, classes).takes_ids for vocabulary in trained)
        return with_new_identities(classes, found, are_ids=are_ids)

    def _parts_of(self, split: str) -> list[UnopenedPart]:
        return [unopened for search in self._searches[split] for unopened in self._opener.find(*search)]

    def _looked_at(self, unopened: UnopenedPart) -> tuple[Inference, ProbedSource | None]:
        is_streamed = unopened.config.paths.streaming and unopened.config.split == "train"
        source, stream = None if is_streamed else unopened.source.open_if_counted(), unopened.source.stream()
        if source is None and stream is not None:
            return self._opener.probed_stream(unopened, stream), None
        probed = self._opener.probed(unopened, source or unopened.source.open())
        return probed.inference, probed

    def _vocabularies(self, name: str, split: str, given: ClassList) -> list[Vocabulary]:
        with suppress(DataError):  # evaluation alone needs no training data
            looks = [(unopened, *self._looked_at(unopened)) for unopened in self._parts_of(split)]
            return [
                _vocabulary(unopened, column, probed, given)
                for unopened, inference, probed in looks
                for column in inference.columns[2:]
                if column.name == name and isinstance(column.kind, Classified)
            ]
        return []


def _may_be_new(column: SourceColumn, config: Config) -> bool:
    """Say whether evaluation may have classes that training lacks: a rare kind of object, or an unseen identity."""
    sampler = sampler_in(config.ordering)
    is_identity = sampler is not None and sampler.group_size > 1 and sampler.field == column.choices[0].key
    return is_identity or isinstance(column.kind, BoxLabels)


def _has_one_length(marks: int, classes: int | None) -> bool:
    return len({marks, classes} - {0, None}) == 1


def _given(column: Column | None) -> ClassList:
    labels = None if column is None else column.labels
    if labels is None or isinstance(labels, str):
        return ClassList()
    return ClassList(None, labels) if isinstance(labels, int) else ClassList(labels, len(labels))


def _vocabulary(
    unopened: UnopenedPart, column: SourceColumn, probed: ProbedSource | None, given: ClassList
) -> Vocabulary:
    """Read every label, unless they are numbers whose count is given, of no use, or costly to find."""
    kind, origin = column.kind, unopened.source.origin
    assert isinstance(kind, Classified)
    if column.is_gathered:
        return Vocabulary(origin, [choice.key for choice in column.choices])
    key = column_name(column.choices[0].key.removeprefix("json:"))
    for name, declared in (unopened.source.declared_names.by_column or {}).items():
        if column_name(name) == key:
            return Vocabulary(origin, declared)
    if isinstance(kind, MultiLabel) and kind.marks:
        return Vocabulary(origin, count=kind.marks)
    if probed is None or not can_scan(probed.source, probed.cache):
        return Vocabulary(origin)
    is_cheap = not probed.source.storage.remote and not probed.source.contents.is_costly_to_scan
    is_counted = isinstance(kind, MultiLabel) or (is_cheap and not isinstance(kind, BoxLabels))
    needs_count = is_counted and given.count is None
    if not needs_count and not (kind.has_names and (is_cheap or given.names is None)):
        return Vocabulary(origin)
    return Vocabulary.of_labels(origin, kind.class_tally(label_scan(probed, column).counts()), given.names or ())
