"""Samplers draw what they say, and keep equal steps, exact resumes and `batch_at`."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch

from tests.helpers.making import key, labelled, png, write_files, write_shards
from tests.helpers.reading import as_rank, global_batches, module, numbers, only_batch, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import ClassBalancedSampler, Column, ConfigError, GroupSampler, ImageDataModule, WeightedSampler
from wdsmodule.tools.inputs import load_datamodule

SAMPLERS = [WeightedSampler("weight"), ClassBalancedSampler(0.5), GroupSampler(2), GroupSampler(3, "person")]


def label_of(n):
    """The classes have 64, 16 and 4 of 84 samples."""
    return (n >= 64) + (n >= 80)


def sample(n):
    return {"png": png(n), "cls": label_of(n), "json": {"weight": n % 3, "person": f"p{n // 7}"}}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "set", [30, 54], sample)


def test_each_sample_comes_in_proportion_to_its_weight(shards):
    loader = module(shards, sampler=WeightedSampler("weight")).train_dataloader()
    epochs = [numbers(loader) for _ in range(2)]

    assert [Counter(epoch) for epoch in epochs] == [{n: n % 3 for n in range(84) if n % 3}] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(("power", "counts"), [(0, [64, 16, 4]), (0.5, [48, 24, 12]), (1, [28, 28, 28])])
def test_a_class_weighs_a_power_of_its_count(shards, power, counts):
    labels = Counter(map(label_of, numbers(module(shards, sampler=ClassBalancedSampler(power)).train_dataloader())))

    assert [labels[label] for label in range(3)] == pytest.approx(counts, abs=1)


def test_balance_classes_is_a_sampler_and_their_checkpoints_are_alike(shards):
    first = module(shards, balance_classes=True).train_dataloader()
    second = module(shards, sampler=ClassBalancedSampler()).train_dataloader()
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())

    assert numbers(second) == numbers(batches)


def test_groups_stay_whole_on_one_rank_and_differ_within_a_batch(shards):
    loaders = train_loaders(2, shards, sampler=GroupSampler(3, "person"), batch_size=12)
    steps = [[numbers([batch]) for batch in step] for _ in range(4) for step in zip(*loaders, strict=True)]

    for step in steps:
        groups = [of_rank[start : start + 3] for of_rank in step for start in (0, 3)]
        assert [(len(set(group)), len({n // 7 for n in group})) for group in groups] == [(3, 1)] * 4
        assert len({group[0] // 7 for group in groups}) == 4
    assert len({n for step in steps for of_rank in step for n in of_rank}) == 84


def test_a_group_that_is_too_small_repeats_its_samples(tmp_path):
    shards = write_shards(tmp_path, [6], lambda n: {"png": png(n), "cls": int(n == 5)})
    (batch,) = module(shards, sampler=GroupSampler(3)).train_dataloader()

    assert Counter(numbers([batch]))[5] == batch["target"].sum() == 3


@pytest.mark.parametrize("bad", [{8}, set(range(7, 14))])
def test_a_stand_in_comes_from_its_group_and_a_lost_group_gives_way_to_another(tmp_path, bad):
    shards = write_shards(tmp_path, [84], lambda n: sample(n) | ({"png": b"junk"} if n in bad else {}))
    dm = module(shards, sampler=GroupSampler(3, "person"), allow=["lost_samples"])
    seen = [n for _ in range(3) for n in numbers(dm.train_dataloader())]

    assert dm.bad_samples
    assert not bad & set(seen)
    assert all(len({n // 7 for n in seen[start : start + 3]}) == 1 for start in range(0, len(seen), 3))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_batches_resumes_and_batch_at_are_the_same_on_any_ranks(shards, sampler):
    options = {"sampler": sampler, "batch_size": 12}
    whole = global_batches(train_loaders(1, shards, **options), epochs=2)
    list(islice(stopped := module(shards, **options).train_dataloader(), 3))
    resumed = train_loaders(2, shards, **options)
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(stopped.state_dict())))

    assert global_batches([[loader.batch_at(1, 2)] for loader in resumed]) == [whole[9]]
    assert global_batches(resumed, epochs=2) == whole[3:]


def test_another_sampler_is_refused_in_mid_epoch(shards):
    list(islice(stopped := module(shards, sampler=GroupSampler(2)).train_dataloader(), 3))
    resumed = module(shards, sampler=GroupSampler(3)).train_dataloader()
    resumed.load_state_dict(stopped.state_dict())

    with pytest.raises(ConfigError, match=r"sampler was .*'per_group': 2.* and is now .*'per_group': 3"):
        next(iter(resumed))


def test_a_sampler_comes_from_a_config_and_from_a_checkpoint(tmp_path, shards):
    sampler = "{class_path: wdsmodule.GroupSampler, init_args: {per_group: 3, key: person}}"
    text = f"data: {{train_dir: {shards}, sampler: {sampler}, output: dict, image_size: 8, batch_size: 6}}"
    dm = load_datamodule(write_files(tmp_path, {"job.yaml": text}) / "job.yaml")
    dm.num_workers = 0
    (fitter := trainer()).fit(Recorder(tmp_path / "log"), dm)
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    again = ImageDataModule.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)

    assert again.sampler == {"name": "group", "per_group": 3, "key": "person"}
    assert global_batches([[again.train_dataloader().batch_at(0, 0)]]) == recorded(tmp_path / "log")[:1]


def people(root, names):
    return write_files(root, {f"{name}/{key(n)}.png": png(n) for name in names for n in range(4)})


def test_validation_may_have_identities_that_training_lacks(tmp_path):
    sets = {"query": people(tmp_path / "query", "xb"), "gallery": people(tmp_path / "gallery", "bwx")}
    dm = module(people(tmp_path / "known", "abc"), sets, sampler=GroupSampler(2))
    dm.setup("fit")
    labels = {
        name: {
            (path[0], int(label)) for batch in loader for path, label in zip(batch["key"], batch["target"], strict=True)
        }
        for name, loader in dm.val_dataloader().items()
    }

    assert dm.num_classes == 3
    assert labels == {"query": {("b", 1), ("x", 4)}, "gallery": {("b", 1), ("w", 3), ("x", 4)}}


def test_numbered_identities_may_be_new_too(tmp_path, shards):
    val = write_shards(tmp_path / "val", [6], lambda n: {"png": png(n), "cls": n}, first=100)

    assert next(iter(module(shards, val, sampler=GroupSampler(2)).val_dataloader()))["target"].tolist() == [
        *range(100, 106)
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": torch.utils.data.WeightedRandomSampler([1], 1)}, r"Use wdsmodule.WeightedSampler\(key\)"),
        ({"sampler": torch.utils.data.RandomSampler(range(3))}, "Leave sampler unset"),
        ({"sampler": torch.utils.data.BatchSampler(range(3), 1, False)}, "GroupSampler"),
        ({"sampler": {"name": "group"}}, "needs per_group"),
        ({"sampler": GroupSampler(2)}, "Make the global batch a multiple of 4"),
        ({"sampler": GroupSampler(3, "persons")}, "Set the sampler's key to one of .*person"),
        ({"sampler": WeightedSampler("person")}, "84 of 84 samples have no weight.*one of .*weight"),
        ({"sampler": GroupSampler(3), "target_type": "none"}, "needs target_type='c2i'"),
        ({"sampler": GroupSampler(3), "recipe": "deit"}, "repeats each decide"),
        ({"sampler": GroupSampler(3), "balance_classes": True}, "Keep one"),
    ],
)
def test_what_cannot_work_is_refused(shards, options, words):
    with pytest.raises(ConfigError, match=words):
        as_rank(module(shards, **options), 0, 2).setup("fit")


def test_samples_without_a_weight_are_refused_with_a_filter_that_works(tmp_path):
    shards = write_shards(tmp_path, [14], lambda n: labelled(n) | {"json": {"weight": [None, -1][n] if n < 2 else 1}})
    with pytest.raises(ConfigError, match=r"2 of 14 samples .* train_filter='weight >= 0'"):
        module(shards, sampler=WeightedSampler("weight")).setup("fit")
    loader = module(shards, sampler=WeightedSampler("weight"), train_filter="weight >= 0").train_dataloader()

    assert sorted(numbers(loader)) == list(range(2, 14))


def test_a_new_identity_has_one_label_in_validation_and_test(tmp_path):
    paths = people(tmp_path / "known", "abc"), people(tmp_path / "query", "xb")
    dm = module(*paths, test_dir=people(tmp_path / "gallery", "bwx"), sampler=GroupSampler(2))

    def labels(loader):
        return {
            path[0]: int(label) for batch in loader for path, label in zip(batch["key"], batch["target"], strict=True)
        }

    assert labels(dm.val_dataloader()) == {"b": 1, "x": 3}
    assert labels(dm.test_dataloader()) == {"b": 1, "w": 4, "x": 3}

    (fitter := trainer()).fit(Recorder(tmp_path / "log"), dm)
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    later = module(None, people(tmp_path / "strangers", "bxyz"), sampler=GroupSampler(2))
    trainer().validate(Recorder(tmp_path / "log"), later, ckpt_path=tmp_path / "last.ckpt")
    assert labels(later.val_dataloader()) == {"b": 1, "x": 3, "y": 4, "z": 5}


@pytest.mark.parametrize("is_a_column", [False, True])
@pytest.mark.parametrize("container", ["shards", "table"])
def test_ids_that_are_listed_as_names_stay_names_in_validation(tmp_path, container, is_a_column):
    def write(name, ids, first):
        if container == "shards":
            fields = {first + n: {"png": png(first + n), "json": {"id": id}} for n, id in enumerate(ids)}
            return write_shards(tmp_path / name, [len(ids)], fields.get, first=first)
        files = {f"{key(first + n)}.png": png(first + n) for n in range(len(ids))}
        rows = "".join(f"{file},{id}\n" for file, id in zip(files, ids, strict=True))
        return write_files(tmp_path / name, {**files, "rows.csv": "file,id\n" + rows}) / "rows.csv"

    paths, known = (write("a", [7, 11, 1500] * 4, 0), write("b", [11, 1, 7, 1501], 20)), ["7", "11", "1500"]
    as_column = {"target_type": "none", "columns": {"id": Column("id", "label", labels=known)}}
    options = as_column if is_a_column else {"target_key": "id", "classes": known}
    dm = module(*paths, sampler=GroupSampler(2, "id" if is_a_column else None), **options)

    assert only_batch(dm.val_dataloader())["id" if is_a_column else "target"].tolist() == [1, 3, 0, 4]


def test_whole_identities_can_be_held_out(tmp_path):
    shards = write_shards(tmp_path, [80], lambda n: {"png": png(n), "cls": n // 4})
    dm = module(shards, val_split=0.2, split_by="cls", sampler=GroupSampler(2))
    trained, validated = ({n // 4 for n in numbers(loader)} for loader in (dm.train_dataloader(), dm.val_dataloader()))

    assert len(validated) == len(validated - trained) == 4


@pytest.mark.parametrize(("power", "counts"), [(0.5, [48, 24, 12]), (1, [28, 28, 28])])
def test_excluded_samples_leave_the_classes_in_balance(shards, power, counts):
    excluded = range(64, 78)
    seen = numbers(
        module(shards, sampler=ClassBalancedSampler(power), exclude=list(map(key, excluded))).train_dataloader()
    )

    assert not set(seen) & set(excluded)
    assert [list(map(label_of, seen)).count(label) for label in range(3)] == pytest.approx(counts, abs=1)
