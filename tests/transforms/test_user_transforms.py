"""A user's transform is one more recipe."""

import pytest
import torch
from torchvision import transforms

from tests.helpers.making import write_shards
from tests.helpers.reading import module


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [6])


def images(shards, transform, **options):
    (batch,) = module(shards, train_transform=transform, recipe="torchvision_v1", **options).train_dataloader()
    return batch["image"]


def test_several_pil_images_are_each_scaled_as_a_lone_one_is(shards):
    lone = images(shards, lambda image: image)
    as_list = images(shards, lambda image: [image, image.convert("L")], num_workers=1)
    as_dict = images(shards, lambda image: {"views": (image, image), "width": image.width})

    assert as_list[0].equal(lone)
    assert as_list[1].equal(images(shards, transforms.Grayscale()))
    assert [view.equal(lone) for view in as_dict["views"]] == [True, True]
    assert as_dict["width"].tolist() == [16] * 6


def test_an_empty_sequential_is_a_transform_that_changes_nothing(shards):
    assert images(shards, torch.nn.Sequential()).equal(images(shards, lambda image: image))
