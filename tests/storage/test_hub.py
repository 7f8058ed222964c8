"""`hf://` against a stand-in with the Hub's paging and quota."""

import re

import pytest

from tests.helpers.making import write_files, write_shards
from tests.helpers.reading import global_batches, ids_of, module, numbers, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import DataError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]
ROOT = "hf://datasets/org/name"


def img2dataset(folder, shards, first=0):
    write_shards(folder, [2] * shards, first=first, name="{:05d}.tar")
    for shard in range(shards):
        write_files(folder, {f"{shard:05d}_stats.json": {"successes": 2}, f"{shard:05d}.parquet": "PAR1"})
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
def test_api_calls_grow_with_pages_and_a_second_start_fetches_no_sidecar(hub, tmp_path, ranks):
    hub.page_size = 40
    hub.push(img2dataset(tmp_path / "repo", 48))
    trainer(ranks).fit(Recorder(tmp_path / "log"), module(f"{ROOT}/{{00000..00047}}.tar", num_workers=1))

    assert sorted(ids_of(recorded(tmp_path / "log"))) == list(range(96))
    assert len(hub.api_calls) == 1 + 4 + 1  # the commit, the pages, and the look for a shared index
    assert len(hub.requests) == 48 + 48

    hub.requests.clear()
    assert len(module(ROOT).train_dataloader()) == 16
    assert (len(hub.api_calls), hub.requests) == (7, [])


def test_a_run_keeps_its_commit_and_the_next_start_sees_the_new_one(hub, tmp_path):
    hub.push(img2dataset(tmp_path / "first", 3))
    loader = module(None, ROOT).val_dataloader()
    hub.push(img2dataset(tmp_path / "second", 3, first=50))

    assert numbers(loader) == list(range(6))
    assert numbers(module(None, ROOT).val_dataloader()) == list(range(50, 56))
    assert numbers(module(None, f"{ROOT}@{hub.commits[0]}/*.tar").val_dataloader()) == list(range(6))


def test_a_spent_quota_is_waited_out_once_with_a_line_that_says_so(hub, tmp_path, caplog):
    hub.page_size, hub.quota, hub.window_s = 3, 3, 2
    hub.push(img2dataset(tmp_path / "repo", 3))

    assert numbers(module(None, ROOT).val_dataloader()) == list(range(6))
    assert hub.refusals == 1
    assert re.search(r"limits requests \(429\), so we wait [12] s", caplog.text)


def test_splits_patterns_streams_and_faults(hub, tmp_path):
    write_shards(tmp_path / "repo/data", [4], first=24, name="set-validation-{}.tar")
    write_shards(tmp_path / "repo/data", [5, 3, 4, 2, 6, 4], name="set-train-{}.tar", manifest=True)
    hub.push(tmp_path / "repo")
    hub.faults["set-train-1.tar"] = [503, "short"]
    loaders = train_loaders(2, f"{ROOT}/**/*-train-*.tar", num_workers=1)

    assert sorted(ids_of(global_batches(loaders))) == list(range(24))
    assert numbers(module(None, ROOT).val_dataloader()) == [24, 25, 26, 27]
    assert len(numbers(module(f"{ROOT}/data", streaming=True, train_size=12).train_dataloader())) == 12
    assert hub.faults["set-train-1.tar"] == []


def test_a_hidden_repository_names_the_login_and_never_the_token(hub):
    with pytest.raises(DataError, match="hf auth login") as refusal:
        module(None, "hf://datasets/org/hidden/0.tar").setup("validate")

    assert hub.TOKEN not in str(refusal.getrepr())


def test_offline_only_the_cache_is_read(hub, tmp_path, monkeypatch):
    hub.push(img2dataset(tmp_path / "repo", 2))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DataError, match="HF_HUB_OFFLINE is set"):
        module(None, ROOT).val_dataloader()
    assert (hub.api_calls, hub.requests) == ([], [])

    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    expected, asked = numbers(module(None, ROOT).val_dataloader()), len(hub.api_calls) + len(hub.requests)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    assert numbers(module(None, ROOT).val_dataloader()) == expected
    assert len(hub.api_calls) + len(hub.requests) == asked


def test_the_stored_token_is_withheld_if_the_user_says_so(hub, tmp_path, monkeypatch):
    hub.push(img2dataset(tmp_path / "repo", 2))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(DataError, match="401"):
        module(None, ROOT).val_dataloader()

    assert numbers(module(None, ROOT, storage_options={"token": True}).val_dataloader()) == list(range(4))
