"""Child processes that answer jobs over pipes, leave every signal to their parent, and end with it.

A scheduler may signal every process of a job. A child must then neither die, nor run a handler that it has inherited,
which could save a stale checkpoint over the real one. So only its pipe tells a child to end: that closes when the
parent closes it or dies, however the child was started.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

import psutil

from wdsmodule.forking import use_one_thread

Work = Callable[[Any], bytes]  # answers one job
_GRACE_S = 2.0  # for a child to finish the job at hand once its pipe has closed
_GREETING = b"started"  # a child's first message

# A child still obeys the signals that report its faults, or that stop and continue it.
_CHILDS_SIGNALS = "KILL STOP SEGV BUS FPE ILL ABRT TRAP SYS PIPE XFSZ CHLD TSTP TTIN TTOU CONT"
PARENTS_SIGNALS = set(signal.valid_signals()) - {getattr(signal, f"SIG{name}") for name in _CHILDS_SIGNALS.split()}

_parents_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_inherited_ends() -> None:
    """Close the parent's ends in a forked process, where they would keep the pipes open after the parent's death."""
    for end in list(_parents_ends):
        end.close()


os.register_at_fork(after_in_child=_close_inherited_ends)


class ChildDied(Exception):
    """The message completes a sentence that names the process."""


class DiedStarting(ChildDied):
    """The child died before it reached our code: unless forked, it first runs the user's script and unpickles."""


class CannotBeSent(Exception):
    """A child that is not forked gets its work as a pickle, and this work has none."""


class _Parcel:
    """Carries `begin` to a child. A forked child inherits the parcel as it is.

    Any other child unpickles an empty parcel, and then reads `begin` from our own pipe. Among the arguments of the
    process, a large `begin` could make Python's spawn wait for ever on a child that has died.
    """

    def __init__(self, begin: Callable[[int], Work] | None) -> None:
        self._begin = begin
        self._pickled: bytes | None = None

    def __reduce__(self) -> tuple[Callable[..., _Parcel], tuple[dict[str, str]]]:
        # Locks and shared memory can be pickled only now, while the child is being started.
        try:
            self._pickled = bytes(ForkingPickler.dumps(self._begin))
        except Exception as error:  # each object chooses what it raises
            raise CannotBeSent(error) from error
        return _unpickle_parcel, (dict(os.environ),)

    def send_contents(self, pipe: Connection) -> None:
        if self._pickled is not None:
            with suppress(ConnectionError):  # `receive` tells of the child's death
                pipe.send_bytes(self._pickled)
            self._pickled = None

    def contents(self, pipe: Connection) -> Callable[[int], Work]:
        return pipe.recv() if self._begin is None else self._begin


def _unpickle_parcel(parents_environment: dict[str, str]) -> _Parcel:
    # A fork server keeps the variables that it started with, so its children would miss credentials set later.
    os.environ.clear()
    os.environ.update(parents_environment)
    return _Parcel(None)


class Children:
    """Each child calls `begin` with its number, and answers its jobs in order with the function that it gets back."""

    def __init__(self, begin: Callable[[int], Work], count: int, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._ends: list[Connection] = []
        self._processes: list[Any] = []
        self._starting = set(range(count))  # the children whose greeting has not been read
        # This runs before multiprocessing's own exit, which would send SIGTERM and then wait for ever.
        self.close = Finalize(self, _stop, (self._ends, self._processes), exitpriority=0)
        if context.get_start_method() != "fork":
            with _signals_held():  # starting the tracker unblocks some signals, so the mask is restored after it
                resource_tracker.ensure_running()
        for number in range(count):
            parents_end, childs_end = context.Pipe()
            self._ends.append(parents_end)
            _parents_ends.add(parents_end)
            parcel = _Parcel(begin)
            process = context.Process(target=_serve, args=(childs_end, parcel, number), daemon=True)
            # A fork server would pass the held signals on to the user's own processes.
            holding_signals = nullcontext() if context.get_start_method() == "forkserver" else _signals_held()
            with childs_end, holding_signals:
                try:
                    process.start()
                except (ConnectionError, EOFError):  # the child, or the fork server, has stopped listening
                    raise DiedStarting("ended. If it had an error, that stands above") from None
            self._processes.append(process)
            parcel.send_contents(parents_end)

    def send(self, number: int, job: object) -> None:
        with suppress(ConnectionError):  # `receive` tells of the child's death
            self._ends[number].send(job)

    def receive(self, number: int, timeout_s: float) -> bytes | None:
        """Return a child's next answer, or None if none comes within `timeout_s`."""
        end, process = self._ends[number], self._processes[number]
        with suppress(EOFError, ConnectionError, psutil.NoSuchProcess):
            if number in self._starting and end.poll(timeout_s):
                end.recv_bytes()
                self._starting.remove(number)
            if number not in self._starting and end.poll(timeout_s):
                return end.recv_bytes()
            # A grandchild may hold the pipe open after the child has died.
            if psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE:
                return None
        process.join(_GRACE_S)
        death = DiedStarting if number in self._starting else ChildDied
        raise death(_cause_of_death(process.exitcode))


def _cause_of_death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}. Its own error stands above"
    causes = {signal.SIGKILL: ", most often for lack of memory", signal.SIGBUS: ", most often as /dev/shm is full"}
    return f"was killed by {signal.Signals(-status).name}{causes.get(signal.Signals(-status), '')}"


def _stop(ends: list[Connection], processes: list[Any]) -> None:
    for end in ends:
        end.close()
    deadline = time.monotonic() + 2 * _GRACE_S
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Block the parent's signals. A child inherits the mask, and so is safe until it has set its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _leave_signals_to_the_parent() -> None:
    signal.set_wakeup_fd(-1)  # through which the parent's event loop would hear of each signal twice
    for number in signal.valid_signals():
        if number in PARENTS_SIGNALS:
            # Unlike SIG_IGN, a handler is not passed on to the programs that the user's code starts.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        elif callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)


def _serve(pipe: Connection, parcel: _Parcel, number: int) -> None:
    """Answer jobs until the pipe closes."""
    begin = parcel.contents(pipe)
    _leave_signals_to_the_parent()
    with suppress(ConnectionError):  # `_take_jobs` notices that the pipe has closed
        pipe.send_bytes(_GREETING)
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked process cannot free
    gc.enable()  # the parent may have paused it
    jobs: SimpleQueue[list[Any]] = SimpleQueue()
    threading.Thread(target=_take_jobs, args=(pipe, jobs), daemon=True).start()
    use_one_thread()  # the children have the cores to themselves already
    work = begin(number)
    while job := jobs.get():
        answer = work(*job)
        try:
            pipe.send_bytes(answer)
        except ConnectionError:
            return


def _take_jobs(pipe: Connection, jobs: SimpleQueue[list[Any]]) -> None:
    """Read jobs in a thread, so that the two sides never both wait to send, and a closed pipe ends even a long job."""
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                jobs.put([pipe.recv()])
    finally:
        jobs.put([])
        time.sleep(_GRACE_S)
        os._exit(0)
