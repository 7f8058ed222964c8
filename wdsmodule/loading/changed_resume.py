"""on_changed_resume="continue": works out the ResumePlan that leads from a checkpoint's order to today's."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from itertools import count, product

from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.ids import apportion
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.ranks import OrderRecord
from wdsmodule.loading.resume import Position, differences
from wdsmodule.sampling.factory import cut_epochs
from wdsmodule.sampling.order import turns_taken
from wdsmodule.sampling.samplers import sampler_of
from wdsmodule.sampling.training import Epochs, ResumePlan


def plan_of(order: OrderRecord) -> ResumePlan:
    return ResumePlan(**order.get("course", {}))  # "course" is the plan's key in checkpoints, and must stay


@dataclass(frozen=True)
class Change:
    """How a restored epoch goes on under another order."""

    order: OrderRecord  # today's, with the ResumePlan in it
    step: int
    ends_early: bool
    notice: str


def planned_change(position: Position, now: OrderRecord, driver: Driver, *, may_go_on: bool) -> Change | None:
    """Return None if the order has stayed, or if nothing of the epoch was trained on.

    Without `may_go_on`, the epoch ends where the checkpoint was taken, even if only the batch size has changed.
    """
    before = position.order
    if before is None or not (changes := differences(before, now)):
        return None
    step = driver.step_reached(position)
    if not step:
        return None
    is_whole = step >= position.stop
    plan = _changed_plan(before, now, position.epoch, step, may_go_on=may_go_on and not is_whole)
    if plan.step >= driver.step_limit():
        plan = _changed_plan(before, now, position.epoch, step, may_go_on=False)
    ends = plan.step >= now["steps"]
    outcome = (
        f"ends at step {step:,}, and the next follows the new order"
        if ends
        else f"goes on with its next sample, as step {plan.step:,} of {now['steps']:,}"
    )
    since = "the checkpoint" if position.restored else "the last epoch began"
    notice = f"Since {since}, {'; '.join(changes)}. Epoch {position.epoch} {outcome}."
    return Change({**now, "course": asdict(plan)}, plan.step, ends and not is_whole, notice)


def refuse_lost_step(position: Position, now: OrderRecord, epoch: int, step: int) -> None:
    """Refuse to replay a step that today's order does not give as the run had it."""
    plan = plan_of(now)
    if position.order is not None and position.restored and (changes := differences(position.order, now)):
        raise ConfigError(f"Since the checkpoint, {'; '.join(changes)}. Restore those to get its batches.")
    if epoch < 0 or not 0 <= step < now["steps"]:
        raise ConfigError(f"There is no step {step} of epoch {epoch}. Give 0 to {now['steps'] - 1}.")
    if (epoch, step) < (plan.epoch, plan.step):
        raise ConfigError(
            f"The order was changed in epoch {plan.epoch}, after this step. Take a checkpoint from before the "
            "change, and its settings."
        )


@dataclass(frozen=True)
class _EpochCut:
    """How one epoch is cut from an order's endless sequence of draws."""

    order: OrderRecord
    epoch: int
    batch: int  # the global batch that the epoch was cut for
    offsets: list[int]  # added to each source's draws
    shift: int = 0  # added to the epoch's positions

    @classmethod
    def of(cls, order: OrderRecord, epoch: int) -> _EpochCut:
        plan, zeros = plan_of(order), [0] * len(order["layouts"])
        if plan.epoch == epoch and plan.batch is not None:
            return cls(order, epoch, plan.batch, plan.offsets_then or zeros, plan.shift)
        return cls(order, epoch, order["global batch"], plan.offsets or zeros)

    @property
    def epochs(self) -> Epochs:
        order = self.order
        return cut_epochs(
            order["samples"],
            order["train_size"],
            self.batch,
            pads=order["ddp_equalize"] == "pad",
            is_drawn=_is_drawn(order),
            repeats=order["repeats"],
            lanes=max(layout["lanes"] for layout in order["layouts"]),
        )

    @property
    def quotas(self) -> list[int]:
        return apportion(self.order["train_weights"] or [1], self.epochs.stride).tolist()

    def next_draws(self, position: int) -> list[int]:
        """Return where each source stands once the epoch has come to `position`."""
        epochs = self.epochs
        draws = min(epochs.stride, -(-position // (epochs.lanes * epochs.repeats)) * epochs.lanes)
        taken = [draws]
        if weights := self.order["train_weights"]:
            quotas, batch = apportion(weights, epochs.stride), max(1, self.batch // epochs.repeats)
            taken = turns_taken(quotas, draws, lanes=epochs.lanes, batch_size=batch)
        return [
            offset + self.epoch * quota + turns
            for offset, quota, turns in zip(self.offsets, self.quotas, taken, strict=True)
        ]


def _is_drawn(order: OrderRecord) -> bool:
    return bool(order["train_weights"] or order["balance_classes"] or order.get("sampler"))


def _is_sequence(order: OrderRecord) -> bool:
    """Say whether the draws are one sequence, whatever the batch size."""
    has_groups = order.get("sampler") and sampler_of(order["sampler"]).group_size > 1
    return order["samples"] is not None and not order["buckets"] and not has_groups


def _seed_numbers(order: OrderRecord) -> list[int | None]:
    """Return the number that seeds each source's shuffle. A lone source without a weight has None."""
    return plan_of(order).numbers or (list(range(len(order["layouts"]))) if order["train_weights"] else [None])


def _changed_plan(before: OrderRecord, now: OrderRecord, epoch: int, step: int, *, may_go_on: bool) -> ResumePlan:
    """`step` batches of `epoch` were trained on. The plan's step is `now["steps"]` if that epoch ends there."""
    if not _is_sequence(before) or not _is_sequence(now):
        return ResumePlan(epoch, now["steps"])
    cut, batch = _EpochCut.of(before, epoch), now["global batch"]
    position = step * before["global batch"] + cut.shift
    if not may_go_on or differences({**before, "global batch": batch}, now):  # more than the batch size has changed
        return _with_sources_continued(ResumePlan(epoch, now["steps"]), before, now, cut.next_draws(position))
    left = max(0, cut.epochs.length - position)
    steps_left = min(now["steps"], -(-left // batch) if now["ddp_equalize"] == "pad" else left // batch)
    first = now["steps"] - steps_left
    plan = ResumePlan(epoch, first, batch=cut.batch, shift=position - first * batch, offsets_then=cut.offsets)
    return _with_sources_continued(plan, before, now, cut.next_draws(position + steps_left * batch))


def _with_sources_continued(
    plan: ResumePlan, before: OrderRecord, now: OrderRecord, next_draws: list[int]
) -> ResumePlan:
    """Have each source that has stayed begin the next epoch with its next draw, and a new one with its first."""
    # A checkpoint of release 0.2 does not list its sources.
    sources_before = before.get("sources") or (now["sources"] if same_data(before, now) else [])
    numbers_and_draws = list(zip(_seed_numbers(before), next_draws, strict=True))
    stayed = _places_before(sources_before if len(sources_before) == len(next_draws) else [], now["sources"])
    unused = (number for number in count() if number not in _seed_numbers(before))
    is_one_pass = not _is_drawn(now) and now["train_size"] in (0, now["samples"])
    numbers, offsets = [], []
    for place, quota in enumerate(_EpochCut.of(now, plan.epoch + 1).quotas):
        number, draw = numbers_and_draws[stayed[place]] if place in stayed else (next(unused), 0)
        numbers.append(number)
        offsets.append(0 if is_one_pass else draw - (plan.epoch + 1) * quota)
    return replace(plan, numbers=numbers, offsets=offsets)


def _places_before(before: list[OrderRecord], now: list[OrderRecord]) -> dict[int, int]:
    """Map the place in train_dir of each source that has stayed to its place in the checkpoint.

    Among sources with the same fingerprints, those whose first file is the same too are paired first.
    """
    pairs = [
        (new, old) for new, old in product(range(len(now)), range(len(before))) if same_data(before[old], now[new])
    ]
    stayed: dict[int, int] = {}
    for new, old in sorted(pairs, key=lambda pair: now[pair[0]].get("first") != before[pair[1]].get("first")):
        if new not in stayed and old not in stayed.values():
            stayed[new] = old
    return stayed
