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

from benchmarks.compare import RELEASED, load_a_batch, ours
from benchmarks.data import Data
from benchmarks.race import apart, machine, print_table, spread
from benchmarks.release import unpack_release
from wdsmodule.tools.timing import batch_sizes, rates


class _Huge(torch.utils.data.Dataset[tuple[bytes, int]]):
    """Its entry points would take many times `cache_gb`."""

    classes = ("photo",)

    def __init__(self, jpegs: list[bytes]) -> None:
        self._jpegs = jpegs

    def __len__(self) -> int:
        return 100_000_000

    def __getitem__(self, number: int) -> tuple[bytes, int]:
        return self._jpegs[number % len(self._jpegs)], 0


def _epochs(
    build: Callable[..., Any], warm_up: Callable[[], Any], scratch: Path, images: int, count: int
) -> list[float]:
    """Return the images per CPU-second of each epoch. What comes before the first batch is a fixed cost, left out."""
    torch.set_num_threads(1)
    load_a_batch(warm_up)  # or the kernels would be compiled anew for each empty cache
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

        huge = _Huge([path.read_bytes() for path in data.jpegs])

        def measured(source: Any, count: int, **arguments: Any) -> list[list[float]]:
            results = []
            for release in contenders:
                settings = "train", batch_size, workers, release
                build = partial(ours, source, *settings, **arguments)
                warm_up = partial(ours, data.shards(), *settings, cache_dir=data.scratch / "warm-up-cache")
                results.append(apart(partial(_epochs, build, warm_up, data.scratch, samples, count)))
            return results

        def ratios() -> dict[str, float]:
            now, before = measured(data.shards(), 3)
            huge_now, huge_before = measured(huge, 1)
            return {
                f"First epoch, against that of {RELEASED}": now[0] / before[0],
                "The same at the start of 100 million samples": huge_now[0] / huge_before[0],
                "First epoch, against the third": now[0] / now[2],
                "Second epoch, against the third": now[1] / now[2],
                f"Third epoch, against that of {RELEASED}": now[2] / before[2],
            }

        turns = [ratios() for _ in range(rounds)]
    rows = [[title, spread(turn[title] for turn in turns)] for title in turns[0]]
    print_table([["From an empty cache", "Ratio per CPU-second"], *rows])


if __name__ == "__main__":
    auto_cli(first_epoch)
