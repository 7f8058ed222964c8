"""The same JPEGs in each container: speed beside shards, and memory at two sizes."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from jsonargparse import auto_cli
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.compare import Event, ours, print_results
from benchmarks.data import CLASSES, SHARDS, Data
from benchmarks.race import apart, machine, print_table, race

SHARDS_NAME, LIBRARY = "shards", "`datasets` under a shuffled DataLoader"


def _write_tables(data: Data, kind: str, folder: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    images = [{"bytes": path.read_bytes(), "path": None} for path in data.jpegs]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(CLASSES))
    per_file = data.samples // SHARDS
    for number in range(SHARDS):
        own = {"image": list(islice(cycle(images), per_file)), "label": [n % CLASSES for n in range(per_file)]}
        table = datasets.Dataset.from_dict(own, features)
        if kind == "Arrow":
            table.save_to_disk(folder / "saved")
            (folder / "saved/data-00000-of-00001.arrow").rename(folder / f"data-{number:05d}.arrow")
        else:
            import pyarrow.parquet

            folder.mkdir(exist_ok=True)
            compression = "snappy" if kind == "Parquet, compressed" else "none"
            path = folder / f"part-{number:05d}.parquet"
            pyarrow.parquet.write_table(table.data.table, path, row_group_size=100, compression=compression)


def _write_zip(data: Data, method: int, path: Path) -> None:
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(data.folders().rglob("*.jpg")):
            archive.write(file, file.relative_to(data.folders()))


def _write_class_tars(data: Data, folder: Path) -> None:
    folder.mkdir()
    for number, class_folder in enumerate(sorted(data.folders().iterdir())):
        with tarfile.open(folder / f"n{number:02d}.tar", "w") as archive:
            for file in sorted(class_folder.iterdir()):
                archive.add(file, file.name)


def _paths(data: Data) -> dict[str, Path]:
    def write_tables(kind: str, folder: Path) -> None:
        apart(partial(_write_tables, data, kind, folder))  # or pyarrow's threads would be forked with each loader

    tables = ("Parquet", "Parquet, compressed", "Arrow")
    return {
        SHARDS_NAME: data.shards(),
        **{kind: data.made(kind, partial(write_tables, kind)) for kind in tables},
        "zip": data.made("stored.zip", partial(_write_zip, data, zipfile.ZIP_STORED)),
        "zip, deflated": data.made("deflated.zip", partial(_write_zip, data, zipfile.ZIP_DEFLATED)),
        "a tar per class": data.made("class-tars", partial(_write_class_tars, data)),
    }


def _transformed(rows: dict[str, Any]) -> dict[str, Any]:
    return {**rows, "image": [peers.TRANSFORMS["crop"](image.convert("RGB")) for image in rows["image"]]}


def _through_library(parquet: Path, batch_size: int, workers: int) -> Iterable[Any]:
    import datasets

    datasets.disable_progress_bars()
    files = sorted(map(str, parquet.glob("*.parquet")))
    table = datasets.Dataset.from_parquet(files, cache_dir=str(parquet.with_name("library-cache")))
    rows = table.with_transform(_transformed)
    return DataLoader(rows, batch_size, shuffle=True, num_workers=workers, persistent_workers=True)


def _private_mb(build: Callable[[], Iterable[Any]]) -> float:
    """Return the memory of their own that the workers have after an epoch."""
    loader = build()
    sum(1 for _ in loader)
    return sum(worker.memory_full_info().uss for worker in psutil.Process().children()) / 1e6


def containers(
    jpegs: Path, *, samples: int = 2000, batch_size: int = 50, workers: int = 2, rounds: int = 5, seconds: float = 3.0
) -> None:
    """Print the figures as Markdown, for a crop of 176 pixels from the third epoch on.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch. Memory is measured at a tenth of that too.
        batch_size: Of every loader.
        workers: Of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
    """
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers, {rounds} rounds.\n")
    with TemporaryDirectory(prefix="wdsmodule-containers-") as scratch:
        loaders: list[dict[str, Callable[[], Iterable[Any]]]] = []
        for count in (max(samples // 10, SHARDS * batch_size // 4, 2 * CLASSES), samples):
            (own := Path(scratch, str(len(loaders)))).mkdir()
            paths = _paths(Data(jpegs, own, count))
            settings = ("crop", batch_size, workers)
            loaders.append(
                {name: partial(ours, path, *settings, cache_dir=own / "cache") for name, path in paths.items()}
            )
        event = Event("Container", (3, 176, 176), samples, dict(loaders[1]))
        event.loaders[LIBRARY] = partial(_through_library, paths["Parquet"], batch_size, workers)
        event.comparisons = [(name, [SHARDS_NAME]) for name in paths if name != SHARDS_NAME] + [("Parquet", [LIBRARY])]
        results = race(event.loaders, shape=event.shape, epoch=samples, workers=workers, rounds=rounds, seconds=seconds)
        print_results(event, results)
        memory = [[name, *(f"{apart(partial(_private_mb, own[name])):.0f}" for own in loaders)] for name in paths]
    print_table([["Container", "MB in the workers at a tenth of the size", "MB at the whole size"], *memory])


if __name__ == "__main__":
    auto_cli(containers)
