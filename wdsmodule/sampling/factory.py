"""From the arguments and the data's counts to a schedule, or to the reason why there is none."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.sections import Ordering
from wdsmodule.errors import ConfigError, listed
from wdsmodule.hashing import Groups, Purpose, seed_of
from wdsmodule.ids import Ids
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.evaluation import EvalSchedule, StoredShapeSchedule
from wdsmodule.sampling.order import Draws, Mixture, Shuffle, ShuffleLayout
from wdsmodule.sampling.queued_schedule import BucketedSources, QueuedSchedule, QueueLayout
from wdsmodule.sampling.samplers import sampler_in
from wdsmodule.sampling.schedule import Extent, Pacing, Ranks
from wdsmodule.sampling.training import (
    BucketSchedule,
    ChangedSchedule,
    Epochs,
    GlobalBatches,
    ResumePlan,
    SequenceSchedule,
    TrainSchedule,
)

log = logging.getLogger("wdsmodule")
_MOST_EVALUATED_SHARDS = 8  # that a node sorts into buckets together
ENDLESS = 1 << 40  # steps


@dataclass(frozen=True)
class ScheduleSettings:
    """All that decides a training schedule, apart from the data."""

    ordering: Ordering
    weights: tuple[float, ...] | None
    repeats: int
    seed: int
    ranks: Ranks
    shape: Shape
    plan: ResumePlan = field(default_factory=ResumePlan)
    fills_buckets: bool = True  # False in the order of a checkpoint up to 0.3, which leaves small buckets out
    queues: QueueLayout | None = None  # of buckets over a window of shards or over a mixture

    @property
    def rank_batch(self) -> int:
        return self.ordering.rank_batch_size(self.ranks.size, training=True)

    @property
    def global_batch(self) -> int:
        return self.rank_batch * self.ranks.size

    def batches(self, steps: int) -> GlobalBatches:
        sampler = sampler_in(self.ordering)
        size = sampler.group_size if sampler else 1
        if self.rank_batch % size:
            raise ConfigError(
                f"Each of {self.ranks.size} ranks has a batch of {self.rank_batch}, which is no whole number of groups "
                f"of {size}. Make the global batch a multiple of {size * self.ranks.size}."
            )
        return GlobalBatches(self.seed, self.ranks, self.rank_batch, steps, group_size=size)

    def steps_for(self, samples: int, origin: str) -> int:
        if self.ordering.pads:
            return math.ceil(samples / self.global_batch)
        if samples < self.global_batch:
            finding = f"train_size={samples:,} is" if self.ordering.train_size else f"{origin} has {samples:,} samples,"
            raise ConfigError(
                f"{finding} fewer than one global batch of {self.global_batch:,}. "
                "Lower batch_size, or set ddp_equalize='pad'."
            )
        return samples // self.global_batch

    def pacing(self, layouts: Sequence[ShuffleLayout]) -> Pacing:
        window = max(layout.window * layout.lanes for layout in layouts)
        by_shard = any(layout.by_shard for layout in layouts)
        return Pacing(window * self.repeats // self.global_batch, crosses_passes=not by_shard)


def stream_schedule(settings: ScheduleSettings, origin: str) -> TrainSchedule:
    size = settings.ordering.train_size
    steps = settings.steps_for(size, origin) if size else ENDLESS
    return TrainSchedule(settings.batches(steps), [settings.shape], Pacing())


def sequence_schedule(
    settings: ScheduleSettings,
    data: Extent,
    sources: Sequence[Extent],
    layouts: Sequence[ShuffleLayout],
    sampled: NDArray[Any] | None,
) -> TrainSchedule:
    """`data` joins the `sources`, of which there is one for each weight, or else a single one.

    `sampled` has the number that the sampler reads of each sample, if there is a sampler.
    """
    plan, ordering, sampler = settings.plan, settings.ordering, sampler_in(settings.ordering)
    batches = settings.batches(settings.steps_for(ordering.train_size or data.samples, data.origin))
    numbers = plan.numbers or (range(len(sources)) if settings.weights else [None])
    shuffles = [
        layout.shuffle(source, settings.seed if number is None else seed_of(settings.seed, Purpose.SOURCE, number))
        for number, source, layout in zip(numbers, sources, layouts, strict=True)
    ]

    def cut_for(global_batch: int, offsets: Sequence[int], shift: int) -> TrainSchedule:
        epochs = cut_epochs(
            data.samples,
            ordering.train_size,
            global_batch,
            pads=ordering.pads,
            is_drawn=bool(settings.weights or sampler),
            repeats=settings.repeats,
            lanes=max(layout.lanes for layout in layouts),
        )
        epochs = replace(epochs, nearby=any(layout.by_shard for layout in layouts))
        draws: Draws
        if settings.weights:
            draws = _mixture(settings, sources, shuffles, epochs.stride, global_batch, offsets)
        else:
            draws = shuffles[0]
            if sampler is not None and sampled is not None:
                draws = sampler.draws(sampled, seed=settings.seed, global_batch=global_batch)
            epochs = replace(epochs, first=offsets[0] if offsets else 0)
        shifted = replace(batches, shift=shift)
        return SequenceSchedule(shifted, settings.shape, settings.pacing(layouts), draws=draws, epochs=epochs)

    later = cut_for(batches.global_batch, plan.offsets, 0)
    if plan.batch is None:
        return later
    return ChangedSchedule(plan.epoch, cut_for(plan.batch, plan.offsets_then, plan.shift), later)


def cut_epochs(
    samples: int, train_size: int, global_batch: int, *, pads: bool, is_drawn: bool, repeats: int, lanes: int
) -> Epochs:
    length = train_size or samples
    is_one_pass = length == samples and not is_drawn
    if is_drawn or (length != samples and not pads):  # an endless sequence has no remainder to drop or pad
        length = (-(-length // global_batch) if pads else length // global_batch) * global_batch
    distinct = length if repeats == 1 else math.ceil(length / (lanes * repeats)) * lanes
    return Epochs(length, stride=samples if is_one_pass else distinct, repeats=repeats, lanes=lanes)


def _mixture(
    settings: ScheduleSettings,
    sources: Sequence[Extent],
    shuffles: list[Shuffle],
    period: int,
    global_batch: int,
    offsets: Sequence[int],
) -> Mixture:
    weights = settings.weights or ()
    distinct_per_batch = max(1, global_batch // settings.repeats)
    mixture = Mixture(
        shuffles, weights, period=period, batch_size=distinct_per_batch, seed=settings.seed, first=offsets or 0
    )
    _require_quotas(sources, weights, mixture.quotas, period)
    return mixture


def _require_quotas(sources: Sequence[Extent], weights: Sequence[float], quotas: Ids, period: int) -> None:
    for source, weight, quota in zip(sources, weights, quotas, strict=True):
        if weight and not quota:
            raise ConfigError(
                f"{source.origin} gets no sample of an epoch of {period:,} at the weight {weight}. "
                "Raise its weight or train_size."
            )


def bucket_schedule(
    settings: ScheduleSettings, data: Extent, buckets: Buckets, layouts: Sequence[ShuffleLayout]
) -> TrainSchedule:
    data.require_random_access("The checkpoint's order of buckets")
    fills = settings.fills_buckets and not settings.ordering.pads and data.samples >= settings.global_batch
    merges = fills and not buckets.are_stored
    of_id = np.asarray(buckets.of_id)
    groups = Groups(buckets.merged(of_id, settings.global_batch) if merges else of_id)
    steps_of_groups, left_out = np.divmod(groups.sizes, settings.global_batch)
    if settings.ordering.pads:
        steps_of_groups += left_out > 0
    elif fills:  # arrays cannot be cut to another shape, so a small bucket of them repeats its samples
        left_out[steps_of_groups == 0] = 0
        steps_of_groups = np.maximum(steps_of_groups, 1)
    if not steps_of_groups.any():
        raise ConfigError(
            f"{data.origin}: the fullest bucket has {groups.sizes.max():,} samples, fewer than one global batch of "
            f"{settings.global_batch:,}. Lower batch_size, use fewer buckets, or set ddp_equalize='pad'."
        )
    if not settings.ordering.pads and settings.ranks.rank == 0 and left_out.any():
        never = int(groups.sizes[steps_of_groups == 0].sum())
        always = f", {never:,} of them always, as their buckets hold less than a batch" if never else ""
        log.warning(
            f"{data.origin}: {len(groups.sizes)} buckets leave out {left_out.sum():,} of {data.samples:,} samples "
            f"each epoch{always}."
        )
    size = settings.ordering.train_size
    steps = int(steps_of_groups.sum()) if size in (0, data.samples) else settings.steps_for(size, data.origin)
    return BucketSchedule(
        settings.batches(steps),
        buckets.shapes,
        settings.pacing(layouts),
        groups=groups,
        steps_of_groups=steps_of_groups,
    )


def queued_schedule(
    settings: ScheduleSettings, data: BucketedSources, layout: QueueLayout, shuffles: Sequence[ShuffleLayout]
) -> TrainSchedule:
    origin = ", ".join(source.origin for source in data.sources)
    is_windowed = any(shuffle.by_shard for shuffle in shuffles)
    if settings.ordering.pads and not settings.weights:
        raise ConfigError(
            f"ddp_equalize='pad' would train on every sample of {origin} in each epoch, but buckets over a window of "
            "shards leave a few to other epochs. Unset it."
        )
    _require_quotas(data.sources, settings.weights or [1], data.quotas, data.period)
    size, left_out = settings.ordering.train_size, data.period - layout.batches * settings.global_batch
    is_one_period = not size or (not settings.weights and size == data.period)
    if settings.ranks.rank == 0 and left_out > 0 and is_one_period:
        log.warning(f"{origin}: the buckets leave out {left_out:,} of {data.period:,} samples, others in each epoch.")
    sizes = data.buckets.sizes
    merged = [bucket for bucket, target in enumerate(layout.merged_into) if target != bucket and sizes[bucket]]
    if settings.ranks.rank == 0 and merged:
        log.warning(
            f"{origin}: {sizes[merged].sum() / sizes.sum():.1%} of the samples are cut to another bucket, since "
            f"{listed([data.buckets.shapes[bucket] for bucket in merged])} would not fill a batch in time. To keep "
            "those, raise cache_gb or shuffle_window, or lower the batch size."
        )
    if settings.ranks.rank == 0 and layout.lanes < (lanes := max(shuffle.lanes for shuffle in shuffles)):
        log.warning(
            f"{origin}: the shards differ so much in their buckets that {lanes // layout.lanes} nodes download each. "
            "Raise cache_gb, or shuffle the samples with `wdsmodule pack`."
        )
    steps = layout.batches if is_one_period else settings.steps_for(size, origin)
    return QueuedSchedule(settings.batches(steps), data, layout, is_windowed=is_windowed)


def _in_windows(data: Extent, buckets: Buckets, ranks: Ranks) -> Buckets:
    """Going through all shards for each bucket would download them again and again."""
    shards_per_node = min(max(data.cache_limit // max(data.staged_bytes) // 2 - 1, 1), _MOST_EVALUATED_SHARDS)
    lanes = 1 if buckets.are_stored else ranks.nodes  # the ranks take stored shapes in turn
    windows = min(-(-len(data.staged_bytes) // (shards_per_node * lanes)), data.samples // ranks.size)
    return buckets.in_windows(np.arange(windows) * data.samples // windows, ranks.size)


def eval_schedule(
    data: Extent, *, size: int, batch_size: int, ranks: Ranks, shape: Shape, buckets: Buckets | None
) -> EvalSchedule:
    """`size` is the number of samples to evaluate, or 0 for all. `batch_size` is the rank's."""
    if size > data.samples:
        log.warning(f"val_size={size:,} is more than the {data.samples:,} samples of {data.origin}; all are used.")
    wanted = min(size or data.samples, data.samples)
    if wanted < ranks.size:
        raise ConfigError(
            f"{data.origin} gives {wanted} samples to evaluate, fewer than the {ranks.size} ranks, so some rank "
            "would have no batch. Use more samples or fewer devices."
        )
    data.require_room(data.cache_limit)
    if not data.remote:
        ranks = Ranks(ranks.rank, ranks.size)  # the order of local data does not depend on nodes
    if buckets is not None and wanted == data.samples and not data.fits_cache:
        buckets = _in_windows(data, buckets, ranks)
    schedule: EvalSchedule
    if buckets is not None and buckets.are_stored:
        schedule = StoredShapeSchedule(data.samples, wanted, ranks=ranks, batch_size=batch_size, buckets=buckets)
    else:
        schedule = EvalSchedule(data.samples, wanted, ranks=ranks, batch_size=batch_size, shape=shape, buckets=buckets)
    if shards := len(data.staged_bytes):
        schedule.pacing = Pacing(2 * schedule.steps * ranks.nodes // shards, crosses_passes=False)
    return schedule
