"""The DataModule that a LightningCLI config describes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsmodule.errors import ConfigError
from wdsmodule.storage.secrets import redact
from wdsmodule.storage.text import decode_text

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_OTHER_SECTIONS = {"trainer", "model", "optimizer", "lr_scheduler", "seed_everything", "ckpt_path"}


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
        # Later releases of jsonargparse shorten the name.
        return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed).data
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
