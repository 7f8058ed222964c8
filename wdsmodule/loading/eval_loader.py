"""The loader of validation, test and prediction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import SampleError
from wdsmodule.loading.agreement import agreed
from wdsmodule.loading.bad_samples import VERIFY, BadSamples, Tally
from wdsmodule.loading.host import Host
from wdsmodule.loading.loader import Loader, LoaderSettings
from wdsmodule.loading.makers import Maker
from wdsmodule.loading.planning import eval_plan
from wdsmodule.loading.position import differences
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.ranks import Ranks
from wdsmodule.sampling.schedules import EvalPlan, Task


class EvalLoader(Loader):
    """Validation, test or prediction batches."""

    def __init__(
        self, dataset: Dataset, buckets: Buckets | None, settings: LoaderSettings, host: Host, bad_samples: BadSamples
    ) -> None:
        super().__init__(settings, host, bad_samples)
        self.data = dataset
        self._buckets = buckets
        self._planned: tuple[Ranks, EvalPlan] | None = None
        self._agreed: EvalPlan | None = None

    def plan(self) -> EvalPlan:
        ranks = self.host.ranks()
        if self._planned is None or self._planned[0] != ranks:
            self.close()
            shape = self.settings.rendering.shape
            self._planned = ranks, eval_plan(self.data, self.settings.order, ranks, shape, self._buckets)
        return self._planned[1]

    def __len__(self) -> int:
        return self.plan().steps

    def __iter__(self) -> Iterator[Any]:
        with self._closing_on_error():
            plan = self.plan()
            if self._agreed is not plan:
                sizes = {"the number evaluated": plan.wanted, "the number of steps": plan.steps}
                mine = {**self.data.description, **sizes}
                agreed("evaluation", mine, lambda first: differences(first, mine))
                self._agreed = plan
            what = f"{self.data.origin}, rank {plan.ranks.rank}"
            tally = Tally(self._bad_samples, what, plan.wanted // plan.ranks.size, shuffled=False)
            spans: dict[int, tuple[int, int]] = {}  # of the steps that have borrowed or lent a sample
            for step in range(plan.steps):
                while True:
                    delivery, batch = self._deliver(Task(0, step, plan.steps, spans.get(step)))
                    tally.add(delivery.bad, delivery.size + len(delivery.bad))
                    if delivery.size:
                        break
                    if not _borrow(plan, step, spans):
                        raise SampleError(
                            f"{what}: batch {step} has no good sample, and no later batch has one to spare. "
                            f"The first bad one: {tally.first}. Mend the data or raise the batch size; {VERIFY}."
                        )
                if step + 1 == plan.steps:
                    tally.summarise("left out")
                yield batch
                del delivery, batch

    def _maker(self, first: Task) -> Maker:
        return self._indexed_maker(self.data, self.plan())


def _borrow(plan: EvalPlan, step: int, spans: dict[int, tuple[int, int]]) -> bool:
    """Give `step` the first sample of the nearest later step that has several."""
    for later in range(step + 1, plan.steps):
        start, end = spans.get(later) or plan.span(later)
        if end - start > 1:
            spans[step], spans[later] = (start, start + 1), (start + 1, end)
            return True
    return False
