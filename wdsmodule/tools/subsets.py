"""The samples that `pack` takes, when it does not take all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from wdsmodule.dataset.checks import numbers_that_are_names
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import all_labels, select
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.hashing import Groups
from wdsmodule.parallel import map_processes, progress
from wdsmodule.sample import BadSample
from wdsmodule.schema.classes import ClassList, class_labels
from wdsmodule.tools.encoding import Encoder

_SAMPLES_PER_READ = 32


def chosen_classes(
    known: ClassList | None, dataset: Dataset, classes: Sequence[str | int] | None, labels: Sequence[int] | None
) -> tuple[Dataset, Sequence[str] | None, dict[int, int]]:
    """Return the subset, the class list for its manifest, and the labels that change."""
    if labels and (len(labels) != len(classes or ()) or min(labels) < 0 or len(set(labels)) < len(labels)):
        raise ConfigError(f"--labels {list(labels)} does not fit --classes. Give each class its own label, 0 or more.")
    if known is None or not classes:
        return dataset, known.names if known else None, {}
    chosen = class_labels(classes, known.names, known.count)
    Doubts().settle(numbers_that_are_names(classes, known.names))
    subset = select(dataset, chosen, [])
    if not labels:
        return subset, known.names, {}
    named = {new: known.names[old] for old, new in zip(chosen, labels, strict=True)} if known.names else {}
    names = [named.get(label, f"unused-{label}") for label in range(max(labels) + 1)] if named else None
    return subset, names, dict(zip(chosen, labels, strict=True))


def capped(
    dataset: Dataset, most: int, *, seed: int, encoder: Encoder, processes: int
) -> tuple[Dataset, list[dict[str, str]]]:
    """Take each class's samples in a seeded order until `most` have proved readable."""
    checker = replace(encoder, resize=None, center_crop=False, format=None, image_field=None, verify=True)
    groups = Groups(all_labels(dataset))
    choose = partial(_first_readable, dataset, groups, checker, most=most, seed=seed)
    keep, skipped = np.zeros(len(dataset), bool), list[dict[str, str]]()
    with progress("Choosing", len(groups.sizes), "class") as bar:
        for good, bad in map_processes(choose, range(len(groups.sizes)), min(processes, len(groups.sizes))):
            keep[good] = True
            skipped += map(asdict, bad)
            bar.update()
    if not keep.any():
        raise SampleError(f"{dataset.origin} has no readable sample with a label. Check it with `wdsmodule inspect`.")
    return dataset.where(keep), skipped


def _first_readable(
    dataset: Dataset, groups: Groups, checker: Encoder, group: int, *, most: int, seed: int
) -> tuple[list[int], list[BadSample]]:
    """Return the ids of one class's chosen samples, and the bad samples that came before the last of them."""
    good, bad, size = list[int](), list[BadSample](), int(groups.sizes[group])
    order = groups.shuffled(np.full(size, group), np.arange(size), seed)
    while len(good) < most and len(good) + len(bad) < size:
        ids = order[len(good) + len(bad) :][: min(_SAMPLES_PER_READ, most - len(good))]
        for number, example in zip(ids.tolist(), dataset.read(ids), strict=True):
            result = checker.encode(number, example)
            if isinstance(result, BadSample):
                bad.append(result)
            else:
                good.append(number)
    return good, bad
