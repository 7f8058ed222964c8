"""The command line: reports, one-line errors and exit codes."""

import json

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.helpers.making import flat, labelled, rich, write_files, write_folders, write_shards, write_table
from tests.helpers.processes import run
from tests.helpers.reading import module
from wdsmodule.cli.main import main
from wdsmodule.tools.inputs import load_datamodule


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return call


@pytest.mark.slow
def test_help_and_packing_import_no_torch(tmp_path):
    script = f"""
import contextlib, sys
from wdsmodule.cli.main import main
with contextlib.suppress(SystemExit):
    main(["pack", "--help"])
main(["pack", "{write_folders(tmp_path / "in", 3)}", "{tmp_path}/out"])
print("torch" in sys.modules)
"""
    output = run("-c", script)

    assert "--shard-size" in output
    assert output.endswith("skipped: 0\nFalse\n")


@pytest.mark.parametrize(
    ("words", "status", "finding"),
    [
        (["inspect", "absent"], 1, "absent does not exist"),
        (["pack", "in"], 2, "required"),
        (["pack", "in", "out", "--shard-size", "big"], 1, "no shard size"),
        (["pack", "in", "out", "--classes", "dog"], 1, "no class 'dog'"),
        (["pack", "in", "out", "--resize", "x"], 2, "resize"),
        (["index", "in", "--manifest", "m.json"], 1, "shards of one directory"),
        (["bench", "bad.yaml"], 1, "no valid config"),
        (["unpack"], 2, "invalid choice"),
    ],
)
def test_a_failure_is_one_line_and_a_status(tmp_path, monkeypatch, command, words, status, finding):
    monkeypatch.chdir(write_files(tmp_path, {"bad.yaml": "data: {batch_sise: 3}"}))
    write_folders(tmp_path / "in", 3)
    (line,) = command(*words, status=status).splitlines()

    assert line.startswith("wdsmodule: error: ")
    assert finding in line


def test_paths_and_class_names_stay_text(tmp_path, monkeypatch, command):
    monkeypatch.chdir(write_files(tmp_path, {f"1e3/{name}/x.png": flat("red") for name in ("007", "null", "no")}))

    assert command("pack", "1e3", "[a]: b", "--classes", "007", "no", "--shard_size=1", "--json")["shards"] == 2
    assert module("[a]: b").classes == ["007", "no", "null"]


def test_one_class_as_small_pngs_is_one_command(tmp_path, command):
    words = ["--classes", "bee", "--resize", 4, "--center-crop", "--filter", "bicubic", "--format", "png"]
    command("pack", write_folders(tmp_path / "in", 9), tmp_path / "out", *words)
    report = command("inspect", tmp_path / "out", "--json")

    assert (report["class_counts"], report["formats"]) == ({"bee": 3}, {"PNG": 3})
    assert report["width"] == report["height"] == {"min": 4, "median": 4, "max": 4}


def test_a_manifest_of_remote_shards_spares_others_the_download(tmp_path, server, command):
    write_shards(tmp_path / "set", [4, 8])
    assert command("index", f"{server.url}/set", "--manifest", tmp_path / "set", "--json")["samples"] == 12
    assert "--overwrite" in command("index", f"{server.url}/set", "--manifest", tmp_path / "set", status=1)
    server.fetches.clear()

    assert len(module(f"{server.url}/set", cache_dir=tmp_path / "other").train_dataloader()) == 2
    assert list(server.fetches) == ["set/shard-000.tar"]  # for the probe


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (
            lambda root: write_shards(root, [4, 8]),
            {"backend": "shards", "shards": 2, "target_key": "cls", "classes": 3},
        ),
        (lambda root: write_folders(root, 12), {"backend": "folder", "class_counts": {"ant": 4, "bee": 4, "cat": 4}}),
        (lambda root: write_table(root, 12), {"backend": "table", "target_key": "json:label"}),
        (
            lambda root: write_shards(root, [12], lambda n: {"png": rich(n)["png"], "txt": "x" * n}),
            {"target_type": "t2i", "caption_characters": {"min": 0, "median": 5, "max": 11}},
        ),
    ],
)
def test_inspect_reports_what_a_datamodule_sees_and_yaml_that_works(tmp_path, command, write, expected):
    report = command("inspect", write(tmp_path / "data"), "--json")
    dm = load_datamodule(write_files(tmp_path, {"pasted.yaml": report["yaml"]}) / "pasted.yaml")
    dm.batch_size = 4

    assert report.items() >= {**expected, "samples": 12, "image_key": "png", "bad_samples": []}.items()
    assert len(dm.train_dataloader()) == 3
    assert "samples: 12\n" in command("inspect", tmp_path / "data")


def test_verify_lists_each_bad_sample_and_shard_and_fails(tmp_path, command):
    write_shards(tmp_path, [4, 4], lambda n: {"png": b"\x1b[2J", "cls": 0} if n == 2 else labelled(n))
    command("inspect", tmp_path / "shard-001.tar", "--verify")
    write_files(tmp_path, {"shard-002.tar": "<html>"})
    report = command("inspect", tmp_path, "--verify", "--json", status=1)

    assert [sample["key"] for sample in report["bad_samples"]] == ["s00002"]
    assert ["shard-002.tar is an HTML page" in problem for problem in report["bad_shards"]] == [True]
    assert "sample 's00002' is not an image" in command("inspect", tmp_path, "--verify", status=1)


@pytest.mark.parametrize("given", ["path", "config"])
def test_a_contact_sheet_shows_the_pictures(tmp_path, command, given):
    data = write_files(tmp_path / "data", {f"{n % 2}/{n}.png": flat("red") for n in range(3)})
    section = {"train_dir": str(data), "batch_size": 3, "recipe": "torchvision_v1"}
    config = write_files(tmp_path, {"run.yaml": yaml.safe_dump({"data": section})}) / "run.yaml"
    words = ["inspect", data if given == "path" else config, "--grid", tmp_path / "sheet.png"]
    command(*words)

    assert (np.asarray(Image.open(tmp_path / "sheet.png")) == (255, 0, 0)).all(axis=2).sum() == 3 * 112**2
    assert "--overwrite" in command(*words, status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "baseline"),
    [
        (lambda root: write_shards(root, [12]), "webdataset"),
        (lambda root: write_folders(root, 12), "ImageFolder"),
        (lambda root: write_table(root, 12), "DataLoader"),
    ],
)
def test_bench_measures_both_loaders_and_each_stage(tmp_path, command, write, baseline):
    report = command("bench", write(tmp_path), "--workers", 0, 1, "--seconds", 0.05, "--batch-size", 4, "--json")

    assert [row["workers"] for row in report["sweep"] if row["images_per_cpu_s"] > 0] == [0, 1]
    assert (report["baseline"]["name"], report["recommended_workers"] in (0, 1)) == (baseline, True)
    assert [stage for stage, spent in report["microseconds_per_image"].items() if spent > 0] == [
        "reading",
        "decoding",
        "augmenting",
        "transfer",
    ]


def test_inspecting_a_config_applies_its_selection(tmp_path, command):
    shards = write_shards(tmp_path / "shards", [30], rich)
    section = {"train_dir": str(shards), "keep_classes": [0, 2], "train_filter": "score >= 5", "val_split": 0.2}
    config = write_files(tmp_path, {"run.yaml": yaml.safe_dump({"data": section})}) / "run.yaml"
    train, val = (command("inspect", config, "--split", split, "--json") for split in ("train", "val"))

    assert (train["samples"], val["samples"], set(train["class_counts"])) == (8, 2, {"0", "2"})
