"""Validation stays apart from training, or the user is told."""

import csv
import os
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
from torchvision.datasets import ImageFolder

from tests.helpers.making import Pictures, key, png, write_files, write_folders, write_parquet, write_shards
from tests.helpers.reading import module, numbers
from tests.helpers.training import Recorder, trainer
from wdsmodule import ConfigError, SampleWriter, inspect

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")


def patients(root, count=60):
    """Patient `p` has 1 to 4 scans, and every fifth patient is ill."""
    of_scan = [patient for patient in range(count) for _ in range(1 + patient % 4)]
    rows = [
        {
            "file": f"{key(n)}.png",
            "label": int(patient % 5 == 0),
            "patient": f"p{patient}",
            "half": ["first", "second"][n % 2],
        }
        for n, patient in enumerate(of_scan)
    ]
    write_files(root, {row["file"]: png(n) for n, row in enumerate(rows)})
    pd.DataFrame(rows).to_csv(root / "rows.csv", index=False)
    return root / "rows.csv", rows


def linked(source, place, link):
    """Link to the first file of each folder."""
    for path in {path.parent: path for path in sorted(source.rglob("*.*"), reverse=True)}.values():
        (place / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        link(place / path.relative_to(source), path)
    return place


def overlaps(root):
    table, _ = patients(root / "table", 4)
    shards = write_shards(root / "shards", [4, 4, 4])
    lone = write_folders(root / "lone/train", 6).parent
    above = write_folders(root / "above/train", 6).parent
    write_folders(above / "val", 3, first=6)
    listing = "".join(f"{path.relative_to(above)},{path.parent.name}\n" for path in sorted(above.rglob("*.png")))
    write_files(above, {"metadata.csv": f"file_name,label\n{listing}"})
    (root / "link").symlink_to(shards)
    pictures, parquet = Pictures(9), write_parquet(root / "hub", [6], name="train-{}.parquet")
    subsets = [torch.utils.data.Subset(pictures, ids) for ids in (range(6), range(4, 9))]
    filters = {"train_filter": "patient != p0", "val_filter": "patient != p1"}
    return {
        "one table": (table, table, {}, "10 of the 10 .*its own rows"),
        "filters": (table, table, filters, "7 of the 8 .*no sample meets both"),
        "a lone train folder": (lone, lone, {}, "6 of the 6 .*val_split"),
        "a lone train split": (parquet, parquet, {}, "6 of the 6 .*val_split"),
        "a table above a folder": (above / "metadata.csv", above / "val", {}, "3 of the 3"),
        "a frame": (table, pd.read_csv(table)[3:5], {"image_root": table.parent}, "2 of the 2"),
        "a linked shard": (shards / "shard-00[01].tar", root / "link/shard-00[12].tar", {}, "4 of the 8"),
        "a stream": (shards / "shard-00[01].tar", shards / "shard-00[12].tar", {"streaming": True}, "4 of the 8"),
        "symbolic links": (lone / "train", linked(lone / "train", root / "soft", Path.symlink_to), {}, "3 of the 3"),
        "hard links": (lone / "train", linked(lone / "train", root / "hard", Path.hardlink_to), {}, "3 of the 3"),
        "training's links": (root / "soft", lone / "train", {}, "3 of the 6"),
        "a link to a shard": (shards, linked(shards, root / "one shard", Path.symlink_to), {}, "4 of the 4"),
        "two ImageFolders": (ImageFolder(lone / "train"), ImageFolder(root / "soft"), {}, "3 of the 3"),
        "concatenated subsets": (subsets[0] + subsets[0], subsets[1], {"num_classes": 3}, "2 of the 5"),
        "subsets": (*subsets, {"num_classes": 3}, "2 of the 5"),
    }


@pytest.mark.parametrize(
    "case",
    [
        *("one table", "filters", "a lone train folder", "a lone train split"),
        *("a table above a folder", "a frame", "a linked shard", "a stream", "subsets"),
        *("symbolic links", "hard links", "training's links", "a link to a shard", "two ImageFolders"),
        "concatenated subsets",
    ],
)
def test_validation_that_holds_training_samples_is_refused_with_their_count(tmp_path, case, monkeypatch):
    monkeypatch.setattr("wdsmodule.storage.cache._WORTH_CACHING_VALUES", 1)
    train, val, options, finding = overlaps(tmp_path)[case]
    for _ in ("cold", "warm"):
        with pytest.raises(ConfigError, match=finding):
            module(train, val, batch_size=2, allow=[], **options).setup("fit")

    module(train, val, batch_size=2, allow="overlap", **options).setup("fit")


def test_a_file_that_is_replaced_by_a_link_is_noticed_in_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsmodule.storage.cache._WORTH_CACHING_VALUES", 1)
    train, val = write_folders(tmp_path / "a", 6), write_folders(tmp_path / "b", 3)
    module(train, val).setup("fit")
    (val / "ant/s00000.png").unlink()
    (val / "ant/s00000.png").symlink_to(train / "ant/s00000.png")
    os.utime(val / "ant", ns=(1, 1))  # within one tick of its clock, the folder's time may not have moved

    with pytest.raises(ConfigError, match="1 of the 3 val samples"):
        module(train, val).setup("fit")


def test_val_split_is_refused_where_two_tables_name_one_file_until_split_by_keeps_it_whole(tmp_path):
    table, rows = patients(tmp_path, 16)
    pd.DataFrame(rows[20:]).to_csv(hard := tmp_path / "hard.csv", index=False)
    with pytest.raises(ConfigError, match=r"more than once.*split_by='file'"):
        module([table, hard], val_split=0.25).setup("fit")

    dm = module([table, hard], val_split=0.25, split_by="file", ddp_equalize="pad")
    trained, validated = set(numbers(dm.train_dataloader())), set(numbers(dm.val_dataloader()))
    assert (trained & validated, trained | validated) == (set(), set(range(40)))


def test_a_set_may_hold_training_samples_if_its_name_says_so(tmp_path):
    train, val = write_shards(tmp_path / "a", [6]), write_shards(tmp_path / "b", [3], first=6)
    with pytest.raises(ConfigError, match="6 of the 6 val samples"):
        module(train, {"first": val, "second": train}).setup("fit")

    assert numbers(module(train, {"val": val, "train_set": train}).val_dataloader()["train_set"]) == list(range(6))


def test_a_test_set_is_checked_against_what_is_left_to_train_on(tmp_path):
    shards = write_shards(tmp_path, [12])

    with pytest.raises(ConfigError, match="9 of the 12 test samples"):
        module(shards, test_dir=shards, val_split=0.25).setup("test")


def test_verifying_lists_images_that_two_splits_hold(tmp_path):
    files = {"train/ant/a.png": png(0), "train/bee/b.png": png(1), "val/ant/c.png": png(2), "val/bee/d.png": png(0)}
    config = write_files(
        tmp_path, {"c.yaml": f"data: {{train_dir: {tmp_path}/set/train, val_dir: {tmp_path}/set/val, batch_size: 2}}"}
    )

    for path in (write_files(tmp_path / "set", files), config / "c.yaml"):
        assert inspect(path, verify=True)["identical_images"] == ["val 'bee/d.png' is train 'ant/a.png'"]


def test_a_split_of_the_exact_name_is_taken_alone_and_a_path_names_another(tmp_path):
    for first, name in enumerate(["train", "train_small", "train_val", "validation", "validation_ood"]):
        write_parquet(tmp_path / "data", [3], first=3 * first, name=name + "-{:05d}-of-00001.parquet")
    dm = module(tmp_path, {"own": tmp_path, "ood": tmp_path / "data/validation_ood-*"}, batch_size=3)

    assert sorted(numbers(dm.train_dataloader())) == [0, 1, 2]
    assert {name: numbers(own) for name, own in dm.val_dataloader().items()} == {
        "own": [9, 10, 11],
        "ood": [12, 13, 14],
    }


@pytest.mark.parametrize("split_by", ["patient", None])
def test_folds_cover_the_data_once_with_whole_groups_and_even_classes(tmp_path, split_by):
    table, rows = patients(tmp_path)
    held = []
    for fold in range(5):
        dm = module(table, batch_size=1, val_batch_size=64, val_split=0.2, split_by=split_by, fold=fold)
        held.append(numbers(dm.val_dataloader()))
        assert sorted([*numbers(dm.train_dataloader()), *held[-1]]) == list(range(150))
    ill = [sum(rows[n]["label"] for n in own) for own in held]
    folds_of_patient = Counter(patient for own in held for patient in {rows[n]["patient"] for n in own})

    assert sorted(n for own in held for n in own) == list(range(150))
    assert (list(map(len, held)), ill) == ([30] * 5, [6] * 5)
    assert (set(folds_of_patient.values()) == {1}) == bool(split_by)


def test_groups_stay_whole_across_sources_and_without_a_fold(tmp_path):
    def scan(n):
        return {"png": png(n), "cls": n % 2, "json": {"patient": n % 10 if n < 20 else float(n % 10)}}

    sources = [write_shards(tmp_path / "a", [20], scan), write_shards(tmp_path / "b", [20], scan, first=20)]
    held = [
        numbers(
            module(sources, train_weights=[1, 1], val_split=0.4, split_by="patient", split_seed=seed).val_dataloader()
        )
        for seed in (0, 1)
    ]

    assert sorted(Counter(n % 10 for n in held[0]).values()) == [4] * 4
    assert held[0] != held[1]


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"fold": 0}, "fold needs val_split"),
        ({"fold": 5, "val_split": 0.2}, "the folds 0 to 4"),
        ({"fold": 0, "val_split": 0.3}, "no whole number of folds"),
        ({"split_by": "person", "val_split": 0.2}, "Set split_by to one of .*json:patient"),
        ({"split_by": "label", "val_split": 0.2, "fold": 0}, "2 groups, too few to fill 5 parts"),
    ],
)
def test_folds_that_cannot_be_had_are_refused(tmp_path, options, finding):
    with pytest.raises(ConfigError, match=finding):
        module(patients(tmp_path, 10)[0], **options).setup("fit")


class Predicting(Recorder):
    def predict_step(self, batch):
        return {"prediction": batch["target"]}


@pytest.mark.parametrize("way", ["held out", "validation loader", "predict_filter"])
def test_out_of_fold_predictions_are_of_the_held_out_samples(tmp_path, way):
    table, rows = patients(tmp_path / "data", 10)
    dm = module(table, val_split=0.25, split_by="patient", fold=1)
    expected = numbers(dm.val_dataloader())
    if way == "predict_filter":
        dm, expected = module(predict_dir=table, predict_filter="half == second"), list(range(1, len(rows), 2))
    data = {"dataloaders": dm.val_dataloader()} if way == "validation loader" else {"datamodule": dm}
    trainer(callbacks=[SampleWriter(tmp_path / "out.csv")]).predict(Predicting(tmp_path), **data)
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))

    assert [(row["key"], int(row["prediction"])) for row in written] == [
        (rows[n]["file"], rows[n]["label"]) for n in expected
    ]


def test_a_checkpoint_is_not_evaluated_or_resumed_on_its_training_samples_in_silence(tmp_path):
    def data(**options):
        return module(tmp_path / "shards", **{"val_split": 0.25, "fold": 0, **options})

    write_shards(tmp_path / "shards", [24])
    (first := trainer()).fit(Recorder(tmp_path), data())
    first.save_checkpoint(checkpoint := tmp_path / "end.ckpt")
    trainer().validate(Recorder(tmp_path), data(), ckpt_path=checkpoint, verbose=False)

    with pytest.raises(ConfigError, match=r"holds out other samples than it did.*fold=0"):
        trainer().predict(Predicting(tmp_path), data(fold=1), ckpt_path=checkpoint)
    write_shards(tmp_path / "shards", [24, 6])
    with pytest.raises(ConfigError, match="the data has changed"):
        trainer(max_epochs=2).fit(Recorder(tmp_path), data(), ckpt_path=checkpoint)


def test_held_out_samples_may_have_the_labels_that_training_ignores(tmp_path):
    dm = module(write_folders(tmp_path, 30), val_split=0.2, target_type={"train": "none", "val": "c2i"})
    (batch,) = dm.val_dataloader()

    assert batch["target"].tolist() == [n % 3 for n in numbers([batch])]
    assert sorted(numbers([batch, *dm.train_dataloader()])) == list(range(30))


def test_a_filter_for_validation_alone_leaves_the_test_set_whole(tmp_path):
    val, test = write_shards(tmp_path / "a", [6]), write_shards(tmp_path / "b", [6], first=6)
    dm = module(None, val, test_dir=test, val_filter={"val": "cls == 0"})

    assert numbers(dm.val_dataloader()) == [0, 3]
    assert numbers(dm.test_dataloader()) == list(range(6, 12))


@pytest.mark.parametrize("fold", [None, 1])
def test_a_folder_that_is_listed_twice_is_validated_once_and_apart(tmp_path, fold):
    dm = module([write_folders(tmp_path, 24)] * 2, val_split=0.25, fold=fold)
    validated = numbers(dm.val_dataloader())

    assert sorted([*validated, *validated, *numbers(dm.train_dataloader())]) == sorted([*range(24)] * 2)


def test_a_group_is_the_same_as_a_whole_number_and_as_a_decimal(tmp_path):
    write_files(tmp_path, {f"{key(n)}.png": png(n) for n in range(40)})
    for name, first, ending in [("a.csv", 0, ""), ("b.csv", 20, ".0")]:
        rows = "".join(f"{key(first + n)}.png,0,{n}{ending}\n" for n in range(20))
        write_files(tmp_path, {name: "file,label,patient\n" + rows})
    dm = module([tmp_path / "a.csv", tmp_path / "b.csv"], val_split=0.25, split_by="patient")

    assert set(Counter(n % 20 for n in numbers(dm.val_dataloader())).values()) == {2}


def test_a_filter_that_out_of_fold_predictions_would_ignore_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Unset predict_filter"):
        module(write_shards(tmp_path, [12]), val_split=0.25, predict_filter="cls == 0").predict_dataloader()


def test_labels_that_only_validation_has_are_not_renumbered_in_silence(tmp_path):
    train, val = write_folders(tmp_path / "a", 6), write_folders(tmp_path / "b", 2, first=7)
    options = {"target_type": {"train": "none", "val": "c2i"}}
    with pytest.raises(ConfigError, match="but train_dir has 3"):
        module(train, val, **options).val_dataloader()
    (batch,) = module(train, val, **options, classes=["ant", "bee", "cat"]).val_dataloader()

    assert batch["target"].tolist() == [1, 2]


def test_a_test_table_is_not_predicted_from_trainings_files_in_silence(tmp_path):
    write_files(tmp_path, {f"{folder}/{n}.png": png(n) for folder in ("train", "test") for n in range(2)})
    write_files(tmp_path, {"train.csv": "file,label\n0.png,0\n1.png,1\n", "new.csv": "file\n0.png\n"})

    def predicting(root):
        return module(tmp_path / "train.csv", predict_dir=tmp_path / "new.csv", image_root=root).predict_dataloader()

    with pytest.raises(ConfigError, match="names 1 of training's files"):
        predicting(tmp_path / "train")
    assert len(predicting({"train": tmp_path / "train", "predict": tmp_path / "test"})) == 1
