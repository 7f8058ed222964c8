"""S3 through s3fs and the Hub through huggingface_hub, against stand-ins on loopback."""

import logging
from textwrap import dedent

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.helpers.making import write_shards
from tests.helpers.processes import run
from tests.helpers.reading import global_batches, ids_of, module, numbers, train_loaders
from tests.helpers.servers import FileServer, HubHandler
from wdsmodule import ConfigError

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


def test_the_hub_through_its_own_client(shards, tmp_path, monkeypatch):
    """In a fresh interpreter, as the client reads its endpoint when it is imported."""
    script = dedent("""
        from tests.helpers.reading import *
        from wdsmodule import DataError

        root = "hf://datasets/org/name/data"
        print(sorted(ids_of(global_batches(train_loaders(2, root + "/*-train-*.tar", num_workers=1)))))
        print(numbers(module(None, root).val_dataloader()))
        print(len(numbers(module(root, streaming=True, train_size=12).train_dataloader())))
        try:
            module(None, "hf://datasets/org/hidden/0.tar").setup("validate")
        except DataError as error:
            print(error)
    """)
    with FileServer(tmp_path, HubHandler) as hub:
        hub.faults["set-train-1.tar"] = [503, "short"]
        for name, value in {"ENDPOINT": hub.url, "TOKEN": HubHandler.TOKEN, "HOME": tmp_path / "home"}.items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        output = run("-c", script)

    assert f"{list(range(24))}\n[24, 25, 26, 27]\n12\n" in output
    assert "hf auth login" in output
    assert HubHandler.TOKEN not in output
    assert hub.faults["set-train-1.tar"] == []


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
