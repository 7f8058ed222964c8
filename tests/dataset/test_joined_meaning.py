"""A joined record belongs to one sample, and is never taken for that sample's image."""

import numpy as np
import pytest

from tests.helpers.making import encoded, flat, npy, png, write_files, write_tar
from tests.helpers.reading import colours, generic, module, only_batch
from wdsmodule import ConfigError, Join, inspect

RED, BLUE = (200, 40, 40), (40, 40, 200)


def mask(value):
    return encoded(np.full((16, 16), value, np.uint8))


def mask_values(batch, name="mask"):
    return [int(own.unique()) for own in batch[name]]


@pytest.fixture
def splits(tmp_path):
    """Both splits number their files from 0."""
    files = {"train/images/0.png": flat(RED), "train/masks/0.png": mask(1)}
    return write_files(tmp_path, files | {"val/images/0.png": flat(BLUE), "val/masks/0.png": mask(2)})


def test_png_photos_do_not_swap_with_their_masks(splits):
    dm = generic(None, splits / "val/images", join=splits / "val/masks", paired_masks={"mask": "png"})
    batch = only_batch(dm.val_dataloader())

    assert (colours(batch["image"]), mask_values(batch)) == ([BLUE], [2])


def test_png_photos_do_not_swap_with_their_conditioning_images(splits):
    dm = generic(None, splits / "val/images", join=splits / "train/images", paired_images={"control": "png"})
    batch = only_batch(dm.val_dataloader())

    assert (colours(batch["image"]), colours(batch["control"])) == ([BLUE], [RED])


def test_one_join_for_splits_whose_names_repeat_is_refused_and_the_remedy_works(splits):
    paths, masks = (splits / "train/images", splits / "val/images"), {"paired_masks": {"mask": "png"}}
    with pytest.raises(ConfigError, match=r"different samples under the same keys.*join=\{'train': ..., 'val': ...\}"):
        generic(*paths, join=splits / "train/masks", **masks).setup("fit")
    dm = generic(*paths, join={"train": splits / "train/masks", "val": splits / "val/masks"}, **masks)
    train, val = only_batch(dm.train_dataloader()), only_batch(dm.val_dataloader())

    assert (colours(train["image"]), mask_values(train)) == ([RED], [1])
    assert (colours(val["image"]), mask_values(val)) == ([BLUE], [2])


def test_one_join_serves_two_splits_that_hold_the_same_samples(splits):
    images = splits / "train/images"
    dm = generic(images, images, join=splits / "train/masks", paired_masks={"mask": "png"})

    assert mask_values(only_batch(dm.val_dataloader())) == [1]


def test_two_joins_of_one_folder_name_stay_apart(splits):
    images, joins = splits / "val/images", [splits / "train/masks", splits / "val/masks"]
    with pytest.raises(ConfigError, match=r"several joins.*'train_masks.png', 'val_masks.png'"):
        generic(None, images, join=joins, paired_masks={"mask": "masks.png"}).setup("validate")
    dm = generic(None, images, join=joins, paired_masks={"one": "train_masks.png", "two": "val_masks.png"})
    batch = only_batch(dm.val_dataloader())

    assert (mask_values(batch, "one"), mask_values(batch, "two")) == ([1], [2])


def test_a_suffix_of_the_joined_names_is_offered_to_strip(tmp_path):
    images = {"images/a.png": flat(RED), "images/b.png": flat(BLUE)}
    write_files(tmp_path, images | {"masks/a_mask.png": mask(1), "masks/b_mask.png": mask(2)})
    masks = {"paired_masks": {"mask": "png"}}
    with pytest.raises(ConfigError, match=r"Set the Join's strip to '_mask\$'"):
        generic(None, tmp_path / "images", join=tmp_path / "masks", **masks).setup("validate")
    dm = generic(None, tmp_path / "images", join=Join(tmp_path / "masks", strip="_mask$"), **masks)
    batch = only_batch(dm.val_dataloader())

    assert (colours(batch["image"]), mask_values(batch)) == ([RED, BLUE], [1, 2])


def test_the_latents_of_repa_match_once_their_infix_is_stripped(tmp_path):
    write_files(tmp_path / "images", {f"00000/img{n:08d}.png": flat(RED) for n in range(3)})
    write_files(tmp_path / "vae", {f"00000/img-mean-std-{n:08d}.npy": npy(np.full(2, n)) for n in range(3)})
    with pytest.raises(ConfigError, match="strip to '-mean-std-'"):
        generic(None, tmp_path / "images", join=tmp_path / "vae", extras=["npy"]).setup("validate")
    dm = generic(None, tmp_path / "images", join=Join(tmp_path / "vae", strip="-mean-std-"), extras=["npy"])

    assert only_batch(dm.val_dataloader())["npy"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_strip_that_is_no_regular_expression_is_refused():
    with pytest.raises(ConfigError, match="no regular expression"):
        Join("masks", strip="(")


@pytest.mark.parametrize("image_key", [None, "jpg"])
def test_a_mask_beside_its_photo_is_no_sample_of_its_own(tmp_path, image_key):
    photos = {"a.jpg": flat(RED, "JPEG"), "b.jpg": flat(BLUE, "JPEG")}
    write_files(tmp_path, photos | {"a.png": mask(1), "b.png": mask(2)})
    batch = only_batch(generic(None, tmp_path, image_key=image_key, paired_masks={"mask": "png"}).val_dataloader())

    assert (batch["key"], mask_values(batch)) == (["a.jpg", "b.jpg"], [1, 2])


def test_masks_in_a_tar_of_folders_get_a_remedy_that_works(tmp_path):
    tar = write_tar(tmp_path / "set.tar", {"ant/0.png": flat(RED), "ant/0.mask.png": mask(1)})
    with pytest.raises(ConfigError, match="set image_key='png'"):
        generic(None, tar, paired_masks={"mask": "mask.png"}).setup("validate")
    batch = only_batch(generic(None, tar, image_key="png", paired_masks={"mask": "mask.png"}).val_dataloader())

    assert (colours(batch["image"]), mask_values(batch)) == ([RED], [1])


@pytest.mark.parametrize("image_key", [None, "png", "jpg;png"])
@pytest.mark.parametrize("pair", [{"paired_masks": {"pair": "png"}}, {"paired_images": {"pair": "png"}}])
@pytest.mark.parametrize("by_split", [False, True])
def test_bare_images_are_predicted_on_although_training_has_pairs(splits, pair, image_key, by_split):
    new = write_files(splits / "new", {"0.png": flat(BLUE)})  # under a name that the join has too
    join = {"train": splits / "train/masks"} if by_split else splits / "train/masks"
    dm = generic(splits / "train/images", predict_dir=new, join=join, image_key=image_key, **pair)
    batch = only_batch(dm.predict_dataloader())

    assert (colours(batch["image"]), "pair" in batch) == ([BLUE], False)


@pytest.mark.parametrize("image_key", [None, "npy"])
@pytest.mark.parametrize("by_split", [False, True])
def test_bare_arrays_are_not_taken_for_the_arrays_that_training_joins(tmp_path, image_key, by_split):
    values = {"train/0.npy": 1, "teacher/0.npy": 2, "new/1.npy": 3}
    write_files(tmp_path, {name: npy(np.full((1, 4, 4), value, np.float32)) for name, value in values.items()})
    join = {"train": tmp_path / "teacher"} if by_split else tmp_path / "teacher"
    dm = generic(tmp_path / "train", predict_dir=tmp_path / "new", join=join, image_key=image_key, extras=["npy"])
    trained, predicted = only_batch(dm.train_dataloader()), only_batch(dm.predict_dataloader())

    assert (mask_values(trained, "image"), mask_values(trained, "npy")) == ([1], [2])
    assert (mask_values(predicted, "image"), "npy" in predicted) == ([3], False)


def test_bare_images_are_predicted_on_although_training_names_a_pair_by_their_suffix(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"0.photo.png": flat(RED), "0.png": mask(1)})
    new = write_files(tmp_path / "new", {"0.png": flat(BLUE)})
    dm = generic(tar, predict_dir=new, image_key="photo.png", paired_masks={"mask": "png"})
    trained, predicted = only_batch(dm.train_dataloader()), only_batch(dm.predict_dataloader())

    assert (colours(trained["image"]), mask_values(trained)) == ([RED], [1])
    assert (colours(predicted["image"]), "mask" in predicted) == ([BLUE], False)


@pytest.mark.parametrize("argument", ["paired_masks", "paired_images"])
def test_a_split_without_its_join_is_refused_since_its_pair_is_the_image(splits, argument):
    paths, join = (splits / "train/images", splits / "val/images"), {"train": splits / "train/masks", "val": None}
    dm = generic(*paths, join=join, image_key="png", **{argument: {"pair": "png"}})

    with pytest.raises(ConfigError, match=r"val/images has the image itself as its 'pair'.*give this split a join"):
        dm.setup("fit")


def test_the_line_at_setup_and_inspect_say_where_each_entry_comes_from(splits, monkeypatch):
    lines = []
    monkeypatch.setattr("wdsmodule.lightning.image.rank_zero_info", lines.append)
    images, masks = splits / "val/images", splits / "val/masks"
    generic(None, images, join=masks, paired_masks={"mask": "png"}).setup("validate")
    config = f"val_dir: {images}\njoin: {masks}\npaired_masks: {{mask: png}}\noutput: dict\ntarget_type: none\n"
    report = inspect(write_files(splits, {"data.yaml": config}) / "data.yaml")

    assert "image from png, mask from png in masks\n" in lines[0]
    assert report["batch"] == {"image": "png", "mask": "png in masks"}


@pytest.mark.parametrize("named", [{"extras": ["npy"]}, {"target_type": "value", "target_key": "npy"}])
def test_an_array_that_stays_while_its_image_flips_is_refused(splits, named, recwarn):
    join = write_files(splits / "depth", {"0.npy": npy(np.zeros((4, 4)))})
    generic(splits / "train/images", join=join, recipe={"name": "adm", "flip_p": 0}, **named).setup("fit")
    assert not recwarn.list
    with pytest.raises(ConfigError, match=r"flips or crops each image at random, but .* stays as it is stored"):
        generic(splits / "train/images", join=join, **named).setup("fit")


@pytest.fixture
def roots(tmp_path):
    """Each split numbers its files from 0, and `masks` holds all three splits."""
    files = {f"photos/{split}/0.png": flat(RED) for split in ("train", "val", "test")}
    files |= {f"masks/{split}/0.png": mask(value) for value, split in enumerate(("train", "val", "test"))}
    return write_files(tmp_path, files | {"photos/train/1.png": flat(BLUE), "masks/train/1.png": mask(0)})


@pytest.mark.parametrize(
    ("role", "path", "expected"),
    [("predict", "train", [0, 0]), ("test", "val", [1]), ("val", "test", [2]), ("val", "", [1]), ("predict", "", [2])],
)
def test_a_join_gives_the_split_that_the_data_is_stored_as(roots, role, path, expected):
    dm = generic(**{f"{role}_dir": roots / "photos" / path} if role != "val" else {"val": roots / "photos" / path})
    dm.join, dm.paired_masks = roots / "masks", {"mask": "png"}

    assert mask_values(only_batch(getattr(dm, f"{role}_dataloader")())) == expected


def test_data_of_no_split_is_not_joined_with_one(roots):
    bare = write_files(roots / "new/photos", {"0.png": flat(BLUE)})
    options = {"predict_dir": bare, "paired_masks": {"mask": "png"}}
    with pytest.raises(ConfigError, match=r"of no known split, and .*masks holds several"):
        generic(join=roots / "masks", **options).predict_dataloader()

    assert "mask" in only_batch(generic(join={"predict": roots / "masks/test"}, **options).predict_dataloader())
    beside_training = generic(roots / "images", join=roots / "masks", **options)
    assert "mask" not in only_batch(beside_training.predict_dataloader())


def test_held_out_samples_are_not_given_the_records_of_a_stored_validation_split(roots):
    join = {"train": roots / "masks/train", "val": roots / "masks/val"}
    dm = generic(roots / "photos/train", val_split=0.5, join=join, paired_masks={"mask": "png"})

    with pytest.raises(ConfigError, match=r"other samples' records\. Give one join"):
        dm.setup("fit")
    dm.join = join["train"]
    assert mask_values(only_batch(dm.val_dataloader())) == [0]


def test_two_datasets_of_one_class_and_length_do_not_share_a_join(tmp_path):
    class Flat:
        def __init__(self, colour):
            self.colour = colour

        def __len__(self):
            return 1

        def __getitem__(self, number):
            return flat(self.colour)

    dm = generic(Flat(RED), Flat(BLUE), join=write_files(tmp_path / "texts", {"0.txt": "red"}), target_type="t2i")

    with pytest.raises(ConfigError, match="different samples under the same keys"):
        dm.setup("fit")


def test_a_mask_beside_its_image_is_named_by_its_whole_ending(tmp_path):
    write_files(tmp_path, {"a.png": flat(RED), "a_mask.png": mask(1), "b.png": flat(BLUE), "b_mask.png": mask(2)})

    with pytest.raises(ConfigError, match=r"name its whole ending, such as '_mask.png'"):
        generic(None, tmp_path, paired_masks={"mask": "png"}).setup("validate")
    batch = only_batch(generic(None, tmp_path, paired_masks={"mask": "_mask.png"}).val_dataloader())
    assert (colours(batch["image"]), mask_values(batch)) == ([RED, BLUE], [1, 2])


def test_image_key_groups_a_tar_of_class_folders_though_a_join_has_the_same_suffix(tmp_path):
    members = {}
    for n, name in enumerate(["ant/a", "bee/b"]):
        members |= {f"{name}.png": png(n), f"{name}.latent.npy": npy(np.full(2, n, np.float32))}
    controls = write_files(tmp_path / "controls", {"ant/a.png": png(5), "bee/b.png": png(6)})
    options = {"image_key": "png", "extras": ["latent.npy"], "paired_images": {"control": "controls.png"}}
    (batch,) = module(None, write_tar(tmp_path / "data/0.tar", members), join=controls, **options).val_dataloader()

    assert (batch["target"].tolist(), batch["latent.npy"][:, 0].tolist()) == ([0, 1], [0, 1])
