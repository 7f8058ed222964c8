"""A batch on its way from a worker to the model: collated there, and finished by the feeder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsmodule.dataset.stream_progress import Spot
from wdsmodule.doubts import Notice
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.sample import BadSample
from wdsmodule.transforms.finish import Finishing, Floats, Widening


@dataclass(frozen=True)
class SampleRecord:
    """What SampleWriter keeps of a row."""

    id: int
    key: str
    target: Any  # as it is decoded, or None
    geometry: Mapping[str, Sequence[int]] | None


@dataclass
class Batch:
    """Small columns are numpy arrays, which a pipe carries more cheaply than shared memory does."""

    size: int = 0
    columns: dict[str, Any] = field(default_factory=dict)
    finishing: dict[str, Finishing | Widening] = field(default_factory=dict)  # of uint8 pixels, and of masks
    view_columns: list[str] | dict[str, str] | None = None  # the columns that together are the "image"
    noise: dict[str, Floats] = field(default_factory=dict)  # the values of those columns' erased boxes
    slot_bytes: int = 0  # that its pixels, noise and masks take at the start of its slot
    form: Literal["tuple", "dict", "collated"] = "tuple"  # "collated": the "image" column is what collate_fn returned
    records: list[SampleRecord] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    bad_ids: list[int] = field(default_factory=list)  # of `bad`, unless they come from a stream
    spots: list[Spot] = field(default_factory=list)  # of all that it has taken from streams
    notices: set[Notice] = field(default_factory=set)

    def values(self, finish: Callable[[Any, Finishing | Widening, Floats | None], Any]) -> dict[str, Any]:
        """Return all that the model gets, by name. `finish` turns uint8 pixels into floats, and widens masks."""
        values = dict(self.columns)
        for name, finishing in self.finishing.items():
            values[name] = finish(values[name], finishing, self.noise.get(name))
            if finishing.mixing is not None:
                values |= finishing.mixing.mixed_columns(values, self.size)
        return with_views_gathered(values, self.view_columns)

    def assembled(self, values: dict[str, Any]) -> Any:
        if self.form == "collated":
            return values["image"]
        if self.form == "tuple":
            return values["image"], values["target"]
        return {name: value.tensors() if isinstance(value, Ragged) else value for name, value in values.items()}


def with_views_gathered(values: dict[str, Any], columns: list[str] | dict[str, str] | None) -> dict[str, Any]:
    if isinstance(columns, dict):
        return {"image": {name: values.pop(column) for name, column in columns.items()}} | values
    return values if columns is None else {"image": [values.pop(column) for column in columns]} | values
