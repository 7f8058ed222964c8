"""Going to any step, and leaving samples out."""

import logging
from itertools import chain, islice
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from tests.helpers.making import key, labelled, rich, write_files, write_folders, write_shards
from tests.helpers.reading import BUCKETS, as_rank, identities, logs, module, number, numbers
from tests.helpers.training import Recorder, records, trainer
from wdsmodule import ConfigError, DataWarning, inspect

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize("options", [{}, {"recipe": BUCKETS}, {"train_weights": [3, 1]}, {"num_workers": 1}])
def test_batch_at_gives_that_batch_and_moves_nothing(tmp_path, options):
    paths = [write_shards(tmp_path / str(first), [30], rich, first=first) for first in (0, 30)]
    loader = as_rank(module(paths, **options), 1, 2).train_dataloader()
    looked_at, passed = identities(loader.batch_at(1, 2)), []
    for epoch in range(2):
        for step, batch in enumerate(loader):
            assert identities(loader.batch_at(epoch, step)) == identities(batch)
            assert loader.step == step + 1
            passed.append(identities(batch))

    assert passed[len(loader) + 2] == looked_at
    with pytest.raises(ConfigError, match="no step 99"):
        loader.batch_at(0, 99)


class Stepping(Recorder):
    def training_step(self, batch):
        with open(self.log_dir / f"steps{self.global_rank}", "a") as file:
            print(self.global_step, *batch["key"], file=file)
        return super().training_step(batch)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_inspect_lists_a_logged_step_before_and_after_its_checkpoint(tmp_path, ranks):
    shards = write_shards(tmp_path / "data", [44])
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    options = {"max_epochs": 3, "accumulate_grad_batches": 3, "callbacks": [saving], "enable_checkpointing": True}
    trainer(ranks, **options).fit(Stepping(tmp_path / "log"), module(shards, seed=5))
    lines = [line.split() for path in sorted(tmp_path.glob("log/steps*")) for line in path.read_text().splitlines()]

    for step in range(9):
        listed = inspect(tmp_path / "step=4.ckpt", step=step)["step_samples"]
        assert [own["key"] for own in listed] == [name for own in lines if own[0] == str(step) for name in own[1:]]
    assert listed[0]["file"] == str(shards / "shard-000.tar")
    inspect(tmp_path / "step=4.ckpt", step=2, grid=tmp_path / "grid.png")
    assert (tmp_path / "grid.png").exists()
    write_shards(shards, [50])
    with pytest.raises(ConfigError, match="data has changed"):
        inspect(tmp_path / "step=4.ckpt", step=2)
    assert len(records(tmp_path / "log")) == ranks


def test_waiting_for_data_is_told_once_and_only_if_it_is_much(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("wdsmodule.loading.train._SHORTEST_EPOCH_S", 0)
    shards, now = write_shards(tmp_path, [24]), [0.0]
    monkeypatch.setattr("wdsmodule.loading.train.time", SimpleNamespace(monotonic=lambda: now[0]))

    def slowly(target):
        now[0] += 1
        return target

    def lines(step_s):
        caplog.clear()
        loader = module(shards, target_transform=slowly).train_dataloader()
        for _ in chain(loader, loader):
            now[0] += step_s
        return [own.message for own in caplog.records if own.levelno == logging.WARNING]

    assert lines(step_s=100) == []
    (line,) = lines(step_s=6)
    assert line.startswith("Training waited for data during 50% of epoch 0. Raise num_workers from 0")


@pytest.mark.parametrize("options", [{}, {"recipe": BUCKETS}, {"train_weights": [3, 1]}])
def test_excluded_samples_are_replaced_and_all_else_stays(tmp_path, options):
    paths = [write_shards(tmp_path / str(first), [40], rich, first=first) for first in (0, 40)]
    gone = set(range(0, 80, 7))
    listing = write_files(tmp_path, {"gone.txt": "\n\n".join(map(key, gone))}) / "gone.txt"
    before, after = (module(paths, val_split=0.2, exclude=own, **options) for own in (None, listing))
    rows = [[row for batch in dm.train_dataloader() for row in identities(batch)] for dm in (before, after)]

    assert all(new == old if old[0] not in gone else new[0] not in gone for old, new in zip(*rows, strict=True))
    assert rows[0] != rows[1]
    assert after.bad_samples == []
    assert sorted(numbers(after.val_dataloader())) == sorted(set(numbers(before.val_dataloader())) - gone)
    assert {number(own["key"]) for own in after.train_ds} == {number(own["key"]) for own in before.train_ds} - gone


def test_a_bad_sample_is_excluded_from_a_checkpoint_in_mid_epoch(tmp_path):
    shards = write_shards(tmp_path, [30], lambda n: {"png": b"x", "cls": 0} if n == 9 else labelled(n))
    expected = [identities(batch) for batch in module(shards).train_dataloader()]
    next(iter(first := module(shards).train_dataloader()))
    loader = module(shards, exclude=[key(9)], on_bad_sample="raise").train_dataloader()
    loader.load_state_dict(first.state_dict())

    assert [identities(batch) for batch in loader] == expected[1:]


def test_a_stream_leaves_them_out_too(tmp_path):
    dm = module(write_shards(tmp_path, [12]), streaming=True, train_size=36, exclude=[key(3)])
    with logs("Not all keys"):
        assert set(numbers(dm.train_dataloader())) == set(range(12)) - {3}


def test_keys_of_other_data_and_a_few_that_two_splits_share_are_logged(tmp_path):
    train, val = write_shards(tmp_path / "train", [12]), write_shards(tmp_path / "val", [6], first=11)
    with logs("exclude has") as lines:
        module(train, val, exclude=[key(11), key(14), "other"]).setup("fit")

    assert f"1 samples of evaluation are left out too: ['{key(11)}']." in lines[0]
    assert lines[1] == "exclude has keys that match nothing: ['other']."
    with pytest.raises(ConfigError, match="keys are text"):
        module(train, exclude=[torch.tensor(3)])


@pytest.mark.parametrize("keys", [["typo"], ["set/ant/s00000.png", "bee/s00001.png"], ["ant/s00000", "bee/s00001.png"]])
def test_misspelt_keys_are_refused_with_one_that_works(tmp_path, keys):
    folders = write_folders(tmp_path / "set", 6)
    with pytest.raises(ConfigError, match=r"match nothing.*such as 'ant/s00000.png'"):
        module(None, folders, exclude=keys).setup("validate")

    assert sorted(numbers(module(None, folders, exclude=["ant/s00000.png"]).val_dataloader())) == [1, 2, 3, 4, 5]


def test_trainings_keys_may_not_take_much_of_validation_with_them(tmp_path):
    train, val = write_shards(tmp_path / "train", [12]), write_shards(tmp_path / "val", [6])
    with pytest.raises(ConfigError, match="3 samples of evaluation are left out too"):
        module(train, val, exclude=[key(0), key(1), key(2)]).setup("fit")


def test_a_look_after_loading_loses_nothing(tmp_path):
    shards = write_shards(tmp_path, [36])
    expected = numbers(module(shards).train_dataloader())
    next(iter(first := module(shards).train_dataloader()))
    for is_trainer in (False, True):
        loader = module(shards).train_dataloader()
        loader.load_state_dict(first.state_dict())
        next(iter(loader))
        if is_trainer:
            loader.set_epoch(0)
        assert numbers(loader) == expected[6:]

    loader.load_state_dict(first.state_dict())
    list(islice(loader, 2))
    with logs("its rest is skipped"):
        next(iter(loader))


def test_a_rank_alone_evaluates_everything(tmp_path):
    loader = as_rank(module(None, write_shards(tmp_path, [17])), 0, 2).val_dataloader()

    assert numbers(loader.alone()) == list(range(17))
    assert max(len(batch["key"]) for batch in loader.alone()) == 3
    assert len(numbers(loader)) == 9


def test_of_folders_the_counts_follow_exclude_and_inspect_names_each_file(tmp_path):
    folders = write_folders(tmp_path / "data", 9)
    dm = module(folders, exclude=[str(path.relative_to(folders)) for path in folders.glob("ant/*")])
    (fitting := trainer()).fit(Recorder(tmp_path / "log"), dm)
    fitting.save_checkpoint(tmp_path / "last.ckpt")
    listed = inspect(tmp_path / "last.ckpt", step=0)["step_samples"]

    assert dm.class_counts == [0, 3, 3]
    assert [own["file"] for own in listed] == [str(folders / own["key"]) for own in listed]
    assert {own["key"][:3] for own in listed} <= {"bee", "cat"}


def test_inspect_says_which_sample_a_replacement_stands_for(tmp_path):
    folders = write_folders(tmp_path / "data", 6)
    (fitting := trainer()).fit(Recorder(tmp_path / "log"), module(folders))
    fitting.save_checkpoint(tmp_path / "last.ckpt")
    write_files(folders, {f"ant/{key(3)}.png": b"broken since"})
    with pytest.warns(DataWarning, match="If they broke later, they were trained on"):
        listed = inspect(tmp_path / "last.ckpt", step=0)["step_samples"]

    assert [own["replaces"] for own in listed if "replaces" in own] == [f"ant/{key(3)}.png"]
