"""The values of the `sampler` argument. To add one, write its class and give it a line in `SAMPLERS`."""

# Annotations are not postponed here: LightningCLI would look their names up in each subclass's module.

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config import rules
from wdsmodule.config.sections import Ordering, refuse
from wdsmodule.errors import ConfigError
from wdsmodule.sampling.order import Balanced, Draws, Grouped, Weighted, WeightedByClass

_COUNTERPARTS = {
    "WeightedRandomSampler": "Use wdsmodule.WeightedSampler(key), or ClassBalancedSampler() for weights by class",
    "SubsetRandomSampler": "Choose the samples with train_filter, or pass a Subset as train_dir",
    **dict.fromkeys(
        ("RandomSampler", "SequentialSampler", "DistributedSampler"),
        "Leave sampler unset: training is shuffled and shared among the ranks already",
    ),
}
_ANY_SAMPLER = "Use wdsmodule.WeightedSampler(key), ClassBalancedSampler() or GroupSampler(per_group)"


class Sampler(ABC):
    """The type of the `sampler` argument. Its methods are internal."""

    reads: ClassVar[Literal["weights", "groups"]] = "groups"  # a number for each sample, of which it makes its draws

    @property
    def field(self) -> str | None:
        """The key of what it reads, or None for the labels."""
        return getattr(self, "key", None)

    @property
    def group_size(self) -> int:
        """How many draws in a row go to one rank together."""
        return 1

    @abstractmethod
    def draws(self, values: NDArray[Any], *, seed: int, global_batch: int) -> Draws:
        """A sample whose group is negative is in none."""


@dataclass(frozen=True)
class WeightedSampler(Sampler):
    """Trains on each sample in proportion to a number that it holds.

    Args:
        key: The field or column of the weights, such as "json:quality".
    """

    reads = "weights"

    key: str

    def __post_init__(self) -> None:
        rules.text("key", self.key)

    def draws(self, values: NDArray[Any], *, seed: int, global_batch: int) -> Draws:
        return Weighted(values, seed=seed)


@dataclass(frozen=True)
class ClassBalancedSampler(Sampler):
    """Trains on rare classes more often.

    Args:
        power: A class weighs its count ** (1 - power). So 1 makes all classes alike, and 0 changes nothing.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        refuse(not isinstance(self.power, Real) or not self.power >= 0, f"power={self.power!r} is no number from 0 on.")

    def draws(self, values: NDArray[Any], *, seed: int, global_batch: int) -> Draws:
        if self.power == 1:
            return Balanced(values, seed=seed)
        # Libraries may differ in a power's last digit, which must not move a draw.
        weights = (np.bincount(values[values >= 0]).clip(1) ** -float(self.power)).astype(np.float32)
        return WeightedByClass(values, weights, seed=seed)


@dataclass(frozen=True)
class GroupSampler(Sampler):
    """Fills each batch with groups of samples that belong together, as metric learning needs.

    Args:
        per_group: The samples of a group, which follow each other on one rank.
        key: The field or column whose value they share. By default they share their label.
    """

    per_group: int
    key: str | None = None

    def __post_init__(self) -> None:
        rules.whole_number(2)("per_group", self.per_group)
        if self.key is not None:
            rules.text("key", self.key)

    @property
    def group_size(self) -> int:
        return self.per_group

    def draws(self, values: NDArray[Any], *, seed: int, global_batch: int) -> Draws:
        return Grouped(values, size=self.per_group, per_batch=global_batch // self.per_group, seed=seed)


SAMPLERS: dict[str, type[Sampler]] = {
    "weighted": WeightedSampler,
    "class_balanced": ClassBalancedSampler,
    "group": GroupSampler,
}


def sampler_of(given: Any) -> Sampler:
    """Take a sampler, or a mapping of its `name` and its fields."""
    if isinstance(given, Sampler):
        return given
    if not isinstance(given, Mapping):
        kinds = [kind.__name__ for kind in type(given).__mro__]
        remedy = next((_COUNTERPARTS[kind] for kind in kinds if kind in _COUNTERPARTS), _ANY_SAMPLER)
        raise ConfigError(f"sampler is a {kinds[0]}, which could not keep ranks in step or be resumed. {remedy}.")
    refuse("name" not in given, f"sampler needs a name among {list(SAMPLERS)}, also in a config that changes another.")
    kind = SAMPLERS[rules.one_of(*SAMPLERS)("The sampler's name", given.get("name"))]
    return rules.instance_of(kind)("sampler", {name: value for name, value in given.items() if name != "name"})


def as_mapping(sampler: Any) -> dict[str, Any]:
    return {"name": next(name for name, kind in SAMPLERS.items() if isinstance(sampler, kind)), **asdict(sampler)}


def sampler_in(ordering: Ordering) -> Sampler | None:
    if ordering.sampler is not None:
        return sampler_of(ordering.sampler)
    return ClassBalancedSampler() if ordering.balance_classes else None
