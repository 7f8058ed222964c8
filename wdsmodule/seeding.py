"""Seeding code that does not draw from our generators: users' Datasets and transforms, and timm."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from wdsmodule.forking import cached_property

# Offsets that are added to a sample's seed, so that each kind of draw has a random stream of its own.
DRAWS_OF_KEYS, DRAWS_OF_USERS_CODE, DRAWS_OF_DATASETS = 1 << 64, 2 << 64, 3 << 64
_CachedFunction = type(cache(abs))
# The search for pipelines skips these libraries' classes. `datasets` is not listed, since users name modules so.
_PLAIN_LIBRARIES = ("albumentations", "numpy", "pandas", "PIL", "torch")
_MOST_LEVELS = 10
_MOST_ITEMS = 32  # longer lists hold samples, and not steps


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


class AlbumentationsGenerators:
    """The pipelines of Albumentations that a user's code holds. Unseeded, they would draw alike in every worker.

    Before 1.4.21 they have no generators of their own, and draw from the global ones.
    """

    def __init__(self, *code: object) -> None:
        self._code = code

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return AlbumentationsGenerators, self._code  # a spawned worker has global pipelines of its own

    @cached_property
    def _pipelines(self) -> list[Any]:
        library = sys.modules.get("albumentations")
        if library is None or not hasattr(library.BaseCompose, "set_random_state"):
            return []
        pipelines: list[Any] = []
        level, seen = list(self._code), set[int]()
        for _ in range(_MOST_LEVELS):
            new = [value for value in {id(value): value for value in level}.values() if id(value) not in seen]
            seen.update(map(id, new))
            level = []
            for value in new:
                if issubclass(type(value), (library.BaseCompose, library.BasicTransform)):
                    pipelines.append(value)
                level += _held_by(value)  # a Lambda, or a step of the user's, may hold further pipelines
        # A Compose hands its generators on to its steps.
        composes = [pipeline for pipeline in pipelines if isinstance(pipeline, library.BaseCompose)]
        steps = {id(step) for compose in composes for step in compose.transforms}
        pipelines = [pipeline for pipeline in pipelines if id(pipeline) not in steps]
        for pipeline in pipelines:
            pipeline.set_random_seed(None)  # in a worker, some releases go back to the seed that the user gave
        return pipelines

    def seed(self, seed: int) -> None:
        """All steps share two generators. `set_random_seed` would give each step the same draws as every other."""
        if self._pipelines:
            generators = np.random.default_rng(seed), random.Random(seed)
            for pipeline in self._pipelines:
                pipeline.set_random_state(*generators)


def _held_by(value: Any) -> list[Any]:
    """Return the objects that `value` refers to, among which the search for pipelines goes on."""
    if isinstance(value, FunctionType):
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
        names = _names_in(value.__code__)
        used_globals = list(map(value.__globals__.get, names))
        modules = [module for module in used_globals if isinstance(module, ModuleType)]
        in_modules = [vars(module).get(name) for module in modules for name in names]
        return [*cells, *(value.__defaults__ or ()), *used_globals, *in_modules]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (list, tuple, dict)):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, type):  # such as a class of settings
        return [item for kind in value.__mro__ if not _holds_no_pipelines(kind) for item in vars(kind).values()]
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, (staticmethod, classmethod, property, _CachedFunction)):
        return gc.get_referents(value)
    if hasattr(value, "__dict__"):
        return [*vars(value).values(), type(value)]
    return gc.get_referents(value) if hasattr(value, "__slots__") else []


def _holds_no_pipelines(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or package in _PLAIN_LIBRARIES


def _names_in(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` uses, also within its comprehensions and lambdas."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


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
