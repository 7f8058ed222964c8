"""A process's place among the data-parallel ranks."""

from __future__ import annotations

from dataclasses import dataclass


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
