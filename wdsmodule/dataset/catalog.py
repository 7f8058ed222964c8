"""The splits of one experiment: found and opened once, and labelled by one class list."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from wdsmodule.config.keys import Join, taken_together
from wdsmodule.config.rules import DataPaths, data_paths
from wdsmodule.dataset.classes import (
    ClassList,
    Vocabulary,
    counted_classes,
    labeler_for,
    refuse_unknown_classes,
    resolve_classes,
)
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.doubts import doubt_labels
from wdsmodule.dataset.join_side import JoinSide
from wdsmodule.dataset.joining import FoundWithJoins, primary_options
from wdsmodule.dataset.labels import Labeler
from wdsmodule.dataset.probe import probe
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import can_scan, label_scan
from wdsmodule.dataset.stream import ExampleStream
from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats import detection
from wdsmodule.formats.names import split_folders
from wdsmodule.formats.source import Contents, ReadOptions, Source, Stream, UnopenedSource


class Catalog:
    """`defining` lists the (paths, split) pairs whose labels make the class list: normally the training data.

    If they are `streamed`, they are indexed only where nothing else gives the classes.
    """

    def __init__(
        self,
        options: ReadOptions,
        defining: Sequence[tuple[DataPaths, str | None]] = (),
        given: ClassList | None = None,
        *,
        keep_classes: Collection[str | int] | None = None,
        streamed: bool = False,
    ) -> None:
        self.options = options
        self._defining = defining
        self._given = given or ClassList()
        self._keep_classes = keep_classes
        self._streamed = streamed
        self.seen_splits: set[str] = set()  # wherever a path held several
        self._found: dict[object, list[UnopenedSource]] = {}
        self._doubted: set[str] = set()
        self._join_sides: dict[tuple[Join, str | None], JoinSide] = {}
        self._streams: dict[UnopenedSource, Stream | None] = {}

    def find(self, paths: DataPaths, split: str | None) -> list[UnopenedSource]:
        key = (data_paths("A data path", paths), split)
        if key not in self._found:
            joins = [self._join_side(join, split) for join in self.options.reading.join]
            found = detection.find(paths, primary_options(self.options, joins), split, self.seen_splits)
            self._found[key] = [FoundWithJoins(one, joins, self.options) for one in found] if joins else found
        return self._found[key]

    def _join_side(self, join: Join, split: str | None) -> JoinSide:
        if (join, split) not in self._join_sides:
            self._join_sides[join, split] = JoinSide(join, self.options, split)
        return self._join_sides[join, split]

    def dataset(self, paths: DataPaths, split: str | None) -> Dataset:
        """Remote shards without counts are downloaded to count them."""
        return self.dataset_of([found.open() for found in self.find(paths, split)], split)

    def dataset_if_counted(self, paths: DataPaths, split: str | None) -> Dataset | None:
        opened = [found.open_if_counted() for found in self.find(paths, split)]
        sources = [source for source in opened if source is not None]
        return self.dataset_of(sources, split) if len(sources) == len(opened) else None

    def dataset_of(self, sources: Sequence[Source], split: str | None) -> Dataset:
        for source in sources:
            self._refuse_missing_fields(source, split)
        dataset = Dataset([Part(source, self._reader(source, split)) for source in sources])
        if not len(dataset):
            raise ConfigError(f"{dataset.origin} holds no samples. Check the path, and that members have suffixes.")
        return dataset

    def stream(self, paths: DataPaths) -> ExampleStream:
        parts = []
        for found in self.find(paths, "train"):
            stream = self._stream(found)
            if stream is None:
                raise ConfigError(
                    f"{found.origin} is not shards, or holds several splits in one, so it cannot be streamed. "
                    "Leave streaming unset and run `wdsmodule index` on any remote shards, or `wdsmodule pack` it."
                )
            reader = Reader.of(self.options, stream.contents)
            if self.options.reading.has_classes:
                reader = reader.labelling(self._checked_labeler(self._unopened_vocabulary(found)))
            parts.append((stream, reader))
        return ExampleStream(self.find(paths, "train")[0].origin, parts)

    @cached_property
    def class_list(self) -> ClassList:
        """The classes as far as they can be known without a download."""
        if self._given.names is not None:
            return resolve_classes(self._given, [])
        vocabularies = []
        for found, split in self._defining_data():
            stays_closed = found.listed_classes or (self._streamed and self._stream(found))
            source = None if stays_closed else found.open_if_counted()
            if source is None:
                vocabularies.append(self._unopened_vocabulary(found))
            else:
                self._refuse_missing_fields(source, split)
                vocabularies.append(self._vocabulary(source))
        return resolve_classes(self._given, vocabularies)

    @cached_property
    def num_classes(self) -> int:
        """Remote labels are read for this if they can then stay in the cache."""
        if self.class_list.count is not None:
            return self.class_list.count
        vocabularies = []
        for found, split in self._defining_data():
            source = found.open_if_counted()
            if source is None or not can_scan(source, self.options):
                raise ConfigError(
                    f"{found.origin} does not list its classes, and counting them means downloading it all. "
                    "Set num_classes or classes."
                )
            self._refuse_missing_fields(source, split)
            vocabularies.append(Vocabulary.of_labels(source.origin, self._tally(source)))
        if (count := counted_classes(vocabularies)) is None:
            raise ConfigError("The number of classes is unknown, as no sample has a numeric label. Set num_classes.")
        return count

    def _defining_data(self) -> list[tuple[UnopenedSource, str | None]]:
        return [(found, split) for paths, split in self._defining for found in self.find(paths, split)]

    def _stream(self, found: UnopenedSource) -> Stream | None:
        if found not in self._streams:
            self._streams[found] = found.stream(self._given.names)
        return self._streams[found]

    def _refuse_missing_fields(self, source: Source, split: str | None) -> None:
        probe(source, self.options).refuse_missing(needs_target=split != "predict")

    def _reader(self, source: Source, split: str | None) -> Reader:
        predicting = split == "predict"
        reader = replace(Reader.of(self.options, source.contents), target_optional=predicting)
        if not self.options.reading.has_classes:
            return reader
        if predicting and probe(source, self.options).no_target:
            count = None if self.options.reading.has_labels else self.class_list.count
            return reader.labelling(Labeler({}, count, by_name=False))
        vocabulary = self._vocabulary(source, self.class_list.names or ())
        if predicting:
            return reader.labelling(labeler_for(vocabulary, self.class_list, self._given))
        return reader.labelling(self._checked_labeler(vocabulary))

    def _checked_labeler(self, vocabulary: Vocabulary) -> Labeler:
        labeler = labeler_for(vocabulary, self.class_list, self._given)
        refuse_unknown_classes(vocabulary, labeler, self._given, self._keep_classes)
        return labeler

    def _unopened_vocabulary(self, found: UnopenedSource) -> Vocabulary:
        if columns := taken_together(self.options.reading.target_key):
            return Vocabulary(found.origin, columns)
        stream = self._stream(found)
        contents = stream.contents if stream else Contents(classes=found.listed_classes)
        return self._listed_vocabulary(found.origin, contents)

    def _vocabulary(self, source: Source, known_names: Sequence[str] = ()) -> Vocabulary:
        contents, storage = source.contents, source.storage
        if columns := taken_together(self.options.reading.target_key):
            return Vocabulary(source.origin, columns)
        # Labels in fields of their own can be taken for numbers unseen; those in JSON are often names.
        has_label_fields = bool(storage.shards) and self.options.reading.target_key is None
        are_numbers = self._given.count is not None and (has_label_fields or contents.is_costly_to_scan)
        if contents.classes is not None or storage.remote or are_numbers:
            return self._listed_vocabulary(source.origin, contents)
        tally = self._tally(source)
        vocabulary = Vocabulary.of_labels(source.origin, tally, known_names if contents.names_files else ())
        if source.origin not in self._doubted and self.options.reading.has_labels:
            self._doubted.add(source.origin)
            doubt_labels(vocabulary, tally, self._given, defines_classes=self._is_defining(source))
        return vocabulary

    def _is_defining(self, source: Source) -> bool:
        return any(found.origin == source.origin for found, _ in self._defining_data())

    def _listed_vocabulary(self, origin: str, contents: Contents) -> Vocabulary:
        splits = split_folders(contents.classes or ()) if contents.class_folders else []
        if len(splits) > 1 and not self._given.names:
            raise ConfigError(
                f"{origin} has the folders {listed(splits)}, which are splits and not classes. Give each split "
                "a path or tar of its own. If they are classes, list them in classes."
            )
        return Vocabulary(origin, contents.classes, by_name=contents.class_folders)

    def _tally(self, source: Source) -> Mapping[str, int]:
        reader = Reader.of(self.options, source.contents)
        return reader.target.class_tally(label_scan(source, reader).counts())
