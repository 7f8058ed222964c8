"""Rows to a batch, in a worker."""

from __future__ import annotations

import math
from random import Random
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from wdsmodule.dataset.extras import extra_column
from wdsmodule.errors import ConfigError, listed
from wdsmodule.loading.batch import Batch
from wdsmodule.loading.rendering import GEOMETRY, Rendering, Row
from wdsmodule.loading.shared_memory import ALIGNMENT, Slot
from wdsmodule.transforms.finishing import Finishing, Floats
from wdsmodule.transforms.tokenizer import tokenize


class Collator:
    """Takes rows one at a time, and copies a recipe's pixels into `slot` while they are still in the CPU's cache."""

    def __init__(self, rendering: Rendering, slot: Slot | None = None, most_rows: int = 0) -> None:
        self._rendering = rendering
        self._slot = slot
        self._most_rows = most_rows
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        if self.rows and _form(row) != _form(first := self.rows[0]):
            are_stored_arrays = row.view is None and not self._rendering.recipe.is_users_code
            buckets = " To batch arrays by their shape, set recipe='aspect_buckets'." if are_stored_arrays else ""
            raise ConfigError(
                f"{row.example.sample.origin}: sample {row.example.sample.key!r} gives {_form(row)}, but "
                f"{first.example.sample.key!r} in the same batch gives {_form(first)}. Give the split a transform "
                f"that returns one shape, or use a batch of 1 (to evaluate, on a count that the ranks divide).{buckets}"
            )
        if self._slot is not None and row.is_pixels:
            for number, pixels in enumerate([row.value, *row.paired_images.values()]):
                self._in_slot(number, pixels.shape)[len(self.rows)] = pixels
            # The rows now refer to the slot, so that the decoded pictures can be freed.
            row.value = self._in_slot(0, row.value.shape)[len(self.rows)]
            row.paired_images = dict.fromkeys(row.paired_images, row.value)
        row.example.data = b""
        row.example.pairs = {}
        row.example.weighted = ()
        row.example.sample.fields = {}
        self.rows.append(row)

    def _in_slot(self, number: int, shape: tuple[int, ...]) -> Slot:
        """Return the room for the images, which have the number 0, or for one of their pairs."""
        assert self._slot is not None
        size = self._most_rows * math.prod(shape)
        return self._slot[number * size :][:size].reshape(self._most_rows, *shape)

    def batch(self, mix_seed: int = 0) -> Batch:
        rows, rendering = self.rows, self._rendering
        if not rows:
            return Batch()
        batch = Batch(len(rows), self._images(), as_dict=rendering.config.batches.output == "dict")
        batch.notes = {row.example.sample.note for row in rows if row.example.sample.note}
        if rows[0].is_pixels:
            views = [row.view for row in rows if row.view]
            batch.finishing = rendering.recipe.finish(views, Random(mix_seed), mixed_classes=rendering.num_classes)
            for number, name in enumerate(rows[0].paired_images, start=1):
                batch.paired_images[name] = self._stacked(number, [row.paired_images[name] for row in rows])
            pixel_bytes = (1 + len(batch.paired_images)) * self._most_rows * rows[0].value.size
            batch.noise = self._noise(batch.finishing, after=pixel_bytes)
        batch.columns = self._target_columns()
        if batch.as_dict:
            batch.columns |= self._further_columns(batch.notes)
        return batch

    def _images(self) -> Any:
        rows, first = self.rows, self.rows[0].value
        if isinstance(first, np.ndarray):
            return self._stacked(0, [row.value for row in rows])
        return default_collate([_plain(row.value) for row in rows])

    def _stacked(self, number: int, values: list[Any]) -> Any:
        first = values[0]
        if self._slot is not None and self.rows[0].is_pixels:
            return self._in_slot(number, first.shape)[: len(values)]
        return np.stack(values, out=np.empty((len(values), *first.shape), first.dtype))

    def _noise(self, finishing: Finishing, after: int) -> Floats | None:
        """Draw the noise into the slot, behind the pixels, if there is room."""
        if not finishing.noise_size:
            return None
        start = after + -after % ALIGNMENT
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
        if geometries := [row.geometry for row in rows if row.geometry]:
            if len(geometries) < len(rows):
                raise ConfigError(
                    f"Only some arrays of {rows[0].example.sample.origin} have {GEOMETRY}. Store it for all."
                )
            columns |= {name: np.array([own[name] for own in geometries], np.int64) for name in GEOMETRY}
        for name in rows[0].paired_masks:
            masks = [row.paired_masks[name] for row in rows]
            if len(shapes := {mask.shape for mask in masks}) > 1:
                raise ConfigError(
                    f"The masks {name!r} of one batch have the shapes {listed(shapes)}. Store all in one mode."
                )
            columns[name] = np.stack(masks)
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
