"""Persistent worker processes that run ahead of the consumer, across the ends of epochs too.

They are torch's DataLoader workers. Pixels return through a ring of shared memory that is mapped once, since
fresh shared pages for every batch cost more than resizing does.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from wdsmodule.loading.batch import Batch
from wdsmodule.loading.makers import IndexedMaker, StreamMaker
from wdsmodule.loading.plans import Plan, Task
from wdsmodule.parallel import exit_with
from wdsmodule.sample import DataError
from wdsmodule.transforms.seeding import globals_preserved

SHARED_MEMORY = "/dev/shm"
_TASKS_PER_WORKER = 2
_PIPE_BYTES = 1 << 16  # smaller arrays travel through the pipe


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to shared memory here: where a queue does it, a failure ends in a hang or a bus error."""
    free = shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else None
    try:
        if free is None or tensor.nbytes <= free:
            return tensor.share_memory_()
    except RuntimeError:
        pass
    raise DataError(
        f"{SHARED_MEMORY} has {(free or 0) / 2**20:,.0f} MiB free, and passing batches between processes needs "
        f"{tensor.nbytes / 2**20:,.0f} MiB more. Enlarge it (docker run --shm-size=8g, or a memory-backed emptyDir "
        "in Kubernetes), or lower num_workers or the batch size. With num_workers=0 none is needed."
    )


class _Jobs(Dataset[Any]):
    def __init__(self, maker: IndexedMaker | StreamMaker, ring: torch.Tensor | None) -> None:
        self.maker, self.ring = maker, ring

    def __getitem__(self, job: tuple[int, Task]) -> Batch | DataError:
        slot, task = job
        try:
            batch = self.maker(task, None if self.ring is None else self.ring[slot].numpy())
            if self.ring is not None and batch.is_pixels:
                batch.in_slot, batch.images = (slot, batch.images.shape), None
            elif isinstance(batch.images, torch.Tensor):
                batch.images = _shared(batch.images)
            elif isinstance(batch.images, np.ndarray) and batch.images.nbytes > _PIPE_BYTES:
                batch.images = _shared(torch.from_numpy(batch.images))
        except DataError as error:
            return error  # raised as it is, where torch would bury the message in a traceback
        return batch


class _Tasks:
    """The sampler: every task from `first` on, each with the slot that is free by the time it is handed out."""

    def __init__(self, plan: Plan, slots: int, first: Task) -> None:
        self.plan, self.slots, self.first = plan, slots, first

    def __iter__(self) -> Iterator[tuple[int, Task]]:
        task: Task | None = self.first
        for number in count():
            if task is None:
                return
            yield number % self.slots, task
            task = self.plan.following(task)


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    exit_with(os.getppid())


class Workers:
    def __init__(self, maker: IndexedMaker | StreamMaker, processes: int, slot_bytes: int, context: str | None) -> None:
        self._maker, self._processes, self._slot_bytes, self._context = maker, processes, slot_bytes, context
        self._ring: torch.Tensor | None = None
        self._loader: DataLoader[Any] | None = None
        self._results: Any = None
        self._expected: Task | None = None

    def get(self, task: Task) -> Batch:
        """Return the batch for `task`. Its pixels are valid until the next call."""
        if not self._processes:
            if self._ring is None and self._slot_bytes:
                self._ring = torch.empty(self._slot_bytes, dtype=torch.uint8, device="cpu")
            with globals_preserved():
                return self._maker(task, None if self._ring is None else self._ring.numpy())
        if task != self._expected:
            self._restart(task)
        self._expected = None
        try:
            batch = next(self._results)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise DataError(
                f"A loading worker died: {error} The usual cause is the system running out of memory, or a full "
                f"{SHARED_MEMORY}. Lower num_workers, or set it to 0 to see an error in place."
            ) from error
        if isinstance(batch, DataError):
            raise batch
        self._expected = self._maker.plan.following(task)
        if batch.in_slot and self._ring is not None:
            slot, shape = batch.in_slot
            batch.images = self._ring[slot, : int(np.prod(shape))].numpy().reshape(shape)
        return batch

    def _restart(self, task: Task) -> None:
        if self._loader is None:
            slots = _TASKS_PER_WORKER * self._processes + 1  # those handed out, and the one being consumed
            if self._slot_bytes:
                self._ring = _shared(torch.empty(slots, self._slot_bytes, dtype=torch.uint8, device="cpu"))
            self._tasks = _Tasks(self._maker.plan, slots, task)
            self._loader = DataLoader(
                _Jobs(self._maker, self._ring),
                batch_size=None,
                sampler=self._tasks,
                num_workers=self._processes,
                collate_fn=_as_it_is,
                worker_init_fn=_start_worker,
                multiprocessing_context=self._context,
                generator=torch.Generator(),  # or it would draw from the user's
                prefetch_factor=_TASKS_PER_WORKER,
                persistent_workers=True,
            )
        self._tasks.first = task
        self._results = iter(self._loader)  # returns once every worker has finished its earlier tasks

    def close(self) -> None:
        if self._results is not None:
            self._results._shutdown_workers()  # dropping it would do, but a traceback may hold on to it
        self._maker.close()
        self._ring = self._loader = self._results = self._expected = None
