"""A view holds every random choice."""

from random import Random

import numpy as np
import pytest

from tests.helpers.making import encoded, photo, write_shards
from tests.helpers.reading import module
from wdsmodule import AspectBucketsRecipe, Limits
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import Framing
from wdsmodule.transforms.recipes import RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_one_view_treats_two_images_alike(name):
    recipe, framing = RECIPES[name](), Framing(training=True, crop_size=32, resize_size=32)
    pictures = [Picture(encoded(photo(0), format), Limits(), exif_transpose=True) for format in ("PNG", "BMP")]
    for seed in range(20):
        view = recipe.draw(pictures[0].size, (32, 32), framing, Random(seed))
        first, second = ({"image": view.cut(picture)} for picture in pictures)
        recipe.apply(first, view, Random(0))
        recipe.apply(second, view, Random(1))

        assert np.array_equal(first["image"], second["image"])


def test_crop_top_left_says_where_a_flipped_crop_lies_in_the_flipped_image(tmp_path):
    columns = np.tile(np.arange(0, 200, 10, np.uint8)[None, :, None], (8, 1, 3))
    shards = write_shards(tmp_path, [40], lambda n: {"png": encoded(columns), "cls": 0})
    recipe = AspectBucketsRecipe(buckets=[(8, 8)], flip_p=0.5, mean=(0, 0, 0), std=(1, 1, 1))
    (batch,) = module(shards, recipe=recipe, batch_size=40).train_dataloader()
    flips = set()
    for image, (_, left) in zip(batch["image"], batch["crop_top_left"].tolist(), strict=True):
        row = (image[0, 0] * 255).round().tolist()
        flips.add(flipped := row[0] > row[-1])
        whole = columns[0, ::-1, 0] if flipped else columns[0, :, 0]

        assert row == whole[left : left + 8].tolist()
    assert flips == {False, True}
