"""Rows to a batch, in a worker."""

from __future__ import annotations

from random import Random
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from wdsmodule.dataset.extras import extra_column
from wdsmodule.errors import ConfigError
from wdsmodule.loading.batch import Batch
from wdsmodule.loading.rendering import Rendering, Row
from wdsmodule.loading.shared_memory import Slot
from wdsmodule.transforms.finishing import Finishing, Floats
from wdsmodule.transforms.tokenizer import tokenize

_ALIGNMENT = 64


def slot_bytes(pixel_bytes: int, noise_p: float) -> int:
    """Return the room for a batch's pixels, and for noise in a share `noise_p` of its images.

    A box covers at most a third of an image, and about half of that on average.
    """
    size = pixel_bytes + round(4 * pixel_bytes * noise_p / 3)
    return size + -size % _ALIGNMENT


class Collator:
    """Takes rows one at a time, and copies a recipe's pixels into `slot` while they are still in the CPU's cache."""

    def __init__(self, rendering: Rendering, slot: Slot | None) -> None:
        self._rendering = rendering
        self._slot = slot
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        if self.rows and _form(row) != _form(first := self.rows[0]):
            raise ConfigError(
                f"{row.example.sample.origin}: sample {row.example.sample.key!r} gives {_form(row)}, but "
                f"{first.example.sample.key!r} in the same batch gives {_form(first)}. Give the split a transform "
                "that returns one shape, or use a batch of 1 (to evaluate, on a count that the ranks divide)."
            )
        if self._slot is not None and row.is_pixels:
            size = row.value.size
            place = self._slot[len(self.rows) * size :][:size].reshape(row.value.shape)
            place[...] = row.value
            row.value = place
        row.example.data = b""
        row.example.sample.fields = {}
        self.rows.append(row)

    def batch(self, mix_seed: int = 0) -> Batch:
        rows, rendering = self.rows, self._rendering
        if not rows:
            return Batch()
        batch = Batch(len(rows), self._images(), as_dict=rendering.config.batches.output == "dict")
        batch.notes = {row.example.sample.note for row in rows if row.example.sample.note}
        if rows[0].is_pixels:
            views = [row.view for row in rows if row.view]
            batch.finishing = rendering.recipe.finish(views, Random(mix_seed), mixed_classes=rendering.num_classes)
            batch.noise = self._noise(batch.finishing, after=batch.images.nbytes)
        batch.columns = self._target_columns()
        if batch.as_dict:
            batch.columns |= self._further_columns(batch.notes)
        return batch

    def _images(self) -> Any:
        rows, first = self.rows, self.rows[0].value
        if self._slot is not None and rows[0].is_pixels:
            return self._slot[: len(rows) * first.size].reshape(len(rows), *first.shape)
        if isinstance(first, np.ndarray):
            return np.stack([row.value for row in rows], out=np.empty((len(rows), *first.shape), first.dtype))
        return default_collate([_plain(row.value) for row in rows])

    def _noise(self, finishing: Finishing, after: int) -> Floats | None:
        """Draw the noise into the slot, behind the pixels, if there is room."""
        if not finishing.noise_size:
            return None
        start = after + -after % _ALIGNMENT
        end = start + 4 * finishing.noise_size
        if self._slot is not None and end <= len(self._slot):
            noise = self._slot[start:end].view(np.float32)
        else:
            noise = np.empty(finishing.noise_size, np.float32)
        finishing.draw_noise(noise)
        return noise

    def _target_columns(self) -> dict[str, Any]:
        targets = [row.target for row in self.rows]
        batches = self._rendering.config.batches
        if batches.tokenizer is not None:
            return {"target": tokenize(batches.tokenizer, targets), "caption": targets}
        if batches.target_transform is not None:
            return {"target": default_collate(targets)}
        return {"target": self._rendering.target.collate(targets)}

    def _further_columns(self, notes: set[str]) -> dict[str, Any]:
        rows, rendering = self.rows, self._rendering
        columns: dict[str, Any] = {"key": [row.example.sample.key for row in rows]}
        if rendering.config.batches.target_dropout:
            columns["dropped"] = np.array([row.dropped for row in rows])
        if rendering.bucket_shapes:
            views = [row.view for row in rows if row.view]
            columns["original_size"] = np.array([row.original_size for row in rows], np.int64)
            columns["crop_top_left"] = np.array([view.crop_top_left for view in views], np.int64)
            columns["target_size"] = np.array([view.shape for view in views], np.int64)
        for name, settled in rendering.extra_types.items():
            columns[name], note = extra_column(name, [row.example.extras[name] for row in rows], settled)
            if note:
                notes.add(note)
        return columns


def _form(row: Row) -> str | tuple[Any, ...]:
    value = row.value
    return (value.dtype, tuple(value.shape)) if isinstance(value, (np.ndarray, torch.Tensor)) else type(value).__name__


def _plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
