"""The jobs of jobs.py as users meet them: under a Trainer, and in `wdsmodule bench`."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytorch_lightning as pl
import torch
import yaml
from jsonargparse import auto_cli

import wdsmodule
from benchmarks.data import Data
from benchmarks.jobs import JOBS
from benchmarks.race import apart, machine, print_table

_EPOCHS = 3  # of which the first is not timed


class _Idle(pl.LightningModule):
    """It only takes its batches, and notes when each epoch ends."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.ends: list[float] = []

    def training_step(self, batch: Any) -> None:
        pass

    def on_train_epoch_end(self) -> None:
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> None:
        pass


class JobDataModule(wdsmodule.ImageDataModule):
    """Lets a config name a job, whose transform YAML could not always spell."""

    def __init__(self, job: str, jpegs: str, scratch: str, samples: int, workers: int) -> None:
        arguments = JOBS[job].datamodule_arguments(Data(Path(jpegs), Path(scratch), samples))
        super().__init__(**arguments, num_workers=workers, cache_dir=Path(scratch) / "cache")


def _seconds_under_a_trainer(loader: Iterable[Any] | None = None, **job: Any) -> float:
    torch.set_num_threads(1)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=_EPOCHS, barebones=True)
    trainer.fit(model := _Idle(), loader, datamodule=JobDataModule(**job) if job else None)
    return model.ends[-1] - model.ends[0]


def _speedup_in_bench(config: Path, workers: int) -> Any:
    return wdsmodule.bench(config, workers=[workers], seconds=1.5)["speedup_per_cpu_s"]


def interfaces(jpegs: Path, *, only: list[str] | None = None, samples: int = 1000, workers: int = 2) -> None:
    """Print each job's speed against a stock DataLoader as Markdown.

    Args:
        jpegs: A folder of JPEGs, which is only read.
        only: Some of the jobs in jobs.py.
        samples: The images of an epoch.
        workers: Of both loaders.
    """
    print(f"{machine()}; {samples:,} images, {workers} workers.\n")
    rows = [["Work", "Under a Trainer, per second", "In `bench`, per CPU-second"]]
    with TemporaryDirectory(prefix="wdsmodule-interfaces-") as scratch:
        data, config = Data(jpegs, Path(scratch), samples), Path(scratch) / "job.yaml"
        for name in only or JOBS:
            job = {"job": name, "jpegs": str(jpegs), "scratch": scratch, "samples": samples, "workers": workers}
            stock = apart(partial(_seconds_under_a_trainer, JOBS[name].stock_loader(data, workers)))
            ours = apart(partial(_seconds_under_a_trainer, None, **job))
            config.write_text(yaml.safe_dump({"class_path": "benchmarks.interfaces.JobDataModule", "init_args": job}))
            rows.append([JOBS[name].title, f"{stock / ours:.2f}", apart(partial(_speedup_in_bench, config, workers))])
    print_table(rows)


if __name__ == "__main__":
    auto_cli(interfaces)
