"""Shards that are numbered as a series, and splits that lie beside the shards."""

import json

import pytest

from tests.helpers.making import hub_table, key, png, write_files, write_parquet, write_shards
from tests.helpers.reading import module, numbers
from wdsmodule import ConfigError


def trained(*paths, **options):
    return sorted(numbers(module(*paths, batch_size=1, **options).train_dataloader()))


def hub_dataset(count):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset(hub_table(range(count)))


def test_the_shards_of_an_earlier_save_are_not_read(tmp_path):
    datasets, rows = pytest.importorskip("datasets"), hub_dataset(12)
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.DatasetDict(train=rows.select(range(9)), test=rows.select(range(9, 12))).save_to_disk(tmp_path)

    assert trained(tmp_path) == list(range(9))


def test_two_series_that_nothing_tells_apart_are_refused(tmp_path):
    write_parquet(tmp_path, [3, 3], name="train-{:05d}-of-00002.parquet")
    write_parquet(tmp_path, [4], name="train-{:05d}-of-00001.parquet")

    with pytest.raises(ConfigError, match="left from an earlier save"):
        trained(tmp_path)
    assert trained(tmp_path / "*-of-00001.parquet") == list(range(4))


@pytest.mark.parametrize(("write", "suffix"), [(write_parquet, "parquet"), (write_shards, "tar")])
def test_a_series_with_gaps_is_read_only_by_a_pattern(tmp_path, write, suffix):
    write(tmp_path, [3, 3], name=f"train-{{:05d}}-of-00010.{suffix}")

    with pytest.raises(ConfigError, match="numbered up to 10, and 2 of them are there"):
        trained(tmp_path)
    assert trained(tmp_path / "train-*") == list(range(6))


def test_a_numbered_shard_of_no_split_is_not_dropped_beside_one_that_mentions_training(tmp_path):
    write_shards(tmp_path, [3], name="cats_train-{:05d}-of-00001.tar")
    write_shards(tmp_path, [3], first=3, name="dogs-{:05d}-of-00001.tar")

    with pytest.raises(ConfigError, match="others of none"):
        trained(tmp_path)


def test_an_index_beside_the_shards_gives_them_their_splits(tmp_path):
    write_shards(tmp_path, [3, 3])
    listed = {"train": "shard-000.tar", "test": "shard-001.tar"}
    sets = [{"name": split, "shardlist": [{"url": url, "nsamples": 3}]} for split, url in listed.items()]
    (tmp_path / "index.json").write_text(json.dumps({"wids_version": 1, "datasets": sets}))

    assert trained(tmp_path) == [0, 1, 2]


def test_a_card_may_have_two_stars_within_a_name(tmp_path):
    write_shards(tmp_path / "data/train", [3])
    card = "---\nconfigs:\n- config_name: a\n  data_files:\n  - split: train\n    path: data/train/**.tar\n---\n"
    (tmp_path / "README.md").write_text(card)

    assert trained(tmp_path / "data/train") == [0, 1, 2]


def test_split_folders_may_be_called_sets(tmp_path):
    files = {f"{split}/{'ab'[n % 2]}/{key(n)}.png": png(n) for n, split in enumerate(["TrainSet"] * 2 + ["ValSet"] * 2)}

    assert trained(write_files(tmp_path, files)) == [0, 1]


def test_splits_within_class_folders_are_read_by_the_pattern_that_the_error_gives(tmp_path):
    places = ["a/train", "b/train", "a/test", "b/test"]
    write_files(tmp_path, {f"{place}/{key(n)}.png": png(n) for n, place in enumerate(places)})

    with pytest.raises(ConfigError, match=r"/\*/train/\*"):
        trained(tmp_path)
    assert trained(tmp_path / "*/train/*") == [0, 1]


@pytest.mark.parametrize("is_saved", [False, True])
def test_selections_of_one_hub_dataset_must_not_overlap(tmp_path, is_saved):
    rows = again = hub_dataset(12)
    if is_saved:
        rows.save_to_disk(tmp_path, num_shards=2)
        rows, again = (type(rows).load_from_disk(tmp_path) for _ in range(2))

    for val in (again.select(range(6, 12)), again.select([11, 6, 8, 7, 10, 9])):
        with pytest.raises(ConfigError, match="3 of the 6 val samples"):
            module(rows.select(range(9)), val).setup()
    assert numbers(module(rows.select(range(9)), again.select(range(9, 12))).val_dataloader()) == [9, 10, 11]
