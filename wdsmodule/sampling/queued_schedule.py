"""The schedule of buckets over windows of shards and over mixtures, and the choice of its layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wdsmodule.errors import ConfigError
from wdsmodule.hashing import Purpose, permute, seed_of
from wdsmodule.ids import Ids, apportion, starts_of
from wdsmodule.sample import Shape
from wdsmodule.sampling.bucket_queues import Line, QueuedBatch, Queues, Rounds
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.order import ShuffleLayout
from wdsmodule.sampling.schedule import Extent, Pacing, Task
from wdsmodule.sampling.training import GlobalBatches, TrainSchedule

_MOST_MEMBER_LISTS = 4096
_ROUNDS_PER_WINDOW = 2
_MOST_CARRY = 16
_ROUNDS_AHEAD = 1  # that are downloaded before they are read
_TOLERATED_LOSS = 0.01
# Only a small set on many nodes loses more than this share by chance. It is cheap for several nodes to download.
_MOST_LOSS_BY_CHANCE = 0.1
_TRIED_PERIODS = 3, 24  # the least and the most from which the number of batches is foreseen
_TRIED_CELLS = 1 << 20  # of all their queues, within those bounds


@dataclass(frozen=True)
class QueueLayout:
    """A checkpoint keeps the layout, so its fields are a stored format."""

    lanes: int
    rounds: int
    carry: int
    merged_into: list[int]  # for each bucket
    batches: int  # in each period


@dataclass(frozen=True)
class BucketedSources:
    buckets: Buckets
    sources: Sequence[Extent]
    weights: Sequence[float] | None
    train_size: int
    global_batch: int
    seed: int

    @property
    def period(self) -> int:
        """A lone source's period is a pass, through which shorter epochs go on."""
        return (self.train_size if self.weights else 0) or sum(source.samples for source in self.sources)

    @property
    def quotas(self) -> Ids:
        return apportion(self.weights or [1], self.period)

    def _blocks(self) -> list[slice]:
        ends = np.searchsorted(self.buckets.of_id.starts, starts_of([source.samples for source in self.sources]))
        return list(map(slice, ends[:-1].tolist(), ends[1:].tolist()))

    def lines(self, merged_into: Sequence[int], lanes: int) -> list[Line]:
        counts = np.zeros_like(self.buckets.counts)
        for bucket, target in enumerate(merged_into):
            counts[:, target] += self.buckets.counts[:, bucket]
        return [
            Line(
                counts[blocks],
                first_block=blocks.start,
                quota=quota,
                lanes=lanes,
                seed=seed_of(self.seed, Purpose.SOURCE, number),
            )
            for number, (blocks, quota) in enumerate(zip(self._blocks(), self.quotas.tolist(), strict=True))
            if quota
        ]

    def layout(self, shuffles: Sequence[ShuffleLayout], cache_bytes: int) -> QueueLayout:
        """Take a lane for each node. If the shards differ so much that many samples would wait in vain, take fewer.

        `cache_bytes` is the room for each source's shards.
        """
        most_lanes = math.gcd(max(shuffle.lanes for shuffle in shuffles), self.global_batch)
        for lanes in (lanes for lanes in range(most_lanes, 0, -1) if most_lanes % lanes == 0):
            layout = self._layout_of(self._rounds(shuffles, lanes, cache_bytes))
            if layout.batches and self.period - layout.batches * self.global_batch <= self._tolerated_loss(layout):
                break
        if not layout.batches:
            raise ConfigError(
                f"{self.sources[0].origin}: no bucket fills a global batch of {self.global_batch:,}. Lower batch_size, "
                "use fewer buckets, or raise train_size or cache_gb."
            )
        return layout

    def _tolerated_loss(self, layout: QueueLayout) -> float:
        """Allow for each bucket's remainder, and for lanes that differ by chance."""
        buckets = np.count_nonzero(np.bincount(layout.merged_into, self.buckets.sizes))
        by_chance = min(3 * math.sqrt(buckets * layout.lanes * self.period), _MOST_LOSS_BY_CHANCE * self.period)
        return _TOLERATED_LOSS * self.period + by_chance + buckets * self.global_batch

    def _rounds(self, shuffles: Sequence[ShuffleLayout], lanes: int, cache_bytes: int) -> Rounds:
        """A round takes part of each source's window, and samples wait for as long as the cache keeps their shards."""
        parts = list(zip(self.sources, shuffles, self.quotas.tolist(), strict=True))
        windowed = [(source, shuffle, quota) for source, shuffle, quota in parts if shuffle.by_shard and quota]
        needed = [-(-quota * _ROUNDS_PER_WINDOW // (lanes * shuffle.window)) for _, shuffle, quota in windowed]
        count = max(1, min(max(needed, default=1), self.period // self.global_batch))
        carry = _MOST_CARRY
        for source, _, quota in windowed:
            if sum(source.staged_bytes) > cache_bytes:
                room = cache_bytes // max(source.staged_bytes) - 1  # shards, besides one that two rounds share
                shards_per_round = quota / (lanes * count) * len(source.staged_bytes) / source.samples
                carry = min(carry, max(1, int(room / shards_per_round) - 1 - _ROUNDS_AHEAD))
        return Rounds(lanes, count, min(carry, count))

    def _layout_of(self, rounds: Rounds) -> QueueLayout:
        merged_into = self._merged_into(rounds)
        lines, cells = self.lines(merged_into, rounds.lanes), rounds.lanes * rounds.count * len(merged_into)
        batches = []
        for period in range(min(max(_TRIED_CELLS // cells, _TRIED_PERIODS[0]), _TRIED_PERIODS[1])):
            queues = Queues(lines, period, rounds, self.global_batch, self.seed)
            batches.append(int(queues.batches.sum()) + (len(queues.starved) if self.buckets.are_stored else 0))
        likely = min(batches) - (max(batches) - min(batches)) // 2
        sure = self._sure_batches(merged_into)
        return QueueLayout(
            rounds.lanes, rounds.count, rounds.carry, merged_into, min(max(1, min(likely, sure)), min(batches))
        )

    def _merged_into(self, rounds: Rounds) -> list[int]:
        """A bucket of images is merged if it cannot be counted on to fill a batch while its samples wait."""
        if self.buckets.are_stored:
            return list(range(len(self.buckets.shapes)))
        counts = [self.buckets.counts[blocks].sum(axis=0, dtype=np.int64) for blocks in self._blocks()]
        shares = [sizes * (quota / sizes.sum()) for sizes, quota in zip(counts, self.quotas.tolist(), strict=True)]
        is_one_window = rounds.lanes == 1 and rounds.carry + 1 >= rounds.count
        least = self.global_batch * (1 if is_one_window else 2 * max(1, rounds.count / (rounds.carry + 1)))
        return self.buckets.merged_into(np.ceil(sum(shares)).astype(np.int64), least).tolist()

    def _sure_batches(self, merged_into: list[int]) -> int:
        """Return how many batches every period has in one lane and one window."""
        sizes = np.bincount(merged_into, self.buckets.sizes).astype(np.int64)
        buckets = int(np.count_nonzero(sizes))
        if self.weights:  # the ends of each stretch are rounded for each bucket
            return -(
                -(self.period - buckets * (self.global_batch - 1) - (buckets - 1) * len(self.sources))
                // self.global_batch
            )
        return int(np.maximum(sizes // self.global_batch, (sizes > 0) & self.buckets.are_stored).sum())


class QueuedSchedule(TrainSchedule):
    def __init__(
        self, batches: GlobalBatches, data: BucketedSources, layout: QueueLayout, *, is_windowed: bool
    ) -> None:
        ahead = -(-layout.batches * (1 + _ROUNDS_AHEAD) // layout.rounds)
        pacing = Pacing(ahead, crosses_passes=not is_windowed)
        super().__init__(batches, [data.buckets.shapes[name] for name in sorted(set(layout.merged_into))], pacing)
        self._data = data
        self._layout = layout
        self._lines = data.lines(layout.merged_into, layout.lanes)
        self._merged_into = np.array(layout.merged_into, np.int16)
        self._periods: dict[int, tuple[Queues, Ids]] = {}  # the last two
        self._members: dict[tuple[int, int], Ids] = {}  # by block and bucket

    def _period(self, number: int) -> tuple[Queues, Ids]:
        if number not in self._periods:
            self._periods = dict([*list(self._periods.items())[-1:], (number, self._planned(number))])
        return self._periods[number]

    def _planned(self, period: int) -> tuple[Queues, Ids]:
        """The rare period that falls short lets its samples wait longer, and at worst reads in one lane."""
        data, layout = self._data, self._layout
        rounds = Rounds(layout.lanes, layout.rounds, layout.carry)
        while True:
            queues = Queues(self._lines, period, rounds, data.global_batch, data.seed)
            rows = queues.in_order(layout.batches, feeds_starved=data.buckets.are_stored)
            if len(rows) == layout.batches or (rounds.lanes == 1 and rounds.carry >= rounds.count):
                return (queues, rows) if len(rows) else self._planned(0)  # as may happen in a tiny mixture
            rounds = (
                replace(rounds, carry=2 * rounds.carry) if rounds.carry < rounds.count else replace(rounds, lanes=1)
            )

    def _batch(self, task: Task) -> tuple[Queues, QueuedBatch]:
        period, place = divmod(task.epoch * self.steps + task.step, self._layout.batches)
        queues, rows = self._period(period)
        return queues, QueuedBatch(*rows[place % len(rows)].tolist())

    def shape(self, task: Task) -> Shape:
        return self._data.buckets.shapes[self._batch(task)[1].bucket]

    def ids(self, task: Task) -> Ids:
        queues, batch = self._batch(task)
        return self._ids_of(queues, batch, *queues.turns(batch, self.batches.positions(0)))

    def _ids_of(self, queues: Queues, batch: QueuedBatch, lanes: Ids, turns: Ids) -> Ids:
        blocks, within, keys = queues.find(batch, lanes, turns)
        members = {block: self._members_of(block, batch.bucket) for block in set(blocks.tolist())}
        places = permute(within, [len(members[block]) for block in blocks.tolist()], keys)
        found = [members[block][place] for block, place in zip(blocks.tolist(), places.tolist(), strict=True)]
        return self._data.buckets.of_id.starts[blocks] + np.array(found, np.int64)

    def _members_of(self, block: int, bucket: int) -> Ids:
        if (block, bucket) not in self._members:
            if len(self._members) >= _MOST_MEMBER_LISTS:
                self._members.clear()
            is_member = (self._merged_into == bucket)[self._data.buckets.of_id.block(block)]
            self._members[block, bucket] = np.flatnonzero(is_member)
        return self._members[block, bucket]

    def stand_ins(self, task: Task, row: int) -> Iterator[int]:
        queues, batch = self._batch(task)
        (lane,), _ = queues.turns(batch, self.batches.positions(0)[row : row + 1])
        first, counts = queues.at_hand(batch)
        turns = first[lane] + self.batches.candidates(task, row, int(counts[lane]))
        for turn in turns[:, None]:  # one by one, since each may lie in another shard
            yield int(self._ids_of(queues, batch, np.array([lane]), turn)[0])
