"""Which backend a path is, and which of its files belong to a split."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from wdsmodule.errors import ConfigError, ShardError, listed, warn
from wdsmodule.formats.folder import FolderSource, walk_tree
from wdsmodule.formats.names import TABLE_SUFFIXES, is_hidden, is_media, is_shard, split_folders, split_of, suffix
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.formats.table.source import TableSource
from wdsmodule.formats.tar import manifest
from wdsmodule.formats.tar.sidecars import Sidecar, directory_sidecar, parse_sidecar
from wdsmodule.formats.tar.source import ShardList
from wdsmodule.storage.download import read_sidecar
from wdsmodule.storage.listing import File, matches, stat, stat_all
from wdsmodule.storage.location import Location, literal, parse
from wdsmodule.storage.retry import Missing

PathSpec = str | Path
Spec = PathSpec | Sequence[PathSpec]
Found = Source | ShardList

_LOOSE_FILE = "loose file"


def entries_of(spec: Spec) -> list[PathSpec]:
    return [spec] if isinstance(spec, (str, os.PathLike)) else list(spec)


class Detector:
    """Resolves paths for one split. With `split` None, shards of every split are taken."""

    def __init__(self, options: ReadOptions, split: str | None) -> None:
        self.options = options
        self.split = split
        self._sidecars: dict[Location, Sidecar] = {}
        self._listed: dict[Location, File | None] = {}
        self._indexed: dict[Location, int] = {}  # counts from an index file that the user named

    def find(self, spec: Spec) -> list[Found]:
        """Return what `spec` names, in order, with neighbouring shards joined."""
        places = [place for entry in entries_of(spec) for place in parse(entry)]
        if not places:
            raise ConfigError("A list of data paths is empty. Give a directory, file, pattern or URL.")
        origin = str(places[0]) + (f" and {len(places) - 1:,} more" if len(places) > 1 else "")
        items = [item for place in places for item in self._resolve(place, alone=len(places) == 1)]
        found: list[Found] = []
        for kind, group in groupby(items, _kind):
            if kind is None:
                found += [item for item in group if isinstance(item, Source)]
                continue
            run = [item for item in group if isinstance(item, Location)]
            found += [self._loose_files(run)] if kind == _LOOSE_FILE else self._shard_lists(run, origin)
        for item in found:
            backend = item.backend if isinstance(item, Source) else "shards"
            if self.options.webdataset is not None and self.options.webdataset != (backend == "shards"):
                raise ConfigError(
                    f"{item.origin} holds {'shards' if backend == 'shards' else f'a {backend}'}, but webdataset="
                    f"{self.options.webdataset}. Use ImageDataModule and leave webdataset unset, or give another path."
                )
        return found

    def _resolve(self, place: Location, *, alone: bool) -> Sequence[Source | Location]:
        if place.is_glob:
            matched = matches(place, self.options.limits)
            if not matched:
                raise ConfigError(f"The pattern {place} matches nothing. Check the directory and the file names.")
            self._listed |= matched
            if shards := [match for match in matched if is_shard(match.name)]:
                return self._own_split(shards, place)
            return [item for match in matched for item in self._resolve_one(match, alone=False)]
        return self._resolve_one(place, alone=alone)

    def _resolve_one(self, place: Location, *, alone: bool) -> Sequence[Source | Location]:
        if place.kind == "local" and os.path.isdir(place.url):
            return self._directory(place)
        if place.kind == "pipe" or is_shard(place.name):
            return [place]
        if suffix(place.name) == "json":
            return self._index_file(place)
        tabular = suffix(place.name) in TABLE_SUFFIXES or suffix(place.name) in ("txt", "tab", "xlsx", "xls")
        if place.kind == "local":
            return [self._table(place)] if tabular else [place]
        if tabular or is_media(place.name):
            raise ConfigError(
                f"{place}: only shards are read remotely. Download it, or publish `wdsmodule pack` output."
            )
        return self._remote_directory(place, alone=alone)

    def _directory(self, place: Location) -> Sequence[Source | Location]:
        root, wanted = place.url, self.options.webdataset
        try:
            entries = sorted((e.name, e.is_dir()) for e in os.scandir(root) if not is_hidden(e.name))
        except OSError as error:
            raise ConfigError(f"{root} cannot be listed: {error.strerror}. Check its permissions.") from None
        files = [name for name, is_dir in entries if not is_dir]
        folders = [name for name, is_dir in entries if is_dir]
        shards = [name for name in files if is_shard(name)]
        tables = [n for n in files if n.lower().startswith("metadata.") and suffix(n) in TABLE_SUFFIXES]
        if shards and wanted is None:
            nested = any(self._holds_media(f"{root}/{folder}") for folder in folders)
            if nested or sum(map(is_media, files)) > len(shards):
                raise ConfigError(
                    f"{root} holds both shards, such as {shards[0]!r}, and image files. "
                    "Set webdataset=True to read the shards, or webdataset=False to read the files."
                )
        if shards and wanted is not False:
            self._check_complete(place, shards)
            return self._own_split([place.child(name) for name in shards], place)
        if len(tables) > 1:
            raise ConfigError(f"{root} has several tables, {listed(tables)}. Give the path of the one to read.")
        if tables:
            return [self._table(place.child(tables[0]))]
        if self.split and (splits := split_folders(folders)):
            own = self._own_split([place.child(name) for name in splits], place)
            return [item for folder in own for item in self._directory(folder)]
        if wanted is not True and self._holds_media(root):
            return [FolderSource(root, self.options, keep_loose=self.split == "predict")]
        deeper = sorted(
            os.path.join(folder, name) for folder, names in walk_tree(root) for name in names if is_shard(name)
        )
        if deeper:
            return self._own_split([place.child(name) for name in deeper], place)
        sought = "shards (.tar, .tgz)" if wanted else "shards, images, arrays or metadata table"
        remedy = "Check the path" + (", or leave webdataset unset" if wanted else "")
        raise ConfigError(f"{root} holds no {sought}; it has {listed(files + folders, 8)}. {remedy}.")

    @staticmethod
    def _holds_media(root: str) -> bool:
        return any(is_media(name) for _, names in walk_tree(root) for name in names)

    def _check_complete(self, directory: Location, names: list[str]) -> None:
        _refuse_unfinished(directory)
        if absent := sorted(self._sidecar(directory).counts.keys() - set(names)):
            warn(f"{directory} lacks shards that its manifest lists, {listed(absent, 5)}. Fetch them if they belong.")

    def _remote_directory(self, place: Location, *, alone: bool) -> Sequence[Location]:
        matched: dict[Location, File | None] = {}
        named = list(self._sidecar(place).counts) if place.kind == "http" else []
        if not named and place.url == place.path:
            with suppress(Missing):
                matched = matches(place.globbed("*"), self.options.limits)
                if self.split and not any(is_shard(match.name) for match in matched) and place.kind != "http":
                    matched = matches(place.globbed("*/*"), self.options.limits)
        self._listed |= matched
        shards = [match for match in (*map(place.child, named), *matched) if is_shard(match.name)]
        if shards:
            return self._own_split(shards, place)
        if alone and (matched or place.path.endswith("/")):
            raise ConfigError(f"{place} lists no shards and has no manifest. Name the shards with a brace pattern.")
        return [place]

    def _index_file(self, place: Location) -> list[Location]:
        """Return the shards that a wids index, or any other sidecar, lists."""
        stat(place, self.options.limits)
        sidecar = parse_sidecar(place, read_sidecar(place, self.options.limits))
        if not sidecar or not sidecar.counts:
            raise ConfigError(f"{place} is no list of shards. Give a wids index, a manifest, or a JSON Lines table.")
        shards = []
        for name, count in sidecar.counts.items():
            scheme, absolute, _ = name.partition("://")
            if name.startswith("pipe:") or (absolute and scheme not in ("http", "https", "s3", "gs", "hf")):
                raise ConfigError(
                    f"{place} lists a command or an unusual URL, which is never opened from a file. "
                    "Name the shards yourself."
                )
            on_disk = place.kind == "local" and os.path.isabs(name)
            shards.append(literal(name) if absolute or on_disk else place.parent.child(name))
            self._indexed[shards[-1]] = count
        return self._own_split(shards, place)

    def _own_split(self, places: list[Location], where: Location) -> list[Location]:
        """Keep this split's shards, if their names, or else their folders, tell several splits apart."""
        tags = [split_of(place.name) for place in places]
        if len(set(tags) - {None}) < 2:
            folders = split_folders({place.parent.name for place in places})
            by_folder = [split_of(place.parent.name) if place.parent.name in folders else None for place in places]
            tags = by_folder if len(set(by_folder) - {None}) > 1 else tags
        present = sorted({tag for tag in tags if tag})
        if self.split is None or len(present) < 2:
            if self.split and present and None in tags:
                warn(
                    f"{where} has shards with and without {present[0]!r} in their names, "
                    f"and {self.split} takes them all. If they are different splits, give each its own pattern."
                )
            return places
        wanted = self.split if self.split != "predict" else "test" if "test" in present else "val"
        if wanted not in present:
            raise ConfigError(f"{where} holds the splits {present} but not {wanted!r}. Name the shards with a pattern.")
        if untagged := [place.name for place, tag in zip(places, tags, strict=True) if tag is None]:
            warn(
                f"{where} has shards of several splits, and these belong to none and are left out: "
                f"{listed(untagged, 5)}."
            )
        return [place for place, tag in zip(places, tags, strict=True) if tag == wanted]

    def _sidecar(self, directory: Location) -> Sidecar:
        if directory not in self._sidecars:
            self._sidecars[directory] = directory_sidecar(directory, self.options.limits)
        return self._sidecars[directory]

    def _stat(self, places: list[Location]) -> list[File]:
        limits = self.options.limits
        by_listing = [p for p in places if p.kind == "fsspec" and p not in self._listed]
        for directory in {p.parent for p in by_listing} if len(by_listing) > 4 else ():
            with suppress(ShardError):  # one listing spares a request per shard, where it is allowed
                self._listed |= matches(directory.globbed("*"), limits)
        unlisted = [place for place in places if not self._listed.get(place)]
        try:
            self._listed |= zip(unlisted, stat_all(unlisted, limits), strict=True)
        except Missing as error:
            raise ConfigError(str(error)) from None
        return [file for place in places if (file := self._listed[place])]

    def _shard_lists(self, places: list[Location], origin: str) -> Iterator[ShardList]:
        """Shards stay apart only if their labels stand for different class lists."""
        files = self._stat(places)
        for directory in {place.parent for place in places if place.kind == "local"}:
            _refuse_unfinished(directory)
        if len(set(places)) < len(places):
            twice = next(place for place, run in groupby(sorted(places, key=str)) if len(list(run)) > 1)
            raise ConfigError(
                f"{twice} is named twice, which would repeat its samples. To repeat data, use train_weights."
            )
        sidecars = {file: self._sidecar(file.location.parent) for file in files}
        for classes, group in groupby(files, lambda file: sidecars[file].classes_for(self.options.target_key)):
            run = list(group)
            counts = {file: self._indexed.get(file.location, sidecars[file].count(file)) for file in run}
            known = {file: count for file, count in counts.items() if count is not None}
            yield ShardList(origin, run, known, classes, {file: sidecars[file].digest(file) for file in run})

    def _table(self, place: Location) -> TableSource:
        sidecar = self._sidecar(place.parent)
        classes = sidecar.classes_for(self.options.target_key) if sidecar.ours else None
        return TableSource(self._stat([place])[0], self.options, classes)

    def _loose_files(self, places: list[Location]) -> FolderSource:
        paths = [file.location.url for file in self._stat(places)]
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        return FolderSource(root, self.options, only=paths, keep_loose=self.split == "predict")


def _refuse_unfinished(directory: Location) -> None:
    if os.path.exists(f"{directory.url}/{manifest.UNFINISHED}"):
        raise ConfigError(f"{directory} is an unfinished `wdsmodule pack`. Run the same command again to finish it.")


def _kind(item: Source | Location) -> str | None:
    if isinstance(item, Source):
        return None
    return _LOOSE_FILE if item.kind == "local" and is_media(item.name) else "shard"
