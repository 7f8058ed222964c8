"""ResNet-50 training steps on a GPU, fed by this package, by the baseline and by a constant tensor."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torchvision
from jsonargparse import auto_cli

from benchmarks import peers
from benchmarks.data import Data, drawn_photos, tars
from benchmarks.race import machine, print_table, spread
from wdsmodule import ImageDataModule
from wdsmodule.parallel import cores

CONSTANT, OURS, BASELINE = "a constant tensor", "wdsmodule", "webdataset, pinned"
CROP_SIZES = {"torchvision_v1": 224, "trivial_augment": 176, "deit": 224}
_CLASSES = 1000
_SHARDS_PER_WORKER = 2

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


class Training:
    """Mixed precision and channels-last, which make the step short and the loader's job hard."""

    def __init__(self) -> None:
        torch.backends.cudnn.benchmark = True
        self.model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, momentum=0.9)

    def step(self, images: torch.Tensor, targets: torch.Tensor) -> None:
        images = images.to("cuda", non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(self.model(images), targets.to("cuda", non_blocking=True))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self, batches: Batches, steps: int) -> tuple[float, float]:
        """Return the seconds per step, and the median wait for a batch."""
        waits = []
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            torch.cuda.synchronize()  # as Lightning does under DDP
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            self.step(*batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps, statistics.median(waits)


def _endless(loader: Iterable[Any]) -> Batches:
    while True:
        yield from loader


def _feeds(shards: Path, recipe: str, batch_size: int, workers: int) -> dict[str, Batches]:
    side = CROP_SIZES[recipe]
    constant = torch.randn(batch_size, 3, side, side, device="cuda"), torch.randint(10, (batch_size,), device="cuda")
    dm = ImageDataModule(
        shards, None, batch_size, workers, recipe=recipe, num_classes=_CLASSES, cache_dir=shards.parent / "cache"
    )
    return {
        CONSTANT: repeat(constant),
        OURS: _endless(dm.train_dataloader().to("cuda")),
        BASELINE: _endless(peers.stock(tars(shards), recipe, batch_size, workers, pin_memory=True)),
    }


def _rows(recipe: str, feeds: dict[str, Batches], measure: Callable[[Batches], Any], rounds: int) -> Iterator[Any]:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in feeds}
    for _ in range(rounds):
        for name, batches in feeds.items():
            results[name].append(measure(batches))
    for name, measured in results.items():
        shares = [100 * best / step for (best, _), (step, _) in zip(results[CONSTANT], measured, strict=True)]
        step_ms, wait_ms = (1e3 * statistics.median(values) for values in zip(*measured, strict=True))
        yield [f"`{recipe}`", name, f"{step_ms:.1f}", f"{wait_ms:.2f}", spread(shares, ".1f")]


def _settled(training: Training, batches: Batches, *, steps: int, workers: int) -> tuple[float, float]:
    """Measure the steady state, and leave the cores idle for the next loader."""
    for batch in islice(batches, 2 * workers + 4):  # what was prepared while the others ran does not count
        training.step(*batch)
    result = training.measure(batches, steps)
    time.sleep(1)
    return result


def gpu(
    jpegs: Path | None = None,
    *,
    recipes: list[str] | None = None,
    batch_size: int = 256,
    workers: int | None = None,
    steps: int = 60,
    rounds: int = 3,
) -> None:
    """Print the speed of training as Markdown: medians over the rounds, with the least and greatest in brackets.

    Args:
        jpegs: A folder of JPEGs, which is only read. By default, pictures of ImageNet's size are drawn.
        recipes: Some of torchvision_v1, trivial_augment and deit.
        batch_size: Of every step.
        workers: Of both loaders. By default, two fewer than there are cores.
        steps: Timed steps in each round.
        rounds: Measurements of each feed, taken in turns.
    """
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU, so nothing is measured.")
    workers = workers or max(1, cores() - 2)
    shard_count = _SHARDS_PER_WORKER * workers
    print(f"{torch.cuda.get_device_name()}, {machine()}; batches of {batch_size}, {workers} workers.\n")
    with TemporaryDirectory(prefix="wdsmodule-gpu-") as scratch:
        data = Data(jpegs or drawn_photos(Path(scratch) / "drawn"), Path(scratch), 2 * batch_size * shard_count)
        measure = partial(_settled, Training(), steps=steps, workers=workers)
        rows = [
            row
            for recipe in recipes or CROP_SIZES
            for row in _rows(recipe, _feeds(data.shards(shard_count), recipe, batch_size, workers), measure, rounds)
        ]
    print_table([["Recipe", "Fed by", "ms per step", "ms waiting for a batch", "% of the constant's speed"], *rows])


if __name__ == "__main__":
    auto_cli(gpu)
