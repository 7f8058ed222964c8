"""The schedule of a prediction that takes over from a killed one."""

from __future__ import annotations

import numpy as np

from wdsmodule.ids import Ids
from wdsmodule.sample import Shape
from wdsmodule.sampling.evaluation import EvalSchedule

REHEARSALS = 2  # so that a model which draws at random is told from one that has changed


class ContinuedSchedule(EvalSchedule):
    """Every rank first takes a batch that is `proven` good, and then its share of the `remaining` ids.

    `rest` is the schedule of those. The places of the proven ids follow theirs.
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
