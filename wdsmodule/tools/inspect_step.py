"""`wdsmodule inspect CHECKPOINT --step N`."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from wdsmodule.config.rules import PathName
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.ids import Ids
from wdsmodule.loading.driver import FixedDriver
from wdsmodule.loading.resume import Mark, mark_at
from wdsmodule.sample import BadSample, Sample
from wdsmodule.sampling.schedule import Ranks, Task
from wdsmodule.tools.inputs import load_datamodule
from wdsmodule.tools.sheet import Tile, batch_tiles, draw_sheet

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_MOST_TILES = 1024
_GIVE_CONFIG = "Name the run's config after the checkpoint"


def inspect_step(
    path: PathName, configs: Sequence[str | Path], step: int | None, grid: PathName | None, cache_dir: PathName | None
) -> dict[str, Any]:
    if step is None:
        raise ConfigError(f"{path} is a checkpoint. Say which of its run's steps to show, with --step.")
    checkpoint = _loaded(path)
    dm, state = _datamodule(path, checkpoint, configs)
    mark = mark_at([Mark(**fields) for fields in state.get("marks", ())], step)
    if mark is None:
        raise ConfigError(
            f"{path} does not know the batches of step {step:,}: it was saved by an earlier release, or its order has "
            "changed since. Take a checkpoint from before the change; for an earlier release's, call loader.batch_at."
        )
    dm.cache_dir = cache_dir or dm.cache_dir
    dm.load_state_dict(state)
    samples: list[dict[str, Any]] = []
    tiles: list[Tile] = []
    for rank in range(mark.ranks):
        dm.plain_driver = FixedDriver(Ranks(rank, mark.ranks, mark.nodes))
        loader = dm.train_dataloader()
        data = loader.indexed_data
        if data is None:
            raise ConfigError(f"{path} is of a run that streamed its data, whose steps cannot be found again.")
        for number in mark.batches:
            batch, records = loader.replayed(mark.epoch, number)
            scheduled = loader.schedule().step(Task(mark.epoch, number, number + 1)).ids
            described = _described(data, np.array([record.id for record in records]), scheduled)
            samples += [{"rank": rank, "batch": number, **sample} for sample in described]
            if grid is not None and len(tiles) < _MOST_TILES:
                tiles += batch_tiles(dm, loader, batch, most=_MOST_TILES - len(tiles))
    excluded = loader.rendering.config.selection.exclude
    replaced = [sample["replaces"] for sample in samples if "replaces" in sample]
    if bad := [key for key in replaced if key not in excluded]:
        warn(f"{listed(bad)} cannot be read, and others are listed instead. If they broke later, they were trained on.")
    if step >= checkpoint["global_step"]:
        warn(
            f"Step {step:,} comes after the checkpoint, so the run is taken to have gone on without a break. "
            "If it was resumed or changed in between, give a later checkpoint."
        )
    if excluded.digest != mark.excluded:
        warn(
            f"Step {step:,} was trained with other keys in exclude, so those samples differ. Name a config with those."
        )
    if grid is not None:
        draw_sheet(tiles, Path(grid))
    dm.teardown()
    return {"step": step, "epoch": mark.epoch, "ranks": mark.ranks, "step_samples": samples}


def _described(data: Dataset, delivered: Ids, scheduled: Ids) -> Iterator[dict[str, str]]:
    roots = {part.source.origin: part.source.contents.file_root for part in data.parts}

    def sample_of(number: int) -> Sample | BadSample:
        (example,) = data.read(np.array([number]))
        return example if isinstance(example, BadSample) else example.sample

    for number, meant in zip(delivered.tolist(), scheduled.tolist(), strict=True):
        sample = sample_of(number)
        root = roots.get(sample.origin)
        described = {"key": sample.key, "file": os.path.join(root, sample.key) if root else sample.origin}
        yield described if number == meant else {**described, "replaces": sample_of(meant).key}


def _loaded(path: PathName) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise ConfigError(
            f"{path} is damaged, or holds objects that only unpickling would load. "
            "Load it in Python, and call loader.batch_at(epoch, step)."
        ) from None


def _datamodule(
    path: PathName, checkpoint: dict[str, Any], configs: Sequence[str | Path]
) -> tuple[ImageDataModule, dict[str, Any]]:
    states = [(name, value) for name, value in checkpoint.items() if isinstance(value, dict) and "cut_short" in value]
    if not states:
        raise ConfigError(f"{path} has no state of a DataModule. Give one that trainer.fit(model, datamodule) saved.")
    name, state = states[0]
    if configs:
        return load_datamodule(*configs), state
    from wdsmodule.lightning import presets

    saved = checkpoint.get("datamodule_hyper_parameters")
    if not hasattr(presets, name) or not saved:
        raise ConfigError(f"{path} cannot make a {name} by itself. {_GIVE_CONFIG}.")
    try:
        arguments = {argument: value for argument, value in saved.items() if not argument.startswith("_")}
        return getattr(presets, name)(**arguments), state
    except ConfigError as error:
        raise ConfigError(f"{error} {_GIVE_CONFIG}, if you use the command.") from None
