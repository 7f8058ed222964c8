"""`wdsmodule inspect`."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from wdsmodule.config.rules import DataPaths, PathName
from wdsmodule.config.sections import SPLITS
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.losses import left_out_of, too_much_left_out
from wdsmodule.dataset.opener import UnopenedPart
from wdsmodule.dataset.scan import NO_HASH
from wdsmodule.dataset.selection import all_labels
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubt, Doubts, Remark
from wdsmodule.errors import ConfigError, DataError, SampleError, ShardError, warn
from wdsmodule.ids import Ids, chunks, spread
from wdsmodule.kinds.targets import TARGETS, Caption, Classified, Label, NoTarget, TargetType
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.sample import BadSample
from wdsmodule.schema.columns import Example, SourceColumn, origins
from wdsmodule.schema.places import Record
from wdsmodule.tools.encode import checked
from wdsmodule.tools.inputs import Split, is_config, load_datamodule, open_splits, read_as, suggested_yaml
from wdsmodule.tools.sheet import batch_tiles, draw_sheet, stored_tiles

_EXAMINED = 512
_CHUNK = 128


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
        from wdsmodule.tools.inspect_step import inspect_step  # it imports torch

        return inspect_step(path, overlays, step, grid, cache_dir)
    if step is not None:
        raise ConfigError(f"--step needs a checkpoint, and {path} does not end in .ckpt. Give one first.")
    if overlays and not all(map(is_config, (path, *overlays))):
        raise ConfigError("Several paths must all be YAML configs. To inspect several shards, put a pattern in quotes.")
    if is_config(path):
        return _inspect_config([path, *overlays], split, verify=verify, grid=grid, cache_dir=cache_dir)
    given: dict[str, Any] = {
        "image_key": image_key,
        "target_key": target_key,
        "image_root": image_root and str(image_root),
    }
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
        stored: list[Split] = [name for name in ("train", "val", "test") if name in seen_splits]

        def open_sets() -> dict[str, Dataset]:
            return {name: open_splits(path, name, splits.doubts, **arguments).whole(path, name) for name in stored}

        _compare_splits(report, open_sets)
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
    try:
        if not any(splits.is_remote(name) for name, named in splits.configs.items() if named.is_named):
            dm.setup()  # for the doubts of all splits. It could download remote ones whole.
    except DataError as error:  # the split that was asked for is reported all the same
        warn(f"Setting up all splits fails, so their doubts may be missing. {error}")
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
    sets = {"train": Dataset([part for dataset in trained for part in dataset.parts])} if trained else {}
    for split in ("val", "test"):
        sets |= {name or split: dataset for name, dataset in splits.evaluation(split).items()}
    return sets


def _compare_splits(report: dict[str, Any], open_sets: Callable[[], dict[str, Dataset]]) -> None:
    """Add the images that several splits hold to `report`. If a split cannot be read, only warn."""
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
    uncounted = next(part for part in splits.find(paths, split) if part.source.open_if_counted() is None)
    return splits.dataset_of([(uncounted, uncounted.source.first_shard().open())]), False


def _report(
    splits: Splits, dataset: Dataset, unopened: list[UnopenedPart], *, is_whole: bool, verify: bool
) -> dict[str, Any]:
    census, training = _examine(dataset, verify=verify), unopened[0].config.split == "train"
    splits.doubts.settle([*census.doubts, *too_much_left_out(dataset, training=training)])
    kind = dataset.target_kind
    storages = [part.source.storage for part in dataset.parts]
    report: dict[str, Any] = {
        "backend": ", ".join(dict.fromkeys(storage.kind for storage in storages)),
        "shards": sum(len(part.source.shards) for part in unopened),
        "samples": len(dataset) if is_whole else None,
        "splits_seen": ", ".join(split for split in SPLITS if split in splits.opener.seen_splits) or None,
        "examined": sum(census["formats"].values()) + len(census.bad),
        "fields": dict(census["fields"].most_common(32)),
        "image_key": ";".join(census["image_key"]),
        "target_type": next(name for name, target_class in TARGETS.items() if type(kind) is target_class),
        "target_key": None if isinstance(kind, NoTarget) else ";".join(census["target_key"]),
        "batch": origins(dataset.schemas),
        "formats": dict(census["formats"].most_common(32)),
        **{name: _range(counts) for name, counts in census.ranges.items()},
    }
    if isinstance(kind, Classified):
        report["classes"] = splits.class_resolver.class_list.count
    if isinstance(kind, Label):
        labels = census["labels"] if dataset.remote else Counter(all_labels(dataset).tolist())
        labels.pop(-1, None)
        report["samples_per_class"] = _range(Counter(labels.values())) if labels else None
        report["class_counts"] = {kind.shown(label): count for label, count in sorted(labels.items())}
    problems = [problem for storage in storages for problem in storage.problems]
    report["doubts"] = list(map(asdict, splits.doubts.found))
    report["bad_shards"] = list(dict.fromkeys([*problems, *census.bad_shards]))
    left_out = [sample for files in left_out_of(dataset) for sample in files.as_bad_samples()]
    report["bad_samples"] = [asdict(sample) for sample in (*left_out, *census.bad)]
    return report


def _range(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    return {"min": values[0], "median": values[int(np.searchsorted(running, running[-1] / 2))], "max": values[-1]}


@dataclass
class _Census:
    """What has been seen of the samples."""

    counts: dict[str, Counter[Any]] = field(default_factory=dict)
    ranges: dict[str, Counter[int]] = field(default_factory=dict)  # counts of which only the range is reported
    bad: list[BadSample] = field(default_factory=list)
    bad_shards: dict[str, None] = field(default_factory=dict)
    doubts: dict[Doubt, None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Counter[Any]:
        return self.counts.setdefault(name, Counter())

    def merge(self, other: _Census) -> None:
        self.bad += other.bad
        self.bad_shards |= other.bad_shards
        self.doubts = self.doubts or other.doubts
        for name, numbers in other.ranges.items():
            self.ranges.setdefault(name, Counter()).update(numbers)
        for name, counts in other.counts.items():
            self[name].update(counts)

    def add(self, example: Example | BadSample, *, decode: bool) -> None:
        if isinstance(example, BadSample):
            self.bad.append(example)
            return
        try:
            picture = checked(example, decode=decode)
        except SampleError as error:
            self.bad.append(BadSample(example.sample.origin, example.sample.key, str(error)))
            return
        self["fields"].update(list(example.sample.fields))
        self["image_key"][example.image.field] += 1
        if picture is None:
            array = example.image.value
            self["formats"][f"{array.dtype}{list(array.shape)}"] += 1
        else:
            self["formats"][picture.format] += 1
            self.ranges.setdefault("width", Counter())[picture.width] += 1
            self.ranges.setdefault("height", Counter())[picture.height] += 1
        self["target_key"][example.target.key] += 1
        if isinstance(example.schema.target_kind, Label):
            self["labels"][example.target.value] += 1
        if isinstance(example.schema.target_kind, Caption):
            self.ranges.setdefault("caption_characters", Counter()).update(map(len, example.target.value))
        notice = example.sample.notice
        if isinstance(notice, Remark) and notice.text.startswith(example.sample.origin):
            self.bad_shards[notice.text] = None
        if picture is not None and picture.doubt and not self.doubts:
            self.doubts[picture.doubt.at(f"{example.sample.origin}: sample {example.sample.key!r}")] = None


def _census_of(dataset: Dataset, ids: Ids, *, decode: bool) -> tuple[_Census, int]:
    census = _Census()
    try:
        for example in dataset.read(ids):
            census.add(example, decode=decode)
    except ShardError as error:
        census.bad_shards[str(error)] = None
    return census, len(ids)


def _examine(dataset: Dataset, *, verify: bool) -> _Census:
    """Look at a few hundred samples or, to `verify`, decode all."""
    total = _Census()
    work = chunks(0, len(dataset), _CHUNK) if verify else np.array_split(spread(dataset.cheap_samples, _EXAMINED), 8)
    processes = min(cores(), math.ceil(len(dataset) / _CHUNK)) if verify else 1
    with progress("Examining", len(dataset) if verify else _EXAMINED, "sample") as bar:
        for census, count in map_processes(partial(_census_of, dataset, decode=verify), work, processes):
            total.merge(census)
            bar.update(count)
    return total


def identical_images(datasets: Mapping[str, Dataset]) -> list[str]:
    """Name each image of a later split that an earlier one has too."""
    hashes = {split: _hashes(dataset) for split, dataset in datasets.items()} if len(datasets) > 1 else {}
    findings = []
    for earlier, later in combinations(hashes, 2):
        distinct, first_ids = np.unique(hashes[earlier], return_index=True)
        ids = np.flatnonzero(np.isin(hashes[later], distinct) & (hashes[later] != NO_HASH))
        twins = first_ids[np.searchsorted(distinct, hashes[later][ids])]
        pairs = zip(_keys(datasets[later], ids), _keys(datasets[earlier], twins), strict=True)
        findings += [f"{later} {key!r} is {earlier} {twin!r}" for key, twin in pairs]
    return findings


def _hash_of_image(column: SourceColumn, record: Record) -> int | None:
    cell = column.find(record)
    if cell is None:
        return None
    return xxhash.xxh3_64_intdigest(cell.value if isinstance(cell.value, bytes) else cell.value.tobytes()) >> 1


def _hashes(dataset: Dataset) -> Ids:
    scans = ((part, part.scan("image hashes", part.schema.image, _hash_of_image)) for part in dataset.filled_parts)
    return np.concatenate([part.chosen_of(scan.hashes()) for part, scan in scans])


def _keys(dataset: Dataset, ids: Ids) -> list[str]:
    parts = dataset.where(np.isin(np.arange(len(dataset)), ids)).filled_parts
    keys: list[str] = []
    for part in parts:
        samples = part.source.read(part.source_ids(np.arange(len(part))), lambda field: 0)  # no field's bytes are read
        keys += [part.key_prefix + sample.key for sample in samples]
    key_of = dict(zip(np.unique(ids).tolist(), keys, strict=True))
    return [key_of[number] for number in ids.tolist()]
