"""What `predict_step` returns, cut into one dict of plain values and arrays for each sample."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import STORED_TARGET

_NAME = re.compile(r"[a-z0-9_-]+")
_LONE_OUTPUT = "prediction"
SINGLE_PRECISION = "float32"  # a journal's key for the columns that were float32 before JSON widened them

Values = dict[str, Any]


def rows_of(outputs: Any, keys: Sequence[str]) -> list[Values]:
    named = _named(outputs)
    if outputs is None or not named:
        raise ConfigError("predict_step returned nothing for SampleWriter to store. Return a dict of tensors or lists.")
    rows: list[Values] = [{} for _ in keys]
    for name, column in named.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in ("key", STORED_TARGET):
            raise ConfigError(
                f"predict_step returned {name!r}, which cannot name a field. Use lower-case letters, digits and _, "
                f"and neither 'key' nor {STORED_TARGET!r}."
            )
        column = _on_host(column)
        has_rows = isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.ndim > 0)
        if not has_rows or len(column) != len(keys):
            returned = f"{len(column)} rows" if has_rows else f"one {type(column).__name__}"
            raise ConfigError(
                f"predict_step returned {returned} in {name!r} for {len(keys)} samples. Return a row for each."
            )
        for row, key, value in zip(rows, keys, column, strict=True):
            row[name] = _checked(_on_host(value), name, key)
    return rows


def _named(outputs: Any) -> Mapping[Any, Any]:
    return outputs if isinstance(outputs, Mapping) else {_LONE_OUTPUT: outputs}


def single_precision(outputs: Any) -> list[str]:
    """Name the outputs that float32 holds exactly."""
    firsts = {name: _on_host(column[0]) for name, column in _named(outputs).items()}
    return [name for name, first in firsts.items() if getattr(first, "dtype", None) in ("float16", "float32")]


def as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    is_unknown_to_numpy = value.is_floating_point() and value.dtype not in (torch.half, torch.float, torch.double)
    return (value.float() if is_unknown_to_numpy else value).numpy(force=True)  # float32 holds every bfloat16


def _checked(value: Any, name: str, key: str) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if (
        isinstance(value, (list, tuple))
        and value
        and all(isinstance(item, (torch.Tensor, np.ndarray)) for item in value)
    ):
        value = np.stack(list(map(_on_host, value)))
    if isinstance(value, (np.generic, np.ndarray)) and not value.ndim:
        value = value.item()
    try:
        is_finite = (
            np.isfinite(value).all() if isinstance(value, np.ndarray) else bool(json.dumps(value, allow_nan=False))
        )
    except ValueError:
        is_finite = False
    except TypeError:
        raise ConfigError(
            f"predict_step returned a {type(value).__name__} in {name!r}. Return tensors, arrays, numbers or text."
        ) from None
    if not is_finite:
        raise SampleError(
            f"predict_step returned NaN or infinity in {name!r} for the sample {key!r}. "
            "Half precision often overflows in encoders: try bfloat16 or float32."
        )
    return value
