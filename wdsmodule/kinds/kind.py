"""What every kind of value does on its way into a batch, and the plain kind that arrives as it is stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wdsmodule.config.columns import Column
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.sample import Limits, Shape
from wdsmodule.transforms.cutters import Cutter
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import Framing, View

if TYPE_CHECKING:  # recipes import torch, without which the commands start faster
    from wdsmodule.transforms.recipe import Recipe

OpenPicture = Callable[[bytes], Picture]
open_header: OpenPicture = partial(Picture, limits=Limits(), exif_transpose=False)  # to fit a kind to its values

_TYPES = ("bool", "int64", "float32", "other")  # each holds all the values of those before it


@dataclass(frozen=True)
class RenderSettings:
    """How all samples of a split are rendered."""

    recipe: Recipe
    framing: Framing
    stored_augmentations: bool
    open_picture: OpenPicture


@dataclass(slots=True)
class SampleContext:
    """What the columns of one sample share. The image is rendered first, and fills in the fields with defaults."""

    settings: RenderSettings
    shape: Shape
    rng: Random
    choice: float  # among stored copies and captions: uniform in [0, 1) for training, and 0 for evaluation
    cutters: Mapping[str, Cutter]  # by column
    number: int  # the sample's id, for the cutters
    dropout: float = 1.0  # uniform in [0, 1); the target is dropped if this is below `target_dropout`
    picture: Picture | None = None  # once the image has been opened
    view: View | None = None  # None for an array
    image_size: Shape = (0, 0)
    orientation: int = 1  # the EXIF orientation that the image was turned by
    copy_number: int = 0  # which of an array's stored augmentations was drawn
    doubt: Doubt | None = None  # its finding completes a sentence that names the sample
    notice: Notice | None = None


@dataclass(frozen=True)
class Kind:
    """How the values of a column are decoded, rendered, collated and stored.

    A kind's fields are plain data, and part of a schema's digest. Each method raises SampleError for a bad value.
    """

    is_file: ClassVar[bool] = False  # its fields are read as an image's bytes or as an array, and never as text
    gives_pixels: ClassVar[bool] = False  # it renders channels-first uint8, which is normalised with the image
    follows_view: ClassVar[bool] = False  # it is cropped and moved with the image, and so cannot be mixed
    has_coordinates: ClassVar[bool] = False  # which follow a pack's resize
    options: ClassVar[tuple[str, ...]] = ("fill",)  # the optional fields of a Column that it takes

    @classmethod
    def of(cls, name: str, column: Column) -> Kind:
        """Return the kind of a further column, or raise ConfigError for an option that cannot work."""
        return cls()

    @property
    def is_ragged(self) -> bool:
        """Whether a batch has a list of tensors, with any number of rows for each sample."""
        return False

    def companions(self, name: str, column: Column) -> Mapping[str, tuple[str, Kind]]:
        """Return the key and the kind of each entry that a batch gets beside this one, by its name."""
        return {}

    def absent(self, fill: Any) -> Any:
        """Return the decoded value of a sample that has none, or None if that makes the sample bad."""
        return fill

    def gathered(self, values: list[Any]) -> Any:
        """Return the stored value that several keys make together, or None. A key without a value gives None."""
        return None if any(value is None for value in values) else values

    def fitted(self, values: Sequence[Any]) -> Kind:
        """Return the kind that suits a few stored values."""
        return self

    def doubts(self, values: Sequence[Any], open_picture: OpenPicture) -> list[Doubt]:
        """Check a few samples' values. Each finding is the rest of a sentence that names their source."""
        return []

    def doubt_of(self, opened: Any, image_size: Shape, orientation: int) -> Doubt | None:
        """Check one value as `check` returned it. The finding is the rest of a sentence that names its sample."""
        return None

    def doubts_beside(self, checked: Sequence[tuple[Any, Shape]]) -> list[Doubt]:
        """Check a few values as `check` returned them, each with its image's size. The findings are as in `doubts`."""
        return []

    def merged(self, other: Any) -> Kind:
        """Return the kind that collates the values of two sources."""
        return self

    def check(self, value: Any, image_size: Shape, open_picture: OpenPicture) -> object:
        """Refuse a decoded value that cannot belong to an image of this size."""
        return value

    def decode(self, stored: Any) -> Any:
        """Check and convert a value as the data holds it. Nothing here is random."""
        return stored

    def begin(self, value: Any, context: SampleContext) -> None:
        """Do the part of rendering the image that needs no pixel."""

    def render(self, value: Any, context: SampleContext) -> Any:
        """Return what the model gets of a decoded value this time."""
        return value

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        """Return a batch's column, and add to `notices` what the user should be told."""
        first = values[0]
        return np.stack(values, out=np.empty((len(values), *first.shape), first.dtype))

    def encode(self, value: Any) -> dict[str, bytes]:
        """Return the fields that hold a value in a shard that we write. If empty, other fields have to hold it."""
        return {}


def type_of(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64" if abs(value) < 2**63 else "other"
    return "float32" if isinstance(value, float) else "other"


def widest(types: Iterable[str]) -> str:
    return max(types, key=_TYPES.index, default="other")


@dataclass(frozen=True)
class Plain(Kind):
    """Numbers of one type for all batches. Arrays of one shape are stacked, and anything else stays a list."""

    name: str
    type: str = "other"

    @classmethod
    def of(cls, name: str, column: Column) -> Plain:
        return cls(name, "other" if column.fill is None else type_of(column.fill))

    def fitted(self, values: Sequence[Any]) -> Plain:
        of_fill = [] if self.type == "other" else [self.type]
        return replace(self, type=widest([*of_fill, *map(type_of, values)]))

    def merged(self, other: Plain) -> Plain:
        return replace(self, type=widest([self.type, other.type]))

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        """If a value does not fit the type that setup inferred, widen this batch's type and never cut the value."""
        needed = "other" if self.type == "other" else widest([self.type, *map(type_of, values)])
        if needed != self.type:
            notices.add(Remark(f"The extra {self.name!r} is {self.type} in most batches, but some need a wider type."))
        if needed != "other":
            return np.array(values, needed)
        if not all(isinstance(value, np.ndarray) for value in values):
            return values
        if len({value.shape for value in values}) == 1:
            return np.stack(values)
        return [value.copy() for value in values]
