"""Masks as public sets and labelling tools store them."""

import albumentations as A
import numpy as np
import pytest
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.helpers.making import encoded, flat, npy, write_files
from tests.helpers.reading import colours, generic, only_batch
from wdsmodule import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
EXIF_ORIENTATION, TURNED_RIGHT = 0x0112, 6


def mask(value, size=(16, 16), mode="L"):
    return encoded(Image.new(mode, size, value))


def turned(size):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURNED_RIGHT
    return encoded(Image.new("RGB", size), "JPEG", exif=exif)


def beside(root, images, masks, **options):
    for n, (image, own) in enumerate(zip(images, masks, strict=True)):
        write_files(root, {f"{n}.jpg": image, f"{n}.png": own})
    return generic(None, root, paired_masks={"mask": "png"}, **options)


def test_vocs_lists_of_ids_choose_the_images_and_their_masks(tmp_path):
    for n in range(6):
        write_files(tmp_path, {f"JPEGImages/2007_{n:06d}.jpg": flat((40 * n,) * 3, "JPEG")})
        write_files(tmp_path, {f"SegmentationClass/2007_{n:06d}.png": mask(n)})
    write_files(tmp_path, {"ImageSets/val.txt": "2007_000004\n2007_000001\n"})
    options = {"join": tmp_path / "SegmentationClass", "paired_masks": {"mask": "SegmentationClass.png"}}
    dm = generic(None, tmp_path / "ImageSets/val.txt", image_root=tmp_path / "JPEGImages", **options)
    batch = only_batch(dm.val_dataloader())

    assert batch["mask"][:, 0, 0].tolist() == [4, 1]
    assert colours(batch["image"]) == [(160,) * 3, (40,) * 3]


@pytest.mark.parametrize(
    "padding",
    [v2.Pad(2, fill={tv_tensors.Mask: -100, "others": 0}), A.Compose([A.PadIfNeeded(20, 20, fill_mask=-100)])],
)
def test_a_transform_may_fill_a_mask_of_bytes_with_a_negative_label(tmp_path, padding):
    dm = beside(tmp_path, [flat(0, "JPEG")], [mask(255)], val_transform=padding)

    assert only_batch(dm.val_dataloader())["mask"].unique().tolist() == [-100, 255]


def test_mask_fill_is_refused_beside_a_transform(tmp_path):
    recipe = {"name": "trivial_augment", "mask_fill": 255}
    with pytest.raises(ConfigError, match="mask_fill would have no effect"):
        generic(tmp_path, recipe=recipe, paired_masks={"mask": "png"}, train_transform=v2.RandomRotation(10))


@pytest.mark.parametrize("odd", [1, 97], ids=["probed", "not probed"])
def test_masks_whose_white_differs_are_refused_by_name_until_they_are_allowed(tmp_path, odd):
    masks = [mask(1, mode="1") if n == odd else mask(255) for n in range(100 if odd > 1 else 3)]
    dm = beside(tmp_path, [flat(0, "JPEG")] * len(masks), masks)
    with pytest.raises(ConfigError, match=f"'{odd}.jpg' has a mask of the mode 1 in 'mask', and the others have L"):
        list(dm.val_dataloader())

    dm.allow = ["mask_values"]
    whites = {
        key: int(values[0, 0]) for b in dm.val_dataloader() for key, values in zip(b["key"], b["mask"], strict=True)
    }
    assert whites == {f"{n}.jpg": 1 if n == odd else 255 for n in range(len(masks))}


def test_splits_whose_masks_differ_in_mode_are_refused(tmp_path):
    for split, content in (("train", mask(255)), ("val", mask(1, mode="1"))):
        write_files(tmp_path / split, {"0.jpg": flat(0, "JPEG"), "0.png": content})

    with pytest.raises(ConfigError, match=r"val has masks of the mode 1 in 'mask', and .*train of L"):
        generic(tmp_path, str(tmp_path), paired_masks={"mask": "png"}).setup("fit")


def test_an_opaque_alpha_channel_of_one_mask_is_dropped_and_any_other_shape_is_named(tmp_path):
    photos = [flat(0, "JPEG")] * 3
    opaque = beside(tmp_path / "opaque", photos, [mask(3), mask((4, 255), mode="LA"), mask(5)])
    coloured = beside(tmp_path / "coloured", photos, [mask(3), mask((4, 0, 0), mode="RGB"), mask(5)])

    assert only_batch(opaque.val_dataloader())["mask"][:, 0, 0].tolist() == [3, 4, 5]
    with pytest.raises(ConfigError, match=r"'1.jpg' is unlike the others"):
        only_batch(coloured.val_dataloader())


def test_a_square_photo_is_not_turned_away_from_its_mask_in_silence(tmp_path):
    with pytest.raises(ConfigError, match="turned as its EXIF says, and its 'mask' is not"):
        list(beside(tmp_path, [turned((16, 16))], [mask(1)]).val_dataloader())


def test_the_remedy_for_a_mask_that_ignores_the_rotation_works(tmp_path):
    files = [turned((16, 32))], [mask(7, (16, 32))]
    with pytest.raises(DataError, match="set exif_transpose=False"):
        list(beside(tmp_path, *files, on_bad_sample="raise").val_dataloader())

    assert only_batch(beside(tmp_path, *files, exif_transpose=False).val_dataloader())["mask"].unique() == 7


def scenes(root, *folders):
    """Every folder has a `0.png`, whose red is its mask's value."""
    for value, folder in enumerate(folders):
        write_files(root, {f"images/{folder}/0.png": flat((value, 0, 0)), f"masks/{folder}/0.png": mask(value)})
    return {"join": root / "masks", "paired_masks": {"mask": "masks.png"}}


def reds_and_masks(loader):
    return sorted((colours(batch["image"])[0][0], int(batch["mask"].unique())) for batch in loader)


@pytest.mark.parametrize("name", ["holdout", "val_night", "train_extra", "test_hard"])
def test_a_join_gives_the_folder_of_the_datas_own_name(tmp_path, name):
    options = scenes(tmp_path, "train", "val", "test", name)

    assert reds_and_masks(generic(None, tmp_path / "images" / name, **options).val_dataloader()) == [(3, 3)]


def test_two_splits_that_are_trained_on_together_each_get_their_masks(tmp_path):
    options = scenes(tmp_path, "train", "val")
    dm = generic([tmp_path / "images/train", tmp_path / "images/val"], **options)

    assert reds_and_masks(dm.train_dataloader()) == [(0, 0), (1, 1)]


def test_a_photo_is_not_its_own_mask_in_silence(tmp_path):
    write_files(tmp_path, {"images/0.png": flat(0), "masks/0.png": mask(1), "rows.csv": "image,mask\n0.png,0.png\n"})
    dm = generic(None, tmp_path / "rows.csv", image_root=tmp_path / "images", paired_masks={"mask": "mask"})
    with pytest.raises(ConfigError, match="has the image itself as its 'mask'"):
        dm.val_dataloader()


def test_masks_whose_palettes_differ_are_refused(tmp_path):
    gifs = [encoded(np.full((16, 16), value, np.uint8), "GIF") for value in (1, 2)]
    with pytest.raises(ConfigError, match="palettes differ"):
        beside(tmp_path, [flat(0, "JPEG")] * 2, gifs).val_dataloader()


def test_a_mask_with_its_channels_last_is_named_as_such(tmp_path):
    write_files(tmp_path, {"0.png": flat(0), "0.npy": npy(np.zeros((16, 16, 2)))})
    with pytest.raises(DataError, match="Store its channels first"):
        generic(None, tmp_path, paired_masks={"mask": "npy"}).val_dataloader()


def test_jpeg_masks_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="a JPEG mask"):
        beside(tmp_path, [flat(0, "JPEG")], [flat(200, "JPEG")]).val_dataloader()
