"""Where training stands, and what a checkpoint keeps of that."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.loading.ranks.timeline import Mark, with_mark

STATE_VERSION = 1
_NOT_SETTINGS = (
    *("data", "content", "sizes", "packed", "samples", "sources"),
    *("layouts", "steps", "holds out", "course", "excluded", "joined"),
)

OrderRecord = dict[str, Any]  # all that decides which batch comes when, as plain data


def differences(before: OrderRecord, now: OrderRecord) -> list[str]:
    found = [
        f"{name} was {before.get(name)} and is now {now[name]}"
        for name in now
        if name not in _NOT_SETTINGS and before.get(name) != now[name]
    ]
    if before.get("the class list") and now.get("the class list") not in (None, before["the class list"]):
        found.append("labels may have moved, unless classes lists the old names first")
    if not same_data(before, now):
        counts = (
            "no count" if order["samples"] is None else f"{order['samples']:,} samples" for order in (before, now)
        )
        found.append("the data has changed ({} before, {} now)".format(*counts))
        if now.get("holds out"):
            found.append("where val_split has been drawn anew, validation now holds samples that were trained on")
    return found


@dataclass(frozen=True)
class Pass:
    epoch: int
    start: int
    stop: int
    counts: bool = True  # False for a look at the data that must not move the position
    frozen: bool = False  # every epoch repeats the first
    began: int | None = None  # see Position
    trainer_epoch: int | None = None
    logged_step: int | None = None  # Lightning's number of the first optimiser step
    accumulate: int = 1
    lacks_data_state: bool = False  # it goes on in mid-epoch from a checkpoint that does not know the order


class Position:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.epoch = 0  # of the latest pass
        self.step = 0  # batches delivered in it
        self.stop = 0  # batches that it has in all
        self.order: OrderRecord | None = None  # that it follows
        self.began: int | None = None  # batches that the Trainer had completed when it began
        self.trainer_epoch: int | None = None  # the Trainer's own number for it
        self.open = True  # the next pass continues this one
        self.restored = False
        self.asked_epoch: int | None = None  # it waits for a pass, since a Trainer's announcement takes it back
        self.order_of_checkpoint: OrderRecord = {}  # as it was before any change of course
        self.marks: list[Mark] = []  # since the order last changed
        self.resumed_at: int | None = None  # the step at which the latest pass began, if it was restored
        self.is_ended = False  # by a change, and a pass is still expected to find it empty

    def take_asked_epoch(self) -> None:
        if self.asked_epoch is not None:
            self.set_epoch(self.asked_epoch)
        self.asked_epoch = None

    def state_dict(self) -> dict[str, Any]:
        self.take_asked_epoch()
        state = {"epoch": self.epoch, "step": self.step, "stop": self.stop, "began": self.began, "order": self.order}
        added = {"trainer epoch": self.trainer_epoch, "marks": list(map(asdict, self.marks))}
        return deepcopy({"version": STATE_VERSION, **state, **added})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            later = isinstance(state.get("version"), int) and state["version"] > STATE_VERSION
            raise ConfigError(
                f"The checkpoint's data state has version {state['version']}, from a later release. Upgrade wdsmodule."
                if later
                else f"A state with the keys {list(state)} is not a wdsmodule loader's. Pass what state_dict() gave."
            )
        self.epoch, self.step, self.stop, self.began = (state[name] for name in ("epoch", "step", "stop", "began"))
        self.order = deepcopy(state["order"])
        self.order_of_checkpoint = self.order or {}
        self.trainer_epoch = state.get("trainer epoch")
        self.marks = [Mark(**mark) for mark in state.get("marks", ())]
        self.open = self.restored = True
        self.asked_epoch, self.resumed_at, self.is_ended = None, None, False

    def upcoming(self) -> tuple[int, int]:
        """Return the epoch and step at which a pass would begin without a Trainer."""
        if self._was_only_looked_at:
            return self.epoch, self.step - 1
        finished = self.order is not None and self.step >= self.order["steps"] and not self.is_ended
        return (self.epoch, self.step) if self.open and not finished else (self.epoch + 1, 0)

    def abandoned(self) -> tuple[int, int] | None:
        """Return the epoch and step of an unfinished pass that the next one would leave behind."""
        is_unfinished = not self.open and self.step < self.stop and not self._was_only_looked_at
        return (self.epoch, self.step) if is_unfinished else None

    @property
    def _was_only_looked_at(self) -> bool:
        """Scripts take one batch to look at after they have loaded a checkpoint, and then begin their loop."""
        return self.resumed_at == self.step - 1 and self.step < self.stop and not self.open

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming()[0]:
            self.epoch, self.step, self.open = epoch, 0, True
            self.is_ended = False

    def follow_trainer(self, trainer_epoch: int) -> None:
        """Beside a longer loader, this one takes several passes in each of the Trainer's epochs."""
        if self.trainer_epoch == trainer_epoch - 1 and self.order is not None:
            self.set_epoch(self.epoch + 1)
        elif self.trainer_epoch != trainer_epoch or not self.restored:
            self.set_epoch(trainer_epoch)

    def follow_plan(self, order: OrderRecord, step: int, began: int | None, *, ends_early: bool) -> None:
        vars(self).update(order=order, step=step, stop=order["steps"], began=began, marks=[], is_ended=ends_early)

    def has_batches(self, start: int, stop: int, order: OrderRecord) -> bool:
        """Say whether a pass has anything left, and refuse to go on with an epoch that followed another order."""
        if self.order is not None and (self.restored or start) and (changes := differences(self.order, order)):
            if start >= self.stop > 0:  # that epoch was whole, however long the next ones are
                return False
            if start or stop <= self.step < self.stop:  # a Trainer takes an epoch that has shrunk for finished
                raise ConfigError(
                    f"The checkpoint was taken at step {start or self.step:,} of epoch {self.epoch}, and since then "
                    f"{'; '.join(changes)}. The rest of that epoch would repeat some samples and miss others. Restore "
                    "the old data and settings, resume from a checkpoint taken at an epoch's end, or set "
                    "on_changed_resume='continue'."
                )
        if self.is_ended:
            self.is_ended = self.open = False
        return start < stop

    def begin(self, this: Pass, order: OrderRecord, mark: Mark | None) -> None:
        changes = self.order is not None and differences(self.order, order)
        marks = [] if changes else self.marks
        # One call, since a signal handler may save a checkpoint between any two statements.
        vars(self).update(
            epoch=this.epoch,
            step=this.start,
            stop=this.stop,
            order=order,
            began=self.began if this.began is None else this.began,
            trainer_epoch=this.trainer_epoch,
            marks=marks if mark is None else with_mark(marks, mark),
            resumed_at=this.start if self.restored and this.trainer_epoch is None else None,
        )
        self.open = self.restored = False
