"""`pack` beside a loop over webdataset's ShardWriter, and its memory at ten times the input."""

from __future__ import annotations

import io
import multiprocessing
import os
import random
import resource
import socket
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import webdataset as wds
from jsonargparse import auto_cli
from PIL import Image

from benchmarks.data import Data, encoded
from benchmarks.race import apart, machine, print_table, spread
from wdsmodule import pack
from wdsmodule.cli.main import main


def _shard_writer(source: Path, out: Path, resize: int | None) -> None:
    labels = {folder: label for label, folder in enumerate(sorted(source.iterdir()))}
    files = sorted(source.glob("*/*"))
    random.Random(0).shuffle(files)
    with wds.ShardWriter(f"{out}/shard-%06d.tar", maxsize=256e6, verbose=0) as writer:
        for number, path in enumerate(files):
            if resize:
                image = Image.open(path).convert("RGB")
                width, height = (resize * side // min(image.size) for side in image.size)
                data = encoded(image.resize((width, height), Image.Resampling.BICUBIC), "JPEG", quality=90)
            else:
                data = path.read_bytes()
            writer.write({"__key__": f"{number:09d}", "jpg": data, "cls": labels[path.parent]})


def _pack(source: Path, out: Path, resize: int | None) -> None:
    pack(source, out, resize=resize, cache_dir=out / ".cache")


def _as_tasks(tasks: int, source: Path, out: Path, resize: int | None) -> None:
    """Each task is one process, with the environment that srun gives it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def task(number: int) -> None:
        step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": number, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in step.items()})
        options = ["--processes", "1", "--cache-dir", str(out / ".cache")]
        if resize:
            options += ["--resize", str(resize)]
        with redirect_stdout(io.StringIO()):
            sys.exit(main(["pack", str(source), str(out / "pack"), *options]))

    processes = [multiprocessing.get_context("fork").Process(target=task, args=[own]) for own in range(tasks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("A task failed. Its own error stands above.")


class _Cost(NamedTuple):
    seconds: float
    added_mb: float  # at its peak, by whichever of its processes grew most


def _cost(tool: Callable[[Path, Path, int | None], None], source: Path, resize: int | None) -> _Cost:
    def measure() -> _Cost:
        with TemporaryDirectory(dir=source.parent) as out:
            start, before = time.perf_counter(), psutil.Process().memory_info().rss
            tool(source, Path(out), resize)
            peak_kb = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            return _Cost(time.perf_counter() - start, (peak_kb * 1024 - before) / 1e6)

    return apart(measure)


def packing(jpegs: Path, *, samples: int = 2000, rounds: int = 5) -> None:
    """Print the figures as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images to resize. Ten times as many are copied.
        rounds: Measurements of each.
    """
    rows = []
    with TemporaryDirectory(prefix="wdsmodule-packing-") as scratch:
        small, large = (Data(jpegs, Path(scratch, str(size)), size).folders() for size in (samples, 10 * samples))
        for title, source, resize in (("resized to 256", small, 256), ("copied", large, None)):
            turns = [[_cost(tool, source, resize).seconds for tool in (_shard_writer, _pack)] for _ in range(rounds)]
            rows.append([f"Speed against `ShardWriter`, {title}", spread(theirs / mine for theirs, mine in turns)])
        one_task, two_tasks = partial(_as_tasks, 1), partial(_as_tasks, 2)
        turns = [[_cost(tool, small, 256).seconds for tool in (one_task, two_tasks)] for _ in range(rounds)]
        rows.append(["Speed of 2 tasks against 1, resized to 256", spread(one / two for one, two in turns)])
        for title, tool in (("alone", _pack), ("in each of 2 tasks", two_tasks)):
            less, more = (_cost(tool, source, None).added_mb for source in (small, large))
            sizes = f"{samples:,} and {10 * samples:,} images"
            rows.append([f"Peak memory added by {sizes}, {title}", f"{less:.0f} and {more:.0f} MB"])
    print(f"{machine()}; {rounds} rounds.\n")
    print_table([["`pack`", ""], *rows])


if __name__ == "__main__":
    auto_cli(packing)
