"""Images per CPU-second and the time of a warm start, beside other loaders and the last release.

The working tree and the release are driven through public names only, since their internal ones differ.
"""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jsonargparse import auto_cli

from benchmarks import peers
from benchmarks.data import SHARDS, Data, tars
from benchmarks.jobs import JOBS
from benchmarks.race import Rates, apart, machine, print_table, race, spread
from benchmarks.release import RELEASE, released_datamodule, unpack_release
from wdsmodule import Column, ImageDataModule

OURS, BASELINE, FOLDER = "wdsmodule", "webdataset", "ImageFolder"
OURS_FOLDER, OURS_PACKED, OURS_CACHED = f"{OURS}, folders", f"{OURS}, packed to 256", f"{OURS}, cache_decoded"
STOCK, WITH_OPENCV = "a stock DataLoader", "Albumentations and OpenCV in a stock DataLoader"
RELEASED = f"release {RELEASE}"
WARM_START = "start"
RELEASE_EVENTS = ("crop", "arrays", "joined", WARM_START)
EVENTS = (
    "crop",
    "train",
    "val",
    "adm",
    "pngs",
    "arrays",
    "joined",
    "photos",
    "v1",
    "v2",
    "centre",
    "albumentations",
    "boxes",
    *JOBS,
    WARM_START,
)
PEERS = {
    "DALI (CPU)": peers.dali,
    "litData": peers.litdata,
    "Mosaic streaming": peers.mosaic,
    "Energon": peers.energon,
    "TurboLoader": peers.turboloader,
}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "crop": {"recipe": "torchvision_v1", "train_crop_size": 176},
    "adm": {"recipe": "adm"},
    "small": {"recipe": "torchvision_v1", "image_size": 32},
}
_START_BATCH_SIZE = 4  # so that decoding the first batch hides little of the start
Results = dict[str, list[Rates]]


@dataclass
class Event:
    title: str
    shape: tuple[int, ...]
    epoch: int
    loaders: dict[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)
    comparisons: list[tuple[str, list[str]]] = field(default_factory=list)  # who, against the best of whom

    def against_release_only(self) -> Event:
        loaders = {name: self.loaders[name] for name in (OURS, RELEASED)}
        return Event(self.title, self.shape, self.epoch, loaders, [(OURS, [RELEASED])])


def ours(path: Any, work: str, batch_size: int, workers: int, release: Path | None = None, **arguments: Any) -> Any:
    kind = ImageDataModule if release is None else released_datamodule(release)
    split = "val" if work == "val" else "train"
    arguments |= {f"{split}_dir": path, **ARGUMENTS.get(work, {})}
    dm = kind(batch_size=batch_size, num_workers=workers, **arguments)
    return dm.val_dataloader() if split == "val" else dm.train_dataloader()


def load_a_batch(build: Callable[[], Any]) -> None:
    """Afterwards this process has imported the package and loaded its compiled kernels."""
    with closing(build()) as loader:
        next(iter(loader))


def _start_ms(build: Callable[[], Any], warm_up: Callable[[], Any]) -> float:
    """Time from the constructor to the first batch. `warm_up` reads other data, and takes the fixed costs."""
    torch.set_num_threads(1)
    load_a_batch(warm_up)
    gc.collect()  # or a collection of what the imports left might fall into the measurement
    start = time.perf_counter()
    with closing(build()) as loader:
        next(iter(loader))
        return 1e3 * (time.perf_counter() - start)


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

    def _trees(self, path: Path, work: str, batch_size: int | None = None, **arguments: Any) -> dict[str, Any]:
        """Return the same loader from the working tree and from the release."""
        loaders = {OURS: self._ours(path, work, batch_size, **arguments)}
        if self.with_release:
            release = self.data.made("release", unpack_release)
            loaders[RELEASED] = self._ours(path, work, batch_size, release=release, **arguments)
        return loaders

    def _with_trees(
        self, event: Event, path: Path, work: str, batch_size: int | None = None, **arguments: Any
    ) -> Event:
        event.loaders |= self._trees(path, work, batch_size, **arguments)
        if self.with_release:
            event.comparisons.append((OURS, [RELEASED]))
        return event

    def _of_shards(self, event: Event, path: Path, work: str, batch_size: int | None = None) -> Event:
        event.loaders[BASELINE] = partial(
            peers.webdataset, tars(path), work, batch_size or self.batch_size, self.workers
        )
        event.comparisons.append((OURS, [BASELINE]))
        return self._with_trees(event, path, work, batch_size)

    def _whole_field(self, title: str, side: int, work: str, rivals: list[str]) -> Event:
        data, settings = self.data, (work, self.batch_size, self.workers)
        event = self._of_shards(Event(title, (3, side, side), data.samples), data.shards(), work)
        if self.with_peers:
            event.loaders |= {name: partial(PEERS[name], data, *settings) for name in rivals}
            event.comparisons.append((OURS, rivals))
        event.loaders[FOLDER] = partial(peers.image_folder, data.folders(), *settings)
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
        event = self._whole_field("Default train recipe", 176, "train", list(PEERS)[:-1])
        event.loaders[OURS_PACKED] = self._ours(self.data.packed(), "train")
        event.comparisons.append((OURS_PACKED, [BASELINE]))
        return event

    def val(self) -> Event:
        return self._with_cached(self._whole_field("Default validation", 224, "val", list(PEERS)[:-1]), "val")

    def adm(self) -> Event:
        event = Event("`adm` at 256", (3, 256, 256), self.data.samples)
        return self._with_cached(self._of_shards(event, self.data.shards(), "adm"), "adm")

    def pngs(self) -> Event:
        return self._of_shards(Event("32-pixel PNGs", (3, 32, 32), 10 * self.data.samples), self.data.pngs(), "small")

    def arrays(self) -> Event:
        return self._of_shards(Event("8 KB arrays", (4, 32, 32), 10 * self.data.samples), self.data.arrays(), "arrays")

    def joined(self) -> Event:
        event = Event("Joined latents", (4, 32, 32), 10 * self.data.samples)
        arrays = self.data.arrays()
        return self._with_trees(event, arrays, "arrays", join=arrays, target_type="value", target_key="arrays.npy")

    def photos(self) -> Event:
        event = Event("12-megapixel photos", (3, 176, 176), max(SHARDS, self.data.samples // 25))
        return self._of_shards(event, self.data.photos(), "crop", batch_size=SHARDS // 2)

    def _of_user_pipeline(self, title: str, name: str) -> Event:
        event, folders = Event(title, (3, 224, 224), self.data.samples), self.data.folders()
        split = "val" if name == "centre" else "train"
        stock = WITH_OPENCV if name == "albumentations" else STOCK
        event.loaders[stock] = partial(peers.stock_with_user_pipeline, folders, name, self.batch_size, self.workers)
        transform: dict[str, Any] = {f"{split}_transform": peers.user_pipeline(name)}
        event.comparisons.append((OURS, [stock]))
        return self._with_trees(event, folders, split, **transform)

    def v1(self) -> Event:
        return self._of_user_pipeline("Your torchvision crop, flip and normalise", "v1")

    def v2(self) -> Event:
        return self._of_user_pipeline("The same with v2", "v2")

    def centre(self) -> Event:
        return self._of_user_pipeline("Your resize, centre crop and normalise", "centre")

    def albumentations(self) -> Event:
        return self._of_user_pipeline("Your Albumentations crop, flip and normalise", "albumentations")

    def boxes(self) -> Event:
        data, batch_size, without = self.data, 25, f"{OURS}, without boxes"
        event = Event("Detection through v2", (3, 384, 384), data.samples)
        event.comparisons = [(OURS, [STOCK]), (OURS, [without])]
        images: dict[str, Any] = {"image_root": data.folders(), "target_type": "none", "output": "dict"}
        boxes = Column("objects.bbox", "boxes", format="xywh", labels="objects.category_id")
        for name, columns, sanitizes in ((OURS, {"boxes": boxes}, True), (without, None, False)):
            transform = peers.detection_pipeline(sanitizes=sanitizes)
            event.loaders[name] = self._ours(
                data.coco(), "train", batch_size, train_transform=transform, columns=columns, **images
            )
        event.loaders[STOCK] = partial(peers.stock_with_boxes, data, batch_size, self.workers)
        return event

    def job(self, name: str) -> Event:
        job = JOBS[name]
        arguments = job.datamodule_arguments(self.data)
        path, batch_size = arguments.pop("train_dir"), arguments.pop("batch_size")
        event = Event(job.title, job.shape, self.data.count(job.photos), comparisons=[(OURS, [STOCK])])
        event.loaders[STOCK] = partial(job.stock_loader, self.data, self.workers)
        if job.in_albumentations:
            event.loaders[WITH_OPENCV] = partial(job.albumentations_loader, self.data, self.workers)
            event.comparisons.append((OURS, [WITH_OPENCV]))
        return self._with_trees(event, path, "train", batch_size, **arguments)

    def warm_starts(self, rounds: int) -> dict[str, dict[str, list[float]]]:
        """Return the milliseconds of each round, by data set and then by tree."""
        shards = self.data.samples // 4
        paths = {f"{shards:,} shards": self.data.shards(shards), "Class folders": self.data.folders()}
        warm_ups = self._trees(self.data.shards(), "crop", _START_BATCH_SIZE)
        results = {}
        for title, path in paths.items():
            builds = self._trees(path, "crop", _START_BATCH_SIZE)
            jobs = {tree: partial(_start_ms, builds[tree], warm_ups[tree]) for tree in builds}
            for job in jobs.values():
                apart(job)  # fills the cache
            turns = [{tree: apart(job) for tree, job in jobs.items()} for _ in range(rounds)]
            results[title] = {tree: [turn[tree] for turn in turns] for tree in jobs}
        return results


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
    if ratios:
        print_table([[event.title, "Against", "Ratio per CPU-second", "Ratio per second"], *ratios])
    print_table([[event.title, "Images per CPU-second", "Images per second"], *figures])


def _print_warm_starts(results: dict[str, dict[str, list[float]]]) -> None:
    rows = []
    for title, times_ms in results.items():
        row = {"Warm start": title} | {f"{tree}, ms": spread(times, ",.0f") for tree, times in times_ms.items()}
        if RELEASED in times_ms:
            rounds = zip(times_ms[OURS], times_ms[RELEASED], strict=True)
            row["Ratio of speeds"] = spread(released / current for current, released in rounds)
        rows.append(row)
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])


def _chart(finished: list[tuple[Event, Results]], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [(event, results) for event, results in finished if FOLDER in results]
    figure = Figure((3.8 * len(shown), 3), dpi=110, layout="constrained")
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
    release_only: bool = False,
    chart: Path | None = None,
) -> None:
    """Print the comparison as Markdown: medians over the rounds, with the least and greatest in brackets.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        only: Some of crop, train, val, adm, pngs, arrays, joined, photos, v1, v2, centre, albumentations, boxes and
            start, and of the jobs in jobs.py.
        samples: The images of an epoch.
        batch_size: Of every loader.
        workers: Processes or threads of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
        with_peers: Whether DALI, litData, Mosaic streaming, Energon and TurboLoader take part.
        with_release: Whether an earlier release takes part. It is read from the git history.
        release_only: Compare with the release alone, by default for crop, arrays, joined and start.
        chart: Where to write a picture of the results.
    """
    print(f"{machine()}; {samples:,} images, batches of {batch_size}, {workers} workers, {rounds} rounds.\n")
    finished = []
    with TemporaryDirectory(prefix="wdsmodule-compare-") as scratch:
        data = Data(jpegs, Path(scratch), samples)
        program = Program(data, batch_size, workers, with_peers, with_release or release_only)
        for name in only or (RELEASE_EVENTS if release_only else EVENTS):
            if name == WARM_START:
                _print_warm_starts(program.warm_starts(rounds))
                continue
            event = program.job(name) if name in JOBS else getattr(program, name)()
            if release_only:
                event = event.against_release_only()
            results = race(
                event.loaders, shape=event.shape, epoch=event.epoch, workers=workers, rounds=rounds, seconds=seconds
            )
            print_results(event, results)
            finished.append((event, results))
    if chart:
        _chart(finished, chart)


if __name__ == "__main__":
    auto_cli(compare)
