"""From the user's settings and the data's counts to a plan, or to the reason why there is none."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsmodule.dataset.catalog import labels_of
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.stream import ShardStream
from wdsmodule.errors import ConfigError, warn
from wdsmodule.hashing import Groups, Purpose, seed_of
from wdsmodule.loading.layout import Layout, cache_demand, check_cache, choose_layout
from wdsmodule.sample import GIB, Shape
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.order import Balanced, Mixture
from wdsmodule.sampling.ranks import Ranks, rank_batch_size
from wdsmodule.sampling.schedules import BucketPlan, Draws, Epochs, EvalPlan, Pace, SequencePlan, TrainPlan
from wdsmodule.storage.cache import digest_of

log = logging.getLogger("wdsmodule")
ENDLESS = 1 << 40  # steps


@dataclass(frozen=True)
class OrderSettings:
    """The DataModule's arguments that decide which samples come when."""

    batch_size: int | None = None
    per_device_batch_size: int | None = None
    seed: int | None = None
    size: int = 0  # samples per epoch; 0: all
    pad: bool = False
    weights: tuple[float, ...] | None = None
    balance_classes: bool = False
    repeats: int = 1
    shuffle_window: int | None = None
    cache_bytes: int = 0

    def rank_batch(self, ranks: Ranks) -> int:
        return rank_batch_size(self.batch_size, self.per_device_batch_size, ranks)

    def steps(self, samples: int, ranks: Ranks, origin: str) -> int:
        batch = self.rank_batch(ranks) * ranks.size
        if samples < batch and not self.pad:
            finding = f"train_size={samples:,} is" if self.size else f"{origin} has {samples:,} samples,"
            raise ConfigError(
                f"{finding} fewer than one global batch of {batch:,}. Lower batch_size, or set ddp_equalize='pad'."
            )
        return -(-samples // batch) if self.pad else samples // batch

    def described(self, ranks: Ranks) -> dict[str, Any]:
        """What a checkpoint keeps of them, under the names by which the user is told of a change."""
        return {
            "global batch": self.rank_batch(ranks) * ranks.size,
            "train_size": self.size,
            "ddp_equalize": "pad" if self.pad else "drop",
            "train_weights": self.weights and list(self.weights),
            "balance_classes": self.balance_classes,
            "repeats": self.repeats,
            "shuffle_window": self.shuffle_window,
        }


class IndexedData:
    """Training data with counts: one data set for each weighted source, or a single one."""

    def __init__(self, sources: Sequence[Dataset], buckets: Buckets | None = None) -> None:
        self.sources = sources
        self.dataset = Dataset([part for source in sources for part in source.parts])
        self.buckets = buckets

    def described(self) -> dict[str, Any]:
        buckets = self.buckets and digest_of(list(self.buckets.shapes), np.bincount(self.buckets.of_id).tolist())
        return {**self.dataset.description, "buckets": buckets}

    def layouts(self, settings: OrderSettings, ranks: Ranks) -> list[Layout]:
        room = settings.cache_bytes
        if cache_demand(self.dataset) > room:
            room //= sum(bool(source.staged_shards) for source in self.sources)
        return [choose_layout(source, settings.shuffle_window, ranks.nodes, room) for source in self.sources]

    def plan(self, settings: OrderSettings, ranks: Ranks, seed: int, layouts: list[Layout], shape: Shape) -> TrainPlan:
        if self.buckets or settings.balance_classes:
            _require_random_access(self.dataset, settings, "aspect_buckets" if self.buckets else "balance_classes")
        plan: TrainPlan
        if self.buckets:
            plan = self._bucket_plan(self.buckets, settings, ranks, seed)
        else:
            plan = self._sequence_plan(settings, ranks, seed, layouts, shape)
        plan.looks_ahead = not any(layout.by_shard for layout in layouts)
        plan.window_steps = (
            max(layout.window * layout.lanes for layout in layouts) * settings.repeats // plan.pace.global_batch
        )
        return plan

    def _sequence_plan(
        self, settings: OrderSettings, ranks: Ranks, seed: int, layouts: list[Layout], shape: Shape
    ) -> SequencePlan:
        total = len(self.dataset)
        length = settings.size or total
        pace = Pace(seed, ranks, settings.rank_batch(ranks), settings.steps(length, ranks, self.dataset.origin))
        lanes = max(layout.lanes for layout in layouts)
        delivered = pace.steps * pace.global_batch
        if settings.weights or settings.balance_classes or (length != total and not settings.pad):
            length = delivered  # an endless sequence has no remainder to drop or pad
            one_pass = False
        else:
            one_pass = length == total
        distinct = length if settings.repeats == 1 else -(-length // (lanes * settings.repeats)) * lanes
        draws: Draws
        if settings.weights:
            parts = [
                layout.shuffle(source, seed_of(seed, Purpose.SOURCE, number))
                for number, (source, layout) in enumerate(zip(self.sources, layouts, strict=True))
            ]
            rows = max(1, pace.global_batch // settings.repeats)
            draws = mixture = Mixture(parts, settings.weights, period=distinct, batch_size=rows, seed=seed)
            for source, weight, quota in zip(self.sources, settings.weights, mixture.quotas, strict=True):
                if weight and not quota:
                    raise ConfigError(
                        f"{source.origin} gets no sample of an epoch of {distinct:,} at the weight {weight}. "
                        "Raise its weight or train_size."
                    )
        elif settings.balance_classes:
            labels = np.concatenate([labels_of(part) for part in self.dataset.parts if len(part)])
            if labels.max() < 0:
                raise ConfigError(
                    f"{self.dataset.origin} has no usable label to balance by. Check target_key and num_classes; if "
                    "the labels are names, list them in classes."
                )
            draws = Balanced(labels, seed=seed)
        else:
            draws = layouts[0].shuffle(self.dataset, seed)
        nearby = any(layout.by_shard for layout in layouts)
        return SequencePlan(
            pace, shape, draws, Epochs(length, total if one_pass else distinct, settings.repeats, lanes, nearby)
        )

    def _bucket_plan(self, buckets: Buckets, settings: OrderSettings, ranks: Ranks, seed: int) -> BucketPlan:
        groups, batch, origin = Groups(buckets.of_id), settings.rank_batch(ranks) * ranks.size, self.dataset.origin
        batches = -(-groups.sizes // batch) if settings.pad else groups.sizes // batch
        if not batches.any():
            raise ConfigError(
                f"{origin}: the fullest bucket has {groups.sizes.max():,} samples, fewer than one global batch of "
                f"{batch:,}. Lower batch_size, use fewer buckets, or set ddp_equalize='pad'."
            )
        if not settings.pad and ranks.rank == 0 and (left_out := int((groups.sizes % batch).sum())):
            never = int(groups.sizes[batches == 0].sum())
            log.warning(
                f"{origin}: {len(groups.sizes)} buckets leave out {left_out:,} of {len(self.dataset):,} samples each "
                "epoch" + (f", {never:,} of them always, as their buckets hold less than a batch." if never else ".")
            )
        resized = settings.size not in (0, len(self.dataset))
        steps = settings.steps(settings.size, ranks, origin) if resized else int(batches.sum())
        return BucketPlan(Pace(seed, ranks, settings.rank_batch(ranks), steps), buckets.shapes, groups, batches)


class StreamedData:
    """Training data without counts: one stream for each weighted source, or a single one."""

    def __init__(self, streams: Sequence[ShardStream]) -> None:
        self.streams = streams

    def described(self) -> dict[str, Any]:
        names = [[file.location.name for file in stream.files] for stream in self.streams]
        return {"samples": None, "data": digest_of("stream", names), "buckets": None}

    def layouts(self, settings: OrderSettings, ranks: Ranks) -> list[Layout]:
        return []

    def plan(self, settings: OrderSettings, ranks: Ranks, seed: int, layouts: list[Layout], shape: Shape) -> TrainPlan:
        steps = settings.steps(settings.size, ranks, self.streams[0].origin) if settings.size else ENDLESS
        return TrainPlan(Pace(seed, ranks, settings.rank_batch(ranks), steps), [shape])


def _require_random_access(dataset: Dataset, settings: OrderSettings, feature: str) -> None:
    if (demand := cache_demand(dataset)) > settings.cache_bytes:
        raise ConfigError(
            f"{feature} draws from all of {dataset.origin} at once, so its {demand / GIB:.3g} GiB must fit the cache. "
            "Raise cache_gb, or use plain shards on a local disk."
        )


def eval_plan(
    dataset: Dataset, settings: OrderSettings, ranks: Ranks, shape: Shape, buckets: Buckets | None
) -> EvalPlan:
    if settings.size > len(dataset):
        warn(f"val_size={settings.size:,} is more than the {len(dataset):,} samples of {dataset.origin}; all are used.")
    wanted = min(settings.size or len(dataset), len(dataset))
    if wanted < ranks.size:
        raise ConfigError(
            f"{dataset.origin} gives {wanted} samples to evaluate, fewer than the {ranks.size} ranks, so some rank "
            "would have no batch. Use more samples or fewer devices."
        )
    check_cache(dataset, settings.cache_bytes)
    if not dataset.remote:
        ranks = Ranks(ranks.rank, ranks.size)
    plan = EvalPlan(
        len(dataset), wanted, ranks=ranks, batch_size=settings.rank_batch(ranks), shape=shape, buckets=buckets
    )
    if shards := len(dataset.staged_shards):
        plan.looks_ahead, plan.window_steps = False, 2 * plan.steps * ranks.nodes // shards
    return plan
