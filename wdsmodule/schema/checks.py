"""Doubts that a probe raises: that the target is another value, folders are no classes, or some files no photos."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from wdsmodule.config.sections import Reading
from wdsmodule.doubts import Doubt
from wdsmodule.errors import listed
from wdsmodule.formats.names import (
    STORED_TARGET,
    UNNAMED_TARGET,
    column_name,
    is_media,
    is_media_field,
    path_parts,
    suffix,
    without_media_suffix,
)
from wdsmodule.kinds.targets import Caption
from wdsmodule.sample import Sample
from wdsmodule.schema.columns import Column
from wdsmodule.schema.labels import FolderName, LabelLayout
from wdsmodule.schema.places import Record, measured
from wdsmodule.schema.probe import Probe

_MASK_WORD = r"(?:masks?|seg|segs|segmentations?|labels?|labelids|annotations?|gt|trimaps?)"
_MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORD}(?:_\d)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(_MASK_WORD, re.IGNORECASE)
_PHOTO_FOLDER = re.compile(r"images?|imgs?|photos?|jpegimages|rgb", re.IGNORECASE)
_BATCH_FOLDER = re.compile(r"(?:part|batch|chunk|shard|fold)[_-]?\d+", re.IGNORECASE)
_NUMBERED_BY_EDM = re.compile(r"(?:^|/)\d{5}/img[a-z-]*\d{8}(?:\.\w+)?$")


def second_column_as(target: Column, probe: Probe) -> str:
    """Return the name of a table's second and last column, if the target was found there."""
    second = probe.contents.second_column
    return second if target.origin == f"json:{second}" and second != "column 2" else ""


def of_target(probe: Probe, reading: Reading, target: Column) -> Iterator[Doubt]:
    """Find signs that the user meant another column than the one that was taken as the target."""
    key, second = reading.target_key, second_column_as(target, probe)
    if key and second and column_name(key.removeprefix("json:")) == UNNAMED_TARGET != second.lower():
        yield Doubt(
            "guessed_target",
            f"{probe.origin} has no column {key!r}, so its second, {second!r}, is taken as the target.",
            "If that is right, name it in target_key. For data to predict on without targets, take it out.",
        )
    if key or probe.contents.second_column or not target.origin.startswith("json:") or isinstance(target.kind, Caption):
        return
    # A column named "target" is taken only where none has a usual name, but may well be the one that is meant.
    document = next((measured(record, Record.document) for record in probe.records), None)
    names = document if isinstance(document, dict) else ()
    for rival in (f"json:{name}" for name in names if column_name(name) == UNNAMED_TARGET):
        if not target.origin.startswith(rival) and STORED_TARGET not in target.origin:
            yield Doubt(
                "guessed_target",
                f"{probe.origin} has both {target.origin!r} and {rival!r}, and the first is taken as the target.",
                "Name the right one in target_key.",
            )


def of_masks(probe: Probe, reading: Reading) -> Iterator[Doubt]:
    """Find files that are read as separate samples, but are named like the masks of other samples."""
    if probe.contents.names_files or reading.image_key or reading.pairs:
        return
    samples = [*probe.neighbours, *(record.sample for record in probe.records)]
    keys = list(dict.fromkeys(map(_file_name, samples)))
    is_tar = probe.contents.file_root is None
    endings = {key: _MASK_ENDING.search(without_media_suffix(key)) for key in keys}
    masks = [key for key in keys if endings[key]]
    folders = {folder for key in keys for folder in path_parts(key)[:-1]}
    mask_folders = sorted(filter(_MASK_FOLDER.fullmatch, folders))
    stems = [without_media_suffix(key) for key in keys]
    if 0 < len(masks) < len(keys) and (match := endings[masks[0]]):
        ending = masks[0][match.start() :].removeprefix(".")
        finding = f"{masks[0]!r}"
        remedy = f"{'unpack them and ' * is_tar}set paired_masks={{'mask': {ending!r}}}"
    elif mask_folders and (photo_folders := sorted(filter(_PHOTO_FOLDER.fullmatch, folders))):
        finding = f"those in {mask_folders[0]!r}"
        remedy = f"give the path of {photo_folders[0]!r}, and pair them by join and paired_masks"
    elif len(set(stems)) < len(set(keys)):
        twin = next(key for key, stem in zip(reversed(keys), reversed(stems), strict=True) if stems.count(stem) > 1)
        finding = f"{twin!r}, beside one of the same stem,"
        remedy = f"set paired_masks={{'mask': {suffix(twin)!r}}}"
        remedy += " and image_key" * is_tar
    else:
        return
    yield Doubt(
        "unclear_pair",
        f"{probe.origin} has files such as {finding} which count as photos.",
        f"If they are masks, {remedy}. If they are photos, say so by setting image_key to their suffixes.",
    )


def _file_name(sample: Sample) -> str:
    """Return the sample's key with its file's suffix, which a key in a tar lacks."""
    files = list(filter(is_media_field, sample.fields))
    return sample.key if is_media(sample.key) or len(files) != 1 else f"{sample.key}.{files[0]}"


def of_class_folders(probe: Probe, layout: LabelLayout) -> Iterator[Doubt]:
    """Find signs that the folders which label a source are not its classes."""
    if not layout.by_name:
        return
    classes = layout.classes or ()
    keys = [record.sample.key for record in probe.records]
    labelled = f"{probe.origin} is labelled by its folders, {listed(classes, 3)}"
    is_unpacked = probe.contents.file_root
    deeper = _folders_below(keys, layout.place.depth) if isinstance(layout.place, FolderName) else set()
    if tables := probe.contents.tables:
        way = "give its path, or a pattern for several" if is_unpacked else "unpack it and give its path"
        finding, remedy = f"{labelled}, but also holds {tables[0]!r}.", f"If the labels are in that file, {way}."
    elif keys and all(map(_NUMBERED_BY_EDM.search, keys)):
        finding = f"{labelled}, but is laid out as by EDM, whose folders only number the files."
        remedy = "For the labels, give the directory or zip that holds dataset.json."
    elif deeper and _are_classes(deeper, classes):
        names = sorted({name for _, name in deeper})
        pattern = f"{probe.origin}/{classes[0] if len(classes) == 1 else '*'}"
        way = f"give {pattern} instead" if is_unpacked else "list them all in classes"
        finding, remedy = f"{labelled}.", f"If the classes are the folders below, such as {listed(names, 3)}, {way}."
    else:
        return
    yield Doubt("guessed_classes", finding, f"{remedy} Otherwise list the folders in classes.")


def _folders_below(keys: Sequence[str], depth: int) -> set[tuple[str, str]]:
    """Return the pairs of a class folder and its subfolder, or none unless every sample lies in a subfolder."""
    paths = [path_parts(key)[depth:-1] for key in keys]
    return {(folders[0], folders[1]) for folders in paths} if all(len(folders) > 1 for folders in paths) else set()


def _are_classes(deeper: set[tuple[str, str]], classes: Collection[str]) -> bool:
    """Say whether the subfolders look like the real classes.

    Subfolders of real classes are most often patients or videos, each of which occurs in only one class.
    """
    names = {name for _, name in deeper}
    are_initials = all(name.lower().startswith(above.lower()) and len(above) == 1 for above, name in deeper)
    recur = 1 < len(names) < len(deeper) and not all(map(str.isdecimal, names))
    return len(classes) == 1 or are_initials or recur or all(map(_BATCH_FOLDER.fullmatch, classes))
