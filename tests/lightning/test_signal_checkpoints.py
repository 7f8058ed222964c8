"""SLURM's requeue saves a checkpoint from a signal handler, and so at any line."""

import sys
from copy import deepcopy

import pytest
import torch
from pytorch_lightning.loops import fit_loop, progress, training_epoch_loop

from tests.helpers.making import write_shards
from tests.helpers.reading import global_batches, module, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule.lightning import trainer as glue
from wdsmodule.loading import resume, train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(280)]

WATCHED = {module.__file__ for module in (fit_loop, training_epoch_loop, progress, resume, train, glue)}


def checkpoints_at_every_line(fitter, model, dm):
    """Return a checkpoint of each state that the counters pass through, with the batches begun by then."""
    found, traced = {}, set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in WATCHED:
            return None
        traced.add(frame.f_code.co_filename)
        loop = fitter.fit_loop
        if event == "line" and loop._combined_loader is not None and fitter.optimizers:
            counters = loop.epoch_progress, loop.epoch_loop.batch_progress, fitter.global_step
            if (state := repr((counters, dm.state_dict()))) not in found:
                found[state] = deepcopy(fitter._checkpoint_connector.dump_checkpoint()), model.steps_begun
        return trace

    sys.settrace(trace)
    try:
        fitter.fit(model, dm)
    finally:
        sys.settrace(None)
    assert traced == WATCHED
    return list(found.values())


class Counting(Recorder):
    steps_begun = 0

    def training_step(self, batch):
        self.steps_begun += 1
        return super().training_step(batch)


@pytest.mark.parametrize(
    ("options", "validates"), [({"max_epochs": 3}, True), ({"max_epochs": -1, "max_steps": 6}, False)], ids=str
)
def test_a_checkpoint_from_any_line_resumes_at_the_next_batch_or_the_one_under_way(tmp_path, options, validates):
    shards = write_shards(tmp_path / "shards", [12])
    paths = (shards, shards if validates else None)
    reference = global_batches(train_loaders(1, shards), epochs=4)
    saved = checkpoints_at_every_line(trainer(**options), Counting(tmp_path / "whole"), module(*paths))
    wrong = []
    for place, (checkpoint, begun) in enumerate(saved):
        batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        if (trained := batches["total"]["processed"]) > 4:
            break
        torch.save(checkpoint, path := tmp_path / f"{place}.ckpt")
        trainer(**options).fit(Recorder(tmp_path / str(place)), module(*paths), ckpt_path=path)
        rest = recorded(tmp_path / str(place))
        # Between the optimizer's step and Lightning's count of the batch, max_steps counts that batch already.
        end = 6 - (checkpoint["global_step"] - trained if "max_steps" in options else 0)
        if rest != reference[trained:end] or begun - trained > 1:
            wrong.append(
                ([reference.index(b) for b in rest], checkpoint["loops"]["fit_loop"]["epoch_progress"], batches)
            )

    assert len(saved) > 80
    assert not wrong, "\n".join(map(str, wrong))
