"""Doubts about a pass that follows a checkpoint or a change, and what such a pass costs."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator

from wdsmodule.doubts import Doubt
from wdsmodule.loading.ranks.position import OrderRecord, Pass, Position, differences
from wdsmodule.sampling.schedule import Ranks

log = logging.getLogger("wdsmodule")


def lost_rest(position: Position) -> Iterator[Doubt]:
    if position.resumed_at is not None and position.abandoned():
        yield Doubt(
            "inexact_resume",
            f"Epoch {position.epoch} was restored at step {position.resumed_at:,} and left at step {position.step:,}, "
            "so its rest is skipped.",
            "To look at data without moving on, use loader.batch_at(epoch, step).",
        )


def new_order(position: Position, this: Pass, order: OrderRecord) -> Iterator[Doubt]:
    if this.lacks_data_state:
        finding = (
            f"The checkpoint has no data state, so the rest of epoch {this.epoch} may repeat samples seen before it."
        )
        yield Doubt("inexact_resume", finding, "For an exact resume, take a checkpoint of a run with this DataModule.")
    if position.order is None or not (changes := differences(position.order, order)):
        return
    is_drawn = order["train_weights"] or order["train_size"]
    is_only_the_batch = len(changes) == 1 and changes[0].startswith("global batch")
    if is_only_the_batch and not is_drawn and not position.restored:
        return  # each epoch covers the data all the same
    since = "the checkpoint" if position.restored else "the last epoch"
    way = "set" if position.restored else "resume from a checkpoint with"
    yield Doubt(
        "changed_training",
        f"Since {since}, {'; '.join(changes)}. Epoch {this.epoch} starts afresh with the new order.",
        f"To have each source go on where it was, {way} on_changed_resume='continue'." if is_drawn else "",
    )


def changes_beside_order(position: Position, order: OrderRecord, seed_of_run: int) -> Iterator[Doubt]:
    """Find what differs from the checkpoint's run, although its order goes on."""
    before = position.order_of_checkpoint
    if order["excluded"] < before.get("excluded", 0):
        yield Doubt(
            "changed_training",
            f"The checkpoint was trained with {before['excluded']:,} keys in exclude, and now there are "
            f"{order['excluded']:,}.",
            "Pass the earlier ones again, or their samples come back.",
        )
    if before.get("joined") not in (None, order.get("joined")):
        yield Doubt(
            "changed_training",
            "The joined data has changed since the checkpoint. The order goes on, with the new values.",
            "Unless that is meant, restore the old data.",
        )
    if order["seed"] != seed_of_run and "PL_GLOBAL_SEED" in os.environ:
        yield Doubt(
            "changed_training",
            f"The global seed is now {seed_of_run}, but the data goes on with the checkpoint's seed, {order['seed']}.",
            "To change it, set the DataModule's seed.",
        )


def log_costs_of_resume(position: Position, this: Pass, order: OrderRecord, ranks: Ranks) -> None:
    before = position.order_of_checkpoint
    if (lost := this.start % this.accumulate) and before.get("global batch") == order["global batch"]:
        log.warning(
            f"The checkpoint was taken {lost} batches into an accumulated step. Lightning does not save their "
            "gradients, so that step is taken without them."
        )
    lanes = max((layout["lanes"] for layout in order["layouts"] if layout["by_shard"]), default=0)
    if lanes not in (0, ranks.nodes):
        log.warning(
            f"The order was laid out for {lanes} nodes and is kept on {ranks.nodes}, which downloads more. "
            "Changing shuffle_window at an epoch's end lays it out anew."
        )
