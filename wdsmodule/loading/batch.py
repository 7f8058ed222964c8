"""A batch on its way from a worker to the model: collated there, and finished by the feeder."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from wdsmodule.errors import ConfigError
from wdsmodule.loading.rendering import Rendering, Row
from wdsmodule.sample import BadSample
from wdsmodule.transforms.finishing import Erasure, Finishing, Floats, Normalisation
from wdsmodule.transforms.mixing import Mixing, draw_mix
from wdsmodule.transforms.tokenizer import tokenize

_ALIGNMENT = 64
RESERVED_NAMES = ("image", "target", "key", "caption", "dropped", "original_size", "crop_top_left", "target_size")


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

    def batch(self, mix_seed: int = 0) -> Batch:
        rows, rendering = self.rows, self._rendering
        if not rows:
            return Batch()
        first = rows[0].value
        batch = Batch(len(rows), as_dict=rendering.as_dict)
        if self._memory is not None and rows[0].is_pixels:
            batch.images = self._memory[: len(rows) * first.size].reshape(len(rows), *first.shape)
        elif isinstance(first, np.ndarray):
            batch.images = np.stack([row.value for row in rows], out=np.empty((len(rows), *first.shape), first.dtype))
        else:
            batch.images = default_collate([_plain(row.value) for row in rows])
        if rows[0].is_pixels:
            batch.finishing = self._finishing(mix_seed)
            batch.noise = self._noise(batch.finishing, after=batch.images.nbytes)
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

    def _finishing(self, mix_seed: int) -> Finishing:
        rendering, recipe = self._rendering, self._rendering.recipe
        if rendering.transform is not None:
            return Finishing()
        finishing = Finishing(
            Normalisation(tuple(recipe.mean), tuple(recipe.std)),
            erasures={number: Erasure(*row.erasure) for number, row in enumerate(self.rows) if row.erasure},
            erases_with_noise=recipe.erasing_value == "random",
        )
        if rendering.mixes and rendering.num_classes:
            shape = self.rows[0].value.shape[1:]
            share, box = draw_mix(recipe.mixup_alpha, recipe.cutmix_alpha, shape, Random(mix_seed))
            finishing.mixing = Mixing(recipe.mix_partner, share, box, rendering.num_classes, recipe.label_smoothing)
        return finishing

    def _noise(self, finishing: Finishing, after: int) -> Floats | None:
        """Draw the noise into the slot, behind the pixels, if there is room."""
        if not finishing.noise_size:
            return None
        start = after + -after % _ALIGNMENT
        end = start + 4 * finishing.noise_size
        if self._memory is not None and end <= len(self._memory):
            noise = self._memory[start:end].view(np.float32)
        else:
            noise = np.empty(finishing.noise_size, np.float32)
        finishing.draw_noise(noise)
        return noise


def slot_bytes(pixel_bytes: int, noise_p: float) -> int:
    """Return the room for a batch's pixels, and for noise in a share `noise_p` of its images.

    A box covers at most a third of an image, and about half of that on average.
    """
    size = pixel_bytes + round(4 * pixel_bytes * noise_p / 3)
    return size + -size % _ALIGNMENT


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
