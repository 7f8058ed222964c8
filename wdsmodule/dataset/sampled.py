"""The number that a sampler reads of each sample: its label, its group or its weight."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.config.conditions import parse_number
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.folds import groups_of
from wdsmodule.dataset.selection import all_labels, scalar_in, scan_of_values, value_choices
from wdsmodule.errors import ConfigError
from wdsmodule.sampling.samplers import Sampler

_BEYOND_THE_CACHE = ". A sample recurs long after its shard has left the cache, so mix sources by train_weights instead"


def sampled_values(dataset: Dataset, sampler: Sampler) -> NDArray[Any]:
    dataset.extent.require_random_access(type(sampler).__name__, _BEYOND_THE_CACHE)
    key = sampler.field
    if key is None:
        return _labels(dataset)
    if sampler.reads == "groups":
        return np.concatenate([groups_of(part, key, "the sampler's key") for part in dataset.filled_parts])
    weights = np.concatenate([_weights(part, key) for part in dataset.filled_parts])
    if not weights.any():
        raise ConfigError(f"{dataset.origin}: every sample's {key!r} is 0, so none can be drawn. Choose another key.")
    return weights


def _labels(dataset: Dataset) -> NDArray[np.int32]:
    labels = all_labels(dataset)
    if labels.max() < 0:
        raise ConfigError(
            f"{dataset.origin} has no usable label to draw by. Check target_key and num_classes; if the labels are "
            "names, list them in classes."
        )
    return labels


def _weights(part: Part, key: str) -> NDArray[np.float64]:
    weights = part.chosen_of(scan_of_values(part, "values", key, scalar_in).column(_as_weights, "float64"))
    if lacking := int(np.isnan(weights).sum()):
        remedy = (
            f"Set the sampler's key to one of {value_choices(part)}"
            if lacking == len(part)
            else f"Give each one, or leave them out with train_filter='{key} >= 0'"
        )
        finding = f"{lacking:,} of {len(part):,} samples have no weight of 0 or more in {key!r}"
        raise ConfigError(f"{part.source.origin}: {finding}. {remedy}.")
    return weights


def _as_weights(values: list[Any]) -> list[float]:
    numbers = (None if value is None else parse_number(value) for value in values)
    return [number if number is not None and 0 <= number < math.inf else math.nan for number in numbers]
