"""Indexing, starting, resuming and memory, at a size and at ten times that size.

The samples are tiny, and shards and files are hard links to a few, so that only the bookkeeping is measured.
"""

from __future__ import annotations

import os
import tarfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from jsonargparse import auto_cli
from PIL import Image

from benchmarks.bookkeeping import bookkeeping_rows
from benchmarks.data import encoded, tars, write_shards
from benchmarks.race import apart, machine, print_table, spread
from wdsmodule import ImageDataModule, index
from wdsmodule.config.sections import Ordering
from wdsmodule.sampling.factory import ScheduleSettings, sequence_schedule
from wdsmodule.sampling.order import Shuffle, choose_layout
from wdsmodule.sampling.schedule import Blocks, Extent, Ranks, Task
from wdsmodule.tools.timing import tree_cpu_s

_PER_SHARD = 1250
_EPOCHS = 5
_ROUNDS = 3
_IMAGE = encoded(Image.new("RGB", (8, 8)), "JPEG")


def _write(root: Path, shards: int) -> None:
    write_shards(root / "shards", "jpg", repeat(_IMAGE), _PER_SHARD, 1)
    for number in range(shards):
        if number:
            os.link(root / "shards/shard-00000.tar", root / f"shards/shard-{number:05d}.tar")
        (folder := root / f"folders/class-{number:05d}").mkdir(parents=True)
        (folder / "0.jpg").write_bytes(_IMAGE)
        for name in range(1, _PER_SHARD):
            os.link(f"{folder}/0.jpg", f"{folder}/{name}.jpg")


def _keep_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _index_cpu_s(root: Path) -> float:
    _keep_to_one_core()
    with TemporaryDirectory(dir=root) as cache:
        start = tree_cpu_s()
        index(root / "shards", counts_only=True, cache_dir=cache)
        return tree_cpu_s() - start


def _tarfile_cpu_s(root: Path) -> float:
    _keep_to_one_core()
    start = tree_cpu_s()
    for path in tars(root / "shards"):
        with tarfile.open(path) as archive:
            archive.getmembers()
    return tree_cpu_s() - start


def _datamodule(path: Path, **arguments: Any) -> ImageDataModule:
    cache = path.with_name("cache")
    return ImageDataModule(path, num_workers=2, recipe="adm", image_size=8, cache_dir=cache, **arguments)


def _first_batch(path: Path, state: dict[str, Any] | None = None) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    dm = _datamodule(path)
    dm.setup("fit")
    if state:
        dm.load_state_dict({**state, "step": state["stop"] - 5})
    next(iter(dm.train_dataloader()))
    return time.perf_counter() - start, dm.state_dict()


def _private_mb(path: Path, epoch: int) -> list[float]:
    """After each epoch: the memory of their own that the training process and its workers have, over all three."""
    loader, me, after = _datamodule(path, train_size=epoch).train_dataloader(), psutil.Process(), []
    for _ in range(_EPOCHS):
        sum(1 for _ in loader)
        after.append(sum(process.memory_full_info().uss for process in (me, *me.children())) / 1e6)
    return after


def _measure(shards: int, epoch: int) -> dict[str, str]:
    with TemporaryDirectory(prefix="wdsmodule-scale-") as scratch:
        _write(root := Path(scratch), shards)
        costs = [[apart(partial(walk, root)) for walk in (_index_cpu_s, _tarfile_cpu_s)] for _ in range(_ROUNDS)]
        found = {
            "": f"{shards * _PER_SHARD:,} samples in {shards:,} shards or classes",
            "Indexing on one core, seconds": spread((ours for ours, _ in costs), ".1f"),
            "Its speed against `tarfile`": spread((theirs / ours for ours, theirs in costs), ".1f"),
        }
        for kind in ("shards", "folders"):
            state = apart(partial(_first_batch, root / kind))[1]
            turns = [
                [apart(partial(_first_batch, root / kind, given))[0] for given in (None, state)] for _ in range(_ROUNDS)
            ]
            start, resume = np.median(turns, axis=0)
            memory = apart(partial(_private_mb, root / kind, epoch))
            found[f"Warm start to first batch, {kind}"] = f"{start:.2f} s"
            found[f"Resume 5 steps before the end, {kind}"] = f"{resume:.2f} s"
            found[f"Memory after 1 and {_EPOCHS} epochs, {kind}"] = f"{memory[0]:.0f} MB, {memory[-1]:.0f} MB"
        return found


def _ordering(shards: int) -> str:
    tracemalloc.start()
    start = time.perf_counter()
    for layout in ({}, {"lanes": 8, "window": 40_000}):  # as for local and for remote data
        Shuffle(np.full(shards, 10_000), seed=0, **layout).ids(np.arange(4096))
    return f"{time.perf_counter() - start:.3f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"


def _finding_a_step() -> str:
    """Of a billion samples, from nothing to the ids of a late step on all of 256 ranks."""
    start = time.perf_counter()
    extent = Extent("scale", 10**9, [Blocks(np.full(100_000, 10_000), True, False)], False, [], cache_limit=0)
    settings = ScheduleSettings(Ordering(batch_size=4096), None, 1, 0, Ranks(0, 256), (8, 8))
    layouts = [choose_layout(extent, None, 1, 0)]
    for rank in range(256):
        schedule = sequence_schedule(replace(settings, ranks=Ranks(rank, 256)), extent, [extent], layouts, None)
        schedule.ids(Task(90, schedule.steps - 1, schedule.steps))
    return f"{time.perf_counter() - start:.3f} s"


def scale(shards: int = 1024, epoch: int = 25_600) -> None:
    """Print the figures as Markdown.

    Args:
        shards: Of the larger data set; each has 1,250 samples.
        epoch: The samples of each epoch over which memory is watched.
    """
    print(f"{machine()}.\n")
    small, large = _measure(max(2, round(shards / 10)), epoch), _measure(shards, epoch)
    print_table([[name, small[name], large[name]] for name in small])
    rows = [[f"{count * 10_000:,} in {count:,} shards", apart(partial(_ordering, count))] for count in (10**4, 10**5)]
    print_table([["Samples to order, from counts alone", "Until the first 4,096 ids"], *rows])
    print(f"The ids of one step among a billion samples, on 256 ranks: {apart(_finding_a_step)}.\n")
    print_table(list(bookkeeping_rows(share=shards / 1024)))


if __name__ == "__main__":
    auto_cli(scale, as_positional=False)
