"""A first epoch over loopback HTTP with a delay on every request, beside the same epoch from disk."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jsonargparse import auto_cli

from benchmarks.compare import ours
from benchmarks.data import Data, tars
from benchmarks.peers import webdataset
from benchmarks.race import apart, machine, print_table, spread
from wdsmodule import pack

_SHARDS = 16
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


def _first_epoch(build: Callable[[], Iterable[Any]]) -> float:
    start = time.perf_counter()
    return sum(len(batch[0]) for batch in build()) / (time.perf_counter() - start)


def remote(jpegs: Path, *, samples: int = 8000, batch_size: int = 125, workers: int = 2, rounds: int = 5) -> None:
    """Print images per second of the default train recipe, from making the loader to the epoch's end.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        samples: The images of an epoch.
        batch_size: Of every loader.
        workers: Of every loader.
        rounds: Measurements of each, every one with an empty cache.
    """
    found: dict[str, list[float]] = {}
    with TemporaryDirectory(prefix="wdsmodule-remote-") as scratch:
        root = Path(scratch)
        pack(Data(jpegs, root, samples).shards(), root / "served", shard_size=samples // _SHARDS, cache_dir=root)
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Slow, directory=str(root / "served"))) as server:
            serving = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
            serving.start()
        address = f"http://127.0.0.1:{server.server_port}"
        urls = [f"{address}/{Path(path).name}" for path in tars(root / "served")]
        pattern = f"{address}/shard-{{000000..{len(urls) - 1:06d}}}.tar"
        settings = "train", batch_size, workers
        for _ in range(rounds):
            # Each gets its own cache, or the second would be reading every image for the second time.
            with TemporaryDirectory(dir=root) as caches:
                for name, build in {
                    "wdsmodule from disk": partial(ours, root / "served", *settings, cache_dir=f"{caches}/disk"),
                    "wdsmodule over HTTP": partial(ours, pattern, *settings, cache_dir=f"{caches}/http"),
                    "webdataset over HTTP": partial(webdataset, urls, *settings),
                }.items():
                    found.setdefault(name, []).append(apart(partial(_first_epoch, build)))
        serving.kill()
    print(f"{machine()}; {samples:,} images in {len(urls)} shards, {workers} workers, {rounds} rounds.\n")
    local = next(iter(found.values()))
    rows = [
        [name, spread(rates, ",.0f"), spread(rate / other for rate, other in zip(rates, local, strict=True))]
        for name, rates in found.items()
    ]
    print_table([["First epoch", "Images per second", "Ratio to disk"], *rows])


if __name__ == "__main__":
    auto_cli(remote)
