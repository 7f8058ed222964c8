"""A bad sample is named and counted and changes no step count; a bad shard is refused before training."""

import gzip
import signal
import threading

import numpy as np
import pytest
from PIL import PngImagePlugin

from tests.helpers.making import encoded, key, labelled, png, rich, write_folders, write_shards, write_tar
from tests.helpers.processes import FORK
from tests.helpers.reading import as_rank, global_batches, ids_of, logs, module, number, numbers, read, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import ConfigError, DataError, Limits, SampleError, ShardError
from wdsmodule.formats.shard_list import ShardSource

FAULTS = {
    "not an image": {"png": b"<html>", "cls": 0},
    "truncated": {"png": png(0)[:100], "cls": 0},
    "empty file": {"png": b"", "cls": 0},
    "no image": {"cls": 0},
    "no label": {"png": png(0)},
    "out of range": {"png": png(0), "cls": 3},
    "unlabelled": {"png": png(0), "cls": -1},
    "not a number": {"png": png(0), "cls": "dog"},
    "invalid JSON": {"png": png(0), "json": "{"},
}


def spoiled(root, samples, bad, fault="not an image"):
    return write_shards(root, [samples], lambda n: FAULTS[fault] if n in bad else labelled(n))


@pytest.mark.parametrize("fault", FAULTS)
def test_training_replaces_a_bad_sample_and_validation_leaves_it_out(tmp_path, fault):
    dm = module(shards := spoiled(tmp_path, 12, {4}, fault), shards, num_classes=3)
    trained = numbers(dm.train_dataloader())

    assert (len(trained), set(trained)) == (12, set(range(12)) - {4})
    assert numbers(dm.val_dataloader()) == [n for n in range(12) if n != 4]
    ((origin, name, reason),) = [(bad.origin, bad.key, bad.reason) for bad in dm.bad_samples]
    assert (origin, name) == (str(tmp_path / "shard-000.tar"), key(4))
    assert fault in reason


def test_the_stand_in_is_the_same_on_any_ranks_and_workers(tmp_path):
    shards = spoiled(tmp_path, 24, {1, 2, 3, 9})
    alone = global_batches(train_loaders(1, shards), epochs=2)

    assert global_batches(train_loaders(3, shards, num_workers=1), epochs=2) == alone
    assert len(ids_of(alone)) == 48


def test_the_log_names_a_few_and_sums_up(tmp_path, caplog):
    dm = module(spoiled(tmp_path, 60, set(range(30))), allow="lost_samples")
    list(dm.train_dataloader())

    assert len(dm.bad_samples) == 30
    assert len(caplog.messages) == 6
    assert "30 bad samples of 60 were replaced" in caplog.messages[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wholly_bad_validation_batch_borrows_a_later_sample(tmp_path, workers):
    loader = module(
        None, spoiled(tmp_path, 12, {0, 1, 2, 3}), batch_size=3, num_workers=workers, allow="lost_samples"
    ).val_dataloader()
    for _ in range(2):
        batches = [numbers([batch]) for batch in loader]

        assert len(batches) == len(loader) == 4
        assert all(batches)
        assert sorted(n for batch in batches for n in batch) == list(range(4, 12))


def validated_by_ranks(shards, ranks, **options):
    """Return each rank's batches of sample numbers, and the bad samples that they met."""
    dms = [
        as_rank(module(None, shards, num_classes=3, allow="lost_samples", **options), rank, ranks)
        for rank in range(ranks)
    ]
    batches = [[numbers([batch]) for batch in dm.val_dataloader()] for dm in dms]
    return batches, sorted(number(bad.key) for dm in dms for bad in dm.bad_samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "bad", "ranks", "batch_size"),
    [
        (2000, range(1992, 2000), 8, 32),
        (400, range(340, 400), 2, 8),
        (400, range(100, 160), 2, 8),
        (400, [*range(300, 390), 399], 2, 8),
        (13, [12], 2, 4),
        (13, [11], 2, 2),
        (6, [3, 4, 5], 1, 3),
    ],
)
def test_bad_validation_samples_are_left_out_wherever_they_lie(tmp_path, samples, bad, ranks, batch_size):
    shards = spoiled(tmp_path, samples, set(bad))
    batches, reported = validated_by_ranks(shards, ranks, batch_size=batch_size)
    steps = len(as_rank(module(None, shards, batch_size=batch_size), 0, ranks).val_dataloader())

    assert {len(own) for own in batches} == {steps}
    assert sorted(n for own in batches for batch in own for n in batch) == sorted(set(range(samples)) - set(bad))
    assert reported == sorted(bad)


def test_a_lone_rank_with_fewer_good_samples_than_steps_ends_early(tmp_path):
    shards = spoiled(tmp_path / "shards", 10, {4, 9})
    trainer().validate(Recorder(tmp_path), module(None, shards, batch_size=1), verbose=False)

    assert ids_of(recorded(tmp_path, "val")) == [0, 1, 2, 3, 5, 6, 7, 8]


def test_one_of_several_ranks_with_fewer_good_samples_than_steps_stops_and_says_why(tmp_path):
    with pytest.raises(SampleError, match=r"too few good samples to give each of 3 batches one.*s00005"):
        validated_by_ranks(spoiled(tmp_path, 6, {5}), 2, batch_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_stretch_in_the_middle_costs_few_reads(tmp_path, workers, monkeypatch):
    reads, original = FORK.Value("i"), ShardSource.read

    def counted(source, ids, *rest):
        with reads.get_lock():
            reads.value += len(ids)
        return original(source, ids, *rest)

    loader = module(
        None, spoiled(tmp_path, 2000, set(range(900, 1000))), batch_size=8, num_workers=workers, allow="lost_samples"
    )
    loader = loader.val_dataloader()
    monkeypatch.setattr(ShardSource, "read", counted)

    assert len(numbers(loader)) == 1900
    assert reads.value < 1.2 * 2000


@pytest.mark.parametrize("workers", [0, 1])
def test_json_that_is_nested_too_deeply_is_a_bad_sample(tmp_path, workers):
    shards = write_shards(tmp_path, [3], lambda n: {**labelled(n), "json": "[" * (1 + 300 * n) + "]" * (1 + 300 * n)})
    dm = module(None, shards, extras=["json"], num_workers=workers, allow="lost_samples")

    assert numbers(dm.val_dataloader()) == [0]
    assert ["deeper than the limit of 100" in bad.reason for bad in dm.bad_samples] == [True, True]


@pytest.mark.timeout(60)
def test_what_cannot_cross_between_processes_is_an_error_and_no_hang(tmp_path):
    class Local(Exception):
        pass

    def raising(_):
        raise Local("my own words")

    shards = write_shards(tmp_path, [6])
    forked = {"num_workers": 1}
    with pytest.raises(RuntimeError, match="my own words"):
        list(module(shards, **forked, train_transform=raising).train_dataloader())
    captioned = write_shards(tmp_path / "captioned", [6], rich)
    with pytest.raises(DataError, match="cannot be passed from its worker"):
        list(module(captioned, **forked, target_type="t2i", tokenizer=lambda _: threading.Lock()).train_dataloader())


@pytest.mark.parametrize("error", [RuntimeError, ValueError, TimeoutError])
def test_a_signal_handlers_exception_inside_the_decoder_is_no_bad_sample(tmp_path, monkeypatch, error):
    def handler(*_):
        raise error("preempted")

    deep = encoded(np.full((8, 8), 40_000, np.uint16))  # which Pillow decodes
    dm = module(None, write_shards(tmp_path, [3], lambda n: {"png": deep, "cls": 0}))
    loader = dm.val_dataloader()
    before = signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(error, match="preempted"):
            list(loader)
    finally:
        signal.signal(signal.SIGUSR1, before)

    assert not dm.bad_samples


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("samples", "bad", "options", "words"),
    [
        (12, {4}, {"on_bad_sample": "raise"}, "s00004.*on_bad_sample='warn'"),
        (12, range(12), {}, "No good sample"),
        (600, range(0, 600, 4), {}, "over 5%|only 30 may be"),
    ],
)
def test_training_stops(tmp_path, samples, bad, options, words, workers):
    with pytest.raises(SampleError, match=words):
        list(module(spoiled(tmp_path, samples, set(bad)), num_workers=workers, **options).train_dataloader())


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_the_budget_is_that_of_all_ranks_together(tmp_path):
    def validate(bad):
        dm = module(None, spoiled(tmp_path / str(bad), 120, set(range(0, 20 * bad, 20))), batch_size=12)
        trainer(3).validate(Recorder(tmp_path / f"log{bad}"), dm, verbose=False)

    validate(5)
    assert len(ids_of(recorded(tmp_path / "log5", "val"))) == 115
    with pytest.raises(Exception, match="6 of 120 samples are bad or left out, and only 5 may be"):
        validate(6)


def failing(_):
    raise OSError("my own mistake")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("argument", ["train_transform", "target_transform"])
def test_an_exception_in_the_users_transform_is_never_swallowed(tmp_path, argument, workers):
    with pytest.raises(OSError, match="my own mistake"):
        list(module(write_shards(tmp_path, [6]), num_workers=workers, **{argument: failing}).train_dataloader())


def test_a_file_deleted_during_the_run_is_a_bad_sample(tmp_path):
    loader = (dm := module(None, write_folders(tmp_path, 6))).val_dataloader()
    (tmp_path / "bee/s00001.png").unlink()

    assert numbers(loader) == [0, 3, 4, 2, 5]
    assert "No such file" in dm.bad_samples[0].reason


SAMPLE_BYTES = 2560
DAMAGE = {
    "ends inside 's00002.png'": (lambda tar: tar[: 2 * SAMPLE_BYTES + 600], 2),
    "without the end-of-archive marker": (lambda tar: tar[: 2 * SAMPLE_BYTES], 2),
    "is truncated: it ends at": (lambda tar: tar[: 2 * SAMPLE_BYTES + 1536], 2),
    "compressed data ends early": (lambda tar: gzip.compress(tar, 0)[: 2 * SAMPLE_BYTES + 700], 2),
    "no valid header": (lambda tar: tar[:SAMPLE_BYTES] + b"?" * 512 + tar[SAMPLE_BYTES + 512 :], 1),
    "only zeros": (lambda tar: tar[:SAMPLE_BYTES] + bytes(5 << 20), 1),
    "duplicate key": (lambda tar: tar[:SAMPLE_BYTES] + tar, 4),
    "empty file": (lambda tar: b"", 0),
    "HTML page": (lambda tar: b"<!DOCTYPE html><html>Sign in</html>", 0),
    "Git LFS pointer": (lambda tar: b"version https://git-lfs.github.com/spec/v1\n", 0),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_shard_is_refused_or_keeps_its_whole_samples(tmp_path, cause):
    damage, whole = DAMAGE[cause]
    shard = write_shards(tmp_path, [3, 3]) / "shard-000.tar"
    shard.write_bytes(damage(shard.read_bytes()))

    for _ in ("cold", "cached"):
        with pytest.raises(ShardError, match=f"shard-000.tar .*{cause}.*on_bad_shard='warn'"):
            module(tmp_path).setup("fit")
        with logs(f"{cause}.*{whole} whole samples"):
            found, dm = read(tmp_path, on_bad_shard="warn")
        assert (len(found), dm.bad_samples) == (whole + 3, [])


def test_a_member_over_the_limit_is_a_bad_sample(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.png": png(0), "b.png": png(1, 64, 64)})
    found, dm = read(shard, "none", limits=Limits(max_member_gb=5e-6))

    assert len(found) == 1
    assert "limits.max_member_gb" in dm.bad_samples[0].reason


def test_a_compressed_shard_may_expand_only_so_far(tmp_path, cache):
    shard = write_tar(tmp_path / "0.tgz", {"a.png": png(0), "a.bin": bytes(8 << 20)}, mode="w:gz")
    with pytest.raises(ShardError, match=r"limits.max_expanded_gb"):
        read(shard, "none", limits=Limits(max_expanded_gb=0.001))

    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 1 << 20
    assert len(read(shard, "none")[0]) == 1


def test_a_limit_must_be_positive():
    with pytest.raises(ConfigError, match=r"limits.max_pixels is 0"):
        Limits(max_pixels=0)
