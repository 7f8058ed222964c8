"""What code written for an ordinary DataModule does with ours."""

import csv
import re
import warnings
from inspect import signature

import lightning.pytorch
import pytest
import pytorch_lightning
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner

from examples.progressive import ProgressiveResizing
from tests.helpers.making import flat, key, png, write_files, write_shards
from tests.helpers.reading import as_rank, global_batches, ids_of, logs, module, noisy, numbers, train_loaders
from tests.helpers.training import Recorder, UnifiedRecorder, recorded, records, trainer
from wdsmodule import ConfigError


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [20, 5])


def test_datasets_have_a_length_and_give_finished_samples(shards):
    dm = module(shards, shards, recipe="deit")
    batch = next(iter(dm.val_dataloader()))

    assert len(dm.train_ds) == len(dm.val_ds) == len(dm.val_dataloader().dataset) == 25
    assert dm.val_ds[2]["image"].equal(batch["image"][2])
    assert (dm.train_ds[-1]["key"], int(dm.train_ds[4]["target"])) == (key(24), 1)
    assert dm.train_ds[0]["image"].shape == (3, 8, 8)
    with pytest.raises(IndexError, match="out of range"):
        dm.val_ds[25]


def test_datasets_follow_what_is_named(shards):
    dm = module(None, {"a": shards}, output="tuple")
    image, label = dm.val_ds["a"][1]

    assert (dm.train_ds, image.dtype, int(label)) == (None, torch.float32, 1)
    dm.train_ds = "a subclass's own"
    assert dm.train_ds == "a subclass's own"


def test_each_loader_has_its_ranks_batch_size(shards):
    dm = as_rank(module(shards, shards, batch_size=4, val_batch_size=12), 1, 2)

    assert (dm.train_dataloader().batch_size, dm.val_dataloader().batch_size) == (2, 6)
    assert [len(batch["key"]) for batch in dm.val_dataloader()] == [4, 4, 4]


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_batch_size_finder_starts_from_the_default_and_stops_at_the_datas_size(tmp_path, shards, mode):
    dm = module(shards, shards, batch_size=None)
    fitter = trainer(default_root_dir=tmp_path, max_epochs=2)
    found = Tuner(fitter).scale_batch_size(Recorder(tmp_path / "trial"), datamodule=dm, mode=mode)
    fitter.fit(Recorder(tmp_path / "run"), dm)

    leaves_a_margin = mode == "binsearch" and "margin" in signature(Tuner.scale_batch_size).parameters  # from 2.6 on
    assert found == dm.batch_size == (23 if leaves_a_margin else 25)
    assert recorded(tmp_path / "run") == global_batches(train_loaders(1, shards, batch_size=found), epochs=2)


@pytest.mark.parametrize("recipe", ["torchvision_v1", "adm", "clip", "timm:resnet18.a1_in1k"])
def test_denormalize_gives_the_pixels_back(tmp_path, recipe):
    dm = module(None, write_files(tmp_path, {"a/1.png": flat((255, 51, 0))}), recipe=recipe, target_type="none")
    images = next(iter(dm.val_dataloader()))["image"]

    torch.testing.assert_close(dm.denormalize(images)[0, :, 4, 4], torch.tensor([1, 0.2, 0]))
    assert dm.denormalize(images[0]).shape == (3, 8, 8)


def test_denormalize_does_not_guess_at_a_users_transform(shards):
    with pytest.raises(ConfigError, match="mean and std are unknown"):
        module(None, shards, val_transform=noisy).denormalize(torch.zeros(3, 8, 8))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_count_of_bad_samples_is_logged(tmp_path, ranks):
    shards = write_shards(tmp_path / "shards", [24], lambda n: {"png": b"" if n in (3, 10, 17) else png(n), "cls": 0})
    logger = pl.loggers.CSVLogger(tmp_path, version=0)
    trainer(ranks, logger=logger, max_epochs=3).fit(Recorder(tmp_path), module(shards))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        counts = [float(row["bad_samples"]) for row in csv.DictReader(file)]

    assert counts[-2:] == [3, 3]


def test_validating_needs_no_training_data_though_the_strategy_asks_for_it(tmp_path, shards):
    class AsksLikeDeepSpeed(pl.strategies.SingleDeviceStrategy):
        def setup(self, trainer):
            source = trainer.fit_loop._data_source
            assert source.is_defined()
            assert not hasattr(source.dataloader(), "batch_sampler")
            super().setup(trainer)

    trainer(strategy=AsksLikeDeepSpeed()).validate(Recorder(tmp_path), module(None, shards), verbose=False)

    assert sorted(ids_of(recorded(tmp_path, "val"))) == list(range(25))


def test_every_loader_has_the_dataset_that_xla_reads(shards):
    assert len(module(shards).train_dataloader().dataset) == 25
    assert module(shards, streaming=True, num_classes=3).train_dataloader().dataset is None


def test_resuming_under_an_untested_lightning_is_logged(tmp_path, shards, monkeypatch):
    (fitter := trainer()).fit(Recorder(tmp_path), module(shards))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    monkeypatch.setattr(pl, "__version__", "2.99.0")
    with logs("not with 2.99.0") as caught:
        trainer(max_epochs=3).fit(Recorder(tmp_path), module(shards), ckpt_path=tmp_path / "last.ckpt")

    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["every_n_train_steps", "every_n_epochs"])
@pytest.mark.parametrize("validates", [False, True])
def test_crop_sizes_change_between_epochs_and_survive_a_resume(tmp_path, shards, moment, validates):
    def fit(name, checkpoint=None):
        saving = pl.callbacks.ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1, **{moment: 1})
        callbacks = [ProgressiveResizing({1: 12, 2: 16}), saving]
        fitter = trainer(
            max_epochs=4, reload_dataloaders_every_n_epochs=1, callbacks=callbacks, enable_checkpointing=True
        )
        dm = module(shards, shards if validates else None, batch_size=12, image_size=None, train_crop_size=8)
        dm.val_crop_size = 8
        fitter.fit(Recorder(tmp_path / name), dm, ckpt_path=checkpoint)
        return [(entry["shape"][0], entry["samples"]) for rank in records(tmp_path / name) for entry in rank]

    whole = fit("whole")

    assert [side for side, _ in whole] == [8, 8, 12, 12, 16, 16, 16, 16]
    for checkpoint in sorted((tmp_path / "whole").glob("*.ckpt")):
        assert fit(checkpoint.stem, checkpoint) == whole[int(checkpoint.stem[5:]) :], checkpoint


def test_a_size_that_was_assigned_during_the_run_comes_back_unless_the_user_gives_another(shards):
    dm = module(shards)
    dm.image_size = 12
    same, other = module(shards), module(shards, image_size=16)
    for resumed in (same, other):
        resumed.load_state_dict(dm.state_dict())

    assert (same.image_size, other.image_size) == (12, 16)


def test_an_assigned_size_takes_effect_beside_image_size_without_a_flag_of_the_trainer(tmp_path, shards):
    fitter = trainer(callbacks=[ProgressiveResizing({1: 12})], max_epochs=2)

    fitter.fit(Recorder(tmp_path), module(shards, shards))

    assert {(entry["epoch"], *entry["shape"]) for entry in records(tmp_path)[0]} == {(0, 8, 8), (1, 12, 12)}
    assert {tuple(entry["shape"]) for entry in records(tmp_path, "val")[0]} == {(8, 8)}


@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.parametrize("argument", ["batch_size", "per_device_batch_size"])
def test_the_batch_size_finder_grows_the_batch_up_to_the_datas_size(tmp_path, shards, argument):
    dm = module(shards, **{argument: 2})
    found = Tuner(trainer(default_root_dir=tmp_path)).scale_batch_size(Recorder(tmp_path / "trial"), datamodule=dm)

    assert found == getattr(dm, argument) == dm.train_dataloader().batch_size == 25


class OnlyTraining(pytorch_lightning.LightningModule):
    def __init__(self, _):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        assert self.trainer.datamodule.val_dataloader() == []
        return self.weight.sum()

    configure_optimizers = Recorder.configure_optimizers


@pytest.mark.parametrize(
    ("model", "package"),
    [(Recorder, pytorch_lightning), (OnlyTraining, pytorch_lightning), (UnifiedRecorder, lightning.pytorch)],
)
def test_a_fit_without_validation_data_warns_of_nothing(tmp_path, shards, model, package):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(package=package, num_sanity_val_steps=2).fit(model(tmp_path), module(shards))

    assert [str(own.message) for own in caught if re.search("val|zero", str(own.message))] == []


def test_assigning_the_same_pattern_again_finds_new_shards(tmp_path):
    dm = module(write_shards(tmp_path, [6]) / "*.tar")
    assert len(dm.train_dataloader()) == 1

    write_shards(tmp_path, [6], first=6, name="new-{}.tar")
    dm.train_dir = dm.train_dir
    assert sorted(numbers(dm.train_dataloader())) == list(range(12))
