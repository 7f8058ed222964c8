"""Arrays get no augmentation, and an extra has one type in all batches."""

import numpy as np
import pytest
import torch

from tests.helpers.making import labelled, npy, png, write_files, write_shards
from tests.helpers.reading import logs, module, numbers


def latent(number):
    return {"npy": npy(np.arange(4.0)), "cls": number % 3, "txt": "a|b|c|d"}


@pytest.mark.parametrize("recipe", ["torchvision_v2", "deit"])
def test_arrays_are_not_repeated(tmp_path, recipe):
    loader = module(write_shards(tmp_path, [24], latent), recipe=recipe).train_dataloader()

    assert sorted(numbers(loader)) == list(range(24))


def test_an_epoch_that_began_with_repeated_arrays_is_finished_so(tmp_path):
    shards = write_shards(tmp_path, [24], latent)
    next(iter(first := module(shards, recipe="torchvision_v2").train_dataloader()))
    state = first.state_dict()
    state["order"]["repeats"] = 4  # as release 0.1 wrote it
    (resumed := module(shards, recipe="torchvision_v2").train_dataloader()).load_state_dict(state)

    assert len(set(numbers(resumed))) == 5
    assert sorted(numbers(resumed)) == list(range(24))


def test_every_caption_meets_every_stored_augmentation(tmp_path):
    options = {"target_type": "t2i", "caption_separator": "|", "stored_augmentations": True, "batch_size": 400}
    (batch,) = module(write_shards(tmp_path, [400], latent), **options).train_dataloader()

    assert len(set(zip(batch["image"].tolist(), batch["target"], strict=True))) == 16


def test_a_pattern_finds_arrays_that_lie_beside_images(tmp_path):
    write_files(tmp_path, {f"{n}.{end}": data for n in range(3) for end, data in [("png", png(n)), ("npy", npy([n]))]})
    (batch,) = module(None, tmp_path / "*.npy", target_type="none").val_dataloader()

    assert batch["image"].tolist() == [[0], [1], [2]]


def scored(odd_one):
    return lambda n: {**labelled(n), "json": {"score": odd_one if n == 101 else n, "count": n}}


@pytest.mark.parametrize(("odd_one", "kind"), [(2.5, torch.float32), (7, torch.int64), ("unknown", None)])
def test_an_extra_has_one_type_in_every_batch(tmp_path, odd_one, kind):
    shards = write_shards(tmp_path, [204], scored(odd_one))
    dm = module(shards, shards, extras=["score", "count"])
    batches = [*dm.val_dataloader(), *dm.train_dataloader()]

    assert {getattr(batch["score"], "dtype", None) for batch in batches} == {kind}
    assert {batch["count"].dtype for batch in batches} == {torch.int64}
    assert batches[101 // 6]["score"][101 % 6] == odd_one


def test_a_remote_value_that_does_not_fit_the_type_is_kept_and_logged(tmp_path, server):
    write_shards(tmp_path / "set", [60, 60], scored(2.5), manifest=True)
    loader = module(None, f"{server.url}/set", extras=["score"]).val_dataloader()

    with logs("'score' is int64"):
        assert 2.5 in [score for batch in loader for score in batch["score"].tolist()]
