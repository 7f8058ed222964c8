"""A mask for each box of an image, as instance segmentation needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, listed
from wdsmodule.kinds.kind import OpenPicture
from wdsmodule.kinds.pairs import Mask
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.sample import Shape, scaled


@dataclass(frozen=True)
class ObjectMasks(Mask):
    """They keep their stored type, since many planes of int64 would be most of a batch."""

    dtype: str = "uint8"

    @property
    def is_ragged(self) -> bool:
        return True

    def decode(self, stored: Any) -> Any:
        return super().decode(stored) if len(stored) else []

    def check(self, value: Any, image_size: Shape, open_picture: OpenPicture) -> Any:
        """An image without objects gets one empty plane, since transforms need one. It has no box to stay with."""
        planes = value if len(value) else np.zeros((1, *scaled(image_size, self.factor)), self.dtype)
        return super().check(planes, image_size, open_picture)

    def delivered(self, planes: NDArray[Any]) -> Ragged:
        return Ragged.of(planes.astype(self.dtype, order="C"))

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        if len(shapes := {planes.rows.shape[1:] for planes in values}) > 1:
            raise ConfigError(f"The masks {self.name!r} have the sizes {listed(shapes)}. Pass collate_fn=list.")
        return Ragged.joined(values)
