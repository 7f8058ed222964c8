"""What a split's samples mean: for each entry of a batch, where it comes from and what kind of value it is."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from wdsmodule.dataset import advice
from wdsmodule.dataset.places import OWN, Cell, OnlyFile, Place, Record, UsualTarget, WantedFields
from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.hashing import digest_of
from wdsmodule.kinds.images import Image
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.table import KINDS
from wdsmodule.kinds.targets import Target
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.transforms.decode import Picture


def _remark(default: Any) -> Any:
    """Declare a field that tells of the data without changing what it means, and so is in no digest."""
    return field(default=default, repr=False, compare=False)


@dataclass(frozen=True)
class Choice:
    """One key of a column. Its `places` are alternatives, of which a sample's first is taken."""

    key: str  # as the user wrote it, or as it was detected
    places: tuple[Place, ...]
    weight: float = 1.0


@dataclass(frozen=True)
class Column:
    """Training draws one of several `choices` and evaluation takes the first, unless all are gathered into a list."""

    name: str
    choices: tuple[Choice, ...]
    kind: Kind
    is_gathered: bool = False
    is_optional: bool = False  # a target that a sample may lack
    argument: str = _remark("")  # that names its keys
    origin: str = _remark("")  # where it comes from, in words
    is_joined: bool = _remark(False)
    typical_bytes: int = _remark(0)
    array_shape: tuple[int, ...] | None = _remark(None)  # of its largest array among the samples looked at

    @property
    def is_drawn(self) -> bool:
        return len(self.choices) > 1 and not self.is_gathered

    def find(self, record: Record) -> Cell | None:
        """Return the value as the data holds it."""
        is_file = self.kind.is_file
        if len(self.choices) == 1 and not self.is_gathered:
            return record.find(self.choices[0].places, is_file=is_file)
        cells = [(own.weight, cell) for own in self.choices if (cell := record.find(own.places, is_file=is_file))]
        if not cells or (self.is_gathered and len(cells) < len(self.choices)):
            return None
        if self.is_gathered:
            return replace(cells[0][1], value=[cell.value for _, cell in cells])
        return replace(cells[0][1], weighted=cells)


@dataclass(slots=True)
class Example:
    """A sample whose columns are found and decoded. Images stay encoded."""

    schema: Schema
    record: Record
    cells: dict[str, Cell]

    @property
    def sample(self) -> Sample:
        return self.record.sample

    @property
    def image(self) -> Cell:
        return self.cells["image"]

    @property
    def target(self) -> Cell:
        return self.cells["target"]

    @property
    def data(self) -> bytes:
        """The image or array as it is stored, or as an `npy` if it is a list in JSON."""
        if field_kind(self.image.field) != "json":
            return self.record.data(self.image)
        np.save(buffer := io.BytesIO(), self.image.value, allow_pickle=False)
        return buffer.getvalue()


@dataclass(frozen=True)
class Schema:
    """The image's column comes first, and the target's second."""

    columns: tuple[Column, ...]
    limits: Limits
    exif_transpose: bool
    joins: tuple[str, ...] = ()  # their names
    left_out: tuple[str, ...] = _remark(())  # what the arguments ask for, and data to predict on does without
    warnings: tuple[str, ...] = _remark(())
    split_column: str = _remark("")  # a value that says which split each sample is meant for
    guessed_target: str = _remark("")  # the column that is taken for it, since its table has no other
    doubt_of_classes: str = _remark("")  # a warning, for the case that its folders make the class list

    @cached_property
    def digest(self) -> str:
        return digest_of(repr(self))

    @property
    def image(self) -> Column:
        return self.columns[0]

    @property
    def target(self) -> Column:
        return self.columns[1]

    @property
    def target_kind(self) -> Target:
        assert isinstance(self.target.kind, Target)
        return self.target.kind

    def has_column(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)

    def only(self, column: Column) -> Schema:
        """Return what a scan of one column sees, and is cached under."""
        return replace(self, columns=(column,))

    def with_kind(self, name: str, kind: Kind) -> Schema:
        return replace(
            self, columns=tuple(replace(own, kind=kind) if own.name == name else own for own in self.columns)
        )

    def open_picture(self, data: bytes) -> Picture:
        return Picture(data, self.limits, exif_transpose=self.exif_transpose)

    def wanted(self, most_bytes: int = ALL_BYTES) -> list[WantedFields]:
        """Say for each source which fields to read."""
        needs = [(place, most_bytes) for own in self.columns for choice in own.choices for place in choice.places]
        sources = range(OWN, 1 + len(self.joins))
        if len(self.columns) > 1 and not isinstance(self.image.kind, Image):
            needs += [(Place(source, "json"), ALL_BYTES) for source in sources]  # it may say how an array was cropped
        return [WantedFields(need for need in needs if need[0].source == source) for source in sources]

    def example(self, record: Record | BadSample) -> Example | BadSample:
        if isinstance(record, BadSample):
            return record
        try:
            return Example(self, record, {column.name: self._cell(column, record) for column in self.columns})
        except SampleError as error:
            return BadSample(record.sample.origin, record.sample.key, str(error))
        except Ambiguous as error:
            raise error.at(record.sample.origin, record.sample.key) from None

    def _cell(self, column: Column, record: Record) -> Cell:
        try:
            if (cell := column.find(record)) is not None:
                for _, own in cell.weighted:
                    own.value = column.kind.decode(own.value)
                cell.value = cell.weighted[0][1].value if cell.weighted else column.kind.decode(cell.value)
                return cell
            if not column.is_optional:
                lacking = (own for own in column.choices if not record.find(own.places, is_file=column.kind.is_file))
                raise SampleError(advice.missing(record, self.joins, column.argument, next(lacking).key, column.kind))
        except SampleError:
            if not column.is_optional:
                raise
        return Cell(self.target_kind.missing())


def origins(schemas: Sequence[Schema]) -> dict[str, str]:
    """Say where each entry of a batch comes from."""
    columns = [column for schema in schemas for column in schema.columns if column.origin]
    return {
        name: " or ".join(dict.fromkeys(column.origin for column in columns if column.name == name))
        for name in dict.fromkeys(column.name for column in columns)
    }


_TYPES = {own.__name__: own for own in (Schema, Column, Choice, Place, OnlyFile, UsualTarget, Limits, *KINDS)}


def as_plain(value: Any) -> Any:
    """Return a schema as data that JSON holds."""
    if is_dataclass(value):
        cached = [own.name for own in fields(value) if own.metadata.get("is_cached", True)]
        return {"class": type(value).__name__, "fields": {name: as_plain(getattr(value, name)) for name in cached}}
    return list(map(as_plain, value)) if isinstance(value, tuple) else value


def from_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return _TYPES[value["class"]](**{name: from_plain(item) for name, item in value["fields"].items()})
    return tuple(map(from_plain, value)) if isinstance(value, list) else value
