"""Seconds from the constructor to the first batch of each job, with an empty cache and no compiled code."""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from jsonargparse import auto_cli

from benchmarks.data import Data
from benchmarks.jobs import JOBS
from benchmarks.race import apart, machine, print_table
from wdsmodule import ImageDataModule


def _seconds(name: str, data: Data, workers: int) -> float:
    os.environ.pop("NUMBA_CACHE_DIR", None)
    arguments = JOBS[name].datamodule_arguments(data)
    with TemporaryDirectory() as cache:
        start = time.perf_counter()
        loader = ImageDataModule(**arguments, num_workers=workers, cache_dir=cache).train_dataloader()
        next(iter(loader))
        seconds = time.perf_counter() - start
        loader.close()
    return seconds


def first_batch(jpegs: Path, *, only: list[str] | None = None, samples: int = 500, workers: int = 2) -> None:
    """Print the times as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        only: Some of the jobs in jobs.py.
        samples: The images of an epoch.
        workers: Of the loader.
    """
    print(f"{machine()}; {samples:,} images, {workers} workers.\n")
    with TemporaryDirectory(prefix="wdsmodule-first-batch-") as scratch:
        data = Data(jpegs, Path(scratch), samples)
        rows = [[JOBS[name].title, f"{apart(partial(_seconds, name, data, workers)):.1f}"] for name in only or JOBS]
    print_table([["Work", "Seconds to the first batch"], *rows])


if __name__ == "__main__":
    auto_cli(first_batch)
