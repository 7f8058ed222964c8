"""A column in which each sample has its own number of rows, such as one for each object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsmodule.sample import Shape


class Ragged(NamedTuple):
    """All rows travel as one array, since each tensor would take a file descriptor, and a copy to the device."""

    rows: Any
    counts: Sequence[int]  # of each sample
    canvas_sizes: Sequence[Shape] = ()  # of each sample, if the rows are boxes

    @classmethod
    def of(cls, rows: Any, *canvas_size: Shape) -> Ragged:
        return cls(rows, [len(rows)], canvas_size)

    @classmethod
    def joined(cls, samples: Sequence[Ragged]) -> Ragged:
        counts = [count for sample in samples for count in sample.counts]
        sizes = [size for sample in samples for size in sample.canvas_sizes]
        return cls(np.concatenate([sample.rows for sample in samples]), counts, sizes)

    def tensors(self) -> list[Any]:
        import torch
        from torchvision import tv_tensors

        tensors = (self.rows if torch.is_tensor(self.rows) else torch.from_numpy(self.rows)).split(list(self.counts))
        if not self.canvas_sizes:
            return list(tensors)
        pairs = zip(tensors, self.canvas_sizes, strict=True)
        return [tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size) for boxes, size in pairs]
