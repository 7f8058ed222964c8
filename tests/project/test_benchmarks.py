"""The benchmarks still run. Their figures are not judged here."""

import subprocess

import pytest

from benchmarks.billion import billion
from benchmarks.compare import compare
from benchmarks.containers import containers
from benchmarks.feeding import feeding
from benchmarks.generative import generative
from benchmarks.interfaces import interfaces
from benchmarks.packing import packing
from benchmarks.release import unpack_release
from benchmarks.remote import remote
from benchmarks.scale import scale
from tests.helpers.making import encoded, photo, write_files

pytestmark = pytest.mark.slow
SMALL = {"samples": 32, "batch_size": 4, "workers": 1}


@pytest.fixture
def jpegs(tmp_path):
    return write_files(tmp_path / "jpegs", {f"{n}.jpg": encoded(photo(n), "JPEG") for n in range(4)})


def test_the_comparison_prints_its_ratios_and_draws_its_chart(jpegs, tmp_path, capsys):
    alone = {"with_peers": False, "with_release": False}
    compare(jpegs, only=["val", "arrays"], rounds=1, seconds=0.1, chart=tmp_path / "c.png", **alone, **SMALL)
    lines = capsys.readouterr().out.splitlines()

    assert sum(line.startswith("| wdsmodule") and line.count("|") == 5 for line in lines) == 4
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_one_run_compares_images_arrays_and_warm_starts_with_the_release(jpegs, tmp_path, capsys):
    try:
        unpack_release(tmp_path / "release")
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip("needs the project's git history")
    compare(jpegs, release_only=True, rounds=1, seconds=0.05, **SMALL)
    output = capsys.readouterr().out

    assert output.count("| wdsmodule | release ") == 3
    assert "| Ratio of speeds |" in output
    assert "webdataset" not in output


def test_the_other_benchmarks_print_their_tables(jpegs, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.scale._ROUNDS", 1)
    feeding(jpegs, rounds=1, with_release=False, **SMALL)
    generative(jpegs, samples=32, rows=100, workers=1, rounds=1, seconds=0.05)
    containers(jpegs, rounds=1, seconds=0.05, **SMALL)
    packing(jpegs, samples=16, rounds=1)
    remote(jpegs, rounds=1, **SMALL)
    scale(shards=2, epoch=768)

    assert capsys.readouterr().out.count("\n|---") == 15


def test_jobs_run_under_a_trainer_and_in_bench(jpegs, capsys):
    interfaces(jpegs, only=["two_views"], samples=50, workers=1)
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| Two views")]

    assert min(map(float, row.strip("| ").split(" | ")[1:])) > 0


def test_the_benchmark_of_a_billion_samples_prints_both_starts(capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.billion._TIMED_STEPS", 2)
    monkeypatch.setattr("benchmarks.billion.SHARD_SAMPLES", 1000)
    billion(shards=(400,))

    assert capsys.readouterr().out.count("| 400,000 | ") == 2
