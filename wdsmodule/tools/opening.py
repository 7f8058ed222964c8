"""Opening a path for a command, which unlike a DataModule is not told what kind of target to expect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from wdsmodule.config.rules import PathName
from wdsmodule.config.whole import configs_of, parse_argument
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.scan import measured
from wdsmodule.dataset.selection import tallied_label
from wdsmodule.dataset.settling import NoTargetFound
from wdsmodule.dataset.splits import Splits
from wdsmodule.errors import ConfigError, DataWarning, NoLabels
from wdsmodule.formats.names import CAPTION_KEYS, column_name
from wdsmodule.ids import spread
from wdsmodule.kinds.table import TargetType

Split = Literal["train", "val", "test", "all"]


def read_as(split: Split) -> str:
    """Return the split whose arguments a command's path is given as."""
    return "train" if split == "all" else split


def open_splits(path: PathName, split: Split, *, max_pixels: int | None = None, **arguments: Any) -> Splits:
    """`arguments` are a DataModule's. Without a `target_type`, that is detected."""
    arguments["limits"] = None if max_pixels is None else {"max_pixels": max_pixels}
    return _splits(path, split, arguments, arguments.get("target_type") or detected_target_type(path, split, arguments))


def _splits(path: PathName, split: Split, arguments: Mapping[str, Any], target_type: TargetType) -> Splits:
    arguments = {**arguments, f"{read_as(split)}_dir": path, "target_type": target_type, "output": "dict"}
    parsed = {name: parse_argument(name, value) for name, value in arguments.items()}
    return Splits(configs_of(parsed), takes_all_splits=split == "all")


def _first_part(path: PathName, split: Split, arguments: Mapping[str, Any], target_type: TargetType) -> Part:
    """Open the first source that `path` names; of remote shards, only the first."""
    splits = _splits(path, split, arguments, target_type)
    unopened = splits.find(path, read_as(split))[0]
    return splits.opener.part(unopened, unopened.source.first_shard().open(recount=True))


def detected_target_type(path: PathName, split: Split, arguments: Mapping[str, Any]) -> TargetType:
    labelled = captioned = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the reading that is chosen gives its own
        try:
            with suppress(NoTargetFound):
                labelled = _first_part(path, split, arguments, "c2i")
            captioned = _first_part(path, split, arguments, "t2i")
        except NoLabels:
            return "none"
        except NoTargetFound:
            if arguments.get("target_key") and labelled is None:
                raise
    if not labelled or _has_lone_folder(labelled, is_captioned=bool(captioned)):
        return "t2i" if captioned else "none"
    return "t2i" if captioned and _labels_look_like_text(labelled, arguments.get("target_key") or "") else "c2i"


def _has_lone_folder(part: Part, *, is_captioned: bool) -> bool:
    """One folder around captioned images, or around all of a tar, is no class."""
    contents = part.source.contents
    has_one_class = contents.class_folders and len(contents.classes or ()) == 1
    return has_one_class and (is_captioned or bool(part.source.shards))


def _labels_look_like_text(part: Part, target_key: str) -> bool:
    if column_name(target_key.rpartition(":")[2]) in CAPTION_KEYS:
        return True
    if part.source.contents.classes is not None:
        return False
    target = part.schema.target
    records = part.records(spread(len(part), 64), part.schema.only(target).wanted())
    labels = [measured(record, partial(tallied_label, target)) for record in records]
    return 2 * len({label for label in labels if label and " " in label}) > len(labels)


def refuse_overlap(dataset: Dataset, out: Path) -> None:
    """Output among the input would become part of it."""
    target = out.resolve()
    for source in (part.source for part in dataset.parts):
        tree = source.storage.tree
        is_inside_tree = tree is not None and target.is_relative_to(Path(tree).resolve())
        shards = [Path(file.location.url) for file in source.shards if file.location.kind == "local"]
        directories = {parent for path in shards for parent in (path.resolve().parent, path.parent.resolve())}
        if is_inside_tree or directories & {target, target / "train", target / "val"}:
            raise ConfigError(f"{out} is where the input {source.origin} lies. Choose a directory apart from it.")
