"""Every sample is stored once under its key, on any number of ranks and across a kill."""

import csv
import json
import math
import shutil
import signal
import warnings

import numpy as np
import pyarrow.parquet
import pytest
import torch
import webdataset

from tests.helpers.making import CLASSES, key, npy, png, rich, write_files, write_folders, write_shards
from tests.helpers.processes import exit_codes
from tests.helpers.reading import BUCKETS, as_rank, global_batches, ids_of, module, number, train_loaders
from tests.helpers.training import trainer
from tests.helpers.writing import Predicting, assert_holds_latents_of, by_key, halved, predict
from wdsmodule import ConfigError, DataError, DataWarning, SampleWriter

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_output_trains_with_no_further_argument(tmp_path, ranks):
    data, out = write_folders(tmp_path / "data", 23), tmp_path / "out"
    predict(data, out, ranks=ranks)
    standard = list(webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=False))

    assert_holds_latents_of(out, data)
    assert module(out).classes == CLASSES
    assert len(standard) == 23
    assert {"latents.npy", "cls", "json"} <= standard[0].keys()


def test_every_kind_of_value_is_stored_as_it_is(tmp_path):
    def outputs(batch):
        own = list(map(number, batch["key"]))
        return {
            "latents": torch.tensor([[n + 1e-3, 3e38] for n in own]).bfloat16(),
            "tokens": [np.arange(n + 1) for n in own],
            "aesthetic": torch.tensor(own) / 4,
            "caption": [f'"new" {n}' for n in own],
        }

    predict(write_shards(tmp_path / "data", [5], rich), tmp_path / "out", outputs, target_type="t2i")
    options = {"target_type": "t2i", "image_key": "latents", "extras": ["tokens", "aesthetic", "caption"]}
    (batch,) = module(None, tmp_path / "out", **options).val_dataloader()
    expected = outputs(batch)

    assert batch["image"].equal(expected["latents"].float())
    assert [row.tolist() for row in batch["tokens"]] == [list(range(n + 1)) for n in range(5)]
    assert (batch["aesthetic"].tolist(), batch["caption"]) == (expected["aesthetic"].tolist(), expected["caption"])
    assert batch["target"] == [f"caption {n}" for n in range(5)]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (["a", "b"], {"target_type": "t2i"}),
        (["ant", "cat"], {"target_type": "multilabel", "classes": CLASSES}),
        ([0.5, 2], {"target_type": "value"}),
    ],
)
def test_every_kind_of_target_comes_along(tmp_path, target, options):
    data = write_shards(tmp_path / "data", [2], lambda n: {"png": png(n), "json": {"t": target}})
    predict(data, tmp_path / "out", target_key="t", **options)

    assert repr(by_key(tmp_path / "out", "target", **options)) == repr(
        by_key(data, "target", target_key="t", **options)
    )


def test_odd_and_repeated_keys_stay_as_they_are(tmp_path):
    names = ["a.b.png", "50% ré.png", "__x__/" + "long" * 40 + ".png", "a.b.png"]
    write_files(
        tmp_path, {**dict.fromkeys(names, png(0)), "t.csv": "file,label\n" + "".join(f"{n},0\n" for n in names)}
    )
    predict(tmp_path / "t.csv", tmp_path / "out")

    assert next(iter(module(None, tmp_path / "out").val_dataloader()))["key"] == names


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_table_has_file_and_class_names_in_the_datas_order(tmp_path, name, ranks):
    def outputs(batch):
        return {
            "prediction": torch.tensor([number(own) % 3 for own in batch["key"]]),
            "note": ["=1+1"] * len(batch["key"]),
        }

    photos = write_files(tmp_path / "photos", {f"{key(n)}.png": png(n) for n in range(9)})
    predict(photos, out := tmp_path / name, outputs, ranks, train=write_folders(tmp_path / "train", 6))
    read_back = {
        ".csv": lambda: list(csv.DictReader(out.read_text().splitlines())),
        ".jsonl": lambda: list(map(json.loads, out.read_text().splitlines())),
        ".parquet": lambda: pyarrow.parquet.read_table(out).to_pylist(),
    }
    rows = read_back[out.suffix]()

    assert [(row["key"], row["prediction_name"]) for row in rows] == [
        (f"{key(n)}.png", CLASSES[n % 3]) for n in range(9)
    ]
    assert rows[0]["note"] == ("'=1+1" if name.endswith("csv") else "=1+1")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f".{name}.made-from", name, "photos", "train"]


@pytest.mark.parametrize(
    ("outputs", "finding"),
    [
        (lambda batch: {"x": 1 / (torch.arange(6.0) - 4)[:, None]}, "NaN or infinity in 'x' for the sample 's00004'"),
        (lambda batch: {"x": [math.nan] * 6}, "NaN or infinity"),
        (lambda batch: {"x": torch.zeros(5)}, "5 rows in 'x' for 6 samples"),
        (lambda batch: {"a.b": torch.zeros(6)}, "cannot name a field"),
        (lambda batch: None, "returned nothing"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, outputs, finding):
    with pytest.raises(DataError, match=finding):
        predict(write_shards(tmp_path / "data", [6]), tmp_path / "out", outputs)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("torn", [False, True])
def test_a_killed_run_cannot_be_read_and_continues_on_any_ranks(tmp_path, ranks, torn):
    data, out = write_shards(tmp_path / "data", [40]), tmp_path / "out"
    assert exit_codes(lambda: predict(data, out, model=Predicting(halved, die_at=4))) == [-signal.SIGKILL]
    for part in out.glob(".*/*.part") if torn else ():
        part.write_bytes(part.read_bytes()[:-100] + b"x" * 700)
    with pytest.raises(ConfigError, match="unfinished output"):
        by_key(out)
    with pytest.raises(ConfigError, match="begun with other weights"):
        predict(data, out, model=Predicting(halved, weight=2.0))
    with pytest.raises(ConfigError, match="begun with other data or settings"):
        predict(data, out, image_size=12)
    model = predict(data, out, ranks=ranks)

    assert_holds_latents_of(out, data)
    assert ranks > 1 or len(model.predicted) <= 40 - (17 if torn else 22) + 2 * 6  # a stored batch is computed twice


def test_nothing_is_overwritten_unasked_and_nothing_of_the_users_ever(tmp_path):
    data, out = write_shards(tmp_path / "data", [7]), tmp_path / "out"
    predict(write_shards(tmp_path / "other", [3], first=50), out)
    with pytest.raises(ConfigError, match="overwrite=True"):
        predict(data, out)
    with pytest.raises(ConfigError, match="which SampleWriter did not write"):
        predict(data, data, overwrite=True)
    predict(data, out, overwrite=True)

    assert_holds_latents_of(out, data)


def test_a_limited_run_stays_unfinished(tmp_path):
    dm = module(predict_dir=write_shards(tmp_path / "data", [20]))
    with pytest.warns(DataWarning, match="stays unfinished"):
        trainer(callbacks=[SampleWriter(tmp_path / "out")], limit_predict_batches=1).predict(Predicting(halved), dm)

    assert not list((tmp_path / "out").glob("*.tar"))


def test_flipped_copies_are_stored_augmentations(tmp_path):
    data = write_shards(tmp_path / "data", [6])
    predict(data, tmp_path / "out", lambda batch: torch.stack([batch["image"], batch["image"].flip(-1)], dim=1))
    originals, loader = by_key(data), module(tmp_path / "out", stored_augmentations=True).train_dataloader()
    drawn = [pair for _ in range(4) for batch in loader for pair in zip(batch["key"], batch["image"], strict=True)]

    assert all(image.equal(originals[name]) or image.flip(-1).equal(originals[name]) for name, image in drawn)
    assert {image.equal(originals[name]) for name, image in drawn} == {True, False}


@pytest.mark.parametrize("joined", [False, True])
def test_latents_keep_their_buckets_and_geometry(tmp_path, joined):
    data, out = write_shards(tmp_path / "data", [49], rich), tmp_path / "out"
    predict(data, out, recipe=BUCKETS)
    path, options = (data, {"join": out, "image_key": "latents"}) if joined else (out, {})
    loaders = train_loaders(2, path, recipe="aspect_buckets", image_size=64, **options)
    steps = list(zip(*loaders, strict=True))
    validation = [as_rank(module(None, path, recipe=BUCKETS, **options), rank, 3).val_dataloader() for rank in range(3)]

    assert [len({batch["image"].shape for batch in step}) for step in steps] == [1] * 8
    assert sorted(ids_of(global_batches(validation))) == list(range(49))
    for name in ("original_size", "crop_top_left", "target_size"):
        torch.testing.assert_close(by_key(path, name, recipe=BUCKETS, **options), by_key(data, name, recipe=BUCKETS))


def test_arrays_of_a_rare_shape_are_validated_once_in_equal_steps(tmp_path):
    shards = write_shards(tmp_path, [11], lambda n: {"npy": npy(np.zeros((4, 2, 3 if n else 5))), "cls": 0})
    loaders = [as_rank(module(None, shards, recipe=BUCKETS), rank, 3).val_dataloader() for rank in range(3)]

    assert sorted(ids_of(global_batches(loaders))) == list(range(11))


def test_joined_latents_read_no_image_and_other_data_is_noticed(tmp_path):
    data, out = write_folders(tmp_path / "data", 6), tmp_path / "out"
    predict(data, out)
    expected = by_key(out)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        loader = module(None, data, join=out, image_key="latents").val_dataloader()
        by_key(shutil.copytree(data, tmp_path / "moved"), join=out, image_key="latents")
    images = sorted(data.rglob("*.png"))
    for path in images:
        path.unlink()
    (batch,) = loader
    for path in images:
        path.write_bytes(png(99))

    torch.testing.assert_close(dict(zip(batch["key"], batch["image"], strict=True)), expected)
    with pytest.raises(ConfigError, match=r"written from other data.*or from images that have changed"):
        by_key(data, join=out, image_key="latents")
    with pytest.raises(ConfigError, match="written from other data"):
        by_key(shutil.copytree(data, tmp_path / "same names"), join=out, image_key="latents")


def test_the_log_tells_of_the_data_to_predict_on_and_of_joined_arrays(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr("wdsmodule.lightning.image.rank_zero_info", lines.append)
    data, out = write_folders(tmp_path / "data", 6), tmp_path / "out"
    predict(data, out)
    module(data, join=out, image_key="latents").setup("fit")

    assert lines[0].startswith(f"wdsmodule predict: {data}\n  data    folder, 6 samples")
    assert "image from latents.npy in out, target from its folder\n  images  arrays as they are stored" in lines[1]
