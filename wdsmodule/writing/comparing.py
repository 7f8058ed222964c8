"""Whether a continued run computes what the run before it has stored."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wdsmodule.writing.outputs import Values

# bfloat16 on another kind of GPU moves a deep network's outputs by about a hundredth of their size.
_ROUNDING = 0.02
_SHARE_OF_TIES = 0.25  # of the rows, whose label or text such rounding may tip


@dataclass
class Verdict:
    changed: list[str] = field(default_factory=list)
    random: list[str] = field(default_factory=list)  # these differ between two passes, so nothing is known of them


def compare(stored: Sequence[Values], first: Sequence[Values], second: Sequence[Values]) -> Verdict:
    """`first` and `second` are the same samples, computed again twice."""
    verdict = Verdict()
    for name in dict.fromkeys(name for row in (*stored, *first) for name in row):
        before, now, again = ([row.get(name) for row in rows] for rows in (stored, first, second))
        noise = _difference(now, again)
        if noise > 1:
            verdict.random.append(name)
        elif _difference(before, now) > 1 + 2 * noise:
            verdict.changed.append(name)
    return verdict


def _difference(these: list[Any], those: list[Any]) -> float:
    """Return it in units of what rounding may cause."""
    pairs = [(_floats(one), _floats(other)) for one, other in zip(these, those, strict=True)]
    alike = [(one, other) for one, other in pairs if one is not None and other is not None and one.shape == other.shape]
    if len(alike) == len(pairs):
        ones, others = (np.concatenate([own.ravel() for own in side]) for side in zip(*alike, strict=True))
        return float(np.linalg.norm(ones - others) / (np.linalg.norm(ones) or 1) / _ROUNDING)
    unequal = sum(_plain(one) != _plain(other) for one, other in zip(these, those, strict=True))
    return unequal / len(these) / _SHARE_OF_TIES


def _floats(value: Any) -> np.ndarray | None:
    with suppress(ValueError):  # lists of unequal lengths
        if (array := np.asarray(value)).dtype.kind == "f":
            return array.astype(np.float64)
    return None


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
