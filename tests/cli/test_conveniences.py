"""What saves a newcomer a step: overlays, suggestions, original names and the line at setup."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml

import wdsmodule
from tests.helpers.making import npy, png, write_files, write_folders, write_shards
from tests.helpers.reading import as_rank
from wdsmodule import ConfigError, ImageDataModule
from wdsmodule.cli.main import main


def suggested(path):
    return yaml.safe_load(wdsmodule.inspect(path)["yaml"])["data"]["init_args"]


def test_overlays_change_the_base_config_in_order(tmp_path, capsys):
    base = {"class_path": "wdsmodule.GenericDataModule", "init_args": {"train_dir": str(write_folders(tmp_path, 9))}}
    files = {
        "base.yaml": yaml.safe_dump({"data": base}),
        "two.yaml": "data: {init_args: {keep_classes: [0, 1]}}",
        "one.yaml": "data: {keep_classes: [0]}",
        "trainer.yaml": "trainer: {max_epochs: 1}",
    }
    base, two, one, trainer = (write_files(tmp_path, files) / name for name in files)

    assert wdsmodule.inspect(base, two, trainer)["samples"] == 6
    assert main(["inspect", str(base), str(two), str(one)]) == 0
    assert "\nsamples: 3\n" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="put a pattern in quotes"):
        wdsmodule.inspect("a.tar", "b.tar")


def test_a_validation_folder_beside_the_training_folder_is_suggested(tmp_path):
    train = write_folders(tmp_path / "train", 3)
    assert "val_dir" not in suggested(train)
    valid = write_folders(tmp_path / "valid", 3)

    assert suggested(train)["val_dir"] == str(valid)


@pytest.mark.parametrize(("shape", "expected"), [((2, 4, 3, 3), True), ((4, 3, 3), None)])
def test_stored_augmentations_are_suggested_for_stacks_of_latents(tmp_path, shape, expected):
    shards = write_shards(tmp_path / "set", [3], lambda n: {"npy": npy(np.zeros(shape, np.float16)), "cls": n})

    assert suggested(shards).get("stored_augmentations") is expected


def test_the_spreadsheet_of_a_packed_folder_gives_the_original_names(tmp_path):
    folder = write_folders(tmp_path / "folder", 6)
    wdsmodule.pack(folder, tmp_path / "packed")
    wdsmodule.dump(tmp_path / "packed", tmp_path / "dumped")
    with open(tmp_path / "dumped/samples.csv", encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))

    assert len(rows) == 6
    for row in rows:
        assert (folder / row["original_name"]).read_bytes() == (tmp_path / "dumped" / row["file_name"]).read_bytes()


@pytest.mark.filterwarnings("ignore::wdsmodule.DataWarning")
def test_a_corrupt_image_leaves_the_comparison_in_place(tmp_path):
    folder = write_folders(tmp_path / "folder", 30)
    next(folder.rglob("*.png")).write_bytes(b"not an image")
    report = wdsmodule.bench(folder, workers=[0], seconds=0.05, batch_size=30)

    assert report["baseline"]["name"] == "ImageFolder"


def test_a_closed_pipe_is_no_error(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "wdsmodule", "inspect", write_folders(tmp_path / "folder", 3)]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120, check=False)
    os.close(writer)

    assert (ended.returncode, ended.stderr) == (0, b"")


def test_setup_logs_what_was_settled_for_each_split(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr("wdsmodule.lightning.image.rank_zero_info", lines.append)
    shards = write_shards(tmp_path / "set", [20])
    dm = as_rank(ImageDataModule(shards, shards, batch_size=8, num_workers=0, recipe="clip", allow="overlap"), 0, 2)

    dm.setup("fit")

    data = "  data    shards, 20 samples, 3 classes, image from png, target from cls"
    images = "  images  recipe clip, image crop 224, values -1.79 to 2.15"
    assert "\n".join(lines).splitlines() == [
        *(f"wdsmodule train: {shards}", data, images, "  batches batch 4 per rank, 2 steps, seed 0"),
        *(f"wdsmodule val: {shards}", data, images, "  batches batch 4 per rank, 3 steps"),
    ]


def test_the_line_at_setup_names_no_crop_for_arrays(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr("wdsmodule.lightning.image.rank_zero_info", lines.append)
    shards = write_shards(tmp_path / "set", [8], lambda n: {"npy": npy(np.zeros((4, 2, 2))), "cls": n % 2})
    ImageDataModule(shards, batch_size=8, num_workers=0).setup("fit")

    assert "image from npy, target from cls\n  images  arrays as they are stored\n" in lines[0]


def test_buckets_are_suggested_and_advised_for_latents_of_several_shapes(tmp_path):
    shards = write_shards(tmp_path / "set", [8], lambda n: {"npy": npy(np.zeros((4, 2, 2 + n % 2))), "cls": 0})
    with pytest.raises(ConfigError, match="set recipe='aspect_buckets'"):
        list(ImageDataModule(None, shards, batch_size=4, num_workers=0).val_dataloader())
    dm = ImageDataModule(**suggested(shards), batch_size=4, num_workers=0)

    assert sorted(images.shape[-1] for images, _ in dm.train_dataloader()) == [2, 3]


def test_another_array_is_offered_as_the_value_to_train_on(tmp_path):
    fields = {"latents.npy": npy(np.zeros((4, 2, 2))), "text.npy": npy(np.ones(3))}
    options = {"target_type": "value", "image_key": "latents", "batch_size": 2, "num_workers": 0}
    shards = write_shards(tmp_path / "set", [2], lambda n: fields)
    with pytest.raises(ConfigError, match=r"Set target_key to one of \['text.npy'\]"):
        ImageDataModule(shards, **options).setup("fit")
    ((_, targets),) = ImageDataModule(shards, target_key="text.npy", **options).train_dataloader()

    assert targets.shape == (2, 3)


def test_inspect_says_which_of_several_splits_it_examined(tmp_path):
    write_folders(tmp_path / "set/train", 6)
    write_folders(tmp_path / "set/val", 3)
    reports = [wdsmodule.inspect(tmp_path / "set", split=split) for split in ("train", "val")]

    assert [(report["split_examined"], report["samples"]) for report in reports] == [("train", 6), ("val", 3)]


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    write_files(tmp_path, {"café/0.png": png(0), "dog/1.png": png(1)})
    command = [sys.executable, "-m", "wdsmodule", "inspect", tmp_path]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"}, timeout=120)

    assert rb"caf\xe9 1" in printed
