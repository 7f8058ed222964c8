"""The first epochs from an empty cache, beside an earlier release."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jsonargparse import auto_cli

from benchmarks.compare import RELEASED, ours
from benchmarks.data import Data
from benchmarks.race import apart, machine, print_table, spread
from benchmarks.release import unpack_release
from wdsmodule.tools.timing import batch_sizes, rates


def _epochs(build: Callable[..., Any], scratch: Path, images: int, count: int) -> list[float]:
    """Return the images per CPU-second of each epoch. What comes before the first batch is a fixed cost, left out."""
    torch.set_num_threads(1)
    with TemporaryDirectory(dir=scratch) as cache, closing(build(cache_dir=cache)) as loader:
        sizes = batch_sizes(loader)
        first = next(sizes)
        return [rates(sizes, images=images - (0 if epoch else 4 * first))["images_per_cpu_s"] for epoch in range(count)]


def first_epoch(jpegs: Path, *, samples: int = 2000, batch_size: int = 25, workers: int = 2, rounds: int = 5) -> None:
    """Print the figures of the default train recipe as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of the data set.
        batch_size: Of both loaders.
        workers: Of both loaders.
        rounds: Measurements of each loader, taken in turns.
    """
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers, {rounds} rounds.\n")
    with TemporaryDirectory(prefix="wdsmodule-first-epoch-") as scratch:
        data = Data(jpegs, Path(scratch), samples)
        contenders = None, data.made("release", unpack_release)

        def ratios(images: int, count: int, **arguments: Any) -> list[float]:
            builds = (
                partial(ours, data.shards(), "train", batch_size, workers, own, **arguments) for own in contenders
            )
            now, before = (apart(partial(_epochs, build, data.scratch, images, count)) for build in builds)
            return [mine / theirs for mine, theirs in zip(now, before, strict=True)]

        turns = [ratios(samples, 3) + ratios(samples, 1, train_size=samples // 8) for _ in range(rounds)]
    titles = [
        "First epoch",
        "Second epoch, which finds the entry points",
        "Third epoch",
        "Short epochs that repeat no sample",
    ]
    rows = [[title, spread(values)] for title, values in zip(titles, zip(*turns, strict=True), strict=True)]
    print_table([["From an empty cache", f"Images per CPU-second against {RELEASED}"], *rows])


if __name__ == "__main__":
    auto_cli(first_epoch)
