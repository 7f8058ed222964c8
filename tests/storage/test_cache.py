"""The cache can be raced, killed, damaged or full, and never yields stale data."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.helpers.making import png, write_folders, write_shards, write_table
from tests.helpers.processes import exit_codes
from tests.helpers.reading import global_batches, identities, module, numbers, train_loaders
from wdsmodule import ADMRecipe, DataWarning, ShardError
from wdsmodule.sample import GIB
from wdsmodule.storage.bounded import BoundedStore, Draft
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.records import Records
from wdsmodule.transforms.decode import Picture

BACKENDS = {
    "shards": lambda root: write_shards(root, [5, 3, 4]),
    "compressed": lambda root: write_shards(root, [5, 3, 4], mode="w:gz"),
    "folders": lambda root: write_folders(root, 12),
    "table": lambda root: write_table(root, 12),
}


@pytest.fixture(params=BACKENDS)
def data(request, tmp_path):
    return BACKENDS[request.param](tmp_path / "data")


def validated(path, **options):
    return [sample for batch in module(None, path, **options).val_dataloader() for sample in identities(batch)]


def stored(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_jobs_that_index_at_once_all_read_right(data, tmp_path):
    expected = validated(data, cache_dir=tmp_path / "other")

    assert exit_codes(*[lambda: sys.exit(validated(data) != expected)] * 4) == [0] * 4


def test_a_kill_during_indexing_does_no_harm(data, tmp_path):
    def die_while_writing():
        original = Records.write.__func__

        def write(cls, rows, sink, start=0):
            return original(cls, rows, lambda chunk: (sink(chunk * 99), os.kill(os.getpid(), signal.SIGKILL)), start)

        Records.write = classmethod(write)
        validated(data)

    assert exit_codes(die_while_writing) == [-signal.SIGKILL]
    assert validated(data) == validated(data, cache_dir=tmp_path / "other")


def test_a_kill_during_a_download_leaves_no_lock_and_no_half_shard(tmp_path, server, cache):
    write_shards(tmp_path / "set", [5, 3], manifest=True)

    def die_while_writing():
        Draft.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        validated(f"{server.url}/set")

    assert exit_codes(die_while_writing) == [-signal.SIGKILL]
    assert validated(f"{server.url}/set") == validated(tmp_path / "set")
    assert not list(cache.rglob("*.part"))


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before the start", "during the run"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:9] + b"?" + b[10:], lambda b: b[:-12] + b"\2" + b[-11:]],
    ids=["emptied", "cut", "flipped", "newer"],
)
def test_a_damaged_cache_file_is_made_again(data, cache, damage, when):
    dm, expected = module(None, data), validated(data)
    if when == "during the run":
        dm.setup("validate")
    for path in stored(cache):
        path.write_bytes(damage(path.read_bytes()))

    assert [sample for batch in dm.val_dataloader() for sample in identities(batch)] == expected


@pytest.mark.parametrize("backend", ["shards", "folders", "table"])
def test_a_full_cache_disk_costs_only_a_warning(tmp_path, cache, backend):
    data = BACKENDS[backend](tmp_path / "data")
    expected = validated(data, cache_dir=tmp_path / "other")

    def with_no_room():

        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))  # each write past that fails, as on a full disk
        with pytest.warns(DataWarning, match="full or read-only"):
            assert validated(data, cache_decoded=True) == expected

    assert exit_codes(with_no_room) == [0]
    assert sum(path.stat().st_size for path in stored(cache)) == 0


@pytest.mark.parametrize("disguised", [False, True])
def test_a_replaced_shard_is_never_read_at_stale_offsets(tmp_path, disguised):
    shard = write_shards(tmp_path, [3]) / "shard-000.tar"
    loader, before = module(None, shard).val_dataloader(), shard.stat()
    write_shards(tmp_path, [3], lambda n: {"cls": 0, "png": png(n)}, first=7)
    if disguised:
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert shard.stat().st_size == before.st_size
    with pytest.raises(ShardError, match=r"shard-000.tar has changed"):
        list(loader)
    assert numbers(module(None, shard).val_dataloader()) == [7, 8, 9]


def test_a_warm_start_opens_no_shard_that_it_does_not_read(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [2] * 40)
    module(shards, shards).setup("fit")
    opened, original = set(), os.open
    monkeypatch.setattr(
        os, "open", lambda path, *rest, **named: opened.add(Path(path).name) or original(path, *rest, **named)
    )
    (dm := module(shards, shards)).setup("fit")
    assert (dm.num_classes, {name for name in opened if name.endswith(".tar")}) == (3, set())

    first = numbers([next(iter(dm.train_dataloader()))])
    assert {name for name in opened if name.endswith(".tar")} == {f"shard-{n // 2:03d}.tar" for n in first}


@pytest.fixture
def decodes(monkeypatch):
    calls, original = [], Picture.pixels
    monkeypatch.setattr(Picture, "pixels", lambda self, *rest: calls.append(1) or original(self, *rest))
    return calls


@pytest.mark.slow
def test_decoded_pixels_are_shared_by_ranks_and_runs_and_flips_stay_random(data, decodes):
    expected = global_batches(train_loaders(1, data, recipe="adm"), epochs=3)
    assert global_batches(train_loaders(2, data, recipe="adm", cache_decoded=True, num_workers=1)) == expected[:2]
    decodes.clear()

    assert global_batches(train_loaders(1, data, recipe="adm", cache_decoded=True), epochs=3) == expected
    assert not decodes
    assert len({sample for step in expected for sample in step}) > 12


@pytest.mark.parametrize(
    "change",
    [{"image_size": 6}, {"val_resize_size": 12}, {"recipe": "clip"}, {"recipe": ADMRecipe()}, "edited", "torn"],
)
def test_decoded_pixels_are_never_stale(tmp_path, cache, change):
    data = write_folders(tmp_path / "data", 6)
    validated(data, cache_decoded=True)
    if change == "edited":
        shutil.copy2(data / "ant/s00000.png", data / "bee/s00001.png")
    for path in (cache / "bounded").glob("*.pixels") if change == "torn" else ():
        path.write_bytes(path.read_bytes()[:100] + bytes(300))
    options = change if isinstance(change, dict) else {}

    assert validated(data, cache_decoded=True, **options) == validated(data, **options)


def test_decoded_pixels_stay_within_the_limit_and_the_part_that_fits_is_kept(tmp_path, cache, decodes):
    loader = module(None, write_shards(tmp_path, [200]), cache_decoded=True, cache_gb=24_000 / GIB).val_dataloader()
    first = list(map(identities, loader))
    decodes.clear()

    assert list(map(identities, loader)) == first
    assert 200 - 24_000 // (3 * 8 * 8) <= len(decodes) < 100
    assert sum(path.stat().st_size for path in stored(cache / "bounded")) <= 24_000


def test_a_compressed_shard_that_is_replaced_in_mid_run_is_never_read(tmp_path, cache):
    shards = write_shards(tmp_path / "set", [3, 3], name="{}.tgz", mode="w:gz")
    loader = module(None, shards).val_dataloader()
    write_shards(shards, [3, 3], first=10, name="{}.tgz", mode="w:gz")
    shutil.rmtree(cache / "bounded")

    with pytest.raises(ShardError, match="changed"):
        list(loader)


def test_one_reader_does_not_release_the_lock_of_another_thread(cache):
    store, name = Cache(cache).bounded, 32 * "a"
    store.fill(name, 1, lambda draft: draft.write(b"x"), "")
    with store.reading(name):
        with store.reading(name):
            pass
        assert not store.evictor.remove_if_idle(name)

    assert store.evictor.remove_if_idle(name)


def test_a_copy_that_keeps_vanishing_is_not_fetched_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(BoundedStore, "fill", lambda *_: None)

    with pytest.raises(ShardError, match="was fetched 20 times"):
        module(None, write_shards(tmp_path, [3], name="{}.tgz", mode="w:gz")).val_dataloader()
