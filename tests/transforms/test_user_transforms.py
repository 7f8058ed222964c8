"""A user's transform is one more recipe."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms

from tests.helpers.making import noise, png, write_shards
from tests.helpers.reading import global_batches, module, noisy, train_loaders
from wdsmodule import ConfigError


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


def pipeline(*last_steps):
    return A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip(), A.RandomBrightnessContrast(p=1), *last_steps])


def test_an_albumentations_pipeline_is_seeded_for_each_sample(tmp_path):
    shards = write_shards(tmp_path, [12], lambda n: {"png": png(0), "cls": 0})
    alone, shared = (
        global_batches(train_loaders(ranks, shards, train_transform=pipeline(), num_workers=workers), epochs=2)
        for ranks, workers in ((1, 0), (2, 2))
    )

    assert alone == shared
    assert len({pixels for step in alone for _, pixels in step}) == 24


def test_albumentations_gives_channels_first_with_or_without_its_tensor_step(tmp_path):
    shards = write_shards(tmp_path, [6])
    endings = [[], [A.ToTensorV2()], [A.Normalize(0, 1)], [A.Normalize(0, 1), A.ToTensorV2()]]
    first, *others = (next(iter(module(shards, train_transform=pipeline(*end)).train_dataloader())) for end in endings)

    assert first["image"].shape == (6, 3, 8, 8)
    for other in others:
        torch.testing.assert_close(other["image"], first["image"])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_channels_that_a_lambda_has_put_first_stay_there(tmp_path, dtype):
    def channels_first(array, **_):
        return array.transpose(2, 0, 1).astype(dtype)

    shards = write_shards(tmp_path, [2], lambda n: {"png": png(n), "mask.png": png(n + 5), "cls": 0})
    transform = A.Compose([A.Lambda(image=channels_first, mask=channels_first)])
    (batch,) = module(
        None, shards, val_transform=transform, image_key="png", paired_masks={"mask": "mask.png"}
    ).val_dataloader()
    levels = (batch["image"] * (255 if dtype is np.uint8 else 1)).round()

    assert levels.tolist() == [channels_first(noise(n)).tolist() for n in range(2)]
    assert batch["mask"].tolist() == [channels_first(noise(n + 5)).tolist() for n in range(2)]


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"train_transform": noisy}, "not known what its noisy becomes"),
        ({"val_transform": noisy}, "is not seen to have the same"),
        ({"train_transform": noisy, "val_transform": noisy, "recipe": "aspect_buckets", "image_size": 64}, "no aspect"),
    ],
)
def test_a_transform_that_changes_more_than_was_perhaps_meant_is_refused(tmp_path, options, finding):
    shards = write_shards(tmp_path, [6])
    with pytest.raises(ConfigError, match=finding):
        module(shards, val_split=0.5, batch_size=2, **options).setup("fit")


def test_denormalize_says_that_it_cannot_see_into_a_function(shards):
    known = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    dm = module(shards, val_split=0.5, train_transform=noisy, val_transform=known)
    with pytest.raises(ConfigError, match="cannot tell how train_transform normalises"):
        dm.denormalize(torch.zeros(3, 1, 1))
    dm.allow = "unlike_transforms"
    assert dm.denormalize(torch.zeros(3, 1, 1)).unique() == 0.5


def test_what_only_looks_like_several_views_is_not_taken_for_them_in_silence(shards):
    steps = [transforms.RandomCrop(4), transforms.ToTensor()]
    with pytest.raises(ConfigError, match="use a Compose"):
        module(shards, train_transform=steps)
    with pytest.raises(ConfigError, match="not of splits"):
        module(shards, train_transform={"train": steps[0], "val": steps[1]})
    with pytest.raises(ConfigError, match="Give a plain list"):
        module(shards, train_transform=torch.nn.ModuleList(steps[:1]))
