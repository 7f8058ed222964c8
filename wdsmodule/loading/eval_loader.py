"""The loader of validation, test and prediction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import SampleError
from wdsmodule.loading.agreement import agreed
from wdsmodule.loading.bad_samples import VERIFY, BadSamples
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.finished_samples import FinishedSamples
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.makers import IndexedMaker, Maker
from wdsmodule.loading.position import differences
from wdsmodule.loading.rendering import Rendering
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.building import eval_schedule
from wdsmodule.sampling.evaluation import EvalSchedule
from wdsmodule.sampling.ranks import Ranks
from wdsmodule.sampling.schedule import Task


class EvalLoader(Loader):
    """Validation, test or prediction batches: every sample once over all ranks. A DataModule makes it."""

    def __init__(
        self,
        data: Dataset,
        rendering: Rendering,
        driver: Driver,
        bad_samples: BadSamples,
        *,
        buckets: Buckets | None,
        size: int,
    ) -> None:
        super().__init__(rendering, driver, bad_samples)
        self.dataset = FinishedSamples(data, rendering, buckets)
        self._data = data
        self._buckets = buckets
        self._size = size
        self._scheduled: tuple[Ranks, EvalSchedule] | None = None
        self._agreed: EvalSchedule | None = None

    @property
    def indexed_data(self) -> Dataset:
        return self._data

    def schedule(self) -> EvalSchedule:
        ranks = self.driver.ranks()
        if self._scheduled is None or self._scheduled[0] != ranks:
            self.close()
            schedule = eval_schedule(
                self._data,
                size=self._size,
                batch_size=self.batch_size,
                ranks=ranks,
                shape=self.rendering.shape,
                buckets=self._buckets,
            )
            self._scheduled = ranks, schedule
        return self._scheduled[1]

    def __len__(self) -> int:
        return self.schedule().steps

    def __iter__(self) -> Iterator[Any]:
        with self._closing_on_error():
            schedule = self.schedule()
            self._agree(schedule)
            what = f"{self._data.origin}, rank {schedule.ranks.rank}"
            tally = self._tally(what, schedule.wanted // schedule.ranks.size)
            spans: dict[int, tuple[int, int]] = {}  # of the steps that have borrowed or lent a sample
            for step in range(schedule.steps):
                while True:
                    delivery, batch = self._deliver(Task(0, step, schedule.steps, spans.get(step)))
                    tally.add(delivery.bad, delivery.size + len(delivery.bad))
                    if delivery.size:
                        break
                    if not _borrow(schedule, step, spans):
                        raise SampleError(
                            f"{what}: batch {step} has no good sample, and no later batch has one to spare. "
                            f"The first bad one: {tally.first}. Mend the data or raise the batch size; {VERIFY}."
                        )
                if step + 1 == schedule.steps:
                    self._end_pass(tally, "left out")
                yield batch
                del delivery, batch

    def _agree(self, schedule: EvalSchedule) -> None:
        if self._agreed is not schedule:
            sizes = {"the number evaluated": schedule.wanted, "the number of steps": schedule.steps}
            mine = {**self._data.description, **sizes}
            agreed("evaluation", mine, lambda first: differences(first, mine))
            self._agreed = schedule

    def _maker(self, first: Task) -> Maker:
        return IndexedMaker(self._data, self.schedule(), self.rendering)


def _borrow(schedule: EvalSchedule, step: int, spans: dict[int, tuple[int, int]]) -> bool:
    """Give `step` the first sample of the nearest later step that has several."""
    for later in range(step + 1, schedule.steps):
        start, end = spans.get(later) or schedule.span(later)
        if end - start > 1:
            spans[step], spans[later] = (start, start + 1), (start + 1, end)
            return True
    return False
