"""With workers, batches are finished ahead of the model, and nothing is left running afterwards."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch

from tests.helpers.making import labelled, npy, write_shards
from tests.helpers.processes import exit_codes
from tests.helpers.reading import identities, module, noisy, numbers
from tests.helpers.training import Recorder, trainer
from wdsmodule import SampleError
from wdsmodule.loading.device import HostMemory
from wdsmodule.loading.feeder import READY_BATCHES, THREAD_NAME
from wdsmodule.transforms.recipe import Recipe

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [20, 28])


def running():
    threads = {thread for thread in threading.enumerate() if thread.name == THREAD_NAME}
    return threads | set(multiprocessing.active_children())


@pytest.fixture
def started():
    """Returns the feeder threads and the processes that the test has started and that still run."""
    gc.collect()
    before = running()
    return lambda: running() - before


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def finishers(monkeypatch):
    """The thread that finished each batch."""
    threads, prepare = [], HostMemory.prepare

    def watched(self, batch):
        result = prepare(self, batch)
        threads.append(threading.current_thread().name)
        return result

    monkeypatch.setattr(HostMemory, "prepare", watched)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return threads


def test_a_few_batches_wait_finished_and_the_position_counts_only_those_handed_over(shards, finishers):
    expected = list(map(identities, module(shards, recipe="deit").train_dataloader()))
    finishers.clear()
    loader = module(shards, recipe="deit", num_workers=2).train_dataloader()
    begun = list(islice(loader, 3))
    wait_until(lambda: len(finishers) >= 3 + READY_BATCHES)
    time.sleep(0.3)  # time for one batch too many
    assert finishers == [THREAD_NAME] * (3 + READY_BATCHES)

    resumed = module(shards, recipe="deit", num_workers=1).train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    assert list(map(identities, [*begun, *resumed])) == expected


@pytest.mark.parametrize("erasing_p", [0.02, 1.0], ids=["beside the slot", "in the slot"])
def test_erasing_noise_is_drawn_in_the_workers(shards, monkeypatch, erasing_p):
    def epochs(workers):
        options = {"recipe": "torchvision_v1", "image_size": 200, "random_erasing_p": erasing_p}
        loader = module(shards, **options, num_workers=workers).train_dataloader()
        return [batch for _ in range(3) for batch in loader]

    expected = epochs(0)
    drawn_here, draw = [], Recipe._patch
    monkeypatch.setattr(Recipe, "_patch", lambda *arguments: drawn_here.append(1) or draw(*arguments))

    assert list(map(identities, epochs(2))) == list(map(identities, expected))
    assert any(batch["image"].max() > 3 for batch in expected)  # no pixel is that bright
    assert not drawn_here


@pytest.mark.parametrize("outgrows_its_slot", [False, True])
def test_kept_batches_of_arrays_never_change(tmp_path, outgrows_its_slot):
    def sample(number):
        rows = 80 if outgrows_its_slot and 4 <= number < 8 else 40
        return {"latent.npy": npy(np.full((rows, 200), number, np.float32)), "text.npy": npy(np.full(5000, -number))}

    shards = write_shards(tmp_path, [48], sample)
    options = {"image_key": "latent.npy", "target_type": "value", "target_key": "text.npy", "batch_size": 4}
    kept = list(module(None, shards, num_workers=2, **options).val_dataloader())

    assert [number for batch in kept for number in batch["image"][:, -1, -1].tolist()] == list(range(48))
    assert all((batch["image"].flatten(1) == -batch["target"][:, :1]).all() for batch in kept)
    assert all((batch["target"] == batch["target"][:, :1]).all() for batch in kept)


def test_jumps_and_glances_never_mix_up_batches(shards):
    def wander(workers):
        loader, seen = module(shards, num_workers=workers).train_dataloader(), []
        for epoch, steps in [(0, 1), (0, 8), (5, 3), (6, 8), (7, 8), (2, 1), (2, 2), (1, 7)]:
            loader.set_epoch(epoch)
            seen += islice(loader, steps)
        return list(map(identities, seen))  # only now, so that a batch that changed while it was kept would show

    assert wander(3) == wander(0)


def test_a_bad_sample_raises_at_its_own_batch(tmp_path):
    shards = write_shards(tmp_path, [48], lambda n: {"png": b"?", "cls": 0} if n == 20 else labelled(n))
    batches = iter(module(None, shards, num_workers=2, on_bad_sample="raise").val_dataloader())

    assert numbers(islice(batches, 3)) == list(range(18))
    with pytest.raises(SampleError, match="s00020"):
        next(batches)


def fails_on_twenty(label):
    return 1 // (label - 20)


def test_an_error_in_a_worker_raises_at_its_own_batch_and_only_if_that_is_asked_for(tmp_path, started):
    shards = write_shards(tmp_path, [48], lambda n: {**labelled(n), "cls": n})
    loader = module(None, shards, num_workers=2, target_transform=fails_on_twenty).val_dataloader()
    assert numbers(islice(loader, 3)) == list(range(18))

    batches = iter(loader)
    assert numbers(islice(batches, 3)) == list(range(18))
    with pytest.raises(ZeroDivisionError, match="fails_on_twenty"):
        next(batches)
    assert not started()


def test_closing_or_dropping_a_loader_stops_its_thread_and_workers(shards, started):
    loader = module(shards, num_workers=2).train_dataloader()
    next(iter(loader))
    assert len(started()) == 3
    loader.close()
    assert not started()

    batches = iter(loader)
    next(batches)
    assert len(started()) == 3
    del loader, batches
    assert not started()


def test_ctrl_c_while_waiting_for_a_batch_stops_them_too(shards, started):
    def interrupting(image):
        if not flag.exists():
            flag.touch()
            time.sleep(0.5)  # the training process is waiting by then
            os.kill(training_process, signal.SIGINT)
        time.sleep(0.05)
        return noisy(image)

    flag, training_process = shards.parent / "interrupted", os.getpid()
    dm = module(shards, num_workers=1, train_transform=interrupting)
    loader = dm.train_dataloader()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match=r"^$"):
            list(loader)
    finally:
        signal.signal(signal.SIGINT, before)

    assert not started()


@pytest.mark.slow
def test_ten_fits_with_bare_loaders_leave_nothing_running(shards, tmp_path, started):
    kept = []
    for _ in range(10):
        dm = module(shards, shards, num_workers=1)
        kept.append(trainer(limit_train_batches=2, limit_val_batches=1))
        kept[-1].fit(Recorder(tmp_path / "log"), dm.train_dataloader(), dm.val_dataloader())

        assert not started()


def test_a_forked_process_gets_workers_of_its_own_and_spares_its_parents(shards):
    loader = module(None, shards, num_workers=1).val_dataloader()
    expected = numbers(loader)

    def in_child():
        found = numbers(loader)
        loader.close()
        sys.exit(found != expected)

    assert exit_codes(in_child) == [0]
    assert numbers(loader) == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, noisy])
def test_another_default_device_changes_nothing(shards, workers, transform):
    options = {"num_workers": workers, "train_transform": transform, "recipe": "torchvision_v2"}
    expected = list(map(identities, module(shards, **options).train_dataloader()))

    def in_child():  # since torch 2.7 cannot take a default device back
        torch.set_default_device("meta")
        assert list(map(identities, module(shards, **options).train_dataloader())) == expected

    assert exit_codes(in_child) == [0]
