"""Layouts as people publish them. They are found through WDSMODULE_TEST_DATA, and skipped without it."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers.reading import colours
from wdsmodule import DataError, GenericDataModule

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
CASES = sorted(Path(os.environ.get("WDSMODULE_TEST_DATA", os.devnull)).glob("published/*/expected.json"))
TARGET_TYPES = {"class": "c2i", "caption": "t2i", "none": "none"}


def rows_of(dm):
    batches = list(dm.val_dataloader())
    return [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]


def check_row(row, sample):
    assert (row["target"] if isinstance(row["target"], str) else row["target"].tolist()) == sample["target"]
    if "rgb" in sample:
        assert colours(row["image"][None])[0] == pytest.approx(sample["rgb"], abs=4)
    if "array" in sample:
        assert [list(row["image"].shape), row["image"].unique().item()] == sample["array"]
    if "mask" in sample:
        assert row["mask"][len(row["mask"]) // 2, [0, -1]].tolist() == sample["mask"]


def has_words(message, words):
    return words is not None and all(word.lower() in str(message).lower() for word in words)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.parent.name)
def test_a_published_layout_gives_what_it_expects(case, monkeypatch):
    expected = json.loads(case.read_text())
    monkeypatch.chdir(case.parent)
    arguments = {"target_type": TARGET_TYPES[expected["target"]], **expected["arguments"]}
    arguments["allow"] = ["overlap"] * (case.parent.name == "parquet_hive_label")  # it names one set twice
    dm = GenericDataModule(image_size=16, batch_size=1, val_batch_size=4, output="dict", num_workers=0, **arguments)
    try:
        dm.setup()
        rows = rows_of(dm)
    except DataError as error:
        assert any(has_words(error, expected.get(name)) for name in ("error", "or_error", "or_warning")), error
        return

    assert "error" not in expected
    for row, sample in zip(rows, expected["samples"], strict=True):
        check_row(row, sample)
    assert len(dm.bad_samples) == expected.get("skipped", 0)
    for name in expected.keys() & {"classes", "num_classes"}:
        assert getattr(dm, name) == expected[name]
    if "train_samples" in expected:
        assert len(dm.train_ds) == expected["train_samples"]
