"""Ranks that do not read the same thing are told so, and rank 0 may look at data on its own."""

import json
import os
from datetime import timedelta
from functools import partial
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist

from tests.helpers.making import write_folders, write_shards
from tests.helpers.processes import FORK, exit_codes, free_port
from tests.helpers.reading import module, numbers
from wdsmodule import ConfigError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def on_two_ranks(tmp_path, job):
    """Return each rank's result, or its error's text."""

    def run(rank):
        store = f"file://{tmp_path}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
        try:
            result = job(rank)
        except ConfigError as error:
            result = str(error)
        (tmp_path / f"{rank}.json").write_text(json.dumps(result))
        dist.barrier()

    processes = [FORK.Process(target=run, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [48])


@pytest.mark.parametrize("glancing", [0, 1])
@pytest.mark.parametrize("is_trainer", [False, True])
def test_a_glance_on_one_rank_is_an_error_unless_the_loop_sets_the_epoch(tmp_path, shards, glancing, is_trainer):
    def job(rank):
        loader = module(shards).train_dataloader()
        if rank == 0 and glancing == 1:
            batches = iter(loader)
            seen = [next(batches)]
        dist.barrier()
        if rank == glancing:
            next(iter(loader))
        if rank == 1 or glancing == 0:
            if is_trainer:
                loader.set_epoch(0)
            batches = iter(loader)
            seen = [next(batches)]
        dist.barrier()  # as the first step's gradients would be
        return numbers([*seen, *batches])

    results = on_two_ranks(tmp_path, job)

    if is_trainer:
        assert sorted(results[0] + results[1]) == list(range(48))
    else:
        assert f"Rank {glancing} left epoch 0 after 1 batches" in results[1 - glancing]


def test_all_ranks_may_break_off_together(tmp_path, shards):
    def job(rank):
        loader = module(shards).train_dataloader()
        next(iter(loader))
        return numbers(loader)

    first, second = on_two_ranks(tmp_path, job)

    assert sorted(first + second) == list(range(48))


def test_rank_0_may_use_a_datamodule_of_its_own(tmp_path, shards):
    def job(rank):
        if rank == 0:
            preview = module(shards, shards, batch_size=2)
            next(iter(preview.train_dataloader())), next(iter(preview.val_dataloader()))
        dm = module(shards, shards)
        return numbers(dm.train_dataloader()) + numbers(dm.val_dataloader())

    first, second = on_two_ranks(tmp_path, job)

    assert sorted(first + second) == sorted(2 * list(range(48)))


def test_other_validation_data_is_refused(tmp_path, shards):
    paths = [shards, write_shards(tmp_path / "fewer", [24])]
    results = on_two_ranks(tmp_path, lambda rank: numbers(module(None, paths[rank]).val_dataloader()))

    assert "does not match rank 0 in evaluation" in results[1]


@pytest.mark.filterwarnings("ignore:.*without images")
def test_another_class_list_is_refused(tmp_path):
    paths = [write_folders(tmp_path / name, 12) for name in ("first", "second")]
    (paths[0] / "aardvark").mkdir()
    results = on_two_ranks(tmp_path, lambda rank: numbers(module(paths[rank], num_classes=4).train_dataloader()))

    assert "the class list was 4 names" in results[1]


@pytest.mark.parametrize("gone_after", [0, 1], ids=["before its first batch", "in mid-epoch"])
def test_a_rank_goes_on_reading_after_rank_0_has_exited(tmp_path, shards, gone_after):
    """Rank 0's process holds the store that the checks use."""
    address, joined, first_is_gone = f"tcp://127.0.0.1:{free_port()}", FORK.Barrier(2), FORK.Event()

    def run(rank):
        dist.init_process_group("gloo", address, timedelta(seconds=60), world_size=2, rank=rank)
        dm = module(shards, shards)
        batches = chain(dm.train_dataloader(), dm.train_dataloader(), dm.val_dataloader())
        seen = list(islice(batches, gone_after))
        joined.wait(60)
        if rank == 1:
            assert first_is_gone.wait(60)
        (tmp_path / f"{rank}.json").write_text(json.dumps(numbers([*seen, *batches])))

    first, second = (FORK.Process(target=run, args=(rank,)) for rank in range(2))
    first.start()
    second.start()
    first.join(60)
    first_is_gone.set()
    second.join(60)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    assert (first.exitcode, second.exitcode) == (0, 0)
    assert sorted(seen[0] + seen[1]) == sorted(3 * list(range(48)))


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("variable", ["NODE_RANK", "SLURM_NODEID"])
def test_nodes_are_told_apart_without_local_world_size(tmp_path, server, variable):
    write_shards(tmp_path / "set", [6] * 16, manifest=True)

    def run(rank):
        os.environ[variable] = str(rank // 2)
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=4)
        dm = module(f"{server.url}/set", batch_size=8, cache_dir=tmp_path / f"node{rank // 2}")
        (tmp_path / f"{rank}.json").write_text(json.dumps(numbers(dm.train_dataloader())))
        torch.distributed.barrier()

    assert exit_codes(*(partial(run, rank) for rank in range(4))) == [0] * 4
    assert sorted(n for rank in range(4) for n in json.loads((tmp_path / f"{rank}.json").read_text())) == list(
        range(96)
    )
    assert server.fetches.total() == 16 + 1  # both nodes probe the first shard
