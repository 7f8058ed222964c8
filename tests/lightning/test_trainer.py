"""The guarantees under real Trainers, from the samples that each rank received."""

import os

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy

from tests.helpers.jobs import EndsProcessGroup
from tests.helpers.making import flat, labelled, rich, write_files, write_folders, write_shards
from tests.helpers.reading import global_batches, ids_of, module, numbers, train_loaders
from tests.helpers.training import Recorder, UnifiedRecorder, recorded, records, trainer
from wdsmodule import ImageDataModule

pytestmark = [pytest.mark.slow, pytest.mark.timeout(200)]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [3, 21, 17])


@pytest.mark.parametrize(
    ("ranks", "backend", "workers"),
    [(2, "shards", 2), (3, "shards", 0), (2, "folders", 0), (3, "folders", 1), (2, "one shard", 3)],
)
def test_ranks_get_equal_steps_and_every_sample_once(tmp_path, ranks, backend, workers):
    sizes = {"shards": [3, 21, 17], "one shard": [41]}.get(backend)
    data = write_shards(tmp_path / "data", sizes) if sizes else write_folders(tmp_path / "data", 41)
    trainer(ranks, max_epochs=2).fit(Recorder(tmp_path / "log"), module(data, data, num_workers=workers))
    train, val = recorded(tmp_path / "log"), recorded(tmp_path / "log", "val")

    assert len(records(tmp_path / "log")) == ranks
    assert train == global_batches(train_loaders(1, data), epochs=2)
    assert len(set(ids_of(train[:6]))) == len(set(ids_of(train[6:]))) == 36
    assert sorted(ids_of(val[:7])) == sorted(ids_of(val[7:])) == list(range(41))


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_evaluation_stage_sees_every_sample_once(tmp_path, shards, stage):
    dm = module(None, shards, test_dir=shards, predict_dir=shards)
    options = {"return_predictions": False} if stage == "predict" else {"verbose": False}
    getattr(trainer(3), stage)(Recorder(tmp_path / "log"), dm, **options)

    assert sorted(ids_of(recorded(tmp_path / "log", stage.replace("validate", "val")))) == list(range(41))


def test_prediction_needs_no_labels(tmp_path, shards):
    images = write_files(tmp_path / "new", {"b.png": flat("red"), "a.png": flat("blue")})
    (batch,) = module(shards, predict_dir=images).predict_dataloader()

    assert (batch["key"], batch["target"].tolist()) == (["a.png", "b.png"], [-1, -1])


def test_several_validation_sets(tmp_path, shards):
    other = write_folders(tmp_path / "other", 7, first=100)
    dm = module(shards, {"same": shards, "other": other}, classes=["ant", "bee", "cat"], allow="overlap")
    trainer(2).fit(Recorder(tmp_path / "log"), dm)

    assert sorted(ids_of(recorded(tmp_path / "log", "val"))) == list(range(41))
    assert sorted(ids_of(recorded(tmp_path / "log", "val1"))) == list(range(100, 107))


def test_bad_samples_leave_three_ranks_in_step(tmp_path):
    bad = {0, 1, 7, 20}
    data = write_shards(tmp_path / "data", [3, 21, 17], lambda n: {"png": b"?", "cls": 0} if n in bad else labelled(n))
    trainer(3).fit(Recorder(tmp_path / "log"), module(data, data, num_workers=1))
    train = recorded(tmp_path / "log")

    assert train == global_batches(train_loaders(1, data))
    assert len(ids_of(train)) == 36
    assert sorted(ids_of(recorded(tmp_path / "log", "val"))) == sorted(set(range(41)) - bad)


def test_a_loader_passed_without_its_datamodule_still_finds_its_rank(tmp_path, shards):
    trainer(2, max_epochs=2).fit(Recorder(tmp_path / "log"), module(shards).train_dataloader())

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards), epochs=2)


class PairsOfRanks(DDPStrategy):
    """As under tensor parallelism: ranks 0 and 1 are one replica, and ranks 2 and 3 the other."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": self.world_size // 2, "rank": self.global_rank // 2}


def test_the_data_parallel_size_may_differ_from_the_world_size(tmp_path, shards):
    trainer(4, strategy=PairsOfRanks(start_method="fork")).fit(Recorder(tmp_path / "log"), module(shards))
    ranks = [[entry["samples"] for entry in rank] for rank in records(tmp_path / "log")]

    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert [sorted(map(tuple, a + b)) for a, b in zip(ranks[0], ranks[2], strict=True)] == global_batches(
        train_loaders(1, shards)
    )


class SeededByRank(pl.Callback):
    def __init__(self, explicit):
        self.explicit = explicit

    def setup(self, trainer, *_, **__):
        os.environ["PL_GLOBAL_SEED"] = str(5 + trainer.global_rank)
        if self.explicit:
            trainer.datamodule.seed = trainer.global_rank


def test_ranks_with_their_own_global_seeds_follow_the_first(tmp_path, shards):
    trainer(2, callbacks=[SeededByRank(False)]).fit(Recorder(tmp_path / "log"), module(shards))

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards, seed=5))


def test_ranks_that_are_told_different_orders_are_stopped(tmp_path, shards):
    with pytest.raises(Exception, match="Rank 1 does not match rank 0 in training: seed was 0 and is now 1"):
        trainer(2, callbacks=[SeededByRank(True)]).fit(Recorder(tmp_path / "log"), module(shards))


def test_ddp_spawn(tmp_path, shards):
    spawner = trainer(2, strategy="ddp_spawn", callbacks=[EndsProcessGroup()])
    spawner.fit(Recorder(tmp_path / "log"), module(shards, shards))

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards))


@pytest.mark.parametrize(("package", "base"), [(pl, Recorder), (lightning.pytorch, UnifiedRecorder)])
def test_both_packages_train_and_keep_the_models_transfer_hooks(tmp_path, shards, package, base):
    calls = []

    class Model(base):
        def on_before_batch_transfer(self, batch, index):
            return calls.append("before") or batch

        def transfer_batch_to_device(self, batch, device, index):
            return calls.append("transfer") or batch

        def on_after_batch_transfer(self, batch, index):
            return calls.append("after") or batch

    trainer(package=package).fit(Model(tmp_path / "log"), module(shards))

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards))
    assert calls == ["before", "transfer", "after"] * 6


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16)])
def test_reduced_precision(tmp_path, shards, precision, dtype):
    trainer(precision=precision).fit(Recorder(tmp_path / "log"), module(shards, shards, recipe="torchvision_v2"))

    assert {entry["dtype"] for split in ("train", "val") for entry in records(tmp_path / "log", split)[0]} == {
        str(dtype)
    }


def test_overfit_batches_repeats_the_same_batches(tmp_path, shards):
    trainer(overfit_batches=2, max_epochs=3).fit(Recorder(tmp_path / "log"), module(shards, shards, num_workers=1))

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards))[:2] * 3


def test_fast_dev_run_takes_one_step(tmp_path, shards):
    trainer(fast_dev_run=True).fit(Recorder(tmp_path / "log"), module(shards, shards, num_workers=1))

    assert len(recorded(tmp_path / "log")) == len(recorded(tmp_path / "log", "val")) == 1


def test_a_second_trainer_starts_again_and_the_same_one_goes_on(tmp_path, shards):
    dm, expected = module(shards), global_batches(train_loaders(1, shards), epochs=2)
    trainer(max_epochs=3).fit(Recorder(tmp_path / "earlier"), dm)
    (second := trainer()).fit(model := Recorder(tmp_path / "log"), dm)
    second.fit_loop.max_epochs = 2
    second.fit(model, dm)

    assert recorded(tmp_path / "log") == expected


def test_a_hook_may_look_at_the_training_data(tmp_path, shards):
    looks = []

    class Looking(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            looks.append(len(numbers(trainer.datamodule.train_dataloader())))

        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    trainer(max_epochs=2, callbacks=[Looking()]).fit(Recorder(tmp_path / "log"), module(shards, num_workers=1))

    assert looks == [36, 36]
    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards), epochs=2)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "aspect_buckets", "image_size": 128},
        {"train_filter": "json:score >= 2", "keep_classes": [0, 2]},
        {"balance_classes": True, "val_split": 0.2},
        {"train_weights": [1, 3]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sampling_features_under_two_ranks_and_across_a_resume(tmp_path, options):
    data = [write_shards(tmp_path / "a", [9, 30], rich), write_shards(tmp_path / "b", [20], rich, first=39)]
    expected = global_batches(train_loaders(1, data, **options), epochs=2)
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(2, max_epochs=2, callbacks=[saving], enable_checkpointing=True).fit(
        Recorder(tmp_path / "whole"), module(data, **options)
    )
    trainer(3, max_epochs=2).fit(
        Recorder(tmp_path / "rest"), module(data, **options), ckpt_path=tmp_path / "step=3.ckpt"
    )

    assert recorded(tmp_path / "whole") == expected
    assert recorded(tmp_path / "rest") == expected[3:]
    assert all(a["shape"] == b["shape"] for a, b in zip(*records(tmp_path / "whole"), strict=True))


class TakesTheIterator(Recorder):
    per_step = 1

    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0] for _ in range(self.per_step)]
        return sum(map(super().training_step, batches))


@pytest.mark.parametrize("per_step", [1, 2])
def test_a_step_that_takes_the_iterator_gets_every_epoch_and_resumes(tmp_path, per_step, monkeypatch):
    monkeypatch.setattr(TakesTheIterator, "per_step", per_step)
    data = write_shards(tmp_path / "data", [24])
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    first = trainer(max_epochs=3, callbacks=[saving], enable_checkpointing=True)
    first.fit(TakesTheIterator(tmp_path / "whole"), module(data))
    expected = global_batches(train_loaders(1, data), epochs=3)

    assert recorded(tmp_path / "whole") == expected
    for step in range(1, 12 // per_step):
        model = TakesTheIterator(tmp_path / str(step))
        trainer(max_epochs=3).fit(model, module(data), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert recorded(model.log_dir) == expected[step * per_step :], step


class Subclass(ImageDataModule):
    def __init__(self, path, beside):
        super().__init__(batch_size=6, num_workers=0, image_size=8, output="dict")
        self.path, self.beside, self.num_classes = path, beside, 3

    def setup(self, stage):
        self.train_dir = self.path
        super().setup(stage)

    def train_dataloader(self):
        return {"ours": super().train_dataloader(), "other": range(self.beside)}


class Unwraps(Recorder):
    def training_step(self, batch):
        return super().training_step(batch["ours"])


def test_a_subclass_may_name_its_data_late_and_wrap_its_loader_beside_a_longer_one(tmp_path):
    data = write_shards(tmp_path / "data", [24])
    trainer(max_epochs=2).fit(Unwraps(tmp_path), Subclass(data, 2))

    assert recorded(tmp_path) == global_batches(train_loaders(1, data), epochs=2)
    trainer().fit(Unwraps(tmp_path / "cycled"), Subclass(data, 9))
    assert recorded(tmp_path / "cycled") == global_batches(train_loaders(1, data), epochs=3)[:9]


def test_printing_opens_nothing_and_shows_no_secret():
    shown = str(module("https://127.0.0.1:1/a.tar?token=SECRET", "absent"))

    assert shown == "ImageDataModule(train_dir=https://127.0.0.1:1/a.tar?***, val_dir=absent)"
