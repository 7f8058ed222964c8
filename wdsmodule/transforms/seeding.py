"""Seeding code that draws from the global generators: users' transforms, and timm."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class GlobalSeeds:
    python: int
    numpy: int
    torch: int

    @classmethod
    def draw(cls, rng: random.Random) -> GlobalSeeds:
        return cls(rng.getrandbits(64), rng.getrandbits(32), rng.getrandbits(63))

    def apply(self) -> None:
        random.seed(self.python)
        np.random.seed(self.numpy)
        torch.default_generator.manual_seed(self.torch)


@contextmanager
def globals_preserved() -> Iterator[None]:
    """Keep loading in the training process from disturbing the model's randomness."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
