"""What checkpoints, loggers and saved configs keep in the place of code and of possible secrets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from jsonargparse import Namespace

from wdsmodule.config.keys import Join
from wdsmodule.errors import ConfigError
from wdsmodule.lightning.trainer import callbacks_of
from wdsmodule.storage.secrets import holds_secret, option_entries, redact, with_literals_replaced

_NOT_SAVED = "<not saved"


def not_saved(what: str) -> str:
    return f"{_NOT_SAVED}: {what}>"


def saved_text(text: str) -> str:
    return not_saved(redact(text)) if holds_secret(text) else text


def saved_options(storage_options: Mapping[str, Any]) -> dict[str, Any]:
    return with_literals_replaced(storage_options, not_saved("***"))


def was_not_saved(value: object) -> bool:
    values = (item.path if isinstance(item, Join) else item for _, item in option_entries(value))
    return any(isinstance(item, str) and item.startswith(_NOT_SAVED) for item in values)


def refuse_unsaved(arguments: Mapping[str, Any]) -> None:
    if missing := [name for name, value in arguments.items() if name != "exclude" and was_not_saved(value)]:
        raise ConfigError(
            f"A checkpoint or saved config holds neither code nor what may be secret, so it lacks "
            f"{' and '.join(missing)}. Pass {', '.join(f'{name}=...' for name in missing)} again. A value that is "
            "written as ${NAME} is saved."
        )


def redact_saved_config(trainer: Any) -> None:
    """Take secrets out of the arguments that LightningCLI writes to config.yaml just after the DataModule's `setup`."""
    for callback in callbacks_of(trainer, "SaveConfigCallback"):
        for name, value in list(callback.config.items()):
            if name.startswith("data.") and (saved := _saved_entry(name, value)) != value:
                callback.config[name] = saved


def _saved_entry(name: object, value: Any) -> Any:
    if isinstance(value, dict) and str(name).rpartition(".")[2] == "storage_options":
        return saved_options(value)
    if isinstance(value, (str, os.PathLike)):
        text = str(os.fspath(value))
        return saved_text(text).replace(": ", " ") if holds_secret(text) else value  # or it would parse as a mapping
    if isinstance(value, (list, tuple)):
        return type(value)(_saved_entry(name, item) for item in value)
    if isinstance(value, dict):
        return {key: _saved_entry(key, item) for key, item in value.items()}
    if isinstance(value, Namespace):
        return Namespace(**_saved_entry(name, vars(value)))
    return value
