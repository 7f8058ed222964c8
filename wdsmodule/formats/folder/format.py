"""Recognising folders and loose files."""

from __future__ import annotations

import os
from collections.abc import Sequence

from wdsmodule.formats.directory import Directory
from wdsmodule.formats.files import require_local
from wdsmodule.formats.folder.source import FolderSource
from wdsmodule.formats.format import Claim, Context, Format
from wdsmodule.formats.names import is_media, split_folders
from wdsmodule.formats.source import Found, Opened
from wdsmodule.formats.walking import holds_media
from wdsmodule.storage.location import Location


class SplitFolders(Format):
    """A directory whose folders are splits, each of any format."""

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        splits = split_folders(directory.folders) if context.split else []
        if not splits:
            return None
        own = context.own_split(map(directory.location.child, splits), directory.location)
        return [claim for folder in own for claim in context.claim_directory(folder)]


class Folders(Format):
    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        if context.options.reading.webdataset:
            return None
        has_media = directory.images or holds_media(directory.location.url)
        return self.claims([directory.location]) if has_media else None

    def open(self, places: list[Location], context: Context) -> Sequence[Found]:
        keep_loose = context.split == "predict"
        return [Opened(FolderSource(place.url, context.options, keep_loose=keep_loose)) for place in places]


class LooseFiles(Format):
    """Images or arrays that are named one by one, or by a pattern."""

    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if not is_media(place.name):
            return None
        require_local(place)
        return self.claims([place])

    def open(self, places: list[Location], context: Context) -> Sequence[Found]:
        paths = [file.location.url for file in context.stat(places)]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [Opened(FolderSource(root, context.options, only=paths, keep_loose=context.split == "predict"))]
