"""Recognising tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.folder.zip_archive import require_local
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import TABLE_SUFFIXES, suffix
from wdsmodule.formats.source import DeclaredNames, UnopenedSource
from wdsmodule.formats.table.source import TableFile, TableSource
from wdsmodule.storage.location import File, Location

_SUFFIXES_WHEN_NAMED = TABLE_SUFFIXES | {"txt", "tab", "xlsx", "xls", "json", "lst", "list"}
EDM_TABLE = "dataset.json"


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
        if not tables and edm_table(directory.location, context) == "filled":
            tables = [EDM_TABLE]
        return self.claims(map(directory.location.child, tables)) or None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        found = []
        for file in (_described(place, context) for place in places):
            sidecar = context.sidecar(file.location.parent)
            source = TableSource(TableFile(file, context.options), context.options)
            if sidecar.ours:
                source.declared_names = DeclaredNames(sidecar.classes, sidecar.label_field)
            found.append(source)
        return found


def _described(place: Location, context: Context) -> File:
    volume = context.volume(place)
    try:
        return File(place, volume.size(place.url), str(volume.stamp(place.url)))
    except OSError as error:
        raise ConfigError(f"{place} does not exist or cannot be read ({error.strerror}). Check the name.") from None


def edm_table(directory: Location, context: Context) -> Literal["filled", "empty"] | None:
    """Say what the dataset.json of EDM and StyleGAN lists, if the directory has one and it is to be read."""
    volume, path = context.volume(directory), directory.child(EDM_TABLE).url
    if not context.options.reads_edm_table or not volume.is_file(path):
        return None
    with volume.open(path, context.options.limits) as file:
        start = re.match(rb'\s*\{\s*"labels"\s*:\s*(\[\s*\[|null)', file.read(256))
    if start is None:
        return None
    return "empty" if start[1] == b"null" else "filled"
