"""What a split's samples mean: for each entry of a batch, where it comes from and what kind of value it is."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.kinds.images import Image
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.located import RESIZED_FROM, Resized, ResizedFrom
from wdsmodule.kinds.pairs import Mask
from wdsmodule.kinds.targets import Target
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.schema import advice
from wdsmodule.schema.places import MAIN_SOURCE, Cell, Place, Record, WantedFields
from wdsmodule.transforms.decode import Picture


@dataclass(frozen=True)
class Choice:
    """One key of a column. Its `places` are alternatives: the first at which a sample has a value is taken."""

    key: str  # as the user wrote it, or as it was detected
    places: tuple[Place, ...]
    weight: float = 1.0


@dataclass(frozen=True)
class SourceColumn:
    """One entry of a batch.

    Of several `choices`, training draws one and evaluation takes the first. With `is_gathered`, all make one list.
    """

    name: str
    choices: tuple[Choice, ...]
    kind: Kind
    is_gathered: bool = False
    is_optional: bool = False  # a target that a sample may lack
    fill: float | str | None = None
    owner: str = ""  # the column of boxes for each of which it holds a value

    # These describe the data without changing what it means, and so are in no cache key.
    argument: str = field(default="", compare=False)  # the DataModule's argument that names its keys
    origin: str = field(default="", compare=False)  # where it comes from, in words
    is_joined: bool = field(default=False, compare=False)
    has_jpegs: bool = field(default=False, compare=False)
    holds_lists: bool = field(default=False, compare=False)  # or arrays, or a Dataset's boxes
    holds_boxes: bool = field(default=False, compare=False)  # of a Dataset, which say so themselves
    typical_bytes: int = field(default=0, compare=False)
    array_shape: tuple[int, ...] | None = field(default=None, compare=False)  # of its largest probed array

    @property
    def places(self) -> list[Place]:
        return [place for choice in self.choices for place in choice.places]

    @property
    def is_drawn(self) -> bool:
        return len(self.choices) > 1 and not self.is_gathered

    def find(self, record: Record) -> Cell | None:
        """Return the value as the data holds it."""
        is_single = len(self.choices) == 1 and not self.is_gathered
        cell = record.find(self.choices[0].places, is_file=self.kind.is_file) if is_single else self._combined(record)
        if cell and self.kind.has_coordinates and (frame := record.sample.fields.get(RESIZED_FROM)):
            cell.value = Resized(cell.value, ResizedFrom.parsed(frame))
        return cell

    def _combined(self, record: Record) -> Cell | None:
        cells = [record.find(choice.places, is_file=self.kind.is_file) for choice in self.choices]
        found = [(choice.weight, cell) for choice, cell in zip(self.choices, cells, strict=True) if cell]
        if not found:
            return None
        if not self.is_gathered:
            return replace(found[0][1], weighted=found)
        value = self.kind.gathered([cell and cell.value for cell in cells])
        return None if value is None else replace(found[0][1], value=value)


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
    """A source's columns, as one split reads them. The image's column comes first, and the target's second."""

    columns: tuple[SourceColumn, ...]
    limits: Limits
    exif_transpose: bool
    joins: tuple[str, ...] = ()  # their names
    declared_column: str = ""  # the target's column, if it was recognised only by the class names that it declares

    @property
    def image(self) -> SourceColumn:
        return self.columns[0]

    @property
    def target(self) -> SourceColumn:
        return self.columns[1]

    @property
    def target_kind(self) -> Target:
        assert isinstance(self.target.kind, Target)
        return self.target.kind

    @property
    def mask_modes(self) -> dict[str, str]:
        return {column.name: column.kind.mode for column in self.columns if isinstance(column.kind, Mask)}

    def open_picture(self, data: bytes) -> Picture:
        return Picture(data, self.limits, exif_transpose=self.exif_transpose)

    def wanted(self) -> list[WantedFields]:
        """Say for each source which fields to read."""
        places = [place for column in self.columns for place in column.places]
        if not isinstance(self.image.kind, Image):  # its JSON may say how an array was cropped
            places += [Place(source, "json") for source in range(MAIN_SOURCE, 1 + len(self.joins))]
        if any(column.kind.has_coordinates for column in self.columns):
            places.append(Place(MAIN_SOURCE, RESIZED_FROM))
        return wanted_fields(places, len(self.joins))

    def example(self, record: Record | BadSample) -> Example | BadSample:
        if isinstance(record, BadSample):
            return record
        try:
            return Example(self, record, {column.name: self._cell(column, record) for column in self.columns})
        except SampleError as error:
            return BadSample(record.sample.origin, record.sample.key, str(error))
        except Ambiguous as error:
            raise error.at(record.sample.origin, record.sample.key) from None

    def _cell(self, column: SourceColumn, record: Record) -> Cell:
        try:
            cell = column.find(record)
            if cell is None or (column.fill is not None and is_blank(cell.value)):
                if (absent := column.kind.absent(column.fill)) is not None:
                    return Cell(absent)
                if cell is None and column.owner:
                    return Cell([])
            if cell is not None:
                for _, candidate in cell.weighted:
                    candidate.value = column.kind.decode(candidate.value)
                cell.value = cell.weighted[0][1].value if cell.weighted else column.kind.decode(cell.value)
                return cell
            if not column.is_optional:
                is_file = column.kind.is_file
                lacking = (choice for choice in column.choices if not record.find(choice.places, is_file=is_file))
                raise SampleError(advice.missing(record, self.joins, column.argument, next(lacking).key, column.kind))
        except SampleError:
            if not column.is_optional:
                raise
        return Cell(self.target_kind.missing())


def is_blank(value: object) -> bool:
    """Say whether a value is an empty cell of a table."""
    if isinstance(value, list):
        return bool(value) and all(map(is_blank, value))
    return not value.strip() if isinstance(value, str) else isinstance(value, float) and math.isnan(value)


def wanted_fields(places: Sequence[Place], joins: int, most_bytes: int = ALL_BYTES) -> list[WantedFields]:
    """Say which fields to read of a source, and of each of its joins."""
    sources = range(MAIN_SOURCE, 1 + joins)
    return [WantedFields((place, most_bytes) for place in places if place.source == source) for source in sources]


def origins(schemas: Sequence[Schema]) -> dict[str, str]:
    """Say where each entry of a batch comes from."""
    columns = [column for schema in schemas for column in schema.columns if column.origin]
    return {
        name: " or ".join(dict.fromkeys(column.origin for column in columns if column.name == name))
        for name in dict.fromkeys(column.name for column in columns)
    }
