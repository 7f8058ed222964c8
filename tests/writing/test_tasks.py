"""The tasks of a launcher share `pack` and `index`."""

import json
import os

import pytest

from tests.helpers.commands import as_tasks
from tests.helpers.making import write_files, write_folders, write_shards
from tests.helpers.processes import free_port, run
from tests.helpers.writing import files_of
from wdsmodule import index, pack
from wdsmodule.formats.shard import LocalShard

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize("size", ["7", "20kB"])
def test_tasks_write_the_bytes_of_one_process_and_one_report(tmp_path, size, monkeypatch, capfd):
    monkeypatch.setattr("wdsmodule.writing.packs.SAMPLES_PER_ROUND", 4)
    source = write_files(write_folders(tmp_path / "in", 50), {"ant/bad.png": "x"})
    report = pack(source, tmp_path / "alone", shard_size=size, resize=8)
    capfd.readouterr()

    assert as_tasks(3, "pack", source, tmp_path / "out", "--shard-size", size, "--resize", 8, "--json") == [0] * 3
    assert files_of(tmp_path / "out") == files_of(tmp_path / "alone")
    assert json.loads(capfd.readouterr().out) == report


@pytest.mark.slow
def test_tasks_always_end(tmp_path):
    """In torch 2.7, ending the process group now and then waited for ever on Gloo's threads."""
    shards = write_shards(tmp_path, [3] * 3)
    for _ in range(20):
        assert as_tasks(3, "index", shards, "--counts-only") == [0] * 3


def test_tasks_with_commands_of_their_own_stay_apart(tmp_path):
    sources = [write_folders(tmp_path / f"in{task}", 6 + task) for task in range(2)]

    assert as_tasks(2, "pack", own_words=lambda task: (sources[task], tmp_path / f"out{task}")) == [0, 0]
    assert [index(tmp_path / f"out{task}")["samples"] for task in range(2)] == [6, 7]


def test_an_error_ends_all_tasks(tmp_path):
    pack(source := write_folders(tmp_path / "in", 6), tmp_path / "out")

    assert as_tasks(2, "pack", source, tmp_path / "out") == [1, 1]


def test_each_shard_is_indexed_by_one_task(tmp_path, monkeypatch, capfd):
    shards, indexed = write_shards(tmp_path / "in", [3] * 6), LocalShard.indexed
    (log := tmp_path / "log").mkdir()

    def noted(shard):
        (log / f"{os.environ['SLURM_PROCID']} {shard.file.location.name}").touch()
        return indexed(shard)

    monkeypatch.setattr(LocalShard, "indexed", noted)

    assert as_tasks(2, "index", shards, "--manifest", shards, "--json") == [0, 0]
    assert sorted(os.listdir(log)) == sorted(f"{n % 2} shard-{n:03d}.tar" for n in range(6))
    assert json.loads(capfd.readouterr().out)["samples"] == 18


@pytest.mark.slow
def test_under_torchrun_and_without_lightning(tmp_path):
    source = write_folders(tmp_path / "in", 30)
    pack(source, tmp_path / "alone", shard_size=4)
    script = "import sys; from wdsmodule.cli.main import main; main(); assert 'pytorch_lightning' not in sys.modules"
    write_files(tmp_path, {"command.py": script})
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [tmp_path / "command.py", "pack", source, tmp_path / "out", "--shard-size", "4"]
    output = run(*launcher, f"--master-port={free_port()}", *words)

    assert output.count("samples: 30") == 1
    assert files_of(tmp_path / "out") == files_of(tmp_path / "alone")
