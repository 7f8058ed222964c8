"""What the training process itself spends on loading, and how long a slow model waits for a batch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from jsonargparse import auto_cli

from benchmarks.compare import OURS, RELEASED, ours
from benchmarks.data import Data, tars
from benchmarks.peers import stock
from benchmarks.race import apart, machine, print_table, spread
from benchmarks.release import unpack_release
from wdsmodule.tools.timing import batch_sizes, tree_cpu_s

RECIPES = ("torchvision_v1", "trivial_augment", "deit")
STOCK = "stock DataLoader"
_SLOWER_THAN_LOADER = 2.0


def _measure(build: Callable[[], Iterable[Any]], steps: int) -> tuple[float, float, float]:
    """Return the CPU seconds per image of all processes and of this one, and a slow model's median wait."""
    torch.set_num_threads(1)
    sizes = batch_sizes(build())
    sum(islice(sizes, steps))
    start, own, everyone = time.perf_counter(), time.process_time(), tree_cpu_s()
    images = sum(islice(sizes, steps))
    own, everyone = time.process_time() - own, tree_cpu_s() - everyone
    step_s = _SLOWER_THAN_LOADER * (time.perf_counter() - start) / steps

    waits = []
    for _ in range(steps):
        time.sleep(step_s)
        asked = time.perf_counter()
        next(sizes)
        waits.append(time.perf_counter() - asked)
    return everyone / images, own / images, statistics.median(waits)


def feeding(
    jpegs: Path,
    *,
    samples: int = 2000,
    batch_size: int = 125,
    workers: int = 2,
    rounds: int = 3,
    with_release: bool = True,
) -> None:
    """Print the figures as Markdown: medians over the rounds, with the least and greatest in brackets.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch.
        batch_size: Of every loader.
        workers: Of every loader.
        rounds: Measurements of each loader, taken in turns.
        with_release: Whether an earlier release takes part. It is read from the git history.
    """
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers.\n")
    rows = []
    with TemporaryDirectory(prefix="wdsmodule-feeding-") as scratch:
        data = Data(jpegs, Path(scratch), samples)
        for recipe in RECIPES:
            build = partial(ours, data.shards(), "train", batch_size, workers, cache_dir=scratch, recipe=recipe)
            loaders: dict[str, Callable[[], Iterable[Any]]] = {
                OURS: build,
                STOCK: partial(stock, tars(data.shards()), recipe, batch_size, workers),
            }
            if with_release:
                loaders[RELEASED] = partial(build, release=data.made("release", unpack_release))
            turns = [
                [apart(partial(_measure, loader, samples // batch_size)) for loader in loaders.values()]
                for _ in range(rounds)
            ]
            for name, measured in zip(loaders, zip(*turns, strict=True), strict=True):
                everyone, own, waits = np.array(measured).T
                figures = spread(waits * 1e3), spread(own * 1e6, ",.0f"), spread(everyone * 1e6, ",.0f")
                rows.append([f"`{recipe}`", name, *figures])
    titles = ["ms waiting for a batch", "µs per image in the training process", "µs per image in all"]
    print_table([["Recipe", "Loader", *titles], *rows])


if __name__ == "__main__":
    auto_cli(feeding)
