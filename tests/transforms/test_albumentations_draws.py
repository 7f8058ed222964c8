"""A pipeline's draws are distributed as those of one that we have never touched, in any release of Albumentations."""

from collections import Counter
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from scipy.stats import chi2_contingency

from tests.helpers.making import encoded, write_shards
from tests.helpers.reading import module

SAMPLES, SIDE = 400, 64
MEAN, STD = np.array([0.5, 0.4, 0.3]), np.array([0.5, 1.0, 0.25])
# Red tells a pixel's row, and green its column.
RAMPS = np.dstack([*np.indices((SIDE, SIDE)) * 4, np.zeros((SIDE, SIDE))]).astype(np.uint8)


def random_resized_crop():
    try:
        return A.RandomResizedCrop(size=(16, 16))
    except TypeError:  # before 1.4.4
        return A.RandomResizedCrop(16, 16)


def new_pipeline(**options):
    steps = [random_resized_crop(), A.HorizontalFlip(), A.VerticalFlip()]
    return A.Compose([*steps, A.Normalize(MEAN.tolist(), STD.tolist()), ToTensorV2()], **options)


def called(pipeline, image):
    return pipeline(image=np.array(image))["image"]


def levels_of(image):
    return (image.numpy() * STD[:, None, None] + MEAN[:, None, None]) * 255


def draws_of(image):
    """Tell whether it was flipped either way, and whether its crop was small."""
    red, green, blue = levels_of(image)
    height, width = red[-1, 0] - red[0, 0], green[0, -1] - green[0, 0]
    assert np.abs(blue).max() < 0.01, "It was not normalised exactly once."
    return height < 0, width < 0, abs(height * width) < 0.4 * 255**2


class Augmenting(torch.utils.data.Dataset):
    def __init__(self):
        self.pipeline = new_pipeline()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        return called(self.pipeline, RAMPS), 0


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    sample = {"png": encoded(RAMPS), "mask.png": encoded(RAMPS[..., 1]), "cls": 0}
    return write_shards(tmp_path_factory.mktemp("ramps"), [SAMPLES], lambda _: sample)


def batches(data, **options):
    return list(
        module(data, batch_size=100, num_classes=1, image_key="png" if options else None, **options).train_dataloader()
    )


PLACES = {
    "as the transform": lambda shards: batches(shards, train_transform=new_pipeline()),
    "in workers": lambda shards: batches(shards, train_transform=new_pipeline(), num_workers=2),
    "in a function": lambda shards: batches(shards, train_transform=partial(called, new_pipeline())),
    "in a Dataset": lambda _: batches(Augmenting()),
}


@pytest.mark.parametrize("place", PLACES)
def test_steps_draw_independently(shards, place):
    untouched = new_pipeline()
    expected = Counter(draws_of(called(untouched, RAMPS)) for _ in range(4 * SAMPLES))
    found = Counter(draws_of(image) for batch in PLACES[place](shards) for image in batch["image"])

    assert len(expected) == 8
    assert found.keys() == expected.keys()
    # The reference has no seed, so the bound is one that chance passes once in a billion runs.
    assert chi2_contingency([[counts[draws] for draws in expected] for counts in (found, expected)]).pvalue > 1e-9


def test_a_mask_follows_its_image(shards):
    for batch in batches(shards, train_transform=new_pipeline(), paired_masks={"mask": "mask.png"}):
        for image, mask in zip(batch["image"], batch["mask"], strict=True):
            assert np.abs(levels_of(image)[1] - mask.numpy()).max() < 12  # the nearest of pixels that are 4 apart


def test_a_seed_of_the_pipelines_own_changes_nothing_in_workers_or_without(shards):
    options = {"seed": 137} if hasattr(A.Compose, "set_random_seed") else {}
    expected = batches(shards, train_transform=new_pipeline())
    for workers in (0, 2):
        found = batches(shards, train_transform=new_pipeline(**options), num_workers=workers)

        assert [batch["image"].tolist() for batch in found] == [batch["image"].tolist() for batch in expected]
