"""Loading the compiled kernels. Each is compiled when a run first needs it, once for each kind of processor.

Its code is kept in a directory that is named after all that it depends on, and that appears whole or not at all.
Ranks that find none each compile for themselves, which takes no longer than waiting for one, and needs no lock.
"""

from __future__ import annotations

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from wdsmodule.forking import lock_that_forks_wait_for
from wdsmodule.hashing import digest_of
from wdsmodule.storage.cache import Cache

log = logging.getLogger("wdsmodule")

COMPILED = "compiled"  # the cache's directory for compiled kernels
JPEG_KERNELS = ("read_layout", "find_entry_points", "cut")
_MODULE_OF_KERNEL = {"resize": "resizing", **dict.fromkeys(JPEG_KERNELS, "jpeg_cutting")}  # others: operations.py
_CHECKSUM = "checksum"
_COMPILER_LOCK = lock_that_forks_wait_for()  # Numba has a lock too, which a forked worker must never inherit as held


class Kernels:
    """Each attribute is the kernel of that name."""

    def __init__(self) -> None:
        self.cache_dir: str | Path | None = None
        self._has_announced = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        self.load([name])
        return vars(self)[name]

    def load(self, names: Iterable[str]) -> None:
        """Call this before workers fork, so that they inherit the kernels and do not each compile them."""
        for name in names:
            with _COMPILER_LOCK:
                if name not in vars(self):
                    setattr(self, name, self._read_or_compiled(name))

    def _read_or_compiled(self, name: str) -> Callable[..., Any]:
        from wdsmodule.transforms.kernels.compiling import compiled  # Numba takes half a second to import

        module = importlib.import_module(f"{__package__}.kernels.{_MODULE_OF_KERNEL.get(name, 'operations')}")
        function = getattr(module, name)
        build = digest_of(_name_of_build(), name)
        preferred = Path(os.environ.get("NUMBA_CACHE_DIR") or Cache(self.cache_dir).root, COMPILED)
        roots = [preferred, Path(tempfile.gettempdir(), f"wdsmodule-{os.getuid()}")]
        for root in roots:
            if _is_whole(root / build):
                return compiled(function, root / build)
        if not self._has_announced:
            self._has_announced = True
            log.warning("wdsmodule is compiling the image code that this run needs, once for each kind of processor.")
        for root in roots:
            with suppress(OSError):  # the directory is read-only or full
                root.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=f"{build}.", dir=root, ignore_cleanup_errors=True) as draft:
                    kernel = compiled(function, Path(draft))
                    with suppress(OSError):  # another rank was sooner
                        _publish(Path(draft), root / build)
                    return kernel
        return compiled(function, None)


kernels = Kernels()


@cache
def _name_of_build() -> str:
    """Digest all that would make Numba compile anew, so that Numba never writes into a directory that is in use."""
    numba, llvm = importlib.import_module("numba"), importlib.import_module("llvmlite.binding")
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    settings = [getattr(numba.config, name) for name in ("CPU_NAME", "CPU_FEATURES", "BOUNDSCHECK")]
    sources = sorted(Path(__file__).with_name("kernels").glob("*.py"))
    stamps = [(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in sources]
    return digest_of(os.getuid(), sys.version, numba.__version__, processor, settings, stamps)


def _checksum_of(directory: Path) -> str:
    files = sorted(directory.glob("*/*"))
    return digest_of([(path.name, xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files])


def _is_whole(directory: Path) -> bool:
    """Say whether `directory` matches its checksum and belongs to this user, since Numba runs the code in it."""
    try:
        belongs_to_user = directory.stat().st_uid == os.getuid()
        return belongs_to_user and (directory / _CHECKSUM).read_bytes() == _checksum_of(directory).encode()
    except OSError:
        return False


def _publish(draft: Path, directory: Path) -> None:
    (draft / _CHECKSUM).write_text(_checksum_of(draft))
    if not _is_whole(directory):
        shutil.rmtree(directory, ignore_errors=True)
        draft.rename(directory)
