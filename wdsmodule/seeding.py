"""Seeding code that draws from the global generators: users' Datasets and transforms, and timm."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

# Added to a sample's seed, so that each of these draws leaves the others as they were.
DRAWS_OF_KEYS, DRAWS_OF_USERS_CODE, DRAWS_OF_DATASETS = 1 << 64, 2 << 64, 3 << 64


@dataclass(frozen=True)
class GlobalSeeds:
    python: int
    numpy: int
    torch: int

    @classmethod
    def draw(cls, rng: random.Random) -> GlobalSeeds:
        return cls(rng.getrandbits(64), rng.getrandbits(32), rng.getrandbits(63))

    def apply(self) -> None:
        import torch  # the commands start without it

        random.seed(self.python)
        np.random.seed(self.numpy)
        torch.default_generator.manual_seed(self.torch)


def seed_globals(seed: int) -> None:
    GlobalSeeds.draw(random.Random(seed)).apply()


@contextmanager
def globals_preserved() -> Iterator[None]:
    """Keep loading in the training process from disturbing the model's randomness."""
    import torch

    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
