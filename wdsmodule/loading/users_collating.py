"""Rows to a batch through the user's `sample_transform` and `collate_fn`, in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from wdsmodule.dataset.extras import ExtraType, extra_column
from wdsmodule.errors import ConfigError
from wdsmodule.loading.batch import Batch
from wdsmodule.loading.collating import Collator
from wdsmodule.loading.rendering import Rendering, Row
from wdsmodule.loading.shared_memory import Slot
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.finishing import Finishing, Floats
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.tokenizer import tokenize

_DRAWS_OF_USERS_CODE = 2 << 64  # added to a seed, so that these draws leave the others as they were

SampleDict = dict[str, Any]


class UsersCollator:
    """Each sample is finished on its own, so that the user's code sees what the model would."""

    def __init__(self, rendering: Rendering) -> None:
        self._rendering = rendering
        self._batches = rendering.config.batches
        self._samples: list[SampleDict] = []
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        sample = self._as_dict(row)
        _seed_globals(row.seed)
        if self._batches.sample_transform is not None:
            sample = self._batches.sample_transform(sample)
            if not isinstance(sample, Mapping):
                raise ConfigError(f"sample_transform returned a {type(sample).__name__}. Return the sample's dict.")
            sample = dict(sample)
        if "target" in sample:
            sample["target"] = _as_tensor(self._rendering.final_target(sample["target"], dropped=row.dropped))
        if self._batches.target_dropout:
            sample["dropped"] = row.dropped
        self._samples.append(sample)
        self.rows.append(row)

    def _as_dict(self, row: Row) -> SampleDict:
        image, pairs = row.value, {}
        if row.is_pixels and row.view is not None:
            finishing = self._rendering.recipe.finish([row.view], Random(0), mixed_classes=None)
            image = _finished(row.value, finishing)
            pairs = {name: _finished(pixels, finishing.for_pairs()) for name, pixels in row.paired_images.items()}
        geometry = {name: torch.tensor(pair) for name, pair in (row.geometry or {}).items()}
        others = {**pairs, **row.paired_masks, **geometry, **row.example.extras}
        sample = {"image": image, "target": row.target, "key": row.example.sample.key, **others}
        return {name: _as_tensor(value) for name, value in sample.items()}

    def batch(self, mix_seed: int = 0) -> Batch:
        samples = self._samples
        if not samples:
            return Batch()
        notes = {row.example.sample.note for row in self.rows if row.example.sample.note}
        _seed_globals(mix_seed + self.rows[0].seed)
        tokens = None
        if self._batches.tokenizer is not None:
            tokens = tokenize(self._batches.tokenizer, [sample["target"] for sample in samples])
            for number, sample in enumerate(samples):
                sample["caption"], sample["target"] = sample["target"], _row_of(tokens, number)
        if self._batches.collate_fn is not None:
            return Batch(len(samples), self._batches.collate_fn(samples), as_collated=True, notes=notes)
        columns = {name: self._column(name, notes) for name in samples[0] if name != "target" or tokens is None}
        columns |= {} if tokens is None else {"target": tokens}
        self._mix(columns, mix_seed)
        as_dict = self._batches.output == "dict"
        return Batch(len(samples), columns.pop("image", None), columns=columns, as_dict=as_dict, notes=notes)

    def _column(self, name: str, notes: set[str]) -> Any:
        values = [sample.get(name) for sample in self._samples]
        first = values[0]
        if isinstance(first, (bool, int, float)):
            column, note = extra_column(name, values, self._rendering.extra_types.get(name, ExtraType.of(first)))
            notes.update([note] if note else [])
            return column
        if not _holds_tensors(first):
            return values
        try:
            return default_collate(values)
        except RuntimeError as error:
            if name in self._rendering.extra_types:
                return values
            raise ConfigError(f"The values of {name!r} cannot be stacked: {error}. Pad them in a collate_fn.") from None

    def _mix(self, columns: SampleDict, mix_seed: int) -> None:
        recipe, views = self._rendering.recipe, [row.view for row in self.rows if row.view]
        if not (recipe.mixes and self._rendering.num_classes and views):
            return
        images = columns["image"]
        if not isinstance(images, torch.Tensor) or images.shape[-2:] != views[0].shape:
            raise ConfigError(
                "The recipe mixes images, so sample_transform must keep their size. Choose another recipe."
            )
        mixing = recipe.finish(views, Random(mix_seed), mixed_classes=self._rendering.num_classes).mixing
        assert mixing is not None
        mixing.apply_on_host(images.numpy())
        columns["target"] = mixing.soft_targets(np.asarray(columns["target"]))


def collator_for(rendering: Rendering, slot: Slot | None = None, most_rows: int = 0) -> Collator | UsersCollator:
    return (
        UsersCollator(rendering) if rendering.config.batches.runs_users_code else Collator(rendering, slot, most_rows)
    )


def _seed_globals(seed: int) -> None:
    GlobalSeeds.draw(Random(seed + _DRAWS_OF_USERS_CODE)).apply()


def _finished(pixels: Pixels, finishing: Finishing) -> Floats:
    noise = np.empty(finishing.noise_size, np.float32) if finishing.noise_size else None
    if noise is not None:
        finishing.draw_noise(noise)
    image = np.empty((1, *pixels.shape), np.float32)
    finishing.apply_on_host(pixels[None], noise, image)
    return image[0]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    return value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensors, value))
    return isinstance(value, (torch.Tensor, np.ndarray))


def _row_of(tokens: Any, number: int) -> Any:
    return {name: rows[number] for name, rows in tokens.items()} if isinstance(tokens, Mapping) else tokens[number]
