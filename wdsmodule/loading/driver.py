"""What drives a loader: the user's own loop or, in a subclass, a Trainer."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from wdsmodule.loading.nodes import with_nodes
from wdsmodule.loading.position import Pass, Position
from wdsmodule.loading.process_group import ranks_of_process_group
from wdsmodule.sampling.schedule import Ranks


@dataclass(frozen=True)
class Driver:
    sets_epoch = False

    def ranks(self) -> Ranks:
        return ranks_of_process_group()

    def ranks_on_nodes(self) -> Ranks:
        return with_nodes(self.ranks())

    def device(self) -> torch.device:
        return torch.device("cpu")

    def report_bad_samples(self, count: int) -> None:
        """`count` is of all ranks, since the run began."""

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch, as `loader.batch_sampler.sampler.set_epoch`."""

    def next_pass(self, position: Position, steps: int) -> Pass:
        return Pass(*position.upcoming(), steps)
