"""The way to the compiled kernels. Pixels are the same without them, so nothing depends on their being there."""

from __future__ import annotations

import importlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from wdsmodule.storage.sharing import turn_at

log = logging.getLogger("wdsmodule")

_MODULES = ("jpeg_cutting", "resizing", "operations")

_kernels: SimpleNamespace | None = None


def kernels() -> SimpleNamespace | None:
    """Return the kernels' modules by name, if `load_kernels` has brought them in."""
    return _kernels


def load_kernels() -> None:
    """Compile them, or read them from Numba's cache. Call this before workers fork, so that they inherit them."""
    global _kernels
    _kernels = _imported()


@contextmanager
def without_kernels() -> Iterator[None]:
    global _kernels
    before, _kernels = _kernels, None
    try:
        yield
    finally:
        _kernels = before


@cache
def _imported() -> SimpleNamespace | None:
    try:
        importlib.import_module("numba")
    except (ImportError, OSError) as error:
        log.warning(f"Numba cannot be imported ({error}), so images load more slowly. Their pixels are the same.")
        return None
    with ExitStack() as stack:
        with suppress(OSError):  # one of a node's ranks compiles, and the others read what it has stored
            stack.enter_context(turn_at(Path(tempfile.gettempdir(), f"wdsmodule-{os.getuid()}-compiling")))
        return SimpleNamespace(**{name: importlib.import_module(f"{__package__}.kernels.{name}") for name in _MODULES})
