"""`wdsmodule bench`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wdsmodule.errors import ConfigError, DataError, warn
from wdsmodule.parallel import cores, progress
from wdsmodule.tools.inputs import detected_target_type, is_config, load_datamodule

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_GOOD_ENOUGH = 0.95  # of the best rate, at which fewer workers are preferred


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
        batch_size: The batch size. The default is the config's, or 64.
        recipe: The recipe's name. The default is the config's, or trivial_augment.
        split: The loader to measure.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        cache_dir: Where indexes and downloads go.

    Returns:
        The `sweep` over workers, the `recommended_workers`, the `baseline` at that number, and the
        `microseconds_per_image` of each stage.
    """
    from wdsmodule.tools.timing import baseline_loader, stage_times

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
                loader: Any = dm.train_dataloader() if split == "train" else dm.val_dataloader()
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
        dataset = loader.indexed_data
        stages = None
        if dataset is not None:  # a stream cannot be taken apart
            stages, field = stage_times(dataset, loader.rendering)
            try:
                name, plain = baseline_loader(dataset, loader.rendering, loader.batch_size, int(best["workers"]), field)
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
    given: dict[str, Any] = {"image_key": image_key, "target_key": target_key, "cache_dir": cache_dir}
    given["target_type"] = detected_target_type(path, split, given)
    given[f"{split}_dir"] = path
    return ImageDataModule(batch_size=64, ddp_equalize="pad", **given)


def _measure(loader: Iterable[Any], workers: int, seconds: float) -> dict[str, Any]:
    from wdsmodule.tools.timing import batch_sizes, rates

    sizes = batch_sizes(loader)
    sum(islice(sizes, 2 * workers + 2))  # warms the loader up
    return rates(sizes, seconds=seconds)
