"""A filtered mixture in buckets at a billion samples: a warm start, a resume and a step's ids, on one of 512 ranks.

The shards are links to one small file that fsspec reads as if it were remote. Their scores and sizes are made up, and
no sample is loaded. The rest is as in training.
"""

from __future__ import annotations

import io
import json
import os
import statistics
import tarfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from jsonargparse import auto_cli
from PIL import Image

from benchmarks.data import encoded
from benchmarks.race import apart, machine, print_table
from wdsmodule import AspectBucketsRecipe, GenericDataModule
from wdsmodule.dataset.surveys import Surveys
from wdsmodule.loading.driver import FixedDriver
from wdsmodule.sampling.schedule import Ranks, Task

SHARD_SAMPLES = 10_000
SHARES = (0.4, 0.25, 0.2, 0.1, 0.05)  # of the shards
WEIGHTS = (0.3, 0.3, 0.2, 0.1, 0.1)
BUCKETS = [(16 * side, 16 * (56 - side)) for side in range(8, 48)]
RANKS = Ranks(rank=300, size=512, nodes=64)
BATCH_SIZE = 16  # of a rank
CACHED_SHARDS = 400  # as 100 GiB hold of 250 MiB each
PASSING = 0.8  # the share of samples that the filter keeps
_TIMED_STEPS = 500


def _write(root: Path, shards: int) -> None:
    fields = {"png": encoded(Image.new("RGB", (8, 8)), "PNG"), "txt": b"a caption", "json": b'{"score": 6}'}
    for source, share in enumerate(SHARES):
        (folder := root / f"set-{source}").mkdir()
        names = [f"{shard:06d}.tar" for shard in range(round(share * shards))]
        with tarfile.open(folder / names[0], "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, (name, content) in product(range(SHARD_SAMPLES), fields.items()):
                member = tarfile.TarInfo(f"{number}.{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        for name in names[1:]:
            os.link(folder / names[0], folder / name)
        (folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, SHARD_SAMPLES)))


def _made_up_marks(scan: Any, surveys: Surveys, convert: Any, shard: int) -> Any:
    """A few ratios are common and most are rare, as with photos, and each source has its own favourite."""
    source = int(scan.source.origin.rstrip("/")[-1])
    rng = np.random.default_rng([source, shard, len(scan.what)])
    if "sizes" not in scan.what:
        return (rng.random(SHARD_SAMPLES) > PASSING).astype(np.int16)
    return np.clip(np.rint(rng.laplace(18 + source, 3.5, SHARD_SAMPLES)), 0, len(BUCKETS) - 1).astype(np.int16)


def _loader(root: Path) -> Any:
    shard_bytes = (root / "set-0" / "000000.tar").stat().st_size
    datamodule = GenericDataModule(
        [f"local://{root}/set-{source}/" for source in range(len(SHARES))],
        train_weights=list(WEIGHTS),
        train_filter="score >= 5",
        target_type="t2i",
        recipe=AspectBucketsRecipe(buckets=BUCKETS),
        per_device_batch_size=BATCH_SIZE,
        num_workers=0,
        cache_dir=root / "cache",
        cache_gb=CACHED_SHARDS * shard_bytes / 2**30,
    )
    datamodule.plain_driver = FixedDriver(RANKS)
    return datamodule.train_dataloader()


def _prepared_state(root: Path) -> dict[str, Any]:
    """Fill the cache, and return the state of a run that is near the end of its second epoch."""
    with patch("wdsmodule.dataset.marks._marks_of_shard", _made_up_marks), patch.object(Surveys, "complete"):
        loader = _loader(root)
    order = loader._order_and_schedule()[0]
    steps = order["steps"]
    return loader.state_dict() | {"order": order, "epoch": 1, "step": steps - 2 * _TIMED_STEPS, "stop": steps}


def _measured(root: Path, state: dict[str, Any] | None) -> list[float]:
    """Return the seconds and the MB until a step's ids, and the median and the greatest ms of the next steps' ids."""
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    loader = _loader(root)
    if state is not None:
        loader.load_state_dict(state)
    schedule, epoch, first, times = loader.schedule(), loader.epoch, loader.step, []
    for step in range(first, first + _TIMED_STEPS):
        schedule.step(Task(epoch, step, schedule.steps))
        times.append(time.perf_counter())
    steps_ms = 1e3 * np.diff(times)
    return [times[0] - start, (process.memory_info().rss - before) / 1e6, statistics.median(steps_ms), max(steps_ms)]


def billion(shards: tuple[int, ...] = (10_000, 100_000)) -> None:
    """Print the figures as Markdown.

    Args:
        shards: The numbers of shards to measure with, of 10,000 samples each.
    """
    print(f"{machine()}; rank {RANKS.rank} of {RANKS.size} on {RANKS.nodes} nodes.\n")
    rows: list[list[object]] = [["Samples", "Start", "Seconds", "MB", "ms for a step's ids", "At most", "Left out"]]
    for count in shards:
        with TemporaryDirectory(prefix="wdsmodule-billion-") as scratch:
            _write(root := Path(scratch), count)
            state = apart(partial(_prepared_state, root))
            order = state["order"]
            left_out = 1 - order["steps"] * order["global batch"] / order["samples"]
            for name, loaded in (("warm", None), ("resume", state)):
                figures = [f"{figure:,.1f}" for figure in apart(partial(_measured, root, loaded))]
                rows.append([f"{count * SHARD_SAMPLES:,}", name, *figures, f"{left_out:.2%}"])
    print_table(rows)


if __name__ == "__main__":
    auto_cli(billion)
