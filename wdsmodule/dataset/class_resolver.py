"""Learning the one class list of all splits from the data, and numbering each source's labels by it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsmodule.config.class_names import whole_lines
from wdsmodule.config.keys import taken_together
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Part, ProbedSource
from wdsmodule.dataset.label_checks import (
    guessed_classes,
    header_among_classes,
    lost_classes,
    numbers_beside_numeric_names,
    odd_class_list,
    odd_labels,
    partly_other_classes,
    splits_as_classes,
)
from wdsmodule.dataset.opener import Opener, Search, UnopenedPart
from wdsmodule.dataset.scan import can_scan
from wdsmodule.dataset.selection import label_scan
from wdsmodule.errors import ConfigError, DataError
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import Source, Stream
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.labeler import Labeler
from wdsmodule.kinds.targets import Classified, MultiLabel
from wdsmodule.schema.classes import (
    ClassList,
    Vocabulary,
    counted_classes,
    extended,
    is_of_classes,
    labeler_for,
    refuse_repeated_names,
    refuse_unknown_classes,
    resolve_classes,
    with_new_identities,
)
from wdsmodule.schema.columns import Schema
from wdsmodule.schema.labels import LabelLayout, declared_layout, may_imply_labels


class ClassResolver:
    """Makes the class list, and gives each source a schema whose target is numbered by that list.

    `defining` finds the data whose labels make the list: normally training's.
    """

    def __init__(
        self,
        opener: Opener,
        defining: Sequence[Search],
        given: ClassList,
        *,
        is_settled: bool = False,
        earlier: ClassList | None = None,
    ) -> None:
        self._opener = opener
        self._defining = defining
        self._given = given
        self._is_settled = is_settled  # `given` is final, even if it has only a count and no names
        self._earlier = earlier  # whose names keep their labels
        self._doubts = opener.doubts

    def extending(self, earlier: ClassList | None) -> ClassResolver:
        return ClassResolver(self._opener, self._defining, self._given, earlier=earlier)

    def settled_as(self, classes: ClassList) -> ClassResolver:
        return ClassResolver(self._opener, self._defining, classes, is_settled=True)

    def widened_by(self, splits: Sequence[Sequence[Search]]) -> ClassResolver:
        """Give the identities that only `splits` have the next labels. All but the last may be gone."""
        are_ids, found = self._takes_ids(), []
        for searches in splits:
            with suppress(*() if searches is splits[-1] else [DataError]):
                found.append([self._identities(probed, config, are_ids) for probed, config in self._probed(searches)])
        return self.settled_as(with_new_identities(self.class_list, found, are_ids=are_ids))

    def _probed(self, searches: Sequence[Search]) -> list[tuple[ProbedSource, Config]]:
        parts = [unopened for search in searches for unopened in self._opener.find(*search)]
        return [(self._opener.probed(unopened, unopened.source.open()), unopened.config) for unopened in parts]

    def _identities(self, probed: ProbedSource, config: Config, are_ids: bool) -> Vocabulary:
        if are_ids and probed.inference.layout.classes is None:
            return Vocabulary.of_labels(probed.source.origin, _tally(probed))
        return self._vocabulary(probed, config, is_counted=True)

    def _takes_ids(self) -> bool:
        labelers = [labeler_for(Vocabulary(""), self.class_list, self._given)]
        with suppress(DataError):  # evaluation alone needs no training data
            kinds = [self._target_kind(*probed) for probed in self._probed(self._defining)] if self._given.names else []
            labelers += [kind.labeler for kind in kinds if isinstance(kind, Classified)]
        return any(labeler.takes_ids for labeler in labelers)

    @cached_property
    def class_list(self) -> ClassList:
        """The classes as far as they are known without downloading all. A stream is indexed only as a last resort."""
        if (lines := whole_lines(self._given.names)) and self._has_folders_among(lines):
            return ClassList(lines, len(lines))
        if self._given.names is not None or self._is_settled:
            return self._within_limit(resolve_classes(self._given, []))
        vocabularies, by_folders = [], []
        for unopened in self._defining_data():
            config, source = unopened.config, self._opened_for_classes(unopened)
            if source is None:
                vocabularies.append(self._unopened_vocabulary(unopened))
                continue
            probed = self._opener.probed(unopened, source)
            vocabularies.append(self._vocabulary(probed, config, is_counted=self._given.count is not None))
            if probed.inference.layout.by_name and config.split != "predict":
                by_folders.append(probed.inference)
        # A preset's number of classes serves only data that does not name its own.
        is_presets_count = "num_classes" not in self._defining[0][1].given
        has_names = any(vocabulary.names for vocabulary in vocabularies)
        given = ClassList() if is_presets_count and has_names else self._given
        classes = resolve_classes(given, vocabularies)
        if vocabularies:
            self._doubts.settle(odd_class_list(classes, vocabularies, is_trained=self._defining[0][1].split == "train"))
            self._doubts.settle(guessed_classes(by_folders, vocabularies[0].origin, classes))
        return self._within_limit(classes if self._earlier is None else extended(self._earlier, classes, given))

    def _has_folders_among(self, names: Sequence[str]) -> bool:
        with suppress(ConfigError):  # evaluation alone needs no training data
            opened = [(unopened, self._opened_for_classes(unopened)) for unopened in self._defining_data()]
            layouts = [self._opener.labelled(unopened, source)[1] for unopened, source in opened if source is not None]
            return any(set(names).intersection(layout.classes or ()) for layout in layouts)
        return False

    def _within_limit(self, classes: ClassList) -> ClassList:
        most = self._defining[0][1].reading.limits.max_classes
        if (classes.count or 0) > most:
            raise ConfigError(
                f"There would be {classes.count:,} classes, over the limit of {most:,}. If the labels are ids, list "
                "them in classes. Otherwise set a smaller num_classes, or raise limits.max_classes."
            )
        return classes

    def _opened_for_classes(self, unopened: UnopenedPart) -> Source | None:
        """Return None for shards that declare their classes, are streamed, or have no counts."""
        source, config = unopened.source, unopened.config
        if source.shards and declared_layout(source.declared_names, config.reading).classes:
            return None
        is_streamed = config.paths.streaming and config.split == "train" and source.stream()
        return None if is_streamed else source.open_if_counted()

    @cached_property
    def num_classes(self) -> int:
        """The number of classes. Remote shards are downloaded to count them only if they can then stay in the cache."""
        if self.class_list.count is not None:
            return self.class_list.count
        vocabularies = []
        for unopened in self._defining_data():
            source = unopened.source.open_if_counted()
            if source is None or not can_scan(source, self._opener.cache):
                raise ConfigError(
                    f"{unopened.source.origin} does not list its classes, and counting them means downloading it all. "
                    "Set num_classes or classes."
                )
            vocabularies.append(Vocabulary.of_labels(source.origin, _tally(self._opener.probed(unopened, source))))
        if (count := counted_classes(vocabularies)) is None:
            raise ConfigError("The number of classes is unknown, as no sample has a numeric label. Set num_classes.")
        self._within_limit(ClassList(None, count))
        return count

    def suits(self, probed: ProbedSource, config: Config) -> bool:
        """Say whether a source's classes are among those that were given."""
        if not isinstance(probed.inference.target.kind, Classified):
            return True
        # Skip the scan of labels only if the user set `num_classes`. The given count is what is being tested.
        is_counted = config.classes.num_classes is not None
        vocabulary = self._vocabulary(probed, config, is_counted=is_counted, known_names=self._given.names or ())
        if self._given.is_of_validation:
            return vocabulary.names is not None and set(vocabulary.names) <= set(self._given.names or ())
        if is_of_classes(vocabulary, self._given):
            return True
        self._doubts.settle(partly_other_classes(vocabulary, self._given))
        return False

    def part(self, probed: ProbedSource, config: Config, others: Mapping[str, Kind]) -> Part:
        """Give a source its schema, whose target knows the class list. `others` are the further numbered columns."""
        schema = probed.inference.schema({"target": self._target_kind(probed, config), **others}, config.reading)
        return Part(**vars(probed), schema=schema)

    def stream_schema(self, unopened: UnopenedPart, stream: Stream, others: Mapping[str, Kind]) -> Schema:
        inference = self._opener.probed_stream(unopened, stream)
        kind = inference.target.kind
        if isinstance(kind, Classified):
            kind = self._numbered(kind, self._unopened_vocabulary(unopened), unopened.config)
        return inference.schema({"target": kind, **others}, unopened.config.reading)

    def _target_kind(self, probed: ProbedSource, config: Config) -> Kind:
        target = probed.inference.target
        kind = target.kind
        if not isinstance(kind, Classified):
            return kind
        if not target.origin and target.is_optional:  # data to predict on, in which no label was seen
            count = self.num_classes if isinstance(kind, MultiLabel) else None
            return replace(kind, labeler=Labeler({}, count, by_name=False))
        may_be_lists = isinstance(kind, MultiLabel) and kind.may_be_lists and not target.is_gathered
        if may_be_lists and self._defining_data_lists_labels():
            kind = MultiLabel()
        is_counted = self._given.count is not None
        names = self.class_list.names or ()
        vocabulary = self._vocabulary(probed, config, kind, is_counted=is_counted, known_names=names)
        return self._numbered(kind, vocabulary, config)

    def _numbered(self, kind: Classified, vocabulary: Vocabulary, config: Config) -> Classified:
        labeler = labeler_for(vocabulary, self.class_list, self._given)
        if config.split != "predict" and kind.has_names and vocabulary.names is None and not labeler.label_of:
            raise ConfigError(
                f"{vocabulary.origin} has labels that are names, and cannot be read whole in advance to find them all. "
                "List them in classes."
            )
        if config.split != "predict":
            selection = config.selection
            refuse_unknown_classes(vocabulary, labeler, self._given, selection.keep_classes)
            refuse_repeated_names(vocabulary, labeler, has_names=kind.has_names)
            is_narrowed = selection.keep_classes is not None or bool(selection.filter_of(config.split))
            self._doubts.settle(lost_classes(vocabulary, labeler, is_narrowed=is_narrowed))
            if config.split == "train" and not is_narrowed:
                self._doubts.settle(header_among_classes(vocabulary, self._given))
            if config.classes.classes is None and not (isinstance(kind, MultiLabel) and kind.marks):
                self._doubts.settle(numbers_beside_numeric_names(vocabulary, labeler))
        if isinstance(kind, MultiLabel) and kind.marks and labeler.count not in (None, kind.marks):
            raise ConfigError(
                f"{vocabulary.origin} has {kind.marks} marks for each sample, but there are {labeler.count} classes. "
                "Store a mark for each class, or correct num_classes or classes."
            )
        if isinstance(kind, MultiLabel) and not kind.marks and labeler.count is None:
            labeler = replace(labeler, count=self.num_classes)  # the length of each sample's vector
        return replace(kind, labeler=labeler)

    def _defining_data(self) -> list[UnopenedPart]:
        return [unopened for search in self._defining for unopened in self._opener.find(*search)]

    def _defining_data_lists_labels(self) -> bool:
        """Say whether the defining data stores lists of labels, and not a mark for each class.

        A small split may hold nothing but `[0, 1]` and `[1, 0]`, which could be either. It is then read as training is.
        """
        with suppress(ConfigError):  # evaluation alone needs no training data
            for unopened in self._defining_data():
                if (source := unopened.source.open_if_counted()) is not None:
                    kind = self._opener.probed(unopened, source).inference.target.kind
                    if isinstance(kind, MultiLabel) and not kind.marks:
                        return True
        return False

    def _unopened_vocabulary(self, unopened: UnopenedPart) -> Vocabulary:
        source, reading = unopened.source, unopened.config.reading
        if columns := taken_together(reading.target_key):
            return Vocabulary(source.origin, columns)
        layout = declared_layout(source.declared_names, reading)
        if layout.classes is None and may_imply_labels(reading) and (stream := source.stream()):
            layout = self._opener.probed_stream(unopened, stream).layout
        return self._listed_vocabulary(source.origin, layout)

    def _vocabulary(
        self,
        probed: ProbedSource,
        config: Config,
        kind: Kind | None = None,
        *,
        is_counted: bool,
        known_names: Sequence[str] = (),
    ) -> Vocabulary:
        """Read every label, unless the layout lists the classes or the labels are numbers within a known count."""
        source, reading, layout = probed.source, config.reading, probed.inference.layout
        kind = kind or probed.inference.target.kind
        if columns := taken_together(reading.target_key):
            return Vocabulary(source.origin, columns)
        if layout.classes is not None:
            return self._listed_vocabulary(source.origin, layout)
        if isinstance(kind, MultiLabel) and kind.marks:
            return Vocabulary(source.origin, count=kind.marks)
        has_names = isinstance(kind, Classified) and kind.has_names
        if source.storage.remote:
            # A scan downloads everything, so scan only to learn names that the user has not given.
            must_scan = has_names and self._given.names is None and can_scan(source, probed.cache)
        else:
            # A label in a field of its own is a number as a rule, while one in JSON is often a name.
            has_label_fields = bool(source.shards) and reading.target_key is None
            must_scan = has_names or not (is_counted and (has_label_fields or source.contents.is_costly_to_scan))
        if not must_scan:
            return Vocabulary(source.origin)

        may_be_names = source.contents.names_files or self._given.are_ids
        vocabulary = Vocabulary.of_labels(source.origin, _tally(probed), known_names if may_be_names else ())
        if layout.place is not None:
            self._doubts.settle(splits_as_classes(vocabulary, self._given))
        defines_classes = self._given == ClassList() and any(
            unopened.source.origin == source.origin for unopened in self._defining_data()
        )
        # The labels of data to predict on are often only placeholders, as in a sample submission.
        if reading.has_labels and (defines_classes or config.split != "predict"):
            self._doubts.settle(odd_labels(vocabulary, self._given, defines_classes=defines_classes))
        return vocabulary

    def _listed_vocabulary(self, origin: str, layout: LabelLayout) -> Vocabulary:
        vocabulary = Vocabulary(origin, layout.classes, layout.by_name)
        self._doubts.settle(splits_as_classes(vocabulary, self._given))
        return vocabulary


def _tally(probed: ProbedSource) -> Mapping[str, int]:
    kind = probed.inference.target.kind
    assert isinstance(kind, Classified)
    return kind.class_tally(label_scan(probed).counts())
