"""Recognising Parquet and Arrow files that hold images, and the splits of a Hub repository."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import groupby, takewhile

from wdsmodule.errors import ConfigError, ShardError, listed
from wdsmodule.formats.arrow_footer import BadFile, Footer, footer_of
from wdsmodule.formats.arrow_index import ArrowContainer, is_partition
from wdsmodule.formats.cards import README, SAVED_SPLITS
from wdsmodule.formats.format import Claim, Context, Directory, Format, Nested
from wdsmodule.formats.names import split_of, suffix
from wdsmodule.formats.series import current_series
from wdsmodule.formats.shard import bad_shard
from wdsmodule.formats.shard_list import ShardList, refuse_repeated
from wdsmodule.formats.source import DeclaredNames, UnopenedSource
from wdsmodule.formats.volume import is_in_zip
from wdsmodule.parallel import map_threads
from wdsmodule.storage.fetch import read_sidecar
from wdsmodule.storage.location import File, Location
from wdsmodule.storage.service import REQUESTS_AT_ONCE

_KINDS = {"parquet": "Parquet", "arrow": "Arrow", "feather": "Arrow"}
_SIGNS_OF_A_REPOSITORY = (README, SAVED_SPLITS, "dataset_infos.json")
_MOST_FOLDERS_TRIED = 4


def _is_data_file(name: str) -> bool:
    """Accept Parquet and Arrow files, except the results of `map` and `shuffle` that `datasets` leaves beside them."""
    return suffix(name) in _KINDS and not name.lower().startswith(("cache-", "indices.", "metadata."))


class ArrowFiles(Format):
    def claim_file(self, place: Location, context: Context) -> list[Claim] | None:
        if suffix(place.name) not in _KINDS or is_in_zip(place):
            return None
        if suffix(place.name) != "parquet":
            return self.claims([place])
        may_be_a_table = place.kind == "local" and context.options.on_bad_shard == "raise"
        return self.claims([place]) if _holds_images([place], context, if_damaged=not may_be_a_table) else None

    def claim_among(self, files: list[Location], where: Location, context: Context) -> list[Claim] | None:
        data_files = [file for file in files if _is_data_file(file.name)]
        if not data_files or not _holds_images(data_files, context):
            return None
        declared = context.declared_splits(data_files, where)
        if not where.is_glob and not declared:
            _refuse_several_configurations(data_files, where)
        of_split = context.of_this_split(data_files, where, declared)
        return self.claims(current_series(of_split, where, context.options))

    def claim_directory(self, directory: Directory, context: Context) -> list[Claim] | None:
        place = directory.location
        names = list(filter(_is_data_file, directory.files))
        if is_in_zip(place) or context.options.webdataset is not None or directory.images > len(names) + 1:
            return None
        if names:
            return self.claim_among(list(map(place.child, names)), place, context)
        is_repository = "data" in directory.folders or set(directory.files) & set(_SIGNS_OF_A_REPOSITORY)
        if not is_repository:
            return None
        tried = sorted(directory.folders, key=lambda name: name != "data")[:_MOST_FOLDERS_TRIED]
        inner = (Directory.listed(place.child(name), context.options) for name in tried)
        if any(_is_data_file(name) for folder in inner for name in folder.files):
            return Nested(self).claim_directory(directory, context)
        return None

    def open(self, places: list[Location], context: Context) -> Sequence[UnopenedSource]:
        """Join neighbouring files into one source, unless their columns or class lists differ."""
        refuse_repeated(places)
        files, options = context.stat(places), context.options
        read = cache(partial(_footer, context=context))
        results = _footers_of_saved_set(files, read, context) or map_threads(read, files, REQUESTS_AT_ONCE)
        footers = {file: footer for file, footer in zip(files, results, strict=True) if footer is not None}
        if not footers:
            raise ShardError(f"{context.origin} has no file that can be read. Fetch or write it again.")
        first = next(iter(footers.values()))
        sources = []
        for columns, run in groupby(files, lambda file: footers.get(file, first).columns.as_asked(options)):
            shards = list(run)
            run_footers = {file: footers[file] for file in shards if file in footers}
            container = ArrowContainer(
                _KINDS.get(suffix(shards[0].location.name), "Arrow"),
                {
                    file: replace(footer, columns=columns) for file, footer in run_footers.items()
                },  # one copy of the names
                columns,
                main_field=columns.field_meant(options.main_field),
            )
            sources.append(
                ShardList(
                    context.origin,
                    shards,
                    container,
                    options,
                    counts={file: run_footers[file].rows if file in run_footers else 0 for file in shards},
                    declared_names=DeclaredNames(by_column=columns.class_names, columns=columns.others),
                    digests={file: footer.digest for file, footer in run_footers.items()},
                )
            )
        return sources


def _footer(file: File, context: Context) -> Footer | None:
    try:
        return footer_of(file, context.options.access)
    except BadFile as error:
        if context.options.on_bad_shard == "raise":
            raise bad_shard(file, str(error)) from None
        return None


def _footers_of_saved_set(files: list[File], read: Callable[[File], Footer | None], context: Context) -> list[Footer]:
    """Infer the footers of a remote `save_to_disk` set from a few of its files, or return [] for other data.

    Counting a remote Arrow file takes a request for each of its batches. `save_to_disk` shares the rows evenly, and
    gives one more to each of the first files. Every count is checked when its file is downloaded.
    """
    directory = files[0].location.parent
    saved = [directory.child(f"data-{number:05d}-of-{len(files):05d}.arrow") for number in range(len(files))]
    if directory.kind == "local" or len(files) < 3 or [file.location for file in files] != saved:
        return []
    first, last = read(files[0]), read(files[-1])
    if first is None or last is None or first.columns != last.columns or first.rows - last.rows not in (0, 1):
        return []
    if read_sidecar(directory.child("state.json"), context.options.access) is None:
        return []
    larger = 0  # how many files have one row more than the last
    if first.rows > last.rows:
        larger = bisect_left(files, True, key=lambda file: (read(file) or last).rows == last.rows)
    return [
        replace(last, rows=last.rows + (number < larger), digest=None, content_bytes=file.size or 0)
        for number, file in enumerate(files)
    ]


def _holds_images(places: list[Location], context: Context, *, if_damaged: bool = True) -> bool:
    """Judge by the first file that can be read. If none can, return `if_damaged`; opening them will say why."""
    if places[0].kind == "local" and suffix(places[0].name) == "parquet" and find_spec("pyarrow") is None:
        return False  # a folder of images may well have a table beside them
    for place in places:
        with suppress(BadFile):
            (file,) = context.stat([place])
            columns = footer_of(file, context.options.access).columns.as_asked(context.options)
            return columns.holds_images(context.options.main_field)
    return if_damaged


def _refuse_several_configurations(places: list[Location], where: Location) -> None:
    def configuration(place: Location) -> str:
        folders = place.path.removeprefix(where.path).strip("/").split("/")[:-1]
        return "/".join(takewhile(lambda name: not split_of(name) and not is_partition(name), folders))

    names = sorted(set(map(configuration, places)))
    if len(names) > 1:
        raise ConfigError(
            f"{where} holds several configurations, {listed(names)}. "
            f"Add one to the path, as in {where.child(names[-1])}."
        )
