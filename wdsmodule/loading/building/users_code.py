"""The user's `sample_transform` and `collate_fn` see each sample finished on its own, as the model would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from wdsmodule.doubts import Doubt, Notice
from wdsmodule.errors import ConfigError, listed
from wdsmodule.kinds.kind import Kind, Plain, type_of
from wdsmodule.loading.batch import with_views_gathered
from wdsmodule.loading.building.rendering import Rendering, Row
from wdsmodule.sample import Shape
from wdsmodule.transforms.finishing import Finishing, Floats
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.mixing import Mixing


def _transformed_sample(row: Row, rendering: Rendering, notices: set[Notice]) -> dict[str, Any]:
    """Return a row's dict after `sample_transform`, with its final target."""
    batches, sample = rendering.config.batches, _as_dict(row, rendering)
    rendering.seed_users_code(row.seed)
    if batches.sample_transform is not None:
        given = set(sample)
        sample = batches.sample_transform(sample)
        if not isinstance(sample, Mapping):
            raise ConfigError(f"sample_transform returned a {type(sample).__name__}. Return the sample's dict.")
        sample = dict(sample)
        _check_keys(sample, given, rendering, notices)
    if "target" in sample:
        sample["target"] = _as_tensor(rendering.final_target(sample["target"], dropped=row.dropped))
    if batches.target_dropout:
        sample["dropped"] = row.dropped
    return sample


def _as_dict(row: Row, rendering: Rendering) -> dict[str, Any]:
    sample = {**row.values, "key": row.key}
    for name, normalisation in row.pixel_columns.items():
        finishing = Finishing(normalisation)
        if name == "image" and row.view is not None and row.view.erasure:
            finishing = rendering.recipe.finish([row.view], Random(0), mixed_classes=None)
        sample[name] = _finished(sample[name], finishing)
    sample |= {name: torch.tensor(pair) for name, pair in (row.geometry or {}).items()}
    tensors = {name: _as_tensor(value) for name, value in sample.items()}
    return with_views_gathered(tensors, rendering.recipe.view_columns)


def _check_keys(sample: dict[str, Any], given: set[str], rendering: Rendering, notices: set[Notice]) -> None:
    batches = rendering.config.batches
    is_tuple = batches.output == "tuple" and batches.collate_fn is None
    needs = {
        "output='tuple'": ["image", "target"] if is_tuple else [],
        "the recipe's mixing": ["image", "target"] if rendering.recipe.mixes else [],
        "tokenizer": ["target"] if batches.tokenizer is not None else [],
        "target_transform": ["target"] if batches.target_transform is not None else [],
        "target_dropout": ["target"] if batches.target_dropout and rendering.training else [],
    }
    for argument, names in needs.items():
        if lacking := [name for name in names if name not in sample]:
            raise ConfigError(
                f"sample_transform returned {listed(sample)}, but {argument} needs {lacking}. Keep those keys"
                + (", or set output='dict'." if is_tuple else ".")
            )
    if is_tuple and (added := [name for name in sample if name not in given]):
        finding = f"sample_transform adds {listed(added)}, which tuples leave out."
        notices.add(Doubt("uneven_values", finding, "Set output='dict' to get them."))


def _column_after_users_code(name: str, rows: Sequence[Row], kind: Kind | None, notices: set[Notice]) -> Any:
    """Collate by what the values are, since the user's code may have made anything of them."""
    values = [row.values.get(name) for row in rows]
    if any(name not in row.values for row in rows):
        finding = (
            f"Only some samples have {name!r} after sample_transform, so a batch lists it, with None for the others."
        )
        notices.add(Doubt("uneven_values", finding, "Give every sample the same keys."))
        return values
    if isinstance(values[0], (bool, int, float)):
        return (kind if isinstance(kind, Plain) else Plain(name, type_of(values[0]))).collate(values, notices)
    if not _holds_tensors(values[0]):
        return values
    try:
        return default_collate(values)
    except RuntimeError as error:
        if isinstance(kind, Plain):
            return values
        raise ConfigError(f"The values of {name!r} cannot be stacked: {error}. Pad them in a collate_fn.") from None


def _mix_finished_images(columns: dict[str, Any], mixing: Mixing, shape: Shape) -> None:
    images = columns["image"]
    if not isinstance(images, torch.Tensor) or images.shape[-2:] != shape:
        raise ConfigError("The recipe mixes images, so sample_transform must keep their size. Choose another recipe.")
    mixing.apply_on_host(images.numpy())
    columns["target"] = mixing.soft_targets(np.asarray(columns["target"]))


def _finished(pixels: Pixels, finishing: Finishing) -> Floats:
    noise = np.empty(finishing.noise_size, np.float32) if finishing.noise_size else None
    if noise is not None:
        finishing.draw_noise(noise)
    image = np.empty((1, *pixels.shape), np.float32)
    finishing.apply_on_host(pixels[None], noise, image)
    return image[0]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    return value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensors, value))
    return isinstance(value, (torch.Tensor, np.ndarray))
