"""Programs that the tests start as processes of their own: `python -m tests.helpers.jobs NAME ARGUMENTS...`."""

import atexit
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytorch_lightning as pl
import torch.distributed as dist

from tests.helpers.reading import identities, module
from tests.helpers.scraped import captioned
from tests.helpers.training import Recorder, trainer
from wdsmodule.writing.team import end_gloo_group


class Interrupt(pl.Callback):
    def __init__(self, step, sign):
        self.step, self.sign = step, sign

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            os.killpg(0, self.sign)  # as a scheduler, or Ctrl-C in a terminal, signals the whole group
            time.sleep(20)


def end_process_group():
    """Lightning leaves Gloo's threads running, and one that still frees a tensor aborts the exiting process."""
    if dist.is_initialized():
        end_gloo_group()


class EndsProcessGroup(pl.Callback):
    def setup(self, *_, **__):
        atexit.register(end_process_group)


def fit(data, log, sign, strategy="ddp"):
    """Two ranks with workers and a checkpoint every three steps, which get a signal at step eight."""
    saver = pl.callbacks.ModelCheckpoint(log, "last", every_n_train_steps=3, enable_version_counter=False)
    callbacks = [saver, Interrupt(8, int(sign))] if int(sign) else [saver]
    fitter = trainer(2, strategy=strategy, max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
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


class Killed(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def mixture_in_buckets(log, cache_gb, killed_at, url):
    """Under torchrun, with a cache for each node. It goes on from its checkpoint if there is one."""
    nodes, checkpoint = int(os.environ["WORLD_SIZE"]), Path(log) / "last.ckpt"
    choice = {"train_weights": [3, 2], "train_filter": "score >= 2", "batch_size": 16, "num_workers": 1}
    cache = {"cache_dir": f"{log}/cache {os.environ['RANK']}", "cache_gb": float(cache_gb)}
    saver = pl.callbacks.ModelCheckpoint(log, "last", every_n_train_steps=30, enable_version_counter=False)
    callbacks = [saver, Killed(int(killed_at))]
    trainer(strategy="ddp", num_nodes=nodes, callbacks=callbacks, enable_checkpointing=True).fit(
        Recorder(f"{log}/on {nodes}"),
        captioned([f"{url}/a/", f"{url}/b/"], **choice, **cache),
        ckpt_path=checkpoint if checkpoint.exists() else None,
    )


SIGNALS = (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN + 3)


def signalled(data, log, method):
    """Every process gets signals that this one handles, as from a scheduler. Then this one alone is killed."""

    def handle(*_):
        with open(f"{log}/handled", "a") as file:
            print(os.getpid(), file=file)

    for sign in SIGNALS:
        signal.signal(sign, handle)
    loader = module(data, num_workers=2, multiprocessing_context=method).train_dataloader()
    for epoch in range(3):
        for step, batch in enumerate(loader):
            record(log, 0, batch)
            for sign in SIGNALS if (epoch, step) == (0, 2) else ():
                os.killpg(0, sign)
    os.kill(os.getpid(), signal.SIGKILL)


def restarted(data, log):
    """Under torchrun: the first attempt dies after rank 1 has taken more of rank 0's orders than rank 0 gave."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(dist.rendezvous("env://"))
    # Gloo's own keys have to be kept apart too, or it would connect to the dead processes.
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    type(dist.group.WORLD).get_group_store = lambda group: store  # ours are left to ourselves
    if attempt == "0":
        threading.Timer(5, os._exit, [1]).start()
        for _ in range(1 + rank):
            next(iter(module(data).train_dataloader()))
        time.sleep(60)
    for batch in module(data).train_dataloader():
        record(log, rank, batch)
    dist.barrier()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]](*sys.argv[2:])
    end_process_group()
