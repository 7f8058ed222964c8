"""What the training process itself spends on loading, and how long it waits when an epoch begins."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jsonargparse import auto_cli

from benchmarks.compare import BASELINE, OURS, ours
from benchmarks.data import Data, tars
from benchmarks.race import apart, machine, print_table
from benchmarks.usual import baseline
from wdsmodule.tools.meter import batch_sizes, tree_cpu_s

_EPOCHS = 4


def _measure(build: Callable[[], Iterable[Any]]) -> list[str]:
    torch.set_num_threads(1)
    loader = build()
    steps = sum(1 for _ in loader)
    sizes = batch_sizes(loader)
    sum(islice(sizes, steps))
    start, own, everyone = time.perf_counter(), time.process_time(), tree_cpu_s()
    images = sum(islice(sizes, 2 * steps))
    own, everyone = time.process_time() - own, tree_cpu_s() - everyone
    step_s = 1.5 * (time.perf_counter() - start) / (2 * steps)  # a model that the loader can keep up with

    waits = []
    for _ in range(_EPOCHS * steps):
        time.sleep(step_s)
        asked = time.perf_counter()
        next(sizes)
        waits.append(time.perf_counter() - asked)
    return [
        f"{own / images * 1e6:,.0f} µs",
        f"{images / own:,.0f}",
        f"{(everyone - own) / own:.0f}",
        f"{statistics.median(waits) * 1e3:,.0f} ms",
        f"{statistics.median(waits[::steps]) * 1e3:,.0f} ms",
    ]


def feeding(jpegs: Path, *, samples: int = 2000, batch_size: int = 125, workers: int = 2) -> None:
    """Print the figures of the default train recipe as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch.
        batch_size: Of both loaders.
        workers: Of both loaders.
    """
    with TemporaryDirectory(prefix="wdsmodule-feeding-") as scratch:
        shards, settings = Data(jpegs, Path(scratch), samples).shards(), ("train", batch_size, workers)
        loaders = {
            OURS: partial(ours, shards, *settings, cache_dir=scratch),
            BASELINE: partial(baseline, tars(shards), *settings),
        }
        columns = [[name, *apart(partial(_measure, build))] for name, build in loaders.items()]
    titles = [
        "",
        "CPU time of the training process per image",
        "Its ceiling, in images per second",
        "Workers that it can keep up with",
        "Wait for a batch",
        "Wait for an epoch's first batch",
    ]
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers.\n")
    print_table(list(zip(titles, *columns, strict=True)))


if __name__ == "__main__":
    auto_cli(feeding)
