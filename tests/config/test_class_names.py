"""`classes` takes a class list as people hold it, or says what is wrong with it."""

import enum
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from tests.helpers.making import png, write_files, write_folders, write_shards
from tests.helpers.reading import module, targets
from wdsmodule import ConfigError

NAMES = ["bee", "cat", "ant"]
BY_LABEL = {"2": "ant", "0": "bee", "1": "cat"}
BY_NAME = {"ant": 2, "bee": 0, "cat": 1}
OBJECTS = {
    "names to labels": BY_NAME,
    "labels to names": {int(label): name for label, name in BY_LABEL.items()},
    "names to descriptions": {"bee": "It stings", "cat": "It purrs", "ant": "It works"},
    "keys": dict.fromkeys(NAMES).keys(),
    "array": np.array(NAMES),
    "series": pd.Series(NAMES),
    "enum": enum.IntEnum("Animal", BY_NAME),
}
FILES = {
    "list.json": json.dumps(NAMES, indent=0),
    "labels.json": json.dumps(BY_NAME),
    "config.json": json.dumps({"hidden_size": 8, "id2label": BY_LABEL, "label2id": BY_NAME}),
    "class_index.json": json.dumps({label: [name, "a word"] for label, name in BY_LABEL.items()}),
    "coco.json": json.dumps({"categories": [{"id": label, "name": name} for name, label in BY_NAME.items()]}),
    "printed.txt": "{0: 'bee',\n 1: 'cat',\n 2: 'ant'}",
    "yolo.yaml": "nc: 3\nnames:\n  0: bee\n  1: cat\n  2: ant\n",
    "list.yaml": "- bee\n- cat\n- ant\n",
    "numbered.txt": "2 ant\n0 bee\n1 cat\n",
    "colons.txt": "0: bee\n1: cat\n2: ant\n",
    "numbers last.txt": "ant 2\nbee 0\ncat 1\n",
    "one line.txt": "bee, cat, ant\n",
    "table.csv": "class_id,name\r\n2,ant\r\n0,bee\r\n1,cat\r\n",
    "column.csv": "label\nbee\ncat\nant\n",
}


@pytest.mark.parametrize("form", [*OBJECTS, *FILES])
def test_each_class_gets_the_label_that_the_list_gives_it(tmp_path, form):
    classes = OBJECTS[form] if form in OBJECTS else write_files(tmp_path, {form: FILES[form]}) / form

    assert targets(write_folders(tmp_path / "set", 3), classes=classes) == [2, 0, 1]
    assert module(classes=classes).classes == NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n01440764 tench, Tinca tinca\nn01443537 goldfish", ["n01440764", "n01443537"]),
        ("tench, Tinca tinca\ngoldfish, Carassius", ["tench, Tinca tinca", "goldfish, Carassius"]),
        ("grade 0\ngrade 1\ngrade 2", ["grade 0", "grade 1", "grade 2"]),
        ("Boeing 737\nAirbus 320", ["Boeing 737", "Airbus 320"]),
        ("001.Albatross\n002.Auklet", ["001.Albatross", "002.Auklet"]),
        ("[background]\nroad", ["[background]", "road"]),
        ("1\n0", ["1", "0"]),
        ("1 ant\n2 bee", ["unused-0", "ant", "bee"]),
    ],
)
def test_numbers_and_commas_that_belong_to_names_stay(tmp_path, text, names):
    assert module(classes=write_files(tmp_path, {"names.txt": text}) / "names.txt").classes == names


@pytest.mark.parametrize(
    ("classes", "finding"),
    [
        ({"ant", "bee"}, "is a set, whose order differs"),
        ({"ant": 0, "bee": 0}, "several classes the labels"),
        ({"ant": 5000, "bee": 4000}, "which are no labels"),
        ({"ant": -1, "bee": 0}, "which are no labels"),
        ({1: 0, 0: 1}, "maps numbers to numbers"),
        ({"ant": [255, 0, 0]}, "labels on neither side"),
        ([("ant", 0)], "where a name should be"),
        ([], "is empty"),
        (b"[\n'ant',\n'bee'", "no valid JSON"),
        (pickle.dumps(NAMES), "a pickle is never loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_class_list_is_refused_as_such(tmp_path, classes, finding):
    if isinstance(classes, bytes):
        classes = write_files(tmp_path, {"names.txt": classes}) / "names.txt"

    with pytest.raises(ConfigError, match=finding):
        module(classes=classes)


def test_a_name_may_repeat_where_labels_are_numbers(tmp_path):
    classes = ["crane", "bee", "crane"]
    shards = write_shards(tmp_path / "shards", [3])

    assert targets(shards, classes=classes) == [0, 1, 2]
    assert targets(shards, classes=classes, keep_classes=["crane"]) == [0, 2]
    with pytest.raises(ConfigError, match=r"labelled by names, but the class list repeats \['crane'\]"):
        targets(write_files(tmp_path / "folders", {"crane/0.png": png(0), "bee/0.png": png(1)}), classes=classes)


def test_labels_from_0_are_refused_under_a_mapping_from_1(tmp_path):
    with pytest.raises(ConfigError, match=r"has the labels \['0'\], which the 4 classes lack"):
        targets(write_shards(tmp_path, [6]), classes={"ant": 1, "bee": 2, "cat": 3})


@pytest.mark.parametrize("first", [7_000_000, 4_000_000_000])
def test_labels_that_are_ids_are_refused_until_classes_lists_them(tmp_path, first):
    write_shards(tmp_path, [3], lambda n: {"png": png(n), "cls": first + 2 - n})
    with pytest.raises(ConfigError, match="If they are ids, list them in classes"):
        targets(tmp_path)

    assert targets(tmp_path, classes=[first, first + 1, first + 2]) == [2, 1, 0]


@pytest.mark.parametrize(
    "options", [{"allow": "odd_labels"}, {"target_type": "multilabel"}, {"num_classes": 10**9 + 1}]
)
def test_a_billion_classes_are_over_the_limit(tmp_path, options):
    write_shards(tmp_path, [2], lambda n: {"png": png(n), "cls": n * 10**9})

    with pytest.raises(ConfigError, match=r"1,000,000,001 classes.*limits.max_classes"):
        module(tmp_path, batch_size=1, **options).setup("fit")


def test_numbers_beside_folders_named_by_numbers_are_refused_until_classes_gives_the_order(tmp_path):
    train = write_files(tmp_path / "train", {f"{n}/0.png": png(n) for n in range(12)})
    val = write_shards(tmp_path / "val", [2], lambda n: {"png": png(n), "cls": 10 + n})
    with pytest.raises(ConfigError, match="a number may be a class's name or its label"):
        targets(val, train=train)

    (batch,) = module(train, val, classes=range(12), batch_size=12).train_dataloader()
    assert [int(key.partition("/")[0]) for key in batch["key"]] == batch["target"].tolist()
    assert targets(val, train=train, classes=range(12)) == [10, 11]
