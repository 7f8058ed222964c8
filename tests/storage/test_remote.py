"""Shards over HTTP on loopback: the same samples as local ones, through faults, within a bounded cache."""

import fcntl
import json
import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import islice

import pytest

import wdsmodule
from tests.helpers.making import labelled, png, write_files, write_shards
from tests.helpers.reading import as_rank, global_batches, identities, ids_of, logs, module, numbers, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import ConfigError, Limits, ShardError
from wdsmodule.sample import GIB
from wdsmodule.storage.secrets import holds_secret, redact

SIZES = [5, 14, 7, 4]
NAMES = [f"shard-{n:03d}.tar" for n in range(4)]

pytestmark = pytest.mark.slow


@pytest.fixture
def url(tmp_path, server):
    write_shards(tmp_path / "set", SIZES, manifest=True)
    return f"{server.url}/set/shard-{{000..003}}.tar"


def bulky(number):
    return {**labelled(number), "bin": bytes(8000)}


def write_bulky(root, shards, samples=12):
    """Return a shard's size."""
    return (write_shards(root, [samples] * shards, bulky, manifest=True) / NAMES[0]).stat().st_size


def test_remote_and_local_copies_give_the_same_samples_under_two_ranks(tmp_path, url, server):
    for name, path in {"remote": url, "local": tmp_path / "set"}.items():
        trainer(2, max_epochs=2).fit(Recorder(tmp_path / name), module(path, path, num_workers=1))
    steps = recorded(tmp_path / "remote")

    assert sorted(ids_of(steps[:5])) == sorted(ids_of(steps[5:])) == list(range(30))
    assert steps[:5] != steps[5:]
    assert recorded(tmp_path / "remote", "val") == recorded(tmp_path / "local", "val")
    assert set(server.fetches.values()) == {1}


@pytest.mark.parametrize("path", ["set", "set/", "set/shard-*.tar", "set/sizes.json"])
def test_directories_globs_and_indexes_name_remote_shards(url, server, path):
    assert numbers(module(None, f"{server.url}/{path}").val_dataloader()) == list(range(30))


COUNTS = dict(zip(NAMES, SIZES, strict=True))
SIDECARS = {
    "timm": {"_info.json": {"splits": {"train": {"filenames": NAMES, "shard_lengths": SIZES}}}},
    "open_clip": {"sizes.json": COUNTS},
    "wids": {"any.json": {"shardlist": [{"url": name, "nsamples": n} for name, n in COUNTS.items()]}},
    "img2dataset": {name.replace(".tar", "_stats.json"): {"count": 99, "successes": n} for name, n in COUNTS.items()},
}


@pytest.mark.parametrize("kind", [*SIDECARS, "manifest"])
def test_any_sidecar_gives_the_length_without_downloading_all(tmp_path, server, url, kind):
    (tmp_path / "set/sizes.json").unlink()
    write_files(tmp_path / "set", SIDECARS.get(kind, {}))
    if kind == "manifest":
        wdsmodule.index(tmp_path / "set", manifest=tmp_path / "set")
    server.faults["info.json"] = [500] * 9  # one that cannot be had is just absent
    write_files(tmp_path, {"set/info.json": "{}"})

    assert len(module(url, limits={"retries": 1}).train_dataloader()) == 5
    assert server.fetches == {"set/shard-000.tar": 1}  # for the probe


def test_without_counts_the_error_gives_three_remedies_and_indexing_is_one(tmp_path, url, server):
    (tmp_path / "set/sizes.json").unlink()
    with pytest.raises(ConfigError, match=r"wdsmodule index.*train_size.*streaming=True"):
        module(url).setup("fit")

    assert wdsmodule.index(url)["samples"] == 30
    assert sorted(numbers(module(url).train_dataloader())) == list(range(30))
    assert set(server.fetches.values()) == {1}


@pytest.mark.parametrize("count", [12, 16])
def test_a_wrong_count_is_reported_by_shard(tmp_path, url, count):
    write_files(tmp_path, {"set/sizes.json": {**COUNTS, NAMES[1]: count}})
    with pytest.raises(ShardError, match=f"shard-001.tar holds 14 samples, but its count says {count}"):
        list(module(url, num_workers=1, ddp_equalize="pad").train_dataloader())

    loaders = train_loaders(2, url, on_bad_shard="warn", batch_size=4)
    with logs("shard-001.tar holds 14"):
        assert len(global_batches(loaders)) == len(loaders[0]) == (16 + count) // 4


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["stall", "reset", "short", 429, 500, 503])
def test_a_failing_download_goes_on_where_it_stopped(tmp_path, url, server, fault, ranges):
    server.faults[NAMES[1]], server.ignores_ranges = [fault] * 2, not ranges
    remote = module(None, url, limits=Limits(timeout_s=0.3)).val_dataloader()

    assert list(map(identities, remote)) == list(map(identities, module(None, tmp_path / "set").val_dataloader()))
    assert server.faults[NAMES[1]] == []
    if ranges and fault != "reset":  # which may discard what had arrived
        assert server.sent[f"set/{NAMES[1]}"] == (tmp_path / "set" / NAMES[1]).stat().st_size


@pytest.mark.parametrize(
    ("status", "words", "tries"), [(401, "netrc", 1), (403, "netrc", 1), (404, "not found", 1), (500, "retries", 3)]
)
def test_a_refusal_fails_at_once_and_an_outage_after_the_retries(tmp_path, server, status, words, tries):
    write_shards(tmp_path, [3])
    server.faults[NAMES[0]] = [status] * 9
    with pytest.raises(ShardError, match=f"{server.url}/shard-000.tar .*{words}"):
        module(None, f"{server.url}/{NAMES[0]}", limits=Limits(retries=2)).setup("validate")

    assert len(server.faults[NAMES[0]]) == 9 - tries


def test_an_absent_shard_is_refused_at_setup(url):
    with pytest.raises(ConfigError, match=r"shard-004.tar was not found"):
        module(url.replace("003", "004")).setup("fit")


def test_equal_names_are_told_apart_and_a_changed_object_is_noticed(tmp_path, server):
    def seen(folder):
        return numbers(module(None, f"{server.url}/{folder}/{NAMES[0]}").val_dataloader())

    write_shards(tmp_path / "a", [2]), write_shards(tmp_path / "b", [2], first=2)
    assert (seen("a"), seen("b")) == ([0, 1], [2, 3])

    write_shards(tmp_path / "a", [2], first=4)
    assert seen("a") == [4, 5]


def test_an_object_that_changes_during_the_run_is_never_mixed_in(tmp_path, url):
    loader = module(url).train_dataloader()
    write_shards(tmp_path / "set", SIZES, first=50)

    with pytest.raises(ShardError, match="has changed since this run began"):
        list(loader)


def test_two_nodes_of_two_ranks_fetch_the_data_about_once(tmp_path, server):
    size = write_bulky(tmp_path / "set", 21)
    options = {"batch_size": 12, "num_workers": 1, "cache_gb": 9.5 * size / GIB}
    loaders = [
        as_rank(module(f"{server.url}/set", cache_dir=tmp_path / f"node{rank // 2}", **options), rank, 4, nodes=2)
        for rank in range(4)
    ]
    loaders = [dm.train_dataloader() for dm in loaders]
    for _ in range(3):
        server.sent.clear()

        assert sorted(ids_of(global_batches(loaders))) == list(range(252))
        assert server.sent.total() <= 1.25 * 21 * size


@contextmanager
def peak_bytes(directory):
    peak, done = [0], threading.Event()

    def watch():

        while not done.wait(0.001):
            with suppress(FileNotFoundError), open(directory / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # or a file could be counted beside the one that replaces it
                peak[0] = max(peak[0], sum(entry.stat().st_size for entry in os.scandir(directory)))
                fcntl.flock(lock, fcntl.LOCK_UN)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("source", ["remote", "compressed"])
def test_the_cache_stays_within_a_fifth_of_the_data_and_deletes_only_its_own(tmp_path, server, cache, source):
    # A shard must outlast a rank's read-ahead of 7 batches, or a slower rank fetches again what the faster pushed out.
    samples = 48
    size = write_bulky(tmp_path / "remote", 25, samples)
    write_shards(tmp_path / "compressed", [samples] * 25, bulky, mode="w:gz")
    write_files(cache / "bounded", {"mine.txt": "x"})
    path = f"{server.url}/remote" if source == "remote" else tmp_path / source
    dms = [as_rank(module(path, path, num_workers=2, cache_gb=5 * size / GIB), rank, 2) for rank in range(2)]
    with peak_bytes(cache / "bounded") as peak:
        trained = ids_of(global_batches([dm.train_dataloader() for dm in dms], epochs=2))
        fetched = server.sent.total()
        validated = ids_of(global_batches([dm.val_dataloader() for dm in dms]))

    assert Counter(trained) == Counter(2 * list(range(25 * samples)))
    assert sorted(validated) == list(range(25 * samples))
    assert 3 * size < peak[0] <= 5 * size + 1
    assert fetched <= 1.25 * 2 * 25 * size
    assert (cache / "bounded/mine.txt").read_text() == "x"


def test_a_cache_too_small_is_refused_with_the_size_needed(tmp_path, server):
    size = write_bulky(tmp_path / "set", 8)
    with pytest.raises(ConfigError, match=r"needs room for 3 shards, [\d.e-]+ GiB") as refusal:
        module(f"{server.url}/set", cache_gb=2 * size / GIB).setup("fit")
    needed = float(str(refusal.value).split("shards, ")[1].split()[0])

    assert len(set(numbers(module(f"{server.url}/set", cache_gb=needed).train_dataloader()))) == 96


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_resume_is_exact_and_downloads_only_what_is_to_come(tmp_path, server, nodes):
    write_bulky(tmp_path / "set", 16)
    path, states, whole = f"{server.url}/set", [], []
    loaders = train_loaders(2, path, nodes=2)
    for step in zip(*loaders, strict=True):
        whole.append(sorted(sample for batch in step for sample in identities(batch)))
        states.append(json.dumps(loaders[0].state_dict()))
    server.fetches.clear()
    resumed = train_loaders(nodes, path, nodes=nodes, cache_dir=tmp_path / "empty")
    for loader in resumed:
        loader.load_state_dict(json.loads(states[19]))

    assert global_batches(resumed) == whole[20:]
    to_come = {f"set/shard-{n // 12:03d}.tar" for n in ids_of(whole[20:])}
    assert set(server.fetches) == {"set/shard-000.tar", *to_come}  # the first is probed, as the cache is empty
    assert len(to_come) <= 8


def test_shards_are_fetched_ahead_of_need(tmp_path, server):
    write_bulky(tmp_path / "set", 8)
    batches = iter(module(f"{server.url}/set", shuffle_window=24).train_dataloader())
    used = {n // 12 for n in numbers(islice(batches, 2))}
    for thread in threading.enumerate():
        if thread.name == "wdsmodule-prefetch":
            thread.join()

    assert len(used) < len(server.fetches) < 8


def test_a_damaged_copy_is_fetched_again(tmp_path, url, cache):
    expected = list(map(identities, module(None, url).val_dataloader()))
    for number, path in enumerate(sorted((cache / "bounded").glob("?" * 32))):
        content = path.read_bytes()
        path.write_bytes(content[:700] + b"damage" + content[706:] if number % 2 else content[:-9])

    assert list(map(identities, module(None, url).val_dataloader())) == expected


def test_a_mixture_of_remote_and_local_sources_resumes_exactly(tmp_path, url):
    options = {"train_weights": [1, 2], "train_size": 36}
    paths = [url, write_shards(tmp_path / "local", [10], first=100)]
    whole = global_batches(train_loaders(2, paths, **options), epochs=3)
    list(islice(first := module(paths, **options).train_dataloader(), 4))
    (second := module(paths, **options).train_dataloader()).load_state_dict(first.state_dict())

    assert global_batches([second], epochs=3) == whole[4:]
    assert Counter(n < 100 for n in ids_of(whole[:6])) == {True: 12, False: 24}
    assert len({n for n in ids_of(whole[:12]) if n < 100}) == 24


def test_a_remote_page_in_place_of_a_shard_is_named(tmp_path, url):
    write_files(tmp_path, {f"set/{NAMES[2]}": "<html>Sign in</html>"})
    with pytest.raises(ShardError, match=r"shard-002.tar is an HTML page"):
        list(module(url).train_dataloader())


def test_a_command_gives_shards_and_its_failure_is_reported(tmp_path, url):
    assert numbers(module(None, f"pipe:gzip -c {tmp_path}/set/shard-{{000..003}}.tar").val_dataloader()) == list(
        range(30)
    )
    with pytest.raises(ShardError, match="ended with status 3"):
        module(None, f"pipe:cat {tmp_path}/set/{NAMES[0]}; exit 3").setup("validate")


def test_no_name_from_a_listing_reaches_a_shell(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "set", [6], name="pipe:touch ran; $(touch ran) {}.tar")
    for path in (tmp_path / "set", f"{server.url}/set/*.tar"):
        assert numbers(module(None, path).val_dataloader()) == list(range(6))
        assert len(numbers(module(path, streaming=True, train_size=6).train_dataloader())) == 6
    write_files(tmp_path, {"index.json": {"shardlist": [{"url": "pipe:touch ran", "nsamples": 1}]}})
    with pytest.raises(ConfigError, match="never opened from a file"):
        module(None, f"{server.url}/index.json").setup("validate")

    assert not (tmp_path / "ran").exists()


SECRET = "s3cr3t-value"


@pytest.mark.parametrize("typed", [SECRET, "${SIGNATURE}"])
def test_a_secret_reaches_the_server_and_nothing_that_we_write(
    tmp_path, server, cache, caplog, capsys, recwarn, typed, monkeypatch
):
    import train_example

    monkeypatch.setenv("SIGNATURE", SECRET)
    monkeypatch.chdir(out := write_files(tmp_path / "out", {"x": ""}))
    write_shards(tmp_path / "set", SIZES, lambda n: {"png": png(n)[: 9999 * n], "cls": n % 3}, manifest=True)
    server.refuses_head, signed = True, f"{server.url}/set/shard-{{000..003}}.tar?Signature={typed}"
    data = {"train_dir": signed, "val_dir": [signed], "batch_size": 6, "num_workers": 0, "image_size": 8}
    data["allow"] = "overlap"
    arguments = {
        "data": {"class_path": "ImageDataModule", "init_args": data},
        "model": {"class_path": "Classifier", "init_args": {"arch": "small"}},
    }
    config = write_files(tmp_path, {"config.yaml": arguments}) / "config.yaml"
    cli = train_example.main(["fit", f"--config={config}", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"])
    server.faults[NAMES[0]] = [500] * 99
    with pytest.raises(ShardError, match="failed 1 times in a row") as failure:
        list(module(None, signed, cache_dir=tmp_path / "empty", limits=Limits(retries=0)).val_dataloader())
    files = [path for root in (out, cache) for path in root.rglob("*") if path.is_file()]
    said = [caplog.text, *capsys.readouterr(), *map(str, recwarn), str(failure.getrepr()), cli.datamodule.bad_samples]

    assert all(SECRET in path for _, path, _ in server.requests)
    assert {"config.yaml", "epoch=0-step=5.ckpt"} <= {path.name for path in files}
    assert not any(SECRET.encode() in path.read_bytes() for path in files)
    assert SECRET not in repr(said)


@pytest.mark.parametrize(
    "path",
    [
        "https://SECRET@host/a.tar",
        "https://me:x/SECRET@host/a.tar",
        "https://me:x@SECRET@host/a.tar",
        "https://host/a.tar?code=SECRET",
        "https://host/a.tar?x=1&hmac=SECRET",
        "pipe:get -H 'Authorization: token SECRET' a.tar",
        "pipe:get --header='Authorization: Bearer SECRET' a.tar",
        'pipe:get -H "Cookie: a=1; b=SECRET" a.tar',
        "pipe:get -ume:SECRET a.tar",
        "pipe:get --password 'my SECRET' a.tar",
        'pipe:TOKEN="SECRET" get a.tar',
        "pipe:A=1 AWS_SECRET_ACCESS_KEY='SECRET' get a.tar",
    ],
)
def test_typed_secrets_are_found_and_hidden(path):
    assert holds_secret(path)
    assert "SECRET" not in redact(path).replace("AWS_SECRET_ACCESS_KEY", "")
    assert "a.tar" in redact(path)


@pytest.mark.parametrize(
    "path",
    [
        "https://host:8080/data@v1/a.tar",
        "hf://datasets/org/name@main/a.tar",
        "abfs://container@account/a.tar",
        "https://me:${PASSWORD}@host/a.tar",
        'pipe:get -H "Authorization: Bearer ${TOKEN}" a.tar',
        'pipe:TOKEN="$TOKEN" get --password "$(cat file)" a.tar',
    ],
)
def test_variables_and_ordinary_urls_are_no_secrets(path):
    assert not holds_secret(path)


def test_a_command_is_run_again_when_a_variable_of_its_changes(tmp_path, monkeypatch):
    for first in (0, 6):
        monkeypatch.setenv("DATA", str(write_shards(tmp_path / str(first), [6], first=first)))
        loader = module(None, "pipe:cat $DATA/shard-000.tar", num_classes=3).val_dataloader()

        assert numbers(loader) == list(range(first, first + 6))


def test_a_wrong_count_of_zero_loses_no_shard(tmp_path, server):
    write_shards(tmp_path / "set", [6, 6])
    write_files(tmp_path, {"set/sizes.json": {"shard-000.tar": 6, "shard-001.tar": 0}})

    assert numbers(module(None, f"{server.url}/set/", num_classes=3).val_dataloader()) == list(range(12))


def test_a_manifest_that_the_server_fails_to_give_is_refused(tmp_path, server):
    write_files(write_shards(tmp_path / "set", [6]), {"wdsmodule.json": "{}"})
    server.faults["wdsmodule.json"] = [503] * 9

    with pytest.raises(ConfigError, match="it gives the class names"):
        module(None, f"{server.url}/set/shard-000.tar", num_classes=3).setup("validate")


def test_a_warm_start_probes_no_shard_again_even_if_it_has_left_the_cache(url, server, cache):
    module(url).setup("fit")
    shutil.rmtree(cache / "bounded")
    server.fetches.clear()
    module(url).setup("fit")

    assert not server.fetches
