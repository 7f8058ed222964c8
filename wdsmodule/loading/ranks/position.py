"""Where training stands, and what a checkpoint keeps of that."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from wdsmodule.errors import ConfigError, warn
from wdsmodule.formats.source import same_data

STATE_VERSION = 1
_NOT_SETTINGS = ("data", "content", "sizes", "packed", "samples", "layouts", "steps", "holds out")

OrderRecord = dict[str, Any]  # all that decides which batch comes when, as plain data


def differences(before: OrderRecord, now: OrderRecord) -> list[str]:
    found = [
        f"{name} was {before.get(name)} and is now {now[name]}"
        for name in now
        if name not in _NOT_SETTINGS and before.get(name) != now[name]
    ]
    if not same_data(before, now):
        counts = (
            "no count" if order["samples"] is None else f"{order['samples']:,} samples" for order in (before, now)
        )
        found.append("the data has changed ({} before, {} now)".format(*counts))
        if now.get("holds out"):
            found.append("val_split has been drawn anew, so validation now holds samples that were trained on")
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

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "step": self.step, "stop": self.stop, "began": self.began, "order": self.order}
        return deepcopy({"version": STATE_VERSION, **state, "trainer epoch": self.trainer_epoch})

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
        self.trainer_epoch = state.get("trainer epoch")
        self.open = self.restored = True

    def upcoming(self) -> tuple[int, int]:
        """Return the epoch and step at which a pass would begin without a Trainer."""
        finished = self.order is not None and self.step >= self.order["steps"]
        return (self.epoch, self.step) if self.open and not finished else (self.epoch + 1, 0)

    def abandoned(self) -> tuple[int, int] | None:
        """Return the epoch and step of an unfinished pass that the next one would leave behind."""
        return (self.epoch, self.step) if not self.open and self.step < self.stop else None

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming()[0]:
            self.epoch, self.step, self.open = epoch, 0, True

    def has_batches(self, start: int, stop: int, order: OrderRecord) -> bool:
        """Say whether a pass has anything left, and refuse to go on with an epoch that followed another order."""
        if self.order is not None and (self.restored or start) and (changes := differences(self.order, order)):
            if start >= self.stop > 0:  # that epoch was whole, however long the next ones are
                return False
            if start or stop <= self.step < self.stop:  # a Trainer takes an epoch that has shrunk for finished
                raise ConfigError(
                    f"The checkpoint was taken at step {start or self.step:,} of epoch {self.epoch}, and since then "
                    f"{'; '.join(changes)}. The rest of that epoch would repeat some samples and miss others. Restore "
                    "the old data and settings, resume from a checkpoint taken at an epoch's end, or load only the "
                    "weights."
                )
        return start < stop

    def begin(self, this: Pass, order: OrderRecord) -> None:
        if self.order is not None and self.restored and (changes := differences(self.order, order)):
            warn(f"Since the checkpoint, {'; '.join(changes)}. Epoch {this.epoch} starts afresh with the new order.")
        # One call, since a signal handler may save a checkpoint between any two statements.
        vars(self).update(
            epoch=this.epoch,
            step=this.start,
            stop=this.stop,
            order=order,
            began=self.began if this.began is None else this.began,
            trainer_epoch=this.trainer_epoch,
        )
        self.open = self.restored = False
