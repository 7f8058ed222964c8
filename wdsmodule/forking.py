"""When to fork, and what keeps a forked process from hanging.

A fork copies every lock as it is, but only the thread that forked. A lock that another thread held at that moment
is never released in the child, and a pool of threads is never heard of again.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
import threading
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

# Python fixes its default start method as soon as any library makes a lock, as each progress bar does. No public
# function tells that from a user's choice of the same method. So the default context is replaced by a second instance,
# which `set_start_method` never picks.
_contexts: Any = multiprocessing.context._default_context  # type: ignore[attr-defined]
if _contexts._actual_context is None:
    _contexts._default_context = type(_contexts._default_context)()


def can_fork() -> bool:
    """The system libraries of macOS may crash in a forked process."""
    return sys.platform == "linux"


def workers_start_method(argument: str | None) -> str:
    """Return the method that the user has chosen, by `argument` or by `set_start_method`, and else our default."""
    if argument is not None:
        return argument
    if _contexts._actual_context not in (None, _contexts._default_context):
        return multiprocessing.get_start_method()
    return "fork" if can_fork() else "spawn"


def lock_that_forks_wait_for() -> threading.RLock:
    """Return a lock that is never copied while another thread holds it, so neither is a half-made change.

    Make it once, at the top of a module, and hold it only briefly.
    """
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Before Python 3.12, functools holds one lock for all instances while any thread computes the value."""

        def __init__(self, function: Any) -> None:
            super().__init__(function)
            self.lock = nullcontext()


def use_one_thread() -> ExitStack:
    """Keep torch and OpenCV from starting pools of threads, and from waiting for pools that a fork has lost.

    Leaving the returned context gives them their threads back.
    """
    undoing = ExitStack()
    if torch := sys.modules.get("torch"):
        undoing.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        undoing.callback(opencv.setNumThreads, opencv.getNumThreads())
        opencv.setNumThreads(0)
    return undoing
