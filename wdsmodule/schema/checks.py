"""What a probe gives cause to doubt: the target, the class folders, files that may be masks, and a column of splits."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from wdsmodule.config.columns import PAIR_KINDS
from wdsmodule.config.sections import Reading
from wdsmodule.doubts import Doubt
from wdsmodule.errors import SampleError, listed
from wdsmodule.formats.names import (
    STORED_TARGET,
    UNNAMED_TARGET,
    column_name,
    is_media,
    is_media_field,
    is_split_name,
    path_parts,
    split_folders,
    split_of,
    suffix,
    without_media_suffix,
)
from wdsmodule.kinds.kind import OpenPicture
from wdsmodule.kinds.located import RESIZED_FROM, Located
from wdsmodule.kinds.targets import Caption
from wdsmodule.sample import Sample
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.labels import FolderName, LabelLayout
from wdsmodule.schema.places import Record, measured
from wdsmodule.schema.probe import Probe
from wdsmodule.transforms.decode import Picture

_SPLIT_COLUMN = re.compile(
    r"(.*_)?(split|subset|set|partition|usage|phase)|is_(train(ing)?|val(id|idation)?|test)(_[a-z]+)?"
)
_MOST_MASK_COLOURS = 64
_MASK_WORD = r"(?:masks?|seg|segs|segmentations?|labels?|labelids|annotations?|gt|trimaps?)"
_MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORD}(?:_\d)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(_MASK_WORD, re.IGNORECASE)
_PHOTO_FOLDER = re.compile(r"images?|imgs?|photos?|jpegimages|rgb", re.IGNORECASE)
_BATCH_FOLDER = re.compile(r"(?:part|batch|chunk|shard|fold)[_-]?\d+", re.IGNORECASE)
_NUMBERED_BY_EDM = re.compile(r"(?:^|/)\d{5}/img[a-z-]*\d{8}(?:\.\w+)?$")


def split_column(probe: Probe) -> tuple[str, tuple[str, ...]]:
    """Return the column that says which split each sample is meant for, and its probed values."""
    rows = [row for record in probe.records if isinstance(row := measured(record, Record.document), dict)]
    names = [name for row in rows[:1] for name in row if _SPLIT_COLUMN.fullmatch(column_name(name))]
    values_of = {name: sorted({str(row[name]).strip() for row in rows if row.get(name) is not None}) for name in names}
    name = max(names, key=lambda name: any(map(split_of, values_of[name])), default="")
    return name, tuple(values_of.get(name, ()))


def splits_in_keys(probe: Probe) -> tuple[str, ...]:
    """Return the folders at one depth of the keys that are named as splits. A table may well list several."""
    paths = [] if probe.contents.names_files else [path_parts(record.sample.key)[:-1] for record in probe.records]
    for folders in zip_longest(*paths, fillvalue=""):
        if names := list(filter(is_split_name, split_folders(sorted(set(folders) - {""})))):
            return tuple(names)
    return ()


def second_column_as(target: SourceColumn, probe: Probe) -> str:
    """Return the name of a table's second and last column, if the target was found there."""
    second = probe.contents.second_column
    return second if target.origin == f"json:{second}" and second != "column 2" else ""


def of_target(probe: Probe, reading: Reading, target: SourceColumn) -> Iterator[Doubt]:
    """Find signs that the user meant another column than the one that was taken as the target."""
    key, second = reading.target_key, second_column_as(target, probe)
    if key and second and column_name(key.removeprefix("json:")) == UNNAMED_TARGET != second.lower():
        yield Doubt(
            "guessed_target",
            f"{probe.origin} has no column {key!r}, so its second, {second!r}, is taken as the target.",
            "If that is right, name it in target_key. For data to predict on without targets, give target_type by "
            "split, with 'none' for predict.",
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


def of_pair(probe: Probe, pair: SourceColumn, image: SourceColumn) -> Iterator[Doubt]:
    """Find a pair that is the image itself. Where the data stores a copy of the image as its pair, that is meant."""
    if not pair.kind.is_file:
        return
    cells = [(measured(record, pair.find), measured(record, image.find)) for record in probe.records]
    files = [(one, other) for one, other in cells if one and other and type(one.value) is type(other.value) is bytes]
    may_be_a_copy = pair.kind.gives_pixels and not probe.contents.names_files
    if files and all(one == other if may_be_a_copy else one.value == other.value for one, other in files):
        yield Doubt(
            "unclear_pair",
            f"{probe.origin} has the image itself as its {pair.name!r}.",
            "If those files lie elsewhere, give this split a join. In a table, all file names start from image_root, "
            "so put the folder into each cell, as in 'masks/1.png'.",
        )


def of_stated_sizes(
    probe: Probe, column: SourceColumn, image: SourceColumn, open_picture: OpenPicture
) -> Iterator[Doubt]:
    """Find coordinates in pixels beside a width and a height that are not the file's."""
    if not isinstance(column.kind, Located) or column.kind.is_relative:
        return
    for record in probe.records:
        with suppress(SampleError):
            document, cell = record.document(), image.find(record)
            if not cell or not isinstance(document, dict) or RESIZED_FROM in record.sample.fields:
                continue
            stated: list[Any] = [document.get("height"), document.get("width")]
            size = open_picture(cell.value).size
            is_a_box = any(choice.key.removeprefix("json:") in ("width", "height") for choice in column.choices)
            if (
                not is_a_box
                and all(type(side) is int and side > 0 for side in stated)
                and sorted(stated) != sorted(size)
            ):
                yield Doubt(
                    "unclear_boxes",
                    f"{probe.origin}: sample {record.sample.key!r} is said to have {stated[1]} x {stated[0]} pixels, "
                    f"but has {size[1]} x {size[0]}.",
                    f"If its {column.name!r} were marked at the first size, use those images or scale the numbers.",
                )
                return


def of_masks(probe: Probe, reading: Reading) -> Iterator[Doubt]:
    """Find files that are read as separate samples, but are named like the masks of other samples."""
    if probe.contents.names_files or reading.image_key or reading.keys_of(*PAIR_KINDS):
        return
    samples = [*probe.neighbours, *(record.sample for record in probe.records)]
    keys = list(dict.fromkeys(map(_file_name, samples)))
    is_tar = probe.contents.file_root is None
    endings = {key: _MASK_ENDING.search(without_media_suffix(key)) for key in keys}
    stems = [without_media_suffix(key) for key in keys]
    suspects = {key for key, stem in zip(keys, stems, strict=True) if endings[key] or stems.count(stem) > 1}
    drawn = {key for record in probe.records if (key := _file_name(record.sample)) in suspects and _looks_drawn(record)}
    # A photo of a face with a mask has such a name too, but no photo beside it that it belongs to.
    masks = [
        key
        for key in keys
        if (match := endings[key]) and (key in drawn or any(stem == key[: match.start()] for stem in stems))
    ]
    twins = [key for key, stem in zip(keys, stems, strict=True) if stems.count(stem) > 1]
    # Among downloaded photos, 1.jpg and 1.png are just two of them.
    are_all_twins = len(probe.neighbours) > 1 and set(map(_file_name, probe.neighbours)) <= set(twins)
    folders = {folder for key in keys for folder in path_parts(key)[:-1]}
    mask_folders = sorted(filter(_MASK_FOLDER.fullmatch, folders))
    if 0 < len(masks) < len(keys) and (match := endings[masks[0]]):
        ending = masks[0][match.start() :].removeprefix(".")
        finding = f"{masks[0]!r}"
        remedy = f"{'unpack them and ' * is_tar}set paired_masks={{'mask': {ending!r}}}"
    elif mask_folders and (photo_folders := sorted(filter(_PHOTO_FOLDER.fullmatch, folders))):
        finding = f"those in {mask_folders[0]!r}"
        remedy = f"give the path of {photo_folders[0]!r}, and pair them by join and paired_masks"
    elif twins and (are_all_twins or not drawn.isdisjoint(twins)):
        twin = next((key for key in reversed(twins) if key in drawn), twins[-1])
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


def _looks_drawn(record: Record) -> bool:
    """Say whether a sample's file has as few colours as a mask."""
    data = next((data for field, data in record.sample.fields.items() if is_media_field(field)), b"")
    with suppress(SampleError), Picture(data, record.fields.limits, exif_transpose=False).opened() as image:
        return image.format != "JPEG" and image.convert("RGB").getcolors(_MOST_MASK_COLOURS) is not None
    return False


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
        if is_unpacked and len(split_folders(names)) > 1:
            finding = f"{labelled}, and each holds the splits {listed(names, 3)}."
            remedy = f"Give each split a pattern of its files, such as {probe.origin}/*/{names[-1]}/*."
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
