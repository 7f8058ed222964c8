"""Naming and counting the samples that could not be used."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from wdsmodule.dataset.losses import VERIFY, Losses
from wdsmodule.doubts import Doubts
from wdsmodule.errors import SampleError
from wdsmodule.loading.ranks import count_over_ranks
from wdsmodule.sample import BadSample

log = logging.getLogger("wdsmodule")

_NAMED_IN_LOG = 5
_TOPIC = "bad samples"


class BadSamples:
    """The bad samples that this rank has met, each once."""

    def __init__(self, doubts: Doubts) -> None:
        self.found: dict[BadSample, None] = {}
        self.doubts = doubts  # the loaders settle their doubts here, such as those about samples that are still used

    def add(self, sample: BadSample, *, stop: bool) -> None:
        is_new = sample not in self.found
        self.found[sample] = None
        if is_new:
            count_over_ranks(_TOPIC, [f"{sample.origin} {sample.key}"])
        if stop:
            raise SampleError(f"{sample}. Mend it, or set on_bad_sample='warn' to go on without it.")
        if is_new and len(self.found) <= _NAMED_IN_LOG:
            more = " Further ones are only counted; bad_samples lists them." if len(self.found) == _NAMED_IN_LOG else ""
            log.warning(f"{sample}.{more}")

    def count_of_all_ranks(self) -> int:
        """Ranks do not wait for each other here, so the last batches of a slower one may be counted next time."""
        return count_over_ranks(_TOPIC, []) or len(self.found)


class Tally:
    """The bad samples of one pass."""

    def __init__(self, record: BadSamples, losses: Losses, what: str, *, stop_at_first: bool) -> None:
        self._record = record
        self._losses = losses
        self._what = what
        self._stop_at_first = stop_at_first
        self._bad: dict[BadSample, None] = {}
        self._seen = 0

    def add(self, bad: Sequence[BadSample], ids: Sequence[int], read: int) -> None:
        for sample in bad:
            self._record.add(sample, stop=self._stop_at_first)
            self._bad[sample] = None
        self._seen += read
        self._losses.add(bad, ids, read)

    @property
    def first(self) -> BadSample | None:
        return next(iter(self._bad), None)

    def summarise(self, consequence: str) -> None:
        if self._bad:
            log.warning(f"{self._what}: {len(self._bad):,} bad samples of {self._seen:,} were {consequence}; {VERIFY}.")
