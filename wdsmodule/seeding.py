"""Seeding code that does not draw from our generators: users' Datasets and transforms, and timm."""

from __future__ import annotations

import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from wdsmodule.forking import cached_property

# Offsets that are added to a sample's seed, so that each kind of draw has a random stream of its own.
DRAWS_OF_KEYS, DRAWS_OF_USERS_CODE, DRAWS_OF_DATASETS = 1 << 64, 2 << 64, 3 << 64
_CachedFunction = type(cache(abs))
# The search for generators skips these libraries' code. `datasets` is not listed, since users name modules so.
_PLAIN_LIBRARIES = ("albumentations", "numpy", "pandas", "PIL", "torch", "torchvision", "wdsmodule")
_OF_ALBUMENTATIONS = ("random_generator", "py_random")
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

    def apply(self, *, torch_alone: bool = False) -> None:
        import torch  # the commands start without it

        if not torch_alone:  # each takes as long as a small image's augmentation
            random.seed(self.python)
            np.random.seed(self.numpy)
        torch.default_generator.manual_seed(self.torch)


class UsersGenerators:
    """The generators that a user's code holds, also within Albumentations. They would draw alike in every worker."""

    def __init__(self, *code: object) -> None:
        self._code = code

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UsersGenerators, self._code  # a spawned worker has global objects of its own

    @cached_property
    def _objects(self) -> list[Any]:
        found: dict[int, Any] = {}
        level = list(self._code)
        for _ in range(_MOST_LEVELS):
            new = {id(value): value for value in level if id(value) not in found}
            found |= new
            level = [held for value in new.values() for held in _held_by(value)]
        return [value for value in found.values() if _is_own_generator(value) or _is_of_albumentations(value)]

    @cached_property
    def _pipelines(self) -> list[Any]:
        """A Compose hands its generators on to its steps."""
        pipelines = list(filter(_is_of_albumentations, self._objects))
        composes = (
            pipeline for pipeline in pipelines if isinstance(pipeline, sys.modules["albumentations"].BaseCompose)
        )
        steps = {id(step) for compose in composes for step in compose.transforms}
        pipelines = [pipeline for pipeline in pipelines if id(pipeline) not in steps]
        for pipeline in pipelines:
            pipeline.set_random_seed(None)  # in a worker, some releases go back to the seed that the user gave
        return pipelines

    @cached_property
    def _generators(self) -> list[Any]:
        pipelines = filter(_is_of_albumentations, self._objects)
        handed_on = {id(vars(pipeline).get(name)) for pipeline in pipelines for name in _OF_ALBUMENTATIONS}
        return [value for value in self._objects if _is_own_generator(value) and id(value) not in handed_on]

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self._generators):
            if saved := _states_to_restore.get():
                saved.keep(generator)
            _reseed(generator, random.Random(f"{seed} {number}").getrandbits(63))
        if self._pipelines:  # all steps share two generators; `set_random_seed` would give each the same draws
            generators = np.random.default_rng(seed), random.Random(seed)
            for pipeline in self._pipelines:
                pipeline.set_random_state(*generators)


def _is_of_albumentations(value: Any) -> bool:
    """Before 1.4.21, its pipelines have no generators of their own, and draw from the global ones."""
    library = sys.modules.get("albumentations")
    if library is None or not hasattr(library.BaseCompose, "set_random_state"):
        return False
    return issubclass(type(value), (library.BaseCompose, library.BasicTransform))


def _is_own_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Generator:
        return value is not torch.default_generator and value.device.type == "cpu"
    is_global = value is vars(random)["_inst"] or value is np.random.mtrand._rand
    return type(value) in (random.Random, np.random.Generator, np.random.RandomState) and not is_global


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(seed % 2**32)
    else:
        generator.manual_seed(seed)


class _SavedStates:
    """The states of a user's generators before they were seeded. The model may draw from them too."""

    def __init__(self) -> None:
        self._restorers: dict[int, Callable[[], object]] = {}

    def keep(self, generator: Any) -> None:
        if id(generator) in self._restorers:
            return
        if isinstance(generator, np.random.Generator):
            restore = partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        elif isinstance(generator, random.Random):
            restore = partial(generator.setstate, generator.getstate())
        else:
            restore = partial(generator.set_state, generator.get_state())
        self._restorers[id(generator)] = restore

    def restore(self) -> None:
        for restore in self._restorers.values():
            restore()


_states_to_restore = ContextVar[_SavedStates | None]("states to restore", default=None)


def _held_by(value: Any) -> list[Any]:
    """Return the objects that `value` refers to, among which the search for generators goes on."""
    if type(value) in weakref.ProxyTypes:  # its object may be gone
        return []
    if isinstance(value, FunctionType):
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
        names = [] if _is_of_a_library(value) else _names_in(value.__code__)
        used_globals = list(map(value.__globals__.get, names))
        modules = [module for module in used_globals if isinstance(module, ModuleType)]
        in_modules = [vars(module).get(name) for module in modules for name in names]
        return [*cells, *(value.__defaults__ or ()), *used_globals, *in_modules]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinMethodType):  # such as `rng.random`
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (list, tuple, dict)):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, type):  # such as a class of settings
        return [item for kind in value.__mro__ if not _is_of_a_library(kind) for item in vars(kind).values()]
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, (staticmethod, classmethod, property, _CachedFunction)):
        return gc.get_referents(value)
    if hasattr(value, "__dict__"):
        return [*vars(value).values(), type(value)]
    return gc.get_referents(value) if hasattr(value, "__slots__") else []


def _is_of_a_library(code: type | FunctionType) -> bool:
    package = str(code.__module__).partition(".")[0]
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
    outer = _states_to_restore.set(saved := _SavedStates())
    try:
        yield
    finally:
        _states_to_restore.reset(outer)
        saved.restore()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
