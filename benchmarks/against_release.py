"""The cost of a change: the cheapest kinds of work, beside the last release."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsonargparse import auto_cli

from benchmarks.compare import OURS, RELEASED, Event, ours, print_results
from benchmarks.data import Data
from benchmarks.race import machine, race
from benchmarks.release import unpack_release
from wdsmodule.transforms.compiled import load_kernels


def against_release(jpegs: Path, *, samples: int = 1000, workers: int = 2, rounds: int = 7, seconds: float = 1) -> None:
    """Print the figures as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch. There are ten times as many arrays.
        workers: Of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
    """
    print(f"{machine()}; {samples:,} images, {workers} workers, {rounds} rounds.\n")
    load_kernels()
    with TemporaryDirectory(prefix="wdsmodule-release-") as scratch:
        data = Data(jpegs, Path(scratch), samples)
        joined = {"join": data.arrays(), "target_type": "value", "target_key": "arrays.npy"}
        works: list[tuple[Event, Path, str, dict[str, Any]]] = [
            (Event("Crop 176 and flip", (3, 176, 176), samples), data.shards(), "crop", {}),
            (Event("8 KB arrays", (4, 32, 32), 10 * samples), data.arrays(), "arrays", {}),
            (Event("Joined latents", (4, 32, 32), 10 * samples), data.arrays(), "arrays", joined),
        ]
        for event, path, work, arguments in works:
            build = partial(ours, path, work, samples // 8, workers, **arguments)
            release = data.made("release", unpack_release)
            event.loaders[OURS] = partial(build, cache_dir=data.scratch / "cache")
            event.loaders[RELEASED] = partial(build, release, cache_dir=data.scratch / "released-cache")
            event.comparisons.append((OURS, [RELEASED]))
            timing: dict[str, Any] = {"workers": workers, "rounds": rounds, "seconds": seconds}
            print_results(event, race(event.loaders, shape=event.shape, epoch=event.epoch, **timing))


if __name__ == "__main__":
    auto_cli(against_release)
