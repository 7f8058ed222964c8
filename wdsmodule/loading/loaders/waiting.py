"""Telling the user that training waits for its data."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from wdsmodule.loading.building.rendering import Rendering
from wdsmodule.loading.ranks.agreement import count_over_ranks
from wdsmodule.parallel import cores
from wdsmodule.sampling.schedule import Ranks

log = logging.getLogger("wdsmodule")

_TOLERATED_SHARE = 0.1
_SHORTEST_EPOCH_S = 10.0  # a shorter one is not worth a line
_LONGEST_SILENCE_S = 600.0  # an epoch may last for days


class Waiting:
    """It reads only the host's clock, so it makes no GPU wait. Of all ranks and epochs, only the first one speaks."""

    def __init__(self, remedy: Callable[[], str]) -> None:
        self._remedy = remedy
        self._began: float | None = None
        self._waited_s = 0.0

    @contextmanager
    def for_batch(self) -> Iterator[None]:
        asked = time.monotonic()
        yield
        if self._began is None:  # the first batch has to start the workers
            self._began = time.monotonic()
        else:
            self._waited_s += time.monotonic() - asked

    def tell(self, epoch: int, rank: int, *, at_end: bool) -> bool:
        """Say whether it was worth telling."""
        elapsed_s = time.monotonic() - (self._began or 0)
        if elapsed_s < (_SHORTEST_EPOCH_S if at_end else _LONGEST_SILENCE_S):
            return False
        share = self._waited_s / elapsed_s
        if share > _TOLERATED_SHARE and count_over_ranks("waiting", [str(rank)]) in (None, 1):
            log.warning(f"Training waited for data during {share:.0%} of epoch {epoch}. {self._remedy()}")
        return share > _TOLERATED_SHARE


def likeliest_remedy(rendering: Rendering, ranks: Ranks, *, is_remote: bool) -> str:
    workers, own_cores = rendering.config.loading.num_workers, max(1, cores() // ranks.per_node)
    if workers < own_cores:
        return f"Raise num_workers from {workers} towards {own_cores}, the cores of this rank."
    if is_remote:
        return "Raise cache_gb until the shards fit, or read a local copy."
    return "Give each rank more cores, or `wdsmodule pack --resize` the images; `wdsmodule bench` shows what is slow."
