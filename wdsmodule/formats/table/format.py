"""Recognising tables."""

from __future__ import annotations

from collections.abc import Sequence

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.directory import Directory
from wdsmodule.formats.files import require_local
from wdsmodule.formats.format import Claim, Context, Format
from wdsmodule.formats.names import TABLE_SUFFIXES, suffix
from wdsmodule.formats.source import Found, Opened
from wdsmodule.formats.table.source import TableSource
from wdsmodule.storage.location import Location

_SUFFIXES_WHEN_NAMED = TABLE_SUFFIXES | {"txt", "tab", "xlsx", "xls"}


class Tables(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if suffix(place.name) not in _SUFFIXES_WHEN_NAMED:
            return None
        require_local(place)
        return self.claims([place])

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        tables = [
            name for name in directory.files if name.lower().startswith("metadata.") and suffix(name) in TABLE_SUFFIXES
        ]
        if len(tables) > 1:
            raise ConfigError(
                f"{directory.location} has several tables, {listed(tables)}. Give the path of the one to read."
            )
        return self.claims(map(directory.location.child, tables)) or None

    def open(self, places: list[Location], context: Context) -> Sequence[Found]:
        found = []
        for file in context.stat(places):
            sidecar = context.sidecar(file.location.parent)
            classes = sidecar.classes_for(context.options.reading.target_key) if sidecar.ours else None
            found.append(Opened(TableSource(file, context.options, classes)))
        return found
