"""The way to the compiled kernels. Pixels are the same without them, so nothing depends on their being there.

Compiled code is kept in a directory that is named after all that it depends on, and that appears whole or not at all.
Ranks that find none each compile for themselves, which takes no longer than waiting for one, and needs no lock.
"""

from __future__ import annotations

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash

from wdsmodule.hashing import digest_of
from wdsmodule.storage.cache import Cache

log = logging.getLogger("wdsmodule")

COMPILED = "compiled"  # the cache's directory for them
_MODULES = ("jpeg_cutting", "resizing", "operations")
_CHECKSUM = "checksum"

_kernels: SimpleNamespace | None = None
_has_tried = False


def kernels() -> SimpleNamespace | None:
    """Return the kernels' modules by name, if `load_kernels` has brought them in."""
    return _kernels


def load_kernels(cache_dir: str | Path | None = None) -> None:
    """Compile them, or read them from the cache. Call this before workers fork, so that they inherit them."""
    global _kernels, _has_tried
    if not _has_tried:
        _kernels, _has_tried = _loaded(cache_dir), True


@contextmanager
def without_kernels() -> Iterator[None]:
    global _kernels
    before, _kernels = _kernels, None
    try:
        yield
    finally:
        _kernels = before


def _loaded(cache_dir: str | Path | None) -> SimpleNamespace | None:
    try:
        numba = importlib.import_module("numba")
    except (ImportError, OSError) as error:
        log.warning(f"Numba cannot be imported ({error}), so images load more slowly. Their pixels are the same.")
        return None
    preferred = Path(os.environ.get("NUMBA_CACHE_DIR") or Cache(cache_dir).root, COMPILED)
    roots = [preferred, Path(tempfile.gettempdir(), f"wdsmodule-{os.getuid()}")]
    name = _name_of_build(numba)
    for root in roots:
        if _is_whole(root / name):
            return _imported(numba, root / name)
    log.warning("wdsmodule is compiling its image code, which takes about 20 seconds, once for each kind of processor.")
    for root in roots:
        try:
            root.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=f"{name}.", dir=root))
        except OSError:
            continue
        try:
            modules = _imported(numba, draft)
            with suppress(OSError):  # the disk is full, or another rank was sooner
                _publish(draft, root / name)
            return modules
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return _imported(numba, None)


def _name_of_build(numba: Any) -> str:
    """It covers all for which Numba would compile anew, so that Numba never writes into a directory that is in use."""
    llvm = importlib.import_module("llvmlite.binding")
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    settings = [getattr(numba.config, name) for name in ("CPU_NAME", "CPU_FEATURES", "BOUNDSCHECK")]
    sources = sorted(Path(__file__).with_name("kernels").glob("*.py"))
    stamps = [(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in sources]
    return digest_of(os.getuid(), sys.version, numba.__version__, processor, settings, stamps)


def _checksum_of(directory: Path) -> str:
    files = sorted(directory.glob("*/*"))
    return digest_of([(path.name, xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files])


def _is_whole(directory: Path) -> bool:
    """Numba runs what it finds there, so it must be this user's own."""
    try:
        is_own = directory.stat().st_uid == os.getuid()
        return is_own and (directory / _CHECKSUM).read_bytes() == _checksum_of(directory).encode()
    except OSError:
        return False


def _publish(draft: Path, directory: Path) -> None:
    (draft / _CHECKSUM).write_text(_checksum_of(draft))
    if not _is_whole(directory):
        shutil.rmtree(directory, ignore_errors=True)
        draft.rename(directory)


def _imported(numba: Any, directory: Path | None) -> SimpleNamespace:
    compiling: Any = importlib.import_module(f"{__package__}.kernels.compiling")
    compiling.is_cached = directory is not None
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory or "")
    try:
        return SimpleNamespace(**{name: importlib.import_module(f"{__package__}.kernels.{name}") for name in _MODULES})
    finally:
        numba.config.CACHE_DIR = before
