"""A batch on its way from a worker to the model: collated there, and finished by the feeder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsmodule.dataset.target import Stored
from wdsmodule.sample import BadSample
from wdsmodule.transforms.finishing import Finishing, Floats


@dataclass(frozen=True)
class SampleRecord:
    """What SampleWriter keeps of a row."""

    id: int
    key: str
    target: Stored | None
    geometry: Mapping[str, Sequence[int]] | None


@dataclass
class Batch:
    """Small columns are numpy arrays, which a pipe carries more cheaply than shared memory does."""

    size: int = 0
    images: Any = None
    finishing: Finishing | None = None  # set if `images` are uint8 pixels
    noise: Floats | None = None  # for the erased boxes
    columns: dict[str, Any] = field(default_factory=dict)
    paired_images: dict[str, Any] = field(default_factory=dict)  # uint8, like `images`
    as_dict: bool = False
    as_collated: bool = False  # `images` is the whole batch, as the user's collate_fn made it
    records: list[SampleRecord] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)

    def values(self, finish: Callable[[Any, Finishing, Floats | None], Any]) -> dict[str, Any]:
        """Return all that the model gets, by name. `finish` turns uint8 pixels into floats."""
        values = {"image": self.images, **self.columns}
        if self.finishing is not None:
            values["image"] = finish(self.images, self.finishing, self.noise)
            for name, pixels in self.paired_images.items():
                values[name] = finish(pixels, self.finishing.for_pairs(), None)
            if self.finishing.mixing is not None:
                values["target"] = self.finishing.mixing.soft_targets(values["target"])
        return values

    def assembled(self, values: dict[str, Any]) -> Any:
        if self.as_collated:
            return values["image"]
        return values if self.as_dict else (values["image"], values["target"])
