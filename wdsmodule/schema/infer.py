"""From a probe to the place and kind of each column. Nothing after this guesses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.config.columns import columns_in
from wdsmodule.config.keys import drawn_from, taken_together
from wdsmodule.config.sections import Reading
from wdsmodule.config.split_config import Config
from wdsmodule.doubts import Doubt
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.names import (
    MEDIA_KINDS,
    STORED_TARGET,
    UNNAMED_TARGET,
    field_kind,
    fields_named,
    is_media_field,
    spellings,
)
from wdsmodule.kinds.boxes import BoxLabels, holds_own_boxes
from wdsmodule.kinds.images import Array, Image, ImageOrArray, StoredImage
from wdsmodule.kinds.kind import Kind, Plain, widest
from wdsmodule.kinds.located import Resized
from wdsmodule.kinds.object_masks import ObjectMasks
from wdsmodule.kinds.pairs import ARRAYS_HAVE_NO_VIEW
from wdsmodule.kinds.table import COLUMN_KINDS, kind_of
from wdsmodule.kinds.targets import TARGETS, MultiLabel, NoTarget, target_kind
from wdsmodule.sample import Limits, Shape
from wdsmodule.schema import advice, checks
from wdsmodule.schema.columns import Choice, Schema, SourceColumn, is_blank
from wdsmodule.schema.labels import (
    FolderName,
    FolderOfFile,
    LabelLayout,
    ListedLabel,
    OneHot,
    completed_layout,
    detected_target,
    key_in_folders,
    layout_of_marks,
    may_imply_labels,
)
from wdsmodule.schema.owners import with_owner
from wdsmodule.schema.places import (
    MAIN_SOURCE,
    Cell,
    JoinOutline,
    OnlyFile,
    Place,
    Record,
    UsualTarget,
    is_served,
    measured,
    only_field,
    places_named,
)
from wdsmodule.schema.probe import Probe
from wdsmodule.transforms import jpeg
from wdsmodule.transforms.decode import Picture


class NotFound(ConfigError):
    """None of the probed samples has a column."""


class NoTargetFound(NotFound):
    """None of the probed samples has a target."""


@dataclass(frozen=True)
class Request:
    """All that an inference depends on besides the data, and so its key in the cache."""

    reading: Reading
    layout: LabelLayout
    named_classes: tuple[str, ...]
    is_predicted: bool
    optional: frozenset[str]  # the arguments that data to predict on may do without
    lacks_a_join: bool  # a join that the arguments name was left out, since it has no records of these samples
    has_joins_by_split: bool

    @classmethod
    def of(cls, config: Config, layout: LabelLayout, *, lacks_a_join: bool = False) -> Request:
        return cls(
            reading=replace(config.reading, join=(), storage_options=None),  # these two only serve to find the data
            layout=layout,
            named_classes=config.classes.classes or (),
            is_predicted=config.split == "predict",
            optional=config.optional,
            lacks_a_join=lacks_a_join,
            has_joins_by_split="join" in config.by_split,
        )


@dataclass(frozen=True)
class Inference:
    """What a probe has shown. With the class list of all splits, its columns make a schema."""

    columns: tuple[SourceColumn, ...]  # the image's, the target's, and then the others
    joins: tuple[str, ...]  # their names
    layout: LabelLayout
    left_out: tuple[str, ...]  # what the arguments ask for, and data to predict on does without
    doubts: tuple[Doubt, ...]
    folder_doubts: tuple[Doubt, ...]  # these matter only if the source's folders make the class list
    split_column: str  # a value that says which split each sample is meant for
    split_values: tuple[str, ...]  # those that the probed samples have
    splits_in_keys: tuple[str, ...]  # the probed samples' folders that are named as splits
    guessed_target: str  # the column that is taken as the target only because its table has no other

    @property
    def image(self) -> SourceColumn:
        return self.columns[0]

    @property
    def target(self) -> SourceColumn:
        return self.columns[1]

    def schema(self, numbered: Mapping[str, Kind], reading: Reading) -> Schema:
        """`numbered` has the kinds that have got their class lists, by column."""
        columns = tuple(replace(column, kind=numbered.get(column.name, column.kind)) for column in self.columns)
        declared_column = self.layout.column if self.layout.classes else ""
        return Schema(columns, reading.limits, reading.exif_transpose, self.joins, declared_column)


def infer(probe: Probe, joins: Sequence[JoinOutline], request: Request) -> Inference:
    try:
        return _Inferring(probe, joins, request).inference()
    except ConfigError as error:
        if probe.samples == 1 and any(map(advice.holds_a_whole_set, probe.records)):
            raise ConfigError(f"{probe.origin} {advice.WHOLE_SET}") from None
        if isinstance(error, Ambiguous):
            raise ConfigError(f"{probe.origin}: a sample {error}") from None
        if isinstance(error, NoTargetFound) and may_imply_labels(request.reading) and not probe.contents.is_complete:
            raise NoTargetFound(advice.labels_in_names(probe.origin, key_in_folders(probe), error)) from None
        raise


class _Inferring:
    """The state of one inference: the probe, and the doubts and left-out columns that are gathered on the way."""

    def __init__(self, probe: Probe, joins: Sequence[JoinOutline], request: Request) -> None:
        self._probe = probe
        self._joins = joins
        self._reading = reading = request.reading
        self._optional = request.optional
        self._named_classes = request.named_classes
        self._may_lack_a_join = request.lacks_a_join or request.has_joins_by_split  # that another split has
        self._sample_fields = {field for fields in probe.field_sets() for field in fields}
        self._open_picture = partial(Picture, limits=reading.limits, exif_transpose=reading.exif_transpose)
        self._left_out = ["join"] if request.lacks_a_join else []
        self._doubts: list[Doubt] = []

        self._layout = request.layout
        if may_imply_labels(reading):
            self._layout = completed_layout(
                request.layout, probe, self._named_classes, is_predicted=request.is_predicted
            )
        elif reading.target_type == "multilabel" and not reading.target_key and not request.is_predicted:
            self._layout = layout_of_marks(probe) or request.layout

        # In a table, `image_key` has chosen a column already, and that column's file is the sample's only one.
        contents = probe.contents
        self._image_key = reading.image_key
        if not drawn_from(reading.image_key) and not is_served(reading.image_key, joins):
            self._image_key = contents.main_field or (None if contents.names_files else reading.image_key)

    def inference(self) -> Inference:
        reading = self._reading
        others = list(self._further_columns())
        target = self._target()
        if self._is_the_image_itself(target):
            target = replace(target, choices=())
        self._left_out += [column.name for column in others if self._is_the_image_itself(column)]
        others = [column for column in others if column.name not in self._left_out]
        image = self._image([target, *others])
        columns = [image, *filter(None, map(self._fitted_or_left_out, [target, *others]))]
        columns[2:] = [with_owner(column, columns, self._probe) for column in columns[2:]]
        for column in columns[1:]:
            self._refuse_misfit(column, image)
        split_column, split_values = checks.split_column(self._probe)
        for column in (image, *columns[2:]):
            doubts = column.kind.doubts(self._values(column), self._open_picture)
            self._doubts += (doubt.at(self._probe.origin) for doubt in doubts)
        return Inference(
            tuple(columns),
            tuple(join.name for join in self._joins),
            self._layout,
            tuple(self._left_out),
            doubts=(
                *self._doubts,
                *checks.of_target(self._probe, reading, columns[1]),
                *(doubt for column in columns[2:] for doubt in checks.of_pair(self._probe, column, image)),
                *(doubt for column in columns[2:] for doubt in self._of_stated_sizes(column, image)),
                *checks.of_masks(self._probe, reading),
            ),
            folder_doubts=tuple(checks.of_class_folders(self._probe, self._layout)),
            split_column=split_column,
            split_values=split_values,
            splits_in_keys=tuple(
                name for name in checks.splits_in_keys(self._probe) if name not in self._named_classes
            ),
            guessed_target="" if reading.target_key else checks.second_column_as(columns[1], self._probe),
        )

    def _further_columns(self) -> Iterator[SourceColumn]:
        for argument, name, column in columns_in(vars(self._reading)):
            kind = kind_of(name, column)
            named = self._named_column(name, column.parsed_key, kind, argument, self._prefers_main_source)
            yield replace(named, fill=column.fill)
            for entry, (key, companion_kind) in kind.companions(name, column).items():
                companion = self._named_column(entry, key, companion_kind, argument, self._prefers_main_source)
                yield replace(companion, owner=name)

    def _of_stated_sizes(self, column: SourceColumn, image: SourceColumn) -> Iterator[Doubt]:
        return checks.of_stated_sizes(self._probe, column, image, self._open_picture)

    def _values(self, column: SourceColumn) -> list[Any]:
        return [cell.value for choice in column.choices for cell in self._cells(column, choice)]

    def _is_the_image_itself(self, column: SourceColumn) -> bool:
        """Say whether an optional column would take the file that is really the image.

        Bare images to predict on may have the very suffix that names the masks of other splits.
        """
        if column.argument not in self._optional or not self._takes_the_only_file(column):
            return False
        if (image := self._named_image()) is None:
            return column.kind.is_file or self._may_lack_a_join or bool(self._joins)
        return self._may_lack_a_join and self._takes_the_only_file(image)

    def _takes_the_only_file(self, column: SourceColumn) -> bool:
        places = [place for place in column.places if place.source == MAIN_SOURCE and place.field]
        file_sets = [list(filter(is_media_field, fields)) for fields in self._probe.field_sets()]
        return any(len(files) == 1 and place.may_mean(files[0]) for files in file_sets for place in places)

    def _named_column(
        self, name: str, key: str, kind: Kind, argument: str, prefers_main: Callable[[str], bool]
    ) -> SourceColumn:
        gathered = taken_together(key)
        weights = drawn_from(key) or dict.fromkeys(gathered or [key], 1.0)
        choices = [
            Choice(single_key, places_named(single_key, self._joins, prefers_main), weight)
            for single_key, weight in weights.items()
        ]
        return SourceColumn(name, tuple(choices), kind, is_gathered=bool(gathered), argument=argument)

    def _prefers_main_source(self, name: str) -> bool:
        """Say whether `name` means the main source's file and not a join's. It never does if that file is the image."""
        if not fields_named(name) & self._sample_fields:
            return False
        if self._image_key and fields_named(name) & fields_named(self._image_key):
            return False
        keys = [self._reading.target_key, *self._reading.keys_of()]
        taken = fields_named(*(key for key in keys if not is_served(key, self._joins)))
        if not self._image_key and _is_sample_image(name, self._probe, besides=taken):
            return False
        joined = next(f"{join.name}.{name}" for join in self._joins if join.field(name))
        finding = f"{self._probe.origin} has {name!r} both in its samples and in a join."
        self._doubts.append(
            Doubt("unclear_pair", finding, f"For the join's, write {joined!r}. Otherwise their own is taken.")
        )
        return True

    def _target(self) -> SourceColumn:
        kind, key = target_kind(self._reading), self._reading.target_key
        if isinstance(kind, NoTarget):
            return SourceColumn("target", (), kind, is_optional=True)
        if key:
            column = self._named_column("target", key, kind, "target_key", self._prefers_main_source)
        elif self._layout.has_columns_of_marks:
            choices = [Choice(name, (Place(MAIN_SOURCE, "json", name),)) for name in self._layout.classes or ()]
            column = SourceColumn("target", tuple(choices), kind, is_gathered=True, argument="target_key")
        else:
            choice = detected_target(self._probe, self._joins, kind, self._layout)
            column = SourceColumn("target", (choice,), kind, argument="target_key")
        return replace(column, is_optional="target_key" in self._optional)

    def _named_image(self) -> SourceColumn | None:
        """Return the column that `image_key` names, or None if that key is unset, or is optional and finds nothing."""
        if not (key := self._image_key):
            return None
        is_in_main = bool(fields_named(key) & self._sample_fields)
        try:
            return self._fitted_image(
                self._named_column("image", key, ImageOrArray(), "image_key", lambda name: is_in_main)
            )
        except NotFound:
            if "image_key" not in self._optional:
                raise
            return None

    def _image(self, others: Sequence[SourceColumn]) -> SourceColumn:
        if named := self._named_image():
            return named
        if self._image_key:
            self._left_out.append("image_key")
        choice = _detected_image(self._probe, self._joins, others)
        try:
            return self._fitted_image(SourceColumn("image", (choice,), ImageOrArray(), argument="image_key"))
        except NotFound:
            if taker := next(filter(self._takes_the_only_file, others), None):
                raise NotFound(
                    f"{self._probe.origin} {advice.only_file_taken(taker.choices[0].key, taker.argument)}."
                ) from None
            raise

    def _fitted_image(self, column: SourceColumn) -> SourceColumn:
        reading = self._reading
        if reading.image_mode == "stored":
            return self._fitted(replace(column, kind=StoredImage(reading.limits, reading.exif_transpose)))
        return self._fitted(replace(column, kind=_image_kind(column, self._values(column), self._probe)))

    def _fitted_or_left_out(self, column: SourceColumn) -> SourceColumn | None:
        try:
            return self._fitted(column)
        except NotFound:
            if column.argument not in self._optional:
                raise
        if column.is_optional:  # a later sample may yet have one
            return column
        self._left_out.append(column.name)
        return None

    def _fitted(self, column: SourceColumn) -> SourceColumn:
        """Fit a column to the probed samples. A sample may lack a key, but one that none has is misspelt."""
        cells = [cell for choice in column.choices for cell in self._cells(column, choice)]
        values = [cell.value for cell in cells]
        if column.is_gathered and not isinstance(column.kind, MultiLabel):
            values = [cell.value for record in self._probe.records if (cell := measured(record, column.find))]
            values = [value.value if isinstance(value, Resized) else value for value in values]
        kind = column.kind.fitted([value for value in values if column.fill is None or not is_blank(value)])
        if isinstance(kind, MultiLabel) and column.is_gathered:
            kind = replace(kind, marks=len(column.choices))
        elif isinstance(kind, MultiLabel) and kind.marks <= 2 and any(STORED_TARGET in cell.key for cell in cells):
            kind = replace(kind, marks=0)  # see `MultiLabel.kept`
        elif isinstance(kind, Plain) and kind.type in ("bool", "int64") and self._probe.types_of:
            # JSON may write 5 for 5.0, so a few whole numbers prove nothing.
            kind = replace(kind, type=widest([kind.type, *self._probe.types_of(column)]))
        sizes = [len(value) for value in values if isinstance(value, bytes)]
        held = [value for value in values if not isinstance(value, bytes)]
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        largest = max(arrays, key=lambda array: array.nbytes, default=None)
        return replace(
            column,
            kind=kind,
            origin=self._origin(column, cells),
            is_joined=any(cell.source != MAIN_SOURCE for cell in cells),
            has_jpegs=any(isinstance(value, bytes) and value.startswith(jpeg.MAGIC) for value in values),
            holds_lists=any(isinstance(value, (list, dict, np.ndarray)) or str(value)[:1] == "[" for value in held),
            holds_boxes=any(map(holds_own_boxes, held)),
            typical_bytes=sum(sizes) // max(1, len(sizes)) if largest is None else largest.nbytes,
            array_shape=None if largest is None else largest.shape,
        )

    def _cells(self, column: SourceColumn, choice: Choice) -> list[Cell]:
        cells, lacking = [], []
        for record in self._probe.records:
            try:
                cell = record.find(choice.places, is_file=column.kind.is_file)
            except SampleError:
                continue  # the field is there, and only this sample is bad
            except Ambiguous as error:
                raise error.at(record.sample.origin, record.sample.key) from None
            if cell is None:
                lacking.append(record)
            else:
                cells.append(cell)
        if lacking and len(lacking) == len(self._probe.records):
            finding = advice.missing(
                lacking[0],
                [join.name for join in self._joins],
                column.argument,
                choice.key,
                column.kind,
                self._image_key or "",
                self._probe.contents.other_files,
            )
            raise (NoTargetFound if column.name == "target" else NotFound)(f"{_described(lacking[0])} {finding}.")
        return cells

    def _origin(self, column: SourceColumn, cells: Sequence[Cell]) -> str:
        def described(cell: Cell) -> str:
            key = f"its {cell.field[1:-1]}" if cell.field.startswith("(") else cell.key
            if key == f"json:{UNNAMED_TARGET}" and cell.source == MAIN_SOURCE and self._probe.contents.second_column:
                key = f"json:{self._probe.contents.second_column}"
            return key if cell.source == MAIN_SOURCE else f"{key} in {self._joins[cell.source - 1].name}"

        origins = list(dict.fromkeys(map(described, cells)))
        origins = origins or [choice.key or "the usual fields" for choice in column.choices]
        return (" and " if column.is_gathered else " or ").join(origins)

    def _refuse_misfit(self, column: SourceColumn, image: SourceColumn) -> None:
        """Refuse a column that has to follow its image, and fits it in none of the probed samples."""
        if not column.kind.follows_view:
            return
        checked, faults = [], []
        for record in self._probe.records:
            try:
                checked += self._checked(record, column, image)
            except SampleError as error:
                faults.append(f"{_described(record)} {error}")
        if faults and len(faults) == len(self._probe.records):
            remedy = " Store each pair at its image's aspect ratio, or unset it." if column.kind.is_file else ""
            raise ConfigError(f"{faults[0]}.{remedy}")
        self._doubts += (doubt.at(self._probe.origin) for doubt in column.kind.doubts_beside(checked))

    def _checked(self, record: Record, column: SourceColumn, image: SourceColumn) -> list[tuple[Any, Shape]]:
        """Return a sample's value as its kind has checked it, with the size of its image, if it has both."""
        image_cell, cell = image.find(record), column.find(record)
        if not image_cell or not cell:
            return []
        if not isinstance(image_cell.value, bytes):
            raise ConfigError(f"{self._probe.origin} {ARRAYS_HAVE_NO_VIEW}")
        picture = self._open_picture(image_cell.value)
        opened = column.kind.check(column.kind.decode(cell.value), picture.size, self._open_picture)
        doubt = column.kind.doubt_of(opened, picture.size, picture.orientation)
        if doubt and doubt.name not in (earlier.name for earlier in self._doubts):
            self._doubts.append(doubt.at(_described(record)))
        return [(opened, picture.size)]


def _described(record: Record) -> str:
    return f"{record.sample.origin}: sample {record.sample.key!r}"


def _first_files(fields: Sequence[str], besides: Collection[str]) -> list[str]:
    """Return the fields that could be a sample's image: images before arrays."""
    free = [field for field in fields if field not in besides]
    for kind in MEDIA_KINDS:
        if files := [field for field in free if field_kind(field) == kind]:
            return files
    return []


def _is_sample_image(name: str, probe: Probe, besides: Collection[str]) -> bool:
    file_sets = (_first_files(fields, besides) for fields in probe.field_sets())
    return any(len(files) == 1 and files[0] in spellings(name) for files in file_sets)


def _detected_image(probe: Probe, joins: Sequence[JoinOutline], others: Sequence[SourceColumn]) -> Choice:
    """Take the only file that no other column takes. An extra may be the image too, if it has no rival."""
    places = [_only_file(source, probe, others) for source in range(MAIN_SOURCE, 1 + len(joins))]
    place_of_key = {
        field if place.source == MAIN_SOURCE else f"{joins[place.source - 1].name}.{field}": place
        for place in places
        for fields in probe.field_sets(place.source)
        if (field := only_field(fields, place.kinds, "image_key", place.besides))
    }
    first = _first_files(list(place_of_key), ())
    if len({place_of_key[field] for field in first}) > 1:
        raise Ambiguous(f"has several {field_kind(first[0])} fields. Set image_key to one of {listed(first)}.")
    place = place_of_key[first[0]] if first else places[MAIN_SOURCE]
    if first and field_kind(first[0]) == "image" and _has_arrays_beside_images(place, probe):
        place = OnlyFile(place.source, kinds=("image", "plugin image"), besides=place.besides)
    return Choice("", (place,))


def _only_file(source: int, probe: Probe, others: Sequence[SourceColumn]) -> OnlyFile:
    taken, extras = set(spellings(STORED_TARGET)), set[str]()
    for column in others:
        places = [place for place in column.places if place.source == source]
        fields = {field for place in places for field in spellings(place.field)}
        (extras if isinstance(column.kind, Plain) and source == MAIN_SOURCE else taken).update(fields)
    for field_set in probe.field_sets(source):
        files = _first_files(field_set, taken)
        if len(files) > 1:
            taken |= extras & set(files)
    return OnlyFile(source, kinds=MEDIA_KINDS, besides=tuple(sorted(filter(is_media_field, taken))))


def _has_arrays_beside_images(place: OnlyFile, probe: Probe) -> bool:
    return any(
        {"image", "array"} <= {field_kind(field) for field in fields if place.may_mean(field)}
        for fields in probe.field_sets(place.source)
    )


def _image_kind(column: SourceColumn, values: Sequence[Any], probe: Probe) -> ImageOrArray:
    """Say whether a column holds images, arrays or both, by the probed values and by all known suffixes."""
    places = [place for place in column.places if place.source == MAIN_SOURCE]
    known_fields = {field for field_set in probe.contents.field_sets for field in field_set}
    fields = {field for field in known_fields if any(place.may_mean(field) for place in places)}
    kinds = {Image if isinstance(value, bytes) else Array for value in values}
    if "image" not in fields:  # a field of that name has no suffix, and may hold either
        kinds |= {Array if field_kind(field) == "array" else Image for field in fields if is_media_field(field)}
    return kinds.pop()() if len(kinds) == 1 else ImageOrArray()


_KINDS = (ImageOrArray, Image, Array, StoredImage, BoxLabels, ObjectMasks, *TARGETS.values(), *COLUMN_KINDS.values())
_PLACES = (Place, OnlyFile, UsualTarget, FolderName, FolderOfFile, ListedLabel, OneHot)
_TYPES = {cls.__name__: cls for cls in (Inference, LabelLayout, Doubt, SourceColumn, Choice, Limits, *_PLACES, *_KINDS)}


def as_plain(value: Any) -> Any:
    """Return an inference as data that JSON holds."""
    if is_dataclass(value):
        cached = [field.name for field in fields(value) if field.metadata.get("is_cached", True)]
        return {"class": type(value).__name__, "fields": {name: as_plain(getattr(value, name)) for name in cached}}
    return list(map(as_plain, value)) if isinstance(value, tuple) else value


def from_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return _TYPES[value["class"]](**{name: from_plain(item) for name, item in value["fields"].items()})
    return tuple(map(from_plain, value)) if isinstance(value, list) else value
