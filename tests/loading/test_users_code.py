"""`sample_transform` and `collate_fn`."""

import random
from collections import UserDict
from itertools import chain

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.helpers.making import npy, rich, write_shards
from tests.helpers.reading import logs, module, number, only_batch, train_loaders
from wdsmodule import ConfigError


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [12], lambda n: {**rich(n), "t5.npy": npy(np.ones((n + 1, 2), np.float32))})


@pytest.mark.parametrize("recipe", ["trivial_augment", "deit", "adm"])
@pytest.mark.parametrize("output", ["dict", "tuple"])
def test_a_transform_that_changes_nothing_changes_nothing(shards, recipe, output):
    options = {"recipe": recipe, "output": output, "random_erasing_p": 0.5}
    plain, through = (module(shards, **options, sample_transform=own).train_dataloader() for own in (None, dict))
    for expected, found in zip(plain, through, strict=True):
        if output == "dict":
            assert found.pop("key") == expected.pop("key")
        torch.testing.assert_close(found, expected)


def prefixed(sample):
    return {**sample, "target": f"a photo, {sample['target']}", "noise": torch.rand(()) + random.random()}


def lengths(texts):
    return [[len(text)] for text in texts]


def test_it_runs_before_dropout_and_tokenising_and_is_seeded(shards):
    options = {"target_type": "t2i", "target_dropout": 0.5, "tokenizer": lengths}

    def batches(ranks, workers):
        loaders = train_loaders(ranks, shards, sample_transform=prefixed, num_workers=workers, **options)
        rows = (
            zip(b["key"], b["caption"], b["target"].tolist(), b["noise"].tolist(), b["dropped"].tolist(), strict=True)
            for own in loaders
            for b in own
        )
        return sorted(chain.from_iterable(rows))

    rows = batches(1, 0)

    assert rows == batches(2, 2)
    assert len({noise for _, _, _, noise, _ in rows}) == 12
    for name, caption, tokens, _, dropped in rows:
        assert (caption, tokens) == ("" if dropped else f"a photo, caption {number(name)}", [len(caption)])


def padded(samples):
    rows = [sample["t5"] for sample in samples]
    mask = pad_sequence([torch.ones(len(row), dtype=torch.bool) for row in rows], batch_first=True)
    return (
        torch.stack([sample["image"] for sample in samples]),
        pad_sequence(rows, batch_first=True),
        mask,
        torch.rand(()),
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collate_function_makes_the_whole_batch_and_is_seeded(shards, workers):
    dm = module(shards, shards, extras=["t5"], collate_fn=padded, num_workers=workers, output="tuple")
    images, embeddings, mask, _ = next(iter(dm.val_dataloader()))
    draws = [
        [float(batch[3]) for batch in own.train_dataloader()]
        for own in (dm, module(shards, extras=["t5"], collate_fn=padded))
    ]

    assert (images.shape, embeddings.shape, mask.sum(1).tolist()) == ((6, 3, 8, 8), (6, 6, 2), [1, 2, 3, 4, 5, 6])
    assert draws[0] == draws[1] != draws[0][::-1]
    assert dm.val_ds[2]["t5"].shape == (3, 2)
    assert next(iter(dm.val_dataloader().to("meta")))[1].is_meta


def test_mistakes_in_a_transform_are_named(shards):
    with pytest.raises(ConfigError, match="returned a NoneType"):
        list(module(shards, sample_transform=lambda sample: None).train_dataloader())
    with pytest.raises(ConfigError, match=r"'rows' cannot be stacked.*collate_fn"):
        list(module(shards, extras=["t5"], sample_transform=lambda own: {**own, "rows": own["t5"]}).train_dataloader())


class Encoding(UserDict):
    """As a BatchEncoding is."""


def as_encoding(samples):
    batch = Encoding(image=torch.stack([sample["image"] for sample in samples]))
    batch.rows = len(samples)
    return batch


@pytest.mark.parametrize("workers", [0, 1])
def test_what_collate_fn_returns_keeps_its_type(tmp_path, workers):
    dm = module(None, write_shards(tmp_path, [3]), collate_fn=as_encoding, num_workers=workers)
    batch = only_batch(dm.val_dataloader())

    assert (type(batch), batch.rows, len(batch["image"])) == (Encoding, 3, 3)


def test_a_key_that_only_some_samples_get_is_listed_and_logged(tmp_path):
    def flagged(sample):
        return {**sample, "flag": 7} if sample["target"] == 1 else sample

    with logs("Only some samples have 'flag'"):
        batch = only_batch(module(None, write_shards(tmp_path, [3]), sample_transform=flagged).val_dataloader())

    assert batch["flag"] == [None, 7, None]


def test_renamed_keys_arrive_in_a_dict_and_are_refused_for_a_tuple(tmp_path):
    def renamed(sample):
        return {"pixel_values": sample["image"], "labels": sample["target"]}

    shards = write_shards(tmp_path, [3])
    batch = only_batch(module(None, shards, sample_transform=renamed).val_dataloader())
    with pytest.raises(ConfigError, match=r"output='tuple' needs \['image', 'target'\]"):
        list(module(None, shards, sample_transform=renamed, output="tuple").val_dataloader())

    assert (list(batch), batch["labels"].tolist()) == (["pixel_values", "labels"], [0, 1, 2])
