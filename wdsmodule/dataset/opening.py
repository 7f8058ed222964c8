"""From paths to parts: each source is found with its joins, opened, and given its schema, once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wdsmodule.config.keys import Join
from wdsmodule.config.rules import DataEntry, DataPaths, data_paths
from wdsmodule.config.sections import Reading
from wdsmodule.config.whole import Config
from wdsmodule.dataset.dataset import Part
from wdsmodule.dataset.joined_data import JoinedData, outlines
from wdsmodule.dataset.keys import is_served
from wdsmodule.dataset.looking import Look, look_at, look_at_stream
from wdsmodule.dataset.matching import key_of_two_samples, matched, own_hashes
from wdsmodule.dataset.schema import Schema, as_plain, from_plain
from wdsmodule.dataset.settling import Leeway, settle
from wdsmodule.errors import ConfigError, warn
from wdsmodule.formats import detection
from wdsmodule.formats.format import NoSuchSplit
from wdsmodule.formats.names import alternatives, is_media_field, split_folders, split_in_path, split_of
from wdsmodule.formats.source import ReadOptions, Source, Stream, UnopenedSource
from wdsmodule.hashing import digest_of
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import local_path

_SCHEMA_VERSION = 4


@dataclass(frozen=True, eq=False)
class UnopenedPart:
    source: UnopenedSource
    joins: Sequence[JoinedData]
    config: Config  # of the split that reads it


class Opener:
    """With `must_look`, a remote shard is fetched if that is the only way to tell images from arrays."""

    def __init__(self, cache: Cache, *, must_look: bool = False) -> None:
        self.cache = cache
        self.must_look = must_look
        self.seen_splits: set[str] = set()  # wherever a path held several
        self._found: dict[object, list[UnopenedPart]] = {}
        self._joins: dict[object, JoinedData] = {}
        self._parts: dict[tuple[UnopenedPart, Source], Part] = {}
        self._streams: dict[UnopenedPart, Stream | None] = {}

    def find(self, paths: DataPaths, config: Config, stored_as: str | None) -> list[UnopenedPart]:
        """`stored_as` is the split to take where a path holds several, or None for all."""
        key = (data_paths("A data path", paths), config.split, stored_as)
        if key not in self._found:
            options = _read_options(config, self.cache)
            joins = self._joins_of(key[0], config, stored_as)
            is_joined = is_served(options.main_field, outlines(joins))
            # The key of a joined image would choose a column of the source's own table.
            own_options = replace(options, main_field=None) if is_joined else options
            sources = detection.find(paths, own_options, stored_as, self.seen_splits)
            if is_joined and _may_be_in_tars(options.main_field, sources):
                sources = detection.find(paths, options, stored_as, self.seen_splits)
            self._found[key] = [UnopenedPart(source, joins, config) for source in sources]
            if len(sources) == len(key[0]) > 1 and joins:  # a list such as train/ and val/ needs the records of both
                self._found[key] = [
                    UnopenedPart(source, self._joins_of([path], config, stored_as), config)
                    for source, path in zip(sources, key[0], strict=True)
                ]
        return self._found[key]

    def _joins_of(self, paths: Sequence[DataEntry], config: Config, stored_as: str | None) -> list[JoinedData]:
        """Where a join holds several splits, take the one that the data is stored as, whatever it is used for."""
        if not config.reading.join:
            return []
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
        """Return `stored_as` where that chooses among the data's splits, and None if the paths name no one split."""
        names = {split_in_path(os.fspath(own)) if isinstance(own, (str, os.PathLike)) else None for own in paths}
        named = names.pop() if len(names) == 1 else None
        if stored_as is None or named == stored_as or (named is None and stored_as != "predict"):
            return stored_as
        held: set[str] = set()
        for source in detection.find(
            paths, replace(_read_options(config, self.cache), main_field=None), stored_as, held
        ):
            source.open_if_counted()  # a tar shows its folders only then
        return stored_as if len(held) > 1 else named

    def _joined(self, join: Join, config: Config, named: str | None, stored_as: str | None, folder: str) -> JoinedData:
        key, own = (join, config.split, named, stored_as, folder), _read_options(config, self.cache)
        if key not in self._joins:
            file_fields = [*filter(None, [own.main_field]), *own.file_fields]
            options = ReadOptions(self.cache, own.limits, own.storage_options, own.on_bad_shard)
            options = replace(options, file_fields=file_fields, extra_fields=own.extra_fields, joined_on=join.on or "")
            try:
                self._joins[key] = JoinedData(join, options, named or stored_as, folder)
            except NoSuchSplit:
                self._joins[key] = JoinedData(join, options, stored_as)
            if named is None and stored_as == "predict" and len(self._joins[key].splits) > 1:
                warn(
                    f"The data to predict on is of no known split, and is joined with {self._joins[key].origin}. "
                    "If those records belong to other samples, give join by split, as in join={'train': ..., 'val': "
                    "...}."
                )
        return self._joins[key]

    def part(self, unopened: UnopenedPart, source: Source) -> Part:
        """Give an opened source its meaning. Its labels are not numbered yet."""
        if (unopened, source) not in self._parts:
            config = unopened.config
            joins = [join for join in unopened.joins if self._serves(join, source, config)]
            own = matched(source, joins, self.cache)
            schema = self._schema(own, joins, config)
            if len(joins) < len(config.reading.join):
                schema = replace(schema, left_out=("join", *schema.left_out))
            for warning in schema.warnings:
                warn(warning)
            self._parts[unopened, source] = Part(own, joins, schema, self.cache)
        return self._parts[unopened, source]

    def _serves(self, join: JoinedData, source: Source, config: Config) -> bool:
        """Refuse a join whose records belong to other samples of the same keys. Prediction may do without it."""
        is_optional = "join" in config.optional
        if is_optional and not join.matches(own_hashes(source, join, self.cache)).any():
            return False
        for (earlier, other), part in self._parts.items():
            for key in (key_of_two_samples(source, other, (join, own), self.cache) for own in part.joins):
                if key is None:
                    continue
                if is_optional:
                    return False
                finding = (
                    f"{source.origin} ({config.split}) and {other.origin} ({earlier.config.split}) have different "
                    f"samples under the same keys, such as {key!r}, "
                    f"so both would get the same records of {join.origin}."
                )
                if earlier.config.split == config.split:
                    raise ConfigError(f"{finding} Give them different names, or set the Join's on to a unique field.")
                if "join" not in config.by_split:
                    raise ConfigError(f"{finding} Give each split its own, as in join={{'train': ..., 'val': ...}}.")
                warn(f"{finding} Unless they show the same things, give each split its own join.")
        return True

    def _schema(self, source: Source, joins: Sequence[JoinedData], config: Config) -> Schema:
        """It is cached for shards, so that a warm start opens none."""
        reading = config.reading
        may_lack_a_join = "join" in config.by_split or len(joins) < len(reading.join)
        leeway = Leeway(tuple(sorted(config.optional)), may_lack_a_join)
        is_unfetched = source.storage.remote and not source.fingerprints.content
        if is_unfetched and not self._needs_look(reading):
            return settle(Look(source.origin, source.contents), (), reading, leeway)

        def settled() -> Schema:
            return settle(look_at(source, joins, reading), outlines(joins), reading, leeway)

        if not source.shards:
            return settled()
        arguments = reading.digest(), reading.extras, reading.image_mode, repr(leeway), source.contents.class_folders
        revision = source.revision(), [(join.origin, join.revision) for join in joins]
        key = digest_of("schema", _SCHEMA_VERSION, revision, arguments)
        if (plain := self.cache.recall(key)) is None:
            self.cache.remember(key, plain := as_plain(settled()))
            self.cache.supersede(digest_of("latest schema", source.origin, config.split, arguments), key)
        return from_plain(plain)

    def _needs_look(self, reading: Reading) -> bool:
        """Say whether the arguments can only be settled by samples, even if a shard must be fetched for them."""
        has_more_columns = reading.extras or reading.pairs or reading.join
        return bool(self.must_look or has_more_columns or reading.target_type == "multilabel")

    def stream(self, unopened: UnopenedPart) -> Stream | None:
        if unopened not in self._streams:
            self._streams[unopened] = unopened.source.stream(unopened.config.classes.classes)
        return self._streams[unopened]

    def stream_schema(self, unopened: UnopenedPart, stream: Stream) -> Schema:
        origin, reading = unopened.source.origin, unopened.config.reading
        look = look_at_stream(origin, stream, reading) if self._needs_look(reading) else Look(origin, stream.contents)
        return settle(look, (), reading, Leeway())


def _namesake_folder(join: Join, paths: Sequence[DataEntry]) -> str:
    """Among a join's splits, `images/holdout` or `images/val_night` must get the folder of that name, and not `val`."""
    if len(paths) != 1 or not isinstance(paths[0], (str, os.PathLike)) or not isinstance(join.path, (str, os.PathLike)):
        return ""
    name, root = Path(paths[0]).name, Path(local_path(os.fspath(join.path)))
    if not name or not os.path.isdir(root / name):
        return ""
    splits = split_folders([own.name for own in root.iterdir() if own.is_dir()])
    is_found_by_its_split = [own for own in splits if split_of(own) == split_of(name)] == [name]
    return name if splits and not is_found_by_its_split else ""


def _may_be_in_tars(image_key: str | None, sources: Sequence[UnopenedSource]) -> bool:
    """A suffix that a join has too still says which members of a tar make a sample."""
    is_suffix = any(is_media_field(field) for field, _ in alternatives(image_key or ""))
    return is_suffix and all(source.kind == "shards" for source in sources)


def _read_options(config: Config, cache: Cache) -> ReadOptions:
    reading = config.reading
    value_keys = [reading.target_key] if reading.target_type == "value" and reading.target_key else []
    return ReadOptions(
        cache,
        reading.limits,
        reading.storage_options,
        reading.on_bad_shard,
        reading.webdataset,
        reading.image_root,
        reading.exif_transpose,
        main_field=reading.image_key,
        file_fields=[*reading.pairs.values(), *value_keys],
        extra_fields=reading.extras,
        label_field=reading.target_key,
        has_labels=reading.target_type not in ("none", "t2i"),
        derives_labels=reading.has_labels and reading.target_key is None,
        named_classes=config.classes.classes or (),
    )
