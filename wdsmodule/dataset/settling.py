"""Deciding once what a source's samples mean. Nothing after this guesses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wdsmodule.config.keys import drawn_from, taken_together
from wdsmodule.config.sections import Reading
from wdsmodule.dataset import advice
from wdsmodule.dataset.fields import FOLDER
from wdsmodule.dataset.folder_evidence import doubt_of_classes, warnings_of_masks
from wdsmodule.dataset.keys import JoinOutline, is_served, places_named
from wdsmodule.dataset.looking import Look, detected_image, detected_target, image_kind, is_own_image
from wdsmodule.dataset.places import OWN, Cell, Record
from wdsmodule.dataset.scan import measured
from wdsmodule.dataset.schema import Choice, Column, Schema
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.formats.names import STORED_TARGET, UNNAMED_TARGET, column_name, fields_named, is_media_field
from wdsmodule.kinds.images import ImageOrArray, StoredImage
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.numeric_targets import Labels
from wdsmodule.kinds.pairs import ARRAYS_HAVE_NO_VIEW
from wdsmodule.kinds.plain import Plain
from wdsmodule.kinds.table import PAIRS, target_kind
from wdsmodule.kinds.targets import Caption, NoTarget


class NotFound(ConfigError):
    """None of the samples looked at has a column."""


class NoTargetFound(NotFound):
    """That column is the target's."""


@dataclass(frozen=True)
class Leeway:
    """How data to predict on may differ from the other splits."""

    optional: tuple[str, ...] = ()  # the arguments that it may do without
    may_lack_a_join: bool = False  # that another split has


def settle(look: Look, joins: Sequence[JoinOutline], reading: Reading, leeway: Leeway) -> Schema:
    try:
        return _Settling(look, joins, reading, leeway).schema()
    except ConfigError as error:
        if look.samples == 1 and any(map(advice.holds_a_whole_set, look.records)):
            raise ConfigError(f"{look.origin} {advice.WHOLE_SET}") from None
        if isinstance(error, Ambiguous):
            raise ConfigError(f"{look.origin}: a sample {error}") from None
        raise


class _Settling:
    def __init__(self, look: Look, joins: Sequence[JoinOutline], reading: Reading, leeway: Leeway) -> None:
        self._look = look
        self._joins = joins
        self._reading = reading
        self._optional = leeway.optional
        self._may_lack_a_join = leeway.may_lack_a_join
        self._own_fields = {field for fields in look.field_sets() for field in fields}
        self._left_out: list[str] = []
        self._warnings: list[str] = []
        self._schema = Schema((), reading.limits, reading.exif_transpose, tuple(join.name for join in joins))

        # A table's key has chosen a column already, whose file is then the sample's only one.
        contents, self._image_key = look.contents, reading.image_key
        if not drawn_from(reading.image_key) and not is_served(reading.image_key, joins):
            self._image_key = contents.main_field or (None if contents.names_files else reading.image_key)

    def schema(self) -> Schema:
        reading = self._reading
        others = [
            *(
                self._named(name, key, kind(name), argument, self._is_own_beside_image)
                for argument, kind in PAIRS.items()
                for name, key in (getattr(reading, argument) or {}).items()
            ),
            *(self._named(key, key, Plain(key), "extras", self._is_own_beside_image) for key in reading.extras),
        ]
        target = self._target()
        if self._is_the_image_itself(target):
            target = replace(target, choices=())
        self._left_out += [column.name for column in others if self._is_the_image_itself(column)]
        others = [column for column in others if column.name not in self._left_out]
        image = self._image([target, *others])
        columns = [image, *filter(None, map(self._seen_if_required, [target, *others]))]
        for column in columns[1:]:
            self._refuse_misfit(column, image)
        for column in columns[2:]:
            self._warnings += self._doubts_of(column, image)
        self._warnings += self._rival_of_target(columns[1])
        guessed_target = self._guessed_target(columns[1])
        if not reading.image_key and not reading.pairs:
            self._warnings += warnings_of_masks(self._look)
        return replace(
            self._schema,
            columns=tuple(columns),
            left_out=tuple(self._left_out),
            warnings=tuple(self._warnings),
            split_column=next(filter(None, map(advice.split_column, self._look.records[:1])), ""),
            guessed_target=guessed_target,
            doubt_of_classes=doubt_of_classes(self._look),
        )

    def _doubts_of(self, column: Column, image: Column) -> list[str]:
        doubts = column.kind.doubts(self._values(column), self._values(image), self._schema.open_picture)
        return [f"{self._look.origin} {doubt}" for doubt in doubts]

    def _values(self, column: Column) -> list[Any]:
        return [cell.value for choice in column.choices for cell in self._cells(column, choice)]

    def _rival_of_target(self, target: Column) -> Iterator[str]:
        """A column named "target" is taken only where none has a usual name, but may well be the one that is meant."""
        if self._reading.target_key or self._look.contents.second_column or not target.origin.startswith("json:"):
            return
        document = next((measured(record, Record.document) for record in self._look.records), None)
        names = document if isinstance(document, dict) and not isinstance(target.kind, Caption) else ()
        for rival in (f"json:{name}" for name in names if column_name(name) == UNNAMED_TARGET):
            if not target.origin.startswith(rival) and STORED_TARGET not in target.origin:
                yield (
                    f"{self._look.origin} has both {target.origin!r} and {rival!r}, and the first is taken as the "
                    "target. Name the right one in target_key."
                )

    def _guessed_target(self, target: Column) -> str:
        second, key = self._look.contents.second_column, self._reading.target_key
        if not second or target.origin != f"json:{second}" or second == "column 2":
            return ""
        if key and column_name(key.removeprefix("json:")) == UNNAMED_TARGET and second.lower() != UNNAMED_TARGET:
            self._warnings.append(
                f"{self._look.origin} has no column {key!r}, so its second, {second!r}, is taken as the target. "
                "If that is right, name it in target_key. For data to predict on without targets, take it out."
            )
        return "" if key else second

    def _is_the_image_itself(self, column: Column) -> bool:
        """Bare images to predict on may have the very suffix that names the masks of other splits."""
        if column.argument not in self._optional or not self._takes_the_only_file(column):
            return False
        if (image := self._named_image()) is None:
            return column.kind.is_file or self._may_lack_a_join or bool(self._joins)
        return self._may_lack_a_join and self._takes_the_only_file(image)

    def _takes_the_only_file(self, column: Column) -> bool:
        places = [place for choice in column.choices for place in choice.places if place.source == OWN and place.field]
        files = [list(filter(is_media_field, fields)) for fields in self._look.field_sets()]
        return any(len(own) == 1 and place.may_mean(own[0]) for own in files for place in places)

    def _named(self, name: str, key: str, kind: Kind, argument: str, prefers_own: Callable[[str], bool]) -> Column:
        gathered = taken_together(key)
        weights = drawn_from(key) or dict.fromkeys(gathered or [key], 1.0)
        choices = [Choice(own, places_named(own, self._joins, prefers_own), weight) for own, weight in weights.items()]
        return Column(name, tuple(choices), kind, is_gathered=bool(gathered), argument=argument)

    def _is_own_beside_image(self, name: str) -> bool:
        """Decide between a join's file and the sample's own of the same name. The image is never taken twice."""
        if not fields_named(name) & self._own_fields:
            return False
        if self._image_key and fields_named(name) & fields_named(self._image_key):
            return False
        keys = [self._reading.target_key, *self._reading.pairs.values(), *self._reading.extras]
        taken = fields_named(*(key for key in keys if not is_served(key, self._joins)))
        if not self._image_key and is_own_image(name, self._look, besides=taken):
            return False
        joined = next(f"{join.name}.{name}" for join in self._joins if join.field(name))
        self._warnings.append(
            f"{self._look.origin} has {name!r} both in its samples and in a join, and their own is taken. "
            f"For the join's, write {joined!r}."
        )
        return True

    def _target(self) -> Column:
        kind, key = target_kind(self._reading), self._reading.target_key
        if isinstance(kind, NoTarget):
            return Column("target", (), kind, is_optional=True)
        if key:
            column = self._named("target", key, kind, "target_key", self._is_own_beside_image)
        else:
            column = Column("target", (detected_target(self._look, self._joins, kind),), kind, argument="target_key")
        return replace(column, is_optional="target_key" in self._optional)

    def _named_image(self) -> Column | None:
        """Return None without an `image_key`, and where the data does without it."""
        if not (key := self._image_key):
            return None
        has_own = bool(fields_named(key) & self._own_fields)
        try:
            return self._seen_image(self._named("image", key, ImageOrArray(), "image_key", lambda name: has_own))
        except NotFound:
            if "image_key" not in self._optional:
                raise
            return None

    def _image(self, others: Sequence[Column]) -> Column:
        if named := self._named_image():
            return named
        if self._image_key:
            self._left_out.append("image_key")
        choice = detected_image(self._look, self._joins, others)
        try:
            return self._seen_image(Column("image", (choice,), ImageOrArray(), argument="image_key"))
        except NotFound:
            if taker := next(filter(self._takes_the_only_file, others), None):
                raise NotFound(
                    f"{self._look.origin} {advice.only_file_taken(taker.choices[0].key, taker.argument)}."
                ) from None
            raise

    def _seen_image(self, column: Column) -> Column:
        reading = self._reading
        if reading.image_mode == "stored":
            return self._seen(replace(column, kind=StoredImage(reading.limits, reading.exif_transpose)))
        return self._seen(replace(column, kind=image_kind(column, self._values(column), self._look)))

    def _seen_if_required(self, column: Column) -> Column | None:
        try:
            return self._seen(column)
        except NotFound:
            if column.argument not in self._optional:
                raise
        if column.is_optional:  # a later sample may yet have one
            return column
        self._left_out.append(column.name)
        return None

    def _seen(self, column: Column) -> Column:
        """Fit a column to the samples looked at. A sample may lack a key, but one that none has is misspelt."""
        cells = [cell for choice in column.choices for cell in self._cells(column, choice)]
        values = [cell.value for cell in cells]
        kind = column.kind.fitted(values)
        if isinstance(kind, Labels) and column.is_gathered:
            kind = replace(kind, marks=len(column.choices))
        elif isinstance(kind, Labels) and kind.marks <= 2 and any(STORED_TARGET in cell.key for cell in cells):
            kind = replace(kind, marks=0)  # see `Labels.kept`
        sizes = [len(value) for value in values if isinstance(value, bytes)]
        largest = max((own for own in values if isinstance(own, np.ndarray)), key=lambda own: own.nbytes, default=None)
        return replace(
            column,
            kind=kind,
            origin=self._origin(column, cells),
            is_joined=any(cell.source != OWN for cell in cells),
            typical_bytes=sum(sizes) // max(1, len(sizes)) if largest is None else largest.nbytes,
            array_shape=None if largest is None else largest.shape,
        )

    def _cells(self, column: Column, choice: Choice) -> list[Cell]:
        cells, lacking = [], []
        for record in self._look.records:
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
        if lacking and len(lacking) == len(self._look.records):
            finding = advice.missing(
                lacking[0], self._schema.joins, column.argument, choice.key, column.kind, self._image_key or ""
            )
            raise (NoTargetFound if column.name == "target" else NotFound)(f"{_named(lacking[0])} {finding}.")
        return cells

    def _origin(self, column: Column, cells: Sequence[Cell]) -> str:
        def described(cell: Cell) -> str:
            key = "its folder" if cell.field == FOLDER else cell.key
            if key == f"json:{UNNAMED_TARGET}" and cell.source == OWN and self._look.contents.second_column:
                key = f"json:{self._look.contents.second_column}"
            return key if cell.source == OWN else f"{key} in {self._joins[cell.source - 1].name}"

        found = list(dict.fromkeys(map(described, cells))) or [own.key or "the usual fields" for own in column.choices]
        return (" and " if column.is_gathered else " or ").join(found)

    def _refuse_misfit(self, column: Column, image: Column) -> None:
        """Refuse a column that belongs to the image in none of the samples looked at."""
        if not column.kind.is_file:
            return
        faults = [self._fault(record, column, image) for record in self._look.records]
        if faults and all(faults):
            raise ConfigError(f"{faults[0]}. Store each pair at its image's aspect ratio, or unset it.")

    def _fault(self, record: Record, column: Column, image: Column) -> str | None:
        open_picture = self._schema.open_picture
        try:
            own, paired = image.find(record), column.find(record)
            if own and paired and isinstance(own.value, bytes):
                column.kind.check(column.kind.decode(paired.value), open_picture(own.value).size, open_picture)
            elif own and paired:
                raise ConfigError(f"{self._look.origin} {ARRAYS_HAVE_NO_VIEW}")
        except SampleError as error:
            return f"{_named(record)} {error}"
        return None


def _named(record: Record) -> str:
    return f"{record.sample.origin}: sample {record.sample.key!r}"
