"""Starting real processes, and waiting for them with a limit."""

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
FORK = multiprocessing.get_context("fork")


def exit_codes(*jobs):
    processes = [FORK.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()  # one that hangs would keep the tests from ending
    return codes


def run_in_session(job, *arguments, timeout=200):
    """Run a function as a job of its own would, but without importing torch anew. Return its ended process."""

    def detached():
        os.setsid()
        job(*arguments)

    process = FORK.Process(target=detached)
    process.start()
    process.join(timeout)
    if process.is_alive():
        os.killpg(process.pid, 9)
        raise TimeoutError(f"{job} is still running")
    return process


def _default_to(start_method):
    """Make it Python's default, which nobody has chosen."""
    contexts = multiprocessing.context._default_context
    contexts._actual_context = None
    contexts._default_context = type(multiprocessing.get_context(start_method))()


def start_processes_as_python_3_14():
    """This and the next are for good, so call them in a process of the test's own."""
    _default_to("forkserver")


def start_processes_as_macos():
    _default_to("spawn")
    importlib.import_module("numba")  # before the platform changes, by which it chooses its shared library
    sys.platform = "darwin"
    del os.fork, os.sched_getaffinity
    os.cpu_count = lambda: 2


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, **options):
    """Run Python in a session of its own, with the tests importable."""
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "MASTER_PORT": str(free_port()), "MASTER_ADDR": "127.0.0.1"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, timeout=200):
    try:
        return process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise


def run(*arguments, **options):
    output = finish(process := start(*arguments, **options))
    assert process.returncode == 0, output
    return output
