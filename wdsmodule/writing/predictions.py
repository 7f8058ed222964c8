"""One run's share of SampleWriter's output: taking over from the run before, adding rows, and finishing."""

from __future__ import annotations

import logging
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdsmodule.errors import ConfigError
from wdsmodule.writing.outputs import SINGLE_PRECISION, Values, as_json
from wdsmodule.writing.stores import TABLE_SUFFIXES, Origin, Prediction, ShardStore, Store, TableStore
from wdsmodule.writing.workspace import Job, PartFile, taken_over

log = logging.getLogger("wdsmodule")

_PART_BYTES = 256 << 20
_PART_SAMPLES = 50_000
_SUFFIXES_OF_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".h5", ".hdf5", ".pkl", ".json", ".tsv", ".tar")

# bfloat16 on another kind of GPU moves a deep network's outputs by about a hundredth of their size.
_ROUNDING = 0.02
# By how much random outputs may differ from the stored ones, in units of the difference between two passes.
_SPREADS = 1.75
_LEEWAY_OF_ONE_VALUE = 100
_SHARE_OF_TIES = 0.25  # the share of rows whose label or text such rounding may change


def store_at(out: Path) -> Store:
    if out.suffix.lower() in TABLE_SUFFIXES:
        return TableStore(out)
    if out.suffix.lower() in _SUFFIXES_OF_FILES:
        log.warning(f"{out} will be a directory of shards. For one file, end the name in .csv, .jsonl or .parquet.")
    return ShardStore(out)


def _is_full(part: PartFile) -> bool:
    """Nothing is ever added to a full part."""
    return part.size >= _PART_BYTES or part.count >= _PART_SAMPLES


@dataclass
class Progress:
    """What earlier runs of the job have left. All ranks get it."""

    run: str
    is_done: NDArray[np.bool_]
    stored_batch: dict[int, bytes] = field(default_factory=dict)  # rows by their ids, to be computed again
    verified: set[str] = field(default_factory=set)  # the names of full parts


class PredictionOutput:
    def __init__(self, store: Store, job: Job, origin: Origin, samples: int) -> None:
        self._store = store
        self._workspace = store.workspace
        self._job = job
        self._origin = origin
        self._samples = samples
        self.parts_of_rank: list[str] = []
        self.written = 0
        self._part: PartFile | None = None
        self._uses_of_key = Counter[str]()  # in `_part`

    def take_over(self, *, overwrite: bool) -> Progress:
        """Continue the same job, or else begin it. Only the first rank calls this."""
        earlier, plan = self._workspace.job(), self._workspace.plan()
        if earlier is None:
            return self.begin()
        # A job of release 0.2 has fewer entries, and one that a crash has emptied has none.
        changed = [name for name in self._job if earlier.get(name, self._job[name]) != self._job[name]]
        if changed or not earlier.keys() & self._job.keys():
            return self.begin_anew(f"other {' and '.join(changed) or 'settings'}", overwrite=overwrite)
        if plan is not None:
            if overwrite and self._workspace.lost_file(plan):
                return self.begin()
            batch = {int(number): b64decode(row) for number, row in plan.about.items()}
            return Progress("", np.ones(self._samples, bool), batch)
        parts = self._workspace.parts(verify=lambda name: True)
        is_done = np.zeros(self._samples, bool)
        for part in parts:
            is_done[part.ids] = True
        verified = {part.path.stem for part in parts if _is_full(part)}
        return Progress(self._workspace.run(), is_done, self._stored_batch(parts), verified)

    def begin(self) -> Progress:
        if not self._workspace.run():  # only a job of release 0.2 says which of the shards in place are ours
            for path in self._store.earlier_output() if self._workspace.job() is not None else ():
                path.unlink()
        self._workspace.begin(self._job)
        return Progress(self._workspace.run(), np.zeros(self._samples, bool))

    def begin_anew(self, difference: str, *, overwrite: bool, other_remedy: str = "") -> Progress:
        finding = f"{self._store.out} is unfinished, and was begun with {difference}."
        if not overwrite:
            raise ConfigError(f"{finding} Go back to those, or pass overwrite=True to start again.{other_remedy}")
        log.warning(f"{finding} It is started again, since overwrite=True.")
        return self.begin()

    def _stored_batch(self, parts: Sequence[PartFile]) -> dict[int, bytes]:
        """Pick stored rows that a rerun computes again, to learn whether the model has changed."""
        if not parts:
            return {}
        part = parts[len(parts) // 2]
        entry = max(part.entries, key=lambda entry: len(entry.ids))
        return dict(zip(entry.ids.tolist(), self._store.rows_in(part.content(entry)), strict=True))

    def compare(self, progress: Progress, first: Sequence[Prediction], second: Sequence[Prediction]) -> Verdict:
        stored = [progress.stored_batch[prediction.id] for prediction in first]
        computed = [
            [self._store.encoded(prediction, self._origin, 0) for prediction in rows] for rows in (first, second)
        ]
        return _verdict(*[list(map(self._store.decoded, rows)) for rows in (stored, *computed)])

    def add(self, progress: Progress, predictions: Sequence[Prediction], single_precision: list[str]) -> None:
        predictions = [prediction for prediction in predictions if not progress.is_done[prediction.id]]
        if not predictions:
            return
        if self._part is None or _is_full(self._part):
            self._part = self._workspace.new_part(progress.run)
            self.parts_of_rank.append(self._part.path.stem)
            self._uses_of_key.clear()
        rows = []
        for prediction in predictions:
            rows.append(self._store.encoded(prediction, self._origin, self._uses_of_key[prediction.key]))
            self._uses_of_key[prediction.key] += 1
        with self._part.appending([prediction.id for prediction in predictions]) as (write, about):
            write(b"".join(rows))
            about[SINGLE_PRECISION] = single_precision
        self.written += len(predictions)

    def finish(self, progress: Progress, parts_of_ranks: set[str], written: int) -> None:
        """Only the first rank calls this, with what all ranks have added."""
        if plan := self._workspace.plan():
            self._workspace.place(plan)
            return
        if self._workspace.run() != progress.run or self._workspace.job() is None:
            raise taken_over(self._store.out)
        trusted = progress.verified | parts_of_ranks
        parts = self._each_row_once(self._workspace.parts(verify=lambda name: name not in trusted), parts_of_ranks)
        if sum(part.count for part in parts) < progress.is_done.sum() + written:
            raise taken_over(self._store.out)
        batch = {str(number): b64encode(row).decode() for number, row in self._stored_batch(parts).items()}
        self._workspace.finish(self._job, self._store.files(parts, self._origin), self._store.earlier_output(), batch)

    def _each_row_once(self, parts: list[PartFile], parts_of_ranks: set[str]) -> list[PartFile]:
        """Drop the rows that a job submitted twice has written twice, and copy any part that may still be growing."""
        is_taken, kept = np.zeros(self._samples, bool), []
        for part in sorted(parts, key=lambda part: part.path.stem not in parts_of_ranks):
            ids = part.ids
            is_at_rest = _is_full(part) or part.path.stem in parts_of_ranks
            kept.append(part if is_at_rest and not is_taken[ids].any() else self._copy(part, leaving_out=is_taken))
            is_taken[ids] = True
        return sorted((part for part in kept if part.count), key=lambda part: part.entries[0].ids[0])

    def _copy(self, part: PartFile, *, leaving_out: NDArray[np.bool_]) -> PartFile:
        copy = self._workspace.new_part("copy-")  # named after no run, so a rerun uses the original
        for entry in part.entries:
            is_kept = ~leaving_out[entry.ids]
            if is_kept.any():
                content = part.content(entry)
                rows = [content] if is_kept.all() else compress(self._store.rows_in(content), is_kept)
                with copy.appending(entry.ids[is_kept].tolist()) as (write, about):
                    write(b"".join(rows))
                    about |= entry.about
        return copy


@dataclass
class Verdict:
    changed: list[str] = field(default_factory=list)
    random: list[str] = field(
        default_factory=list
    )  # outputs that differ between two passes, and from the stored ones as much


def _verdict(stored: Sequence[Values], first: Sequence[Values], second: Sequence[Values]) -> Verdict:
    """Compare the `stored` outputs with `first` and `second`, which are two new passes over the same samples."""
    verdict = Verdict()
    for name in dict.fromkeys(name for row in (*stored, *first) for name in row):
        before, now, again = ([row.get(name) for row in rows] for rows in (stored, first, second))
        noise = _difference(now, again)
        # Random values differ from the stored ones about as much as from each other, the more surely the more they are.
        values = sum(1 if (floats := _floats(value)) is None else floats.size for value in now)
        spreads = _SPREADS + _LEEWAY_OF_ONE_VALUE / max(1, values) ** 2 if noise > 1 else 2
        if _difference(now, before) > 1 + spreads * noise:
            verdict.changed.append(name)
        elif noise > 1:
            verdict.random.append(name)
    return verdict


def _difference(old_values: list[Any], new_values: list[Any]) -> float:
    """Return how far two passes' values of one output are apart, in units of what rounding may cause."""
    pairs = [(_floats(old), _floats(new)) for old, new in zip(old_values, new_values, strict=True)]
    alike = [(old, new) for old, new in pairs if old is not None and new is not None and old.shape == new.shape]
    if len(alike) == len(pairs):
        before, after = (np.concatenate([array.ravel() for array in side]) for side in zip(*alike, strict=True))
        return float(np.linalg.norm(before - after) / (np.linalg.norm(before) or 1) / _ROUNDING)
    unequal = sum(as_json(old) != as_json(new) for old, new in zip(old_values, new_values, strict=True))
    return unequal / len(old_values) / _SHARE_OF_TIES


def _floats(value: Any) -> np.ndarray | None:
    with suppress(ValueError):  # lists of unequal lengths
        if (array := np.asarray(value)).dtype.kind == "f":
            return array.astype(np.float64)
    return None
