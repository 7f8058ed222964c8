"""The training loader: which order it follows, and where in it a pass begins."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.batch import SampleRecord
from wdsmodule.loading.builders import BatchBuilder, IndexedBuilder
from wdsmodule.loading.changed_resume import Change, plan_of, planned_change, refuse_lost_step
from wdsmodule.loading.device import Placement
from wdsmodule.loading.driver import Driver, state_that_lightning_drops
from wdsmodule.loading.feeder import Delivery, InlineFeeder
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.ranks import EpochWatch, OrderRecord, agreed, count_over_ranks
from wdsmodule.loading.render import Rendering
from wdsmodule.loading.resume import (
    Mark,
    Pass,
    Position,
    differences,
    doubts_about_new_order,
    doubts_of_resume,
    log_costs_of_resume,
    remarks_on_seed,
    remarks_on_skipped_rest,
)
from wdsmodule.loading.training_data import TrainingData
from wdsmodule.parallel import cores
from wdsmodule.sampling.factory import ENDLESS, ScheduleSettings
from wdsmodule.sampling.order import ShuffleLayout
from wdsmodule.sampling.queued_schedule import QueueLayout
from wdsmodule.sampling.samplers import ClassBalancedSampler, Sampler, as_mapping, sampler_in
from wdsmodule.sampling.schedule import Ranks, Task
from wdsmodule.sampling.training import TrainSchedule

log = logging.getLogger("wdsmodule")

_BATCHES_OF_A_GLANCE = 1  # which a script may look at before its process group exists
_TOLERATED_SHARE = 0.1  # of the time, spent waiting for batches
_SHORTEST_EPOCH_S = 10.0  # waiting in a shorter epoch is not worth a warning
_LONGEST_SILENCE_S = 600.0  # after this long, warn in mid-epoch, since an epoch may last for days


class ResumableLoader(Loader):
    """What training loaders share, whether or not their epochs end."""

    def __init__(
        self,
        data: TrainingData,
        rendering: Rendering,
        driver: Driver,
        bad_samples: BadSamples,
        *,
        position: Position,
    ) -> None:
        super().__init__(rendering, driver, bad_samples)
        self.dataset = data.samples(rendering)
        self._data = data
        self._position = position
        self._scheduled: tuple[Ranks, OrderRecord, TrainSchedule] | None = None
        self._agreed: tuple[Ranks, int] | None = None  # the ranks when the order was checked, and rank 0's seed
        self._trainer_epoch: int | None = None  # announced by a Trainer that got this loader without its DataModule
        self._has_told_of_waiting = False
        self.compared_order: OrderRecord = {}  # of the checkpoint that the DataModule made this loader follow

    @property
    def indexed_data(self) -> Dataset | None:
        return self._data.dataset

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will be, or continue."""
        return self._foreseen_position().upcoming()[0]

    @property
    def step(self) -> int:
        """How many batches of the current epoch have been handed over, also before a checkpoint."""
        position = self._foreseen_position()
        return position.upcoming()[1] if position.open else position.step

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A restored position within that epoch is kept."""
        self._position.asked_epoch = epoch

    def _announce_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch, just after `sampler.set_epoch` if there is a `sampler`."""
        if not self.driver.is_trainer and self._position.order is None and (state := state_that_lightning_drops(self)):
            self._position.load_state_dict(state)
        self._position.asked_epoch = None
        self._follow_changes(may_go_on=self.driver.is_trainer)
        if self.driver.is_trainer:
            self.driver.set_epoch(epoch)
        else:
            self._position.follow_trainer(epoch)
            self._trainer_epoch = epoch

    def _foreseen_position(self) -> Position:
        """Do what `_settled_position` does, but on a copy, since a Trainer may yet take this loader over."""
        position = copy(self._position)
        if not self.driver.is_trainer and (change := self._pending_change(may_go_on=True)):
            position.follow_plan(change.order, change.step, None, ends_early=change.ends_early)
        position.take_asked_epoch()
        return position

    def _settled_position(self) -> Position:
        """Apply a pending ResumePlan and the epoch that `set_epoch` asked for, and return the position."""
        if not self.driver.is_trainer:
            self._follow_changes(may_go_on=True)
        self._position.take_asked_epoch()
        return self._position

    @property
    def _goes_on_after_changes(self) -> bool:
        return self.rendering.config.ordering.on_changed_resume == "continue"

    def _pending_change(self, *, may_go_on: bool) -> Change | None:
        position = self._position
        if position.order is None:
            return None
        has_finished_epoch = (self.driver.step_reached(position) or 0) >= position.stop
        if not has_finished_epoch and not (position.restored and self._goes_on_after_changes):
            return None
        return planned_change(position, self._order_and_schedule()[0], self.driver, may_go_on=may_go_on)

    def _compare_with_checkpoint(self) -> None:
        if not self._position.restored or not (before := self._position.order_of_checkpoint):
            return
        order, data = self._order_and_schedule()[0], self._data.dataset
        keeps_held_out = not order["holds out"] or same_data(before, order)
        is_honest = self.compared_order == before or (keeps_held_out and (data is None or data.keeps_labels(before)))
        self._doubts.settle(doubts_of_resume(before, order, goes_on=self._goes_on_after_changes, is_honest=is_honest))

    def _follow_changes(self, *, may_go_on: bool) -> None:
        self._compare_with_checkpoint()
        if change := self._pending_change(may_go_on=may_go_on):
            began = self.driver.go_to_step(self._position, change.step, ends_early=change.ends_early)
            self._position.follow_plan(change.order, change.step, began, ends_early=change.ends_early)
            if self._ranks().rank == 0:
                log.warning(change.notice)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Return this rank's batch of that step, exactly as a pass gives it. The position stays where it is."""
        return self.replayed(epoch, step)[0]

    def replayed(self, epoch: int, step: int) -> tuple[Any, list[SampleRecord]]:
        self._settled_position()
        order, schedule = self._order_and_schedule()
        if (data := self._data.dataset) is None:
            raise ConfigError("A stream has no fixed steps. Leave streaming unset, and run `wdsmodule index` once.")
        refuse_lost_step(self._position, order, epoch, step)
        builder = IndexedBuilder(data, schedule, self.rendering, keeps_records=True)
        # Make a new destination, since the feeder of a running pass may be using the loader's.
        destination = Placement.on(self._device or self.driver.device()).destination()
        with closing(InlineFeeder(builder, 0)) as feeder:
            delivery = feeder.get(Task(epoch, step, step + 1), destination)
        return destination.hand_over(delivery.prepared), delivery.records

    @property
    def sampler(self) -> ResumableLoader:
        """Lets a loop written for DistributedSampler call `loader.sampler.set_epoch`."""
        if self.driver.is_trainer:
            raise AttributeError("sampler")
        return self

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Where Lightning announces an epoch, and where its DeepSpeed strategy looks for the batch size."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._announce_epoch), batch_size=self.batch_size)

    def state_dict(self) -> dict[str, Any]:
        return self._position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position.load_state_dict(state)
        self._trainer_epoch = None  # the loop that goes on from here may be the user's own
        self.close()

    def largest_batch(self) -> int:
        """Return the most samples that a global batch can have without padding."""
        return min(self.rendering.config.ordering.train_size or ENDLESS, self._data.largest_batch())

    def schedule(self) -> TrainSchedule:
        return self._order_and_schedule()[1]

    def _order_and_schedule(self) -> tuple[OrderRecord, TrainSchedule]:
        ranks = self._ranks()
        order = self._order(ranks)
        if self._scheduled is None or self._scheduled[:2] != (ranks, order):
            self.close()
            self._scheduled = ranks, order, self._data.schedule(self._settings(order, ranks), _layouts_of(order))
        schedule = self._scheduled[2]
        return {**order, "steps": schedule.steps}, schedule

    def _order(self, ranks: Ranks, first_ranks_seed: int | None = None) -> OrderRecord:
        """Describe the order to follow, under the names by which the user is told of a change.

        The keys are a stored format. What the user did not set is taken over from a checkpoint.
        """
        ordering, weights = self.rendering.config.ordering, self.rendering.config.paths.train_weights
        order = {
            **self._data.description(),
            "global batch": self.batch_size * ranks.size,
            "train_size": ordering.train_size,
            "ddp_equalize": "pad" if ordering.pads else "drop",
            "train_weights": list(weights) if weights else None,
            **_record_of(sampler_in(ordering)),
            "repeats": self._repeats(),
            "shuffle_window": ordering.shuffle_window,
            "seed": self._seed(first_ranks_seed),
            "holds out": bool(self.rendering.config.selection.val_split),
            "excluded": len(self.rendering.config.selection.exclude),
            "fills buckets": True,
        }
        before = self._position.order or {}
        has_layouts = before and same_data(before, order)
        if has_layouts and all(before[name] == order[name] for name in ("shuffle_window", "train_weights")):
            order["layouts"] = before["layouts"]
        else:
            order["layouts"] = list(map(asdict, self._data.layouts(ordering.shuffle_window, ranks)))
        if before and not differences(before, order):  # these hold until the next change
            order["fills buckets"] = before.get("fills buckets", False)
            return order | {name: before[name] for name in ("course", "queues") if name in before}
        queues = self._data.queue_layout(self._settings(order, ranks), _layouts_of(order))
        return order if queues is None else order | {"queues": asdict(queues)}

    def _settings(self, order: OrderRecord, ranks: Ranks) -> ScheduleSettings:
        config = self.rendering.config
        return ScheduleSettings(
            config.ordering,
            weights=config.paths.train_weights,
            repeats=order["repeats"],
            seed=order["seed"],
            ranks=ranks,
            shape=self.rendering.shape,
            plan=plan_of(order),
            fills_buckets=order["fills buckets"],
            queues=QueueLayout(**order["queues"]) if "queues" in order else None,
        )

    def _repeats(self) -> int:
        """Arrays get no augmentation, so repeating them would only leave others out."""
        recipe, dataset, position = self.rendering.recipe, self._data.dataset, self._position
        holds_arrays = dataset is not None and dataset.holds_arrays
        # Release 0.1 did repeat arrays, and none up to 0.3 repeated beside a transform. Their epochs end as they began.
        is_mid_epoch = 0 < position.step < position.stop
        if recipe.repeats > 1 and (holds_arrays or recipe.is_users_code) and position.order and is_mid_epoch:
            return position.order["repeats"]
        return 1 if holds_arrays and not recipe.is_users_code else recipe.repeats

    def _seed(self, first_ranks_seed: int | None) -> int:
        if self.rendering.config.ordering.seed is not None:
            return self.rendering.config.ordering.seed_of_run
        if self._position.order is not None:
            return self._position.order["seed"]
        if first_ranks_seed is not None:
            return first_ranks_seed
        return self._agreed[1] if self._agreed else self.rendering.config.ordering.seed_of_run

    @property
    def seed(self) -> int:
        """The seed of the order and of the augmentation."""
        return self._seed(None)

    def _agree(self) -> None:
        """Refuse an order that differs from rank 0's, and note rank 0's seed."""
        ranks = self._ranks()
        if self._agreed and self._agreed[0] == ranks:
            return

        def changes_from(first: OrderRecord) -> list[str]:
            order = self._order(ranks, first["seed"])
            changes = differences(first, order)
            if not changes and any(first.get(name) != order.get(name) for name in ("layouts", "queues")):
                changes.append("cache_gb differs")  # nothing else can change the shuffle's window
            return changes

        self._agreed = ranks, agreed("training", self._order(ranks), changes_from)["seed"]

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls iter() to probe a loader, and before it has restored its counters.
        with self._closing_on_error():
            self._agree()
            self._doubts.settle(remarks_on_skipped_rest(self._settled_position()))
            order, schedule = self._order_and_schedule()
            ranks = schedule.batches.ranks
            new_pass = self.driver.next_pass(self._position, schedule.steps)
            if self._trainer_epoch is not None:
                new_pass = replace(new_pass, trainer_epoch=self._trainer_epoch)
            watch = None if self.driver.is_trainer else EpochWatch(order, new_pass.epoch)
            if watch:
                watch.begin(self._position.abandoned())
            if new_pass.counts:
                if not self._position.enter_pass(new_pass.start, new_pass.stop, order):
                    return
                if ranks.rank == 0 and self._position.restored:
                    self._doubts.settle(remarks_on_seed(order, self.rendering.config.ordering.seed_of_run))
                    log_costs_of_resume(order, ranks)
                self._doubts.settle(doubts_about_new_order(self._position, new_pass, order))
                self._position.begin(new_pass, order, self._mark(new_pass, ranks))
            tally = self._tally(f"Training epoch {new_pass.epoch}, rank {ranks.rank}", len(self.indexed_data or ()))
            is_remote = self.indexed_data is None or self.indexed_data.remote
            wait_timer = _WaitTimer(partial(_likeliest_remedy, self.rendering, ranks, is_remote=is_remote))
            for step in range(new_pass.start, new_pass.stop):
                if step == new_pass.start + _BATCHES_OF_A_GLANCE:
                    self._doubts.settle(self.driver.doubts())
                if watch:
                    watch.check(step, step - new_pass.start)
                with wait_timer.for_batch():
                    delivery, batch = self._deliver(Task(0 if new_pass.frozen else new_pass.epoch, step, new_pass.stop))
                if not self._has_told_of_waiting:
                    self._has_told_of_waiting = wait_timer.warn_if_long(
                        new_pass.epoch, ranks.rank, at_end=step + 1 == new_pass.stop
                    )
                tally.add(delivery.bad, delivery.bad_ids, delivery.size)
                if step + 1 == new_pass.stop:  # Lightning does not come back after the last batch
                    self._end_pass(tally, "replaced")
                self._note_streamed(delivery)
                if new_pass.counts:
                    self._position.step = step + 1
                yield batch
                del delivery, batch

    def _note_streamed(self, delivery: Delivery) -> None:
        if delivery.spots and (streams := self._position.streams):
            streams.gathers = not self.driver.is_trainer or self._ranks().rank == 0
            streams.add(delivery.spots)

    def _mark(self, new_pass: Pass, ranks: Ranks) -> Mark | None:
        if new_pass.logged_step is None or new_pass.frozen:
            return None
        excluded = self.rendering.config.selection.exclude.digest
        steps = new_pass.logged_step, new_pass.epoch, new_pass.start, new_pass.stop, new_pass.accumulate
        return Mark(*steps, ranks.size, ranks.nodes, excluded)

    def _builder(self, first: Task) -> BatchBuilder:
        assert self._scheduled is not None
        return self._data.builder(self._scheduled[2], self.rendering, first, self._position)


def _record_of(sampler: Sampler | None) -> OrderRecord:
    """The sampler that `balance_classes` stands for is stored under that name."""
    if sampler is None or sampler == ClassBalancedSampler():
        return {"balance_classes": sampler is not None, "sampler": None}
    return {"balance_classes": False, "sampler": as_mapping(sampler)}


def _layouts_of(order: OrderRecord) -> list[ShuffleLayout]:
    return [ShuffleLayout(**layout) for layout in order["layouts"]]


class TrainLoader(ResumableLoader):
    """Training batches; each pass is the next epoch. A DataModule makes it."""

    def __len__(self) -> int:
        return self.schedule().steps


class EndlessTrainLoader(ResumableLoader):
    """The training batches of `streaming=True` without `train_size`. It has no length."""


class _WaitTimer:
    """Measures how long training waits for batches. It reads only the host's clock, so it makes no GPU wait.

    Only the first rank and epoch that wait too long give a warning.
    """

    def __init__(self, remedy: Callable[[], str]) -> None:
        self._remedy = remedy
        self._began: float | None = None
        self._waited_s = 0.0

    @contextmanager
    def for_batch(self) -> Iterator[None]:
        asked = time.monotonic()
        yield
        if self._began is None:  # the first batch has to start the workers
            self._began = time.monotonic()
        else:
            self._waited_s += time.monotonic() - asked

    def warn_if_long(self, epoch: int, rank: int, *, at_end: bool) -> bool:
        """Warn if training has waited too long. Return whether it has, even if another rank gave the warning."""
        elapsed_s = time.monotonic() - (self._began or 0)
        if elapsed_s < (_SHORTEST_EPOCH_S if at_end else _LONGEST_SILENCE_S):
            return False
        share = self._waited_s / elapsed_s
        if share > _TOLERATED_SHARE and count_over_ranks("waiting", [str(rank)]) in (None, 1):
            log.warning(f"Training waited for data during {share:.0%} of epoch {epoch}. {self._remedy()}")
        return share > _TOLERATED_SHARE


def _likeliest_remedy(rendering: Rendering, ranks: Ranks, *, is_remote: bool) -> str:
    workers, rank_cores = rendering.config.loading.num_workers, max(1, cores() // ranks.per_node)
    if workers < rank_cores:
        return f"Raise num_workers from {workers} towards {rank_cores}, the cores of this rank."
    if is_remote:
        return "Raise cache_gb until the shards fit, or read a local copy."
    return "Give each rank more cores, or `wdsmodule pack --resize` the images; `wdsmodule bench` shows what is slow."
