"""Which sample stands at which position.

Checkpoints refer to the results, so they are a stored format and must never change.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdsmodule.hashing import Groups, Purpose, hashed, permute, seed_of
from wdsmodule.ids import Ids, apportion, locate, starts_of
from wdsmodule.sampling.schedule import Extent

_WINDOW_SHARDS = 4
_RUNS_PER_WINDOW = 16


class Draws(Protocol):
    def ids(self, draws: Ids) -> Ids:
        """Return the id at each place of an endless sequence."""

    def stand_ins(self, draw: int, most: int) -> Iterator[int]:
        """Yield the samples that are to replace a draw's before any other."""
        return iter(())


class Shuffle(Draws):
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
        self._lines: dict[int, tuple[Ids, Ids]] = {}  # of the last two passes

    def ids(self, draws: Ids) -> Ids:
        """Return the id at each place of the endless sequence."""
        passes, line = _lines(draws, size=self.size, lanes=self.lanes, window=self.window, seed=self.seed)
        return self.ids_in_line(passes, line)

    def ids_in_line(self, passes: Ids, line: Ids) -> Ids:
        if self.lanes == 1 and self.window == self.size:
            return line  # ignoring the blocks makes the order the same for every backend
        for number in set(passes.tolist()):
            order, starts = self._line_of(number)
            in_pass = passes == number
            place, within = locate(starts, line[in_pass])
            line[in_pass] = self.block_starts[order[place]] + within
        return line

    def _line_of(self, pass_number: int) -> tuple[Ids, Ids]:
        """Return the order of the blocks in a pass, and where each begins in its line."""
        if pass_number not in self._lines:
            blocks = len(self.block_sizes)
            order = permute(np.arange(blocks), blocks, seed_of(self.seed, Purpose.BLOCKS, pass_number))
            latest = list(self._lines.items())[-1:]
            self._lines = dict([*latest, (pass_number, (order, starts_of(self.block_sizes[order])))])
        return self._lines[pass_number]


def _lines(draws: Ids, *, size: Any, lanes: Any, window: Any, seed: Any) -> tuple[Ids, Ids]:
    """Return each draw's pass, and its place in that pass's line. The settings may differ from draw to draw."""
    passes, positions = np.divmod(draws, size)
    offset, lane = np.divmod(positions, lanes)
    short, longer = np.divmod(size, lanes)
    first = offset - offset % window
    width = np.minimum(window, short + (lane < longer) - first)
    keys = hashed(seed, Purpose.WINDOW, passes, lane, first)
    return passes, lane * short + np.minimum(lane, longer) + first + permute(offset - first, width, keys)


def interleave(quotas: Ids, index: Ids) -> tuple[Ids, Ids]:
    """Spread `quotas[s]` turns of each source evenly. Return whose turn each index is, and which of its turns.

    >>> [part.tolist() for part in interleave(np.array([1, 3]), np.arange(4))]
    [[1, 1, 1, 0], [0, 1, 2, 0]]
    """
    source, turn = np.zeros_like(index), index.copy()
    undecided = np.arange(len(index))
    left = int(quotas.sum())
    exact = object if left * left >= 2**62 else np.int64  # a product below may pass 63 bits
    for number, quota in enumerate(quotas.tolist()):
        if not len(undecided):
            break
        scaled = turn[undecided].astype(exact) * quota
        before = (scaled // left).astype(np.int64)
        is_turn = ((scaled + quota) // left).astype(np.int64) > before
        turn[undecided] = np.where(is_turn, before, turn[undecided] - before)
        source[undecided[is_turn]] = number
        undecided = undecided[~is_turn]
        left -= quota
    return source, turn


def turns_taken(quotas: Ids, draws: int, *, lanes: int, batch_size: int) -> list[int]:
    """Count each source's turns among the first draws of a Mixture's period, up to the end of their last batch."""
    rows, batch_rows = quotas // lanes, max(1, batch_size // lanes)
    left = int(rows.sum())
    undecided = -(-draws // (lanes * batch_rows)) * batch_rows
    if undecided >= left:
        return quotas.tolist()
    taken = []
    for quota in rows.tolist():
        taken.append(undecided * quota // max(1, left))
        undecided, left = undecided - taken[-1], left - quota
    return [source_rows * lanes for source_rows in taken]


class Mixture(Draws):
    """An endless sequence in which every `period` draws hold each source's exact share.

    Ids count through the sources in turn. A row of `lanes` consecutive draws comes from one source, so that each
    node stays in its lane. Rows are shuffled within a global batch, or else ranks that stride over an even
    interleaving would each see one source alone.
    """

    def __init__(
        self, parts: list[Shuffle], weights: ArrayLike, *, period: int, batch_size: int, seed: int, first: ArrayLike = 0
    ) -> None:
        """`first` is the turn with which each source would begin epoch 0."""
        self.first_turns = np.broadcast_to(first, len(parts))
        self.parts = parts
        self.first_ids = starts_of([part.size for part in parts])
        self.quotas = apportion(weights, period)
        self.period = period
        self.lanes = max(part.lanes for part in parts)
        self.batch_rows = max(1, batch_size // self.lanes)
        self.seed = seed
        # Each setting as an array over the sources, so that one call of `_lines` shuffles the draws of all.
        self._settings = {
            name: np.array([getattr(part, name) for part in parts]) for name in ("size", "lanes", "window")
        }
        self._settings["seed"] = np.array([part.seed % 2**64 for part in parts], np.uint64)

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

        turn += self.first_turns[source] + epoch * self.quotas[source]
        passes, line = _lines(turn, **{name: values[source] for name, values in self._settings.items()})
        for number in np.unique(source).tolist():
            in_source = source == number
            line[in_source] = self.parts[number].ids_in_line(passes[in_source], line[in_source])
        return self.first_ids[source] + line


class Balanced(Draws):
    """An endless sequence of rounds, in each of which every class gives its next sample."""

    def __init__(self, labels: NDArray[np.integer], *, seed: int) -> None:
        self.classes = Groups(labels)
        self.seed = seed

    def _placed(self, draws: Ids) -> tuple[Ids, Ids]:
        count = len(self.classes.sizes)
        turn, place = np.divmod(draws, count)
        return permute(place, count, hashed(self.seed, Purpose.TURN, turn)), turn

    def ids(self, draws: Ids) -> Ids:
        group, turn = self._placed(draws)
        return self.classes.shuffled(group, turn, hashed(self.seed, turn // self.classes.sizes[group]))

    def stand_ins(self, draw: int, most: int) -> Iterator[int]:
        return _classmates(self.classes, self._placed(np.array([draw]))[0], hashed(self.seed, draw), most)


def _classmates(classes: Groups, group: Ids, key: NDArray[np.uint64], most: int) -> Iterator[int]:
    """Stand-ins from other classes would undo the balance."""
    turns = np.arange(min(most, classes.sizes[group[0]]))
    return iter(classes.shuffled(group, turns, hashed(key, Purpose.STAND_IN)).tolist())


class Weighted(Draws):
    """An endless sequence of passes, in each of which a sample comes as often as its weight says, rounded up or down.

    A pass takes evenly spaced points on the line of all weights, from a random start and in a shuffled order.
    """

    def __init__(self, weights: NDArray[Any], *, seed: int) -> None:
        self._ends = np.cumsum(weights, dtype=np.float64)
        self._last = int(np.flatnonzero(weights)[-1])
        self._seed = seed

    def ids(self, draws: Ids) -> Ids:
        passes, places = np.divmod(draws, size := len(self._ends))
        starts = ((hashed(self._seed, Purpose.MEMBER, passes) >> np.uint64(44)) + 0.5) / 2**20
        points = (permute(places, size, hashed(self._seed, Purpose.TURN, passes)) + starts) * (self._ends[-1] / size)
        return np.minimum(np.searchsorted(self._ends, points, side="right"), self._last)


class WeightedByClass(Weighted):
    def __init__(self, labels: NDArray[np.integer], weight_of_label: NDArray[Any], *, seed: int) -> None:
        super().__init__(np.where(labels >= 0, weight_of_label[labels], 0), seed=seed)
        self._labels, self._classes = labels, Groups(labels)

    def stand_ins(self, draw: int, most: int) -> Iterator[int]:
        group = np.searchsorted(self._classes.names, self._labels[self.ids(np.array([draw]))])
        return _classmates(self._classes, group, hashed(self._seed, draw), most)


class Grouped(Draws):
    """An endless sequence of rounds, in each of which every group gives a run of its next `size` samples.

    A round leaves out the groups that would not fill a batch, so that no batch holds a group twice. A group leaves out
    the samples that would not fill a run, and others each time. One that is smaller than a run repeats its samples.
    """

    def __init__(self, group_of_id: NDArray[np.integer], *, size: int, per_batch: int, seed: int) -> None:
        self._groups = Groups(group_of_id)
        self._size = size
        self._seed = seed
        count = len(self._groups.sizes)
        self._per_round = count - count % per_batch or count

    def _placed(self, draws: Ids) -> tuple[Ids, Ids, NDArray[np.uint64]]:
        """Return each draw's group, its turn among the group's samples, and the key of their order."""
        run, within = np.divmod(draws, self._size)
        rounds, place = np.divmod(run, self._per_round)
        groups = permute(place, len(self._groups.sizes), hashed(self._seed, Purpose.TURN, rounds))
        passes, run_of_group = np.divmod(rounds, np.maximum(1, self._groups.sizes[groups] // self._size))
        return groups, run_of_group * self._size + within, hashed(self._seed, passes)

    def ids(self, draws: Ids) -> Ids:
        return self._groups.shuffled(*self._placed(draws))

    def stand_ins(self, draw: int, most: int) -> Iterator[int]:
        """Yield the samples of a draw's group, those of other runs first. A run that finds none takes another group."""
        for later in range(most):
            group, turn, key = self._placed(np.array([draw + later * self._size * (self._per_round + 1)]))
            turns = turn + self._size + np.arange(min(most, self._groups.sizes[group[0]]))
            yield from self._groups.shuffled(group, turns, key).tolist()


@dataclass(frozen=True)
class ShuffleLayout:
    """How far a shuffle reaches: over all local data, or a few remote shards per node. A checkpoint keeps it."""

    lanes: int
    window: int
    by_shard: bool

    def shuffle(self, data: Extent, seed: int) -> Shuffle:
        """Local data is cut into even runs, not shards, so that a window gives one order for every backend."""
        blocks = self._runs(data.samples)
        if self.by_shard:
            blocks = np.concatenate(
                [source.sizes if source.are_shards else self._runs(int(source.sizes.sum())) for source in data.sources]
            )
        return Shuffle(blocks, seed=seed, lanes=self.lanes, window=self.window)

    def _runs(self, samples: int) -> Ids:
        run = max(1, self.window // _RUNS_PER_WINDOW, samples >> 17)
        return np.diff(np.append(np.arange(0, samples, run), samples))


def choose_layout(data: Extent, window: int | None, nodes: int, cache_bytes: int) -> ShuffleLayout:
    if not data.remote and sum(data.staged_bytes) <= cache_bytes:
        return ShuffleLayout(1, min(window or data.samples, data.samples), by_shard=False)
    data.require_room(cache_bytes, window)
    if window is None:
        # Room for the window being read, the next one, and a shard that they share.
        fitting = cache_bytes // max(data.staged_bytes, default=1)
        sizes = [size for source in data.sources if source.are_staged for size in source.sizes.tolist() if size]
        window = max(1, min(_WINDOW_SHARDS, (fitting - 1) // 2)) * max(1, sum(sizes) // max(1, len(sizes)))
    return ShuffleLayout(nodes if data.remote else 1, window, by_shard=True)
