"""Where a label is chosen. Containers give keys and raw fields, and this file says which of them is the label.

With a `target_key`, that field holds it. Without one, `detected_target` takes the first of these that the data has:

1. The name of a folder or of a tar, if the samples have no field that could hold a label: `label_layout`.
2. A table's one-hot columns, its one column of words, or the folder of its files: `completed_layout`.
3. A field or column of a usual name, such as `cls` or `label`: `UsualTarget` in places.py. Last among those comes
   `target`, under which a table of two columns also offers its second.

classes.py then builds each source's `Labeler`, by which `Label.decode` turns a stored name or number into the label.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from wdsmodule.config.sections import Reading
from wdsmodule.config.split_config import Config
from wdsmodule.doubts import Doubts, Remark
from wdsmodule.errors import ConfigError, NoLabels, SampleError, listed
from wdsmodule.forking import cached_property
from wdsmodule.formats.names import (
    LABEL_KEYS,
    UNNAMED_TARGET,
    alternatives,
    column_name,
    field_kind,
    folder_levels,
    has_metadata,
    is_media_field,
    path_parts,
    shard_stem,
    split_of,
)
from wdsmodule.formats.source import DeclaredNames, Source, Subset, keys_of
from wdsmodule.formats.table import EDM_TABLE
from wdsmodule.kinds.targets import Target
from wdsmodule.schema.columns import Choice
from wdsmodule.schema.fields import ABSENT, Fields
from wdsmodule.schema.imagenet import devkit_labels
from wdsmodule.schema.places import (
    MAIN_SOURCE,
    JoinOutline,
    Place,
    Record,
    UsualTarget,
    measured,
    places_named,
    plainest_names,
)
from wdsmodule.schema.probe import Probe

_SYNSET = re.compile(r"n\d+")
_NUMBERED_SHARD = re.compile(
    r"(?<![a-z])(shard|part|chunk|batch|split|data|image|sample|file)s?(?![a-z])|^[0-9a-f_-]{6,}$"
)
_ZERO_OR_ONE = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_NO_TAG = re.compile(r"(.*_)?(id|index|idx|k?fold|split)|unnamed:_0|is_(train|val|test).*")
_NUMBER = re.compile(r"[-+]?[\d.]+")


@dataclass(frozen=True)
class ImpliedLabel(Place):
    """A label that no field holds. Its `field` only describes it, in brackets."""

    source: int = MAIN_SOURCE

    def label(self, fields: Fields) -> str | None:
        raise NotImplementedError

    def locate(self, fields: Fields) -> tuple[str, str]:
        return self.field, ""

    def value(self, fields: Fields, field: str, path: str, *, is_file: bool) -> Any:
        return self.label(fields) or ABSENT


@dataclass(frozen=True)
class FolderName(ImpliedLabel):
    field: str = "(folder)"
    depth: int = 0  # the number of folders above it

    def label(self, fields: Fields) -> str | None:
        folders = path_parts(fields.sample.key)[:-1]
        return folders[self.depth] if self.depth < len(folders) else None


@dataclass(frozen=True)
class FolderOfFile(ImpliedLabel):
    """In a list of nothing but paths, the folder that each file lies in."""

    field: str = "(folder)"

    def label(self, fields: Fields) -> str:
        return posixpath.basename(posixpath.dirname(fields.sample.key.replace("\\", "/")))


@dataclass(frozen=True)
class ListedLabel(ImpliedLabel):
    """The label that is listed for the sample's shard or, with `by_key`, for the sample itself."""

    entries: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    by_key: bool = False

    @cached_property
    def _label_of(self) -> dict[str, str]:
        return dict(zip(self.entries, self.labels, strict=True))

    def label(self, fields: Fields) -> str | None:
        return self._label_of.get(fields.sample.key if self.by_key else fields.sample.origin)


@dataclass(frozen=True)
class OneHot(ImpliedLabel):
    """A column of zeros and ones for each class."""

    field: str = "(one-hot columns)"
    columns: tuple[str, ...] = ()

    def label(self, fields: Fields) -> str:
        row = fields.document("json")
        marked = [number for number, column in enumerate(self.columns) if _zero_or_one(row.get(column))]
        if len(marked) != 1:
            raise SampleError(
                f"has {len(marked)} ones in its one-hot columns. For several, set target_type='multilabel'"
            )
        return str(marked[0])

    def may_mean(self, field: str) -> bool:
        return field == "json"


@dataclass(frozen=True)
class LabelLayout:
    """What a source's layout says of its labels. With neither `place` nor `column`, they lie in the usual fields."""

    place: ImpliedLabel | None = None
    column: str = ""  # the column that holds the labels, if its name is unusual
    classes: tuple[str, ...] | None = None  # if they are known without reading each label
    by_name: bool = False  # the labels are the names of `classes`, and not numbers that stand for them
    has_columns_of_marks: bool = False  # each of `classes` is a column that says whether a sample has that class


def detected_target(probe: Probe, joins: Sequence[JoinOutline], kind: Target, layout: LabelLayout) -> Choice:
    """Choose where the label, or any other target, lies if no `target_key` says so. A join may hold it too."""
    hidden = [(), *(join.hidden for join in joins)]
    usual, *usual_in_joins = [
        UsualTarget(source, noun=kind.noun, json_names=kind.json_names, besides=fields)
        for source, fields in enumerate(hidden)
    ]
    if layout.place is not None:
        keys = [layout.place.field]
    else:
        keys = [f"json:{layout.column}"] if layout.column else _target_keys(usual, probe)

    origin = probe.origin
    for join, usual_in_join in zip(joins, usual_in_joins, strict=True):
        joined_keys = _target_keys(usual_in_join, probe)
        if keys and joined_keys and not set(keys) & set(joined_keys) and not join.is_written:
            # New captions that training passed over in silence would waste the run.
            raise ConfigError(
                f"{origin} has a {kind.noun} in {keys[0]!r}, and {join.name} one in {joined_keys[0]!r}. "
                f"Set target_key to {joined_keys[0]!r}, or to a mapping of keys to weights to draw from both."
            )
        if joined_keys and not keys:
            origin, keys = join.name, joined_keys
    if layout.place is not None:
        return Choice("", (layout.place,))
    key = ";".join(keys)
    return Choice(key, places_named(key, joins) if key else (usual,))


def _target_keys(rule: UsualTarget, probe: Probe) -> list[str]:
    """Return the keys under which the probed samples have their target.

    A key is left out if some sample has it beside a target under a different key, since it then holds something else.
    """

    def key_in(record: Record) -> str | None:
        fields = record.sources[rule.source]
        location = fields and rule.locate(fields)
        return ":".join(filter(None, location)) if location else None

    records_and_keys = [(record, measured(record, key_in)) for record in probe.records]

    def is_another_value(key: str) -> bool:
        places = [Place(rule.source, *key.split(":", 1))]
        others = (record for record, target_key in records_and_keys if target_key != key)
        return any(measured(record, partial(Record.find, places=places)) for record in others)

    keys = [*map(rule.among, probe.field_sets(rule.source)), *(key for _, key in records_and_keys)]
    return [key for key in dict.fromkeys(keys) if key and not is_another_value(key)]


def may_imply_labels(reading: Reading) -> bool:
    return reading.has_labels and reading.target_key is None


def declared_layout(declared: DeclaredNames, reading: Reading) -> LabelLayout:
    """Return the class names that the data declares, if they belong to the target and not to another stored number."""
    key = reading.target_key
    if declared.by_column is None:
        is_usual = all(
            not path and (field == declared.field or field_kind(field) == "label")
            for field, path in (alternatives(key) if key else ())
        )
        return LabelLayout(classes=tuple(declared.names) if is_usual and declared.names is not None else None)
    usual = plainest_names(declared.columns, LABEL_KEYS)
    if key:
        columns = [name for name in declared.by_column if column_name(name) == column_name(key.removeprefix("json:"))]
    else:
        columns = [name for name in declared.by_column if name in usual or not usual]
    if len(columns) != 1:
        return LabelLayout()
    (column,) = columns
    is_unusual = not key and not usual and column in declared.columns and reading.target_type not in ("none", "t2i")
    return LabelLayout(column=column if is_unusual else "", classes=tuple(declared.by_column[column]))


def label_layout(source: Source, declared: DeclaredNames, config: Config, doubts: Doubts) -> tuple[Source, LabelLayout]:
    """Return the samples that can have a label, and what the names of their folders and tars say of it."""
    contents = source.contents
    named = config.classes.classes or ()
    by_fields = source, declared_layout(declared, config.reading)
    if contents.has_empty_edm_table and config.split != "predict" and not named:
        # Its folders only number batches of files, and must never be taken for classes.
        raise NoLabels(f"{source.origin} has no labels, as its {EDM_TABLE} says. Set target_type='none'.")
    if not may_imply_labels(config.reading) or not contents.is_complete or _may_hold_labels(source):
        return by_fields
    if contents.top_folders is not None:
        return _by_top_folders(source, doubts, keeps_loose_files=config.split == "predict") or by_fields
    if not source.shards:
        return by_fields
    return _by_devkit(source) or _by_folders_in_tars(source, named) or _by_tars(source, named, doubts) or by_fields


def _may_hold_labels(source: Source) -> bool:
    """Say whether any field could hold a label.

    JSON counts only in tars. A tar with JSON is made for training as it is, while JSON beside loose files is most often
    something else.
    """
    kinds = ("label", "json") if source.shards else ("label",)
    return any(field_kind(field) in kinds for fields in source.contents.field_sets for field in fields)


def _by_top_folders(source: Source, doubts: Doubts, *, keeps_loose_files: bool) -> tuple[Source, LabelLayout] | None:
    runs = source.contents.top_folders or ()
    sizes = Counter[str]()
    for folder, size in runs:
        sizes[folder] += size
    loose = sizes.pop("", 0)
    if not sizes.total():
        return None
    classes = tuple(sorted(sizes))
    layout = LabelLayout(FolderName(depth=source.contents.top_depth), classes=classes, by_name=True)
    if source.shards:
        label_of = {folder: label for label, folder in enumerate(classes)}
        labels = np.repeat([label_of.get(folder, -1) for folder, _ in runs], [size for _, size in runs])
        return Subset.fingerprinted_with(source, labels), layout
    left_out = 0 if keeps_loose_files else loose
    if empty := [folder for folder, size in sizes.items() if not size]:
        doubts.settle([Remark(f"{source.origin} has class folders without images: {listed(empty)}.")])
    return source.without_loose_files() if left_out else source, layout


def _by_devkit(source: Source) -> tuple[Source, LabelLayout] | None:
    if (classes_and_labels := devkit_labels(source)) is None:
        return None
    classes, labels = classes_and_labels
    synsets = tuple(classes[label] for label in labels.tolist())
    place = ListedLabel(field="(development kit)", entries=tuple(keys_of(source)), labels=synsets, by_key=True)
    return Subset.fingerprinted_with(source, labels), LabelLayout(place, classes=tuple(classes), by_name=True)


def _by_folders_in_tars(source: Source, named: Collection[str]) -> tuple[Source, LabelLayout] | None:
    """Take the first depth at which the folders differ, unless the user has named only those of another depth."""
    paths, depth = folder_levels(source.contents.folder_paths)
    if not paths:
        return None
    named = set(named)
    levels = enumerate(zip(*paths, strict=False))
    named_depths = [level for level, folders in levels if not set(folders).isdisjoint(named)]
    has_named_folder = any(parts[depth] in named for parts in paths if len(parts) > depth)
    if named_depths and not has_named_folder:
        depth = named_depths[0]
    classes = tuple(sorted({parts[depth] for parts in paths if len(parts) > depth}))
    return source, LabelLayout(FolderName(depth=depth), classes=classes, by_name=True)


def _by_tars(source: Source, named: Collection[str], doubts: Doubts) -> tuple[Source, LabelLayout] | None:
    """Take each tar for a class, unless their names only number them."""
    names = tuple(shard_stem(file.location.name) for file in source.shards)
    has_only_images = all(is_media_field(field) for fields in source.contents.field_sets for field in fields)
    if not has_only_images or (len(names) < 2 and names[0] not in named):
        return None
    if not all(map(_SYNSET.fullmatch, names)) and not set(names) <= set(named):
        are_numbered = len({re.sub(r"\d+", "", name) for name in names}) == 1
        if are_numbered or any(_NUMBERED_SHARD.search(name.lower()) for name in names) or all(map(split_of, names)):
            return None
        doubts.settle([Remark(f"{source.origin} has no labels, so each tar is a class: {listed(names, 5)}.")])
    classes = tuple(sorted(set(names)))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.repeat(np.array([label_of[name] for name in names], np.int32), source.block_sizes)
    place = ListedLabel(field="(tar's name)", entries=tuple(str(file.location) for file in source.shards), labels=names)
    return Subset.fingerprinted_with(source, labels), LabelLayout(place, classes=classes, by_name=True)


def completed_layout(layout: LabelLayout, probe: Probe, named: Sequence[str], *, is_predicted: bool) -> LabelLayout:
    """Complete a layout by what only the probed samples show: a table's columns, or the folders in their keys."""
    if layout.place is not None or not probe.records:
        return layout
    if probe.contents.names_files and not is_predicted:
        return _by_columns(probe) or layout
    if not probe.contents.is_complete and (key := key_in_folders(probe)):
        # The folders of shards that are still to be read are known only by the names that the user has listed.
        depth = next((depth for depth, folder in enumerate(path_parts(key)[:-1]) if folder in named), None)
        if depth is not None:
            return LabelLayout(FolderName(depth=depth), classes=tuple(named), by_name=True)
    return layout


def layout_of_marks(probe: Probe) -> LabelLayout | None:
    """Take a table's columns of marks as its several labels, unless another column of numbers may be one too."""
    rows = (
        [row for record in probe.records if (row := measured(record, _stored_row))]
        if probe.contents.names_files
        else []
    )
    columns = list(dict.fromkeys(name for row in rows for name in row if name != probe.contents.file_column))
    if any(column_name(name) in (*LABEL_KEYS, UNNAMED_TARGET) for name in columns):
        return None
    columns = [name for name in columns if not _NO_TAG.fullmatch(column_name(name))]
    cells = {name: {str(row.get(name)).strip().lower() for row in rows} for name in columns}
    marks = [name for name in columns if cells[name] <= _ZERO_OR_ONE.keys() or cells[name] <= {"1", "-1"}]
    has_rivals = any(_NUMBER.fullmatch(cell) or not cell for name in set(columns) - set(marks) for cell in cells[name])
    return LabelLayout(classes=tuple(marks), has_columns_of_marks=True) if len(marks) > 1 and not has_rivals else None


def key_in_folders(probe: Probe) -> str | None:
    """Return a sample's key if nothing but its folders could give it a label."""
    if any(map(has_metadata, probe.field_sets())):
        return None
    return next((record.sample.key for record in probe.records if len(path_parts(record.sample.key)) > 1), None)


def _by_columns(probe: Probe) -> LabelLayout | None:
    rows = [row for record in probe.records if (row := measured(record, _stored_row))]
    columns = list(dict.fromkeys(name for row in rows for name in row if name != probe.contents.file_column))
    if not columns:
        place = FolderOfFile()
        return LabelLayout(place) if all(place.label(record.fields) for record in probe.records) else None
    if any(column_name(name) in (*LABEL_KEYS, UNNAMED_TARGET) for name in columns):
        return None
    flags = [name for name in columns if all(_zero_or_one(row.get(name)) is not None for row in rows)]
    if len(flags) > 1 and len(flags) >= len(columns) - 1:
        ones = [sum(_zero_or_one(row[name]) or 0 for name in flags) for row in rows]
        if max(ones) > 1:
            raise ConfigError(
                f"{probe.origin} marks several labels in a row, so its columns are not one-hot. "
                f"Set target_type='multilabel' and target_key={flags}."
            )
        if ones.count(1) >= 0.9 * len(ones):
            return LabelLayout(OneHot(columns=tuple(flags)), classes=tuple(flags))
    # A list without a header may have one column of words beside some numbers, such as a box.
    words = [name for name in columns if not all(_NUMBER.fullmatch(str(row.get(name, "")).strip()) for row in rows)]
    has_no_header = all(name.startswith("column ") for name in columns)
    return LabelLayout(column=words[0]) if has_no_header and len(words) == 1 else None


def _stored_row(record: Record) -> dict[str, Any]:
    return record.fields.document("json")


def _zero_or_one(cell: object) -> int | None:
    return _ZERO_OR_ONE.get(str(cell).strip().lower())
