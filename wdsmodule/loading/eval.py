"""The loader of validation, test and prediction, and the refilling of steps whose samples are all bad."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.extracts import with_extracts
from wdsmodule.dataset.losses import TRAINING_SHARE, VERIFY
from wdsmodule.errors import SampleError
from wdsmodule.hashing import seed_of
from wdsmodule.ids import Ids
from wdsmodule.loading.bad_samples import BadSamples, Tally
from wdsmodule.loading.batch import SampleRecord
from wdsmodule.loading.builders import BatchBuilder, IndexedBuilder
from wdsmodule.loading.driver import Driver, FixedDriver
from wdsmodule.loading.loader import FinishedSamples, Loader
from wdsmodule.loading.ranks import agreed
from wdsmodule.loading.render import Rendering
from wdsmodule.loading.resume import differences
from wdsmodule.sample import BadSample
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.evaluation import ContinuedSchedule, EvalSchedule
from wdsmodule.sampling.factory import eval_schedule
from wdsmodule.sampling.schedule import Ranks, Task

_LEAST_PER_RANK = 2
_LEAST_BAD_PLANNED_FOR = 100  # more than evaluation tolerates, since `allow` lifts that budget

_Check = Callable[[int], BadSample | None]  # returns what is wrong with the sample at a place, if anything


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
        seed: int = 0,
    ) -> None:
        super().__init__(rendering, driver, bad_samples)
        self.dataset = FinishedSamples(data, rendering, buckets, size, draw=seed)
        self._data = data
        self._read_data = data  # the same samples, perhaps from extracts of their shards
        self._refiller: _StepRefiller | None = None
        self._buckets = buckets
        self.class_names: Sequence[str] | None = None  # for prediction
        self._continued: tuple[Ids, Ids] | None = None  # the remaining and the proven ids of `continue_with`
        self._size = size
        self.keeps_records = False  # for SampleWriter
        self.latest_records: list[SampleRecord] = []  # of the batch handed over last
        self.seed = seed
        self.passes: Counter[str] | None = None  # of prediction, by origin; each draws anew
        self.fixed_draw: int | None = None  # for SampleWriter
        self.indices: list[list[int]] | None = None  # in `dataset`, of each batch of this pass; for Lightning
        self._scheduled: tuple[Ranks, EvalSchedule] | None = None
        self._agreed: EvalSchedule | None = None
        self._alone: EvalLoader | None = None

    @property
    def indexed_data(self) -> Dataset:
        return self._data

    def schedule(self) -> EvalSchedule:
        ranks = self._ranks()
        if self._scheduled is None or self._scheduled[0] != ranks:
            self.close()
            if self._continued is None:
                schedule = self._schedule_of(self._data, self._buckets, ranks)
            else:
                schedule = self._continued_schedule(*self._continued, ranks)
            self._scheduled = ranks, schedule
            self._read_data = with_extracts(self._data, lambda: schedule.ids_at(np.arange(schedule.wanted)))
        return self._scheduled[1]

    def _schedule_of(self, data: Dataset, buckets: Buckets | None, ranks: Ranks) -> EvalSchedule:
        size = self._size if data is self._data else 0
        return eval_schedule(
            data.extent, size=size, batch_size=self.batch_size, ranks=ranks, shape=self.rendering.shape, buckets=buckets
        )

    def _continued_schedule(self, remaining: Ids, proven: Ids, ranks: Ranks) -> EvalSchedule:
        keep = np.zeros(len(self._data), bool)
        keep[remaining] = True
        if len(remaining) < _LEAST_PER_RANK * ranks.size:  # every rank needs a batch, so some are predicted again
            keep[: _LEAST_PER_RANK * ranks.size] = True
        buckets, shape = self._buckets, self.rendering.shape
        if buckets is not None:
            # A batch may also hold samples of a bucket that was too small for one of its own.
            shape = buckets.shapes[max(buckets.of_id[proven], key=buckets.sizes.__getitem__)]
            buckets = buckets.where(keep)
        rest = self._schedule_of(self._data.where(keep), buckets, ranks)
        return ContinuedSchedule(rest, np.flatnonzero(keep), proven, shape)

    def close(self) -> None:
        super().close()
        if self._alone is not None:
            self._alone.close()
        self._refiller = None  # the bad samples may be mended by the next run

    def alone(self) -> EvalLoader:
        """Return a loader of the whole set for this rank by itself, with batches of the same size."""
        if self._alone is None:
            config = self.rendering.config
            config = replace(config, ordering=replace(config.ordering, val_batch_size=self.batch_size))
            rendering, driver = replace(self.rendering, config=config), FixedDriver(Ranks())
            self._alone = EvalLoader(
                self._data, rendering, driver, self._bad_samples, buckets=self._buckets, size=self._size, seed=self.seed
            )
            self._alone._agreed = self._alone.schedule()  # skip the comparison: no other rank takes part
        return self._alone.to(self._device or self.driver.device())

    def continue_with(self, remaining: Ids, proven: Ids) -> None:
        """Deliver a batch of `proven` on every rank, for rehearsal, and then only the `remaining` samples."""
        self._continued = remaining, proven
        self._scheduled = None

    def deliver_all(self) -> None:
        self._continued = self._scheduled = None

    @property
    def is_subset(self) -> bool:
        return 0 < self._size < len(self._data)

    def upcoming_draw(self) -> int:
        """Return what the random steps of a user's transform follow in the next pass."""
        if self.fixed_draw is not None:
            return self.fixed_draw
        earlier = self.passes[self._data.origin] if self.passes is not None else 0
        return seed_of(self.seed, earlier) >> 1 if earlier else self.seed

    def __len__(self) -> int:
        return self.schedule().steps

    def __iter__(self) -> Iterator[Any]:
        with self._closing_on_error():
            schedule = self.schedule()
            self._agree(schedule)
            what = f"{self._data.origin}, rank {schedule.ranks.rank}"
            # The rest of a killed prediction holds all the bad samples, so judge by the whole set's size.
            tally = self._tally(what, len(self._data) if self._continued else schedule.wanted)
            refiller = self._refiller_for(schedule)
            draw, delivered = self.upcoming_draw(), 0
            if self.passes is not None:
                self.passes[self._data.origin] += 1
            if self.indices:
                self.indices.clear()
            for step in range(schedule.steps):
                batch = self._good_batch(draw, step, refiller, tally)
                delivered += batch is not None
                # A rank that is alone keeps nobody waiting when it takes fewer steps.
                if batch is None and (schedule.ranks.size > 1 or (step + 1 == schedule.steps and not delivered)):
                    raise SampleError(
                        f"{what}: there are too few good samples to give each of {schedule.steps:,} batches one. "
                        f"The first bad one: {tally.first}. Mend the data or raise the batch size; {VERIFY}."
                    )
                if step + 1 == schedule.steps:
                    self._end_pass(tally, "left out")
                if batch is not None:
                    yield batch
                del batch

    def _good_batch(self, draw: int, step: int, refiller: _StepRefiller, tally: Tally) -> Any:
        """Return None if no good sample can be found for the step."""
        if step == refiller.end_stretch and self.rendering.config.loading.on_bad_sample != "raise":
            refiller.secure_end()
        if left_out := refiller.left_out.get(step):
            ids = self.schedule().ids_at(np.array(list(left_out))).tolist()
            tally.add(list(left_out.values()), ids, len(left_out))
        while True:
            task = Task(draw, step, self.schedule().steps, refiller.replanned)
            delivery, batch = self._deliver(task)
            tally.add(delivery.bad, delivery.bad_ids, len(self.schedule().places(task)))
            if self.indices is not None and delivery.size:
                ids = [number for number in self.schedule().ids(task).tolist() if number not in delivery.bad_ids]
                self.indices.append(ids + ids[-1:] * (delivery.size - len(ids)))
            if delivery.size or not refiller.refill(step, delivery.bad):
                self.latest_records = delivery.records
                return batch

    def _refiller_for(self, schedule: EvalSchedule) -> _StepRefiller:
        if self._refiller is None:
            kind = _RepeatingRefiller if self._continued else _StepRefiller
            self._refiller = kind(schedule, partial(_fault_at, self._read_data, schedule, self.rendering))
        return self._refiller

    def _agree(self, schedule: EvalSchedule) -> None:
        if self._agreed is not schedule:
            sizes = {"the number evaluated": schedule.wanted, "the number of steps": schedule.steps}
            record = {**self._data.description, **sizes}
            agreed("evaluation", record, lambda first: differences(first, record))
            self._agreed = schedule

    def _builder(self, first: Task) -> BatchBuilder:
        return IndexedBuilder(self._read_data, self.schedule(), self.rendering, keeps_records=self.keeps_records)


def _fault_at(data: Dataset, schedule: EvalSchedule, rendering: Rendering, place: int) -> BadSample | None:
    (example,) = data.read(schedule.ids_at(np.array([place])))
    return rendering.fault(example, schedule.shape_at(place))


class _StepRefiller:
    """Keeps every evaluation step of one rank filled, wherever the bad samples lie. Its changes hold for later passes.

    Ranks must take equal steps, so a step whose samples are all bad takes a good sample from a later step. Such a step
    is noticed when it comes back empty. Near the end too little might be left, so that stretch is checked first.
    """

    def __init__(self, schedule: EvalSchedule, check: _Check) -> None:
        self._schedule = schedule
        self._check = check
        self._verdicts: dict[int, BadSample | None] = {}
        self._is_end_secured = False
        self.replanned: dict[int, tuple[int, ...]] = {}  # replaced as a whole, since tasks refer to it
        self.left_out: dict[int, dict[int, BadSample]] = {}  # by the step that they were taken from, and by place
        self.samples = sum(len(self._places(step)) for step in range(schedule.steps))
        self._most_bad = min(self.samples, max(_LEAST_BAD_PLANNED_FOR, int(TRAINING_SHARE * self.samples)))
        self.end_stretch = self._first_step_of_end()

    def _places(self, step: int) -> Sequence[int]:
        return self.replanned[step] if step in self.replanned else range(*self._schedule.span(step))

    def _is_good(self, place: int) -> bool:
        if place not in self._verdicts:
            self._verdicts[place] = self._check(place)
        return self._verdicts[place] is None

    def _good_places(self, step: int, most: int) -> list[int]:
        return list(islice(filter(self._is_good, self._places(step)), most))

    def _first_step_of_end(self) -> int | None:
        """Return the step from which there are samples to spare for the planned bad ones. None if there never are."""
        spare = 0
        for step in reversed(range(self._schedule.steps)):
            spare += len(self._places(step)) - 1
            if spare >= 2 * self._most_bad:
                return step
        return 0 if spare else None

    def secure_end(self) -> None:
        """Check backwards from the last step, until enough good samples are known to fill all that may be empty."""
        if self._is_end_secured or self.end_stretch is None:
            return
        self._is_end_secured = True
        smallest = min(len(self._places(step)) for step in range(self.end_stretch, self._schedule.steps))
        empty: list[int] = []
        spare = 0
        for step in reversed(range(self.end_stretch, self._schedule.steps)):
            needed = len(empty) + min(step + 1, self._most_bad // smallest + 1) - spare
            if needed <= 0:
                break
            good = self._good_places(step, needed + 1)
            if good:
                spare += len(good) - 1
            else:
                empty.append(step)
        self._lend(empty, reversed(range(self.end_stretch, self._schedule.steps)))

    def refill(self, step: int, bad: list[BadSample]) -> bool:
        """Fill a step that has come back empty, and the empty ones right after it. Say whether it has a sample now."""
        if self.end_stretch is None:
            return False
        self._verdicts.update(zip(self._places(step), bad, strict=True))
        later = range(step + 1, self._schedule.steps)
        empty = [step, *takewhile(lambda other: not self._good_places(other, 1), later)]
        self._lend(empty, (other for other in later if len(self._places(other)) > 1))
        return any(map(self._is_good, self._places(step)))

    def _lend(self, empty: list[int], lenders: Iterable[int]) -> None:
        """Move one good sample into each `empty` step from the steps `lenders`, each of which keeps at least one."""
        waiting = sorted(empty)
        for lender in lenders:
            if not waiting:
                break
            lent = self._good_places(lender, len(waiting) + 1)[:-1]
            if lent:
                changes = {lender: tuple(place for place in self._places(lender) if place not in lent)}
                for place in lent:
                    borrower = waiting.pop(0)
                    verdicts = {bad_place: self._verdicts[bad_place] for bad_place in self._places(borrower)}
                    self.left_out.setdefault(borrower, {}).update({at: bad for at, bad in verdicts.items() if bad})
                    changes[borrower] = (place,)
                self.replanned = self.replanned | changes


class _RepeatingRefiller(_StepRefiller):
    """For a continued prediction, whose remainder has all the bad samples: an empty step repeats the first batch."""

    def _first_step_of_end(self) -> None:
        return None

    def refill(self, step: int, bad: list[BadSample]) -> bool:
        if step in self.replanned:
            return False
        self.replanned = self.replanned | {step: tuple(self._places(0))}
        return True
