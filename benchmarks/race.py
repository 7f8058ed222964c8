"""Loaders measured in turns, each in a process of its own, so that a machine's moods reach all of them alike."""

from __future__ import annotations

import multiprocessing
import os
import platform
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from wdsmodule.parallel import cores
from wdsmodule.tools.timing import batch_sizes, rates, tree_cpu_s

T = TypeVar("T")
Rates = dict[str, float]
_FORK = multiprocessing.get_context("fork")


def _wait_until_idle() -> None:
    for _ in range(100):
        before = tree_cpu_s()
        time.sleep(0.2)
        if tree_cpu_s() - before < 0.04:
            return


def _checked(loader: Iterable[Any], shape: Sequence[int]) -> Iterator[int]:
    first = next(iter(loader))
    images = first["image"] if isinstance(first, dict) else first[0]
    images = images[0] if isinstance(images, list) else images  # of several views
    if tuple(images.shape[1:]) != tuple(shape) or (len(shape) == 3 == shape[0] and images.dtype != torch.float32):
        raise ValueError(f"The loader gives {images.dtype} {tuple(images.shape)}, not float32 images of {shape}.")
    return batch_sizes(loader)


def _serve(
    pipe: Connection, build: Callable[[], Iterable[Any]], shape: Sequence[int], epoch: int, ahead: int, seconds: float
) -> None:
    os.setpgid(0, 0)
    os.dup2(2, 1)  # the table alone goes to standard output
    torch.set_num_threads(1)
    sizes = _checked(build(), shape)
    result = rates(sizes, images=2 * epoch)  # fills caches
    while True:
        _wait_until_idle()
        pipe.send(result)
        pipe.recv()
        sum(islice(sizes, ahead))  # what it prepared while the others ran does not count
        result = rates(sizes, images=epoch, seconds=seconds)


def race(
    loaders: Mapping[str, Callable[[], Iterable[Any]]],
    *,
    shape: Sequence[int],
    epoch: int,
    workers: int,
    rounds: int,
    seconds: float,
) -> dict[str, list[Rates]]:
    """Return each loader's rates in each round. A measurement covers at least an epoch, and so an epoch's end."""
    pipes, processes = {}, []
    try:
        for name, build in loaders.items():
            pipes[name], theirs = _FORK.Pipe()
            processes.append(_FORK.Process(target=_serve, args=(theirs, build, shape, epoch, 3 * workers, seconds)))
            processes[-1].start()
            theirs.close()
            _answer(name, pipes[name], processes[-1])
        results: dict[str, list[Rates]] = {name: [] for name in loaders}
        turns = list(zip(loaders, processes, strict=True))
        for number in range(rounds):
            for name, process in turns[:: -1 if number % 2 else 1]:
                pipes[name].send(None)
                results[name].append(_answer(name, pipes[name], process))
        return results
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.join()


def _answer(name: str, pipe: Connection, process: Any) -> Any:
    while not pipe.poll(1) and process.is_alive():
        pass
    with suppress(EOFError):
        if pipe.poll():
            return pipe.recv()
    raise SystemExit(f"{name} failed; its error stands above.")


def apart(job: Callable[[], T]) -> T:
    """Run `job` in a new process, so that it inherits nothing from an earlier one."""
    mine, theirs = _FORK.Pipe()
    process = _FORK.Process(target=lambda: theirs.send(job()))
    process.start()
    result = _answer("A measurement", mine, process)
    process.join()
    return result


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """
    >>> spread([2.0, 1.0, 4.0], ".1f")
    '2.0 (1.0 to 4.0)'
    """
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    print("\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""]), flush=True)


def machine() -> str:
    model = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{cores()} cores of {model}, Python {platform.python_version()}, torch {torch.__version__}"
