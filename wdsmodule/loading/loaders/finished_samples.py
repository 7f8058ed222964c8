"""A split as an ordinary map-style dataset, for looking at single samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import SampleError
from wdsmodule.hashing import Purpose, seed_of
from wdsmodule.loading.building.collating import Collator
from wdsmodule.loading.building.rendering import Rendering
from wdsmodule.loading.transport.destinations import HostMemory
from wdsmodule.loading.transport.workers import cpu_as_default_device
from wdsmodule.sample import BadSample
from wdsmodule.sampling.evaluation import subset_ids
from wdsmodule.sampling.schedule import Buckets
from wdsmodule.seeding import globals_preserved


class FinishedSamples(torch.utils.data.Dataset[Any]):
    """Each item is what a batch holds of one sample, on the CPU and without mixing.

    Training samples are augmented anew at each access, by a seed from torch's global generator.
    """

    def __init__(self, dataset: Dataset, rendering: Rendering, buckets: Buckets | None, size: int = 0) -> None:
        """`size` is that of the subset that is evaluated, or 0 for all."""
        self._dataset = dataset
        # One sample needs no collating and has no partner to mix with.
        batches = rendering.config.batches
        alone = replace(batches, collate_fn=None, output="dict") if batches.collate_fn else batches
        if alone is not batches and alone.sample_transform is None:
            alone = replace(alone, sample_transform=dict)
        self._rendering = replace(rendering, config=replace(rendering.config, batches=alone))
        if rendering.recipe.mixes:
            self._rendering = replace(self._rendering, num_classes=None)
        self._buckets = buckets
        self._size = min(size or len(dataset), len(dataset))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        ids = subset_ids(np.array([range(len(self))[index]]), len(self._dataset), len(self))
        number = int(ids[0])
        if self._rendering.training:
            seed = int(torch.randint(2**62, (), device="cpu"))
        else:
            seed = seed_of(Purpose.AUGMENT, number)
        shape = self._rendering.shape if self._buckets is None else self._buckets.shapes[self._buckets.of_id[number]]
        collator = Collator(self._rendering)
        with globals_preserved(), cpu_as_default_device():
            row = self._rendering.row(self._dataset.read(ids, [seed])[0], shape, seed)
            if isinstance(row, BadSample):
                raise SampleError(f"{row}. Mend it, or choose another sample; the loaders go on without it.")
            collator.add(row)
            batch = collator.batch()
        return _only_item(HostMemory().prepare(batch))


def _only_item(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _only_item(column) for name, column in batch.items()}
    if isinstance(batch, torch.Tensor):
        return batch[0]
    is_several_columns = isinstance(batch, tuple) or isinstance(batch[0], torch.Tensor)
    return type(batch)(map(_only_item, batch)) if is_several_columns else batch[0]
