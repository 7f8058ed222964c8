"""Where an image's time goes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.schema import Example
from wdsmodule.errors import SampleError
from wdsmodule.hashing import permute
from wdsmodule.loading.building.collating import Collator
from wdsmodule.loading.building.rendering import Rendering, Row
from wdsmodule.loading.transport.destinations import Placement
from wdsmodule.transforms.compiled import load_kernels
from wdsmodule.transforms.decode import Picture

_PROFILED = 256


def stage_times(dataset: Dataset, rendering: Rendering) -> tuple[dict[str, int], str]:
    """Time each stage in this process."""
    spent = dict.fromkeys(("reading", "decoding", "augmenting", "transfer"), 0.0)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            spent[stage] += time.perf_counter() - start

    class Timed(Picture):
        def pixels(self, *args: Any, **kwargs: Any) -> Any:
            with timed("decoding"):
                return super().pixels(*args, **kwargs)

    load_kernels()
    reach = int(dataset.block_sizes.max()) if dataset.remote else len(dataset)
    ids = permute(np.arange(min(reach, _PROFILED)), reach, 0)
    with timed("reading"):
        examples = [example for example in dataset.read(ids) if isinstance(example, Example)]
    if not examples:
        raise SampleError(f"{dataset.origin} has no good sample among {len(ids)}. Check it with `wdsmodule inspect`.")
    field, shape = examples[0].image.field, (rendering.bucket_shapes or [rendering.shape])[0]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    destination = Placement.on(device).destination()
    threads = torch.get_num_threads()
    schema = examples[0].schema
    timed_rendering = replace(
        rendering, open_picture=partial(Timed, limits=schema.limits, exif_transpose=schema.exif_transpose)
    )
    torch.set_num_threads(1)
    try:
        for start in range(0, len(examples), 32):
            collator = Collator(rendering)
            with timed("augmenting"):
                rows = [
                    timed_rendering.row(e, shape, seed) for seed, e in enumerate(examples[start : start + 32], start)
                ]
            with timed("transfer"):
                for row in rows:
                    if isinstance(row, Row):
                        collator.add(row)
                if collator.rows:
                    destination.hand_over(destination.prepare(collator.batch()))
                if device.type == "cuda":
                    torch.cuda.synchronize()
    finally:
        torch.set_num_threads(threads)
    spent["augmenting"] -= spent["decoding"]
    return {stage: round(seconds / len(examples) * 1e6) for stage, seconds in spent.items()}, field
