"""Long work on all cores, with a progress bar and without pauses for garbage collection."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from wdsmodule.errors import DataError

T = TypeVar("T")
R = TypeVar("R")

_job: Callable[[Any], Any]  # set in each pool process, so that it is not pickled with every item


class _Bar(tqdm):
    monitor_interval = 0  # a monitor thread would be alive when the workers fork


_Bar.set_lock(threading.RLock())  # the default lock is a named semaphore, which a killed run leaves behind


def progress(what: str, total: int, unit: str) -> tqdm:
    """Return a bar that shows only once the work has proved long."""
    return _Bar(desc=what, total=total, unit=unit, delay=1, mininterval=0.2 if sys.stderr.isatty() else 10)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_processes(job: Callable[[T], R], items: Iterable[T], processes: int) -> Generator[R, None, None]:
    """Yield `job(item)` in order, holding only a few results at a time."""
    if processes <= 1 or multiprocessing.current_process().daemon:
        yield from map(job, items)
        return
    # Forking spares the children the import of torch, and the user's script a __main__ guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(processes, context, initializer=_start_process, initargs=(job, os.getpid()))
    try:
        yield from _in_order(pool, _run_job, items, ahead=2 * processes)
    except BrokenProcessPool:
        raise DataError("A helper process was killed, most often for lack of memory. Run this again.") from None


def map_threads(job: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """The same for work that waits on a disk or a network."""
    yield from _in_order(ThreadPoolExecutor(threads), job, items, ahead=2 * threads)


def _in_order(pool: Executor, job: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(job, item))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process(job: Callable[[Any], Any], parent: int) -> None:
    global _job
    _job = job
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked process cannot free
    gc.enable()  # the parent may have paused it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with(parent)


def exit_with(parent: int) -> None:
    """End this process when `parent` is gone, whatever it is waiting for."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run_job(item: Any) -> Any:
    return _job(item)


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """With torch imported, one full collection takes half a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
