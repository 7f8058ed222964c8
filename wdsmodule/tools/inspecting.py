"""`wdsmodule inspect`."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.catalog import Catalog, labels_of
from wdsmodule.dataset.dataset import Dataset, Example, Part
from wdsmodule.dataset.fields import Fields
from wdsmodule.errors import ConfigError, DataWarning, SampleError, ShardError
from wdsmodule.formats.detection import Spec
from wdsmodule.formats.tar.source import ShardList, ShardSource
from wdsmodule.hashing import permute
from wdsmodule.ids import Ids
from wdsmodule.parallel import cores, map_processes, progress
from wdsmodule.sample import BadSample, Limits
from wdsmodule.storage.location import holds_secret, redact
from wdsmodule.tools.encoding import checked
from wdsmodule.tools.opening import Split, TargetType, chunks, detect_target_type, read_options, split_name, spread
from wdsmodule.tools.sheet import TILES, Tile, array_picture, batch_tiles, draw_sheet
from wdsmodule.tools.yaml_config import is_config, load_datamodule

_EXAMINED = 512
_CHUNK = 128


@dataclass
class Census:
    """What has been seen of the samples."""

    counts: dict[str, Counter[Any]] = field(default_factory=dict)
    bad: list[BadSample] = field(default_factory=list)

    def __getitem__(self, name: str) -> Counter[Any]:
        return self.counts.setdefault(name, Counter())

    def merge(self, other: Census) -> None:
        self.bad += other.bad
        for name, counts in other.counts.items():
            self[name].update(counts)

    def add(self, example: Example | BadSample, limits: Limits, *, decode: bool) -> None:
        if isinstance(example, BadSample):
            self.bad.append(example)
            return
        try:
            picture = checked(example, limits, decode=decode)
        except SampleError as error:
            self.bad.append(BadSample(example.sample.origin, example.sample.key, str(error)))
            return
        self["fields"].update(list(example.sample.fields))
        self["image_key"][example.field] += 1
        if picture is None:
            array = load_array(example.data, example.array_name or "", limits)
            self["formats"][f"{array.dtype}{list(array.shape)}"] += 1
        else:
            self["formats"][picture.format] += 1
            self["width"][picture.width] += 1
            self["height"][picture.height] += 1
        if isinstance(example.target, int):
            self["labels"][example.target] += 1
        elif example.target:
            self["caption_characters"].update(map(len, example.target))


def inspect(
    path: str | Path,
    *,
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
        path: A folder, table, pattern or URL, or a LightningCLI config.
        verify: Decode everything, and list each bad sample and shard.
        grid: Draw a contact sheet to this PNG file. For a config it shows a batch as the model gets it.
        overwrite: Replace an existing contact sheet.
        target_type: Labels, captions or neither. By default it is detected.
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
    dm = load_datamodule(path) if is_config(path) else None
    spec: Spec = path
    if dm is None:
        options = replace(read_options(cache_dir, image_key, target_key, image_root, max_pixels), on_bad_shard="warn")
        options = replace(options, target_type=target_type or detect_target_type(path, options, split))
        catalog = Catalog(options, [(path, split_name(split))])
    else:
        from wdsmodule.lightning.splits import Splits

        split = "val" if split == "train" and dm.train_dir is None else split
        if (named := getattr(dm, f"{split}_dir", None)) is None:
            raise ConfigError(f"{path} sets no {split}_dir. Choose another --split.")
        spec = (
            [entry for own in named.values() for entry in (own if isinstance(own, list) else [own])]
            if isinstance(named, dict)
            else named
        )
        dm.cache_dir, strictness, dm.on_bad_shard = cache_dir or dm.cache_dir, dm.on_bad_shard, "warn"
        catalog, dm.on_bad_shard = Splits(dm).catalog, strictness
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole samples are used", DataWarning)  # the report lists those shards
        report, dataset = _report(catalog, spec, split_name(split), verify=verify)
    if dm is None:
        given = {"image_key": image_key, "target_key": target_key, "image_root": image_root and str(image_root)}
        report["yaml"] = _yaml(path, split, catalog.options.target_type, given)
    if grid is not None and dm is None:
        draw_sheet(_stored_tiles(dataset, catalog), Path(grid))
    elif grid is not None and dm is not None:
        dm.num_workers = 0
        loader = getattr(dm, f"{split}_dataloader")()
        draw_sheet(batch_tiles(dm, next(iter(loader.values())) if isinstance(loader, dict) else loader), Path(grid))
        dm.teardown()
    return report


def _report(catalog: Catalog, spec: Spec, split: str | None, *, verify: bool) -> tuple[dict[str, Any], Dataset]:
    options, found = catalog.options, catalog.find(spec, split)
    whole = catalog.dataset(spec, split, count=verify)
    dataset = whole
    if dataset is None:  # remote shards without counts: the first has to stand for all
        first = next(item for item in found if isinstance(item, ShardList))
        source = catalog.open(replace(first, files=first.files[:1]), count=True)
        assert source is not None
        dataset = Dataset([Part(source, catalog.reader(source, split))])
    census, bad_shards = _examine(dataset, options.limits, verify=verify)
    sources = [part.source for part in dataset.parts]
    report: dict[str, Any] = {
        "backend": ", ".join(dict.fromkeys(source.backend for source in sources)),
        "shards": sum(len(item.files) for item in found),
        "samples": whole and len(whole),
        "examined": sum(census["formats"].values()) + len(census.bad),
        "fields": dict(census["fields"].most_common(32)),
        "image_key": ";".join(census["image_key"]),
        "target_type": options.target_type,
        "target_key": _target_key(dataset),
        "formats": dict(census["formats"].most_common(32)),
        **{name: _range(census[name]) for name in ("width", "height", "caption_characters") if census[name]},
    }
    if options.target_type == "c2i":
        labels = census["labels"]
        if not dataset.remote:
            values, counts = np.unique(
                np.concatenate([labels_of(p) for p in dataset.parts if len(p)]), return_counts=True
            )
            labels = Counter({v: c for v, c in zip(values.tolist(), counts.tolist(), strict=True) if v >= 0})
        names = catalog.class_list.names
        report["classes"] = catalog.class_list.count
        report["samples_per_class"] = _range(Counter(labels.values())) if labels else None
        report["class_counts"] = {_class_name(label, names): count for label, count in sorted(labels.items())}
    problems = [problem for source in sources if isinstance(source, ShardSource) for problem in source.problems]
    report["bad_shards"] = list(dict.fromkeys(problems + bad_shards))
    report["bad_samples"] = [asdict(sample) for sample in census.bad]
    return report, dataset


def _reachable(dataset: Dataset) -> int:
    """Return how many samples can be looked at cheaply: of shards that must be fetched, those of the first."""
    return int(dataset.block_sizes[dataset.block_sizes > 0][0]) if dataset.staged_shards else len(dataset)


def _examine(dataset: Dataset, limits: Limits, *, verify: bool) -> tuple[Census, list[str]]:
    def look(ids: Ids) -> tuple[Census, int, list[str]]:
        census, problems = Census(), []
        try:
            for example in dataset.read(ids):
                census.add(example, limits, decode=verify)
                if (
                    isinstance(example, Example)
                    and (note := example.sample.note)
                    and note.startswith(example.sample.origin)
                ):
                    problems.append(note)
        except ShardError as error:
            problems.append(str(error))
        return census, len(ids), list(dict.fromkeys(problems))

    total, problems = Census(), []
    work = chunks(0, len(dataset), _CHUNK) if verify else np.array_split(spread(_reachable(dataset), _EXAMINED), 8)
    with progress("Examining", len(dataset) if verify else _EXAMINED, "sample") as bar:
        for census, count, found in map_processes(look, work, cores() if verify else 1):
            total.merge(census)
            problems += found
            bar.update(count)
    return total, problems


def _range(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    return {"min": values[0], "median": values[int(np.searchsorted(running, running[-1] / 2))], "max": values[-1]}


def _class_name(label: int, names: Sequence[str] | None) -> str:
    return names[label] if names and label < len(names) else str(label)


def _target_key(dataset: Dataset) -> str | None:
    picker = dataset.parts[0].reader.picker
    if picker.options.target_type == "none":
        return None
    examples = (example for example in dataset.read(spread(_reachable(dataset), 8)) if isinstance(example, Example))
    keys = (picker.target_key(Fields(example.sample, picker.options.limits)) for example in examples)
    return ";".join(dict.fromkeys(key or "(folder)" for key in keys))


def _stored_tiles(dataset: Dataset, catalog: Catalog) -> list[Tile]:
    limits, reach = catalog.options.limits, _reachable(dataset)
    names = catalog.class_list.names if catalog.options.target_type == "c2i" else None
    tiles: list[Tile] = []
    for example in dataset.read(permute(np.arange(min(reach, 2 * TILES)), reach, 0)):
        if isinstance(example, Example) and len(tiles) < TILES:
            try:
                picture = checked(example, limits, decode=False)
                image = (
                    picture.pil()
                    if picture
                    else array_picture(load_array(example.data, example.array_name or "", limits))
                )
            except SampleError:
                continue
            image.thumbnail((256, 256))
            target = example.target
            text = (
                _class_name(target, names) if isinstance(target, int) else target[0] if target else example.sample.key
            )
            tiles.append((image, text))
    return tiles


def _yaml(path: str | Path, split: str, target_type: str, given: dict[str, Any]) -> str:
    import yaml

    text = os.fspath(path)
    arguments = {
        f"{'train' if split == 'all' else split}_dir": redact(text) if holds_secret(text) else text,
        "target_type": target_type,
        **{name: value for name, value in given.items() if value},
    }
    kind = "ImageDataModule" if target_type == "c2i" else "GenericDataModule"
    document = {"data": {"class_path": f"wdsmodule.{kind}", "init_args": arguments}}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
