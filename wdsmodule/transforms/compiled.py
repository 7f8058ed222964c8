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

from wdsmodule.errors import DataError
from wdsmodule.forking import can_fork, lock_that_forks_wait_for
from wdsmodule.hashing import digest_of
from wdsmodule.parallel import cores, map_processes
from wdsmodule.storage.cache import Cache

log = logging.getLogger("wdsmodule")

COMPILED = "compiled"  # the cache's directory for compiled kernels
JPEG_KERNELS = ("find_entry_points", "cut", "read_layout")
RESIZE_KERNELS = ("fill_weights", "filter_down", "filter_across")
AUGMENT_KERNELS = (  # that the automatic augmentations call
    *("affine_nearest", "affine_filtered", "scale_levels", "greys", "blend", "smooth", "look_up", "count_levels"),
)
_KERNELS_BY_MODULE = {
    "blurring": ("smooth", "blur"),
    "colours": (
        *("greys", "blend", "scale_levels", "turn_hue", "turn_hue_of_tensor"),
        *("look_up", "count_levels", "normalise"),
    ),
    "jpeg_cutting": JPEG_KERNELS,
    "moving": ("split_channels", "mirror", "affine_nearest", "affine_filtered"),
    "png_rows": ("unfilter",),
    "resizing": RESIZE_KERNELS,
}
MODULE_OF_KERNEL = {name: module for module, names in _KERNELS_BY_MODULE.items() for name in names}
_MOST_HELPERS = 6  # of each rank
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
        lacking = [name for name in dict.fromkeys(names) if name not in vars(self)]
        self._compile_in_helpers(lacking)
        for name in lacking:
            with _COMPILER_LOCK:
                if name not in vars(self):
                    setattr(self, name, self._read_or_compiled(name))

    def _compile_in_helpers(self, names: list[str]) -> None:
        """Helpers leave the code in the cache, from where this process then reads it."""
        uncompiled = [name for name in names if not any(map(_is_whole, self._directories(name)))]
        processes = min(len(uncompiled), cores(), _MOST_HELPERS)
        if processes < 2 or not can_fork():
            return
        self._announce()
        shares = [uncompiled[first::processes] for first in range(processes)]
        # No helper may inherit Numba's lock from another thread. What a helper fails to compile is compiled here later.
        numbas_lock = importlib.import_module("numba.core.compiler_lock").global_compiler_lock
        with _COMPILER_LOCK, numbas_lock, suppress(DataError, OSError):
            list(map_processes(self._compile, shares, processes))

    def _compile(self, names: list[str]) -> None:
        for name in names:
            self._read_or_compiled(name)

    def _announce(self) -> None:
        if not self._has_announced:
            self._has_announced = True
            log.warning("wdsmodule is compiling the image code that this run needs, once for each kind of processor.")

    def _directories(self, name: str) -> list[Path]:
        """Return where a kernel's code may be kept, the preferred place first."""
        preferred = Path(os.environ.get("NUMBA_CACHE_DIR") or Cache(self.cache_dir).root, COMPILED)
        build = digest_of(_name_of_build(), name)
        return [preferred / build, Path(tempfile.gettempdir(), f"wdsmodule-{os.getuid()}", build)]

    def _read_or_compiled(self, name: str) -> Callable[..., Any]:
        from wdsmodule.transforms.kernels.compiling import compiled  # Numba takes half a second to import

        function = getattr(importlib.import_module(f"{__package__}.kernels.{MODULE_OF_KERNEL[name]}"), name)
        directories = self._directories(name)
        for directory in filter(_is_whole, directories):
            return compiled(function, directory)
        self._announce()
        for directory in directories:
            with suppress(OSError):  # the directory is read-only or full
                (root := directory.parent).mkdir(parents=True, exist_ok=True)
                prefix = f"{directory.name}."
                with tempfile.TemporaryDirectory(prefix=prefix, dir=root, ignore_cleanup_errors=True) as draft:
                    kernel = compiled(function, Path(draft))
                    with suppress(OSError):  # another rank was sooner
                        _publish(Path(draft), directory)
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
