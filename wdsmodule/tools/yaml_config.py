"""The DataModule that a LightningCLI config describes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from wdsmodule.errors import ConfigError
from wdsmodule.storage.secrets import redact
from wdsmodule.storage.text import decode_text

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule


def is_config(path: str | Path) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.fspath(path).lower().endswith((".yaml", ".yml"))


def load_datamodule(path: str | Path) -> ImageDataModule:
    """Read the `data` section, or a whole file as passed to `--data`."""
    import yaml
    from jsonargparse import ArgumentError, ArgumentParser

    from wdsmodule.lightning.image import ImageDataModule

    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(ImageDataModule, "data", required=True, fail_untyped=False)
    try:
        document = yaml.safe_load(decode_text(Path(path).read_bytes())[0])
        section = document.get("fit", document) if isinstance(document, dict) else None
        section = section.get("data", section) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            raise ValueError("it has no data section. Give a LightningCLI config.")
        if "class_path" not in section:
            section = {"class_path": "wdsmodule.ImageDataModule", "init_args": section.get("init_args", section)}
        parsed = parser.parse_object({"data": section})
        # Later releases of jsonargparse shorten the name.
        return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed).data
    except (ArgumentError, yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is no valid config: {redact(str(error))}") from None
