"""What to tell a user whose key finds nothing: the keys that would work."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from wdsmodule.errors import SampleError, listed
from wdsmodule.formats.names import (
    PICKLE_REMEDY,
    PICKLE_SUFFIXES,
    field_kind,
    fields_named,
    is_media,
    is_media_field,
    suffix,
)
from wdsmodule.kinds.kind import Kind, Plain
from wdsmodule.kinds.targets import Caption, Label, MultiLabel, Target, Value
from wdsmodule.schema.fields import array_names, array_shape
from wdsmodule.schema.places import MAIN_SOURCE, Record

_MOST_CHOICES = 40
_MOST_CHANNELS = 128
_SIZED_ARRAYS = re.compile(r"_\d+x\d+_([a-z0-9]+)\.npz$")  # as kohya names its latents
_SIZE_IN_NAME = re.compile(r"_\d+x\d+$")  # other samples will have other sizes
WHOLE_SET = (
    "has one file of arrays, which seems to hold a whole data set, while a file is read as one sample. "
    "Pass a Dataset that returns its rows."
)


def holds_a_whole_set(record: Record) -> bool:
    """Say whether a sample's arrays include a stack of images."""
    for field, data in record.sample.fields.items():
        if field_kind(field) != "array":
            continue
        for name in array_names(data) or [""]:
            with suppress(SampleError):
                shape = array_shape(data, name, record.fields.limits) or ()
                if len(shape) > 3 or (len(shape) == 3 and (name or shape[0] > _MOST_CHANNELS)):
                    return True
    return False


def missing(
    record: Record,
    joins: Sequence[str],
    argument: str,
    key: str,
    kind: Kind,
    image_key: str = "",
    other_files: Sequence[str] = (),
) -> str:
    """Say what a sample lacks and which keys would work, as the rest of a sentence that begins with the sample.

    `key` is empty if the user gave none and none was detected. `other_files` lie in the data, and belong to no sample.
    """
    files = _file_keys(record, joins)
    if sized := _SIZED_ARRAYS.search(record.sample.key):
        if "_*_" in key:
            return "is named like a cache beside an image. Keep each image beside its cache, and all in one layout"
        return (
            f"has no {repr(key) if key else 'target'}, and is named like a cache beside an image. To read such files "
            f"with the captions of images of the same stem, set image_key='_*_{sized[1]}.npz:latents_*'"
        )
    if argument == "image_key":
        what, fields = repr(key) if key else "image or array", sorted(record.sample.fields)
        status = _document(record).get("status")  # img2dataset keeps a row for each download that has failed
        if status not in (None, "success"):
            return (
                f"is a failed download, with the status {status!r}. Leave those out with the filter 'status == success'"
            )
        if not files and (lists := _lists_of_numbers(record)):
            return f"has no {what}. If its array is a list in JSON, set image_key to one of {listed(lists)}"
        choices = files or [field for field in fields if field_kind(field) == "other" and not _is_pickle(field)]
        if not choices:
            remedy = PICKLE_REMEDY if any(map(_is_pickle, fields)) else "Join the data that holds the images"
            return f"has no {what}, only {listed(fields)}. {remedy}"
        return f"has no {what}. Set image_key to one of {listed(choices)}"
    if kind.is_file and "." in key and "/" in record.sample.key and len(files) == 1:
        remedy = f"If it lies beside the image in a tar of folders, set image_key={files[0]!r} to keep them together"
        return f"has no image or array {key!r}, only {files}. {remedy}"
    if kind.is_file and None in record.sources:
        return f"has no image or array {key!r}, as a join has no match for it. Check the Join's path, on and strip"
    if kind.is_file:
        return f"has no image or array {key!r}. Name one of {listed(files)}, or a table's column of file names"
    choices = value_keys(record, values_only=not isinstance(kind, Plain))
    if isinstance(kind, Plain):
        choices = [*files, *choices]
    elif isinstance(kind, Value) and len(files) > 1:  # one of the files is the image, which is no target
        others = [name for name in files if name not in fields_named(image_key)]
        choices = [*(name for name in others if field_kind(name.partition(":")[0]) == "array"), *choices]
    if key and f"json:{key}" in choices and argument == "columns":
        return f"has only null in {key!r}. Give it a value, or give the column a fill"
    if key and f"json:{key}" in choices:
        return f"has only null in {key!r}. Give it a value, or take it out of {argument}"
    if not key and isinstance(kind, Target):
        return _no_target(record, kind, choices, other_files)
    if not choices and kind.has_coordinates:
        return (
            f"has no {key!r}. For COCO, give the annotation file as the path, and image_root. For YOLO, give a folder "
            "such as images/train that has its labels/train, or give the labels' folder as join"
        )
    if not choices:
        what = f"{kind.noun} in {key!r}" if isinstance(kind, Target) else repr(key)
        return f"has no {what}, nor any other value that {argument} could name"
    return f"has no {key!r}. Set {argument} to one of {listed(choices, _MOST_CHOICES)}"


def _no_target(record: Record, kind: Target, choices: Sequence[str], other_files: Sequence[str]) -> str:
    finding = f"has no {kind.noun}, only {listed(sorted(record.sample.fields))}"
    if other_files:
        finding += f", and beside the images lie files such as {listed(other_files)}"
    if choices:
        several = " or to a list of several," if isinstance(kind, (MultiLabel, Value)) else ""
        return f"{finding}. Set target_key to one of {listed(choices, _MOST_CHOICES)},{several} or change target_type"
    ways = {Label: "put the images into a folder for each class, ", Caption: "put a.txt beside each a.jpg, "}
    return (
        f"{finding}. To give it one, {ways.get(type(kind), '')}give the path of a table that lists the files, or set "
        "join to one. For data without targets, set target_type='none'"
    )


def only_file_taken(key: str, argument: str) -> str:
    return (
        f"has samples whose only file is {key!r}, which {argument} takes, so they have no image. If that file lies "
        "elsewhere, give this split a join. If it lies beside the image in a folder, name its whole ending, such as "
        "'_mask.png'"
    )


def _file_keys(record: Record, joins: Sequence[str]) -> list[str]:
    keys = []
    for source, fields in enumerate(record.sources):
        prefix = "" if source == MAIN_SOURCE else f"{joins[source - 1]}."
        for field, data in sorted(fields.sample.fields.items()) if fields else ():
            inner = array_names(data) if field_kind(field) == "array" else []
            inner = list(dict.fromkeys(_SIZE_IN_NAME.sub("_*", name) for name in inner))
            if is_media_field(field):
                keys += [f"{prefix}{field}:{name}" for name in inner] or [prefix + field]
    return keys


def value_keys(record: Record, *, values_only: bool = True) -> list[str]:
    """List the keys of text fields and JSON values. `values_only` keeps only possible labels, captions and numbers."""
    names, within = [], []
    for fields in filter(None, record.sources):
        for field, data in sorted(fields.sample.fields.items()):
            is_json = field_kind(field) == "json"
            if is_json and data and isinstance(document := fields.document(field), dict):
                within += [f"{field}:{name}" for name in (_value_paths(document) if values_only else document)]
            if not is_media_field(field) and not _is_pickle(field) and not (is_json and values_only):
                names.append(field)
    return list(dict.fromkeys([*names, *within]))


def _document(record: Record) -> dict[str, Any]:
    document = record.fields.document("json") if record.sample.fields.get("json") else None
    return document if isinstance(document, dict) else {}


def _lists_of_numbers(record: Record) -> list[str]:
    lists = {name: value for name, value in _document(record).items() if isinstance(value, list)}
    return [name for name, value in lists.items() if value and isinstance(value[0], (int, float, list))]


def _is_pickle(field: str) -> bool:
    return suffix(f".{field}") in PICKLE_SUFFIXES


def _value_paths(document: dict[str, Any]) -> Iterator[str]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from (f"{name}.{path}" for path in _value_paths(value))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield from (f"{name}.{path}" for path in _value_paths(value[0]))
        elif _is_value(value) or (isinstance(value, list) and all(map(_is_value, value))):
            yield name


def _is_value(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, (str, int, float)) and not is_media(str(item)) for item in items)


def labels_in_names(origin: str, key_in_folders: str | None, finding: Exception) -> str:
    """Say how the names of folders or tars become labels, where not all shards have been read."""
    recount = "run `wdsmodule index --recount` on the shards once"
    if key_in_folders is None:
        return f"{finding} If each tar is a class, {recount}."
    return (
        f"{origin} is labelled by folders, as in {key_in_folders!r}, which cannot be listed without reading all "
        f"shards. List them in classes, or {recount}."
    )
