"""Learning the one class list of all splits from the data, and numbering each source's labels by it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsmodule.config.keys import taken_together
from wdsmodule.config.rules import DataPaths
from wdsmodule.config.whole import Config
from wdsmodule.dataset.classes import (
    ClassList,
    Vocabulary,
    counted_classes,
    is_of_classes,
    labeler_for,
    refuse_unknown_classes,
    resolve_classes,
    warn_of_odd_labels,
)
from wdsmodule.dataset.dataset import Part
from wdsmodule.dataset.opening import Opener, UnopenedPart
from wdsmodule.dataset.scan import can_scan
from wdsmodule.dataset.schema import Schema
from wdsmodule.dataset.selection import label_scan
from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import split_folders
from wdsmodule.formats.source import Contents
from wdsmodule.kinds.labeler import Labeler
from wdsmodule.kinds.numeric_targets import Labels
from wdsmodule.kinds.targets import Classified


class Labelling:
    """`defining` lists the data whose labels make the class list, as `Opener.find` takes it: normally training's."""

    def __init__(
        self,
        opener: Opener,
        defining: Sequence[tuple[DataPaths, Config, str | None]],
        given: ClassList,
        *,
        is_settled: bool = False,
    ) -> None:
        self._opener = opener
        self._defining = defining
        self._given = given
        self._is_settled = is_settled  # also where it has only a count
        self._warned_of: set[str] = set()

    def settled_as(self, classes: ClassList) -> Labelling:
        return Labelling(self._opener, self._defining, classes, is_settled=True)

    @cached_property
    def class_list(self) -> ClassList:
        """The classes as far as they are known without a download. Streamed data is indexed only as a last resort."""
        if self._given.names is not None or self._is_settled:
            return resolve_classes(self._given, [])
        vocabularies, doubts = [], []
        for unopened in self._defining_data():
            is_streamed = unopened.config.paths.streaming and unopened.config.split == "train"
            stays_closed = unopened.source.listed_classes or (is_streamed and self._opener.stream(unopened))
            source = None if stays_closed else unopened.source.open_if_counted()
            if source is None:
                vocabularies.append(self._unopened_vocabulary(unopened))
            else:
                part = self._opener.part(unopened, source)
                vocabularies.append(self._vocabulary(part, unopened.config, self._given.count is not None))
                if source.contents.class_folders and unopened.config.split != "predict":
                    doubts.append(part.schema.doubt_of_classes)
        classes = resolve_classes(self._given, vocabularies)
        if doubt := next(filter(None, doubts), None):
            warn(doubt)
        elif doubts and len(classes.names or ()) == 1:
            warn(
                f"{vocabularies[0].origin} has one folder, so every sample gets the class "
                f"{listed(classes.names or ())}. "
                "For unlabelled data set target_type='none'. Otherwise list it in classes."
            )
        return classes

    @cached_property
    def num_classes(self) -> int:
        """Remote labels are read for this if they can then stay in the cache."""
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
            vocabularies.append(Vocabulary.of_labels(source.origin, _tally(self._opener.part(unopened, source))))
        if (count := counted_classes(vocabularies)) is None:
            raise ConfigError("The number of classes is unknown, as no sample has a numeric label. Set num_classes.")
        return count

    def suits(self, part: Part, config: Config) -> bool:
        """Say whether a part's classes are among those that were given."""
        if not isinstance(part.schema.target_kind, Classified):
            return True
        # The count on trial cannot vouch for the labels; only the user's own can.
        is_counted = config.classes.num_classes is not None
        return is_of_classes(self._vocabulary(part, config, is_counted, self._given.names or ()), self._given)

    def labelled(self, part: Part, config: Config) -> Part:
        kind = part.schema.target_kind
        if not isinstance(kind, Classified):
            return part
        if not part.schema.target.origin:  # data to predict on, in which no label was seen
            labeler = Labeler({}, self.class_list.count if isinstance(kind, Labels) else None, by_name=False)
            return replace(part, schema=part.schema.with_kind("target", replace(kind, labeler=labeler)))
        is_in_doubt = isinstance(kind, Labels) and kind.may_be_lists and not part.schema.target.is_gathered
        if is_in_doubt and self._defining_data_lists_labels():
            part = replace(part, schema=part.schema.with_kind("target", Labels()))
        vocabulary = self._vocabulary(part, config, self._given.count is not None, self.class_list.names or ())
        return replace(part, schema=self._with_labeler(part.schema, vocabulary, config))

    def labelled_stream(self, unopened: UnopenedPart, schema: Schema) -> Schema:
        if not isinstance(schema.target_kind, Classified):
            return schema
        return self._with_labeler(schema, self._unopened_vocabulary(unopened), unopened.config)

    def _with_labeler(self, schema: Schema, vocabulary: Vocabulary, config: Config) -> Schema:
        kind, labeler = schema.target_kind, labeler_for(vocabulary, self.class_list, self._given)
        assert isinstance(kind, Classified)
        if config.split != "predict":
            refuse_unknown_classes(vocabulary, labeler, self._given, config.selection.keep_classes)
        if isinstance(kind, Labels) and kind.marks and labeler.count not in (None, kind.marks):
            raise ConfigError(
                f"{vocabulary.origin} has {kind.marks} marks for each sample, but there are {labeler.count} classes. "
                "Store a mark for each class, or correct num_classes or classes."
            )
        return schema.with_kind("target", replace(kind, labeler=labeler))

    def _defining_data(self) -> list[UnopenedPart]:
        return [unopened for search in self._defining for unopened in self._opener.find(*search)]

    def _defining_data_lists_labels(self) -> bool:
        """A small split may hold nothing but `[0, 1]` and `[1, 0]`, which it then spells as training does."""
        with suppress(ConfigError):  # evaluation alone needs no training data
            opened = [(own, own.source.open_if_counted()) for own in self._defining_data()]
            kinds = [self._opener.part(own, source).schema.target_kind for own, source in opened if source is not None]
            return any(isinstance(kind, Labels) and not kind.marks for kind in kinds)
        return False

    def _unopened_vocabulary(self, unopened: UnopenedPart) -> Vocabulary:
        source = unopened.source
        if columns := taken_together(unopened.config.reading.target_key):
            return Vocabulary(source.origin, columns)
        stream = self._opener.stream(unopened)
        return self._listed_vocabulary(
            source.origin, stream.contents if stream else Contents(classes=source.listed_classes)
        )

    def _vocabulary(self, part: Part, config: Config, is_counted: bool, known_names: Sequence[str] = ()) -> Vocabulary:
        origin, contents, storage = part.source.origin, part.source.contents, part.source.storage
        kind, reading = part.schema.target_kind, config.reading
        if columns := taken_together(reading.target_key):
            return Vocabulary(origin, columns)
        if isinstance(kind, Labels) and kind.marks and contents.classes is None:
            return Vocabulary(origin, count=kind.marks)
        # Labels in fields of their own can be taken for numbers unseen; those in JSON are often names.
        has_label_fields = bool(storage.shards) and reading.target_key is None
        are_numbers = is_counted and (has_label_fields or contents.is_costly_to_scan)
        has_names = isinstance(kind, Classified) and kind.has_names
        if contents.classes is not None or storage.remote or (are_numbers and not has_names):
            return self._listed_vocabulary(origin, contents)
        tally = _tally(part)
        vocabulary = Vocabulary.of_labels(origin, tally, known_names if contents.names_files else ())
        if origin not in self._warned_of and reading.has_labels:
            self._warned_of.add(origin)
            defines_classes = self._given == ClassList() and any(
                unopened.source.origin == origin for unopened in self._defining_data()
            )
            if defines_classes or config.split != "predict":  # a submission's labels are only placeholders
                warn_of_odd_labels(vocabulary, tally, self._given, defines_classes=defines_classes)
        return vocabulary

    def _listed_vocabulary(self, origin: str, contents: Contents) -> Vocabulary:
        splits = split_folders(contents.classes or ()) if contents.class_folders else []
        if len(splits) > 1 and not self._given.names:
            raise ConfigError(
                f"{origin} has the folders {listed(splits)}, which are splits and not classes. Give each split "
                "a path or tar of its own. If they are classes, list them in classes."
            )
        return Vocabulary(origin, contents.classes, by_name=contents.class_folders)


def _tally(part: Part) -> Mapping[str, int]:
    kind = part.schema.target_kind
    assert isinstance(kind, Classified)
    return kind.class_tally(label_scan(part).counts())
