"""Arguments are checked when they are given or assigned, and count from the next `*_dataloader()` call."""

import dataclasses
import inspect
from dataclasses import replace

import pytest

from tests.helpers.making import rich, write_folders, write_shards, write_table
from tests.helpers.reading import module, numbers
from wdsmodule import ConfigError, ImageDataModule, SampleError
from wdsmodule.config.sections import Reading
from wdsmodule.config.split_config import RULES, Config
from wdsmodule.lightning.arguments import configs_in


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [12], lambda n: {"png": b"?", "cls": 0} if n == 3 else rich(n))


def test_every_argument_belongs_to_one_section():
    assert set(inspect.signature(ImageDataModule).parameters) == set(RULES)
    assert replace(configs_in(ImageDataModule())["train"], given=frozenset()) == Config.of({}, "train", {})


@pytest.mark.parametrize(
    ("name", "value"),
    [("batch_size", 0), ("on_bad_sample", "skip"), ("recipe", "best"), ("train_filter", "x"), ("num_classes", -1)],
)
def test_a_wrong_assignment_is_refused_and_changes_nothing(shards, name, value):
    dm = module(shards, num_classes=3)
    before = getattr(dm, name)
    with pytest.raises(ConfigError, match=repr(value)):
        setattr(dm, name, value)

    assert getattr(dm, name) == before


@pytest.mark.parametrize("name", sorted(RULES))
def test_a_value_of_the_wrong_type_is_a_config_error(name):
    with pytest.raises(ConfigError, match=name):
        ImageDataModule(**{name: object()})


def test_an_assignment_counts_from_the_next_call(shards):
    dm = module(None, shards)
    earlier = dm.val_dataloader()
    dm.on_bad_sample = "raise"

    assert len(numbers(earlier)) == 11
    with pytest.raises(SampleError, match="s00003"):
        list(dm.val_dataloader())


def test_a_contradiction_may_last_until_the_next_call(shards):
    dm = module(shards)
    dm.per_device_batch_size = 4
    with pytest.raises(ConfigError, match="both set"):
        dm.train_dataloader()
    dm.batch_size = None

    assert len(dm.train_dataloader()) == 3


def test_a_list_that_is_changed_in_place_counts_too(shards):
    dm = module(None, shards, extras=["txt"])
    assert dm.val_dataloader() is dm.val_dataloader()
    dm.extras.append("score")

    assert "score" in next(iter(dm.val_dataloader()))


def test_a_file_of_keys_is_read_once_for_each_assignment(tmp_path):
    (file := tmp_path / "keys.txt").write_text("s00001\n")
    dm = module(None, write_shards(tmp_path / "shards", [4]), exclude=file)
    file.unlink()
    dm.image_size = 4

    assert numbers(dm.val_dataloader()) == [0, 2, 3]

    file.write_text("s00002\n")
    dm.exclude = file

    assert numbers(dm.val_dataloader()) == [0, 1, 3]


def test_only_the_first_four_arguments_go_by_position():
    with pytest.raises(TypeError, match="positional"):
        ImageDataModule("train", "val", 8, 0, 176)


def test_held_out_files_lie_under_the_image_root_of_training(tmp_path):
    table = write_table(tmp_path / "images", 8) / "metadata.csv"
    roots = {"train": tmp_path / "images", "predict": tmp_path / "elsewhere"}
    dm = module(table.rename(tmp_path / "train.csv"), image_root=roots, val_split=0.25, batch_size=2)

    assert sorted(numbers(dm.train_dataloader()) + numbers(dm.val_dataloader())) == list(range(8))


def test_a_section_is_frozen_and_its_digest_follows_its_values():
    reading = Reading.of({"image_key": "jpg"})
    with pytest.raises(dataclasses.FrozenInstanceError, match="image_key"):
        reading.image_key = "png"

    assert reading.digest() == Reading(image_key="jpg", on_bad_shard="warn").digest() != Reading().digest()


def test_preparing_alone_does_not_ask_for_a_whole_training_batch(tmp_path):
    dm = module(write_folders(tmp_path / "train", 3), write_folders(tmp_path / "val", 3), batch_size=8)
    dm.prepare_data()
    dm.setup("validate")

    assert sorted(numbers(dm.val_dataloader())) == [0, 1, 2]


def test_a_plain_loop_may_set_the_epoch_through_the_batch_sampler(shards):
    loader = module(shards).train_dataloader()
    loader.batch_sampler.sampler.set_epoch(5)

    assert loader.epoch == 5
