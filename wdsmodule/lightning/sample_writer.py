"""The callback that stores predictions."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from wdsmodule.config import rules
from wdsmodule.dataset.matching import Matched
from wdsmodule.errors import ConfigError, DataError, warn
from wdsmodule.formats.written import provenance_to_store
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids
from wdsmodule.lightning.base import CallbackBase
from wdsmodule.lightning.trainer import recount_prediction_batches
from wdsmodule.loading.building.rendering import GEOMETRY
from wdsmodule.loading.loaders.eval_loader import EvalLoader
from wdsmodule.loading.ranks.agreement import is_distributed
from wdsmodule.storage import open_files
from wdsmodule.storage.location import local_path
from wdsmodule.transforms.users.user_transform import UserTransform, library_of
from wdsmodule.writing.outputs import rows_of
from wdsmodule.writing.parts import PartFile
from wdsmodule.writing.stores import Origin, Prediction, Store, store_at

_PART_BYTES = 256 << 20
_PART_SAMPLES = 50_000
_FILLERS_PER_RANK = 2
_WEIGHTS_LOOKED_AT = 256  # of each tensor

T = TypeVar("T")


class SampleWriter(CallbackBase):
    """Stores what `predict_step` returns for each sample exactly once, under its key, on any number of ranks.

    Args:
        out: A directory for WebDataset shards, or a file that ends in .csv, .jsonl or .parquet. All nodes must see it.
        overwrite: Replace an earlier output, and an unfinished one of other data or settings.
    """

    def __init__(self, out: str | Path, *, overwrite: bool = False) -> None:
        self.out = Path(local_path(os.fspath(rules.path("out", out))))
        self.overwrite = overwrite
        self._store = store_at(self.out)
        self._run: _Run | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Refuse to replace anything before the model and the checkpoint are loaded."""
        if stage == "predict":
            _on_first_rank(self._refuse_earlier_output)

    def _refuse_earlier_output(self) -> None:
        is_continued = self._store.workspace.job() is not None
        if self._store.earlier_output() and not self.overwrite and not is_continued:
            raise ConfigError(f"{self.out} exists. Choose another name, or pass overwrite=True to replace it.")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        loader = trainer.predict_dataloaders
        if not isinstance(loader, EvalLoader):
            raise ConfigError(
                "SampleWriter stores one set of a wdsmodule DataModule. Give a single path in predict_dir."
            )
        if loader.is_subset:
            raise ConfigError("SampleWriter stores every sample, but val_size chooses only some. Set it to 0.")
        loader.keeps_records = True
        loader.restrict(None)
        origin = _origin(loader)
        job = {"data or settings": _settings_digest(loader, origin), "weights": _weights_digest(pl_module)}
        done = _on_first_rank(partial(self._begin, job))
        ranks = loader.driver.ranks()
        # The ranks of a tensor-parallel group get the same batches, and only its first one writes.
        writes = _from_all_ranks(ranks.rank).index(ranks.rank) == trainer.global_rank
        self._run = _Run(loader, origin, done, writes=writes)
        if len(done):
            loader.restrict(self._run.ids)
            recount_prediction_batches(trainer)

    def _begin(self, job: dict[str, str]) -> Ids:
        """Return the ids that an earlier run of the same job has stored."""
        workspace = self._store.workspace
        earlier = workspace.job()
        if earlier == job:
            return np.array([number for part in workspace.parts(verify=True) for number in part.ids], np.int64)
        if earlier is not None and not self.overwrite:
            changed = " and ".join(name for name in job if earlier.get(name) != job[name])
            raise ConfigError(
                f"{self.out} is unfinished, and was begun with other {changed}. Go back to those, or pass "
                "overwrite=True to start again."
            )
        workspace.remove()
        workspace.note_job(job)
        return np.empty(0, np.int64)

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self._run is not None
        self._run.add(outputs, self._store)

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        run, self._run = self._run, None
        assert run is not None
        is_cut_short = trainer.num_predict_batches[0] < len(run.loader)
        counts = _from_all_ranks(run.written)
        run.loader.keeps_records = False
        run.loader.restrict(None)
        if is_cut_short:
            warn(
                f"{self.out} stays unfinished, since the Trainer's limits let only some batches through. Run it whole."
            )
        else:
            _on_first_rank(partial(self._finish, run.origin, len(run.done) + sum(counts)))

    def _finish(self, origin: Origin, expected: int) -> None:
        parts = self._store.workspace.parts()
        ids = [number for part in parts for number in part.ids]
        if not len(ids) == len(set(ids)) == expected:
            raise DataError(
                f"{self.out} holds {len(ids):,} samples, but the ranks wrote {expected:,}. Give a place that all nodes "
                "share, and that no other job writes to."
            )
        self._store.finish(parts, origin)
        open_files.close_all()
        self._store.workspace.remove()


class _Run:
    """One rank's share of one prediction."""

    def __init__(self, loader: EvalLoader, origin: Origin, done: Ids, *, writes: bool) -> None:
        self.loader = loader
        self.origin = origin
        self.done = done
        self.written = 0
        self._writes = writes
        self._is_done = np.zeros(len(loader.indexed_data), bool)
        self._is_done[done] = True
        # Every rank needs a batch, so a few samples that are done may have to be predicted again.
        remaining = np.flatnonzero(~self._is_done)
        self.ids = np.union1d(remaining, np.sort(done)[: _FILLERS_PER_RANK * loader.driver.ranks().size])
        self._part: PartFile | None = None
        self._uses_of_key = Counter[str]()  # in that part

    def add(self, outputs: Any, store: Store) -> None:
        records = self.loader.latest_records
        rows = rows_of(outputs, [record.key for record in records])
        if self._part is None or self._part.size >= _PART_BYTES or len(self._part.ids) >= _PART_SAMPLES:
            self._part = store.workspace.new_part()
            self._uses_of_key.clear()
        ids, pieces = [], []
        for record, row in zip(records, rows, strict=True):
            number = int(self.ids[record.id])
            if self._writes and not self._is_done[number]:
                values = {**(record.geometry or {}), **row}
                values |= {name: np.asarray(values[name]).tolist() for name in GEOMETRY if name in values}
                prediction = Prediction(number, record.key, record.target, values)
                pieces.append(store.encoded(prediction, self.origin, self._uses_of_key[record.key]))
                self._uses_of_key[record.key] += 1
                ids.append(number)
        if ids:
            self._part.append(ids, b"".join(pieces))
            self.written += len(ids)


def _origin(loader: EvalLoader) -> Origin:
    data = loader.indexed_data
    sources = [part.source.whole if isinstance(part.source, Matched) else part.source for part in data.parts]
    provenance = _on_first_rank(lambda: list(map(provenance_to_store, sources)))
    return Origin(data.target_kind, loader.class_names, provenance)


def _settings_digest(loader: EvalLoader, origin: Origin) -> str:
    """Fingerprints that only some runs know, and the data's place, are left out."""
    rendering = loader.rendering
    recipe = repr(rendering.recipe)
    if isinstance(rendering.recipe, UserTransform):
        is_albumentations = library_of(rendering.recipe.transform) == "albumentations"
        recipe = "AlbumentationsTransform" if is_albumentations else "UserTransform"
    data = [[own["data"], own["sizes"], own.get("files")] for own in origin.provenance]
    chosen = [part.choice_digest() for part in loader.indexed_data.parts if part.chosen is not None]
    reading = rendering.config.reading.digest()
    return digest_of(data, len(loader.indexed_data), reading, recipe, repr(rendering.framing), *chosen)


def _weights_digest(model: torch.nn.Module) -> str:
    """Look at the start of each tensor: enough to tell two checkpoints apart, and quick for any size."""
    tensors = (value for value in model.parameters() if type(value.data) is torch.Tensor and not value.is_meta)
    return digest_of([tensor.detach().flatten()[:_WEIGHTS_LOOKED_AT].float().tolist() for tensor in tensors])


def _from_all_ranks(value: T) -> list[T]:
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _on_first_rank(job: Callable[[], T]) -> T:
    """Every rank gets the result or the error, so that none waits for one that has stopped."""
    outcome: list[Any] = [None]
    if not is_distributed() or dist.get_rank() == 0:
        try:
            outcome = [job()]
        except (DataError, OSError) as error:
            outcome = [error]
    if is_distributed():
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
