"""A real SLURM, and real S3 and HTTP servers, all on loopback. `make test-services` runs these."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.helpers.making import write_parquet, write_shards
from tests.helpers.processes import REPOSITORY, free_port
from tests.helpers.reading import global_batches, ids_of, module, train_loaders
from tests.helpers.training import recorded
from tests.services.requeued import STEPS_TO_WAIT_AT

pytestmark = pytest.mark.timeout(900)


def require(programs, remedy):
    if missing := [name for name in programs if shutil.which(name) is None]:
        pytest.fail(f"{missing} cannot be found. {remedy}.", pytrace=False)


def test_two_tasks_that_slurm_requeues_twice_train_as_if_uninterrupted(tmp_path):
    require(["slurmctld", "slurmd", "munged", "ip", "unshare"], "Run `apt install slurm-wlm munge iproute2`")
    if os.geteuid():
        pytest.fail("SLURM is started in namespaces of its own, which needs root. Run this in a container.", False)
    shards = write_shards(tmp_path / "shards", [5, 14, 7, 5])
    data = {"train_dir": str(shards), "batch_size": 6, "num_workers": 2, "image_size": 8, "output": "dict"}
    config = {
        "seed_everything": 0,
        "model": {"class_path": "tests.services.requeued.Waiting"},
        "data": {"class_path": "wdsmodule.ImageDataModule", "init_args": data},
        "trainer": {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 3, "logger": False},
    }
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
    job = [
        "#!/bin/bash",
        "#SBATCH --ntasks-per-node=2 --time=60 --signal=SIGUSR1@900 --output=job.log --open-mode=append",
        f"export PYTHONPATH={shlex.quote(str(REPOSITORY))} MASTER_ADDR=127.0.0.2 GLOO_SOCKET_IFNAME=lo",
        f"srun {shlex.quote(sys.executable)} -m tests.services.requeued fit --config my.yaml",
    ]
    (tmp_path / "job.sh").write_text("\n".join(job))
    apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    cluster = subprocess.run([*apart, "bash", Path(__file__).with_name("slurm.sh"), tmp_path], timeout=800)
    whole, (first, second) = global_batches(train_loaders(1, shards), epochs=3), STEPS_TO_WAIT_AT

    assert cluster.returncode == 0, f"The logs are in {tmp_path}."
    attempts = [recorded(tmp_path / f"attempt-{number}") for number in range(3)]
    assert attempts == [whole[:first], whole[first:second], whole[second:]]


class Rclone:
    def __init__(self, protocol, root):
        self.port = free_port()
        self._command = ["rclone", "serve", protocol, root, f"--addr=127.0.0.1:{self.port}", "--config=", "--quiet"]
        self._command += ["--auth-key=dummy,dummy"] * (protocol == "s3")
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command)
        while self._process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.mark.parametrize("protocol", ["s3", "http"])
@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_an_epoch_is_exact_though_its_server_is_killed_in_the_middle(tmp_path, cache, protocol, suffix):
    require(["rclone"], "Install rclone 1.65 or later, as by `conda install -c conda-forge rclone`")
    if suffix == "tar":
        write_shards(tmp_path / "bucket", [12] * 40, name="{:02d}.tar", manifest=True)
    else:
        write_parquet(tmp_path / "bucket", [12] * 40, name="{:02d}.parquet")
    server = Rclone(protocol, tmp_path)
    url = f"http://127.0.0.1:{server.port}"
    options = {"storage_options": {"endpoint_url": url, "key": "dummy", "secret": "dummy"}} if protocol == "s3" else {}
    pattern = f"{'s3:/' if protocol == 's3' else url}/bucket/{{00..39}}.{suffix}"

    def loader(**more):
        settings = {"num_classes": 3, "limits": {"retries": 20}, "multiprocessing_context": "spawn"}
        return module(pattern, **settings, **options, **more).train_dataloader()

    def interrupted(batches):
        for step, batch in enumerate(batches):
            if step == 10:
                assert len(list(cache.glob("bounded/" + 32 * "?"))) < 40, "there is nothing left to download"
                server.kill()
                restart.start()
            yield batch

    restart = threading.Timer(3, server.start)
    try:
        found = global_batches([interrupted(loader(num_workers=2))])
        restart.join()
        assert found == global_batches([loader(cache_dir=tmp_path / "other")])
    finally:
        restart.cancel()
        server.kill()
    assert sorted(ids_of(found)) == list(range(480))
