"""Which sample stands at which position.

Checkpoints refer to these functions, so their results are a stored format: they use integer arithmetic of our
own, and no library's random generator.
"""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int64]

_MASK = (1 << 64) - 1
_GOLDEN, _MIX_A, _MIX_B = (np.uint64(c) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_FEISTEL_ROUNDS = 6


class Purpose(IntEnum):
    """Keeps the random streams of one seed apart."""

    BLOCKS = 1
    WINDOW = 2
    AUGMENT = 3
    STAND_IN = 4
    SOURCE = 5
    TURN = 6
    MEMBER = 7
    MIX = 8
    HOLD_OUT = 9
    STREAM = 10
    PACK = 11


def _unsigned(value: ArrayLike) -> NDArray[np.uint64]:
    return np.atleast_1d(np.asarray(value & _MASK if isinstance(value, int) else value)).astype(np.uint64)


def hashed(*parts: ArrayLike) -> NDArray[np.uint64]:
    """Mix integers, or arrays of them, into 64 well-spread bits each."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state + _GOLDEN) ^ _unsigned(part)
        state = (state ^ (state >> np.uint64(30))) * _MIX_A
        state = (state ^ (state >> np.uint64(27))) * _MIX_B
        state ^= state >> np.uint64(31)
    return state


def seed_of(*parts: int) -> int:
    return int(hashed(*parts)[0])


def permute(index: ArrayLike, size: ArrayLike, key: ArrayLike) -> Ids:
    """Map `index` through the permutation of `range(size)` that `key` names. The arguments broadcast.

    A Feistel network permutes the next power of two, and results past `size` go through it again.

    >>> sorted(permute(range(5), 5, 1).tolist())
    [0, 1, 2, 3, 4]
    """
    start, sizes, keys = np.broadcast_arrays(_unsigned(index), _unsigned(size), _unsigned(key))
    if (start >= sizes).any():  # its walk might never end
        raise IndexError("An index lies outside its permutation.")
    bits = np.maximum(np.frexp((sizes - np.uint64(1)).astype(np.float64))[1], 4).astype(np.uint64)
    value: NDArray[np.uint64] = start.copy()
    walking = np.arange(len(value))
    while len(walking):
        value[walking] = _feistel(value[walking], bits[walking], keys[walking])
        walking = walking[value[walking] >= sizes[walking]]
    return value.astype(np.int64)


def _feistel(value: NDArray[np.uint64], bits: NDArray[np.uint64], key: NDArray[np.uint64]) -> NDArray[np.uint64]:
    one, half = np.uint64(1), np.uint64(32)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    high, low = value >> low_bits, value & low_mask
    for _ in range(_FEISTEL_ROUNDS):
        key = key + _GOLDEN
        noise = (low ^ key) * _MIX_A
        noise = ((noise ^ (noise >> half)) * _MIX_B) >> half
        high, low = low, np.bitwise_and(high + noise, high_mask)
        high_mask, low_mask = low_mask, high_mask
    return (high << low_bits) | low


def starts_of(sizes: ArrayLike) -> Ids:
    """Return where each of a row of runs begins, and last where the row ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)


def locate(starts: Ids, index: Ids) -> tuple[Ids, Ids]:
    """Return the run that holds each index, and the offset in that run."""
    run = np.searchsorted(starts, index, side="right") - 1
    return run, index - starts[run]


@lru_cache(maxsize=8)
def _block_order(blocks: int, key: int) -> Ids:
    return permute(np.arange(blocks), blocks, key)


class Shuffle:
    """An endless sequence of shuffled passes over the ids of one source.

    In each pass the blocks are permuted into one line, the line is cut into `lanes` near-equal parts that take
    turns, and each `window` samples of a lane are permuted.
    """

    def __init__(self, block_sizes: ArrayLike, *, seed: int, lanes: int = 1, window: int | None = None) -> None:
        self.block_sizes = np.asarray(block_sizes, np.int64)
        self.block_starts = starts_of(self.block_sizes)
        self.size = int(self.block_starts[-1])
        self.seed = seed
        self.lanes = lanes
        self.window = min(window or self.size, self.size)

    def ids(self, draws: Ids) -> Ids:
        """Return the id at each place of the endless sequence."""
        passes, positions = np.divmod(draws, self.size)
        offset, lane = np.divmod(positions, self.lanes)
        short, longer = divmod(self.size, self.lanes)
        first = offset - offset % self.window
        width = np.minimum(self.window, short + (lane < longer) - first)
        keys = hashed(self.seed, Purpose.WINDOW, passes, lane, first)
        line = lane * short + np.minimum(lane, longer) + first + permute(offset - first, width, keys)
        if self.lanes == 1 and self.window == self.size:
            return line  # ignoring the blocks makes the order the same for every backend
        for number in np.unique(passes).tolist():
            order = _block_order(len(self.block_sizes), seed_of(self.seed, Purpose.BLOCKS, number))
            place, within = locate(starts_of(self.block_sizes[order]), line[passes == number])
            line[passes == number] = self.block_starts[order[place]] + within
        return line


def apportion(weights: ArrayLike, total: int) -> Ids:
    """Share `total` by `weights`, each share within one of its exact value.

    >>> apportion([2, 1, 1], 10).tolist()
    [5, 3, 2]
    """
    exact = np.asarray(weights, np.float64) / np.sum(weights) * total
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - int(shares.sum())]] += 1
    return shares


def interleave(quotas: Ids, index: Ids) -> tuple[Ids, Ids]:
    """Spread `quotas[s]` turns of each source evenly. Return whose turn each index is, and which of its turns.

    >>> [part.tolist() for part in interleave(np.array([1, 3]), np.arange(4))]
    [[1, 1, 1, 0], [0, 1, 2, 0]]
    """
    source, turn = np.zeros_like(index), index.copy()
    undecided = np.arange(len(index))
    left = int(quotas.sum())
    for number, quota in enumerate(quotas.tolist()):
        if not len(undecided):
            break
        scaled = turn[undecided].astype(object) * quota  # the product may pass 63 bits
        before = (scaled // left).astype(np.int64)
        mine = ((scaled + quota) // left).astype(np.int64) > before
        turn[undecided] = np.where(mine, before, turn[undecided] - before)
        source[undecided[mine]] = number
        undecided = undecided[~mine]
        left -= quota
    return source, turn


class Mixture:
    """An endless sequence in which every `period` draws hold each source's exact share.

    Ids count through the sources in turn. A row of `lanes` consecutive draws comes from one source, so that each
    node stays in its lane. Rows are shuffled within a global batch, or else ranks that stride over an even
    interleaving would each see one source alone.
    """

    def __init__(self, parts: list[Shuffle], weights: ArrayLike, *, period: int, batch_size: int, seed: int) -> None:
        self.parts = parts
        self.first_ids = starts_of([part.size for part in parts])
        self.quotas = apportion(weights, period)
        self.period = period
        self.lanes = max(part.lanes for part in parts)
        self.batch_rows = max(1, batch_size // self.lanes)
        self.seed = seed

    def ids(self, draws: Ids) -> Ids:
        epoch, position = np.divmod(draws, self.period)
        row, lane = np.divmod(position, self.lanes)
        rows, spare = np.divmod(self.quotas, self.lanes)
        total_rows = int(rows.sum())
        source, turn = np.empty_like(draws), np.empty_like(draws)

        whole = row < total_rows
        first = row[whole] - row[whole] % self.batch_rows
        keys = hashed(self.seed, Purpose.TURN, epoch[whole], first)
        shuffled = first + permute(row[whole] - first, np.minimum(self.batch_rows, total_rows - first), keys)
        source[whole], row_turn = interleave(rows, shuffled)
        turn[whole] = row_turn * self.lanes + lane[whole]
        source[~whole], spare_turn = locate(starts_of(spare), position[~whole] - total_rows * self.lanes)
        turn[~whole] = rows[source[~whole]] * self.lanes + spare_turn

        turn += epoch * self.quotas[source]
        for number in np.unique(source).tolist():
            turn[source == number] = self.first_ids[number] + self.parts[number].ids(turn[source == number])
        return turn


class Groups:
    """Ids sorted into numbered groups, such as classes or buckets. An id whose group is negative is in none."""

    def __init__(self, group_of_id: NDArray[np.integer]) -> None:
        self.names, self.sizes = np.unique(group_of_id[group_of_id >= 0], return_counts=True)
        self.starts = starts_of(self.sizes)
        self.members = np.argsort(group_of_id, kind="stable")[len(group_of_id) - self.starts[-1] :]

    def shuffled(self, group: Ids, turn: Ids, key: ArrayLike) -> Ids:
        """Return a group's member for each turn: all of them in the order that `key` names, and then again."""
        sizes = self.sizes[group]
        return self.members[self.starts[group] + permute(turn % sizes, sizes, hashed(key, Purpose.MEMBER, group))]


class Balanced:
    """An endless sequence of rounds, in each of which every class gives its next sample."""

    def __init__(self, labels: NDArray[np.integer], *, seed: int) -> None:
        self.classes = Groups(labels)
        self.seed = seed

    def ids(self, draws: Ids) -> Ids:
        count = len(self.classes.sizes)
        turn, place = np.divmod(draws, count)
        group = permute(place, count, hashed(self.seed, Purpose.TURN, turn))
        return self.classes.shuffled(group, turn, hashed(self.seed, turn // self.classes.sizes[group]))
