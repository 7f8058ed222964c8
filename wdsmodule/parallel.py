"""Long work on all cores, with a progress bar and without pauses for garbage collection."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from types import ModuleType
from typing import Any, TypeVar

from tqdm import tqdm

from wdsmodule.children import CannotBeSent, ChildDied, Children, Work
from wdsmodule.errors import DataError
from wdsmodule.forking import can_fork, lock_that_forks_wait_for

T = TypeVar("T")
R = TypeVar("R")

_JOBS_AHEAD = 2  # for each process or thread


class _Bar(tqdm):
    monitor_interval = 0  # a monitor thread would be alive when the workers fork


_Bar.set_lock(lock_that_forks_wait_for())  # the default lock is a named semaphore, which a killed run leaves behind


def progress(what: str, total: int, unit: str, *, shown: bool = True) -> tqdm:
    """Return a bar that shows only once the work has proved long."""
    interval_s = 0.2 if sys.stderr.isatty() else 10
    return _Bar(desc=what, total=total, unit=unit, delay=1, mininterval=interval_s, disable=not shown)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_processes(job: Callable[[T], R], items: Iterable[T], processes: int) -> Generator[R, None, None]:
    """Yield `job(item)` in order, holding only a few results at a time.

    Where processes cannot be forked, only a job that can be pickled gets several of them.
    """
    children = _helpers(job, processes)
    if children is None:
        yield from map(job, items)
        return
    turns: deque[int] = deque()
    try:
        for child, item in zip(cycle(range(processes)), items):
            children.send(child, item)
            turns.append(child)
            if len(turns) > _JOBS_AHEAD * processes:
                yield _result_of(children, turns.popleft())
        while turns:
            yield _result_of(children, turns.popleft())
    finally:
        children.close()


def _helpers(job: Callable[[Any], Any], processes: int) -> Children | None:
    """Start helper processes, if possible. They never run the user's script, so it needs no __main__ guard."""
    if processes <= 1 or multiprocessing.current_process().daemon:
        return None
    begin = partial(_answering, job)
    if can_fork():
        return Children(begin, processes, "fork")
    with suppress(CannotBeSent), _script_hidden():
        return Children(begin, processes, "spawn")
    return None


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Hide `__main__`, since a spawned process would first run that module's file."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _answering(job: Callable[[Any], Any], number: int) -> Work:
    def answer(item: Any) -> bytes:
        try:
            return pickle.dumps((job(item), None))
        except Exception as error:
            return pickle.dumps((None, sendable(error)))

    return answer


def sendable(error: Exception) -> Exception:
    """Return an error that can be pickled for the parent. An unexpected error gets its traceback as its message."""
    if isinstance(error, (DataError, OSError)):
        return error
    message = f"In a helper process of wdsmodule:\n{''.join(traceback.format_exception(error))}"
    with suppress(Exception):  # its class may be local to a function, or take other arguments
        return pickle.loads(pickle.dumps(type(error)(_Verbatim(message))))
    return RuntimeError(message)


class _Verbatim(str):
    """A message that keeps its line breaks even in a KeyError, which prints the repr of its message."""

    def __repr__(self) -> str:
        return str(self)


def _result_of(children: Children, child: int) -> Any:
    try:
        while (answer := children.receive(child, timeout_s=1)) is None:
            pass
    except ChildDied as death:
        raise DataError(f"A helper process {death}. Run this again.") from None
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return result


def map_threads(job: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yield `job(item)` in order from a pool of threads, for work that waits on a disk or a network."""
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(job, item))
            if len(running) > _JOBS_AHEAD * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
