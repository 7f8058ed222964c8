"""The shards that SampleWriter writes: how they keep any key, and what they were made from."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import xxhash

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import is_media_field
from wdsmodule.formats.sidecars import UNFINISHED
from wdsmodule.formats.source import ALL_BYTES, Source, Subset, Wanted, everything, same_data
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, spread
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import Location

WRITING = ".wdsmodule-writing"  # the directory of an output's work in progress
JOB = "job.json"  # stays in WRITING until all of the output is there
_UNSAFE = re.compile(r"[.%\x00-\x1f\ud800-\udfff]|^/|/$|(?<=/)/|(?:^|(?<=/))[_@]")
_REPEAT = "%%"
_IMAGES_COMPARED = 16


def member_key(key: str, repeat: int) -> str:
    """Escape what readers of WebDataset would cut at or pass over. A key's later uses in a shard are numbered.

    >>> member_key("cat/1.png", 0), key_of_member(member_key("cat/1.png", 2))
    ('cat/1%2Epng', 'cat/1.png')
    """
    escaped = _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in os.fsencode(match[0])), key)
    return f"{escaped}{_REPEAT}{repeat}" if repeat or not escaped else escaped


def key_of_member(name: str) -> str:
    return unquote(name.partition(_REPEAT)[0], errors="surrogateescape")


def provenance_of(source: Source) -> dict[str, Any]:
    """Describe data so that it can be recognised later, also in another place. The description holds no path."""
    described = source.fingerprints.record
    if source.shards or source.contents.is_costly_to_scan:
        return described
    return {**described, "place": digest_of(source.origin), "files": source.revision(of_images=True)}


def provenance_to_store(source: Source) -> dict[str, Any]:
    """Like `provenance_of`, with a digest of a few images too, since loose files get new times when they are copied."""
    described = provenance_of(source)
    if "place" not in described:
        return described
    return {**described, "some images": _some_images(source), "own files": source.revision_of_own_files()}


def _some_images(source: Source) -> str:
    samples = source.read(spread(len(source), _IMAGES_COMPARED), lambda name: ALL_BYTES if is_media_field(name) else 0)
    digest = xxhash.xxh3_128()
    for sample in samples:
        if isinstance(sample, Sample):
            digest.update(next((data for name, data in sample.fields.items() if is_media_field(name)), b""))
    return digest.hexdigest()


def provenance_file(table: Path) -> Path:
    """A table has no manifest, so what it was made from lies beside it."""
    return table.with_name(f".{table.name}.made-from")


def made_from(source: Source) -> Sequence[Mapping[str, Any]]:
    """Return nothing for data that SampleWriter did not write, or for a table that has been replaced since."""
    with suppress(OSError, ValueError):
        noted = json.loads(provenance_file(Path(source.origin)).read_bytes())
        if noted["bytes"] == os.path.getsize(source.origin):
            return noted["made_from"]
    return source.contents.provenance


def was_made_from(provenance: Sequence[Mapping[str, Any]], source: Source) -> bool:
    now = provenance_of(source)

    def is_same(before: Mapping[str, Any]) -> bool:
        if not same_data(before, now):
            return False
        if before.get("place") == now.get("place"):
            # A table's "files" also change with the columns that are asked for.
            return before.get("files") == now.get("files") or before.get("own files") == source.revision_of_own_files()
        return "some images" not in before or before["some images"] == _some_images(source)

    return any(map(is_same, provenance))


class Written(Subset):
    """SampleWriter's shards, with each sample's original key restored."""

    def __init__(self, source: Source, provenance: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(source)
        self.contents = replace(source.contents, provenance=provenance)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return [replace(sample, key=key_of_member(sample.key)) for sample in super().read(ids, wanted)]


def refuse_unfinished_output(directory: Location) -> None:
    if any(os.path.exists(f"{directory.url}/{mark}") for mark in (f"{WRITING}/{JOB}", UNFINISHED)):
        raise ConfigError(
            f"{directory} is an unfinished output of `wdsmodule pack` or SampleWriter. "
            "Run the same command or prediction again to finish it."
        )
