"""Real Trainers that write down what every rank receives."""

import json
import os
from collections import defaultdict
from inspect import signature
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch

from tests.helpers.processes import free_port
from tests.helpers.reading import identities

# Lightning 2.5 has no such argument.
WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in signature(pytorch_lightning.Trainer.fit).parameters else {}


class Recording:
    def __init__(self, log):
        super().__init__()
        self.log_dir = Path(log)
        self.log_dir.mkdir(parents=True, exist_ok=True)
        self.weight = torch.nn.Parameter(torch.ones(1))

    def record(self, split, batch):
        entry = {"split": split, "epoch": self.current_epoch, "dtype": str(batch["image"].dtype)}
        with open(self.log_dir / f"rank{self.global_rank}.jsonl", "a") as file:
            print(json.dumps({**entry, "samples": identities(batch), "shape": batch["image"].shape[2:]}), file=file)

    def training_step(self, batch):
        self.record("train", batch)
        return (self.weight * batch["image"].mean()).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.record(f"val{dataloader_idx or ''}", batch)
        self.log("synced", 1.0, sync_dist=True, on_step=True, batch_size=1)  # hangs unless the ranks' steps are equal

    def test_step(self, batch):
        self.record("test", batch)

    def predict_step(self, batch):
        self.record("predict", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Recorder(Recording, pytorch_lightning.LightningModule):
    pass


class UnifiedRecorder(Recording, lightning.pytorch.LightningModule):
    pass


def trainer(ranks=1, package=pytorch_lightning, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    strategy = "ddp_fork" if ranks > 1 else "auto"
    defaults = {
        "accelerator": "cpu",
        "devices": ranks,
        "strategy": strategy,
        "num_sanity_val_steps": 0,
        "max_epochs": 1,
    }
    if "LOCAL_RANK" not in os.environ:
        os.environ["MASTER_PORT"] = str(free_port())
    return package.Trainer(**{**quiet, **defaults, **options})


def records(log, split="train"):
    """Each rank's entries."""
    found = defaultdict(list)
    for path in sorted(Path(log).glob("rank*.jsonl")):
        found[path.stem] = [e for e in map(json.loads, path.read_text().splitlines()) if e["split"] == split]
    return list(found.values())


def recorded(log, split="train", strict=True):
    """Each step's samples over all ranks, sorted."""
    steps = zip(*records(log, split), strict=strict)
    return [sorted(tuple(sample) for entry in step for sample in entry["samples"]) for step in steps]
