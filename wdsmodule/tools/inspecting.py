"""`wdsmodule inspect`."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wdsmodule.config.rules import DataPaths, PathName
from wdsmodule.config.sections import SPLITS
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.opener import UnopenedPart
from wdsmodule.dataset.selection import all_labels
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, DataError, DataWarning, warn
from wdsmodule.kinds.targets import TARGETS, Classified, Label, NoTarget, TargetType
from wdsmodule.schema.columns import origins
from wdsmodule.tools.census import examine
from wdsmodule.tools.identical import identical_images
from wdsmodule.tools.opening import Split, open_splits, read_as
from wdsmodule.tools.sheet import batch_tiles, draw_sheet, stored_tiles
from wdsmodule.tools.yaml_config import is_config, load_datamodule, suggested_yaml


def inspect(
    path: str | Path,
    *overlays: str | Path,
    step: int | None = None,
    verify: bool = False,
    grid: str | Path | None = None,
    overwrite: bool = False,
    target_type: TargetType | None = None,
    image_key: str | None = None,
    target_key: str | None = None,
    image_root: str | Path | None = None,
    split: Split = "train",
    max_pixels: int | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Report what a DataModule would see.

    Args:
        path: A folder, table, pattern or URL, a LightningCLI config, or a checkpoint.
        overlays: Further configs that change the first, in order. After a checkpoint, those of its run.
        step: With a checkpoint, list the samples of this step, as Lightning logs it.
        verify: Decode everything, and list each bad sample and shard, and images that several splits hold.
        grid: Draw a contact sheet to this PNG file. For a config it shows a batch as the model gets it.
        overwrite: Replace an existing contact sheet.
        target_type: The kind of target, as in the DataModule. By default it is detected.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        image_root: The directory that a table's file names start from.
        split: The split to take, where PATH holds several.
        max_pixels: Larger images are bad samples.
        cache_dir: Where indexes and downloads go.

    Returns:
        The report. Its statistics are of the `examined` samples: a few hundred, or with `verify` all.
    """
    if grid is not None and os.path.lexists(grid) and not overwrite:
        raise ConfigError(f"{grid} exists. Pass --overwrite to replace it.")
    if isinstance(path, (str, os.PathLike)) and os.fspath(path).endswith(".ckpt"):
        from wdsmodule.tools.replaying import inspect_step  # it imports torch

        return inspect_step(path, overlays, step, grid, cache_dir)
    if step is not None:
        raise ConfigError(f"--step needs a checkpoint, and {path} does not end in .ckpt. Give one first.")
    if overlays and not all(map(is_config, (path, *overlays))):
        raise ConfigError("Several paths must all be YAML configs. To inspect several shards, put a pattern in quotes.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole samples are used", DataWarning)  # the report lists those shards
        if is_config(path):
            return _inspect_config([path, *overlays], split, verify=verify, grid=grid, cache_dir=cache_dir)
        given = {"image_key": image_key, "target_key": target_key, "image_root": image_root and str(image_root)}
        splits = open_splits(
            path,
            split,
            Doubts(only_collects=True),
            target_type=target_type,
            max_pixels=max_pixels,
            cache_dir=cache_dir,
            on_bad_shard="warn",
            **given,
        )
        dataset, is_whole = _opened(splits, path, read_as(split), verify=verify)
        report = _report(splits, dataset, splits.find(path, read_as(split)), is_whole=is_whole, verify=verify)
    seen_splits = splits.opener.seen_splits
    if len(seen_splits) > 1:
        report = {"split_examined": split, **report}
    if len(seen_splits) > 1 and verify:
        arguments: dict[str, Any] = {**given, "target_type": "none", "target_key": None, "cache_dir": cache_dir}
        stored: list[Split] = [own for own in ("train", "val", "test") if own in seen_splits]
        _compare_splits(
            report, lambda: {own: open_splits(path, own, splits.doubts, **arguments).whole(path, own) for own in stored}
        )
    if isinstance(path, (str, os.PathLike)):
        report["yaml"] = suggested_yaml(path, split, seen_splits, given, report)
    if grid is not None:
        draw_sheet(stored_tiles(dataset), Path(grid))
    return report


def _inspect_config(
    files: list[str | Path], split: Split, *, verify: bool, grid: PathName | None, cache_dir: PathName | None
) -> dict[str, Any]:
    from wdsmodule.lightning.arguments import configs_in, doubts_in

    dm = load_datamodule(*files)
    dm.cache_dir = cache_dir or dm.cache_dir
    dm.num_workers = 0
    config = configs_in(dm)["train"]
    if split == "train" and config.paths.train_dir is None:
        split = "val"
    is_held_out = split == "val" and config.selection.val_split > 0
    stored_as = "train" if is_held_out else split
    if split == "all" or not config.paths.sets(stored_as):
        raise ConfigError(f"{files[0]} sets no {split}_dir. Choose another --split.")
    paths = [entry for entries in config.paths.sets(stored_as).values() for entry in entries]

    dm.on_bad_shard = "warn"
    doubts = doubts_in(dm)
    doubts.only_collects = True
    splits = Splits(configs_in(dm), doubts)
    if is_held_out:
        dataset, is_whole = splits.evaluation(split)[None], True
    else:
        dataset, is_whole = _opened(splits, paths, split, verify=verify)
        dataset = splits.narrowed(dataset, split)
        dataset = splits.divided([dataset])[0][0] if split == "train" else dataset
    if is_whole and not dataset.remote:  # of remote data, setting up the other splits could take long
        with suppress(DataError):  # the split that was asked for is reported all the same
            dm.setup()
    report = _report(splits, dataset, splits.find(paths, stored_as), is_whole=is_whole, verify=verify)
    if verify:
        _compare_splits(report, partial(_named_sets, splits))
    if grid is not None:
        loader = getattr(dm, f"{split}_dataloader")()
        loader = next(iter(loader.values())) if isinstance(loader, dict) else loader
        draw_sheet(batch_tiles(dm, loader, next(iter(loader))), Path(grid))
        dm.teardown()
    return report


def _named_sets(splits: Splits) -> dict[str, Dataset]:
    trained = splits.training() if splits.configs["train"].is_named else None
    sets = {"train": Dataset([part for own in trained for part in own.parts])} if trained else {}
    for split in ("val", "test"):
        sets |= {name or split: dataset for name, dataset in splits.evaluation(split).items()}
    return sets


def _compare_splits(report: dict[str, Any], open_sets: Callable[[], dict[str, Dataset]]) -> None:
    """The split that was asked for is still reported if another cannot be read."""
    try:
        if len(sets := open_sets()) > 1:
            report["identical_images"] = identical_images(sets)
    except DataError as error:
        warn(f"The splits cannot be compared for identical images. {error}")


def _opened(splits: Splits, paths: DataPaths, split: str, *, verify: bool) -> tuple[Dataset, bool]:
    """Return the data, and whether it is all of it. Of remote shards without counts, the first stands for all."""
    whole = splits.whole(paths, split) if verify else splits.whole_if_counted(paths, split)
    if whole is not None:
        return whole, True
    uncounted = next(own for own in splits.find(paths, split) if own.source.open_if_counted() is None)
    return splits.dataset_of([(uncounted, uncounted.source.first_shard().open())]), False


def _report(
    splits: Splits, dataset: Dataset, found: list[UnopenedPart], *, is_whole: bool, verify: bool
) -> dict[str, Any]:
    census, kind = examine(dataset, verify=verify), dataset.target_kind
    storages = [part.source.storage for part in dataset.parts]
    report: dict[str, Any] = {
        "backend": ", ".join(dict.fromkeys(storage.kind for storage in storages)),
        "shards": sum(len(own.source.shards) for own in found),
        "samples": len(dataset) if is_whole else None,
        "splits_seen": ", ".join(split for split in SPLITS if split in splits.opener.seen_splits) or None,
        "examined": sum(census["formats"].values()) + len(census.bad),
        "fields": dict(census["fields"].most_common(32)),
        "image_key": ";".join(census["image_key"]),
        "target_type": next(name for name, own in TARGETS.items() if type(kind) is own),
        "target_key": None if isinstance(kind, NoTarget) else ";".join(census["target_key"]),
        "batch": origins(dataset.schemas),
        "formats": dict(census["formats"].most_common(32)),
        **{name: _range(counts) for name, counts in census.ranges.items()},
    }
    if isinstance(kind, Classified):
        report["classes"] = splits.labelling.class_list.count
    if isinstance(kind, Label):
        labels = census["labels"] if dataset.remote else Counter(all_labels(dataset).tolist())
        labels.pop(-1, None)
        report["samples_per_class"] = _range(Counter(labels.values())) if labels else None
        report["class_counts"] = {kind.shown(label): count for label, count in sorted(labels.items())}
    problems = [problem for storage in storages for problem in storage.problems]
    report["doubts"] = [{**asdict(doubt), "is_refused": doubt.is_refused} for doubt in splits.doubts.found]
    report["bad_shards"] = list(dict.fromkeys([*problems, *census.bad_shards]))
    report["bad_samples"] = [asdict(sample) for sample in census.bad]
    return report


def _range(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    return {"min": values[0], "median": values[int(np.searchsorted(running, running[-1] / 2))], "max": values[-1]}
