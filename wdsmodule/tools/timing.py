"""How many images a loader gives, over all its processes, and where an image's time goes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import DataError, SampleError
from wdsmodule.hashing import permute
from wdsmodule.loading.collate import Collator
from wdsmodule.loading.device import Placement
from wdsmodule.loading.render import Rendering, Row
from wdsmodule.schema.columns import Example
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


def tree_cpu_s() -> float:
    me = psutil.Process()
    total = time.process_time() + sum(me.cpu_times()[2:4])  # with the children that have ended
    for child in me.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def batch_sizes(loader: Iterable[Any]) -> Iterator[int]:
    """Go through epoch after epoch, yielding each batch's number of images."""
    while True:
        batch = None
        for batch in loader:
            images = batch["image"] if isinstance(batch, dict) else batch[0]
            yield len(images[0] if isinstance(images, list) else images)
        if batch is None:
            raise DataError("The loader gave no batch.")


def rates(sizes: Iterator[int], *, seconds: float = 0, images: int = 0) -> dict[str, float]:
    """Measure until both minima are reached. Warm the loader up first, so that it starts and ends equally far ahead."""
    start, cpu_start, count = time.perf_counter(), tree_cpu_s(), 0
    while count < max(images, 1) or time.perf_counter() - start < seconds:
        count += next(sizes)
    wall, cpu = time.perf_counter() - start, tree_cpu_s() - cpu_start
    return {"images_per_s": round(count / wall, 1), "images_per_cpu_s": round(count / cpu, 1)}
