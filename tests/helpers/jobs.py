"""Programs that the tests start as processes of their own: `python -m tests.helpers.jobs NAME ARGUMENTS...`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch.distributed as dist

from tests.helpers.reading import identities, module
from tests.helpers.training import Recorder, trainer


class Interrupt(pl.Callback):
    def __init__(self, step, sign):
        self.step, self.sign = step, sign

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            os.killpg(0, self.sign)  # as a scheduler, or Ctrl-C in a terminal, signals the whole group
            time.sleep(20)


def fit(data, log, sign):
    """Two ranks with workers and a checkpoint every three steps, which get a signal at step eight."""
    saver = pl.callbacks.ModelCheckpoint(log, "last", every_n_train_steps=3, enable_version_counter=False)
    callbacks = [saver, Interrupt(8, int(sign))] if int(sign) else [saver]
    fitter = trainer(2, strategy="ddp", max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
    fitter.fit(Recorder(log), module(data, data, num_workers=1))


def record(log, rank, batch):
    Path(log).mkdir(exist_ok=True)
    with open(f"{log}/rank{rank}.jsonl", "a") as file:
        print(json.dumps({"split": "train", "samples": identities(batch)}), file=file)


def nodes(data, log):
    """Under torchrun: a Trainer on two nodes, and then a plain loop that is stopped and restored."""
    options = {"strategy": "ddp", "num_nodes": 2, "max_epochs": 2}
    trainer(**options).fit(Recorder(f"{log}/trainer"), module(data, data))
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    first, second = module(data).train_dataloader(), module(data).train_dataloader()
    for _, batch in zip(range(2), first, strict=False):
        record(f"{log}/plain", dist.get_rank(), batch)
    second.load_state_dict(first.state_dict())
    for epoch in range(2):
        second.sampler.set_epoch(epoch)
        for batch in second:
            record(f"{log}/plain", dist.get_rank(), batch)
    dist.barrier()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    {"fit": fit, "nodes": nodes}[sys.argv[1]](*sys.argv[2:])
