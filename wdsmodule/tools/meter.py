"""Images per second and per CPU-second, over a process and all its children."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import psutil

from wdsmodule.errors import DataError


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
