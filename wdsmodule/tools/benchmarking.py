"""`wdsmodule bench`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from wdsmodule.dataset.dataset import Dataset, Example
from wdsmodule.errors import ConfigError, DataError, SampleError, warn
from wdsmodule.hashing import permute
from wdsmodule.parallel import cores, progress
from wdsmodule.tools.opening import detect_target_type, read_options
from wdsmodule.tools.yaml_config import is_config, load_datamodule

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule
    from wdsmodule.loading.rendering import Rendering

_GOOD_ENOUGH = 0.95  # of the best rate, at which fewer workers are preferred
_PROFILED = 256


def bench(
    path: str | Path,
    *,
    workers: Sequence[int] | None = None,
    seconds: float = 5.0,
    batch_size: int | None = None,
    recipe: str | None = None,
    split: Literal["train", "val"] = "train",
    image_key: str | None = None,
    target_key: str | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Measure the real loader beside the usual hand-written one, and recommend a number of workers.

    Args:
        path: A folder, table, pattern or URL, or a LightningCLI config.
        workers: The numbers of workers to try. By default 0, then powers of two up to the number of cores.
        seconds: How long each measurement runs.
        batch_size: By default the config's, or 64.
        recipe: By default the config's, or trivial_augment.
        split: The loader to measure.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        cache_dir: Where indexes and downloads go.

    Returns:
        The `sweep` over workers, the `recommended_workers`, the `baseline` at that number, and the
        `microseconds_per_image` of each stage.
    """
    from wdsmodule.tools.baseline import baseline_loader

    counts = list(workers or sorted({0, cores(), *(2**power for power in range(cores().bit_length()))}))
    if min(counts) < 0 or seconds <= 0:
        raise ConfigError(
            "--workers takes numbers of 0 or more, and --seconds a positive one. Correct the one you gave."
        )
    dm = _datamodule(path, split, image_key, target_key, cache_dir)
    dm.recipe = recipe or dm.recipe
    if batch_size:
        dm.batch_size, dm.per_device_batch_size = batch_size, None
    sweep, baseline = [], None
    with progress("Measuring", len(counts) + 1, "run") as bar:
        try:
            for count in counts:
                dm.num_workers = count
                loader = dm.train_dataloader() if split == "train" else dm.val_dataloader()
                loader = next(iter(loader.values())) if isinstance(loader, dict) else loader
                if loader == []:
                    raise ConfigError(f"{path} sets no {split}_dir. Choose another --split.")
                sweep.append({"workers": count, **_measure(loader, count, seconds)})
                bar.update()
        finally:
            dm.teardown()
        fastest = max(row["images_per_s"] for row in sweep)
        best = min(
            (row for row in sweep if row["images_per_s"] >= _GOOD_ENOUGH * fastest), key=lambda row: row["workers"]
        )
        dataset = getattr(loader.data, "dataset", loader.data)
        stages = None
        if isinstance(dataset, Dataset):  # a stream cannot be taken apart
            stages, field = _stages(dataset, loader.settings.rendering)
            size = dm.per_device_batch_size or dm.batch_size or 128
            try:
                name, plain = baseline_loader(dataset, loader.settings.rendering, size, int(best["workers"]), field)
                baseline = {"name": name, **_measure(plain, int(best["workers"]), seconds)}
            except (OSError, ValueError, RuntimeError, DataError) as error:
                warn(f"The hand-written loader cannot read this data: {str(error).strip().splitlines()[-1]}")
    return {
        "sweep": sweep,
        "recommended_workers": best["workers"],
        "baseline": baseline,
        "speedup_per_cpu_s": baseline and round(best["images_per_cpu_s"] / baseline["images_per_cpu_s"], 2),
        "microseconds_per_image": stages,
    }


def _datamodule(
    path: str | Path,
    split: Literal["train", "val"],
    image_key: str | None,
    target_key: str | None,
    cache_dir: str | Path | None,
) -> ImageDataModule:
    from wdsmodule.lightning.image import ImageDataModule

    if is_config(path):
        dm = load_datamodule(path)
        dm.image_key, dm.target_key = image_key or dm.image_key, target_key or dm.target_key
        dm.cache_dir = cache_dir or dm.cache_dir
        return dm
    return ImageDataModule(
        train_dir=path if split == "train" else None,
        val_dir=path if split == "val" else None,
        batch_size=64,
        ddp_equalize="pad",
        target_type=detect_target_type(path, read_options(cache_dir, image_key, target_key), split),
        image_key=image_key,
        target_key=target_key,
        cache_dir=cache_dir,
    )


def _measure(loader: Iterable[Any], workers: int, seconds: float) -> dict[str, Any]:
    from wdsmodule.tools.meter import batch_sizes, rates

    sizes = batch_sizes(loader)
    sum(islice(sizes, 2 * workers + 2))
    return rates(sizes, seconds=seconds)


def _stages(dataset: Dataset, rendering: Rendering) -> tuple[dict[str, int], str]:
    """Time each stage in this process."""
    import torch

    from wdsmodule.loading.batch import Collator
    from wdsmodule.loading.destinations import Placement
    from wdsmodule.loading.rendering import Row
    from wdsmodule.transforms.decode import Picture

    spent = dict.fromkeys(("reading", "decoding", "augmenting", "transfer"), 0.0)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            spent[stage] += time.perf_counter() - start

    class Timed(Picture):
        def pixels(self, *args: Any, **kwargs: Any) -> Any:
            with timed("decoding"):
                return super().pixels(*args, **kwargs)

    reach = int(dataset.block_sizes.max()) if dataset.remote else len(dataset)
    ids = permute(np.arange(min(reach, _PROFILED)), reach, 0)
    with timed("reading"):
        examples = [example for example in dataset.read(ids) if isinstance(example, Example)]
    if not examples:
        raise SampleError(f"{dataset.origin} has no good sample among {len(ids)}. Check it with `wdsmodule inspect`.")
    field, shape = examples[0].field, (rendering.bucket_shapes or [rendering.shape])[0]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    destination = Placement.on(device).destination()
    threads = torch.get_num_threads()
    timed_rendering = replace(rendering, open_picture=Timed)
    torch.set_num_threads(1)
    try:
        for start in range(0, len(examples), 32):
            collator = Collator(rendering, None)
            with timed("augmenting"):
                rows = [
                    timed_rendering.row(e, shape, seed) for seed, e in enumerate(examples[start : start + 32], start)
                ]
            with timed("transfer"):
                for row in rows:
                    if isinstance(row, Row):
                        collator.add(row)
                if collator.rows:
                    destination.hand_over(destination.prepare(collator.batch()))
                if device.type == "cuda":
                    torch.cuda.synchronize()
    finally:
        torch.set_num_threads(threads)
    spent["augmenting"] -= spent["decoding"]
    return {stage: round(seconds / len(examples) * 1e6) for stage, seconds in spent.items()}, field
