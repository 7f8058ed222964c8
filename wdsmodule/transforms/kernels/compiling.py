"""How kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Numba's types, which also cast. An unsigned index spares the check for a negative one.
_types: Any = numba.types
uint8, int32, int64, uint64 = _types.uint8, _types.int32, _types.int64, _types.uint64
float32, float64 = _types.float32, _types.float64

BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)


_njit: Any = numba.njit
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(signature: Any) -> Callable[[F], F]:
    """Mark a function that Python calls. It is compiled only if a run asks for it."""

    def marked(function: Any) -> Any:
        function.signature = signature
        return function

    return marked


def compiled(function: Any, directory: Path | None) -> Callable[..., Any]:
    """Read a kernel's code from `directory`, or else compile it and keep it there."""
    config: Any = numba.config
    before, config.CACHE_DIR = config.CACHE_DIR, str(directory or "")
    try:
        return _njit(function.signature, cache=directory is not None, nogil=True, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = before


def allocating_step(function: F) -> F:
    """Compile a function that only kernels call."""
    return _njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def step(function: F) -> F:
    """Compile a function that only kernels call and that makes no array. It skips the costly reference counting."""
    return _njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


@_njit(no_cpython_wrapper=True, locals={"read_only": BYTES}, **_OPTIONS)
def as_read_only(array: Any) -> Any:
    """Numba compiles a step once more for a writable array, unless that is passed through this."""
    read_only = array
    return read_only
