"""A batch on its way from a worker to the model: collated there, and finished by the feeder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsmodule.sample import BadSample
from wdsmodule.transforms.finishing import Finishing, Floats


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
    pixel_columns: Sequence[str] = ()  # which hold uint8, the images first
    finishing: Finishing | None = None  # set if there are any
    noise: Floats | None = None  # for the erased boxes
    form: Literal["tuple", "dict", "collated"] = "tuple"  # the user's collate_fn has made all, kept as the "image"
    records: list[SampleRecord] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)

    def values(self, finish: Callable[[Any, Finishing, Floats | None], Any]) -> dict[str, Any]:
        """Return all that the model gets, by name. `finish` turns uint8 pixels into floats."""
        values = dict(self.columns)
        if self.finishing is not None:
            values["image"] = finish(values["image"], self.finishing, self.noise)
            for name in self.pixel_columns[1:]:
                values[name] = finish(values[name], self.finishing.for_pairs(), None)
            if self.finishing.mixing is not None:
                values["target"] = self.finishing.mixing.soft_targets(values["target"])
        return values

    def assembled(self, values: dict[str, Any]) -> Any:
        if self.form == "collated":
            return values["image"]
        return values if self.form == "dict" else (values["image"], values["target"])
