"""Scripts whose workers are not forked, and so run the script again."""

import pytest

from tests.helpers.processes import finish, run, start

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
    assert_explains_the_failed_start(start("-c", GUARDED, "forkserver", LARGER_THAN_A_PIPE))

    assert "labels: [0, 1, 2, 3]" in run("-c", GUARDED, "fork", LARGER_THAN_A_PIPE)
