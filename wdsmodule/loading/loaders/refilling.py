"""Keeps every evaluation step filled, wherever the bad samples lie.

Ranks must take equal steps, so a step whose samples are all bad takes a good one from a later step. Such a step is
noticed when it comes back empty, except near the end, where too little might be left: that stretch is checked first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile

from wdsmodule.loading.bad_samples import tolerated
from wdsmodule.sample import BadSample
from wdsmodule.sampling.evaluation import EvalSchedule

Check = Callable[[int], BadSample | None]  # of the sample at a place


class StepRefiller:
    """One rank's changes to its schedule. They hold for later passes too."""

    def __init__(self, schedule: EvalSchedule, check: Check) -> None:
        self._schedule = schedule
        self._check = check
        self._verdicts: dict[int, BadSample | None] = {}
        self._is_end_secured = False
        self.replanned: dict[int, tuple[int, ...]] = {}  # replaced as a whole, since tasks refer to it
        self.left_out: dict[int, list[BadSample]] = {}  # by the step that they were taken from
        self.samples = sum(len(self._places(step)) for step in range(schedule.steps))
        self._most_bad = min(self.samples, tolerated(self.samples))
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
        """Return the step from which there are samples to spare for all tolerated bad ones. None if there never are."""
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
        waiting = sorted(empty)
        for lender in lenders:
            if not waiting:
                break
            lent = self._good_places(lender, len(waiting) + 1)[:-1]
            if lent:
                changes = {lender: tuple(place for place in self._places(lender) if place not in lent)}
                for place in lent:
                    borrower = waiting.pop(0)
                    verdicts = (self._verdicts[own] for own in self._places(borrower))
                    self.left_out.setdefault(borrower, []).extend(filter(None, verdicts))
                    changes[borrower] = (place,)
                self.replanned = self.replanned | changes


class RepeatingRefiller(StepRefiller):
    """For a continued prediction, whose remainder has all the bad samples: an empty step repeats the first batch."""

    def _first_step_of_end(self) -> None:
        return None

    def refill(self, step: int, bad: list[BadSample]) -> bool:
        if step in self.replanned:
            return False
        self.replanned = self.replanned | {step: tuple(self._places(0))}
        return True
