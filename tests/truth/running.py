"""How long the truth tests run, and how each of their worlds ends."""

import os
import threading
from contextlib import contextmanager

RUNS = 4  # tests that share the examples, so that several cores can
LONG_RUN = int(os.environ.get("WDSMODULE_TRUTH_EXAMPLES", 0))


@contextmanager
def downloads_ended():
    """One that was begun ahead of need would write into the cache while that is being removed."""
    yield
    for thread in threading.enumerate():
        if thread.name == "wdsmodule-prefetch":
            thread.join()
