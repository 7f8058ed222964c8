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


def write_manifest(
    path: Path,
    shards: Iterable[Sequence[object]],
    classes: Sequence[str] | None,
    label_field: str | None = None,
    made_from: Sequence[object] | None = None,
) -> None:
    """Write a manifest of (name, samples, bytes, digest) entries. The last two may be None."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "classes": None if classes is None else list(classes),
        "label_field": label_field,
        "shards": [dict(zip(("name", "samples", "bytes", "digest"), shard, strict=True)) for shard in shards],
    }
    if made_from:
        document["made_from"] = made_from
    with published(path) as file:
        file.write(json.dumps(document, indent=1).encode() + b"\n")
