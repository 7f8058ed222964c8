"""Costs that must not grow faster than the data: warm starts, opens, the download cache, mixtures and packing."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.data import encoded, write_shards
from benchmarks.race import apart
from wdsmodule import ImageDataModule, pack
from wdsmodule.sampling.order import Mixture, Shuffle
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.transforms.compiled import MODULE_OF_KERNEL, kernels

_IMAGE = encoded(Image.new("RGB", (8, 8)), "JPEG")
_LINKS_PER_FILE = 50_000  # file systems allow only so many


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _linked(paths: Iterable[Path], content: bytes) -> None:
    original = Path()
    for number, path in enumerate(paths):
        if number % _LINKS_PER_FILE:
            os.link(original, path)
        else:
            original = path
            original.write_bytes(content)


def _linked_shards(folder: Path, shards: int, samples_each: int) -> Path:
    write_shards(folder, "jpg", repeat(_IMAGE), samples_each, 1)
    for number in range(1, shards):
        os.link(folder / "shard-00000.tar", folder / f"shard-{number:05d}.tar")
    return folder


def _datamodule(root: Path, path: Path, **arguments: Any) -> ImageDataModule:
    settings: dict[str, Any] = {"batch_size": 4, "num_workers": 0, "image_size": 8, **arguments}
    return ImageDataModule(path, cache_dir=root / "cache", recipe="adm", **settings)


def _warm_start(root: Path, path: Path, **arguments: Any) -> str:
    """Time what every rank repeats: from the constructor to the first batch."""
    # Like the imports, this costs the same for any data.
    kernels.load(MODULE_OF_KERNEL)

    def start() -> None:
        dm = _datamodule(root, path, **arguments)
        dm.setup("fit")
        next(iter(dm.train_dataloader()))

    time.sleep(0.2)  # a directory that changed just now is not trusted to stay as it is
    apart(start)
    return f"{np.median([apart(lambda: _seconds(start)) for _ in range(3)]):.2f} s"


def start_of_shards(root: Path, shards: int) -> str:
    return _warm_start(root, _linked_shards(root / "data", shards, 4))


def start_of_captioned_folder(root: Path, images: int) -> str:
    (folder := root / "data").mkdir()
    _linked((folder / f"{number:07d}.jpg" for number in range(images)), _IMAGE)
    _linked((folder / f"{number:07d}.txt" for number in range(images)), b"a caption")
    return _warm_start(root, folder, target_type="t2i")


def start_of_table(root: Path, rows: int) -> str:
    files = min(rows, 1000)
    for number in range(files):  # links would be one sample in both splits
        (root / f"{number}.jpg").write_bytes(_IMAGE)
    with open(root / "rows.csv", "w") as table:
        table.write("file,label,score\n")
        table.writelines(f"{number % files}.jpg,{number % 10},{number % 7}\n" for number in range(rows))
    return _warm_start(root, root / "rows.csv", train_filter="score > 1", val_split=0.1, balance_classes=True)


def opens_per_sample(root: Path, shards: int) -> str:
    loader = _datamodule(root, _linked_shards(root / "data", shards, 64), batch_size=64).train_dataloader()
    opens: list[None] = []
    sys.addaudithook(lambda event, _: opens.append(None) if event == "open" else None)
    sum(1 for _ in loader)
    opens.clear()
    samples = sum(len(labels) for _, labels in loader)
    return f"{len(opens) / samples:.3f}"


def filling_the_cache(root: Path, shards: int) -> str:
    store = BoundedStore(root / "bounded", limit=shards // 2 * 1000)

    def fill() -> None:
        for number in range(shards):
            store.fill(f"{number:032x}", 1000, lambda draft: draft.write(bytes(1000)), "A shard")

    return f"{_seconds(fill) / shards * 1e3:.2f} ms"


def keeping_half_the_classes(root: Path, classes: int) -> str:
    names = [f"n{number:08d}" for number in range(classes)]
    return _warm_start(root, _linked_shards(root / "data", 1, 20), classes=names, keep_classes=names[::2])


def packing_a_shard(root: Path, shards: int) -> str:
    source = _linked_shards(root / "data", 1, shards)
    return (
        f"{_seconds(lambda: pack(source, root / 'out', shard_size=1, cache_dir=root / 'cache')) / shards * 1e3:.2f} ms"
    )


def choosing_a_step(root: Path, sources: int) -> str:
    parts = [Shuffle(np.full(100, 1000), seed=seed, window=4000) for seed in range(sources)]
    mixture = Mixture(parts, np.arange(1, sources + 1), period=10**6, batch_size=1024, seed=0)
    steps = [_seconds(partial(mixture.ids, np.arange(256) * 4 + 1024 * step)) for step in range(20)]
    return f"{np.median(steps) * 1e3:.1f} ms"


COSTS: list[tuple[str, str, int, Callable[[Path, int], str]]] = [
    ("Warm start", "shards", 20_000, start_of_shards),
    ("Warm start of one flat folder", "captioned images", 300_000, start_of_captioned_folder),
    ("Warm start with a filter, a split and balancing", "rows", 2_000_000, start_of_table),
    ("Warm start that keeps half the classes by name", "classes", 21_000, keeping_half_the_classes),
    ("Opens per sample in a warm epoch", "shards", 256, opens_per_sample),
    ("Adding a shard to a download cache that holds half", "shards", 1000, filling_the_cache),
    ("Packing a shard of one sample", "shards", 5000, packing_a_shard),
    ("Choosing a step's 256 ids from a mixture", "sources", 50, choosing_a_step),
]


def bookkeeping_rows(share: float) -> Iterator[list[str]]:
    """`share` scales every size."""
    yield ["", "Of", "At a tenth of that", "At that size"]
    for title, unit, full_size, measure in COSTS:
        size = max(min(100, full_size), round(full_size * share))
        figures = []
        for count in (size // 10, size):
            with TemporaryDirectory(prefix="wdsmodule-scale-") as scratch:
                figures.append(apart(partial(measure, Path(scratch), count)))
        yield [title, f"{size:,} {unit}", *figures]
