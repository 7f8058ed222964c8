"""Finishes batches and moves them to the device ahead of the model.

Under DDP, Lightning waits for the GPU just before it asks for a batch, so anything that asking costs is added to
every step. With workers, a thread therefore does the work beforehand, and asking only hands a batch over.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsmodule.dataset.stream_progress import Spot
from wdsmodule.doubts import Notice
from wdsmodule.loading.batch import Batch, SampleRecord
from wdsmodule.loading.builders import BatchBuilder
from wdsmodule.loading.device import Destination
from wdsmodule.loading.workers import Workers, cpu_as_default_device
from wdsmodule.sample import BadSample
from wdsmodule.sampling.schedule import Task
from wdsmodule.seeding import globals_preserved

READY_BATCHES = 2
THREAD_NAME = "wdsmodule-feeder"
_STOP_PATIENCE_S = 5.0  # the thread may be waiting for a GPU that another rank has stalled


@dataclass(frozen=True)
class Delivery:
    """A finished batch, and what the loader has to know of it."""

    prepared: Any  # for `Destination.hand_over`; None if no sample was good
    size: int
    bad: list[BadSample]
    bad_ids: list[int]
    notices: set[Notice]
    records: list[SampleRecord]
    spots: list[Spot]

    @classmethod
    def of(cls, batch: Batch, destination: Destination) -> Delivery:
        prepared = destination.prepare(batch) if batch.size else None
        return cls(prepared, batch.size, batch.bad, batch.bad_ids, batch.notices, batch.records, batch.spots)


class InlineFeeder:
    """Without workers, a batch is made when it is asked for."""

    def __init__(self, builder: BatchBuilder, slot_bytes: int) -> None:
        self._builder = builder
        self._slot = np.empty(slot_bytes, np.uint8) if slot_bytes else None

    def get(self, task: Task, destination: Destination) -> Delivery:
        with globals_preserved(), cpu_as_default_device():
            batch = self._builder.build(task, self._slot)
        return Delivery.of(batch, destination)

    def close(self) -> None:
        self._builder.close()


class BackgroundFeeder:
    """Runs ahead through the tasks that follow the last one asked for, and starts over when asked for another."""

    def __init__(self, workers: Workers, first: Task, destination: Destination) -> None:
        self._workers = workers
        self._expected: tuple[Task | None, Destination] = first, destination
        # The thread has no reference to this object, so dropping it stops the thread and the workers.
        self._thread = _FeederThread(workers, destination)
        self._stop = weakref.finalize(self, _stop, self._thread, workers, os.getpid())
        self._thread.start()

    def get(self, task: Task, destination: Destination) -> Delivery:
        if (task, destination) != self._expected:
            self._thread.jump(task, destination)
        self._expected = None, destination  # after an interrupt in `take`, nobody knows whether the batch was taken
        delivery = self._thread.take()
        self._expected = self._workers.following(task), destination
        return delivery

    def close(self) -> None:
        self._stop()


Feeder = InlineFeeder | BackgroundFeeder


def _stop(thread: _FeederThread, workers: Workers, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy has neither the thread nor the workers
        thread.stop()
        workers.close()


class _FeederThread(threading.Thread):
    """Keeps up to READY_BATCHES deliveries waiting. An error waits in the place of the batch that it belongs to."""

    def __init__(self, workers: Workers, destination: Destination) -> None:
        super().__init__(name=THREAD_NAME, daemon=True)
        self._workers = workers
        self._destination = destination
        self._changed = threading.Condition()
        self._ready: deque[Delivery | BaseException] = deque()
        self._jump: tuple[Task, Destination] | None = None
        self._stopping = False

    def jump(self, task: Task, destination: Destination) -> None:
        with self._changed:
            self._ready.clear()
            self._jump = task, destination
            self._changed.notify_all()

    def take(self) -> Delivery:
        with self._changed:
            self._changed.wait_for(lambda: self._ready)
            result = self._ready.popleft()
            self._changed.notify_all()
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._ready.clear()
            self._changed.notify_all()
        if threading.current_thread() is not self:  # the garbage collector may run in any thread
            self.join(_STOP_PATIENCE_S)

    def run(self) -> None:
        while self._wait_for_work():
            self._offer(self._next_result())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._jump or self._can_work_ahead())
            if self._jump is not None:
                task, self._destination = self._jump
                self._jump = None
                self._workers.jump(task)
            return not self._stopping

    def _can_work_ahead(self) -> bool:
        return len(self._ready) < READY_BATCHES and self._workers.has_tasks

    def _next_result(self) -> Delivery | BaseException | None:
        try:
            batch = self._workers.poll()
            return None if batch is None else Delivery.of(batch, self._destination)
        except BaseException as error:
            return error

    def _offer(self, result: Delivery | BaseException | None) -> None:
        with self._changed:
            if result is not None and self._jump is None and not self._stopping:
                self._ready.append(result)
                self._changed.notify_all()
