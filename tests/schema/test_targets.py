"""Several labels, values, and draws among fields."""

from collections import Counter

import numpy as np
import pytest
import torch

from tests.helpers.making import CLASSES, npy, png, rich, write_files, write_shards
from tests.helpers.reading import global_batches, module, read, targets, train_loaders
from wdsmodule import ConfigError

MARKS = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def table(root, header, cells, name="data.csv"):
    rows = "".join(f"{n}.png\t{cell}\n" for n, cell in enumerate(cells))
    return write_files(root, {name: f"file\t{header}\n{rows}", **{f"{n}.png": png(n) for n in range(3)}}) / name


@pytest.mark.parametrize(
    ("header", "cells", "options", "classes"),
    [
        ("labels", ["ant cat", "", "bee"], {}, CLASSES),
        ("labels", ["red ant|wild cat", "", "small bee"], {}, ["red ant", "small bee", "wild cat"]),
        ("labels", ["['cat', 'ant']", "[]", "['bee']"], {}, CLASSES),
        ("labels", ["0, 2", "", "1"], {}, ["0", "1", "2"]),
        ("labels", ["[1, 0, 1]", "[0, 0, 0]", "[0, 1, 0]"], {}, ["0", "1", "2"]),
        ("z\ty\tx", ["1\t0\t1", "0\t0\t0", "False\tTrue\t0.0"], {"target_key": ["z", "y", "x"]}, ["z", "y", "x"]),
    ],
)
def test_several_labels_in_every_spelling(tmp_path, header, cells, options, classes):
    dm = module(None, table(tmp_path, header, cells), target_type="multilabel", **options)
    (batch,) = dm.val_dataloader()

    assert (batch["target"].dtype, batch["target"].tolist(), dm.classes) == (torch.float32, MARKS, classes)


def test_lists_in_json_and_a_label_that_is_no_class(tmp_path):
    lists = [["ant", "cat"], [], ["bee"], ["yak"]]
    shards = write_shards(tmp_path, [4], lambda n: {"png": png(n), "json": {"labels": lists[n]}})
    with pytest.raises(ConfigError, match=r"lacks: \['yak'\]"):
        targets(shards, "multilabel", classes=CLASSES, target_key="labels")

    assert targets(shards, "multilabel") == [[*row, 0] for row in MARKS] + [[0, 0, 0, 1]]


def test_values_are_numbers_columns_or_arrays(tmp_path):
    path = table(tmp_path, "score\tage", ["2.75\t1", "3,5\t2", "nan\t3"])
    shards = write_shards(
        tmp_path / "shards", [2], lambda n: {"png": png(n), "clip.npy": npy(np.full(2, n, np.float16))}
    )
    found, dm = read(path, "value")
    (batch,) = module(None, shards, target_type="value", target_key="clip").val_dataloader()

    assert ([value for value, _ in found], len(dm.bad_samples), dm.num_classes) == ([2.75, 3.5], 1, None)
    assert targets(path, "value", target_key=["age", "score"]) == [[1, 2.75], [2, 3.5]]
    assert batch["target"].equal(torch.tensor([[0, 0], [1, 1]], dtype=torch.float16))


def test_dropout_gives_zeros_and_ragged_values_are_refused(tmp_path):
    shards = write_shards(tmp_path, [6], lambda n: {"png": png(n), "json": {"same": [1, 2], "ragged": [1] * n}})
    (batch,) = module(shards, target_type="value", target_key="same", target_dropout=0.5).train_dataloader()

    assert batch["target"].tolist() == [[0, 0] if dropped else [1, 2] for dropped in batch["dropped"]]
    with pytest.raises(ConfigError, match="Pad them in a collate_fn"):
        targets(shards, "value", target_key="ragged")


def two_of_each(n):
    arrays = {"moments.npy": npy(np.zeros(1)), "moments_flip.npy": npy(np.ones(1))}
    return {**arrays, "txt": "short", "json": {"long": "long"} if n else {}}


def test_training_draws_among_fields_by_their_weights_and_evaluation_takes_the_first(tmp_path):
    shards = write_shards(tmp_path, [600], two_of_each)
    options = {"image_key": {"moments": 1, "moments_flip": 1}, "target_key": {"txt": 1, "json:long": 3}}
    dm = module(shards, shards, target_type="t2i", batch_size=600, **options)
    (batch,), (first,) = dm.train_dataloader(), dm.val_dataloader()
    counts = Counter(zip(batch["image"][:, 0].tolist(), batch["target"], strict=True))

    assert counts == pytest.approx({(0, "short"): 75, (1, "short"): 75, (0, "long"): 225, (1, "long"): 225}, abs=35)
    assert (first["image"].sum(), set(first["target"]), dm.bad_samples) == (0, {"short"}, [])


def test_a_draw_leaves_the_pixels_as_they_were_and_a_misspelt_key_is_refused(tmp_path):
    shards = write_shards(tmp_path, [12], rich)
    plain, drawing = (train_loaders(1, shards, target_type="t2i", target_key=k) for k in ("txt", {"txt": 1, "cls": 1}))

    assert global_batches(plain) == global_batches(drawing)
    with pytest.raises(ConfigError, match="has no 'txtt'"):
        module(shards, target_type="t2i", target_key={"txt": 1, "txtt": 1}).setup("fit")
