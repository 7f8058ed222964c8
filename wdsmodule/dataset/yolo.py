"""YOLO's layout, in which labels/a.txt belongs to images/a.jpg, and an image without objects may have no file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from wdsmodule.config.keys import Join
from wdsmodule.config.rules import DataEntry
from wdsmodule.config.sections import Reading
from wdsmodule.kinds.located import YOLO
from wdsmodule.storage.location import local_path


def reads_yolo(reading: Reading) -> bool:
    return any(column.format in YOLO for column in reading.further_columns.values())


def yolo_labels_beside(paths: Sequence[DataEntry]) -> Join | None:
    """Return the folder with "labels" in the place of the last "images" of a path, if it holds text files."""
    if len(paths) != 1 or not isinstance(paths[0], (str, os.PathLike)):
        return None
    images = Path(local_path(os.fspath(paths[0])))
    for folder in (images, *images.parents):
        if folder.name == "images":
            labels = folder.with_name("labels") / images.relative_to(folder)
            return Join(labels, unmatched="keep") if any(labels.rglob("*.txt")) else None
    return None
