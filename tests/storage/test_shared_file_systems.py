"""Few opens, locks that reach only one node, and several jobs on one cache."""

import errno
import fcntl
import gc
import os
import sys
import threading
from collections import Counter
from importlib.metadata import version

import pytest

import wdsmodule
from tests.helpers.making import CLASSES, labelled, write_files, write_folders, write_shards, write_table
from tests.helpers.processes import exit_codes
from tests.helpers.reading import identities, module, numbers
from wdsmodule import DataWarning, ShardError
from wdsmodule.cli.main import main
from wdsmodule.sample import GIB
from wdsmodule.storage.bounded import BoundedStore, Evictor

pytestmark = pytest.mark.timeout(200)


def bulky(number):
    return {**labelled(number), "bin": bytes(8000)}


def write_bulky(root, shards, first=0):
    """Return a shard's size in GiB, with its index."""
    write_shards(root, [12] * shards, bulky, first=first, manifest=True)
    return ((root / "shard-000.tar").stat().st_size + 4000) / GIB


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_warm_epoch_opens_nothing_and_reads_a_sample_once(tmp_path, monkeypatch, mode):
    loader = module(write_shards(tmp_path, [2] * 256, mode=mode), batch_size=64).train_dataloader()
    calls = Counter()
    for name in ("open", "pread"):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *rest, name=name, call=original: calls.update([name]) or call(*rest))
    list(loader)
    calls.clear()

    assert len(numbers(loader)) == 512
    assert calls["open"] == 0
    assert calls["pread"] == (512 if mode == "w" else 3 * 512)  # a copy's index lies in the same file


def test_a_shard_that_is_replaced_while_it_is_open_is_noticed_and_the_same_datamodule_starts_again(tmp_path):
    dm = module(None, write_shards(tmp_path / "set", [3]))
    assert numbers(dm.val_dataloader()) == [0, 1, 2]
    (write_shards(tmp_path / "new", [3], first=7) / "shard-000.tar").replace(tmp_path / "set/shard-000.tar")
    with pytest.raises(ShardError, match="Start the run again"):
        list(dm.val_dataloader())

    assert numbers(dm.val_dataloader()) == [7, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("flock", ["does nothing", "is not supported"])
def test_nodes_whose_locks_miss_each_other_share_a_cache(tmp_path, server, monkeypatch, flock):
    def node():
        dm = module(url := f"{server.url}/set", url, cache_gb=8 * size)
        seen = sorted(numbers(dm.train_dataloader())), numbers(dm.val_dataloader())
        sys.exit(seen != (list(range(144)),) * 2)

    def no_lock(*_):
        if flock == "is not supported":
            raise OSError(errno.ENOSYS, "Function not implemented")

    size = write_bulky(tmp_path / "set", 12)
    monkeypatch.setattr(fcntl, "flock", no_lock)
    server.delay_s = 0.01

    assert exit_codes(node, node, node) == [0, 0, 0]


def test_threads_evict_in_turns_even_without_flock(tmp_path, monkeypatch):
    def fill(number, size):
        store.fill(f"{number:032x}", size, lambda draft: draft.write(bytes(size)), "A shard")

    def remove_while_another_thread_evicts(*arguments, **options):
        if other.ident is None:
            other.start()
            other.join(0.5)
        return remove(*arguments, **options)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    store = BoundedStore(tmp_path / "bounded", limit=400)
    for number in range(4):
        fill(number, 100)
    other, remove = threading.Thread(target=fill, args=(5, 200)), store.evictor.remove_if_idle
    monkeypatch.setattr(store.evictor, "remove_if_idle", remove_while_another_thread_evicts)
    fill(4, 200)
    other.join()

    assert sorted(entry.name for entry in store.evictor.entries()) == [f"{number:032x}" for number in (4, 5)]


def test_filling_the_cache_takes_few_looks_at_its_entries_and_keeps_the_limit(tmp_path, monkeypatch):
    looked_at, entries = [], Evictor.entries
    monkeypatch.setattr(Evictor, "entries", lambda self: looked_at.append(len(found := entries(self))) or found)
    store = BoundedStore(tmp_path / "bounded", limit=50_000)
    for number in range(1000):
        store.fill(f"{number:032x}", 100, lambda draft: draft.write(bytes(100)), "A shard")

    assert sum(looked_at) < 20_000
    assert sorted(entry.name for entry in entries(store.evictor)) == [f"{n:032x}" for n in range(500, 1000)]


def settled():
    for thread in threading.enumerate():
        if thread.name == "wdsmodule-prefetch":
            thread.join()


@pytest.mark.slow
def test_two_jobs_that_share_a_cache_download_little_more_than_alone(tmp_path, server):
    size = write_bulky(tmp_path / "a", 30)
    write_bulky(tmp_path / "b", 30)
    jobs = [module(f"{server.url}/{name}", cache_gb=10 * size).train_dataloader() for name in "ab"]
    for _ in zip(*jobs, strict=True):
        settled()

    assert server.fetches.total() <= 1.5 * 60


@pytest.mark.slow
def test_jobs_that_crowd_each_other_out_are_told(tmp_path, server):
    size = write_bulky(tmp_path / "set", 16)
    jobs = [module(f"{server.url}/set", cache_gb=10 * size, seed=seed).train_dataloader() for seed in range(5)]

    with pytest.warns(DataWarning, match="perhaps by another job.*Raise cache_gb"):
        list(zip(*jobs, strict=True))


@pytest.mark.slow
def test_validation_leaves_the_shards_that_training_is_about_to_read(tmp_path, server):
    size = write_bulky(tmp_path / "train", 24)
    write_bulky(tmp_path / "val", 12)
    dm = module(f"{server.url}/train", f"{server.url}/val", cache_gb=10 * size)
    for step, _ in enumerate(dm.train_dataloader()):
        settled()
        if step % 10 == 3:
            assert len(numbers(dm.val_dataloader())) == 144

    assert {count for name, count in server.fetches.items() if name.startswith("train")} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"val_split": 0.1}, {"val_size": 30}])
def test_a_validation_set_spread_over_more_than_the_cache_is_fetched_once(tmp_path, server, options, workers):
    size = write_bulky(tmp_path / "set", 25)
    paths = (url := f"{server.url}/set", None if "val_split" in options else url)
    expected = list(map(identities, module(*paths, cache_dir=tmp_path / "large", **options).val_dataloader()))
    dm = module(*paths, cache_gb=8 * size, num_workers=workers, **options)
    loader = dm.val_dataloader()
    # Count from after setup. The shard that setup probed may be evicted before a late worker reads it.
    server.fetches.clear()
    assert list(map(identities, loader)) == expected
    assert set(server.fetches.values()) == {1}
    list(dm.train_dataloader())
    settled()
    server.fetches.clear()

    assert list(map(identities, dm.val_dataloader())) == expected
    assert not server.fetches


def test_the_cache_is_shown_by_kind_and_cleared_beside_a_running_job(tmp_path, server, cache, capsys):
    write_bulky(tmp_path / "set", 2)
    write_files(cache, {"mine.txt": "x", "bounded/mine.txt": "x", "indexes/ab/mine.txt": "x"})
    folder = write_folders(tmp_path / "folder", 6)
    running = module(
        None, {"a": f"{server.url}/set", "b": folder}, cache_decoded=True, classes=CLASSES
    ).val_dataloader()
    before = {name: list(map(identities, loader)) for name, loader in running.items()}
    for loader in running.values():
        loader.close()
    write_folders(folder, 1, first=50)  # so its listing could not be made again
    report = wdsmodule.cache()

    assert report["directory"] == str(cache)
    assert all(report["by_kind"][kind] > 0 for kind in ("shards", "indexes", "decoded pixels"))
    assert main(["cache", "--clear"]) == 0
    assert "shards 0" in capsys.readouterr().out
    assert len(list(cache.rglob("mine.txt"))) == 3
    assert {name: list(map(identities, loader)) for name, loader in running.items()} == before


@pytest.mark.parametrize("write", [write_folders, write_table, lambda root, samples: write_shards(root, [samples])])
def test_superseded_indexes_are_removed(tmp_path, cache, write):
    counts = []
    for samples in range(3, 9):
        assert len(numbers(module(None, write(tmp_path, samples)).val_dataloader())) == samples
        gc.collect()
        counts.append(len(list(cache.glob("indexes/*/*"))))

    assert counts[-1] <= counts[1] + 1


def test_the_command_knows_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])

    assert capsys.readouterr().out == f"wdsmodule {version('wdsmodule')}\n"
