"""How kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba import extending

F = TypeVar("F", bound=Callable[..., Any])

# Numba's types, which also cast. An unsigned index spares the check for a negative one.
_types: Any = numba.types
uint8, uint32, uint64 = _types.uint8, _types.uint32, _types.uint64
int32, int64 = _types.int32, _types.int64
float32, float64 = _types.float32, _types.float64

BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
PLANES = numba.types.Array(numba.uint8, 3, "C", readonly=True)


_njit: Any = numba.njit
intrinsic: Any = extending.intrinsic  # its function takes one argument more than its callers give
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(signature: Any, *, allocates: bool = False) -> Callable[[F], F]:
    """Mark a function that Python calls. It is compiled only if a run asks for it."""

    def marked(function: Any) -> Any:
        function.signature, function.allocates = signature, allocates
        return function

    return marked


def compiled(function: Any, directory: Path | None) -> Callable[..., Any]:
    """Read a kernel's code from `directory`, or else compile it and keep it there."""
    config: Any = numba.config
    before, config.CACHE_DIR = config.CACHE_DIR, str(directory or "")
    try:
        options = {"cache": directory is not None, "nogil": True, "_nrt": function.allocates, **_OPTIONS}
        return _njit(function.signature, **options)(function)
    finally:
        config.CACHE_DIR = before


def allocating_step(function: F) -> F:
    """Compile a function that only kernels call."""
    return _njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def step(function: F) -> F:
    """Compile a function that only kernels call and that makes no array. It skips the costly reference counting."""
    return _njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def step_of_type(signature: Any) -> Callable[[F], F]:
    """Compile a step whose arguments are cast to the types of `signature`, for kernels that allocate nothing."""
    return _njit(signature, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend` in float32, with one rounding where the processor can do that."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return float32(float32, float32, float32), emit


@step
def larger(first: Any, second: Any) -> Any:
    """One instruction on floats, where `max` also looks for a NaN."""
    return first if first > second else second


@step
def smaller(first: Any, second: Any) -> Any:
    return first if first < second else second
