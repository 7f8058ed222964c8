"""Paired images and masks share the image's view."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import Grayscale

import wdsmodule
from tests.helpers.making import encoded, key, npy, png, write_files, write_shards
from tests.helpers.reading import identities, module, samples
from wdsmodule import AspectBucketsRecipe, ConfigError, DeiTRecipe, TorchvisionV1Recipe

SHAPES = [(96, 128), (128, 96), (96, 96)]


def labels(n, scale=1):
    """Blocks of the values 1 to 4, 32 pixels wide in the image."""
    height, width = SHAPES[n % 3]
    blocks = np.random.default_rng(n).integers(1, 5, (height // 32, width // 32), np.uint8)
    return blocks.repeat(int(32 * scale), 0).repeat(int(32 * scale), 1)


def picture(n, scale=1):
    return encoded(np.stack([labels(n, scale) * 60] * 3, axis=-1))


def paired(n, scale=1):
    mask = Image.fromarray(labels(n, scale))
    mask.putpalette(range(255, 0, -1))
    return {"png": picture(n), "cond.png": picture(n, scale), "mask.png": encoded(mask), "cls": 0}


PAIRS = {"paired_images": {"control": "cond.png"}, "paired_masks": {"mask": "mask.png"}, "image_size": 64}
RECIPES = [
    "torchvision_v1",
    "clip",
    "adm",
    "adm_random_crop",
    AspectBucketsRecipe(buckets=[(48, 64), (64, 40)], flip_p=0.5),
]


def agreement(dm, pixels, mask):
    """Return the share of pixels whose grey is their mask value's. Only the edges of blocks are blurred."""
    return ((255 * dm.denormalize(pixels)[:, 0] - 60 * mask).abs() < 31).float().mean(dim=(1, 2))


@pytest.mark.parametrize("scale", [1, 0.5, 2])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_pairs_get_the_images_view(tmp_path, recipe, scale):
    shards = write_shards(tmp_path, [18], partial(paired, scale=scale))
    allow = ["overlap", *["unclear_pair"] * (scale > 1)]
    dm = module(shards, shards, recipe=recipe, num_workers=int(scale == 1), allow=allow, **PAIRS)
    alone = module(shards, recipe=recipe, image_key="png", image_size=64).train_dataloader()

    assert list(map(identities, dm.train_dataloader())) == list(map(identities, alone))
    for batch in (*dm.train_dataloader(), *dm.val_dataloader()):
        assert (batch["mask"].dtype, set(batch["mask"].unique().tolist()) - {1, 2, 3, 4}) == (torch.int64, set())
        assert agreement(dm, batch["image"], batch["mask"]).min() > 0.93
        assert agreement(dm, batch["control"], batch["mask"]).min() > 0.9
        assert scale != 1 or batch["control"].equal(batch["image"])


@pytest.mark.parametrize(
    "recipe",
    [
        {"name": "trivial_augment", "mask_fill": 0},
        DeiTRecipe(mask_fill=0, mixup_alpha=0, cutmix_alpha=0, mean=(0, 0, 0)),
    ],
    ids=["trivial", "timm"],
)
def test_geometric_augmentations_move_all_and_the_others_only_the_image(tmp_path, recipe):
    shards = write_shards(tmp_path, [120], paired)
    dm = module(shards, recipe=recipe, batch_size=120, random_erasing_p=0, **PAIRS)
    (batch,) = dm.train_dataloader()
    is_same = (batch["image"] == batch["control"]).flatten(1).all(dim=1)
    was_moved = (batch["mask"] == 0).flatten(1).any(dim=1)

    assert agreement(dm, batch["control"], batch["mask"]).min() > 0.88
    assert was_moved.sum() > 20
    assert 20 < is_same.sum() < 100
    assert isinstance(recipe, DeiTRecipe) or is_same[was_moved].all()


def test_with_pairs_the_default_recipe_only_crops_and_flips(tmp_path):
    dm = module(write_shards(tmp_path, [120], paired), batch_size=120, **PAIRS)
    (batch,) = dm.train_dataloader()

    assert set(batch["mask"].unique().tolist()) == {1, 2, 3, 4}
    assert batch["image"].equal(batch["control"])
    assert agreement(dm, batch["image"], batch["mask"]).min() > 0.9


def test_mask_fill_is_the_value_of_what_an_augmentation_moves_in(tmp_path):
    shards = write_shards(tmp_path, [40], paired)
    zeros, marked = (
        next(iter(module(shards, recipe=recipe, batch_size=40, **PAIRS).train_dataloader()))["mask"]
        for recipe in ({"name": "trivial_augment", "mask_fill": 0}, {"name": "trivial_augment", "mask_fill": -100})
    )

    assert (zeros == 0).any()
    assert marked.equal(zeros.where(zeros > 0, -100))


def test_a_tables_file_columns_a_joined_folder_and_parquet_columns(tmp_path):
    import pyarrow.parquet

    files = {
        f"{name}/{key(n)}.png": paired(n)[field] for n in range(3) for name, field in [("a", "png"), ("b", "mask.png")]
    }
    rows = "".join(f"a/{key(n)}.png,b/{key(n)}.png\n" for n in range(3))
    write_files(tmp_path, {**files, "pairs.csv": "file_name,Seg Map\n" + rows})
    columns = {
        name: [{"bytes": paired(n)[field], "path": None} for n in range(3)]
        for name, field in [("photo", "png"), ("seg", "mask.png")]
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "set.parquet")
    ways = [
        (write_shards(tmp_path / "shards", [3], lambda n: {"png": picture(n), "seg.npy": npy(labels(n))}), "seg", {}),
        (tmp_path / "pairs.csv", "Seg Map", {}),
        (tmp_path / "a", "b.png", {"join": tmp_path / "b"}),
        (tmp_path / "set.parquet", "seg", {}),
    ]
    first, *others = (
        next(iter(module(None, path, target_type="none", paired_masks={"mask": name}, **options).val_dataloader()))
        for path, name, options in ways
    )

    assert all(other["mask"].equal(first["mask"]) and other["image"].equal(first["image"]) for other in others)


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"recipe": "deit"}, "mixes images"),
        ({"recipe": "trivial_augment"}, "moves empty areas into the masks. Set its mask_fill"),
        ({"train_transform": Grayscale(), "image_key": "png"}, "Grayscale cannot move .* use sample_transform"),
        ({"output": "tuple"}, "output='dict'"),
        ({"paired_images": {"image": "cond.png"}}, "batches have already"),
        ({"paired_images": {"control": "absent.png"}, "image_key": "png"}, "no image or array 'absent.png'"),
        ({"paired_images": {"control": "wide.png"}, "image_key": "png"}, "is no scale of its image's"),
    ],
)
def test_what_cannot_be_matched_is_refused_at_setup(tmp_path, options, finding):
    shards = write_shards(tmp_path, [6], lambda n: {**paired(n), "wide.png": png(n, 10, 50)})
    with pytest.raises(ConfigError, match=finding):
        module(shards, **{**PAIRS, **options}).setup("fit")


@pytest.mark.parametrize("crop", [False, True])
def test_pack_resizes_pairs_with_their_image(tmp_path, crop):
    shards = write_shards(tmp_path / "shards", [6], partial(paired, scale=0.5))
    wdsmodule.pack(shards, tmp_path / "out", image_key="png", resize=48, center_crop=crop)
    dm = module(None, tmp_path / "out", recipe=TorchvisionV1Recipe(), **PAIRS)
    (batch,) = dm.val_dataloader()
    sizes = [
        {Image.open(io.BytesIO(own[name])).size for name in own if "png" in name}
        for _, own in samples(tmp_path / "out", image_key="png")
    ]

    assert [min(size) for (size,) in sizes] == [48] * 6
    assert set(batch["mask"].unique().tolist()) == {1, 2, 3, 4}
    assert agreement(dm, batch["control"], batch["mask"]).min() > 0.85


def test_pack_keeps_a_tables_file_columns(tmp_path):
    write_files(
        tmp_path / "in", {"a.png": picture(0), "b.png": picture(0, 2), "t.csv": "file_name,cond\na.png,b.png\n"}
    )
    wdsmodule.pack(tmp_path / "in/t.csv", tmp_path / "out", target_type="none", paired_images=["cond"], resize=48)
    (batch,) = module(None, tmp_path / "out", target_type="none", paired_images={"control": "cond"}).val_dataloader()

    assert (batch["control"] - batch["image"]).abs().max() < 0.05
