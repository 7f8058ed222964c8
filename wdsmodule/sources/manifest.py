"""Our own sidecar: the counts and class names of the shards beside it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from wdsmodule.storage.atomic import published

NAME = "wdsmodule.json"
FORMAT = "wdsmodule-manifest"
VERSION = 1
UNFINISHED = ".wdsmodule-packing"  # stands beside the shards until `pack` has written them all


def write_manifest(path: Path, shards: Iterable[tuple[str, int, int | None]], classes: Sequence[str] | None) -> None:
    """Write a manifest of (name, samples, bytes) entries."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "classes": None if classes is None else list(classes),
        "shards": [{"name": name, "samples": samples, "bytes": size} for name, samples, size in shards],
    }
    with published(path) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")
