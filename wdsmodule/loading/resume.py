"""What a resume compares, and the position in training that a checkpoint keeps.

A checkpoint holds an order record, made by `ResumableLoader._order`. `differences` compares it with today's record in:

- the settings: global batch, train_size, ddp_equalize, train_weights, the sampler, repeats, shuffle_window, seed,
  buckets and the class list;
- the data, by its fingerprints.

If nothing differs, training goes on with the next batch. Otherwise `changed_resume.py` joins the two orders by a
`ResumePlan`. That needs on_changed_resume="continue" for other data, and in mid-epoch for other settings too.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any

from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.loading.ranks import OrderRecord
from wdsmodule.loading.stream_ledger import StreamLedger
from wdsmodule.sampling.schedule import Ranks

log = logging.getLogger("wdsmodule")

_STATE_VERSION = 1
TO_GO_ON = "Restore what was, or set on_changed_resume='continue'."

# Every key of an order record that is not listed here is a setting, and is compared by its value.
_NOT_SETTINGS = (
    *("data", "content", "sizes", "packed"),  # the fingerprints, which `same_data` compares
    *("samples", "sources", "layouts", "queues", "steps"),  # what follows from the data and the settings
    *("excluded", "joined"),  # compared by `doubts_of_resume`
    "holds out",  # whether val_split is set
    "fills buckets",  # whether buckets that are smaller than a batch are trained on
    "course",  # the stored key of the ResumePlan
)


def differences(before: OrderRecord, now: OrderRecord) -> list[str]:
    """Return a phrase for the user about each change of the settings or the data. Without any, the order is kept."""
    changes = [
        f"{name} was {before.get(name)} and is now {now[name]}"
        for name in now
        if name not in _NOT_SETTINGS and before.get(name) != now[name] and not _were_numbers(name, before)
    ]
    if not same_data(before, now):
        counts = (
            "no count" if order["samples"] is None else f"{order['samples']:,} samples" for order in (before, now)
        )
        changes.append("the data has changed ({} before, {} now)".format(*counts))
    return changes


def _were_numbers(name: str, before: OrderRecord) -> bool:
    """Labels that had no names keep their numbers when they get some."""
    return name == "the class list" and before.get(name) is None


def doubts_of_resume(before: OrderRecord, now: OrderRecord, *, goes_on: bool, is_honest: bool) -> Iterator[Doubt]:
    """Compare a checkpoint's order with today's. `goes_on` is the user's consent to changes.

    `is_honest` says that no label has moved, and that val_split holds out no sample that was trained on.
    """
    changes = [change for change in differences(before, now) if change.startswith(("the data", "the class list"))]
    if now["excluded"] < before.get("excluded", 0):
        changes.append(f"exclude had {before['excluded']:,} keys and now has {now['excluded']:,}")
    if before.get("joined") not in (None, now.get("joined")):
        changes.append("the joined data has changed")
    finding = f"Since the checkpoint, {'; '.join(changes)}."
    if not is_honest:
        yield Doubt(
            "changed_training",
            f"{finding} A loader's own state cannot keep the labels and the held-out samples.",
            "Save the DataModule's state_dict, and load it before the loader is made.",
        )
    elif changes and not goes_on:
        yield Doubt("changed_training", finding, TO_GO_ON)


def remarks_on_seed(order: OrderRecord, seed_of_run: int) -> Iterator[Remark]:
    if order["seed"] != seed_of_run and "PL_GLOBAL_SEED" in os.environ:
        yield Remark(
            f"The global seed is now {seed_of_run}, but the data goes on with the checkpoint's seed, {order['seed']}. "
            "To change it, set the DataModule's seed."
        )


def doubts_about_new_order(position: Position, new_pass: Pass, order: OrderRecord) -> Iterator[Notice]:
    if new_pass.lacks_data_state:
        yield Doubt(
            "inexact_resume",
            f"The checkpoint has no data state, so the rest of epoch {new_pass.epoch} may repeat samples seen "
            "before it.",
            "For an exact resume, take a checkpoint of a run with this DataModule.",
        )
    if position.order is not None and (changes := differences(position.order, order)):  # no ResumePlan could be applied
        since = "the checkpoint" if position.restored else "the last epoch"
        yield Remark(f"Since {since}, {'; '.join(changes)}. Epoch {new_pass.epoch} starts afresh with the new order.")


@dataclass(frozen=True)
class Pass:
    """One iteration over a training loader: the steps from `start` to before `stop` of an epoch."""

    epoch: int
    start: int
    stop: int
    counts: bool = True  # False for a look at the data that must not move the position
    frozen: bool = False  # every epoch repeats the first
    began: int | None = None  # batches that the Trainer had completed when the epoch began
    trainer_epoch: int | None = None
    logged_step: int | None = None  # Lightning's number of the first optimiser step
    accumulate: int = 1
    lacks_data_state: bool = False  # the pass resumes in mid-epoch from a checkpoint that has no order record


class Position:
    """Where training stands: the latest pass, how far it has come, and the order that it follows."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.epoch = 0  # of the latest pass
        self.step = 0  # batches delivered in that epoch
        self.stop = 0  # batches that the epoch has in all
        self.order: OrderRecord | None = None  # that the epoch follows
        self.began: int | None = None  # batches that the Trainer had completed when the epoch began
        self.trainer_epoch: int | None = None  # the Trainer's number for the epoch
        self.open = True  # the next pass continues the epoch instead of beginning the next
        self.restored = False  # a checkpoint was loaded, and no pass has begun since
        self.asked_epoch: int | None = None  # by `loader.set_epoch`; not applied yet, since a Trainer may overrule it
        self.order_of_checkpoint: OrderRecord = {}  # as it was loaded, before a new ResumePlan replaced `order`
        self.marks: list[Mark] = []  # since the order last changed
        self.resumed_at: int | None = None  # the step at which the latest pass began, if it was restored
        self.ended_early = False  # a ResumePlan has ended the epoch, and one empty pass is still to come
        self.streams: StreamLedger | None = None

    def take_asked_epoch(self) -> None:
        if self.asked_epoch is not None:
            self.set_epoch(self.asked_epoch)
        self.asked_epoch = None

    def state_dict(self) -> dict[str, Any]:
        self.take_asked_epoch()
        state = {"epoch": self.epoch, "step": self.step, "stop": self.stop, "began": self.began, "order": self.order}
        added: dict[str, Any] = {"trainer epoch": self.trainer_epoch, "marks": list(map(asdict, self.marks))}
        added |= {} if self.streams is None else {"streams": self.streams.state()}
        return deepcopy({"version": _STATE_VERSION, **state, **added})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            is_later = isinstance(state.get("version"), int) and state["version"] > _STATE_VERSION
            raise ConfigError(
                f"The checkpoint's data state has version {state['version']}, from a later release. Upgrade wdsmodule."
                if is_later
                else f"A state with the keys {list(state)} is not a wdsmodule loader's. Pass what state_dict() gave."
            )
        self.epoch, self.step, self.stop, self.began = (state[name] for name in ("epoch", "step", "stop", "began"))
        self.order = deepcopy(state["order"])
        self.order_of_checkpoint = self.order or {}
        self.trainer_epoch = state.get("trainer epoch")
        self.marks = [Mark(**mark) for mark in state.get("marks", ())]
        self.streams = StreamLedger(state["streams"]) if "streams" in state else None
        self.open = self.restored = True
        self.asked_epoch, self.resumed_at, self.ended_early = None, None, False

    def upcoming(self) -> tuple[int, int]:
        """Return the epoch and step at which a pass would begin without a Trainer."""
        if self._was_only_looked_at:
            return self.epoch, self.step - 1
        finished = self.order is not None and self.step >= self.order["steps"] and not self.ended_early
        return (self.epoch, self.step) if self.open and not finished else (self.epoch + 1, 0)

    def abandoned(self) -> tuple[int, int] | None:
        """Return the epoch and step of an unfinished pass that the next pass would leave behind."""
        is_unfinished = not self.open and self.step < self.stop and not self._was_only_looked_at
        return (self.epoch, self.step) if is_unfinished else None

    @property
    def _was_only_looked_at(self) -> bool:
        """Scripts take one batch to look at after they have loaded a checkpoint, and then begin their loop."""
        return self.resumed_at == self.step - 1 and self.step < self.stop and not self.open

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming()[0]:
            self.epoch, self.step, self.open = epoch, 0, True
            self.ended_early = False

    def follow_trainer(self, trainer_epoch: int) -> None:
        """Move to the epoch that a Trainer announces.

        The two numbers may differ: beside a longer loader, ours takes several passes in each of the Trainer's epochs.
        """
        if self.trainer_epoch == trainer_epoch - 1 and self.order is not None:
            self.set_epoch(self.epoch + 1)
        elif self.trainer_epoch != trainer_epoch or not self.restored:
            self.set_epoch(trainer_epoch)

    def follow_plan(self, order: OrderRecord, step: int, began: int | None, *, ends_early: bool) -> None:
        """Go on at `step` of a changed order, which holds its ResumePlan."""
        vars(self).update(order=order, step=step, stop=order["steps"], began=began, marks=[], ended_early=ends_early)

    def enter_pass(self, start: int, stop: int, order: OrderRecord) -> bool:
        """Say whether a pass has any batch left, and refuse to go on with an epoch that followed another order."""
        goes_on = self.order is not None and (self.restored or start > 0)
        if goes_on and (changes := differences(self.order or {}, order)):
            if start >= self.stop > 0:  # the epoch was finished, however long the new order's epochs are
                return False
            has_shrunk_past_step = stop <= self.step < self.stop  # a Trainer takes such an epoch for finished
            if start or has_shrunk_past_step:
                raise self._refusal(changes, start or self.step)
        if self.ended_early:
            self.ended_early = self.open = False
        return start < stop

    def _refusal(self, changes: list[str], step: int) -> ConfigError:
        return ConfigError(
            f"The checkpoint was taken at step {step:,} of epoch {self.epoch}, and since then {'; '.join(changes)}. "
            f"The rest of that epoch would repeat some samples and miss others. {TO_GO_ON}"
        )

    def begin(self, new_pass: Pass, order: OrderRecord, mark: Mark | None) -> None:
        has_changed = self.order is not None and differences(self.order, order)
        marks = [] if has_changed else self.marks
        # One call, since a signal handler may save a checkpoint between any two statements.
        vars(self).update(
            epoch=new_pass.epoch,
            step=new_pass.start,
            stop=new_pass.stop,
            order=order,
            began=self.began if new_pass.began is None else new_pass.began,
            trainer_epoch=new_pass.trainer_epoch,
            marks=marks if mark is None else _with_mark(marks, mark),
            resumed_at=new_pass.start if self.restored and new_pass.trainer_epoch is None else None,
        )
        self.open = self.restored = False


def remarks_on_skipped_rest(position: Position) -> Iterator[Remark]:
    if position.resumed_at is not None and position.abandoned():
        yield Remark(
            f"Epoch {position.epoch} was restored at step {position.resumed_at:,} and left at step {position.step:,}, "
            "so its rest is skipped. To look at data without moving on, use loader.batch_at(epoch, step).",
        )


def log_costs_of_resume(order: OrderRecord, ranks: Ranks) -> None:
    lanes = max((layout["lanes"] for layout in order["layouts"] if layout["by_shard"]), default=0)
    if lanes not in (0, ranks.nodes):
        log.warning(
            f"The order was laid out for {lanes} nodes and is kept on {ranks.nodes}, which downloads more. "
            "Changing shuffle_window at an epoch's end lays it out anew."
        )


@dataclass(frozen=True)
class Mark:
    """Ties the logger's steps to batches, from `logged_step` until the next mark. A checkpoint keeps these fields."""

    logged_step: int
    epoch: int
    start: int
    stop: int
    accumulate: int
    ranks: int
    nodes: int
    excluded: str  # a digest of the excluded keys

    def at(self, logged_step: int) -> Mark:
        """Return the mark that a later step would have, if nothing changed."""
        per_epoch = -(-self.stop // self.accumulate)
        epochs, group = divmod(self.start // self.accumulate + logged_step - self.logged_step, per_epoch)
        start = self.start if logged_step == self.logged_step else group * self.accumulate
        return replace(self, logged_step=logged_step, epoch=self.epoch + epochs, start=start)

    @property
    def batches(self) -> range:
        """The batches that were accumulated into the optimiser step `logged_step`."""
        return range(self.start, min(self.stop, (self.start // self.accumulate + 1) * self.accumulate))


def mark_at(marks: list[Mark], logged_step: int) -> Mark | None:
    return next((mark.at(logged_step) for mark in reversed(marks) if mark.logged_step <= logged_step), None)


def _with_mark(marks: list[Mark], new: Mark) -> list[Mark]:
    """Drop the marks from `new`'s step on, and add `new` unless the earlier marks already predict it."""
    earlier = [mark for mark in marks if mark.logged_step < new.logged_step]
    return earlier if mark_at(earlier, new.logged_step) == new else [*earlier, new]
