"""LightningCLI configs: the DataModule that one describes, and the one that `inspect` proposes."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import split_of
from wdsmodule.storage.location import holds_secret, redact
from wdsmodule.text import decode_text

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_OTHER_SECTIONS = {"trainer", "model", "optimizer", "lr_scheduler", "seed_everything", "ckpt_path"}
_PLANES = re.compile(r"\w+\[\d+(, \d+){2,3}\]")
_STACK_OF_PLANES = re.compile(r"\w+\[\d+, \d+, \d+, \d+\]")  # one axis more than channels, height and width


def is_config(path: str | Path) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.fspath(path).lower().endswith((".yaml", ".yml"))


def load_datamodule(path: str | Path, *overlays: str | Path) -> ImageDataModule:
    """Read the `data` sections as LightningCLI does, where later files change what earlier ones set."""
    import yaml
    from jsonargparse import ArgumentError, ArgumentParser

    from wdsmodule.lightning.image import ImageDataModule

    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(ImageDataModule, "data", required=True, fail_untyped=False)
    try:
        sections = [section for own in (path, *overlays) if (section := _data_section(own)) is not None]
        if not sections:
            raise ValueError("it has no data section. Give a LightningCLI config.")
        parsed = parser.parse_object({"data": {"class_path": "wdsmodule.ImageDataModule", **sections[0]}})
        for section in sections[1:]:
            parsed = parser.parse_object({"data": section}, parsed)
        return parser.instantiate(parsed).data
    except (ArgumentError, yaml.YAMLError, ValueError) as error:
        files = " with ".join(map(str, (path, *overlays)))
        raise ConfigError(f"{files} is no valid config: {redact(str(error))}") from None


def _data_section(path: str | Path) -> dict[str, Any] | None:
    """A file as passed to `--data` is the section itself."""
    import yaml

    document = yaml.safe_load(decode_text(Path(path).read_bytes())[0])
    section = document.get("fit", document) if isinstance(document, dict) else None
    if not isinstance(section, dict) or section.keys() <= _OTHER_SECTIONS:
        return None
    section = section.get("data", section)
    if not isinstance(section, dict):
        return None
    return section if {"class_path", "init_args"} & section.keys() else {"init_args": section}


def suggested_yaml(
    path: str | Path, split: str, seen_splits: set[str], given: dict[str, Any], report: dict[str, Any]
) -> str:
    import yaml

    text = os.fspath(path)
    shown = redact(text) if holds_secret(text) else text
    target_type, formats = report["target_type"], report["formats"]
    of_this_split = "train" if split == "all" else split
    arguments: dict[str, Any] = {f"{of_this_split}_dir": shown}
    if of_this_split == "train" and {"train", "val"} <= seen_splits:
        arguments["val_dir"] = shown
    elif of_this_split == "train" and (beside := _validation_beside(Path(text))):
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
