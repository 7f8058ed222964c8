"""The record of the sources that a run trains on, by which its checkpoint is not evaluated on them.

A checkpoint keeps the record, so its keys are a stored format.
"""

from __future__ import annotations

from dataclasses import astuple
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import xxhash

from wdsmodule.config.conditions import Condition
from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.held_out import HeldOutRecord, is_held_out
from wdsmodule.dataset.selection import PASSES, filter_results
from wdsmodule.formats.source import Source, same_data
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Sample

TrainedRecord = dict[str, Any]
_MOST_SOURCES = 64  # describing a folder reads a file


def trained_record(data: Dataset, selection: Selection) -> TrainedRecord | None:
    """Return None if the samples that are trained on could not be told again from the record."""
    if selection.keep_classes is not None:
        return None
    sources = [_described(part) for part in data.filled_parts[:_MOST_SOURCES] if _has_fingerprints(part.source)]
    return {"sources": sources, "filter": [list(astuple(condition)) for condition in selection.train_filter]}


def _has_fingerprints(source: Source) -> bool:
    """A Dataset is known only by its length."""
    return bool(source.shards or source.contents.file_root)


def _described(part: Part) -> dict[str, Any]:
    source = part.source
    first = partial(_first_sample, source)
    if source.shards:
        first = partial(part.cache.permanent_value, digest_of("first sample", source.revision()), first)
    return {**source.fingerprints.record, "first": first()}


def _first_sample(source: Source) -> str:
    """Two splits may have the same names and sizes. Remote data would have to be downloaded to tell them apart."""
    samples = [] if source.storage.remote else source.read(np.zeros(1, np.int64))
    contents = [data for sample in samples if isinstance(sample, Sample) for data in sample.fields.values()]
    return xxhash.xxh3_64_hexdigest(max(contents, key=len)) if contents else digest_of(source.origin)


def trained_samples(part: Part, record: TrainedRecord, held_out: HeldOutRecord | None) -> int:
    """Count the samples of a part that the recorded run has trained on."""
    if not _has_fingerprints(part.source) or (held_out is not None and "units" not in held_out):
        return 0
    now = _described(part)
    if not any(same_data(before, now) and before["first"] == now["first"] for before in record["sources"]):
        return 0
    is_trained = np.ones(len(part), bool) if held_out is None else ~is_held_out(part, held_out)
    for condition in starmap(Condition, record["filter"]):
        is_trained &= part.chosen_of(filter_results(part, condition).of_id) == PASSES
    return int(is_trained.sum())
