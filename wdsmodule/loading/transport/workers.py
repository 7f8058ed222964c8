"""Persistent worker processes that run ahead of the consumer, across the ends of epochs too.

They are the workers of one torch DataLoader iterator that never ends: its sampler is told where to go on.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset

from wdsmodule.errors import DataError
from wdsmodule.loading.batch import Batch
from wdsmodule.loading.building.builders import BatchBuilder
from wdsmodule.loading.transport.shared_memory import (
    SHARED_MEMORY,
    Parking,
    Slot,
    received,
    sent,
    sent_if_large,
    shared,
)
from wdsmodule.parallel import exit_with, garbage_collection_paused
from wdsmodule.sampling.schedule import Task
from wdsmodule.storage.open_files import allow_more_files
from wdsmodule.transforms.compiled import load_kernels

_TASKS_PER_WORKER = 2
_POLL_S = 0.1


@dataclass(frozen=True)
class _Job:
    slot: int
    task: Task | None  # None keeps the DataLoader going while there is nothing to do


def _slot_of(ring: torch.Tensor | None, job: _Job) -> Slot | None:
    return None if ring is None else ring[job.slot].numpy()


class _Jobs(Dataset[Any]):
    def __init__(self, builder: BatchBuilder, ring: torch.Tensor | None) -> None:
        self._builder = builder
        self._ring = ring

    def __getitem__(self, job: _Job) -> bytes | None:
        """The result is pickled here. The queue would do it in a thread, where a failure ends in a hang."""
        if job.task is None:
            return None
        try:
            if self._builder.uses_kernels:
                # A worker that was not forked reads them from the cache.
                load_kernels(self._builder.rendering.config.caching.cache_dir)
            return _pickled(self._batch(job.task, _slot_of(self._ring, job)))
        except Exception as error:
            return _pickled_error(error)

    def _batch(self, task: Task, slot: Slot | None) -> Batch:
        batch = self._builder.build(task, slot)
        parking = Parking(slot) if slot is not None and not batch.finishing else None
        for name, column in batch.columns.items():
            column = column if parking is None else parking.parked(column)
            holds_images = name in self._builder.rendering.image_columns or name == "image"
            batch.columns[name] = sent(column, slot) if holds_images else sent_if_large(column)
        batch.noise = sent(batch.noise, slot)
        return batch


def _pickled(batch: Batch) -> bytes:
    try:
        return bytes(ForkingPickler.dumps(batch))
    except Exception as error:
        raise DataError(
            f"A batch cannot be passed from its worker to the training process: {error!r}. Have your transforms "
            "return tensors, arrays and plain values, or set num_workers=0."
        ) from None


def _pickled_error(error: Exception) -> bytes:
    """Our own errors are raised as they are, where torch would bury the message in a traceback."""
    wrapped = ExceptionWrapper(where="in a loading worker")
    try:
        return pickle.dumps(error if isinstance(error, DataError) else wrapped)
    except Exception:  # its class is local to a function
        return pickle.dumps(RuntimeError(wrapped.exc_msg))


def _unpickled(result: bytes) -> Batch | Exception:
    try:
        value = pickle.loads(result)
        if isinstance(value, ExceptionWrapper):
            value.reraise()
    except Exception as error:
        return error
    return value


class _Sampler:
    """Gives out `upcoming` and the tasks that follow it, each with the slot that is free by then."""

    def __init__(self, builder: BatchBuilder, slots: int, first: Task) -> None:
        self._schedule = builder.schedule
        self._slots = slots
        self.upcoming: Task | None = first
        self.running: deque[_Job] = deque()

    def __iter__(self) -> Iterator[_Job]:
        for slot in cycle(range(self._slots)):
            job = _Job(slot, self.upcoming)
            if job.task is not None:
                self.upcoming = self._schedule.following(job.task)
            self.running.append(job)
            yield job


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked process cannot free
    gc.enable()
    allow_more_files()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)  # the workers have the cores to themselves already
    exit_with(os.getppid())


def cpu_as_default_device() -> AbstractContextManager[Any]:
    """Undo `torch.set_default_device` for loading. The context slows every torch call, so it is not always entered."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _is_worker_death(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker")


def _is_timeout(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader timed out")


@contextmanager
def worker_deaths_explained() -> Iterator[None]:
    """Torch reports a death from a signal handler in the main thread, or else when it waits for a batch."""
    try:
        yield
    except RuntimeError as error:
        if not _is_worker_death(error):
            raise
        raise DataError(
            f"A loading worker died: {error} The usual cause is the system running out of memory, or a full "
            f"{SHARED_MEMORY}. Lower num_workers, or set it to 0 to see an error in place."
        ) from error


class Workers:
    """`start` and `close` belong to the consumer's thread, and the rest to the feeder's."""

    def __init__(self, builder: BatchBuilder, *, processes: int, slot_bytes: int, start_method: str | None) -> None:
        self._builder = builder
        self._processes = processes
        self._slot_bytes = slot_bytes
        self._start_method = start_method
        self._ring: torch.Tensor | None = None
        self._results: Any = None
        self._unwanted = 0  # running jobs that were given out before the last jump
        self._broken: Exception | None = None  # why no further result can be trusted to arrive

    def start(self, first: Task) -> None:
        slots = _TASKS_PER_WORKER * self._processes + 1  # those given out, and the one being finished
        if self._slot_bytes:
            self._ring = shared(torch.empty(slots, self._slot_bytes, dtype=torch.uint8, device="cpu"))
        self._sampler = _Sampler(self._builder, slots, first)
        with cpu_as_default_device(), garbage_collection_paused():
            loader = DataLoader(
                _Jobs(self._builder, self._ring),
                batch_size=None,
                sampler=self._sampler,
                num_workers=self._processes,
                collate_fn=_as_it_is,
                timeout=_POLL_S,
                worker_init_fn=_start_worker,
                multiprocessing_context=self._start_method,
                generator=torch.Generator(),  # or it would draw from the user's
                prefetch_factor=_TASKS_PER_WORKER,
            )
            self._results = iter(loader)

    def following(self, task: Task) -> Task | None:
        return self._builder.schedule.following(task)

    @property
    def has_tasks(self) -> bool:
        return self._sampler.upcoming is not None or any(job.task for job in self._sampler.running)

    def jump(self, task: Task) -> None:
        """Go on from `task`, and throw away what was begun before."""
        self._sampler.upcoming = task
        self._unwanted = len(self._sampler.running)

    def poll(self) -> Batch | None:
        """Return the next batch, or None if it takes longer. Its pixels are valid until the next call."""
        if self._broken is not None:
            raise self._broken
        try:
            pickled = next(self._results)
        except Exception as error:
            if _is_timeout(error):
                return None
            self._broken = error
            raise
        result = None if pickled is None else _unpickled(pickled)  # also if unwanted, to free what it shares
        job = self._sampler.running.popleft()
        if self._unwanted:
            self._unwanted -= 1
            return None
        if isinstance(result, Exception):
            raise result
        if result is not None:
            slot = _slot_of(self._ring, job)
            result.columns = {name: received(column, slot) for name, column in result.columns.items()}
            noise = received(result.noise, slot)
            result.noise = None if noise is None else np.asarray(noise)
        return result

    def close(self) -> None:
        if self._results is not None:
            self._results._shutdown_workers()  # dropping it would do, but a traceback may hold on to it
        self._ring = None
        self._results = None
