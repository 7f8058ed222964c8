"""The callback that stores predictions, and the digests that tell whether it may continue an unfinished output."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from wdsmodule.config import rules
from wdsmodule.dataset.joins import Matched
from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats.written import provenance_of, provenance_to_store
from wdsmodule.hashing import digest_of
from wdsmodule.lightning.base import CallbackBase
from wdsmodule.lightning.trainer import recount_prediction_batches
from wdsmodule.loading.batch import SampleRecord
from wdsmodule.loading.eval import EvalLoader
from wdsmodule.loading.render import GEOMETRY
from wdsmodule.sampling.evaluation import REHEARSALS
from wdsmodule.storage.location import local_path
from wdsmodule.transforms.user_transform import UserTransform, library_of
from wdsmodule.writing.outputs import rows_of, single_precision
from wdsmodule.writing.predictions import PredictionOutput, Progress, store_at
from wdsmodule.writing.stores import Origin, Prediction
from wdsmodule.writing.team import Team
from wdsmodule.writing.workspace import Job

T = TypeVar("T")

_WEIGHTS_LOOKED_AT = 256  # of each tensor


log = logging.getLogger("wdsmodule")


@dataclass
class _Run:
    """One rank's share of one prediction."""

    team: Team
    loader: EvalLoader
    output: PredictionOutput
    progress: Progress
    writes: bool
    rehearsed: list[list[Prediction]] = field(default_factory=list)

    @property
    def is_rehearsing(self) -> bool:
        return bool(self.progress.stored_batch) and len(self.rehearsed) < REHEARSALS


class SampleWriter(CallbackBase):
    """Stores what `predict_step` returns for each sample exactly once, under its key, on any number of ranks.

    Args:
        out: A directory for WebDataset shards, or a file that ends in .csv, .jsonl or .parquet. All nodes must see it.
        overwrite: Replace an earlier output, and an unfinished one of other data, settings or results.
        compare_rows: Continue an unfinished output only if a stored batch comes out the same again.
    """

    def __init__(self, out: str | Path, *, overwrite: bool = False, compare_rows: bool = True) -> None:
        self.out = Path(local_path(os.fspath(rules.path("out", out))))
        self.overwrite = overwrite
        self.compare_rows = compare_rows
        self._store = store_at(self.out)
        self._run: _Run | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Refuse to replace anything before the model and the checkpoint are loaded."""
        if stage == "predict":
            Team.of_process_group().on_first(self._refuse_earlier_output)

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
        team = Team.of_process_group()
        loader.keeps_records = True
        loader.deliver_all()
        origin = _origin_of(loader, team)
        draws = self._on_first(team, partial(self._draws_of_job, loader))
        loader.fixed_draw = int(draws["draw"])
        job = {**_job_of(loader, origin, pl_module), **draws}
        output = PredictionOutput(self._store, job, origin, len(loader.indexed_data))
        progress = self._on_first(team, partial(output.take_over, overwrite=self.overwrite))
        # The ranks of a tensor-parallel group get the same batches, and only its first one writes.
        replica = loader.driver.ranks().rank
        self._run = _Run(team, loader, output, progress, writes=team.gathered(replica).index(replica) == team.rank)
        if progress.stored_batch:
            proven = np.array(list(progress.stored_batch)[: loader.batch_size])
            loader.continue_with(np.flatnonzero(~progress.is_done), proven)
            recount_prediction_batches(trainer)

    def _draws_of_job(self, loader: EvalLoader) -> Job:
        """Random steps of the user's go on with the draws that an unfinished output of that seed was begun with."""
        config = loader.rendering.config
        if not loader.rendering.recipe.is_users_code and not config.batches.runs_users_code:
            return {"draw": "0"}
        earlier, seed = self._store.workspace.job(), str(config.ordering.seed)
        is_continued = earlier is not None and earlier.get("seed", seed) == seed
        return {"seed": seed, "draw": (earlier or {}).get("draw", "0") if is_continued else str(loader.upcoming_draw())}

    def _on_first(self, team: Team, job: Callable[[], T]) -> T:
        return team.on_first(self._store.workspace.explaining_errors(self.out)(job))

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        run = self._run
        assert run is not None
        predictions = _predictions(run.loader.latest_records, outputs)
        if run.is_rehearsing:
            run.rehearsed.append(predictions)
            if run.is_rehearsing:
                return
            if new_progress := self._on_first(run.team, partial(self._judge_rehearsal, run)):
                run.progress = new_progress
                run.loader.deliver_all()
                recount_prediction_batches(trainer)
        elif run.writes:
            with self._store.workspace.explaining_errors(self.out):
                run.output.add(run.progress, predictions, single_precision(outputs))

    def _judge_rehearsal(self, run: _Run) -> Progress | None:
        """Return the progress of a new beginning, if the stored rows cannot be kept."""
        if not self.compare_rows:
            return None
        verdict = run.output.compare(run.progress, *run.rehearsed)
        if verdict.changed:
            return run.output.begin_anew(
                f"a model, transforms or data that gave other values of {listed(verdict.changed)}",
                overwrite=self.overwrite,
                other_remedy=" If the values differ only by chance or by the batch's size, pass compare_rows=False.",
            )
        if verdict.random:
            log.warning(
                f"{self.out} is continued. {listed(verdict.random)} come out differently each time, and the stored "
                "values are within that spread."
            )
        return None

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        run, self._run = self._run, None
        assert run is not None
        is_cut_short = trainer.num_predict_batches[0] < len(run.loader)
        parts, counts = zip(*run.team.gathered((run.output.parts_of_rank, run.output.written)), strict=True)
        run.loader.keeps_records, run.loader.fixed_draw = False, None
        run.loader.deliver_all()
        if is_cut_short:
            warn(
                f"{self.out} stays unfinished, since the Trainer's limits let only some batches through. Run it whole."
            )
        else:
            self._on_first(run.team, partial(run.output.finish, run.progress, set().union(*parts), sum(counts)))


def _predictions(records: Sequence[SampleRecord], outputs: Any) -> list[Prediction]:
    predictions = []
    for record, row in zip(records, rows_of(outputs, [record.key for record in records]), strict=True):
        values = {**(record.geometry or {}), **row}
        values |= {name: np.asarray(values[name]).tolist() for name in GEOMETRY if name in values}
        predictions.append(Prediction(record.id, record.key, record.target, values))
    return predictions


def _origin_of(loader: EvalLoader, team: Team) -> Origin:
    data = loader.indexed_data
    sources = [part.source.whole if isinstance(part.source, Matched) else part.source for part in data.parts]
    return Origin(data.target_kind, loader.class_names, team.on_first(lambda: list(map(provenance_to_store, sources))))


def _job_of(loader: EvalLoader, origin: Origin, model: torch.nn.Module) -> Job:
    """Return the digests of all that decides the output. All ranks call this, since sharded weights are gathered.

    "data or settings" and "weights" must stay as release 0.2 computed them, so that its outputs can be continued.
    """
    whole = [value for value in model.parameters() if type(value.data) is torch.Tensor and not value.is_meta]
    sharded = (value.full_tensor() for value in model.parameters() if hasattr(value, "full_tensor"))
    return {
        "data or settings": _settings_digest(loader, origin),
        "weights": _weights_digest(whole),
        "sharded weights": _weights_digest(sharded),
        "joined data": _joins_digest(loader),
    }


def _settings_digest(loader: EvalLoader, origin: Origin) -> str:
    """Fingerprints that only some runs know, and the data's place, are left out."""
    rendering = loader.rendering
    recipe = repr(rendering.recipe)
    if isinstance(rendering.recipe, UserTransform):
        is_albumentations = library_of(rendering.recipe.transform) == "albumentations"
        recipe = "AlbumentationsTransform" if is_albumentations else "UserTransform"
    data = [[source["data"], source["sizes"], source.get("files")] for source in origin.provenance]
    chosen = [part.choice_digest() for part in loader.indexed_data.parts if part.chosen is not None]
    config = rendering.config
    image_root = config.by_split.get("image_root", config.reading.image_root)  # stored jobs digest all splits' roots
    reading = replace(config.reading, image_root=image_root).digest()  # type: ignore[arg-type]
    columns = [repr(config.reading.columns)] if config.reading.columns else []
    return digest_of(data, len(loader.indexed_data), reading, recipe, repr(rendering.framing), *chosen, *columns)


def _joins_digest(loader: EvalLoader) -> str:
    joins = [join for part in loader.indexed_data.parts for join in part.joins]
    provenance = [provenance_of(source) for joined in joins for source in joined.sources]
    ways = [(joined.join.on, joined.join.strip, joined.join.unmatched) for joined in joins]
    return digest_of([[source["data"], source["sizes"], source.get("files")] for source in provenance], ways)


def _weights_digest(tensors: Iterable[torch.Tensor]) -> str:
    """Digest only the start of each tensor: enough to tell two checkpoints apart, and quick for any size."""
    return digest_of([tensor.detach().flatten()[:_WEIGHTS_LOOKED_AT].float().tolist() for tensor in tensors])
