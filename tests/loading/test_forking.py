"""A forked process finds no lock held, and waits for no pool of threads, whatever its parent was doing."""

import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch

from tests.helpers.making import write_shards
from tests.helpers.processes import exit_codes, run_in_session
from tests.helpers.reading import module, numbers
from wdsmodule import parallel
from wdsmodule.forking import cached_property
from wdsmodule.storage import bounded
from wdsmodule.transforms import decode

LOCKS = {
    "of Pillow's settings": decode._SETTINGS_LOCK,
    "of eviction": bounded._among_threads,
    "of progress bars": parallel._Bar.get_lock(),
}


def takes(lock):
    """Try it from a new thread, since the one that forked could enter a lock that it still owns."""
    taken = []
    thread = threading.Thread(target=lambda: taken.append(lock.acquire(timeout=5) and not lock.release()))
    thread.start()
    thread.join()
    assert taken == [True]


@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_that_another_thread_holds_is_free_in_the_child_and_afterwards(name):
    is_held, child_has_ended = threading.Event(), threading.Event()

    def hold():
        with LOCKS[name]:
            is_held.set()
            time.sleep(0.5)
        child_has_ended.wait()

    def in_child():
        assert LOCKS[name].acquire(timeout=5)
        LOCKS[name].release()
        takes(LOCKS[name])

    threading.Thread(target=hold, daemon=True).start()
    is_held.wait()
    codes = exit_codes(in_child)
    child_has_ended.set()

    assert codes == [0]
    takes(LOCKS[name])


def test_a_value_that_another_thread_is_computing_can_be_computed_in_the_child():
    has_begun, may_end = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            if not has_begun.is_set():
                has_begun.set()
                may_end.wait()
            return 7

    threading.Thread(target=lambda: Slow().value, daemon=True).start()
    has_begun.wait()
    try:
        assert run_in_session(lambda: os._exit(Slow().value), timeout=20).exitcode == 7
    finally:
        may_end.set()


def test_a_child_reads_a_copied_loader_while_the_parents_downloads_hold_their_lock(tmp_path, server):
    write_shards(tmp_path, [6, 6], manifest=True)
    loader = module(None, f"{server.url}/shard-{{000..001}}.tar").val_dataloader()
    next(iter(loader))

    def in_child():
        assert numbers(loader) == list(range(12))

    with loader._feeder._builder._lookahead._prefetcher._lock:
        assert run_in_session(in_child, timeout=20).exitcode == 0


class Computing:
    """Enough samples for a scan to share them out, and sums that are long enough for torch's pool of threads."""

    def __len__(self):
        return 17_000

    def __getitem__(self, number):
        is_helper = multiprocessing.current_process().daemon
        if number % 1000 == 0:
            torch.ones(100_000).sum()
        return np.zeros((1, 1, 3), np.uint8), 2 if is_helper else 0


def count_classes_after_using_threads():
    os.sched_getaffinity = lambda _: {0, 1}
    torch.set_num_threads(2)
    torch.ones(100_000).sum()
    assert module(Computing()).num_classes == 3


@pytest.mark.slow
def test_helpers_do_not_wait_for_torchs_threads_of_their_parent():
    assert run_in_session(count_classes_after_using_threads, timeout=100).exitcode == 0
