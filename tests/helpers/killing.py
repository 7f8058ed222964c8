"""Killing a job with all its processes just before its n-th change to a directory."""

import os
import signal
import sys

from tests.helpers.processes import FORK, exit_codes

_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.utime")


def is_killed_at(step, directory, job):
    """Return False if the job ends before that step."""
    steps = FORK.Value("i", 0)

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not writes and event not in _CHANGES:
            return
        is_in_rmtree = event in ("os.remove", "os.rmdir") and arguments[1] != -1
        if is_in_rmtree or str(arguments[0]).startswith(str(directory)):
            with steps.get_lock():
                steps.value += 1
                if steps.value > step:
                    os.killpg(0, signal.SIGKILL)

    def watched():
        os.setsid()
        sys.addaudithook(watch)
        job()

    (code,) = exit_codes(watched)
    assert code in (0, -signal.SIGKILL)
    return code != 0
