"""Real processes that are killed, interrupted, spread over nodes and short of resources."""

import os
import resource
import shutil
import signal
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning
import psutil
import pytest
import torch

from tests.helpers import jobs
from tests.helpers.making import labelled, write_shards, write_tar
from tests.helpers.processes import exit_codes, finish, free_port, run_in_session, start
from tests.helpers.reading import global_batches, ids_of, module, numbers, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import ConfigError, DataError

pytestmark = pytest.mark.slow


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [5, 14, 7, 5])


def survivors(session):
    """The processes of a session that are still alive after a moment."""
    deadline = time.monotonic() + 15
    while True:
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                alive += [process] * (os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE)
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.2)


def test_a_run_killed_with_sigkill_resumes_on_one_rank_and_on_three(tmp_path, shards):
    job = run_in_session(jobs.fit, shards, tmp_path / "killed", signal.SIGKILL, "ddp_fork")
    whole = global_batches(train_loaders(1, shards), epochs=3)

    assert job.exitcode == -signal.SIGKILL
    assert recorded(tmp_path / "killed", strict=False)[:8] == whole[:8]
    for ranks in (1, 3):
        log = tmp_path / f"on{ranks}"
        trainer(ranks, max_epochs=3).fit(Recorder(log), module(shards, shards), ckpt_path=tmp_path / "killed/last.ckpt")

        assert recorded(log) == whole[6:]


@pytest.mark.parametrize("sign", [signal.SIGINT.value, 0], ids=["ctrl-c", "finished"])
def test_a_run_leaves_no_process_and_no_shared_memory(tmp_path, shards, sign):
    before = set(os.listdir("/dev/shm"))
    if sign:
        output = finish(job := start("-m", jobs.__name__, "fit", shards, tmp_path / "log", sign))
        assert job.returncode != 0, output
    else:
        job = run_in_session(jobs.fit, shards, tmp_path / "log", sign, "ddp_fork")
        assert job.exitcode == 0

    assert (len(recorded(tmp_path / "log", strict=False)) == 15) == (not sign)
    assert survivors(job.pid) == []
    new = set(os.listdir("/dev/shm")) - before
    deadline = time.monotonic() + 120  # other tests' files come and go
    while new & set(os.listdir("/dev/shm")) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not new & set(os.listdir("/dev/shm"))


def test_two_torchrun_nodes_with_a_trainer_and_with_a_plain_loop(tmp_path, shards):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [start(*launch, f"--node-rank={node}", "-m", jobs.__name__, "nodes", shards, tmp_path) for node in range(2)]
    outputs = list(map(finish, nodes))
    whole = global_batches(train_loaders(1, shards), epochs=2)

    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert recorded(tmp_path / "trainer") == recorded(tmp_path / "plain") == whole
    assert sorted(ids_of(recorded(tmp_path / "trainer", "val"))) == sorted(2 * list(range(31)))


def test_a_fabric_loop_is_exact_and_resumes_from_its_checkpoint(tmp_path, shards, monkeypatch):
    def loop(fabric):
        first, second = (module(shards).train_dataloader().to(fabric.device) for _ in range(2))
        for batch in islice(first, 2):
            jobs.record(tmp_path / "log", fabric.global_rank, batch)
        fabric.save(tmp_path / "state.ckpt", {"loader": first})
        fabric.load(tmp_path / "state.ckpt", {"loader": second})
        for batch in (*second, *second):
            jobs.record(tmp_path / "log", fabric.global_rank, batch)

    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(loop)

    assert recorded(tmp_path / "log") == global_batches(train_loaders(1, shards), epochs=2)


def die(image):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_killed_worker_ends_the_run_with_a_clear_error(tmp_path, shards, in_thread):
    def fit():
        dm = module(shards, num_workers=2, train_transform=die)
        trainer().fit(Recorder(tmp_path / "log"), dm)

    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool, pytest.raises(DataError, match="worker was killed by SIGKILL"):
        pool.submit(fit).result(60) if in_thread else fit()

    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_signals_to_all_reach_only_the_ranks_handler_and_workers_end_with_it(tmp_path, shards, method):
    # With -c there is no main module, which each new worker would import, and Lightning with it.
    job = start("-c", f"import sys, {jobs.__name__} as jobs; jobs.signalled(*sys.argv[1:])", shards, tmp_path, method)
    output = finish(job)

    assert job.returncode == -signal.SIGKILL, output
    assert (tmp_path / "handled").read_text().split() == [str(job.pid)] * len(jobs.SIGNALS)
    assert recorded(tmp_path) == global_batches(train_loaders(1, shards), epochs=3)
    assert survivors(job.pid) == []


def label_from_the_environment(_):
    return int(os.environ["LABEL"])


def test_workers_of_a_running_fork_server_get_the_environment_of_their_own_start(shards, monkeypatch):
    options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    for label in (1, 2):
        monkeypatch.setenv("LABEL", str(label))
        loader = module(shards, target_transform=label_from_the_environment, **options).train_dataloader()

        assert next(iter(loader))["target"].tolist() == [label] * 6


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_code_that_cannot_be_pickled_is_named_and_the_remedy_works(shards, method):
    dm = module(shards, target_transform=lambda _: 2, num_workers=1, multiprocessing_context=method)
    with pytest.raises(ConfigError, match=r"cannot be sent to the workers.*<lambda>.*multiprocessing_context='fork'"):
        next(iter(dm.train_dataloader()))
    dm.multiprocessing_context = "fork"

    assert next(iter(dm.train_dataloader()))["target"].tolist() == [2] * 6


def test_ranks_agree_again_after_torchrun_has_restarted_them(tmp_path, shards):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    output = finish(
        job := start(*launch, f"--master-port={free_port()}", "-m", jobs.__name__, "restarted", shards, tmp_path)
    )

    assert job.returncode == 0, output
    assert recorded(tmp_path) == global_batches(train_loaders(1, shards))


def nested_batch(samples):
    return {"views": [torch.zeros(1 << 20)]}


@pytest.mark.parametrize("options", [{"image_size": 256}, {"collate_fn": nested_batch}])
def test_a_small_dev_shm_is_named(shards, monkeypatch, options):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1 << 20))

    with pytest.raises(DataError, match=r"^/dev/shm has 1 MiB free.*--shm-size"):
        list(module(shards, num_workers=2, **options).train_dataloader())


def test_two_thousand_shards_under_256_open_files(tmp_path):
    sample = labelled(0)
    for n in range(2000):
        write_tar(tmp_path / f"{n}.tar", {f"s{n:05d}.{field}": value for field, value in sample.items()})

    def epoch():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        loader = module(tmp_path, batch_size=500, num_workers=2, recipe="adm").train_dataloader()
        sys.exit(sorted(numbers(loader)) != list(range(2000)))

    assert exit_codes(epoch) == [0]


def test_read_only_data_is_read():
    with TemporaryDirectory() as name:  # pytest's own directories are closed to other users
        (root := Path(name)).chmod(0o777)
        data = write_shards(root / "data", [6])
        expected = numbers(module(data).train_dataloader())
        data.chmod(0o555)

        def unprivileged():
            if os.geteuid() == 0:
                os.setuid(65534)
            found = numbers(module(data, cache_dir=root / "cache").train_dataloader())
            sys.exit(os.access(data, os.W_OK) or found != expected)

        assert exit_codes(unprivileged) == [0]
