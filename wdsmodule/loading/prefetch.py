"""Downloads ahead of need. Nothing depends on it for correctness: a reader fetches what it does not find."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress

from wdsmodule.formats.tar.staged import StagedShard
from wdsmodule.storage.bounded import BoundedStore, Spare

_DOWNLOADS_AT_ONCE = 4


class Prefetcher:
    def __init__(self, store: BoundedStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._wanted: dict[str, StagedShard] = {}
        self._waiting: list[StagedShard] = []
        self._tried: set[str] = set()
        self._threads = 0

    def want(self, shards: Iterable[StagedShard]) -> None:
        """Replace the wish list with as many of `shards`, in order of need, as the cache holds at once."""
        wanted: dict[str, StagedShard] = {}
        room = self._store.limit
        for shard in shards:
            if shard.name not in wanted:
                if (room := room - shard.cache_bytes) < 0:
                    break
                wanted[shard.name] = shard
        if wanted.keys() == self._wanted.keys():
            return
        # Touching them keeps other processes, which evict the least recently used, off these shards too.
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
                shard, spare = self._waiting.pop(), Spare(names=set(self._wanted))
                self._tried.add(shard.name)
            with suppress(Exception):  # the reader that needs the shard meets the same error, and reports it
                shard.prefetch(spare)
            with self._lock:
                self._tried.discard(shard.name)
