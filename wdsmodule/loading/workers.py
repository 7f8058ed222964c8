"""Persistent worker processes that run ahead of the consumer, across the ends of epochs too."""

from __future__ import annotations

import os
import pickle
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from wdsmodule.children import CannotBeSent, ChildDied, Children, DiedStarting, Work
from wdsmodule.errors import ConfigError, DataError
from wdsmodule.forking import can_fork
from wdsmodule.loading.batch import Batch
from wdsmodule.loading.builders import BatchBuilder
from wdsmodule.loading.shared_memory import Parking, SharingPickler, Slot, received, sent, sent_if_large, shared
from wdsmodule.parallel import garbage_collection_paused, sendable
from wdsmodule.sampling.schedule import Task
from wdsmodule.seeding import seed_globals
from wdsmodule.storage.open_files import allow_more_files
from wdsmodule.transforms.compiled import kernels

_TASKS_PER_WORKER = 2
_POLL_S = 0.1


@dataclass(frozen=True)
class _Job:
    worker: int
    slot: int
    task: Task


def _slot_of(ring: torch.Tensor | None, job: _Job) -> Slot | None:
    return None if ring is None else ring[job.slot].numpy()


@dataclass(frozen=True)
class _Worker:
    builder: BatchBuilder
    ring: torch.Tensor | None
    workers: int

    def begin(self, number: int) -> Work:
        # Users' Datasets ask `get_worker_info`, which torch offers no public way to answer.
        about: dict[str, Any] = {"id": number, "num_workers": self.workers, "seed": number, "dataset": None}
        torch_worker._worker_info = torch_worker.WorkerInfo(**about)
        seed_globals(number)
        allow_more_files()
        kernels.cache_dir = self.builder.rendering.config.caching.cache_dir  # a spawned worker loads kernels from it
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizers' pool of threads would not survive the fork
        return self._answer

    def _answer(self, job: _Job) -> bytes:
        try:
            return _pickled(self._batch(job.task, _slot_of(self.ring, job)))
        except Exception as error:
            return pickle.dumps(sendable(error))

    def _batch(self, task: Task, slot: Slot | None) -> Batch:
        batch = self.builder.build(task, slot)
        parking = None if slot is None else Parking(slot, batch.slot_bytes)
        for name, column in batch.columns.items():
            column = column if parking is None or name in batch.finishing else parking.parked(column)
            holds_images = name == "image" or name in self.builder.rendering.image_columns or name in batch.finishing
            batch.columns[name] = sent(column, slot) if holds_images else sent_if_large(column)
        batch.noise = {name: sent(noise, slot) for name, noise in batch.noise.items()}
        return batch


def _pickled(batch: Batch) -> bytes:
    try:
        return bytes(SharingPickler.dumps(batch))
    except DataError:
        raise
    except Exception as error:
        raise DataError(
            f"A batch cannot be passed from its worker to the training process: {error!r}. Have your transforms "
            "return tensors, arrays and plain values, or set num_workers=0."
        ) from None


def _way_without_pickling() -> str:
    return "multiprocessing_context='fork'" if can_fork() else "num_workers=0"


def _failed_start(death: DiedStarting) -> DataError:
    return DataError(
        f"While it was starting, a loading worker {death}. Under spawn, as on macOS, and under forkserver, workers "
        "run your script again. It must be a file that defines its functions and classes at the top, and does its "
        f"""work under `if __name__ == "__main__":`. Or set {_way_without_pickling()}."""
    )


def cpu_as_default_device() -> AbstractContextManager[Any]:
    """Undo `torch.set_default_device` for loading. The context slows every torch call, so it is not always entered."""
    # In torch 2.7, `get_default_device` fails once the default has been set back to None.
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


class Workers:
    """The pool of worker processes. The consumer's thread makes and closes it; the feeder's thread does the rest."""

    def __init__(
        self, builder: BatchBuilder, first: Task, *, processes: int, slot_bytes: int, start_method: str
    ) -> None:
        self.following = builder.schedule.following
        self._processes = processes
        self._slots = _TASKS_PER_WORKER * processes + 1  # one for each running task, one for the batch being finished
        self._ring = None
        if slot_bytes:
            self._ring = shared(torch.empty(self._slots, slot_bytes, dtype=torch.uint8, device="cpu"))
        self._turns = count()
        self._upcoming: Task | None = first
        self._running: deque[_Job] = deque()
        self._unwanted = 0  # running jobs that were given out before the last jump
        try:
            with cpu_as_default_device(), garbage_collection_paused():
                self._children = Children(_Worker(builder, self._ring, processes).begin, processes, start_method)
        except DiedStarting as death:
            raise _failed_start(death) from None
        except CannotBeSent as error:
            raise ConfigError(
                f"Your code or data cannot be sent to the workers: {error}. Define functions and classes at the top "
                f"of a module, or set {_way_without_pickling()}."
            ) from error

    @property
    def has_tasks(self) -> bool:
        return self._upcoming is not None or bool(self._running)

    def jump(self, task: Task) -> None:
        """Go on from `task`, and throw away what was begun before."""
        self._upcoming = task
        self._unwanted = len(self._running)

    def _give_out_tasks(self) -> None:
        while self._upcoming is not None and len(self._running) < self._slots - 1:
            turn = next(self._turns)
            job = _Job(turn % self._processes, turn % self._slots, self._upcoming)
            self._running.append(job)
            self._children.send(job.worker, job)
            self._upcoming = self.following(job.task)

    def poll(self) -> Batch | None:
        """Return the next batch, or None if none is ready soon. Its pixels are valid until the next call."""
        self._give_out_tasks()
        try:
            pickled = self._children.receive(self._running[0].worker, _POLL_S)
        except DiedStarting as death:
            raise _failed_start(death) from None
        except ChildDied as death:
            raise DataError(
                f"A loading worker {death}. Lower num_workers, or set it to 0 to see an error in place."
            ) from None
        if pickled is None:
            return None
        job = self._running.popleft()
        self._give_out_tasks()
        result = pickle.loads(pickled)  # also if it is unwanted, to free what it shares
        if self._unwanted:
            self._unwanted -= 1
            return None
        if isinstance(result, Exception):
            raise result
        slot = _slot_of(self._ring, job)
        result.columns = {name: received(column, slot) for name, column in result.columns.items()}
        result.noise = {name: np.asarray(received(noise, slot)) for name, noise in result.noise.items()}
        return result

    def close(self) -> None:
        self._children.close()
        self._ring = None
