"""What a resumed run does otherwise than its user may think, although its order goes on."""

from __future__ import annotations

import logging
import os

from wdsmodule.errors import warn
from wdsmodule.loading.ranks.position import OrderRecord, Pass, Position
from wdsmodule.sampling.schedule import Ranks

log = logging.getLogger("wdsmodule")


def tell_of_takeover(position: Position, this: Pass, order: OrderRecord, ranks: Ranks, own_seed: int) -> None:
    before = position.order_of_checkpoint
    if order["excluded"] < before.get("excluded", 0):
        warn(
            f"The checkpoint was trained with {before['excluded']:,} keys in exclude, and now there "
            f"are {order['excluded']:,}. Pass the earlier ones again, or their samples come back."
        )
    if before.get("joined") not in (None, order.get("joined")):
        warn("The joined data has changed since the checkpoint. The order goes on, with the new values.")
    if order["seed"] != own_seed and "PL_GLOBAL_SEED" in os.environ:
        warn(
            f"The global seed is now {own_seed}, but the data goes on with the checkpoint's seed, "
            f"{order['seed']}. To change it, set the DataModule's seed."
        )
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
