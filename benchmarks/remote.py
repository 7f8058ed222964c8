"""First epochs over loopback HTTP with a delay on every request, beside the same epochs from disk."""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet
from jsonargparse import auto_cli
from PIL import Image
from webdataset import TarWriter

from benchmarks.compare import ours
from benchmarks.data import Data, jpegs_in, tars
from benchmarks.peers import webdataset
from benchmarks.race import apart, machine, print_table, spread
from wdsmodule import GenericDataModule, pack

_SHARDS = 16
_SOURCES = ("web", "curated")
_SCRAPED_SHARDS = 80  # of each source
_DELAY_S = 0.05


class _Slow(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_head(self) -> Any:
        time.sleep(_DELAY_S)
        return super().send_head()

    def copyfile(self, source: Any, outputfile: Any) -> None:
        self.connection.sendfile(source)  # the server shares the loader's cores

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def _served(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Slow, directory=str(folder))) as server:
        serving = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        serving.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        serving.kill()


def _first_epoch(build: Callable[[], Iterable[Any]]) -> float:
    start = time.perf_counter()
    return sum(len(batch[0]) for batch in build()) / (time.perf_counter() - start)


def _after_setup(build: Callable[[], Iterable[Any]]) -> float:
    loader = build()
    return _first_epoch(lambda: loader)


def _write_scraped(folder: Path, jpegs: Sequence[Path], samples: int, shards: int) -> None:
    """Write shards, tables and counts as img2dataset does."""
    folder.mkdir(parents=True)
    photos, rng = [(path.read_bytes(), Image.open(path).size) for path in jpegs], random.Random(folder.name)
    for shard in range(shards):
        rows = []
        with TarWriter(str(folder / f"{shard:05d}.tar")) as writer:
            for number in range(max(1, samples // shards)):
                photo, (width, height) = rng.choice(photos)
                rows.append(
                    {"key": f"{shard:05d}{number:04d}", "width": width, "height": height, "score": rng.random()}
                )
                writer.write({"__key__": rows[-1]["key"], "jpg": photo, "txt": "a photo", "json": rows[-1]})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard:05d}.parquet")
        (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"successes": len(rows)}))


def _mixture(root: object, batch_size: int, workers: int, **cache: Any) -> Iterable[Any]:
    choice = {"train_weights": [1, 1], "train_filter": "score >= 0.2", "recipe": "aspect_buckets", "image_size": 256}
    paths: Any = [f"{root}/{name}/" for name in _SOURCES]
    options = {"target_type": "t2i", "batch_size": batch_size, "num_workers": workers, **choice, **cache}
    return GenericDataModule(paths, **options).train_dataloader()


def _print_rates(title: str, root: Path, rounds: int, jobs: Callable[[str], dict[str, Callable[[], float]]]) -> None:
    found: dict[str, list[float]] = {}
    with TemporaryDirectory(dir=root) as caches:
        apart(next(iter(jobs(caches).values())))  # compiles the kernels
    for _ in range(rounds):
        with TemporaryDirectory(dir=root) as caches:
            for name, job in jobs(caches).items():
                found.setdefault(name, []).append(apart(job))
    local = next(iter(found.values()))
    rows = [
        [name, spread(rates, ",.0f"), spread(rate / other for rate, other in zip(rates, local, strict=True))]
        for name, rates in found.items()
    ]
    print_table([[title, "Images per second", "Ratio to disk"], *rows])


def remote(jpegs: Path, *, samples: int = 8000, batch_size: int = 125, workers: int = 2, rounds: int = 5) -> None:
    """Print images per second of the default train recipe, and of a filtered mixture in buckets.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch. The mixture has as many in each of its two sources.
        batch_size: Of every loader. The mixture's is a quarter of it.
        workers: Of every loader.
        rounds: Measurements of each, every one with an empty cache.
    """
    print(f"{machine()}; {samples:,} images in {_SHARDS} shards, {workers} workers, {rounds} rounds.\n")
    with TemporaryDirectory(prefix="wdsmodule-remote-") as scratch, _served(root := Path(scratch)) as address:
        os.environ.setdefault("NUMBA_CACHE_DIR", str(root / "kernels"))
        pack(Data(jpegs, root, samples).shards(), root / "served", shard_size=samples // _SHARDS, cache_dir=root)
        urls = [f"{address}/served/{Path(path).name}" for path in tars(root / "served")]
        pattern = f"{address}/served/shard-{{000000..{len(urls) - 1:06d}}}.tar"
        settings = "train", batch_size, workers

        def plain(caches: str) -> dict[str, Callable[[], float]]:
            builds = {
                "wdsmodule from disk": partial(ours, root / "served", *settings, cache_dir=f"{caches}/disk"),
                "wdsmodule over HTTP": partial(ours, pattern, *settings, cache_dir=f"{caches}/http"),
                "webdataset over HTTP": partial(webdataset, urls, *settings),
            }
            return {name: partial(_first_epoch, build) for name, build in builds.items()}

        _print_rates("From making the loader", root, rounds, plain)
        for name in _SOURCES:
            _write_scraped(root / name, jpegs_in(jpegs), samples, _SCRAPED_SHARDS)
        tenth_gb = sum(path.stat().st_size for name in _SOURCES for path in (root / name).glob("*.tar")) / 10 / 2**30
        mixture = partial(_mixture, batch_size=max(1, batch_size // 4), workers=workers)

        def mixed(caches: str) -> dict[str, Callable[[], float]]:
            builds = {
                "From disk": partial(mixture, root, cache_dir=f"{caches}/disk"),
                "Over HTTP, cached to a tenth": partial(
                    mixture, address, cache_dir=f"{caches}/http", cache_gb=tenth_gb
                ),
            }
            return {name: partial(_after_setup, build) for name, build in builds.items()}

        _print_rates("A filtered mixture in buckets, after setup", root, rounds, mixed)


if __name__ == "__main__":
    auto_cli(remote)
