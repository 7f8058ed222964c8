"""`wdsmodule index`."""

from __future__ import annotations

import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

from wdsmodule.dataset.catalog import Catalog
from wdsmodule.errors import ConfigError
from wdsmodule.formats.tar.manifest import NAME, write_manifest
from wdsmodule.tools.opening import read_options


def index(
    path: str | Path,
    *,
    manifest: str | Path | None = None,
    recount: bool = False,
    overwrite: bool = False,
    image_key: str | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Index and count shards ahead of time, into the cache.

    Args:
        path: A directory, pattern or URL. Shards of every split are taken.
        manifest: Also write the counts to this file or directory, to be published beside the shards.
        recount: Download remote shards to count them even if a sidecar gives counts.
        overwrite: Replace an existing manifest.
        image_key: The one that training will use, if any: it decides where keys with several dots end.
        cache_dir: Where indexes and downloads go.

    Returns:
        The numbers of `samples` and `shards`, and the path of the `manifest`.
    """
    target = None if manifest is None else Path(manifest)
    if target is not None and (target.is_dir() or not target.suffix):
        target /= NAME
    if target is not None and target.exists() and not overwrite:
        raise ConfigError(f"{target} exists. Pass --overwrite to replace it.")
    catalog = Catalog(replace(read_options(cache_dir, image_key), target_type="none"), [])
    opened = [catalog.open(found, count=True, recount=recount) for found in catalog.find(path, None)]
    sources = [source for source in opened if source is not None]
    files = [file for source in sources for file in source.files]
    if target is not None:
        if (
            len(sources) > 1
            or not files
            or len({posixpath.dirname(file.location.path) for file in files if file.location.kind != "pipe"}) > 1
        ):
            raise ConfigError(
                f"A manifest describes the shards of one directory, which {sources[0].origin} is not. Index each apart."
            )
        counts = sources[0].block_sizes.tolist()
        entries = zip(files, counts, sources[0].digests, strict=True)
        write_manifest(target, [(f.location.name, n, f.size, digest) for f, n, digest in entries], sources[0].classes)
    return {"samples": sum(map(len, sources)), "shards": len(files), "manifest": target and str(target)}
