"""Sizes that are a height and a width."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.helpers.making import encoded, photo, write_shards
from tests.helpers.reading import module, only_batch
from tests.helpers.training import Recorder, trainer
from wdsmodule import ConfigError
from wdsmodule.tools.inputs import load_datamodule
from wdsmodule.transforms.recipes import RECIPES

SIZES = [(96, 128), (130, 41), (23, 150), (9, 9), (257, 129), (64, 32)]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "set", [6], lambda n: {"png": encoded(photo(n, *SIZES[n])), "cls": n % 3})


@pytest.mark.parametrize("shape", [(32, 16), (12, 40)])
@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"aspect_buckets", "crop"}))
def test_every_recipe_gives_the_shape(shards, recipe, shape):
    dm = module(shards, shards, recipe=recipe, image_size=list(shape))

    assert {only_batch(loader)["image"].shape for loader in (dm.train_dataloader(), dm.val_dataloader())} == {
        (6, 3, *shape)
    }


def test_evaluation_covers_the_shape_without_stretching(shards):
    images = only_batch(module(None, shards, recipe="clip", image_size=(32, 16)).val_dataloader())["image"]
    steps = v2.Compose([v2.Resize(32, v2.InterpolationMode.BICUBIC), v2.CenterCrop((32, 16))])
    dm = module(None, shards, recipe="clip")

    assert (
        np.abs(dm.denormalize(images[0]).permute(1, 2, 0).numpy() * 255 - steps(Image.fromarray(photo(0)))).max() < 2.5
    )


def test_a_random_crop_has_about_the_ratio_of_the_result(tmp_path):
    ramp = np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
    shards = write_shards(tmp_path, [6], lambda n: {"png": encoded(ramp), "cls": 0})
    recipe = {"name": "trivial_augment", "augment": None}
    images = only_batch(module(shards, recipe=recipe, random_erasing_p=0, image_size=(64, 16)).train_dataloader())[
        "image"
    ]
    spans = images.amax(dim=(2, 3)) - images.amin(dim=(2, 3))

    assert ((spans[:, 0] / spans[:, 1] - 4.3).abs() < 1.5).all()


def test_a_config_and_a_checkpoint_give_the_shape(tmp_path, shards):
    (tmp_path / "job.yaml").write_text(
        f"data: {{train_dir: {shards}, image_size: [16, 8], batch_size: 6, output: dict}}"
    )
    (dm := load_datamodule(tmp_path / "job.yaml")).num_workers = 0
    (fitter := trainer()).fit(Recorder(tmp_path / "log"), dm)
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    later = module(shards, image_size=None)
    later.load_state_dict(torch.load(tmp_path / "last.ckpt", weights_only=True)["ImageDataModule"])

    assert later.train_dataloader().batch_at(0, 0)["image"].shape == (6, 3, 16, 8)


def test_evaluation_follows_a_lone_transform_at_the_shape(shards):
    dm = module(shards, shards, train_transform=v2.RandomResizedCrop((16, 8)), val_crop_size=(24, 12))

    assert only_batch(dm.val_dataloader())["image"].shape == (6, 3, 24, 12)


def test_buckets_take_no_shape(shards):
    with pytest.raises(ConfigError, match="List shapes in its buckets"):
        module(shards, recipe="aspect_buckets", image_size=(128, 64)).setup("fit")
