"""How `dump` keeps a sample's further fields, and how `pack` gets them back."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wdsmodule.formats.names import is_media
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.formats.volume import read_file
from wdsmodule.sample import Limits
from wdsmodule.schema.columns import Example

_FILE_NAME = re.compile(r"\d{6,}_[\w-]*\.\w+")
_OWN_COLUMNS = ("file_name", "key", "fields", "files", "label", "caption")


def dumped_stem(number: int, key: str) -> str:
    """Files begin with the sample's number, so no key can reach outside the directory or another sample."""
    base = key.rpartition("/")[2]
    stem = base.rpartition(".")[0] if is_media(base) else base
    return f"{number:06d}_" + re.sub(r"[^\w-]", "_", stem)[:32]


@dataclass(frozen=True)
class DumpedSample:
    """A row of a dump's metadata.jsonl. `fields` holds the sample's text, and `files` names the rest."""

    row: dict[str, Any]
    directory: str

    @classmethod
    def of(cls, example: Example) -> DumpedSample | None:
        sample = example.sample
        if not sample.origin.endswith(".jsonl") or not _FILE_NAME.fullmatch(sample.key):
            return None
        row = json.loads(sample.fields["json"])
        parts = [row.get("fields", {}), row.get("files", {})]
        is_ours = isinstance(row.get("key"), str) and all(map(_is_mapping_of_text, parts))
        return cls(row, os.path.dirname(sample.origin)) if is_ours else None

    @property
    def key(self) -> str:
        return self.row["key"]

    def fields(self, limits: Limits) -> dict[str, bytes]:
        fields = {name: text.encode(errors="backslashreplace") for name, text in self.row.get("fields", {}).items()}
        for name, file in self.row.get("files", {}).items():
            fields[name] = read_file(os.path.join(self.directory, os.path.basename(file)), ALL_BYTES, limits)
        return self._with_edits(fields)

    def _with_edits(self, fields: dict[str, bytes]) -> dict[str, bytes]:
        """Columns that were added to the dump, and a changed list of captions, go into the sample's JSON."""
        document = None
        with suppress(ValueError):
            document = json.loads(fields.get("json", b"{}"))
        edits = {name: value for name, value in self.row.items() if name not in _OWN_COLUMNS}
        captions = self.row.get("caption")
        if isinstance(captions, list) and not (isinstance(document, dict) and captions in document.values()):
            edits["caption"] = captions
        if not edits:
            return fields
        if isinstance(document, dict):
            return {**fields, "json": json.dumps(document | edits).encode()}
        return {**fields, "original_json": fields["json"], "json": json.dumps(edits).encode()}


def _is_mapping_of_text(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
