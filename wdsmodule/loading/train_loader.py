"""The training loader: which order it follows, and where in it a pass begins."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from wdsmodule.errors import warn
from wdsmodule.loading.agreement import EpochWatch, agreed
from wdsmodule.loading.bad_samples import BadSamples, Tally
from wdsmodule.loading.host import Host
from wdsmodule.loading.layout import Layout
from wdsmodule.loading.loader import Loader, LoaderSettings
from wdsmodule.loading.makers import Maker, StreamMaker
from wdsmodule.loading.planning import IndexedData, StreamedData
from wdsmodule.loading.position import Order, Position, differences, same_data
from wdsmodule.sampling.ranks import Ranks
from wdsmodule.sampling.schedules import BucketPlan, SequencePlan, Task, TrainPlan

log = logging.getLogger("wdsmodule")


class EndlessLoader(Loader):
    """Training batches. It has no length, which only `streaming=True` without `train_size` leaves it at."""

    def __init__(
        self,
        data: IndexedData | StreamedData,
        settings: LoaderSettings,
        host: Host,
        bad_samples: BadSamples,
        position: Position,
    ) -> None:
        super().__init__(settings, host, bad_samples)
        self.data = data
        self._position = position
        self._planned: tuple[Ranks, Order, TrainPlan] | None = None
        self._agreed: tuple[Ranks, int] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will be, or continue."""
        return self._position.upcoming()[0]

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A restored position within that epoch is kept."""
        self._position.set_epoch(epoch)

    @property
    def sampler(self) -> EndlessLoader:
        """Lets a loop written for DistributedSampler call `loader.sampler.set_epoch`."""
        if self.host.sets_epoch:
            raise AttributeError("sampler")
        return self

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Where Lightning announces an epoch, and where its DeepSpeed strategy looks for the batch size."""
        return SimpleNamespace(sampler=self.host, batch_size=self.settings.order.rank_batch(self.host.ranks()))

    def state_dict(self) -> dict[str, Any]:
        return self._position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position.load_state_dict(state)
        self.close()

    def _order(self, ranks: Ranks, first_ranks_seed: int | None = None) -> Order:
        """Describe the order to follow. What the user did not set is taken over from a checkpoint."""
        settings, before = self.settings.order, self._position.order
        order = {**self.data.described(), **settings.described(ranks), "seed": self._own_seed()}
        if settings.seed is None and before is not None:
            order["seed"] = before["seed"]
        elif settings.seed is None and first_ranks_seed is not None:
            order["seed"] = first_ranks_seed
        elif settings.seed is None and self._agreed:
            order["seed"] = self._agreed[1]
        if (
            before is not None
            and same_data(before, order)
            and all(before[name] == order[name] for name in ("shuffle_window", "train_weights"))
        ):
            return {**order, "layouts": before["layouts"]}
        return {**order, "layouts": [asdict(layout) for layout in self.data.layouts(settings, ranks)]}

    def _own_seed(self) -> int:
        seed = self.settings.order.seed
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed

    def plan(self) -> tuple[Order, TrainPlan]:
        ranks = self.host.ranks()
        order = self._order(ranks)
        if self._planned is None or self._planned[:2] != (ranks, order):
            self.close()
            layouts = [Layout(**layout) for layout in order["layouts"]]
            plan = self.data.plan(self.settings.order, ranks, order["seed"], layouts, self.settings.rendering.shape)
            self._planned = ranks, order, plan
        return {**order, "steps": self._planned[2].steps}, self._planned[2]

    def _agree(self) -> None:
        ranks = self.host.ranks()
        if self._agreed and self._agreed[0] == ranks:
            return

        def changes_from(first: Order) -> list[str]:
            mine = self._order(ranks, first["seed"])
            return differences(first, mine) or ["cache_gb differs"] * (first["layouts"] != mine["layouts"])

        self._agreed = ranks, agreed("training", self._order(ranks), changes_from)["seed"]

    def _tell_of_takeover(self, order: Order, ranks: Ranks) -> None:
        if ranks.rank == 0 and order["seed"] != self._own_seed() and self._position.restored:
            warn(
                f"The global seed is now {self._own_seed()}, but the data goes on with the checkpoint's seed, "
                f"{order['seed']}. To change it, set the DataModule's seed."
            )
        lanes = max((layout["lanes"] for layout in order["layouts"] if layout["by_shard"]), default=0)
        if ranks.rank == 0 and lanes not in (0, ranks.nodes) and self._position.restored:
            log.warning(
                f"The order was laid out for {lanes} nodes and is kept on {ranks.nodes}, which downloads more. "
                "Changing shuffle_window at an epoch's end lays it out anew."
            )

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls iter() to probe a loader, and before it has restored its counters.
        with self._closing_on_error():
            self._agree()
            order, plan = self.plan()
            this = self.host.next_pass(self._position, plan.steps)
            watch = None if self.host.sets_epoch else EpochWatch(order, this.epoch)
            if watch:
                watch.begin(self._position.abandoned())
            if this.counts:
                if not self._position.has_batches(this.start, this.stop, order):
                    return
                self._tell_of_takeover(order, plan.pace.ranks)
                self._position.begin(this.epoch, this.start, this.stop, order)
            what = f"Training epoch {this.epoch}, rank {plan.pace.ranks.rank}"
            tally = Tally(self._bad_samples, what, this.stop * plan.batch_size, shuffled=True)
            for step in range(this.start, this.stop):
                if watch:
                    watch.check(step, step - this.start)
                task = Task(0 if this.frozen else this.epoch, step, this.stop)
                delivery, batch = self._deliver(task)
                tally.add(delivery.bad, delivery.size)
                if step + 1 == this.stop:  # Lightning does not come back after the last batch
                    tally.summarise("replaced")
                if this.counts:
                    self._position.step = step + 1
                yield batch
                del delivery, batch

    def _maker(self, first: Task) -> Maker:
        data, order, plan = self.data, self.settings.order, self.plan()[1]
        if isinstance(data, StreamedData):
            return StreamMaker(data.streams, order.weights, order.shuffle_window, plan, self.settings.rendering, first)
        assert isinstance(plan, (SequencePlan, BucketPlan))
        return self._indexed_maker(data.dataset, plan)


class TrainLoader(EndlessLoader):
    """Training batches; each pass is the next epoch."""

    def __len__(self) -> int:
        return self.plan()[1].steps
