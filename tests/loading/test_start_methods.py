"""How workers start. Those that are not forked run the user's script again, and get their work as a pickle."""

import multiprocessing
import re

import numpy as np
import pytest
from torch.utils.data import get_worker_info

from tests.helpers.processes import finish, run, start
from wdsmodule import ImageDataModule

pytestmark = pytest.mark.slow

DEFINITIONS = """
import sys

import numpy as np

from wdsmodule import ImageDataModule


class Pictures:
    def __init__(self, side):
        self.pixels = np.zeros((4, side, side, 3), np.uint8)

    def __len__(self):
        return 4

    def __getitem__(self, number):
        return self.pixels[number], number


def work():
    options = {"num_classes": 4, "image_size": 8, "num_workers": 1, "multiprocessing_context": sys.argv[1]}
    dm = ImageDataModule(val_dir=Pictures(int(sys.argv[2])), batch_size=4, **options)
    print("labels:", next(iter(dm.val_dataloader()))[1].tolist())

"""
UNGUARDED = DEFINITIONS + "work()"
GUARDED = DEFINITIONS + "if __name__ == '__main__':\n    work()"
SMALL, LARGER_THAN_A_PIPE = 8, 400


def assert_explains_the_failed_start(job):
    output = finish(job)
    last_error = output.rpartition("wdsmodule.errors.")[2]

    assert job.returncode == 1, output
    assert last_error.startswith("DataError: While it was starting, a loading worker"), output
    assert 'if __name__ == "__main__":' in last_error
    assert "multiprocessing_context='fork'" in last_error


def test_a_script_without_a_guard_is_told_so_and_the_guard_works(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(UNGUARDED)
    assert_explains_the_failed_start(start(script, "forkserver", SMALL))
    script.write_text(GUARDED)

    assert "labels: [0, 1, 2, 3]" in run(script, "forkserver", SMALL)


def test_code_that_is_in_no_file_is_told_so_and_forking_works():
    assert_explains_the_failed_start(start("-c", GUARDED, "spawn", LARGER_THAN_A_PIPE))

    assert "labels: [0, 1, 2, 3]" in run("-c", GUARDED, "fork", LARGER_THAN_A_PIPE)


ON_PYTHON_3_14 = """
import multiprocessing

contexts = multiprocessing.context._default_context
contexts._default_context = multiprocessing.get_context("forkserver")

import numpy as np

import wdsmodule

LABEL = 0


class Pictures:
    def __len__(self):
        return 1

    def __getitem__(self, number):
        return np.zeros((8, 8, 3), np.uint8), LABEL


def label_that_a_worker_sees():
    dm = wdsmodule.ImageDataModule(val_dir=Pictures(), num_classes=2, batch_size=1, num_workers=1)
    return next(iter(dm.val_dataloader()))[1].item()


if __name__ == "__main__":
    LABEL = 1
    print("by default:", label_that_a_worker_sees())
    multiprocessing.RLock()  # as a progress bar does, which fixes the start method
    print("after a lock:", label_that_a_worker_sees())
    multiprocessing.set_start_method("forkserver", force=True)
    print("when chosen:", label_that_a_worker_sees())
"""


def test_workers_are_forked_and_see_the_current_globals_unless_the_user_chooses_otherwise(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(ON_PYTHON_3_14)

    assert re.findall(r"^([a-z ]+): (\d)$", run(script), re.M) == [
        ("by default", "1"),
        ("after a lock", "1"),
        ("when chosen", "0"),
    ]


class Counting:
    def __init__(self, counter):
        self.counter = counter

    def __len__(self):
        return 4

    def __getitem__(self, number):
        if get_worker_info() is not None:
            with self.counter.get_lock():
                self.counter.value += 1
        return np.zeros((8, 8, 3), np.uint8), number


def test_a_datasets_lock_and_shared_value_reach_a_worker_that_is_not_forked():
    counter = multiprocessing.get_context("forkserver").Value("i", 0)
    options = {"num_classes": 4, "image_size": 8, "num_workers": 1, "multiprocessing_context": "forkserver"}
    dm = ImageDataModule(val_dir=Counting(counter), batch_size=4, **options)

    assert next(iter(dm.val_dataloader()))[1].tolist() == [0, 1, 2, 3]
    assert counter.value >= 4
