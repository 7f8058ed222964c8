"""Where processes are spawned, every command gives what it gives on Linux, and a script needs no guard for them."""

import json
import os
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest

from tests.helpers.making import encoded, noise, write_files, write_shards
from tests.helpers.processes import run_in_session, start_processes_as_macos
from wdsmodule.cli.main import COMMANDS, main
from wdsmodule.formats import shard_list
from wdsmodule.parallel import map_processes

pytestmark = pytest.mark.slow

SAMPLES = 520  # enough for `index` to share them out
LINES = [
    "pack {data} out --resize 16 --processes 2",
    "pack {data} out --max-per-class 5 --processes 2",
    "inspect {data} --verify",
    "index {data}",
    "dump {data} out",
    "bench {data} --seconds 0.1 --workers 1",
    "cache",
]
WITH_HELPERS = ("pack", "inspect", "index")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    pictures = [encoded(noise(number, 150, 150), "JPEG", quality=95) for number in range(7)]
    return write_shards(
        tmp_path_factory.mktemp("data"), [SAMPLES // 2] * 2, lambda n: {"jpg": pictures[n % 7], "cls": n % 3}
    )


def note_each_start(log):
    """Note the package's processes, and not those of the DataLoader that `bench` compares with."""
    start = BaseProcess.start

    def noting(process):
        if process._target.__module__.startswith("wdsmodule"):
            with log.open("a") as file:
                print(type(process).__name__, file=file)
        start(process)

    BaseProcess.start = noting


def run_command(words, folder, choose_system):
    os.chdir(folder)
    os.environ["WDSMODULE_CACHE_DIR"] = "cache"
    choose_system()
    note_each_start(folder / "starts")
    shard_list._WORTH_PROCESSES_BYTES = 2**40  # so that the helpers that start are the command's own
    with open("report.json", "w") as report, redirect_stdout(report):
        status = main([*words, "--json"])
    sys.exit(status)


def outcome(words, folder, choose_system):
    """Return a command's report, the files that it wrote, and the kinds of process that it started."""
    write_files(folder, {"starts": ""})
    assert run_in_session(run_command, words, folder, choose_system).exitcode == 0
    written = [*folder.glob("out/**/*"), *folder.glob("cache/**/*.entries")]
    files = {path.relative_to(folder): path.read_bytes() for path in written if path.is_file()}
    report = json.loads((folder / "report.json").read_text().replace(str(folder), ""))
    return report, files, set((folder / "starts").read_text().split())


def test_every_command_is_tried():
    assert {line.split()[0] for line in LINES} == set(COMMANDS)


@pytest.mark.parametrize("line", LINES)
def test_a_command_gives_what_it_gives_on_linux(tmp_path, data, line):
    words = shlex.split(line.format(data=shlex.quote(str(data))))
    expected_report, expected_files, _ = outcome(words, tmp_path / "linux", lambda: None)
    report, files, started = outcome(words, tmp_path / "macos", start_processes_as_macos)

    assert started == ({"SpawnProcess"} if words[0] in (*WITH_HELPERS, "bench") else set())
    if words[0] == "bench":  # its figures, and how many entry points it finds, depend on the clock
        assert report.keys() == expected_report.keys()
    else:
        assert (report, files) == (expected_report, expected_files)
        assert bool(files) == (words[0] in ("pack", "index", "dump"))


UNGUARDED = """
import wdsmodule

with open("runs", "a") as runs:
    print(__name__, file=runs)

dm = wdsmodule.ImageDataModule({data!r}, batch_size=4, num_workers=0)
assert (dm.num_classes, len(dm.train_dataloader())) == (3, 130)
assert wdsmodule.pack({data!r}, "out", resize=16, processes=2)["samples"] == 520
"""


def run_script(script):
    os.chdir(script.parent)
    start_processes_as_macos()
    note_each_start(Path("starts"))
    shard_list._WORTH_PROCESSES_BYTES = 0
    runpy.run_path(str(script), run_name="__main__")


def test_a_script_without_a_guard_indexes_and_packs_and_runs_only_once(tmp_path, data):
    script = write_files(tmp_path, {"script.py": UNGUARDED.format(data=str(data))}) / "script.py"

    assert run_in_session(run_script, script).exitcode == 0
    assert (tmp_path / "runs").read_text().split() == ["__main__"]
    assert (tmp_path / "starts").read_text().split() == ["SpawnProcess"] * 4


def test_work_that_cannot_be_pickled_is_done_in_place():
    def work():
        start_processes_as_macos()
        results = list(map_processes(lambda number: (number, os.getpid()), range(3), processes=2))
        assert results == [(number, os.getpid()) for number in range(3)]

    assert run_in_session(work).exitcode == 0
