"""Recognising tars: WebDataset shards, and a tar that holds several splits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, groupby

import numpy as np

from wdsmodule.errors import ConfigError
from wdsmodule.formats.format import Claim, Context, Directory, Format
from wdsmodule.formats.names import folder_levels, is_shard, path_parts, split_folders, split_of
from wdsmodule.formats.series import current_series
from wdsmodule.formats.shard_list import ShardList, refuse_repeated
from wdsmodule.formats.sidecars import Sidecar
from wdsmodule.formats.source import DeclaredNames, LeftOut, Source, Subset, UnopenedSource, keys_of
from wdsmodule.formats.tar_index import Tar
from wdsmodule.formats.volume import Volume, holds_media, is_in_zip
from wdsmodule.formats.written import Written, refuse_unfinished_output
from wdsmodule.hashing import digest_of
from wdsmodule.storage.location import File, Location


class Shards(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        return self.claims([place]) if place.kind == "pipe" or is_shard(place.name) else None

    def claim_among(self, files: list[Location], where: Location, context: Context) -> list[Claim] | None:
        shards = [file for file in files if is_shard(file.name)]
        return self.claims(_of_this_split(shards, where, context)) if shards else None

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place, webdataset = directory.location, context.options.webdataset
        names = [name for name in directory.files if is_shard(name)]
        if not names or webdataset is False or is_in_zip(place):
            return None
        if webdataset is None and _holds_images_too(directory, len(names)):
            raise ConfigError(
                f"{place} holds both shards, such as {names[0]!r}, and image files. "
                "Set webdataset=True to read the shards, or webdataset=False to read the files."
            )
        refuse_unfinished_output(place)
        counts = context.sidecar(place).counts
        absent = {name for name in counts.keys() - set(names) if is_shard(name)}
        shards = list(map(place.child, sorted([*names, *absent])))
        chosen = _of_this_split(shards, place, context)
        context.absent[place] = [_absent_shard(shard, counts[shard.name]) for shard in chosen if shard.name in absent]
        present = [shard for shard in chosen if shard.name not in absent]
        return self.claims(present or chosen)  # with none present, opening them says so

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        """Join neighbouring shards into one source, unless their manifests say different things."""
        files = context.stat(places)
        refuse_repeated(places)
        sources: list[ShardList] = []
        for _, neighbours in groupby(files, lambda file: file.location.path.rpartition("/")[0]):
            shards = list(neighbours)
            directory = shards[0].location.parent
            if directory.kind == "local":
                refuse_unfinished_output(directory)
            sidecar = context.sidecar(directory)
            declared = _declared_names(shards, sidecar)
            made_from = sidecar.made_from
            group = context, made_from
            if not sources or sources[-1].declared_names != declared or sources[-1].group != group:
                arrange = partial(Written, provenance=made_from) if made_from else partial(_one_split, context=context)
                tar = Tar(context.options.main_field)
                sources.append(ShardList(context.origin, [], tar, context.options, {}, declared, {}, arrange, group))
            _add_shards(sources[-1], shards, sidecar, context)
            sources[-1].left_out += context.absent.get(directory, [])
        return sources


def _of_this_split(shards: list[Location], where: Location, context: Context) -> list[Location]:
    of_split = context.of_this_split(shards, where, context.declared_splits(shards, where))
    return current_series(of_split, where, context.options)


def _absent_shard(shard: Location, samples: int) -> LeftOut:
    reason = "is in the manifest, but not in the directory. Fetch it, or name the other shards with a pattern"
    return LeftOut(str(shard.parent), (shard.name,), samples, reason)


def _holds_images_too(directory: Directory, shards: int) -> bool:
    """Say whether a directory of shards also holds images. One preview picture for each shard does not count."""
    if directory.images > shards:
        return True
    return any(holds_media(Volume(), f"{directory.location.url}/{folder}") for folder in directory.folders)


def _one_split(source: Source, context: Context) -> Source:
    """Take one split's folder from a tar that holds several."""
    if context.split is None or len(source.shards) > 1 or not len(source) or not source.contents.is_complete:
        return source
    first_key = source.read(np.zeros(1, np.int64), lambda field: 0)[0].key
    if not any(split_of(name) for path in (*source.contents.folder_paths, first_key) for name in path_parts(path)):
        return source
    key = digest_of("folders", source.revision(), source.storage.layout)
    folders, sizes = zip(*context.options.cache.permanent_value(key, partial(_runs_of_folders, source)), strict=True)
    paths, depth = folder_levels(folders)
    splits = split_folders(sorted({parts[depth] for parts in paths if len(parts) > depth}))
    if len(splits) < 2 or set(splits) <= set(context.options.plain_folders):
        return source
    tar = source.shards[0].location
    chosen = {place.name for place in context.of_this_split(map(tar.child, splits), tar)}
    paths_in_splits = [[*path_parts(folder)[depth:], "", ""] for folder in folders]
    is_chosen = [parts[0] in chosen for parts in paths_in_splits]
    subset = Subset(source, ids=np.flatnonzero(np.repeat(is_chosen, sizes)))
    runs = [(parts[1], size) for parts, size in compress(zip(paths_in_splits, sizes, strict=True), is_chosen)]
    subset.contents = replace(source.contents, top_folders=runs, top_depth=depth + 1)
    return subset


def _runs_of_folders(source: Source) -> list[tuple[str, int]]:
    runs = groupby(key.rpartition("/")[0] for key in keys_of(source))
    return [(folder, sum(1 for _ in run)) for folder, run in runs]


def _declared_names(shards: list[File], sidecar: Sidecar) -> DeclaredNames:
    has_class_list = sidecar.is_manifest and sidecar.classes
    unlisted = [file for file in shards if sidecar.count(file) is None] if has_class_list else []
    return DeclaredNames(sidecar.classes, sidecar.label_field, unlisted)


def _add_shards(source: ShardList, shards: list[File], sidecar: Sidecar, context: Context) -> None:
    source.shards += shards
    if not sidecar.counts and not context.counts:
        return
    for file in shards:
        if (count := context.counts.get(file.location, sidecar.count(file))) is not None:
            source.counts[file] = count
        source.digests[file] = sidecar.digest(file)
