"""How an order goes on after its batch size, data or weights were changed in mid-run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from wdsmodule.ids import Ids
from wdsmodule.sampling.schedule import Step, Task
from wdsmodule.sampling.training import TrainSchedule


@dataclass(frozen=True)
class ResumePlan:
    """A checkpoint keeps it, so its fields are a stored format. The lists have an entry for each source."""

    epoch: int = -1  # of the change
    step: int = 0  # the first after it. The epoch keeps a whole epoch's number of steps, so its end decides this.
    offsets: list[int] = field(default_factory=list)  # of the draws in later epochs
    numbers: list[int | None] = field(default_factory=list)  # that seed the shuffles; None is for a lone source
    # If only the batch size has changed, that epoch goes on as it was cut:
    batch: int | None = None  # the global batch that it was cut for
    shift: int = 0  # of its positions
    offsets_then: list[int] = field(default_factory=list)


class ChangedSchedule(TrainSchedule):
    """One epoch follows the schedule `then`, and the others `later`."""

    def __init__(self, epoch: int, then: TrainSchedule, later: TrainSchedule) -> None:
        super().__init__(later.batches, later.shapes, later.pacing)
        self._epoch = epoch
        self._then = then
        self._later = later

    def _of(self, task: Task) -> TrainSchedule:
        return self._then if task.epoch == self._epoch else self._later

    def ids(self, task: Task) -> Ids:
        return self._of(task).ids(task)

    def step(self, task: Task) -> Step:
        return self._of(task).step(task)

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        return self._of(task).stand_ins(task, row)
