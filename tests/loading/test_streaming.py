"""Shards read front to back: equal steps, seeded passes, and every shard before any repeats."""

import json
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint

from tests.helpers.making import CLASSES, key, labelled, png, rich, write_files, write_folders, write_shards, write_tar
from tests.helpers.processes import exit_codes, free_port
from tests.helpers.reading import global_batches, ids_of, logs, module, numbers, train_loaders
from tests.helpers.training import Recorder, recorded, records, trainer
from wdsmodule import ConfigError, ShardError


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "set", [5, 14, 7, 4])


def test_a_stream_is_seeded_and_each_pass_is_whole_and_new(shards, cache):
    def passes(**options):
        loader = module(shards, streaming=True, train_size=30, **options).train_dataloader()
        return [numbers(loader) for _ in range(3)]

    first = passes()

    assert [sorted(one) for one in first] == [list(range(30))] * 3
    assert len({*map(tuple, first + passes(seed=1))}) == 6
    assert passes() == first
    assert not list(cache.iterdir())


@pytest.mark.parametrize("sizes", [[48], [24, 24], [8] * 6])
def test_ranks_and_workers_share_any_number_of_shards(tmp_path, sizes):
    loaders = train_loaders(2, write_shards(tmp_path, sizes), streaming=True, train_size=48, num_workers=2)

    assert sorted(ids_of(global_batches(loaders))) == list(range(48))


def test_more_readers_than_samples_do_not_hang(tmp_path):
    loaders = train_loaders(3, write_shards(tmp_path, [2]), streaming=True, train_size=12)

    assert set(ids_of(global_batches(loaders))) == {0, 1}


@pytest.mark.slow
def test_without_counts_a_train_size_streams_with_one_notice_and_exact_validation(tmp_path, shards, server):
    write_shards(tmp_path / "val", [4, 3], first=50)
    dm = module(f"{server.url}/set", f"{server.url}/val", train_size=42, num_workers=1)
    with logs("streamed.*may repeat and miss.*wdsmodule index") as warned:
        dm.setup("fit")
    server.faults["shard-001.tar"] = ["short", 503]
    trainer(2, max_epochs=2).fit(Recorder(tmp_path / "log"), dm)

    assert len(warned) == 1
    assert list(map(len, records(tmp_path / "log"))) == [14, 14]
    assert sorted(ids_of(recorded(tmp_path / "log", "val"))) == sorted(2 * list(range(50, 57)))


def test_an_endless_stream_trains_validates_and_does_not_replay_its_start(tmp_path, shards):
    options = {"max_epochs": -1, "val_check_interval": 4}
    (first := trainer(max_steps=9, **options)).fit(Recorder(tmp_path / "a"), module(shards, shards, streaming=True))
    first.save_checkpoint(checkpoint := tmp_path / "a.ckpt")
    trainer(max_steps=12, **options).fit(Recorder(tmp_path / "b"), module(shards, streaming=True), ckpt_path=checkpoint)
    before, after = recorded(tmp_path / "a"), recorded(tmp_path / "b")

    assert not hasattr(module(shards, streaming=True).train_dataloader(), "__len__")
    assert (len(before), len(recorded(tmp_path / "a", "val")), len(after)) == (9, 10, 3)
    assert ids_of(after) != ids_of(before[:3])


def test_streams_mix_by_weight(tmp_path, shards):
    paths = [shards, write_shards(tmp_path / "other", [5], first=100)]
    loader = module(paths, streaming=True, train_weights=[1, 3]).train_dataloader()

    assert Counter(n < 100 for n in numbers(islice(loader, 8))) == {True: 12, False: 36}


def test_a_bad_sample_in_a_stream_is_named_and_changes_no_step(tmp_path):
    shards = write_shards(tmp_path, [12], lambda n: {"png": b"x", "cls": 0} if n == 3 else labelled(n))
    dm = module(shards, streaming=True, train_size=24)

    assert len(seen := numbers(dm.train_dataloader())) == 24
    assert (3 in seen, [bad.key for bad in dm.bad_samples]) == (False, ["s00003"])


@pytest.mark.parametrize("length", [0, 2 * 2560, 2 * 2560 + 700])
def test_a_bad_shard_stops_a_stream_or_is_reported(shards, length):
    (shard := shards / "shard-001.tar").write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ShardError, match=r"shard-001.tar is (truncated|an empty file)"):
        list(module(shards, streaming=True, train_size=30).train_dataloader())

    dm = module(shards, streaming=True, train_size=30, on_bad_shard="warn")
    assert len(numbers(dm.train_dataloader())) == 30
    assert [bad.origin for bad in dm.bad_samples] == [str(shard)]


def test_folders_cannot_be_streamed(tmp_path):
    with pytest.raises(ConfigError, match="cannot be streamed"):
        module(write_folders(tmp_path, 6), streaming=True).setup("fit")


def streamed_targets(path, count, **options):
    (batch,) = module(path, streaming=True, train_size=count, batch_size=count, **options).train_dataloader()
    return dict(zip(batch["key"], batch["target"].tolist(), strict=True))


@pytest.mark.parametrize("classes", [None, CLASSES])
def test_a_tar_of_class_folders_streams_with_the_labels_that_its_index_gives(tmp_path, classes):
    members = {"pets/README.md": "hello", **{f"pets/{CLASSES[n % 3]}/v1.{key(n)}.png": png(n) for n in range(9)}}
    path = write_tar(tmp_path / "pets.tar", members)
    (indexed,) = module(None, path, batch_size=9).val_dataloader()

    assert streamed_targets(path, 9, classes=classes) == dict(
        zip(indexed["key"], indexed["target"].tolist(), strict=True)
    )
    assert indexed["target"].tolist() == [number % 3 for number in numbers([indexed])]


def test_remote_class_folders_need_their_names_to_stream(tmp_path, server):
    write_tar(tmp_path / "pets.tar", {f"{CLASSES[n % 3]}/{key(n)}.png": png(n) for n in range(3)})
    with pytest.raises(ConfigError, match=r"labelled by folders.*List them in classes"):
        streamed_targets(f"{server.url}/pets.tar", 3)

    assert streamed_targets(f"{server.url}/pets.tar", 3, classes=CLASSES) == {
        f"{CLASSES[n]}/{key(n)}": n for n in range(3)
    }


def test_tars_joined_with_cat_stream_whole(tmp_path):
    halves = sorted(write_shards(tmp_path / "halves", [200, 130]).iterdir())
    joined = write_files(tmp_path, {"joined.tar": b"".join(map(Path.read_bytes, halves))}) / "joined.tar"

    assert streamed_targets(joined, 330) == {key(n): n % 3 for n in range(330)}


def test_a_stream_is_filtered_and_keeps_classes(tmp_path, server):
    write_shards(tmp_path / "set", [20, 31, 9], rich)
    options = {"train_filter": "score >= 4", "keep_classes": [0, 2], "num_classes": 3, "train_size": 24}
    batches = list(module(f"{server.url}/set/", **options).train_dataloader())

    assert sorted(numbers(batches)) == [n for n in range(60) if n % 10 >= 4 and n % 3 != 1]
    assert [label for batch in batches for label in batch["target"].tolist()] == [n % 3 for n in numbers(batches)]


@pytest.mark.parametrize(
    ("condition", "words"), [("scores > 1", "Filter on one of .*score"), ("score > 99", "no sample is left")]
)
def test_a_filter_that_no_streamed_sample_passes_is_refused(tmp_path, condition, words):
    with pytest.raises(ConfigError, match=words):
        next(iter(module(write_shards(tmp_path, [9], rich), streaming=True, train_filter=condition).train_dataloader()))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_stream_gives_the_rest_of_its_pass(tmp_path, workers):
    def loader():
        return module(shards, streaming=True, train_size=120, shuffle_window=10, num_workers=workers).train_dataloader()

    shards, seen, state = write_shards(tmp_path, [20] * 6), [], None
    for steps in (4, 6, 4):
        resumed = loader()
        if state:
            resumed.load_state_dict(json.loads(json.dumps(state)))
        seen += numbers(islice(resumed, steps))
        state = resumed.state_dict()

    assert len(set(seen)) == len(seen) == 84


def test_a_resumed_stream_does_not_fetch_the_shards_that_it_has_finished(tmp_path, server):
    write_shards(tmp_path / "set", [12] * 10)
    options = {"train_size": 120, "shuffle_window": 2, "num_classes": 3}
    before = numbers(islice(first := module(f"{server.url}/set/", **options).train_dataloader(), 13))
    second = module(f"{server.url}/set/", **options).train_dataloader()
    second.load_state_dict(first.state_dict())
    server.fetches.clear()

    assert sorted(before + numbers(second)) == list(range(120))
    assert sum(server.fetches.values()) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "later_ranks", "train_size"), [(2, 3, 240), (3, 1, 0), (1, 2, 0)])
def test_a_stream_that_is_resumed_on_other_ranks_repeats_nothing(tmp_path, ranks, later_ranks, train_size):
    def fit(name, ranks, steps, **options):
        saver = ModelCheckpoint(tmp_path, name, every_n_train_steps=12, enable_version_counter=False)
        fitter = trainer(ranks, max_steps=steps, callbacks=[saver], enable_checkpointing=True)
        dm = module(shards, streaming=True, train_size=train_size, shuffle_window=10, num_workers=1)
        fitter.fit(Recorder(tmp_path / name), dm, **options)
        return ids_of(recorded(tmp_path / name))

    shards = write_shards(tmp_path / "set", [20] * 12)
    seen = fit("first", ranks, 12) + fit("second", later_ranks, 24, ckpt_path=tmp_path / "first.ckpt")

    assert len(set(seen)) == len(seen) == 144


def test_a_rank_that_is_ahead_adds_nothing_to_another_s_checkpoint(tmp_path):
    def loader():
        return module(shards, streaming=True, train_size=120, shuffle_window=5).train_dataloader()

    def rank(number):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=number, world_size=2)
        seen = numbers(islice(own := loader(), 3 + 4 * number))
        dist.barrier()
        (tmp_path / f"{number}.json").write_text(json.dumps([seen[:9], own.state_dict() if number == 0 else None]))
        dist.barrier()

    shards, port = write_shards(tmp_path / "set", [20] * 6), free_port()
    assert exit_codes(partial(rank, 0), partial(rank, 1)) == [0, 0]
    (first, state), (second, _) = (json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2))
    resumed = loader()
    resumed.load_state_dict(state)

    assert sorted(first + second + numbers(resumed)) == list(range(120))
