"""A mask for each box of an image, as instance segmentation needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError, listed
from wdsmodule.kinds.pairs import Mask
from wdsmodule.kinds.ragged import Ragged


@dataclass(frozen=True)
class ObjectMasks(Mask):
    """They keep their stored type, since many planes of int64 would be most of a batch."""

    dtype: str = "uint8"

    @property
    def is_ragged(self) -> bool:
        return True

    def decode(self, stored: Any) -> Any:
        """An image without objects gets one empty plane, since transforms need one. It has no box to stay with."""
        has_no_planes = isinstance(stored, np.ndarray) and stored.ndim == 3 and not len(stored)
        return super().decode(np.zeros((1, *stored.shape[1:]), stored.dtype) if has_no_planes else stored)

    def delivered(self, planes: NDArray[Any]) -> Ragged:
        return Ragged.of(planes.astype(self.dtype, order="C"))

    def collate(self, values: list[Any], notices: set[Notice]) -> Any:
        if len(shapes := {planes.rows.shape[1:] for planes in values}) > 1:
            raise ConfigError(f"The masks {self.name!r} have the sizes {listed(shapes)}. Pass collate_fn=list.")
        return Ragged.joined(values)
