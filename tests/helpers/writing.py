"""Predictions that a SampleWriter stores, and ways to see what a writer left."""

import os
import signal

import pytorch_lightning as pl
import torch

from tests.helpers.reading import module
from tests.helpers.training import trainer
from wdsmodule import SampleWriter


class Predicting(pl.LightningModule):
    def __init__(self, outputs, die_at=None, weight=1.0):
        super().__init__()
        self.outputs, self.die_at, self.predicted = outputs, die_at, []
        self.weight = torch.nn.Parameter(torch.tensor(weight))

    def predict_step(self, batch, batch_idx):
        if batch_idx == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.predicted += batch["key"]
        return self.outputs(batch)


def halved(batch):
    return {"latents": batch["image"][:, :, ::2, ::2]}


def predict(data, out, outputs=halved, ranks=1, overwrite=False, model=None, train=None, **options):
    model = model or Predicting(outputs)
    callbacks = [SampleWriter(out, overwrite=overwrite)]
    trainer(ranks, callbacks=callbacks).predict(
        model, module(train, predict_dir=data, **options), return_predictions=False
    )
    return model


def by_key(path, column="image", **options):
    batches = module(None, path, **options).val_dataloader()
    pairs = [pair for batch in batches for pair in zip(batch["key"], batch[column], strict=True)]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def assert_holds_latents_of(out, data):
    expected = {name: image[:, ::2, ::2] for name, image in by_key(data).items()}
    torch.testing.assert_close(by_key(out), expected, rtol=0, atol=0)
    torch.testing.assert_close(by_key(out, "target"), by_key(data, "target"))


def files_of(directory):
    return {str(path.relative_to(directory)): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}
