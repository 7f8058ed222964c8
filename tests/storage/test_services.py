"""Object stores through fsspec, against stand-ins on loopback."""

import logging
import os
import sys
from textwrap import dedent
from types import SimpleNamespace

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.helpers.making import write_shards
from tests.helpers.processes import run
from tests.helpers.reading import global_batches, ids_of, module, numbers, train_loaders
from wdsmodule import ConfigError, ShardError
from wdsmodule.storage.location import parse
from wdsmodule.storage.service import Retries

pytestmark = pytest.mark.slow


@pytest.fixture
def shards(tmp_path):
    write_shards(tmp_path / "data", [4], first=24, name="set-validation-{}.tar")
    return write_shards(tmp_path / "data", [5, 3, 4, 2, 6, 4], name="set-train-{}.tar", manifest=True)


@pytest.fixture
def s3(shards, tmp_path, monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(tmp_path / "none")),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    client = boto3.client("s3")
    client.create_bucket(Bucket="bucket")
    for path in shards.iterdir():
        client.put_object(Bucket="bucket", Key=f"data/{path.name}", Body=path.read_bytes())
    yield client
    server.stop()


@pytest.mark.parametrize("path", ["data", "data/*-train-*.tar", "data/set-train-{0..5}.tar"])
def test_s3_gives_exact_epochs_in_forked_workers(s3, path):
    steps = global_batches(train_loaders(2, f"s3://bucket/{path}", num_workers=1))

    assert sorted(ids_of(steps)) == list(range(24))


def test_s3_streams_and_notices_changed_and_absent_objects(s3, tmp_path):
    assert (
        len(numbers(module("s3://bucket/data", streaming=True, train_size=30, num_workers=1).train_dataloader())) == 30
    )
    assert numbers(module(None, "s3://bucket/data").val_dataloader()) == [24, 25, 26, 27]

    other = write_shards(tmp_path / "other", [4], first=50) / "shard-000.tar"
    s3.put_object(Bucket="bucket", Key="data/set-validation-0.tar", Body=other.read_bytes())
    assert numbers(module(None, "s3://bucket/data").val_dataloader()) == [50, 51, 52, 53]
    with pytest.raises(ConfigError, match=r"s3://bucket/data/set-train-6.tar was not found"):
        module("s3://bucket/data/set-train-{0..6}.tar").setup("fit")


def test_a_missing_back_end_is_named_with_its_install_command():
    script = dedent("""
        import sys
        import pytest
        from wdsmodule import ConfigError, index

        sys.modules["s3fs"] = None
        with pytest.raises(ConfigError, match="pip install s3fs"):
            index("s3://bucket/0.tar")
        print("refused")
    """)

    assert "refused" in run("-c", script)


def test_storage_options_reach_fsspec_and_their_secrets_nothing_else(s3, tmp_path, monkeypatch, cache):
    endpoint = os.environ.pop("AWS_ENDPOINT_URL")
    monkeypatch.setenv("MY_KEY", "dummy")
    options = {"endpoint_url": endpoint, "key": "${MY_KEY}", "secret": "hunter2"}
    dm = module("s3://bucket/data", storage_options=options, num_workers=1)
    assert sorted(numbers(dm.train_dataloader())) == list(range(24))
    written = [path.read_bytes() for path in cache.rglob("*") if path.is_file()]

    assert dict(dm.hparams)["storage_options"]["key"] == "${MY_KEY}"
    assert "hunter2" not in repr(
        [dict(dm.hparams), dm.hparams_initial, dm.train_dataloader().rendering.config, written]
    )


def test_a_public_bucket_needs_no_credentials_and_the_error_says_how(s3, monkeypatch):
    s3.put_object_acl(Bucket="bucket", Key="data/set-validation-0.tar", ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    path = "s3://bucket/data/set-validation-0.tar"
    with pytest.raises(ShardError, match=r"storage_options=\{'anon': True\}"):
        module(None, path).setup("validate")

    assert numbers(module(None, path, storage_options={"anon": True}).val_dataloader()) == [24, 25, 26, 27]


def test_google_storage_is_reached_without_grpc_and_a_refusal_is_not_retried(monkeypatch):
    asked = []

    class WithoutGrpc:
        def __init__(self, **options):
            pass

        def info(self, path):
            asked.append(path)
            raise OSError(f"Forbidden: {path}")

    monkeypatch.setitem(sys.modules, "gcsfs", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "gcsfs.core", SimpleNamespace(GCSFileSystem=WithoutGrpc))
    with pytest.raises(ShardError, match="refused access"):
        module(None, "gs://bucket/0.tar").setup("validate")

    assert asked == ["bucket/0.tar"]


def test_a_refusal_that_gcsfs_gives_as_a_code_is_not_retried():
    class HttpError(Exception):
        code = 401

    def request():
        raise HttpError

    with pytest.raises(ShardError, match=r"refused access \(401\)"):
        Retries(parse("gs://bucket/a.tar")[0], allowed=0).call(request)


def test_a_command_outlives_the_schedulers_signal(tmp_path):
    write_shards(tmp_path, [3])
    loader = module(None, f"pipe:kill -USR1 $$; cat {tmp_path}/shard-000.tar", limits={"retries": 0}).val_dataloader()

    assert numbers(loader) == [0, 1, 2]
