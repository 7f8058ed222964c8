"""From paths to probed sources: each is found with its joins, opened and probed once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from wdsmodule.config.columns import PAIR_KINDS
from wdsmodule.config.keys import Join
from wdsmodule.config.rules import DataEntry, DataPaths, data_paths
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import JoinedSource, ProbedSource
from wdsmodule.dataset.foreseen import foreseen_scans
from wdsmodule.dataset.joins import JoinedData, hashes_to_match, matched, outlines
from wdsmodule.dataset.label_checks import unlisted_shards
from wdsmodule.dataset.reused_keys import JoinUse, JoinUses
from wdsmodule.dataset.yolo import reads_yolo, yolo_labels_beside
from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.errors import ConfigError
from wdsmodule.formats import detection
from wdsmodule.formats.names import (
    alternatives,
    has_metadata,
    is_media_field,
    path_parts,
    split_folders,
    split_in_path,
    split_of,
)
from wdsmodule.formats.source import ReadOptions, Source, Stream, UnopenedSource, Wanted
from wdsmodule.formats.split_choice import NoSuchSplit
from wdsmodule.hashing import key_of
from wdsmodule.ids import Ids
from wdsmodule.kinds.kind import type_of
from wdsmodule.sample import BadSample
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.infer import Inference, Request, as_plain, from_plain, infer
from wdsmodule.schema.labels import LabelLayout, completed_layout, declared_layout, label_layout, may_imply_labels
from wdsmodule.schema.places import Record, is_served
from wdsmodule.schema.probe import Probe, probe_source, probe_stream
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import local_path
from wdsmodule.storage.service import Access

_JOIN_BY_SPLIT = "as in join={'train': ..., 'val': ...}"

Search = tuple[DataPaths, Config, str | None]  # the arguments of `Opener.find`


@dataclass(frozen=True, eq=False)
class UnopenedPart:
    source: UnopenedSource
    joins: Sequence[JoinedData]
    config: Config  # of the split that reads it


class Opener:
    def __init__(self, cache: Cache, doubts: Doubts, *, keeps_all_files: bool = False) -> None:
        self.cache = cache
        self._keeps_all_files = keeps_all_files
        self.doubts = doubts
        self.seen_splits: set[str] = set()  # the splits of every path that held several
        self._found: dict[object, list[UnopenedPart]] = {}
        self._joins: dict[object, JoinedData] = {}
        self._probed: dict[tuple[UnopenedPart, Source], ProbedSource] = {}
        self._first_shards: dict[UnopenedPart, ProbedSource] = {}
        self._probed_streams: dict[UnopenedPart, Inference] = {}
        self._join_uses = JoinUses(cache)

    def find(self, paths: DataPaths, config: Config, stored_as: str | None) -> list[UnopenedPart]:
        """Find the sources and their joins. `stored_as` is the split to take if a path has several, or None for all."""
        key = (data_paths("A data path", paths), config.split, stored_as, _target_of(config))
        if key not in self._found:
            options = self._read_options(config)
            joins = self._joins_of(key[0], config, stored_as)
            is_joined = is_served(options.main_field, outlines(joins))
            # The key of a joined image would choose a column of the source's own table.
            source_options = replace(options, main_field=None) if is_joined else options
            sources = detection.find(paths, source_options, stored_as, self.seen_splits)
            if is_joined and _may_be_in_tars(options.main_field, sources):
                sources = detection.find(paths, options, stored_as, self.seen_splits)
            sources = self._merged(sources, config)
            self._found[key] = [UnopenedPart(source, joins, config) for source in sources]
            # A list such as train/ and val/ needs the records of both.
            if len(sources) == len(key[0]) > 1 and (joins or reads_yolo(config.reading)):
                self._found[key] = [
                    UnopenedPart(source, self._joins_of([path], config, stored_as), config)
                    for source, path in zip(sources, key[0], strict=True)
                ]
        return self._found[key]

    def _read_options(self, config: Config) -> ReadOptions:
        reading = config.reading
        target_keys = [reading.target_key] if reading.target_key else []
        keys_of_values = target_keys if reading.target_type == "value" else []
        pair_keys = reading.keys_of(*PAIR_KINDS)
        return ReadOptions(
            self.cache,
            reading.limits,
            self.doubts,
            reading.storage_options,
            reading.on_bad_shard,
            reading.webdataset,
            reading.image_root,
            reading.exif_transpose,
            main_field=reading.image_key,
            file_fields=[*reading.keys_of(*PAIR_KINDS, "value"), *keys_of_values],
            extra_fields=reading.keys_of("plain", "boxes", "points"),
            value_fields=[*target_keys, *(key for key in reading.keys_of() if key not in pair_keys)],
            reads_label_tables=reading.target_type not in ("none", "t2i"),
            plain_folders=config.classes.classes or (),
            keeps_all_files=self._keeps_all_files,
        )

    def _merged(self, sources: Sequence[UnopenedSource], config: Config) -> list[UnopenedSource]:
        """Merge neighbouring lists of shards into one source, unless their labels stand for different class lists."""
        merged: list[UnopenedSource] = []
        needs_names = config.reading.target_type not in ("none", "t2i") and not config.classes.classes
        for layout, run in groupby(sources, lambda source: declared_layout(source.declared_names, config.reading)):
            for number, source in enumerate(run):
                if layout.classes and needs_names:
                    self.doubts.settle(unlisted_shards(source.declared_names))
                if number and (both := merged[-1].followed_by(source)):
                    merged[-1] = both
                else:
                    merged.append(source)
        return merged

    def _joins_of(self, paths: Sequence[DataEntry], config: Config, stored_as: str | None) -> list[JoinedData]:
        """Where a join holds several splits, take the one that the data is stored as, whatever it is used for."""
        if not config.reading.join:
            labels = yolo_labels_beside(paths) if reads_yolo(config.reading) else None
            return [] if labels is None else [self._joined(labels, config, stored_as or "train", stored_as, "")]
        named = self._split_named_by(paths, config, stored_as)
        joins = []
        for join in config.reading.join:
            try:
                joins.append(self._joined(join, config, named, stored_as, _namesake_folder(join, paths)))
            except ConfigError:
                if "join" not in config.optional:
                    raise
        return joins

    def _split_named_by(self, paths: Sequence[DataEntry], config: Config, stored_as: str | None) -> str | None:
        """Return the split that the data is stored as, which is the one to take from a join that holds several.

        That is `stored_as` if the paths hold several splits, and otherwise the split that they name. If they name no
        single split, it is `stored_as` too, except for data to predict on, which gets None.
        """
        names = {split_in_path(os.fspath(path)) if isinstance(path, (str, os.PathLike)) else None for path in paths}
        named = names.pop() if len(names) == 1 else None
        if stored_as is None or named == stored_as or (named is None and stored_as != "predict"):
            return stored_as
        held: set[str] = set()
        for source in detection.find(paths, replace(self._read_options(config), main_field=None), stored_as, held):
            source.open_if_counted()  # a tar's split folders are known only once it is opened
        return stored_as if len(held) > 1 else named

    def _joined(self, join: Join, config: Config, named: str | None, stored_as: str | None, folder: str) -> JoinedData:
        key = (join, config.split, named, stored_as, folder, _target_of(config))
        if key not in self._joins:
            source_options = self._read_options(config)
            options = ReadOptions(
                self.cache,
                source_options.limits,
                self.doubts,
                source_options.storage_options,
                source_options.on_bad_shard,
                file_fields=[*filter(None, [source_options.main_field]), *source_options.file_fields],
                extra_fields=source_options.extra_fields,
                joined_on=join.on or "",
            )
            try:
                self._joins[key] = JoinedData(join, options, named or stored_as, folder)
            except NoSuchSplit:
                self._joins[key] = JoinedData(join, options, stored_as)
            if reads_yolo(config.reading) and join.unmatched == "raise" and self._joins[key].field_names == {"txt"}:
                self._joins[key] = self._joined(replace(join, unmatched="keep"), config, named, stored_as, folder)
        if named is None and stored_as == "predict" and not folder and len(self._joins[key].splits) > 1:
            raise ConfigError(
                f"The data to predict on is of no known split, and {join.path} holds several. Name its folder or "
                "shards, as in join={'train': ..., 'predict': ...}."
            )
        return self._joins[key]

    def labelled(self, unopened: UnopenedPart, source: Source) -> tuple[Source, LabelLayout]:
        return label_layout(source, unopened.source.declared_names, unopened.config, self.doubts)

    def probed(self, unopened: UnopenedPart, source: Source) -> ProbedSource:
        """Join an opened source, and infer its columns."""
        if (unopened, source) not in self._probed:
            self._probed[unopened, source] = self._probe(unopened, source)
        return self._probed[unopened, source]

    def _probe(self, unopened: UnopenedPart, source: Source) -> ProbedSource:
        config = unopened.config
        source, layout = self.labelled(unopened, source)
        joins = [join for join in unopened.joins if self._serves(join, source, config)]
        access = Access(config.reading.limits, self.cache, self.doubts)
        joined = JoinedSource.of(matched(source, joins, access), joins, access)
        request = Request.of(config, layout, lacks_a_join=len(joins) < len(config.reading.join))
        if source.shards:  # cache the inference, so that a warm start opens no shard
            slot = key_of(source.origin, request)
            inference = from_plain(self.cache.result(partial(_plain_inference, joined, request), slot=slot))
        else:
            inference = _inference(joined, request)
        self.doubts.settle(inference.doubts)
        for join in joins:
            self._join_uses.add(JoinUse(source, join, config.split))
        probed = ProbedSource(**vars(joined), inference=inference)
        if probed.surveys is not None:
            probed.surveys.foresee = partial(foreseen_scans, probed, config)
        return probed

    def first_shard(self, unopened: UnopenedPart) -> ProbedSource:
        if unopened not in self._first_shards:
            self._first_shards[unopened] = self.probed(unopened, unopened.source.first_shard().open(recount=True))
        return self._first_shards[unopened]

    def survey(self, unopened: UnopenedPart, source: Source) -> None:
        """Make the foreseen scans of some of a part's shards, with the columns that its first shard has."""
        joined = JoinedSource.of(source, [], Access(unopened.config.reading.limits, self.cache, self.doubts))
        probed = ProbedSource(**vars(joined), inference=self.first_shard(unopened).inference)
        if probed.surveys is not None:
            probed.surveys.foresee = partial(foreseen_scans, probed, unopened.config)
            probed.surveys.read_shards()

    def _serves(self, join: JoinedData, source: Source, config: Config) -> bool:
        """Say whether to use a join for a source.

        A join whose records belong to other samples with the same keys is refused. If the join is optional, as for data
        to predict on, it is dropped instead, and also if it matches no sample.
        """
        is_optional = "join" in config.optional
        if is_optional and not join.matches(hashes_to_match(source, join, self.cache)).any():
            return False
        for other, key in self._join_uses.clashes(JoinUse(source, join, config.split)):
            if is_optional:
                return False
            finding = (
                f"{source.origin} ({config.split}) and {other.source.origin} ({other.split}) have different "
                f"samples under the same keys, such as {key!r}, so both would get the same records of {join.origin}."
            )
            if other.split == config.split:
                raise ConfigError(f"{finding} Give them different names, or set the Join's on to a unique field.")
            if "join" not in config.by_split:
                raise ConfigError(f"{finding} Give each split its own, {_JOIN_BY_SPLIT}.")
            remedy = "Unless they show the same things, give each split its own join."
            self.doubts.settle([Doubt("reused_keys", finding, remedy)])
        return True

    def probed_stream(self, unopened: UnopenedPart, stream: Stream) -> Inference:
        if unopened not in self._probed_streams:
            probe = probe_stream(unopened.source.origin, stream, unopened.config.reading)
            _refuse_several_splits(unopened.source, probe)
            inference = infer(probe, (), Request.of(unopened.config, self._layout_of_stream(unopened, probe)))
            self.doubts.settle(inference.doubts)
            self._probed_streams[unopened] = inference
        return self._probed_streams[unopened]

    def _layout_of_stream(self, unopened: UnopenedPart, probe: Probe) -> LabelLayout:
        """A stream cannot list its folders. Unless the user has, they are taken from an index, if one can be had."""
        config = unopened.config
        layout = declared_layout(unopened.source.declared_names, config.reading)
        if not may_imply_labels(config.reading) or any(map(has_metadata, probe.field_sets())):
            return layout
        layout = completed_layout(layout, probe, config.classes.classes or (), is_predicted=False)
        source = None if layout.place else unopened.source.open_if_counted()
        return layout if source is None else self.labelled(unopened, source)[1]


def _target_of(config: Config) -> tuple[str, str | None]:
    """Return all in which the named sets of one split can differ."""
    return config.reading.target_type, config.reading.target_key


def _refuse_several_splits(unopened: UnopenedSource, probe: Probe) -> None:
    """A stream gives all of a tar, so it would train on the folder of validation too."""
    folders = {folder for record in probe.records for folder in path_parts(record.sample.key)[:-1]}
    if len(unopened.shards) == 1 and any(map(split_of, folders)):
        source = unopened.open_if_counted()
        if source is not None and source.contents.top_folders is not None:
            raise cannot_be_streamed(source)


def cannot_be_streamed(source: UnopenedSource) -> ConfigError:
    return ConfigError(
        f"{source.origin} is not shards, or holds several splits in one, so it cannot be streamed. "
        "Leave streaming unset and run `wdsmodule index` on any remote shards, or `wdsmodule pack` it."
    )


def _inference(joined: JoinedSource, request: Request) -> Inference:
    def read(ids: Ids, wanted: Wanted) -> list[Record | BadSample]:
        return joined.records(ids, [wanted] * (1 + len(joined.joins)))

    def types_of(column: SourceColumn) -> Iterable[str]:
        return joined.scan(f"types of {column.name!r}", column, _type_in, tally=True).counts()

    source = joined.source
    probe = probe_source(source, read, request.reading)
    if not source.storage.remote and not source.contents.is_costly_to_scan:
        probe = replace(probe, types_of=types_of)
    return infer(probe, outlines(joined.joins), request)


def _plain_inference(joined: JoinedSource, request: Request) -> Any:
    return as_plain(_inference(joined, request))


def _type_in(column: SourceColumn, record: Record) -> str | None:
    cell = column.find(record)
    return None if cell is None else type_of(cell.value)


def _namesake_folder(join: Join, paths: Sequence[DataEntry]) -> str:
    """Return the folder of the join that is named like the data's folder, or "" to choose by split as usual.

    Among a join's splits, `images/holdout` or `images/val_night` must get the folder of that name, and not `val`.
    """
    if len(paths) != 1 or not isinstance(paths[0], (str, os.PathLike)) or not isinstance(join.path, (str, os.PathLike)):
        return ""
    name, root = Path(paths[0]).name, Path(local_path(os.fspath(join.path)))
    if not name or not os.path.isdir(root / name):
        return ""
    splits = split_folders([entry.name for entry in root.iterdir() if entry.is_dir()])
    is_found_by_its_split = [folder for folder in splits if split_of(folder) == split_of(name)] == [name]
    return name if splits and not is_found_by_its_split else ""


def _may_be_in_tars(image_key: str | None, sources: Sequence[UnopenedSource]) -> bool:
    """Say whether `image_key` is a suffix and the sources are shards.

    Such a key says which members of a tar make a sample, so the sources need it even if a join has that suffix too.
    """
    is_suffix = any(is_media_field(field) for field, _ in alternatives(image_key or ""))
    return is_suffix and all(source.kind == "shards" for source in sources)
