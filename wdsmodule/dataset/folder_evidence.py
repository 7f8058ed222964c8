"""Signs, in the names of the samples looked at, that folders are no classes or that some files are no photos."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from wdsmodule.dataset.looking import Look
from wdsmodule.errors import listed
from wdsmodule.formats.names import is_media, is_media_field, suffix, without_media_suffix
from wdsmodule.formats.shards.class_folders import path_parts
from wdsmodule.sample import Sample

_MASK_WORD = r"(?:masks?|seg|segs|segmentations?|labels?|labelids|annotations?|gt|trimaps?)"
_MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORD}(?:_\d)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(_MASK_WORD, re.IGNORECASE)
_PHOTO_FOLDER = re.compile(r"images?|imgs?|photos?|jpegimages|rgb", re.IGNORECASE)
_BATCH_FOLDER = re.compile(r"(?:part|batch|chunk|shard|fold)[_-]?\d+", re.IGNORECASE)
_NUMBERED_BY_EDM = re.compile(r"(?:^|/)\d{5}/img[a-z-]*\d{8}(?:\.\w+)?$")
_SETTLE = "Otherwise list the folders in classes."


def warnings_of_masks(look: Look) -> Iterator[str]:
    """Tell of files that make samples of their own, but are named like the masks of the others."""
    if look.contents.names_files:
        return
    samples = [*look.neighbours, *(record.sample for record in look.records)]
    keys = list(dict.fromkeys(map(_file_name, samples)))
    is_tar = look.contents.file_root is None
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
        finding, remedy = f"{twin!r}, beside one of the same stem,", f"set paired_masks={{'mask': {suffix(twin)!r}}}"
        remedy += " and image_key" * is_tar
    else:
        return
    yield (
        f"{look.origin} has files such as {finding} which count as photos. If they are masks, {remedy}. "
        "If they are photos, say so by setting image_key to their suffixes."
    )


def _file_name(sample: Sample) -> str:
    """A key in a tar lacks its file's suffix."""
    files = list(filter(is_media_field, sample.fields))
    return sample.key if is_media(sample.key) or len(files) != 1 else f"{sample.key}.{files[0]}"


def doubt_of_classes(look: Look) -> str:
    """Return why the folders that label a source may not be its classes, or else nothing."""
    classes, samples = look.contents.classes or (), [record.sample for record in look.records]
    if not look.contents.class_folders:
        return ""
    labelled = f"{look.origin} is labelled by its folders, {listed(classes, 3)}"
    if tables := look.contents.tables:
        remedy = "give its path, or a pattern for several" if look.contents.file_root else "unpack it and give its path"
        return f"{labelled}, but also holds {tables[0]!r}. If the labels are in that file, {remedy}. {_SETTLE}"
    if samples and all(_NUMBERED_BY_EDM.search(sample.key) for sample in samples):
        return (
            f"{labelled}, but is laid out as by EDM, whose folders only number the files. For the labels, give the "
            f"directory or zip that holds dataset.json. {_SETTLE}"
        )
    deeper = _folders_below(samples)
    if deeper and _are_classes(deeper, classes):
        names = sorted({name for _, name in deeper})
        pattern = f"{look.origin}/{classes[0] if len(classes) == 1 else '*'}"
        remedy = f"give {pattern} instead" if look.contents.file_root else "list them all in classes"
        return f"{labelled}. If the classes are the folders below, such as {listed(names, 3)}, {remedy}. {_SETTLE}"
    return ""


def _folders_below(samples: Sequence[Sample]) -> set[tuple[str, str]]:
    """Return the pairs of a class folder and a folder in it, if all samples lie in such."""
    pairs = set()
    for sample in samples:
        folders = path_parts(sample.key)[:-1]
        if sample.folder not in folders[:-1]:
            return set()
        pairs.add((sample.folder or "", folders[folders.index(sample.folder or "") + 1]))
    return pairs


def _are_classes(deeper: set[tuple[str, str]], classes: Collection[str]) -> bool:
    """Folders within classes are most often patients or videos, of which each belongs to one class."""
    names = {name for _, name in deeper}
    are_initials = all(name.lower().startswith(above.lower()) and len(above) == 1 for above, name in deeper)
    recur = 1 < len(names) < len(deeper) and not all(map(str.isdecimal, names))
    return len(classes) == 1 or are_initials or recur or all(map(_BATCH_FOLDER.fullmatch, classes))
