"""Images per CPU-second and per second, beside the hand-written loaders and the peers."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsonargparse import auto_cli

from benchmarks import peers, usual
from benchmarks.data import SHARDS, Data, tars
from benchmarks.race import Rates, machine, print_table, race, spread
from benchmarks.release import RELEASE, released_datamodule, unpack_release
from wdsmodule import ImageDataModule
from wdsmodule.transforms.compiled import load_kernels

OURS, BASELINE, FOLDER = "wdsmodule", "webdataset", "ImageFolder"
OURS_FOLDER, OURS_PACKED, OURS_CACHED = f"{OURS}, folders", f"{OURS}, packed to 256", f"{OURS}, cache_decoded"
RELEASED = f"release {RELEASE}"
EVENTS = ("crop", "train", "val", "adm", "pngs", "arrays", "photos", "v1", "v2", "centre", "albumentations")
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
    loaders: dict[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)
    comparisons: list[tuple[str, list[str]]] = field(default_factory=list)  # who, against the best of whom


def ours(
    path: Any, work: str, batch_size: int, workers: int, release: Path | None = None, **arguments: Any
) -> Iterable[Any]:
    kind = ImageDataModule if release is None else released_datamodule(release)
    split = "val" if work == "val" else "train"
    arguments |= {f"{split}_dir": path, **ARGUMENTS.get(work, {})}
    dm = kind(batch_size=batch_size, num_workers=workers, **arguments)
    return dm.val_dataloader() if split == "val" else dm.train_dataloader()


@dataclass
class Program:
    """The events, each made when its turn comes."""

    data: Data
    batch_size: int
    workers: int
    with_peers: bool
    with_release: bool

    def _ours(self, path: Path, work: str, batch_size: int | None = None, **arguments: Any) -> Callable[[], Any]:
        cache = self.data.scratch / ("released-cache" if "release" in arguments else "cache")
        return partial(ours, path, work, batch_size or self.batch_size, self.workers, cache_dir=cache, **arguments)

    def _of_shards(self, event: Event, path: Path, work: str, batch_size: int | None = None) -> Event:
        event.loaders[BASELINE] = partial(usual.baseline, tars(path), work, batch_size or self.batch_size, self.workers)
        event.loaders[OURS] = self._ours(path, work, batch_size)
        event.comparisons.append((OURS, [BASELINE]))
        if self.with_release:
            release = self.data.made("release", unpack_release)
            event.loaders[RELEASED] = self._ours(path, work, batch_size, release=release)
            event.comparisons.append((OURS, [RELEASED]))
        return event

    def _whole_field(self, title: str, side: int, work: str, rivals: list[str]) -> Event:
        data, settings = self.data, (work, self.batch_size, self.workers)
        event = self._of_shards(Event(title, (3, side, side), data.samples), data.shards(), work)
        if self.with_peers:
            event.loaders |= {name: partial(PEERS[name], data, *settings) for name in rivals}
            event.comparisons.append((OURS, rivals))
        event.loaders[FOLDER] = partial(usual.image_folder, data.folders(), *settings)
        event.loaders[OURS_FOLDER] = self._ours(data.folders(), work)
        event.comparisons.append((OURS_FOLDER, [FOLDER]))
        return event

    def _with_cached(self, event: Event, work: str) -> Event:
        event.loaders[OURS_CACHED] = self._ours(self.data.shards(), work, cache_decoded=True)
        event.comparisons.append((OURS_CACHED, [BASELINE]))
        return event

    def crop(self) -> Event:
        return self._whole_field("Crop 176 and flip", 176, "crop", list(PEERS))

    def train(self) -> Event:
        event = self._whole_field("Default train recipe", 176, "train", list(PEERS)[:2])
        event.loaders[OURS_PACKED] = self._ours(self.data.packed(), "train")
        event.comparisons.append((OURS_PACKED, [BASELINE]))
        return event

    def val(self) -> Event:
        return self._with_cached(self._whole_field("Default validation", 224, "val", list(PEERS)[:2]), "val")

    def adm(self) -> Event:
        event = Event("`adm` at 256", (3, 256, 256), self.data.samples)
        return self._with_cached(self._of_shards(event, self.data.shards(), "adm"), "adm")

    def pngs(self) -> Event:
        return self._of_shards(Event("32-pixel PNGs", (3, 32, 32), 10 * self.data.samples), self.data.pngs(), "small")

    def arrays(self) -> Event:
        return self._of_shards(Event("8 KB arrays", (4, 32, 32), 10 * self.data.samples), self.data.arrays(), "arrays")

    def photos(self) -> Event:
        event = Event("12-megapixel photos", (3, 176, 176), max(SHARDS, self.data.samples // 25))
        return self._of_shards(event, self.data.photos(), "crop", batch_size=SHARDS // 2)

    def _own(self, title: str, name: str) -> Event:
        event, folders = Event(title, (3, 224, 224), self.data.samples), self.data.folders()
        split = "val" if name == "centre" else "train"
        stock = "OpenCV in a stock DataLoader" if name == "albumentations" else "a stock DataLoader"
        event.loaders[stock] = partial(usual.stock_with_own, folders, name, self.batch_size, self.workers)
        transform: dict[str, Any] = {f"{split}_transform": usual.own_pipeline(name)}
        event.loaders[OURS] = self._ours(folders, split, **transform)
        event.comparisons.append((OURS, [stock]))
        return event

    def v1(self) -> Event:
        return self._own("Your torchvision crop, flip and normalise", "v1")

    def v2(self) -> Event:
        return self._own("The same with v2", "v2")

    def centre(self) -> Event:
        return self._own("Your resize, centre crop and normalise", "centre")

    def albumentations(self) -> Event:
        return self._own("Your Albumentations crop, flip and normalise", "albumentations")


def _medians(results: Results, measure: str) -> dict[str, float]:
    return {name: statistics.median(rates[measure] for rates in rounds) for name, rounds in results.items()}


def print_results(event: Event, results: Results) -> None:
    measures = ("images_per_cpu_s", "images_per_s")
    ratios = []
    for name, rivals in event.comparisons:
        rival = max(rivals, key=_medians(results, measures[0]).__getitem__)
        rounds = list(zip(results[name], results[rival], strict=True))
        ratios.append([name, rival, *(spread(mine[m] / theirs[m] for mine, theirs in rounds) for m in measures)])
    figures = [
        [name, *(spread((rates[m] for rates in rounds), ",.0f") for m in measures)] for name, rounds in results.items()
    ]
    print_table([[event.title, "Against", "Ratio per CPU-second", "Ratio per second"], *ratios])
    print_table([[event.title, "Images per CPU-second", "Images per second"], *figures])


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
    with_release: bool = True,
    chart: Path | None = None,
) -> None:
    """Print the comparison as Markdown: medians over the rounds, with the least and greatest in brackets.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        only: Some of crop, train, val, adm, pngs, arrays, photos, v1, v2, centre and albumentations.
        samples: The images of an epoch.
        batch_size: Of every loader.
        workers: Processes or threads of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
        with_peers: Whether DALI, litData and TurboLoader take part.
        with_release: Whether an earlier release takes part. It is read from the git history.
        chart: Where to write a picture of the results.
    """
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers, {rounds} rounds.\n")
    finished = []
    load_kernels()  # or each loader would compile them into its own cache
    with TemporaryDirectory(prefix="wdsmodule-compare-") as scratch:
        program = Program(Data(jpegs, Path(scratch), samples), batch_size, workers, with_peers, with_release)
        for name in only or EVENTS:
            event = getattr(program, name)()
            results = race(
                event.loaders, shape=event.shape, epoch=event.epoch, workers=workers, rounds=rounds, seconds=seconds
            )
            print_results(event, results)
            finished.append((event, results))
    if chart:
        _chart(finished, chart)


if __name__ == "__main__":
    auto_cli(compare)
