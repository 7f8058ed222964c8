"""Downloads ahead of need. Nothing depends on it for correctness: a reader fetches what it does not find."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.formats.source import StagedBlock
from wdsmodule.sampling.schedule import Schedule, Task
from wdsmodule.storage.bounded import BoundedStore, Protected
from wdsmodule.storage.sharing import Reservation

_DOWNLOADS_AT_ONCE = 4
_LOOKAHEAD_GROWTH = 16  # steps added with each batch, so that the first one does not wait for the whole horizon


class _Prefetcher:
    """Downloads the wanted shards in threads.

    Training `reserves` its shards, so that neither validation nor another job evicts them before their use.
    """

    def __init__(self, store: BoundedStore, room: int, *, reserves: bool) -> None:
        self._store = store
        self._room = room
        self._reservation = Reservation(store.evictor.reservations) if reserves else None
        self._lock = threading.Lock()
        self._last_wish: set[str] = set()
        self._wanted: dict[str, StagedBlock] = {}
        self._waiting: list[StagedBlock] = []
        self._tried: set[str] = set()
        self._threads = 0

    def want(self, shards: Iterable[StagedBlock]) -> None:
        """Replace the wish list with as many of `shards`, in order of need, as the cache holds at once."""
        wanted = _first_that_fit(shards, self._room)
        if wanted.keys() == self._last_wish:
            return
        self._last_wish = set(wanted)
        if self._reservation is not None:
            self._reservation.name(wanted)
        else:
            # Fetch only what fits beside the reserved shards. Otherwise later shards could take all the free room, and
            # the shard that is needed now would evict a reserved one.
            free_room = self._store.limit - self._store.evictor.reserved_bytes(besides=wanted)
            wanted = _first_that_fit(wanted.values(), free_room)
        # Touching a shard also keeps other processes from evicting it, since they evict the least recently used.
        absent = [shard for shard in reversed(wanted.values()) if not self._store.touch(shard.name)]
        with self._lock:
            self._wanted = wanted
            self._waiting = [shard for shard in absent if shard.name not in self._tried]
            for _ in range(min(_DOWNLOADS_AT_ONCE - self._threads, len(self._waiting))):
                self._threads += 1
                threading.Thread(target=self._work, name="wdsmodule-prefetch", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                shard, protected = self._waiting.pop(), Protected(names=set(self._wanted))
                self._tried.add(shard.name)
            with suppress(Exception):  # the reader that needs the shard meets the same error, and reports it
                shard.prefetch(protected)
            with self._lock:
                self._tried.discard(shard.name)


def _first_that_fit(shards: Iterable[StagedBlock], room: int) -> dict[str, StagedBlock]:
    fitting: dict[str, StagedBlock] = {}
    for shard in shards:
        if shard.name in fitting:
            continue
        room -= shard.cache_bytes
        if room < 0:
            break
        fitting[shard.name] = shard
    return fitting


def _room(dataset: Dataset) -> int:
    """Return the bytes to plan with. Data that does not fit leaves a shard or two to validation."""
    limit = dataset.cache.bounded.limit
    sizes = [block.cache_bytes for block in dataset.staged_blocks]
    if sum(sizes) <= limit:
        return limit
    return limit - max(sizes) * min(2, limit // max(sizes) // 4)


class Lookahead:
    """Tells a prefetcher which shards the coming steps read. It lives in a worker, whose threads no fork copies."""

    def __init__(self, dataset: Dataset, schedule: Schedule, *, reserves: bool) -> None:
        self._dataset = dataset
        self._schedule = schedule
        self._prefetcher = _Prefetcher(dataset.cache.bounded, _room(dataset), reserves=reserves)
        self._steps: deque[tuple[Task, list[StagedBlock]]] = deque()

    def advance(self, task: Task, workers: int) -> None:
        steps = self._steps
        if steps and not (steps[0][0].epoch == task.epoch and steps[0][0].step <= task.step <= steps[-1][0].step + 1):
            steps.clear()
        while steps and steps[0][0].step < task.step - workers + 1:  # other workers may still read later steps
            steps.popleft()
        start = steps[-1][0].step + 1 if steps else task.step
        horizon = task.step + self._schedule.pacing.window_steps + 2 * workers + 1
        for step in range(start, min(start + _LOOKAHEAD_GROWTH * workers, horizon, task.stop)):
            coming = replace(task, step=step)
            steps.append((coming, list(self._dataset.staged_blocks_for(self._schedule.ids(coming)))))
        self._prefetcher.want(shard for _, shards in steps for shard in shards)

    def stop(self) -> None:
        self._prefetcher.want(())
