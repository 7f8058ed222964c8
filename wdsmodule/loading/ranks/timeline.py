"""Which batches made each step that Lightning logs."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mark:
    """From `logged_step` on, training ran like this. A checkpoint keeps these fields."""

    logged_step: int
    epoch: int
    start: int
    stop: int
    accumulate: int
    ranks: int
    nodes: int
    excluded: str  # a digest of the keys

    def at(self, logged_step: int) -> Mark:
        """Return the mark that a later step would have, if nothing changed."""
        per_epoch = -(-self.stop // self.accumulate)
        epochs, group = divmod(self.start // self.accumulate + logged_step - self.logged_step, per_epoch)
        start = self.start if logged_step == self.logged_step else group * self.accumulate
        return replace(self, logged_step=logged_step, epoch=self.epoch + epochs, start=start)

    @property
    def batches(self) -> range:
        """Those of its first step."""
        return range(self.start, min(self.stop, (self.start // self.accumulate + 1) * self.accumulate))


def mark_at(marks: list[Mark], logged_step: int) -> Mark | None:
    return next((mark.at(logged_step) for mark in reversed(marks) if mark.logged_step <= logged_step), None)


def with_mark(marks: list[Mark], new: Mark) -> list[Mark]:
    """Only a mark that the earlier ones do not foretell is kept."""
    earlier = [mark for mark in marks if mark.logged_step < new.logged_step]
    return earlier if mark_at(earlier, new.logged_step) == new else [*earlier, new]
