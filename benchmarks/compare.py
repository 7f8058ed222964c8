"""Images per CPU-second and per second, beside the hand-written loaders and the peers."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsonargparse import auto_cli

from benchmarks import peers, usual
from benchmarks.data import SHARDS, Data, tars
from benchmarks.race import Rates, machine, print_table, race, spread
from wdsmodule import ImageDataModule

OURS, BASELINE, FOLDER = "wdsmodule", "webdataset", "ImageFolder"
OURS_FOLDER, OURS_PACKED, OURS_CACHED = f"{OURS}, folders", f"{OURS}, packed to 256", f"{OURS}, cache_decoded"
PEERS = {"DALI (CPU)": peers.dali, "litData": peers.litdata, "TurboLoader": peers.turboloader}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "crop": {"recipe": "torchvision_v1", "train_crop_size": 176},
    "adm": {"recipe": "adm"},
    "small": {"recipe": "torchvision_v1", "image_size": 32},
}
Results = dict[str, list[Rates]]


@dataclass
class Event:
    title: str
    shape: tuple[int, ...]
    epoch: int
    loaders: dict[str, Callable[[], Iterable[Any]]]
    targets: list[tuple[str, list[str], float]] = field(default_factory=list)  # who, against the best of whom, how much


def ours(path: Path | str, work: str, batch_size: int, workers: int, **arguments: Any) -> Iterable[Any]:
    split = "val" if work == "val" else "train"
    arguments |= {f"{split}_dir": path, **ARGUMENTS.get(work, {})}
    dm = ImageDataModule(batch_size=batch_size, num_workers=workers, **arguments)
    return dm.val_dataloader() if split == "val" else dm.train_dataloader()


def events(data: Data, batch_size: int, workers: int, with_peers: bool) -> dict[str, Callable[[], Event]]:
    def us(path: Path, work: str, size: int = batch_size, **arguments: Any) -> Callable[[], Iterable[Any]]:
        return partial(ours, path, work, size, workers, cache_dir=data.scratch / "cache", **arguments)

    def pair(title: str, shape: tuple[int, ...], epoch: int, path: Path, work: str, goal: float, size: int) -> Event:
        baseline = partial(usual.baseline, tars(path), work, size, workers)
        return Event(title, shape, epoch, {BASELINE: baseline, OURS: us(path, work, size)}, [(OURS, [BASELINE], goal)])

    def field_of(title: str, side: int, work: str, rivals: list[str], lead: float) -> Event:
        event = pair(title, (3, side, side), data.samples, data.shards(), work, 2.2, batch_size)
        if with_peers:
            event.loaders |= {name: partial(PEERS[name], data, work, batch_size, workers) for name in rivals}
            event.targets.append((OURS, rivals, lead))
        event.loaders[FOLDER] = partial(usual.image_folder, data.folders(), work, batch_size, workers)
        event.loaders[OURS_FOLDER] = us(data.folders(), work)
        event.targets.append((OURS_FOLDER, [FOLDER], 2))
        return event

    def train() -> Event:
        event = field_of("Default train recipe", 176, "train", list(PEERS)[:2], 1.3)
        event.loaders[OURS_PACKED] = us(data.packed(), "train")
        event.targets.append((OURS_PACKED, [BASELINE], 3.5))
        return event

    def cached(event: Event, work: str) -> Event:
        event.loaders[OURS_CACHED] = us(data.shards(), work, cache_decoded=True)
        event.targets.append((OURS_CACHED, [BASELINE], 10))
        return event

    def adm() -> Event:
        event = pair("`adm` at 256", (3, 256, 256), data.samples, data.shards(), "adm", 0, batch_size)
        event.targets.clear()
        return cached(event, "adm")

    many, photos = 10 * data.samples, max(SHARDS, data.samples // 25)
    return {
        "crop": lambda: field_of("Crop 176 and flip", 176, "crop", list(PEERS), 1),
        "train": train,
        "val": lambda: cached(field_of("Default validation", 224, "val", list(PEERS)[:2], 1.2), "val"),
        "adm": adm,
        "pngs": lambda: pair("32-pixel PNGs", (3, 32, 32), many, data.pngs(), "small", 2, batch_size),
        "arrays": lambda: pair("8 KB arrays", (4, 32, 32), many, data.arrays(), "arrays", 2, batch_size),
        "photos": lambda: pair("12-megapixel photos", (3, 176, 176), photos, data.photos(), "crop", 3, SHARDS // 2),
    }


def _medians(results: Results, measure: str) -> dict[str, float]:
    return {name: statistics.median(rates[measure] for rates in rounds) for name, rounds in results.items()}


def _verdicts(event: Event, results: Results) -> Iterator[list[str]]:
    for name, rivals, goal in event.targets:
        rival = max(rivals, key=_medians(results, "images_per_cpu_s").__getitem__)
        ratios = [
            [mine[measure] / theirs[measure] for mine, theirs in zip(results[name], results[rival], strict=True)]
            for measure in ("images_per_cpu_s", "images_per_s")
        ]
        met = all(statistics.median(values) >= goal for values in ratios)
        yield [event.title, name, rival, *map(spread, ratios), f"{goal:g}, " + ("met" if met else "**missed**")]


def _chart(finished: list[tuple[Event, Results]], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [(event, results) for event, results in finished if FOLDER in results]
    figure = Figure((3.6 * len(shown), 2.6), dpi=110, layout="constrained")
    for axes, (event, results) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        medians = _medians(results, "images_per_cpu_s")
        names = sorted((name for name in medians if not name.startswith(f"{OURS},")), key=medians.__getitem__)
        colours = ["#1f6fb2" if name == OURS else "#b4b4b4" for name in names]
        axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt="%.0f", padding=3)
        axes.set(title=event.title, xlabel="images per CPU-second", xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


def compare(
    jpegs: Path,
    *,
    only: list[str] | None = None,
    samples: int = 2000,
    batch_size: int = 125,
    workers: int = 2,
    rounds: int = 7,
    seconds: float = 3.0,
    with_peers: bool = True,
    chart: Path | None = None,
) -> None:
    """Print the comparison as Markdown: medians over the rounds, with the least and greatest in brackets.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        only: Some of crop, train, val, adm, pngs, arrays and photos.
        samples: The images of an epoch.
        batch_size: Of every loader.
        workers: Processes or threads of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
        with_peers: Whether DALI, litData and TurboLoader take part.
        chart: Where to write a picture of the results.
    """
    finished = []
    with TemporaryDirectory(prefix="wdsmodule-compare-") as scratch:
        program = events(Data(jpegs, Path(scratch), samples), batch_size, workers, with_peers)
        for name in only or program:
            event = program[name]()
            print(f"Measuring: {event.title}", file=sys.stderr)
            results = race(
                event.loaders, shape=event.shape, epoch=event.epoch, workers=workers, rounds=rounds, seconds=seconds
            )
            finished.append((event, results))
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers, {rounds} rounds.\n")
    verdicts = [row for event, results in finished for row in _verdicts(event, results)]
    print_table([["Work", "Loader", "Against", "Ratio per CPU-second", "Ratio per second", "Target"], *verdicts])
    figures = [
        [event.title, name, *(spread((rates[m] for rates in rounds), ",.0f") for m in sorted(rounds[0]))]
        for event, results in finished
        for name, rounds in results.items()
    ]
    print_table([["Work", "Loader", "Images per CPU-second", "Images per second"], *figures])
    if chart:
        _chart(finished, chart)


if __name__ == "__main__":
    auto_cli(compare)
