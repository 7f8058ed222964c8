"""Accelerate's usual idioms, on two ranks."""

import json
import os
from functools import partial

import pytest
import torch
from accelerate import Accelerator

from tests.helpers.making import write_shards
from tests.helpers.processes import exit_codes, free_port
from tests.helpers.reading import identities, module, number, numbers
from wdsmodule import for_accelerate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(200)]


def loop(root, name, rank, port):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({own: str(value) for own, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    dm = module(root / "train", root / "val")
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    train, val = (for_accelerate(own, accelerator) for own in (dm.train_dataloader(), dm.val_dataloader()))
    if name == "resumed":
        accelerator.load_state(root / "state")
        next(iter(train))
    seen = {"steps": [], "numbers": [], "keys": []}
    for epoch in range(train.epoch, 2):
        for batch in train:
            with accelerator.accumulate(model):
                seen["steps"].append([identities(batch), accelerator.sync_gradients])
            if (name, epoch, train.step) == ("whole", 0, 2):
                accelerator.save_state(root / "state")
    if rank == 0:
        seen["alone"] = numbers(val.alone())
    for batch in val:
        gathered, _ = accelerator.gather_for_metrics((torch.tensor(numbers([batch])), batch["image"]))
        seen["numbers"] += gathered.tolist()
        seen["keys"] += accelerator.gather_for_metrics(batch["key"])
    (root / f"{name}{rank}.json").write_text(json.dumps(seen))


def test_state_accumulation_and_metrics(tmp_path):
    write_shards(tmp_path / "train", [30])
    write_shards(tmp_path / "val", [11], first=30)
    for name in ("whole", "resumed"):
        port = free_port()
        assert exit_codes(*(partial(loop, tmp_path, name, rank, port) for rank in range(2))) == [0, 0]

    for rank in range(2):
        whole, resumed = (json.loads((tmp_path / f"{name}{rank}.json").read_text()) for name in ("whole", "resumed"))
        assert [syncs for _, syncs in whole["steps"]] == [False, True, False, True, True] * 2
        assert resumed["steps"] == whole["steps"][2:]
        assert whole["numbers"] == list(map(number, whole["keys"]))
        assert sorted(whole["numbers"]) == list(range(30, 41))
        assert rank or whole["alone"] == list(range(30, 41))
