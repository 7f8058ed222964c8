"""Only what is known to be harmless is shown or saved, and a command's earlier output is not reused."""

import pytest
import yaml
from pytorch_lightning.cli import LightningCLI

from tests.helpers.making import png, write_shards
from tests.helpers.reading import module, targets
from tests.helpers.training import Recorder
from wdsmodule import ConfigError, DataError, ImageDataModule, Join
from wdsmodule.storage.secrets import redact

URL = "http://127.0.0.1:9/a.tar"
WITH_SECRETS = {
    "a list": {"storage_options": {"auth": ["me", "DUMMY123"]}},
    "a header": {"storage_options": {"client_kwargs": {"headers": {"X-Session": "DUMMY123"}}}},
    "a query": {"test_dir": f"{URL}?session=DUMMY123"},
    "a query in a bucket": {"test_dir": "s3://bucket/a.tar?session=DUMMY123"},
    "a join": {"join": {"test": [{"path": f"{URL}?x=DUMMY123"}]}},
    "a flag": {"test_dir": f"pipe:fetch --session DUMMY123 {URL}"},
    "a variable": {"test_dir": f"pipe:SESSION=DUMMY123 fetch {URL}"},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WITH_SECRETS)
def test_no_file_of_a_run_holds_a_secret(tmp_path, monkeypatch, name):
    shards = write_shards(tmp_path / "data", [4])
    data = {"train_dir": str(shards), "batch_size": 4, "num_workers": 0, "output": "dict", **WITH_SECRETS[name]}
    config = {"data": data, "model": {"log": str(tmp_path / "log")}, "trainer": {"max_epochs": 1, "accelerator": "cpu"}}
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)

    LightningCLI(Recorder, ImageDataModule, args=["fit", "--config", yaml.safe_dump(config)])

    written = {path.name: path for path in out.rglob("*") if path.is_file()}
    assert {"config.yaml", "hparams.yaml", "epoch=0-step=1.ckpt"} <= written.keys()
    assert [name for name, path in written.items() if b"DUMMY123" in path.read_bytes()] == []
    with pytest.raises(ValueError, match=f"lacks {next(iter(WITH_SECRETS[name]))}"):
        LightningCLI(Recorder, ImageDataModule, args=["fit", "--config", str(written["config.yaml"])])


def test_a_join_in_a_list_is_saved_without_its_query():
    dm = ImageDataModule(URL, join=[Join(f"{URL}?x=DUMMY123")])

    assert "DUMMY123" not in repr(dict(dm.hparams))
    with pytest.raises(ConfigError, match="lacks join"):
        ImageDataModule(**dm.hparams)


@pytest.mark.parametrize(
    "text",
    [
        "pipe:aws s3 cp s3://bucket/train-{0000..0031}.tar -",
        "pipe:curl -s -L --retry 5 https://host/a.tar || true",
        'pipe:curl -sL -H "Authorization: Bearer ${HF_TOKEN}" https://host/a.tar',
        "pipe:zstd -dc /data/train-{00..31}.tar.zst",
        "pipe:ssh me@host cat /data/a.tar",
        "pipe:wget -qO- https://host/a.tar",
        "pipe:s3cmd -q get s3://bucket/a.tar -",
        "pipe:dd if=/data/a.tar bs=1M",
        "https://host/a.tar?${SAS}",
        "https://me:${PASSWORD}@host/a.tar?token=${TOKEN}",
        "s3://bucket/shard-????.tar",
        "abfs://container@account/a.tar",
    ],
)
def test_what_is_known_to_be_harmless_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "command", ["fetch wJalr/K7MD/hunter2 a.tar", "curl me:hunter2@host/a.tar", "echo hunter2 | gpg -d a.tar.gz"]
)
def test_a_commands_other_words_are_hidden(command):
    assert "hunter2" not in repr(dict(ImageDataModule(f"pipe:{command}").hparams))


def test_a_command_whose_output_has_changed_never_gives_the_old_samples(tmp_path):
    def write(label):
        write_shards(tmp_path, [2, 2], lambda n: {"png": png(n), "cls": label})

    command = f"pipe:cat {tmp_path}/shard-00{{0..1}}.tar"
    write(0)
    assert targets(command, num_classes=2) == [0] * 4
    write(0)
    assert len(module(command, batch_size=1, num_classes=2).train_dataloader()) == 4
    write(1)

    with pytest.raises(DataError, match=r"gives other samples than it did.*Start again"):
        targets(command, num_classes=2)
    assert targets(command, num_classes=2) == [1] * 4
