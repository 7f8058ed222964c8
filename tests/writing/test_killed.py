"""Whenever a writer is killed, its output is whole or refused, and the next run ends with every row once and right."""

import itertools
import json
import random
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.release import unpack_release
from tests.helpers.commands import as_tasks
from tests.helpers.killing import is_killed_at
from tests.helpers.making import labelled, png, write_files, write_folders, write_shards, write_table
from tests.helpers.processes import finish, start
from tests.helpers.writing import assert_holds_latents_of, by_key, files_of, predict
from wdsmodule import ConfigError, ShardError, pack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def some_bad(number):
    return {"png": b"no image", "cls": 0} if number in (1, 11) else labelled(number)


def rank_counts(seed):
    """Mostly one, which starts quickest."""
    draw = random.Random(seed)
    return iter(lambda: draw.choice([1] * 8 + [2, 3]), None)


@pytest.mark.parametrize("options", [[], ["--val-split", "0.3"]])
def test_pack_killed_at_every_step(tmp_path, options, monkeypatch):
    monkeypatch.setattr("wdsmodule.writing.packs.SAMPLES_PER_ROUND", 3)
    source = write_files(write_folders(tmp_path / "in", 12), {"ant/bad.png": "x", "cat/worse.png": "y"})
    counts = rank_counts(len(options))

    def run(out):
        words = ["pack", source, out, "--shard-size", "5", "--processes", "1", "--overwrite", *options]
        assert not any(as_tasks(next(counts), *words))

    run(tmp_path / "whole")
    pack(write_folders(tmp_path / "other", 9, first=50), tmp_path / "earlier", shard_size=2)
    for step in itertools.count():
        out = shutil.copytree(tmp_path / "earlier", tmp_path / f"out{step}")
        if not is_killed_at(step, out, partial(run, out)):
            break
        for folder, finished in [(".", "whole"), ("train", "whole/train")]:
            is_marked = (out / folder / ".wdsmodule-packing").exists() or list(out.glob(f"{folder}/.*/job.json"))
            shards = [
                {p.name: p.read_bytes() for p in own.glob("*.tar")} for own in (out / folder, tmp_path / finished)
            ]
            assert is_marked or shards[0] == shards[1] or len(shards[0]) in (0, 5), step
        run(out)
        assert files_of(out) == files_of(tmp_path / "whole"), step
    assert step > 25


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_sample_writer_killed_at_every_step(tmp_path, name, monkeypatch):
    monkeypatch.setattr("wdsmodule.writing.predictions._PART_SAMPLES", 7)
    data, counts = write_shards(tmp_path / "data", [16], some_bad), rank_counts(name)
    expected = {key: image[:, ::2, ::2] for key, image in by_key(data).items()}

    def stored(out):
        if out.suffix:
            return [(row["key"], torch.tensor(row["latents"])) for row in map(json.loads, out.read_text().splitlines())]
        return sorted(by_key(out).items())

    for step in itertools.count():
        (place := tmp_path / f"try{step}").mkdir()
        if not is_killed_at(step, place, partial(predict, data, place / name, ranks=next(counts))):
            break
        with suppress(ConfigError, FileNotFoundError, ShardError):  # it is refused, or not there yet
            assert [key for key, _ in stored(place / name)] == list(expected), step
        predict(data, place / name, ranks=next(counts))
        rows = stored(place / name)

        assert [key for key, _ in rows] == list(expected), step
        torch.testing.assert_close(dict(rows), expected, rtol=0, atol=0)
        assert not list(place.rglob("*wdsmodule-*")), step
    assert step > 15


RELEASED_RUN = """
import os, sys, torch, pytorch_lightning as pl
sys.path.insert(0, "release")
import wdsmodule
from wdsmodule.tools.encoding import Encoder  # where those releases have it

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))

    def predict_step(self, batch, batch_idx):
        if batch_idx == 3:
            raise KeyError
        return {"latents": batch["image"][:, :, ::2, ::2]}

assert "release" in wdsmodule.__file__
for source, out in [("data", "encoded"), ("data", "scores.jsonl"), ("table", "of-table")]:
    data = wdsmodule.ImageDataModule(predict_dir=source, **OPTIONS)
    try:
        pl.Trainer(callbacks=[wdsmodule.SampleWriter(out)], logger=False, accelerator="cpu").predict(Model(), data)
    except KeyError:
        pass
wdsmodule.pack("data", "whole", shard_size=10, resize=8, processes=1)
encode = Encoder.encode
Encoder.encode = lambda self, number, *rest: os._exit(0) if number > 70 else encode(self, number, *rest)
wdsmodule.pack("data", "packed", shard_size=10, resize=8, processes=1)
"""


@pytest.mark.parametrize("commit", ["b7a6329", "caf8df6"], ids=["0.2", "0.3"])
def test_what_a_release_left_unfinished_is_finished(tmp_path, monkeypatch, commit):
    try:
        unpack_release(tmp_path / "release", commit=commit)
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip("needs the project's git history")
    data = write_shards(tmp_path / "data", [80], lambda n: {"png": png(n) if n != 7 else b"x", "cls": n % 3})
    table = write_table(tmp_path / "table", 40)
    script = RELEASED_RUN.replace(
        "OPTIONS", repr({"batch_size": 6, "num_workers": 0, "image_size": 8, "output": "dict"})
    )
    output = finish(process := start("-c", script, cwd=tmp_path))
    assert process.returncode == 0, output
    monkeypatch.chdir(tmp_path)
    begun = filter(Path.is_file, Path("packed").rglob("*"))
    (first_shard,) = [path.stat().st_ino for path in begun if path.read_bytes().startswith(b"000000000.png")]

    models = [predict("data", out) for out in ("encoded", "scores.jsonl")] + [predict("table", "of-table")]
    report = pack("data", "packed", shard_size=10, resize=8)

    assert_holds_latents_of("encoded", data)
    assert_holds_latents_of("of-table", table)
    assert [row["key"] for row in map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())] == list(
        by_key(data)
    )
    assert all("s00017" not in model.predicted[12:] for model in models)
    assert files_of(tmp_path / "packed") == files_of(tmp_path / "whole")
    sizes = [shard.stat().st_size for shard in Path("whole").glob("*.tar")]
    assert (report["shards"], report["bytes"]) == (len(sizes), sum(sizes))
    assert (report["samples"], [sample["key"] for sample in report["skipped"]]) == (79, ["s00007"])
    assert (tmp_path / "packed/shard-000000.tar").stat().st_ino == first_shard
