"""A process's place among the data-parallel ranks."""

from __future__ import annotations

from dataclasses import dataclass

from wdsmodule.errors import ConfigError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    nodes: int = 1

    @classmethod
    def of(cls, rank: int, size: int, nodes: int) -> Ranks:
        return cls(rank, size, nodes if nodes > 0 and size % nodes == 0 else 1)

    @property
    def per_node(self) -> int:
        return self.size // self.nodes

    @property
    def first_position(self) -> int:
        """Where this rank starts striding over a global batch, such that a node's ranks share one lane."""
        node, local_rank = divmod(self.rank, self.per_node)
        return local_rank * self.nodes + node


def rank_batch_size(batch_size: int | None, per_device: int | None, ranks: Ranks) -> int:
    if per_device is not None:
        return per_device
    total = 128 if batch_size is None else batch_size
    if total % ranks.size:
        lower = total - total % ranks.size
        choices = " or ".join(str(size) for size in (lower, lower + ranks.size) if size)
        raise ConfigError(
            f"batch_size={total} is the global batch, and {ranks.size} ranks cannot share it evenly. "
            f"Use {choices}, or set per_device_batch_size instead."
        )
    return total // ranks.size
