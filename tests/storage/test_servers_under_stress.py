"""Servers and commands that throttle, trickle, compress, and spell or sign things anew."""

import base64
from collections import Counter, defaultdict
from itertools import cycle
from types import SimpleNamespace

import pytest

from tests.helpers.making import write_files, write_shards
from tests.helpers.reading import logs, module, numbers
from tests.helpers.servers import FileServer
from tests.helpers.training import Recorder, trainer
from wdsmodule import DataWarning, Limits, ShardError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]
SHARD = "shard-000.tar"


@pytest.fixture
def url(tmp_path, server):
    write_shards(tmp_path / "set", [6, 6], manifest=True)
    return f"{server.url}/set/shard-{{000..001}}.tar"


def validated(path, **options):
    return numbers(module(None, path, **options).val_dataloader())


def test_a_node_asks_for_each_shards_head_once_and_for_a_sidecars_content_once_for_good(tmp_path, server, url):
    trainer(3).fit(Recorder(tmp_path / "log"), module(url))
    module(url).setup("fit")
    asked = Counter((method, path.rpartition("/")[2]) for method, path, _ in server.requests)

    assert (asked["HEAD", SHARD], asked["GET", "sizes.json"]) == (2, 1)


@pytest.mark.parametrize("headers", [{"Retry_After": 120}, {"RateLimit": '"resolvers";r=0;t=120'}])
def test_a_429_waits_as_long_as_it_says(server, url, headers, monkeypatch, caplog):
    waits = []
    monkeypatch.setattr("wdsmodule.storage.service.time", SimpleNamespace(sleep=waits.append))
    server.faults[SHARD] = [headers]

    assert validated(url) == list(range(12))
    assert waits == [pytest.approx(120, abs=1)]
    assert "we wait 120 s" in caplog.text


def test_a_sidecar_is_retried_and_may_come_compressed(server, url):
    server.faults["sizes.json"], server.gzips_json = [503] * 5, True

    assert len(module(url).train_dataloader()) == 2
    assert server.fetches == {"set/shard-000.tar": 1}  # for the probe


def test_statistics_that_cannot_be_had_are_never_taken_for_absent_in_silence(tmp_path, server):
    write_files(write_shards(tmp_path, [6]), {"shard-000_stats.json": {"successes": 6}})
    server.faults["shard-000_stats.json"] = [503] * 2
    with pytest.warns(DataWarning, match="_stats.json failed 2 times.*takes longer without it"):
        module(f"{server.url}/{SHARD}", train_size=6, limits=Limits(retries=1)).setup("fit")

    assert len(module(f"{server.url}/{SHARD}").train_dataloader()) == 1


def test_corrected_statistics_are_read_again(tmp_path, server):
    write_files(write_shards(tmp_path, [6]), {"shard-000_stats.json": {"successes": 7}})
    with pytest.raises(ShardError, match="Correct the sidecar"):
        validated(f"{server.url}/{SHARD}")
    write_files(tmp_path, {"shard-000_stats.json": {"successes": 6}})

    assert validated(f"{server.url}/{SHARD}") == list(range(6))


def test_a_trickle_counts_as_a_stall(server, url):
    server.faults[SHARD] = ["trickle"]
    assert validated(url, limits=Limits(timeout_s=0.3)) == list(range(12))

    server.faults[SHARD] = ["trickle"] * 9
    with pytest.raises(ShardError, match="has stalled"):
        validated(url, limits=Limits(timeout_s=0.3, retries=1), cache_dir=server.root / "empty")


@pytest.mark.parametrize("spellings", [['"{}"', 'W/"{}"', "{}"], ['"a-{}"', '"b-{}"', '"c-{}"']])
def test_another_spelling_or_replica_is_no_change_and_other_content_is(tmp_path, server, url, spellings):
    turns = cycle(spellings)
    server.etag = lambda digest: next(turns).format(digest)
    if "a-" in spellings[0]:  # each file takes its own turns, however the requests interleave
        of_file = defaultdict(lambda: cycle(spellings))
        server.etag = lambda digest: next(of_file[digest]).format(digest)

    assert validated(url) == validated(url) == validated(url) == list(range(12))
    assert set(server.fetches.values()) == {1}
    write_shards(tmp_path / "set", [6, 6], first=50)
    assert validated(url) == list(range(50, 62))


@pytest.mark.filterwarnings("ignore:.*seems to hold a secret")
def test_signing_anew_downloads_nothing_and_another_query_does(server, url):
    for signature in ("first", "second"):
        assert validated(f"{url}?versionId=1&X-Amz-Date={signature}&X-Amz-Signature={signature}") == list(range(12))
    assert set(server.fetches.values()) == {1}

    validated(f"{url}?versionId=2&X-Amz-Signature=third")
    assert set(server.fetches.values()) == {2}


def test_globs_use_netrc_and_the_proxy(tmp_path, server, url, monkeypatch):
    monkeypatch.setenv(
        "NETRC", str(write_files(tmp_path, {"netrc": "machine 127.0.0.1 login me password pw"}) / "netrc")
    )
    with FileServer(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "")

        assert validated(f"{server.url}/set/*.tar") == list(range(12))
    assert not server.requests
    assert {headers.get("Authorization") for _, _, headers in proxy.requests} == {
        f"Basic {base64.b64encode(b'me:pw').decode()}"
    }


def flaky_command(tmp_path, failure, failures):
    """Runs `failure` the first few times, and then gives a shard."""
    write_shards(tmp_path, [6])
    script = f"""
        cd {tmp_path}; echo >> runs
        if [ $(wc -l < runs) -le {failures} ]; then {failure}; else cat {SHARD}; fi
    """
    return f"pipe:sh {write_files(tmp_path, {'get.sh': script})}/get.sh"


FAILURES = ["exit 7", f"head -c 3000 {SHARD}; exit 1", "echo '<html>Too many requests</html>'", "true"]


@pytest.mark.parametrize("failure", FAILURES)
def test_a_command_is_retried(tmp_path, failure):
    assert validated(flaky_command(tmp_path, failure, 3)) == list(range(6))


def test_a_command_that_gives_other_bytes_the_second_time_is_never_spliced(tmp_path):
    write_shards(tmp_path, [6], first=50, name="other.tar")
    with pytest.raises(ShardError, match="has changed"):
        validated(flaky_command(tmp_path, "head -c 3000 other.tar; exit 1", 1))


@pytest.mark.parametrize("failure", ["echo '<html>Too many requests</html>'", f"head -c 3000 {SHARD}"])
def test_a_failed_download_is_forgotten_by_the_next_run(tmp_path, failure):
    paths = [flaky_command(tmp_path, failure, 1), write_shards(tmp_path / "good", [2], first=6)]
    options = {"on_bad_shard": "warn", "limits": Limits(retries=0), "num_classes": 3}
    with logs("whole samples are used"):
        assert len(validated(paths, **options)) < 8

    assert validated(paths, **options) == list(range(8))
