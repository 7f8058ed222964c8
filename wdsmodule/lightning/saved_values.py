"""Arguments as the plain values that a checkpoint and a logger keep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set
from numbers import Integral, Real
from typing import Any

import numpy as np

from wdsmodule.config.keys import Join
from wdsmodule.errors import ConfigError
from wdsmodule.sample import Limits
from wdsmodule.storage.location import holds_secret, redact, with_secrets_replaced
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.split_recipe import as_mapping

_NOT_SAVED = "<not saved: "


def plain(value: object) -> Any:
    """Return what `weights_only=True` loads. Code and secrets become a text that says what stood there."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, os.PathLike)):
        text = str(os.fspath(value))
        return not_saved(redact(text)) if holds_secret(text) else text
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Recipe):
        return plain(as_mapping(value)) or not_saved(type(value).__name__)
    if isinstance(value, (Limits, Join)):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, (Sequence, Set, np.ndarray)) and not callable(value):
        return [plain(item) for item in value]
    return not_saved(getattr(value, "__name__", type(value).__name__))


def plain_argument(name: str, value: object) -> Any:
    if name == "storage_options" and isinstance(value, Mapping):
        value = with_secrets_replaced(value, not_saved("a secret"))
    if name == "exclude" and isinstance(value, (list, tuple, Set)):
        return list(map(str, value))  # there may be a million, and none is a secret
    return plain(value)


def not_saved(what: str) -> str:
    return f"{_NOT_SAVED}{what}>"


def _was_not_saved(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_was_not_saved, value.values()))
    if isinstance(value, list):
        return any(map(_was_not_saved, value))
    return isinstance(value, str) and value.startswith(_NOT_SAVED)


def refuse_unsaved(arguments: Mapping[str, Any]) -> None:
    missing = [name for name, value in arguments.items() if _was_not_saved(value)]
    if missing:
        raise ConfigError(
            f"A checkpoint holds neither code nor secrets, so it lacks {' and '.join(missing)}. Pass "
            f"{', '.join(f'{name}=...' for name in missing)} to load_from_checkpoint."
        )
