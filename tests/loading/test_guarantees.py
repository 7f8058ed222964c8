"""The guarantees without a Trainer; test_trainer.py proves them under one."""

import gc
import multiprocessing
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from tests.helpers.making import CLASSES, key, npy, png, write_files, write_folders, write_shards, write_tar
from tests.helpers.reading import (
    BUCKETS,
    as_rank,
    global_batches,
    identities,
    ids_of,
    logs,
    module,
    noisy,
    numbers,
    train_loaders,
)
from wdsmodule import ConfigError, ImageDataModule


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [3, 20, 0, 17])


def test_an_epoch_repeats_nothing_and_drops_a_different_remainder(shards):
    loader = module(shards).train_dataloader()
    epochs = [numbers(loader) for _ in range(3)]

    assert len(loader) == 6
    assert all(len(seen) == len(set(seen)) == 36 for seen in epochs)
    assert len({frozenset(seen) for seen in epochs}) == 3


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (3, 0), (6, 0), (1, 3), (2, 1)])
def test_global_batches_do_not_depend_on_ranks_or_workers(shards, ranks, workers):
    expected = global_batches(train_loaders(1, shards), epochs=2)

    assert global_batches(train_loaders(ranks, shards, num_workers=workers), epochs=2) == expected


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches(shards):
    spawned = train_loaders(1, shards, num_workers=1, multiprocessing_context="spawn")

    assert global_batches(spawned, epochs=2) == global_batches(train_loaders(1, shards), epochs=2)


@pytest.mark.parametrize("window", [None, 7])
def test_shards_folders_and_tables_give_the_same_batches(tmp_path, window):
    stored = sorted(range(30), key=lambda n: n % 3)
    folders = write_folders(tmp_path / "folders", 30)
    for shard, part in enumerate((stored[:4], stored[4:])):
        write_tar(
            tmp_path / f"shards/{shard}.tar",
            [m for n in part for m in ((f"{key(n)}.png", png(n)), (f"{key(n)}.cls", n % 3))],
        )
    rows = "".join(f"folders/{CLASSES[n % 3]}/{key(n)}.png,{n % 3}\n" for n in stored)
    write_files(tmp_path, {"table.csv": "file,label\n" + rows})

    def batches(path):
        return [(identities(b), b["target"].tolist()) for b in module(path, shuffle_window=window).train_dataloader()]

    assert batches(tmp_path / "shards") == batches(folders) == batches(tmp_path / "table.csv")


def test_data_is_only_read(tmp_path, shards):
    folders = write_folders(tmp_path / "folders", 9)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in before:
        path.chmod(0o555)

    assert len(numbers(module(shards).train_dataloader()) + numbers(module(None, folders).val_dataloader())) == 45
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_padding_completes_the_last_batch_from_the_start(shards):
    seen = numbers(module(shards, ddp_equalize="pad").train_dataloader())

    assert sorted(seen[:40]) == list(range(40))
    assert seen[40:] == seen[:2]


@pytest.mark.parametrize(("train_size", "steps"), [(13, 2), (60, 10)])
def test_train_size_cuts_an_endless_sequence_in_which_every_sample_has_its_turn(shards, train_size, steps):
    loader = module(shards, train_size=train_size).train_dataloader()
    seen = [n for _ in range(7) for n in numbers(loader)]

    assert len(loader) == steps
    assert sorted(seen[:40]) == sorted(seen[40:80]) == list(range(40))


def test_val_size_is_a_fixed_subset_spread_over_the_set(shards):
    loader = module(None, shards, val_size=4).val_dataloader()

    assert numbers(loader) == numbers(loader) == [5, 15, 25, 35]
    with logs("all are used"):
        assert len(numbers(module(None, shards, val_size=99).val_dataloader())) == 40


def test_per_device_batch_size_multiplies(shards):
    loaders = train_loaders(3, shards, per_device_batch_size=2)

    assert global_batches(loaders) == global_batches(train_loaders(1, shards))


def test_the_seed_defaults_to_lightnings(shards, monkeypatch):
    unseeded = numbers(module(shards).train_dataloader())
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")

    assert numbers(module(shards).train_dataloader()) == numbers(module(shards, seed=7).train_dataloader()) != unseeded
    assert numbers(module(shards, seed=0).train_dataloader()) == unseeded


def test_default_batches_are_float_images_and_labels(shards):
    dm = ImageDataModule(shards, shards, 4, 0, allow="overlap")
    (images, labels), (val_images, _) = next(iter(dm.train_dataloader())), next(iter(dm.val_dataloader()))

    assert (images.shape, images.dtype, labels.dtype) == ((4, 3, 176, 176), torch.float32, torch.int64)
    assert val_images.shape == (4, 3, 224, 224)
    assert images.is_contiguous()
    assert 0 <= val_images.min() < val_images.max() <= 1


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_are_kept_never_change(shards, workers):
    loader = module(shards, num_workers=workers).train_dataloader()
    kept = []
    for step, batch in enumerate(batch for _ in range(6) for batch in loader):
        held = [batch["image"], batch["image"][1:3, 0], batch["image"].numpy()[0], batch["target"], None][step % 5]
        if held is not None:
            kept.append((held, np.array(held.tolist())))
    loader.close()

    assert all(np.array_equal(held.tolist(), copy) for held, copy in kept)


def test_a_users_random_transform_is_seeded_per_sample(shards):
    expected = global_batches(train_loaders(1, shards, train_transform=noisy), epochs=2)

    assert global_batches(train_loaders(2, shards, train_transform=noisy, num_workers=1), epochs=2) == expected
    assert len({sample for step in expected for sample in step}) == 72


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_global_generators_alone(shards, workers):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draws()
    seed()
    list(module(shards, train_transform=noisy, num_workers=workers).train_dataloader())

    assert draws() == expected


@pytest.mark.parametrize(
    ("transform", "shape", "top"),
    [
        (lambda image: image, (6, 3, 12, 16), 1),
        (lambda image: image.convert("L"), (6, 1, 12, 16), 1),
        (np.asarray, (6, 3, 12, 16), 1),
        (v2.PILToTensor(), (6, 3, 12, 16), 1),
        (lambda image: torch.full((2, 5), 7.0), (6, 2, 5), 7),
    ],
)
def test_a_transforms_pixels_are_scaled_and_its_floats_pass_unchanged(shards, transform, shape, top):
    images = next(iter(module(None, shards, val_transform=transform, recipe="clip").val_dataloader()))["image"]

    assert (images.shape, images.dtype) == (shape, torch.float32)
    assert images.max() == pytest.approx(top, abs=0.1)


def two_views(image):
    return [noisy(image), noisy(image)]


def test_a_transform_may_give_several_views(shards):
    dm = module(shards, train_transform=two_views, num_workers=1)

    assert [view.shape for view in next(iter(dm.train_dataloader()))["image"]] == [(6, 3, 8, 8)] * 2


def test_an_abandoned_pass_is_followed_by_the_next_epoch(shards):
    reference, loader = module(shards).train_dataloader(), module(shards, num_workers=2).train_dataloader()
    epochs = [list(map(identities, reference)) for _ in range(4)]
    next(iter(loader))

    assert list(map(identities, loader)) == epochs[1]
    loader.sampler.set_epoch(3)
    assert list(map(identities, loader)) == epochs[3]


@pytest.mark.parametrize("taken", [0, 2, 6, 8])
def test_a_plain_loop_resumes_from_the_loaders_state(shards, taken):
    expected = global_batches(train_loaders(1, shards), epochs=3)
    (first,) = train_loaders(1, shards)
    list(islice((batch for _ in range(3) for batch in first), taken))
    resumed = train_loaders(2, shards)
    for loader in resumed:
        loader.load_state_dict(first.state_dict())

    assert global_batches(resumed, epochs=3 - resumed[0].epoch) == expected[taken:]


def test_workers_persist_and_end_with_their_datamodule(shards):
    before = set(multiprocessing.active_children())
    dm = module(shards, num_workers=2)
    gc.disable()
    try:
        list(dm.train_dataloader())
        workers = set(multiprocessing.active_children()) - before
        list(dm.train_dataloader())

        assert len(workers) == 2
        assert set(multiprocessing.active_children()) - before == workers
        del dm
        assert not set(multiprocessing.active_children()) - before
    finally:
        gc.enable()


def test_changed_arguments_take_effect_when_a_loader_is_asked_for_again(shards):
    dm = module(shards)
    list(dm.train_dataloader())
    dm.batch_size, dm.image_size = 10, 4

    assert [batch["image"].shape for batch in dm.train_dataloader()] == [(10, 3, 4, 4)] * 4


def test_a_list_without_weights_is_a_concatenation(tmp_path):
    both = [write_shards(tmp_path / "a", [7, 5]), write_folders(tmp_path / "b", 12, first=12)]

    assert sorted(numbers(module(both).train_dataloader())) == list(range(24))


def test_a_mixture_has_exact_proportions_on_every_rank_count(tmp_path):
    both = [write_shards(tmp_path / "a", [50]), write_folders(tmp_path / "b", 10, first=50)]
    steps = global_batches(train_loaders(1, both, train_weights=[1, 1]))
    seen = Counter(ids_of(steps))

    assert [seen[n] for n in range(50, 60)] == [3] * 10
    assert Counter(seen[n] for n in range(50)) == {1: 30, 0: 20}
    assert global_batches(train_loaders(2, both, train_weights=[1, 1])) == steps
    assert all(8 < sum(n < 50 for n in numbers(own)) < 22 for own in train_loaders(2, both, train_weights=[1, 1]))


@pytest.mark.parametrize(
    ("options", "ranks", "words"),
    [
        ({"batch_size": 8}, 3, "3 ranks cannot share it evenly. Use 6 or 9"),
        ({"batch_size": 64}, 1, "has 40 samples, fewer than one global batch of 64"),
        ({"train_size": 5}, 1, "train_size=5 is fewer"),
        ({"val_size": 2}, 3, "fewer than the 3 ranks"),
        ({"image_key": "jpg"}, 1, r"no 'jpg'.*\['png'\]"),
        ({"target_key": "json:label"}, 1, r"no 'json:label'.*\['cls'\]"),
        ({"target_type": "t2i"}, 1, "has no caption"),
        ({"extras": ["url"]}, 1, "no 'url'. Set extras"),
        ({"webdataset": False}, 1, "webdataset=False"),
        ({"train_filter": "json:score > 1"}, 1, "no sample has a 'json:score'"),
        ({"keep_classes": ["dog"]}, 1, "no class 'dog'"),
    ],
)
def test_mistakes_about_the_data_are_refused_at_setup(shards, options, ranks, words):
    with pytest.raises(ConfigError, match=words):
        as_rank(module(shards, shards, **options), 0, ranks).setup("fit")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("nowhere", "nowhere does not exist"),
        ("shards/x-*.tar", "matches nothing"),
        ("shards/shard-{000..004}.tar", "shard-004.tar does not exist"),
        ("shards/shard-{000..004.tar", "unbalanced"),
        ("shards/shard-{001,001}.tar", "named twice"),
        ("shards/shard-002.tar", "holds no samples"),
        ("${UNSET_DATA}/a.tar", "UNSET_DATA"),
    ],
)
def test_wrong_paths_are_refused_at_setup(shards, path, words):
    with pytest.raises(ConfigError, match=words):
        module(f"{shards.parent}/{path}").setup("fit")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 4, "per_device_batch_size": 2}, "Keep one"),
        ({"batch_size": 0}, "1 or more"),
        ({"batch_size": "8"}, "whole number"),
        ({"ddp_equalize": False}, "drop"),
        ({"recipe": "resnet"}, "no recipe 'resnet'"),
        ({"image_size": 64, "val_crop_size": 32}, "sets both crops"),
        ({"val_resize_size": 100}, "smaller than the validation crop"),
        ({"classes": ["a", "b"], "num_classes": 3}, "classes has 2 names"),
        ({"extras": ["url"]}, "output='dict'"),
        ({"extras": ["key"], "output": "dict"}, "batches have already"),
        ({"tokenizer": len}, "needs target_type='t2i'"),
        ({"train_weights": [1, 2]}, "train_dir lists 1"),
        ({"train_weights": [-1]}, "0 or more"),
        ({"val_split": 0.1, "val_dir": "v"}, "Keep one"),
        ({"recipe": "deit", "target_type": "t2i"}, "captions cannot follow"),
        ({"train_filter": "score = 3"}, "key operator value"),
        ({"train_filter": "a > 1 and b < 2"}, "several as a list"),
        ({"random_erasing_p": 2}, "from 0 to 1"),
    ],
)
def test_contradictory_arguments_are_refused_at_once(options, words):
    with pytest.raises(ConfigError, match=words):
        ImageDataModule("data", **options)


@pytest.mark.parametrize("holds_arrays", [False, True])
def test_a_bucket_that_is_smaller_than_a_batch_is_trained_on(tmp_path, holds_arrays):
    def sample(n):
        size = (8, 8) if n < 9 else (6, 10)
        return {"cls": n % 3, **({"npy": npy(np.zeros(size))} if holds_arrays else {"png": png(n, *size)})}

    loader = module(write_shards(tmp_path, [11], sample), recipe=BUCKETS, batch_size=4).train_dataloader()
    epochs = [numbers(loader) for _ in range(8)]

    assert {number for epoch in epochs for number in epoch} == set(range(11))
    assert holds_arrays or all(len(set(epoch)) == len(epoch) == 8 for epoch in epochs)
