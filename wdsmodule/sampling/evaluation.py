"""The schedules of validation, test and prediction, and of a prediction that takes over from a killed one."""

from __future__ import annotations

import numpy as np

from wdsmodule.errors import ConfigError
from wdsmodule.hashing import Groups, Purpose, hashed
from wdsmodule.ids import Ids, apportion, starts_of
from wdsmodule.sample import Shape
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.schedule import Pacing, Ranks, Schedule, Step, Task

REHEARSALS = 2  # predicting a stored batch twice tells a model that draws at random from one that has changed


def subset_ids(places: Ids, total: int, wanted: int) -> Ids:
    """Return the ids at some places of the `wanted` samples that are spread evenly over all."""
    if wanted == total:
        return places
    return ((2 * places.astype(object) + 1) * total // (2 * wanted)).astype(np.int64)


def evaluation_seeds(draw: int, ids: Ids) -> list[int]:
    """Seed the random steps of a user's transform. `draw` takes the place of a task's epoch."""
    return (hashed(draw, Purpose.AUGMENT, ids) if draw else hashed(Purpose.AUGMENT, ids)).tolist()


class EvalSchedule(Schedule):
    """Every sample once, in stored order, in the same number of steps on every rank.

    Each bucket (without buckets, there is one) is cut into `ranks * steps` pieces whose sizes differ by at most
    one. A node's pieces lie together, so that it downloads only its share.
    """

    def __init__(
        self, total: int, wanted: int, *, ranks: Ranks, batch_size: int, shape: Shape, buckets: Buckets | None
    ) -> None:
        self.total = total
        self.wanted = wanted
        self.ranks = ranks
        self.pacing = Pacing()
        self.shapes = [shape]
        self._members: Ids | None = None
        sizes = np.array([wanted])
        if buckets is not None:
            groups = Groups(buckets.merged(buckets.of_id[self._spread(np.arange(wanted))], ranks.size))
            self.shapes = [buckets.shapes[name] for name in groups.names]
            self._members = groups.members
            sizes = groups.sizes
        self._starts = starts_of(sizes)
        steps = np.minimum(-(-sizes // (ranks.size * batch_size)), sizes // ranks.size)
        self._step_starts = starts_of(steps)
        self.steps = int(steps.sum())
        self.batch_size = int((-(-sizes // (steps * ranks.size))).max())

    def _spread(self, places: Ids) -> Ids:
        return subset_ids(places, self.total, self.wanted)

    def span(self, step: int) -> tuple[int, int]:
        group = int(np.searchsorted(self._step_starts, step, side="right")) - 1
        first_step, next_step = self._step_starts[group : group + 2].tolist()
        start, end = self._starts[group : group + 2].tolist()
        node, local_rank = divmod(self.ranks.rank, self.ranks.per_node)
        piece = (node * (next_step - first_step) + step - first_step) * self.ranks.per_node + local_rank
        size, larger = divmod(end - start, (next_step - first_step) * self.ranks.size)
        return start + piece * size + min(piece, larger), start + (piece + 1) * size + min(piece + 1, larger)

    def ids_at(self, places: Ids) -> Ids:
        return self._spread(places if self._members is None else self._members[places])

    def shape_at(self, place: int) -> Shape:
        return self.shapes[int(np.searchsorted(self._starts, place, side="right")) - 1]

    def places(self, task: Task) -> Ids:
        if task.step in task.replanned:
            return np.array(task.replanned[task.step], np.int64)
        return np.arange(*self.span(task.step))

    def ids(self, task: Task) -> Ids:
        return self.ids_at(self.places(task))

    def step(self, task: Task) -> Step:
        places = self.places(task)
        ids = self.ids_at(places)
        return Step(ids, evaluation_seeds(task.epoch, ids), self.shape_at(int(places[0]) if len(places) else 0))

    def stand_ins(self, task: Task, row: int) -> None:
        return None

    def next_epoch(self, epoch: int) -> int:
        return epoch


class StoredShapeSchedule(EvalSchedule):
    """For arrays, whose small buckets cannot be merged. The ranks of one step may then get different shapes.

    Each bucket is cut into pieces of at most a batch, and the largest are cut further until the ranks divide them.
    """

    def __init__(self, total: int, wanted: int, *, ranks: Ranks, batch_size: int, buckets: Buckets) -> None:
        super().__init__(total, wanted, ranks=ranks, batch_size=batch_size, shape=buckets.shapes[0], buckets=None)
        groups = Groups(buckets.of_id[self._spread(np.arange(wanted))])
        self.shapes = [buckets.shapes[name] for name in groups.names]
        self._members, self._starts = groups.members, groups.starts
        pieces = -(-groups.sizes // batch_size)
        while pieces.sum() > wanted - wanted % ranks.size and pieces.max() > 1:  # a batch may then exceed its size
            pieces[pieces.argmax()] -= 1
        for _ in range(-int(pieces.sum()) % ranks.size):
            pieces[(groups.sizes / pieces).argmax()] += 1
        if (pieces > groups.sizes).any():
            finding = f"{wanted} arrays of {len(pieces)} shapes cannot give {ranks.size} ranks equal steps"
            raise ConfigError(f"{finding}. Use fewer devices.")
        sizes = np.concatenate(
            [apportion(np.ones(count), size) for count, size in zip(pieces, groups.sizes, strict=True)]
        )
        self._piece_starts = starts_of(sizes)
        self.steps = len(sizes) // ranks.size
        self.batch_size = int(sizes.max())

    def span(self, step: int) -> tuple[int, int]:
        piece = step * self.ranks.size + self.ranks.rank
        return int(self._piece_starts[piece]), int(self._piece_starts[piece + 1])


class ContinuedSchedule(EvalSchedule):
    """Every rank first takes a batch that is `proven` good, and then its share of the `remaining` ids.

    `rest` is the schedule of the remaining ids. They have the first places, and the proven ids the places after them.
    """

    def __init__(self, rest: EvalSchedule, remaining: Ids, proven: Ids, shape_of_proven: Shape) -> None:
        self._rest = rest
        self._remaining = remaining
        self._proven = proven
        self._shape_of_proven = shape_of_proven
        self.total = self.wanted = len(remaining) + len(proven)
        self.ranks = rest.ranks
        self.pacing = rest.pacing
        self.shapes = list(dict.fromkeys([*rest.shapes, shape_of_proven]))
        self.steps = REHEARSALS + rest.steps
        self.batch_size = max(rest.batch_size, len(proven))

    def span(self, step: int) -> tuple[int, int]:
        return (len(self._remaining), self.wanted) if step < REHEARSALS else self._rest.span(step - REHEARSALS)

    def ids_at(self, places: Ids) -> Ids:
        is_proven = places >= len(self._remaining)
        ids = np.empty_like(places)
        ids[is_proven] = self._proven[places[is_proven] - len(self._remaining)]
        ids[~is_proven] = self._remaining[self._rest.ids_at(places[~is_proven])]
        return ids

    def shape_at(self, place: int) -> Shape:
        return self._shape_of_proven if place >= len(self._remaining) else self._rest.shape_at(place)
