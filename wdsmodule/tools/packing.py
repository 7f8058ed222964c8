"""`wdsmodule pack`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from wdsmodule.dataset.catalog import Catalog, labels_of
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import class_labels, select, split_off
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import is_shard
from wdsmodule.formats.source import everything
from wdsmodule.formats.tar.manifest import UNFINISHED
from wdsmodule.formats.tar.writer import ShardSize, ShardWriter
from wdsmodule.hashing import Groups, Purpose, seed_of
from wdsmodule.ids import Ids, starts_of
from wdsmodule.loading.layout import choose_layout
from wdsmodule.parallel import cores, map_processes, map_threads, progress
from wdsmodule.sample import BadSample
from wdsmodule.storage.cache import digest_of
from wdsmodule.tools.encoding import Encoder
from wdsmodule.tools.opening import Split, TargetType, chunks, open_path, read_options

SAMPLES_PER_JOB = 32
_READERS = 4


def pack(
    src: str | Path,
    out: str | Path,
    *,
    shard_size: int | str = "256MB",
    pattern: str = "shard-%06d.tar",
    sorted: bool = False,
    seed: int = 0,
    image_field: str | None = None,
    target_field: str | None = None,
    classes: Sequence[str | int] | None = None,
    labels: Sequence[int] | None = None,
    max_per_class: int | None = None,
    val_split: float = 0.0,
    resize: int | None = None,
    center_crop: bool = False,
    filter: Literal["bicubic", "bilinear", "lanczos", "box", "nearest"] = "bicubic",
    format: Literal["jpg", "jpeg", "png", "webp"] | None = None,
    quality: int = 90,
    ignore_exif: bool = False,
    verify: bool = False,
    overwrite: bool = False,
    processes: int | None = None,
    target_type: TargetType | None = None,
    image_key: str | None = None,
    target_key: str | None = None,
    image_root: str | Path | None = None,
    split: Split = "train",
    max_pixels: int | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Write anything that a DataModule reads as WebDataset shards with a manifest.

    Args:
        src: A folder, table, pattern or URL.
        out: The directory to write to.
        shard_size: Samples per shard, such as 5000, or the most bytes, such as 500MB.
        pattern: The shards' names.
        sorted: Keep the source's order instead of shuffling.
        seed: Of the shuffle, the per-class choice and the validation split.
        image_field: The image's field, such as img.png. Images are converted to the format that it names.
        target_field: The label's or caption's field, such as cls.txt.
        classes: Pack only these, by name or label. They keep their labels.
        labels: New labels for those classes, in the same order.
        max_per_class: Pack this many readable samples of each class, or all of a smaller class.
        val_split: Write this share, stratified by class, to OUT/val, and the rest to OUT/train.
        resize: The short side to resize to.
        center_crop: Cut the resized image to a square.
        filter: The filter of the resize.
        format: Convert images to this. By default a resized JPEG, PNG or WebP stays what it is.
        quality: Of JPEG and WebP encoding.
        ignore_exif: Do not turn images by their EXIF orientation when they are encoded anew.
        verify: Decode every image. Without it, copied images are checked by their header and last bytes.
        overwrite: Replace an earlier pack in OUT.
        processes: By default, one per core.
        target_type: Labels, captions or neither. By default it is detected.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        image_root: The directory that a table's file names start from.
        split: The split to take, where SRC holds several.
        max_pixels: Larger images are skipped.
        cache_dir: Where indexes and downloads go.

    Returns:
        The numbers of `samples`, `shards` and `bytes`, the same for each of the `splits`, and the `skipped` inputs.
    """
    size, processes = ShardSize.parse(shard_size), processes or cores()
    options = read_options(cache_dir, image_key, target_key, image_root, max_pixels)
    encoder = Encoder(
        options.limits,
        image_field,
        target_field,
        {},
        resize,
        center_crop,
        filter,
        format,
        quality,
        not ignore_exif,
        verify,
    )
    if not 0 <= val_split < 1 or (max_per_class is not None and max_per_class < 1):
        raise ConfigError("--val-split is a share below 1, and --max-per-class is 1 or more. Correct the one you gave.")
    catalog, dataset = open_path(src, options, target_type, split)
    if (classes or labels or max_per_class) and catalog.options.target_type != "c2i":
        raise ConfigError(f"{dataset.origin} has no class labels to choose by. Drop that option, or set --target-key.")
    _refuse_overlap(dataset, out := Path(out))
    dataset, names, relabel = _chosen_classes(catalog, dataset, classes, labels)
    encoder, skipped = replace(encoder, relabel=relabel), list[dict[str, str]]()
    if max_per_class:
        dataset, skipped = _capped(
            dataset,
            max_per_class,
            seed,
            replace(encoder, resize=None, center_crop=False, format=None, image_field=None, verify=True),
            processes,
        )
    splits = (
        dict(zip(("train", "val"), split_off(dataset, val_split, seed), strict=True)) if val_split else {"": dataset}
    )

    revisions = [part.source.revision() for part in dataset.parts]
    job = digest_of(
        repr((encoder, size, pattern, sorted, seed, names, catalog.options.target_type, image_key, target_key)),
        revisions,
    )
    writers = {
        name: ShardWriter(out / name, pattern, size, digest_of(job, part.fingerprints)) for name, part in splits.items()
    }
    # Left beside the new one, an earlier pack with or without splits would be read in its place.
    others = [out] if val_split else [out / "train", out / "val"]
    stale = [ShardWriter(other, pattern, size, "removal") for other in others if _is_pack(other)]
    touched = [*stale, *writers.values()]
    replaced = [path for writer in touched for path in writer.in_the_way(overwrite=overwrite)]
    if replaced:
        _rehearse(dataset, encoder)
    for writer in touched:
        writer.begin(overwrite=overwrite)
    for writer in stale:
        writer.close()
    for name, writer in writers.items():
        order = None if sorted else seed_of(seed, Purpose.PACK)
        writer.write(_encoded(splits[name], writer.journal.done, order, encoder, processes, catalog))
        skipped += writer.journal.skipped
        if not writer.journal.shards:
            for unfinished in writers.values():
                if not unfinished.journal.shards:
                    unfinished.close()
            raise SampleError(f"No input is readable. The first: {BadSample(**skipped[0])}.")
        writer.finish(names, target_field if names else None)
    for writer in writers.values():
        writer.close()
    report = _totals([shard for writer in writers.values() for shard in writer.journal.shards])
    return {**report, "splits": {n: _totals(w.journal.shards) for n, w in writers.items() if n}, "skipped": skipped}


def _totals(shards: list[Any]) -> dict[str, Any]:
    return {
        "samples": sum(shard[1] for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard[2] for shard in shards),
    }


def _is_pack(directory: Path) -> bool:
    return directory.is_dir() and any(is_shard(name) or name == UNFINISHED for name in os.listdir(directory))


def _rehearse(dataset: Dataset, encoder: Encoder) -> None:
    """Meet options that cannot work before an earlier pack is gone."""
    for example in dataset.read(np.arange(min(len(dataset), SAMPLES_PER_JOB)), everything):
        if not isinstance(encoder.encode(0, example), BadSample):
            return


def _refuse_overlap(dataset: Dataset, out: Path) -> None:
    target = out.resolve()
    for source in (part.source for part in dataset.parts):
        inside_folder = source.backend == "folder" and target.is_relative_to(Path(source.origin).resolve())
        paths = [Path(file.location.url) for file in source.files if file.location.kind == "local"]
        inputs = {parent for path in paths for parent in (path.resolve().parent, path.parent.resolve())}
        if inside_folder or inputs & {target, target / "train", target / "val"}:
            raise ConfigError(f"{out} is where the input {source.origin} lies. Choose a directory apart from it.")


def _chosen_classes(
    catalog: Catalog, dataset: Dataset, classes: Sequence[str | int] | None, labels: Sequence[int] | None
) -> tuple[Dataset, Sequence[str] | None, dict[int, int]]:
    """Return the subset, the class list for its manifest, and the labels that change."""
    known = catalog.class_list if catalog.options.target_type == "c2i" else None
    if labels and (len(labels) != len(classes or ()) or min(labels) < 0 or len(set(labels)) < len(labels)):
        raise ConfigError(f"--labels {list(labels)} does not fit --classes. Give each class its own label, 0 or more.")
    if known is None or not classes:
        return dataset, known.names if known else None, {}
    chosen = class_labels(classes, known.names, known.count)
    subset = select(dataset, chosen, [])
    if not labels:
        return subset, known.names, {}
    named = {new: known.names[old] for old, new in zip(chosen, labels, strict=True)} if known.names else {}
    names = [named.get(label, f"unused-{label}") for label in range(max(labels) + 1)] if named else None
    return subset, names, dict(zip(chosen, labels, strict=True))


def _capped(
    dataset: Dataset, most: int, seed: int, checker: Encoder, processes: int
) -> tuple[Dataset, list[dict[str, str]]]:
    """Take each class's samples in a seeded order until `most` have proved readable."""
    groups = Groups(np.concatenate([labels_of(part) for part in dataset.parts if len(part)]))

    def choose(group: int) -> tuple[list[int], list[BadSample]]:
        good, bad, size = list[int](), list[BadSample](), int(groups.sizes[group])
        order = groups.shuffled(np.full(size, group), np.arange(size), seed)
        while len(good) < most and len(ids := order[len(good) + len(bad) :][: min(SAMPLES_PER_JOB, most - len(good))]):
            for number, example in zip(ids.tolist(), dataset.read(ids), strict=True):
                result = checker.encode(number, example)
                bad.append(result) if isinstance(result, BadSample) else good.append(number)
        return good, bad

    keep, skipped = np.zeros(len(dataset), bool), list[dict[str, str]]()
    with progress("Choosing", len(groups.sizes), "class") as bar:
        for good, bad in map_processes(choose, range(len(groups.sizes)), min(processes, len(groups.sizes))):
            keep[good] = True
            skipped += map(asdict, bad)
            bar.update()
    if not keep.any():
        raise SampleError(f"{dataset.origin} has no readable sample with a label. Check it with `wdsmodule inspect`.")
    pieces = np.split(keep, starts_of([len(part) for part in dataset.parts])[1:-1])
    return Dataset([part.where(piece) for part, piece in zip(dataset.parts, pieces, strict=True)]), skipped


def _encoded(
    dataset: Dataset, start: int, seed: int | None, encoder: Encoder, processes: int, catalog: Catalog
) -> Iterator[list[bytes] | BadSample]:
    layout = choose_layout(dataset, None, 1, catalog.options.cache.bounded.limit)
    shuffle = None if seed is None else layout.shuffle(dataset, seed)

    def batches() -> Iterator[tuple[Ids, Ids]]:
        for places in chunks(start, len(dataset), 128 * SAMPLES_PER_JOB):
            ids = places if shuffle is None else shuffle.ids(places)
            for start_of_job in range(0, len(ids), SAMPLES_PER_JOB):
                job = slice(start_of_job, start_of_job + SAMPLES_PER_JOB)
                yield places[job], ids[job]

    def encode(batch: tuple[Ids, Ids]) -> list[list[bytes] | BadSample]:
        return list(map(encoder.encode, batch[0].tolist(), dataset.read(batch[1], everything)))

    # A plain copy costs less than sending its bytes from another process.
    results = (
        map_processes(encode, batches(), processes)
        if encoder.decodes
        else map_threads(encode, batches(), min(processes - 1, _READERS) or 1)
    )
    with progress("Packing", len(dataset) - start, "sample") as bar:
        for sample in chain.from_iterable(results):
            bar.update()
            yield sample
