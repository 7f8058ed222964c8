"""The config that `inspect` proposes for the data that it has seen."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from wdsmodule.formats.names import split_of
from wdsmodule.storage.secrets import holds_secret, redact

_PLANES = re.compile(r"\w+\[\d+(, \d+){2,3}\]")
_STACK_OF_PLANES = re.compile(r"\w+\[\d+, \d+, \d+, \d+\]")  # one axis more than channels, height and width


def suggested_yaml(
    path: str | Path, split: str, seen_splits: set[str], given: dict[str, Any], report: dict[str, Any]
) -> str:
    import yaml

    text = os.fspath(path)
    shown = redact(text) if holds_secret(text) else text
    target_type, formats = report["target_type"], report["formats"]
    own_split = "train" if split == "all" else split
    arguments: dict[str, Any] = {f"{own_split}_dir": shown}
    if own_split == "train" and {"train", "val"} <= seen_splits:
        arguments["val_dir"] = shown
    elif own_split == "train" and (beside := _validation_beside(Path(text))):
        arguments["val_dir"] = str(beside)
    arguments["target_type"] = target_type
    arguments |= {name: value for name, value in given.items() if value}
    if formats and all(map(_STACK_OF_PLANES.fullmatch, formats)):
        arguments["stored_augmentations"] = True
    if len(formats) > 1 and all(map(_PLANES.fullmatch, formats)):
        arguments["recipe"] = "aspect_buckets"
    kind = "ImageDataModule" if target_type == "c2i" else "GenericDataModule"
    document = {"data": {"class_path": f"wdsmodule.{kind}", "init_args": arguments}}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)


def _validation_beside(train: Path) -> Path | None:
    """Return `pets/val` for `pets/train`, and `val.csv` for `train.csv`."""
    if not os.path.exists(train) or split_of(train.name) != "train":
        return None
    candidates = (train.with_name(train.name.replace("train", word)) for word in ("val", "valid", "validation"))
    return next((candidate for candidate in candidates if candidate != train and candidate.exists()), None)
