"""`wdsmodule cache`."""

from __future__ import annotations

import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdsmodule.storage.bounded import ENTRY_POINTS, KEPT, PIXELS
from wdsmodule.storage.cache import Cache
from wdsmodule.transforms.compiled import COMPILED

_KINDS_OF_SUFFIXES = {
    "": "shards",
    KEPT: "validation samples",
    PIXELS: "decoded pixels",
    ENTRY_POINTS: "JPEG entry points",
    ".part": "unfinished",
}
_KEY = re.compile(r"[0-9a-f]{32}")


def cache(*, clear: bool = False, cache_dir: str | Path | None = None) -> dict[str, Any]:
    """Show where the cache is and what it holds.

    Args:
        clear: Remove everything that no running job is using.
        cache_dir: The cache. The default is WDSMODULE_CACHE_DIR, or the user's cache directory.

    Returns:
        The cache's `directory`, its `bytes` in all and `by_kind`, and with `clear` the `removed_bytes`.
    """
    store = Cache(cache_dir)
    before = _bytes_by_kind(store)
    if clear:
        _clear(store)
    sizes = _bytes_by_kind(store) if clear else before
    report = {"directory": str(store.root), "bytes": sizes.total(), "by_kind": dict(sizes)}
    return {**report, "removed_bytes": max(0, before.total() - sizes.total())} if clear else report


def _index_files(store: Cache) -> list[Path]:
    """Return the files that are named by a cache key. The user may keep other files in the same directory."""
    return [path for path in store.root.glob("indexes/??/*") if _KEY.fullmatch(path.name)]


def _compiled_code(store: Cache) -> list[Path]:
    return [path for path in store.root.glob(f"{COMPILED}/*") if _KEY.fullmatch(path.name)]


def _bytes_by_kind(store: Cache) -> Counter[str]:
    sizes = Counter({"shards": 0, "indexes": 0})
    for entry in store.bounded.evictor.entries():
        sizes[_KINDS_OF_SUFFIXES.get(Path(entry.name).suffix, "other")] += entry.size
    for path in _index_files(store):
        with suppress(FileNotFoundError):
            sizes["indexes"] += path.stat().st_size
    for path in (path for build in _compiled_code(store) for path in build.glob("*/*")):
        with suppress(FileNotFoundError):
            sizes["compiled code"] += path.stat().st_size
    return sizes


def _clear(store: Cache) -> None:
    evictor = store.bounded.evictor
    awaited = evictor.reserved()
    for entry in evictor.entries():
        if entry.is_abandoned or not (entry.is_draft or entry.name in awaited):
            evictor.remove_if_idle(entry.name)
    in_use = store.in_use()
    for path in _index_files(store):
        if path.name not in in_use:
            path.unlink(missing_ok=True)
    for build in _compiled_code(store):
        shutil.rmtree(build, ignore_errors=True)
