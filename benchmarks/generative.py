"""What joins, pairs and stored latents cost."""

from __future__ import annotations

import io
import tarfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from jsonargparse import auto_cli
from torch.utils.data import DataLoader, Dataset

from benchmarks.compare import Event, print_results
from benchmarks.data import SHARDS, Data, write_shards
from benchmarks.race import apart, machine, print_table, race
from wdsmodule import ImageDataModule

_LATENT, _EMBEDDING = (4, 32, 32), (77, 64)


def _loader(path: Path, cache: Path, batch_size: int, workers: int, **arguments: Any) -> Iterable[Any]:
    return ImageDataModule(path, None, batch_size, workers, cache_dir=cache, **arguments).train_dataloader()


def _write_captions(path: Path, rows: int) -> None:
    with open(path, "w") as table:
        table.write("key,long\n")
        table.writelines(f"{number:09d},a rewritten caption of picture {number}\n" for number in range(rows))


def _write_pairs(data: Data, folder: Path) -> None:
    folder.mkdir()
    for path in sorted(data.shards().glob("*.tar")):
        with tarfile.open(path) as plain, tarfile.open(folder / path.name, "w", format=tarfile.USTAR_FORMAT) as paired:
            for member in plain:
                for name in [
                    member.name,
                    *([member.name.replace(".jpg", ".cond.jpg")] if "jpg" in member.name else []),
                ]:
                    paired.addfile(member.replace(name=name), plain.extractfile(member))


def _npy(shape: tuple[int, ...]) -> bytes:
    np.save(buffer := io.BytesIO(), np.random.default_rng(0).standard_normal(shape).astype(np.float16))
    return buffer.getvalue()


def _write_arrays(folder: Path, shape: tuple[int, ...], samples: int) -> None:
    write_shards(folder / "shards", "npy", repeat(_npy(shape)), samples)
    (folder / "files").mkdir()
    content = _npy(shape)
    for number in range(samples):
        (folder / f"files/{number:09d}.npy").write_bytes(content)


class _ParallelFolders(Dataset[Any]):
    def __init__(self, *folders: Path) -> None:
        self.listings = [sorted(folder.iterdir()) for folder in folders]

    def __len__(self) -> int:
        return len(self.listings[0])

    def __getitem__(self, number: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(np.load(listing[number])) for listing in self.listings)


def _start_and_memory(build: Callable[[], Iterable[Any]]) -> tuple[float, float]:
    start = time.perf_counter()
    loader = build()
    seconds = time.perf_counter() - start
    sum(1 for _ in islice(loader, 40))
    return seconds, sum(worker.memory_full_info().uss for worker in psutil.Process().children()) / 1e6


def generative(
    jpegs: Path, *, samples: int = 1000, rows: int = 2_000_000, workers: int = 2, rounds: int = 5, seconds: float = 2.0
) -> None:
    """Print the figures as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch. There are ten times as many latents.
        rows: Of the joined table. Its start and memory are measured at a tenth of that too.
        workers: Of every loader.
        rounds: Measurements of each loader.
        seconds: The least length of one.
    """
    print(f"{machine()}; {samples:,} images, {workers} workers, {rounds} rounds.\n")
    timing: dict[str, Any] = {"workers": workers, "rounds": rounds, "seconds": seconds}
    with TemporaryDirectory(prefix="wdsmodule-generative-") as scratch:
        data, batch_size = Data(jpegs, Path(scratch), samples), samples // SHARDS // 2
        images = partial(
            _loader, cache=data.scratch / "cache", batch_size=batch_size, workers=workers, recipe="adm", output="dict"
        )
        joined, costs = None, []
        for count in (max(samples, rows // 10), rows):
            table = data.made(f"{count}.csv", partial(_write_captions, rows=count))
            joined = partial(images, data.shards(), join=table, target_type="t2i", target_key="long")
            apart(partial(_start_and_memory, joined))
            costs.append([f"{count:,}", *(f"{figure:.2f}" for figure in apart(partial(_start_and_memory, joined)))])
        print_table([["Joined rows", "Seconds of a warm start", "MB in the workers"], *costs])

        assert joined is not None
        pairs = partial(images, data.made("pairs", partial(_write_pairs, data)), paired_images={"control": "cond.jpg"})
        loaders = {"one image": partial(images, data.shards()), "with a join": joined, "with a pair": pairs}
        event = Event(
            "`adm` at 256", (3, 256, 256), samples, dict(loaders), [(n, ["one image"]) for n in list(loaders)[1:]]
        )
        print_results(event, race(event.loaders, shape=event.shape, epoch=samples, **timing))

        latents = data.made("latents", partial(_write_arrays, shape=_LATENT, samples=10 * samples))
        text = data.made("text", partial(_write_arrays, shape=_EMBEDDING, samples=10 * samples))
        arguments = {"join": text / "shards", "target_type": "value", "target_key": "shards.npy"}
        plain = _ParallelFolders(latents / "files", text / "files")
        event = Event(
            "Latents with embeddings", _LATENT, 10 * samples, {}, [("wdsmodule, joined", ["a plain Dataset"])]
        )
        event.loaders["wdsmodule, joined"] = partial(
            _loader, latents / "shards", data.scratch / "cache", 4 * batch_size, workers, **arguments
        )
        event.loaders["a plain Dataset"] = partial(
            DataLoader, plain, 4 * batch_size, shuffle=True, num_workers=workers, persistent_workers=True
        )
        print_results(event, race(event.loaders, shape=event.shape, epoch=event.epoch, **timing))


if __name__ == "__main__":
    auto_cli(generative)
