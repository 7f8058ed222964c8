"""Which samples form the batches of buckets over a window of shards, and over a mixture. It needs only counts.

A period takes a stretch of each source's endless line of blocks. Each lane, which a node reads, gets an equal part of
each stretch, and reads it in rounds. What a round brings joins the lane's queue of its bucket. A bucket gives a batch
once every lane can fill its share of it, and a sample that has waited for more than `carry` rounds is left out.

Checkpoints refer to the results, so they are a stored format and must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.hashing import Purpose, hashed, permute, seed_of
from wdsmodule.ids import Ids, locate, starts_of

_BORDER_SHARE = 0.03  # of a lane, by which its border may move for each bucket


class Line:
    """The blocks of one source, pass after pass. Within a block, the buckets' samples are spread evenly."""

    def __init__(self, counts: NDArray[Any], *, first_block: int, quota: int, lanes: int, seed: int) -> None:
        """`counts` are by block and then by bucket. `quota` is the length of a period's stretch."""
        self.quota = quota
        self.seed = seed
        self._counts = counts
        self._first_block = first_block
        self._lanes = lanes
        self._sizes = counts.sum(axis=1, dtype=np.int64)
        self._totals = counts.sum(axis=0, dtype=np.int64)
        self._size = int(self._sizes.sum())
        self._passes_per_order = max(1, quota // self._size)  # so that a period needs few orders of the blocks
        self._orders: dict[int, tuple[Ids, Ids, NDArray[Any]]] = {}

    def _order(self, number: int) -> tuple[Ids, Ids, NDArray[Any]]:
        """Return the blocks in their order, where each begins, and how many of each bucket lie before each."""
        if number not in self._orders:
            blocks = self._alike_in_all_lanes(seed_of(self.seed, Purpose.BLOCKS, number))
            before = np.zeros((len(self._totals), len(blocks) + 1), np.min_scalar_type(-self._size - 1))
            np.cumsum(self._counts[blocks].T, axis=1, out=before[:, 1:])
            self._orders = dict(
                [*list(self._orders.items())[-2:], (number, (blocks, starts_of(self._sizes[blocks]), before))]
            )
        return self._orders[number]

    def _alike_in_all_lanes(self, key: int) -> Ids:
        """Latents are stored bucket by bucket. So deal blocks that one bucket fills to all lanes at the same place."""
        count = len(self._sizes)
        blocks = permute(np.arange(count), count, key)
        filling = np.where(self._counts.max(axis=1) > 0.9 * self._sizes, self._counts.argmax(axis=1), -1)
        blocks = blocks[np.argsort(filling[blocks], kind="stable")]
        row, lane = np.divmod(np.arange(count), self._lanes)
        return blocks[np.lexsort([hashed(key, row), lane])]

    def before(self, places: Ids) -> Ids:
        """Count each bucket's samples before some places of the endless line."""
        passes, within = np.divmod(places, self._size)
        counts, orders = passes[:, None] * self._totals, passes // self._passes_per_order
        for number in np.unique(orders[within > 0]).tolist():
            blocks, starts, before = self._order(number)
            here = np.flatnonzero(orders == number)
            place, offset = locate(starts, within[here])
            block, size = blocks[place], self._sizes[blocks[place], None]
            phases = hashed(self.seed, number, (block[:, None] * len(self._totals) + np.arange(len(self._totals))))
            phases = (phases % size.astype(np.uint64)).astype(np.int64)  # or rounding would favour the same buckets
            counts[here] += before[:, place].T + (self._counts[block] * offset[:, None] + phases) // size
        return counts

    def find(self, bucket: int, turns: Ids) -> tuple[Ids, Ids, Ids]:
        """Return the pass and the block of some of a bucket's samples, and their turns within that block."""
        passes, within = np.divmod(turns, self._totals[bucket])
        found, orders = np.empty_like(turns), passes // self._passes_per_order
        for number in set(orders.tolist()):
            blocks, _, before = self._order(number)
            here = orders == number
            place, within[here] = locate(before[bucket], within[here].astype(before.dtype))
            found[here] = blocks[place]
        return passes, self._first_block + found, within


@dataclass(frozen=True)
class Rounds:
    lanes: int
    count: int  # in a period
    carry: int


@dataclass(frozen=True)
class QueuedBatch:
    round: int
    bucket: int
    number: int  # among the bucket's batches in that round, or -1 for the one batch of a bucket that fills none


class Queues:
    """The batches of one period. Arrays have the axes round, lane and bucket."""

    def __init__(self, lines: Sequence[Line], period: int, rounds: Rounds, global_batch: int, seed: int) -> None:
        self.lines = lines
        self.rounds = rounds
        self._share = global_batch // rounds.lanes
        self._key = seed_of(seed, Purpose.TURN, period)
        self._taken = np.stack([self._taken_from(line, period) for line in lines])  # by source first
        self._arrived = self._taken.sum(axis=0) - self._taken[:, :1].sum(axis=0)  # before each round
        self._heads = np.empty_like(self._arrived[1:])  # the turn with which each queue begins in each round
        self.batches = np.empty((rounds.count, self._arrived.shape[2]), np.int64)  # by round and bucket
        head = self._arrived[0]
        for number in range(rounds.count):
            self._heads[number] = head = np.maximum(head, self._arrived[max(0, number - rounds.carry)])
            self.batches[number] = (self._arrived[number + 1] - head).min(axis=0) // self._share
            head = head + self.batches[number] * self._share

    def _taken_from(self, line: Line, period: int) -> Ids:
        lanes, count = self.rounds.lanes, self.rounds.count
        pieces = np.arange(count + 1)[:, None] + np.arange(lanes) * count
        places = period * line.quota + pieces * line.quota // (lanes * count)
        taken = line.before(places.ravel()).reshape(count + 1, lanes, -1)
        if lanes == 1:
            return taken
        # A lane that has few of a bucket takes some from beyond its border, or all others would have to leave theirs.
        leeway = min(line.quota // (lanes * count), int(_BORDER_SHARE * line.quota / lanes))
        first, last, borders = taken[0, 0], taken[-1, -1], places[0, 1:]
        even = first + np.arange(1, lanes)[:, None] * (last - first) // lanes
        moved = np.clip(even, line.before(borders - leeway), line.before(borders + leeway))
        starts, ends = np.vstack([first, moved]), np.vstack([moved, last])
        taken[0], taken[-1] = starts, ends
        return np.clip(taken, starts, ends)

    @property
    def starved(self) -> Ids:
        """The buckets that have samples and fill no batch."""
        return np.flatnonzero((self.batches.sum(axis=0) == 0) & (self._arrived[-1].sum(axis=0) > 0))

    def in_order(self, most: int, *, feeds_starved: bool) -> Ids:
        """Return the fields of at most `most` batches, a row for each. Those of one round come shuffled."""
        counts = self.batches.ravel()
        cells = np.repeat(np.arange(len(counts)), counts)
        rounds, buckets = np.divmod(cells, self.batches.shape[1])
        rows = np.stack([rounds, buckets, np.arange(len(cells)) - starts_of(counts)[cells]], axis=1)
        if feeds_starved:
            extra = [(self._round_of_some_sample(bucket), bucket, -1) for bucket in self.starved.tolist()]
            rows = np.concatenate([rows, np.array(extra, np.int64).reshape(-1, 3)])
        lots = hashed(self._key, np.arange(len(rows)))
        is_further = np.ones(len(rows), bool)  # a bucket's first batch is the last to be given up
        is_further[np.unique(rows[:, 1], return_index=True)[1]] = False
        rows = rows[np.lexsort([lots, is_further])[:most]]
        return rows[np.lexsort([hashed(self._key, *rows.T), rows[:, 0]])]

    def _round_of_some_sample(self, bucket: int) -> int:
        arrived = self._arrived[:, :, bucket].sum(axis=1)
        return int(np.searchsorted(arrived, seed_of(self._key, bucket) % arrived[-1].item(), side="right")) - 1

    def at_hand(self, batch: QueuedBatch) -> tuple[Ids, Ids]:
        """Return each lane's first turn whose shard may still be in the cache, and the number of turns from there."""
        first = self._arrived[max(0, batch.round - self.rounds.carry), :, batch.bucket]
        return first, self._arrived[batch.round + 1, :, batch.bucket] - first

    def turns(self, batch: QueuedBatch, positions: Ids) -> tuple[Ids, Ids]:
        """Return the lane of some positions of a global batch, and their turns in its queue."""
        rows, lanes = np.divmod(positions, self.rounds.lanes)
        if batch.number >= 0:
            return lanes, self._heads[batch.round, lanes, batch.bucket] + batch.number * self._share + rows
        first, counts = self.at_hand(batch)
        filled = np.flatnonzero(counts)
        lanes = np.where(counts[lanes] > 0, lanes, filled[lanes % len(filled)])
        return lanes, (first[lanes] + rows % counts[lanes]).astype(np.int64)

    def find(self, batch: QueuedBatch, lanes: Ids, turns: Ids) -> tuple[Ids, Ids, NDArray[np.uint64]]:
        """Return each sample's block, its turn among the bucket's samples there, and the key of their shuffle."""
        bucket, oldest = batch.bucket, max(0, batch.round - self.rounds.carry)
        rounds = oldest + (self._arrived[oldest + 1 : batch.round + 1, lanes, bucket] <= turns).sum(axis=0)
        firsts, ends = self._taken[:, rounds, lanes, bucket], self._taken[:, rounds + 1, lanes, bucket]
        source_ends = np.cumsum(ends - firsts, axis=0)
        key = hashed(self._key, bucket, rounds, lanes)
        places = permute(turns - self._arrived[rounds, lanes, bucket], source_ends[-1], key)
        sources, columns = (source_ends <= places).sum(axis=0), np.arange(len(turns))
        source_turns = (ends - source_ends)[sources, columns] + places
        passes, blocks, within = (np.empty_like(turns) for _ in range(3))
        for source in set(sources.tolist()):
            here = sources == source
            passes[here], blocks[here], within[here] = self.lines[source].find(bucket, source_turns[here])
        seeds = np.array([line.seed for line in self.lines], np.uint64)[sources]
        return blocks, within, hashed(seeds, Purpose.MEMBER, passes, blocks, bucket)
