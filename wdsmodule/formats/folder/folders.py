"""Recognising folders and loose files."""

from __future__ import annotations

import os
from collections.abc import Sequence

from wdsmodule.formats.folder.source import FolderSource
from wdsmodule.formats.folder.volume import holds_media
from wdsmodule.formats.folder.zip_archive import is_in_zip, require_local
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import TABLE_SUFFIXES, is_media, is_shard, split_folders, suffix
from wdsmodule.formats.source import UnopenedSource
from wdsmodule.formats.table.tables import EDM_TABLE, edm_table
from wdsmodule.storage.location import Location


class SplitFolders(Format):
    """A directory whose folders are splits, each of any format."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        splits = split_folders(directory.folders) if context.split else []
        if not splits:
            return None
        own = context.of_this_split(map(directory.location.child, splits), directory.location)
        return [claim for folder in own for claim in context.claim_directory(folder)]


class Folders(Format):
    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if context.options.webdataset:
            return None
        has_media = directory.images or holds_media(context.volume(directory.location), directory.location.url)
        may_hold_only_text = context.options.joined_on is not None and not any(map(is_shard, directory.files))
        return self.claims([directory.location]) if has_media or may_hold_only_text else None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        return [
            FolderSource(place.url, context.options, has_empty_edm_table=edm_table(place, context) == "empty")
            for place in places
        ]


class SafetensorsFolders(Folders):
    """A folder that holds nothing else to read."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place = directory.location
        is_claimed = not context.options.webdataset and holds_media(context.volume(place), place.url, is_media)
        return self.claims([place]) if is_claimed else None


class ZipWrappers(Format):
    """The one folder that a zip keeps everything in, as zipping a directory gives."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if not is_in_zip(directory.location) or directory.images or len(directory.folders) != 1:
            return None
        (name,) = directory.folders
        inner = Directory.listed(directory.location.child(name), context.options)
        has_table = any(suffix(file) in TABLE_SUFFIXES or file == EDM_TABLE for file in inner.files)
        is_wrapper = has_table or (inner.folders and not inner.images)
        return (
            context.claim_directory(inner.location)
            if is_wrapper and name not in context.options.plain_folders
            else None
        )


class LooseFiles(Format):
    """Images or arrays that are named one by one, or by a pattern."""

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if not is_media(place.name) or is_in_zip(place):
            return None
        require_local(place)
        return self.claims([place])

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        paths = [file.location.url for file in context.stat(places)]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [FolderSource(root, context.options, only=paths)]
