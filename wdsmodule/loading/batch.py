"""A batch on its way from a worker to the model: collated there, finished here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from wdsmodule.loading.rendering import Rendering, Row
from wdsmodule.sample import BadSample, ConfigError
from wdsmodule.transforms.finish import Erasure, FloatBuffers, erase, float_on_cpu, float_on_device, mix, to_device
from wdsmodule.transforms.tokenizer import tokenize

RESERVED_NAMES = ("image", "target", "key", "caption", "dropped", "original_size", "crop_top_left", "target_size")


@dataclass
class Batch:
    """Small columns are numpy arrays, which a pipe carries more cheaply than shared memory does."""

    size: int = 0
    images: Any = None
    is_pixels: bool = False
    in_slot: tuple[int, tuple[int, ...]] | None = None  # where `images` lie in the workers' ring, and their shape
    columns: dict[str, Any] = field(default_factory=dict)
    erasures: list[Erasure] = field(default_factory=list)
    mix_seed: int = 0
    bad: list[BadSample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)


class Collator:
    """Takes rows one at a time, and copies a recipe's pixels into `memory` while they are still in the CPU's cache."""

    def __init__(self, rendering: Rendering, memory: NDArray[np.uint8] | None) -> None:
        self._rendering = rendering
        self._memory = memory
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        if self.rows and _form(row) != _form(first := self.rows[0]):
            raise ConfigError(
                f"{row.example.sample.origin}: sample {row.example.sample.key!r} gives {_form(row)}, but "
                f"{first.example.sample.key!r} in the same batch gives {_form(first)}. Give the split a transform "
                "that returns one shape, or use a batch of 1 (to evaluate, on a count that the ranks divide)."
            )
        if self._memory is not None and row.is_pixels:
            size = row.value.size
            place = self._memory[len(self.rows) * size :][:size].reshape(row.value.shape)
            place[...] = row.value
            row.value = place
        row.example.data = b""
        row.example.sample.fields = {}
        self.rows.append(row)

    def batch(self) -> Batch:
        rows, rendering = self.rows, self._rendering
        if not rows:
            return Batch()
        first = rows[0].value
        batch = Batch(len(rows), is_pixels=rows[0].is_pixels)
        if self._memory is not None and batch.is_pixels:
            batch.images = self._memory[: len(rows) * first.size].reshape(len(rows), *first.shape)
        elif isinstance(first, np.ndarray):
            batch.images = np.stack([row.value for row in rows], out=np.empty((len(rows), *first.shape), first.dtype))
        else:
            batch.images = default_collate([_plain(row.value) for row in rows])
        batch.erasures = [Erasure(number, *row.erasure) for number, row in enumerate(rows) if row.erasure]
        batch.notes = {row.example.sample.note for row in rows if row.example.sample.note}

        targets = [row.target for row in rows]
        columns = batch.columns
        if rendering.tokenizer is not None:
            columns["target"], columns["caption"] = tokenize(rendering.tokenizer, targets), targets
        elif all(type(target) is int for target in targets):
            columns["target"] = np.array(targets, np.int64)
        else:
            columns["target"] = default_collate(targets)
        if rendering.as_dict:
            columns["key"] = [row.example.sample.key for row in rows]
            if rendering.target_dropout:
                columns["dropped"] = np.array([row.dropped for row in rows])
            if rendering.bucket_shapes:
                geometry = np.array([(*(row.geometry or ()), *first.shape[1:]) for row in rows], np.int64)
                columns.update(zip(RESERVED_NAMES[-3:], (pair.copy() for pair in np.hsplit(geometry, 3)), strict=True))
            columns.update(
                {name: _column([row.example.extras[name] for row in rows]) for name in rows[0].example.extras}
            )
        return batch


def _form(row: Row) -> str | tuple[Any, ...]:
    value = row.value
    return (value.dtype, tuple(value.shape)) if isinstance(value, (np.ndarray, torch.Tensor)) else type(value).__name__


def _plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


def _column(values: list[Any]) -> Any:
    """Numbers, and arrays of one shape, become a tensor; anything else stays a list."""
    if all(isinstance(value, np.ndarray) for value in values):
        return np.stack(values) if len({value.shape for value in values}) == 1 else [value.copy() for value in values]
    if all(isinstance(value, (int, float)) and abs(value) < 2**63 for value in values):
        column = np.array(values)
        return column.astype(np.float32) if column.dtype.kind == "f" else column
    return values


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        return to_device(value, device)
    if isinstance(value, Mapping):
        return {name: _moved(item, device) for name, item in value.items()}
    return [_moved(item, device) for item in value] if isinstance(value, list) else value


def finished(batch: Batch, rendering: Rendering, device: torch.device, buffers: FloatBuffers) -> Any:
    """Return what the model gets. Nothing in it shares memory with a later batch."""
    images, columns = batch.images, batch.columns
    if batch.is_pixels:
        recipe = None if rendering.transform else rendering.recipe
        pixels = np.asarray(images)
        images = (
            float_on_cpu(pixels, recipe, buffers) if device.type == "cpu" else float_on_device(pixels, recipe, device)
        )
        erase(images, batch.erasures, rendering.recipe)
        if rendering.mixes and rendering.num_classes:
            labels = torch.as_tensor(columns["target"])
            images, columns["target"] = mix(images, labels, rendering.recipe, rendering.num_classes, batch.mix_seed)
    if rendering.as_dict:
        return _moved({"image": images, **columns}, device)
    return _moved(images, device), _moved(columns["target"], device)
