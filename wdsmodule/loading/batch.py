"""A batch on its way from a worker to the model: collated there, and finished by the feeder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from wdsmodule.sample import BadSample
from wdsmodule.transforms.finishing import Finishing, Floats


@dataclass
class Batch:
    """Small columns are numpy arrays, which a pipe carries more cheaply than shared memory does."""

    size: int = 0
    images: Any = None
    finishing: Finishing | None = None  # set if `images` are uint8 pixels
    noise: Floats | None = None  # for the erased boxes
    columns: dict[str, Any] = field(default_factory=dict)
    as_dict: bool = False
    bad: list[BadSample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)

    def values(self, images: Any) -> dict[str, Any]:
        """Return all that the model gets, by name, with the finished `images`."""
        values = {"image": images, **self.columns}
        if self.finishing is not None and self.finishing.mixing is not None:
            values["target"] = self.finishing.mixing.soft_targets(values["target"])
        return values

    def assembled(self, values: dict[str, Any]) -> Any:
        return values if self.as_dict else (values["image"], values["target"])
