"""Recognising tables."""

from __future__ import annotations

import re
from collections.abc import Sequence

from wdsmodule.errors import ConfigError, NoLabels, listed
from wdsmodule.formats.folder.zip_archive import require_local
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import TABLE_SUFFIXES, suffix
from wdsmodule.formats.source import UnopenedSource
from wdsmodule.formats.table.source import TableFile, TableSource
from wdsmodule.storage.location import File, Location

_SUFFIXES_WHEN_NAMED = TABLE_SUFFIXES | {"txt", "tab", "xlsx", "xls", "json", "lst", "list"}
EDM_LABELS = "dataset.json"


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
        if not tables and EDM_LABELS in directory.files and _has_edm_labels(directory.location, context):
            tables = [EDM_LABELS]
        return self.claims(map(directory.location.child, tables)) or None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        found = []
        for file in (_described(place, context) for place in places):
            sidecar = context.sidecar(file.location.parent)
            classes = sidecar.classes_for(context.options.label_field) if sidecar.ours else None
            found.append(TableSource(TableFile(file, context.options), context.options, classes, context.split))
        return found


def _described(place: Location, context: Context) -> File:
    volume = context.volume(place)
    try:
        return File(place, volume.size(place.url), str(volume.stamp(place.url)))
    except OSError as error:
        raise ConfigError(f"{place} does not exist or cannot be read ({error.strerror}). Check the name.") from None


def _has_edm_labels(directory: Location, context: Context) -> bool:
    """EDM's and StyleGAN's folders only number batches of files, so they must never be taken for classes."""
    if not context.options.has_labels:
        return False
    with context.volume(directory).open(directory.child(EDM_LABELS).url, context.options.limits) as file:
        start = re.match(rb'\s*\{\s*"labels"\s*:\s*(\[\s*\[|null)', file.read(256))
    if start and start[1] == b"null" and context.split != "predict" and not context.options.named_classes:
        raise NoLabels(f"{directory} has no labels, as its {EDM_LABELS} says. Set target_type='none'.")
    return bool(start and start[1] != b"null")
