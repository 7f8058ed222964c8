"""The shards that SampleWriter writes: how they keep any key, and what they were made from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from wdsmodule.errors import ConfigError
from wdsmodule.formats.rearranged import Rearranged
from wdsmodule.formats.source import Source, Wanted, everything, same_data
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.location import Location

WRITING = ".wdsmodule-writing"  # a directory that stands in the output until all of it is there
_UNSAFE = re.compile(r"[.%\x00-\x1f\ud800-\udfff]|^/|/$|(?<=/)/|(?:^|(?<=/))[_@]")
_REPEAT = "%%"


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
    """Describe data so that it is known again, also in another place. It holds no path."""
    own = source.fingerprints
    described = {"data": own.names, "content": own.content, "sizes": own.sizes, "packed": own.packed}
    if source.storage.shards or source.contents.is_costly_to_scan:
        return described
    return {**described, "place": digest_of(source.origin), "files": source.revision(of_images=True)}


def was_made_from(written: Source, source: Source) -> bool:
    now = provenance_of(source)

    def is_same(before: Mapping[str, Any]) -> bool:
        were_rewritten = before.get("place") == now.get("place") and before.get("files") != now.get("files")
        return same_data(before, now) and not were_rewritten

    return any(map(is_same, written.contents.provenance))


class Written(Rearranged):
    def __init__(self, source: Source, provenance: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(source)
        self.contents = replace(source.contents, provenance=provenance)

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return [replace(sample, key=key_of_member(sample.key)) for sample in super().read(ids, wanted)]


def refuse_unfinished_output(directory: Location) -> None:
    if os.path.exists(f"{directory.url}/{WRITING}"):
        raise ConfigError(f"{directory} is an unfinished output of SampleWriter. Run the same prediction to finish it.")
