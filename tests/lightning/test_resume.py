"""Every resumed sequence is compared with the uninterrupted one, pixels included."""

import shutil
from itertools import islice

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from tests.helpers.making import npy, write_files, write_folders, write_shards
from tests.helpers.reading import global_batches, ids_of, logs, module, noisy, train_loaders
from tests.helpers.training import Recorder, UnifiedRecorder, recorded, trainer
from wdsmodule import ConfigError, pack
from wdsmodule.formats.shard_list import ShardSource

pytestmark = pytest.mark.timeout(280)


class Saving:
    """Saves a checkpoint at every moment at which one can be, named after the batches trained on by then."""

    def __init__(self, directory, trained=0):
        self.directory, self.trained = directory, trained

    def save(self, trainer, moment):
        trainer.save_checkpoint(self.directory / f"{self.trained}-{moment}.ckpt")

    def on_before_backward(self, trainer, *_):
        self.save(trainer, "mid_step")

    def on_train_batch_end(self, trainer, *_):
        self.trained += 1
        self.save(trainer, "batch_end")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_start(self, trainer, _):
        self.save(trainer, "epoch_start")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch_end")

    def on_train_end(self, trainer, _):
        self.save(trainer, "train_end")


class Saver(Saving, pl.Callback):
    pass


class UnifiedSaver(Saving, lightning.pytorch.Callback):
    pass


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [5, 14, 7])


def trained_by(checkpoint, options):
    """The batches of an unfinished accumulated step are trained on again."""
    batches = int(checkpoint.stem.partition("-")[0])
    return batches - batches % options.get("limit_train_batches", 4) % options.get("accumulate_grad_batches", 1)


def fit(directory, dm, checkpoint=None, ranks=1, save=True, also=(), **options):
    trained = trained_by(checkpoint, options) if checkpoint else 0
    callbacks = [Saver(directory, trained)] * save + list(also)
    trainer(ranks, callbacks=callbacks, **options).fit(Recorder(directory), dm, ckpt_path=checkpoint)
    return recorded(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "options"),
    [
        ("max_epochs", {}),
        ("max_steps", {}),
        ("max_epochs", {"accumulate_grad_batches": 3}),
        ("max_steps", {"accumulate_grad_batches": 2, "limit_val_batches": 0}),
        ("max_epochs", {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}),
        ("max_steps", {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        ("max_epochs", {"limit_train_batches": 3, "limit_val_batches": 0}),
        ("max_steps", {"limit_train_batches": 3, "accumulate_grad_batches": 2, "val_check_interval": 1}),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_exactly_and_so_does_every_one_after_it(tmp_path, shards, length, options):
    steps = options.get("limit_train_batches", 4)
    updates = -(-steps // options.get("accumulate_grad_batches", 1))
    options = {
        **options,
        **({"max_epochs": 3} if length == "max_epochs" else {"max_epochs": -1, "max_steps": 3 * updates}),
    }
    reference = global_batches(train_loaders(1, shards), epochs=8)
    endless = [batch for epoch in range(8) for batch in reference[4 * epoch :][:steps]]

    def resume(checkpoint, save):
        trained = trained_by(checkpoint, options)
        rest = fit(checkpoint.with_suffix(""), module(shards, shards, val_size=2), checkpoint, save=save, **options)
        assert rest == endless[trained:][: len(rest)], checkpoint
        return trained + len(rest)

    assert fit(tmp_path / "whole", module(shards, shards, val_size=2), **options) == endless[: 3 * steps]
    for first in sorted((tmp_path / "whole").glob("*.ckpt")):
        trained = int(first.stem.partition("-")[0])
        again = trained in (1, steps)
        if trained <= 2 * steps:
            assert resume(first, save=again) == 3 * steps, first
        for second in sorted(first.with_suffix("").glob("*.ckpt")):
            if int(second.stem.partition("-")[0]) in (trained, trained + 1, 2 * steps):
                assert resume(second, save=False) == 3 * steps, second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "moment"),
    [(2, 1, "2-batch_end"), (1, 2, "4-batch_end"), (2, 3, "6-batch_end"), (3, 2, "4-epoch_end")],
)
def test_a_resume_on_other_ranks_and_workers(tmp_path, shards, before, after, moment):
    whole = fit(tmp_path / "whole", module(shards, shards), ranks=before, max_epochs=2)
    dm = module(shards, shards, num_workers=2)

    assert (
        fit(tmp_path / "rest", dm, tmp_path / f"whole/{moment}.ckpt", after, False, max_epochs=2)
        == whole[int(moment[0]) :]
    )


class StopAt(pl.Callback):
    """As `max_time` and early stopping do."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 8}], ids=["epochs", "steps"])
@pytest.mark.parametrize("cause", ["max_steps", "should_stop"])
@pytest.mark.parametrize(
    ("step", "validation"), [(3, {}), (4, {}), (4, {"limit_val_batches": 0}), (6, {"val_check_interval": 2})], ids=str
)
def test_a_stopped_run_goes_on_where_it_was_and_ends_where_it_would_have(
    tmp_path, shards, step, cause, validation, length
):
    def stopped(directory, checkpoint, at):
        stop = {"max_steps": at} if cause == "max_steps" else {"also": [StopAt(at)]}
        fit(directory, module(shards, shards, val_size=2), checkpoint, **{**validation, **length, **stop})
        return [path for path in sorted(directory.glob(f"{at}-*.ckpt")) if "mid_step" not in path.name]

    whole = global_batches(train_loaders(1, shards), epochs=2)
    first = stopped(tmp_path / "first", None, step)
    second = stopped(tmp_path / "second", tmp_path / f"first/{step}-train_end.ckpt", 7)

    assert min(len(first), len(second)) >= 3
    for checkpoint in first + second:
        dm = module(shards, shards, val_size=2)
        rest = fit(checkpoint.with_suffix(""), dm, checkpoint, save=False, **validation, **length)
        assert rest == whole[int(checkpoint.name[0]) :], checkpoint


class SkipsTheRest(Recorder):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


def test_an_epoch_that_the_model_ended_early_stays_ended(tmp_path, shards):
    trainer(callbacks=[Saver(tmp_path)]).fit(SkipsTheRest(tmp_path), module(shards))
    rest = fit(tmp_path / "rest", module(shards), tmp_path / "2-epoch_end.ckpt", save=False, max_epochs=2)

    assert rest == global_batches(train_loaders(1, shards), epochs=2)[4:]


@pytest.mark.parametrize("batch_size", [4, 8, 13])
def test_a_plain_loop_is_refused_a_change_in_mid_epoch_too(shards, batch_size):
    list(islice(first := module(shards).train_dataloader(), 3))
    (second := module(shards, batch_size=batch_size).train_dataloader()).load_state_dict(first.state_dict())

    with pytest.raises(ConfigError, match="step 3 of epoch 0"):
        list(second)


def test_a_resume_under_the_unified_package(tmp_path, shards):
    options = {"package": lightning.pytorch, "max_epochs": 2}
    trainer(callbacks=[UnifiedSaver(tmp_path)], **options).fit(UnifiedRecorder(tmp_path / "whole"), module(shards))
    trainer(**options).fit(UnifiedRecorder(tmp_path / "rest"), module(shards), ckpt_path=tmp_path / "5-batch_end.ckpt")

    assert recorded(tmp_path / "rest") == recorded(tmp_path / "whole")[5:]


def test_skipped_samples_are_not_read(tmp_path, shards, monkeypatch):
    fit(tmp_path / "whole", module(shards))
    read, original = [], ShardSource.read
    monkeypatch.setattr(ShardSource, "read", lambda self, ids, *rest: read.extend(ids) or original(self, ids, *rest))
    rest = fit(tmp_path / "rest", module(shards), tmp_path / "whole/3-batch_end.ckpt")

    assert sorted(read) == ids_of(rest)
    assert len(read) == 6


def test_a_checkpoint_is_plain_data_and_follows_moved_shards(tmp_path, shards):
    whole = fit(tmp_path / "whole", module(shards, train_transform=noisy))
    checkpoint = tmp_path / "whole/1-batch_end.ckpt"
    moved = shutil.copytree(shards, tmp_path / "elsewhere", copy_function=shutil.copy)
    shutil.rmtree(shards)

    assert str(tmp_path) not in repr(torch.load(checkpoint, weights_only=True)["ImageDataModule"])
    assert fit(tmp_path / "rest", module(moved, train_transform=noisy), checkpoint) == whole[1:]


CHANGES = {
    "seed was 0 and is now 1": lambda shards: module(shards, seed=1),
    "global batch was 6 and is now 4": lambda shards: module(shards, batch_size=4),
    "global batch was 6 and is now 8": lambda shards: module(shards, batch_size=8),
    "global batch was 6 and is now 13": lambda shards: module(shards, batch_size=13),
    "26 samples before, 31 samples now": lambda shards: module(write_shards(shards, [5, 14, 12])),
    "26 samples before, 26 samples now": lambda shards: module(write_shards(shards, [5, 14, 7], first=50)),
    "train_size was 0": lambda shards: module(shards, train_size=30),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_in_mid_epoch(tmp_path, shards, change):
    fit(tmp_path / "whole", module(shards))

    with pytest.raises(ConfigError, match=f"{change}.*on_changed_resume='continue'"):
        fit(tmp_path / "rest", CHANGES[change](shards), tmp_path / "whole/3-batch_end.ckpt", max_epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["epoch_end", "batch_end", "validation", "train_end"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_named_and_taken_up_at_an_epochs_end(tmp_path, shards, change, moment):
    val = write_shards(tmp_path / "val", [2])
    (first := module(shards)).val_dir = val
    fit(tmp_path / "whole", first)
    (dm := CHANGES[change](shards)).val_dir = val
    dm.on_changed_resume = "continue" if "samples before" in change else "raise"

    with logs(change):
        rest = fit(tmp_path / "rest", dm, tmp_path / f"whole/4-{moment}.ckpt", save=False, max_epochs=2)

    assert list(map(len, rest)) == [dm.batch_size] * len(dm.train_dataloader())
    assert len(set(ids_of(rest))) == min(len(ids_of(rest)), len(dm.train_ds)) or dm.train_size


def test_an_unset_seed_is_taken_from_the_checkpoint(tmp_path, shards, monkeypatch):
    whole = fit(tmp_path / "whole", module(shards), max_epochs=2)
    monkeypatch.setenv("PL_GLOBAL_SEED", "9")

    with logs("goes on with the checkpoint's seed, 0"):
        assert fit(tmp_path / "rest", module(shards), tmp_path / "whole/2-batch_end.ckpt", max_epochs=2) == whole[2:]


@pytest.mark.slow
def test_mixing_resumes_exactly(tmp_path, shards):
    whole = fit(tmp_path / "whole", module(shards, recipe="deit"), max_epochs=2)

    assert (
        fit(tmp_path / "rest", module(shards, recipe="deit"), tmp_path / "whole/3-batch_end.ckpt", max_epochs=2)
        == whole[3:]
    )


def test_a_state_from_a_later_release_is_refused(shards):
    with pytest.raises(ConfigError, match="Upgrade wdsmodule"):
        module(shards).load_state_dict({"version": 2})


@pytest.mark.parametrize("remote", [False, True])
def test_a_repack_that_only_the_bytes_give_away_is_noticed(tmp_path, server, remote):
    arrays = write_files(tmp_path / "arrays", {f"{n:02d}.npy": npy(np.full(4, n)) for n in range(24)})

    def packed(seed):
        pack(arrays, tmp_path / "out", shard_size=8, seed=seed, overwrite=True)
        return module(f"{server.url}/out/" if remote else tmp_path / "out", target_type="none").train_dataloader()

    next(iter(first := packed(0)))
    same = packed(0)
    same.load_state_dict(first.state_dict())
    assert len(list(same)) == 3

    other = packed(1)
    other.load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match="the data has changed"):
        list(other)


@pytest.mark.filterwarnings("ignore:.*without images")
def test_labels_that_have_shifted_are_noticed(tmp_path):
    (empty := write_folders(tmp_path / "folders", 24) / "aardvark").mkdir()
    next(iter(before := module(empty.parent).train_dataloader()))
    empty.rmdir()
    after = module(empty.parent).train_dataloader()
    after.load_state_dict(before.state_dict())

    with pytest.raises(ConfigError, match="the class list was 4 names"):
        list(after)


class Scheduled(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # sets the loader up before the counters are restored
        return super().configure_optimizers()


@pytest.mark.parametrize("model", [Recorder, Scheduled])
def test_a_resumed_endless_stream_does_not_replay_its_start(tmp_path, shards, model):
    first = trainer(max_epochs=5, max_steps=3, callbacks=[Saver(tmp_path)])
    first.fit(model(tmp_path / "first"), module(shards, streaming=True))
    second = trainer(max_epochs=5, max_steps=6)
    second.fit(model(tmp_path / "rest"), module(shards, streaming=True), ckpt_path=tmp_path / "3-train_end.ckpt")
    before, after = (ids_of(recorded(tmp_path / name)) for name in ("first", "rest"))

    assert len(before) == len(after) == 18
    assert before != after
