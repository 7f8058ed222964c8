"""Further labels, values and captions, pairs at their own scale, and what mixing does to them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.helpers.making import encoded, key, noise, png, write_files, write_parquet, write_shards
from tests.helpers.reading import module, numbers, only_batch
from tests.helpers.training import Recorder, trainer
from wdsmodule import Column, ConfigError, GroupSampler, ImageDataModule
from wdsmodule.tools.inputs import load_datamodule

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
COLOURS = ["blue", "green", "red"]
COLUMNS = {
    "colour": Column("colour", "label"),
    "tags": Column("tags", "multilabel"),
    "age": Column("age", "value"),
    "size": Column(["width", "height"], "value"),
}


def table(root, chosen, colours=COLOURS, blank=()):
    def row(n):
        cells = [colours[n // 2 % len(colours)], ["old", "old|wet", "wet"][n % 3], f"{n}.5", n, 2 * n, f"about {n}"]
        return ",".join(map(str, [f"{key(n)}.png", n % 2, *([""] * 6 if n in blank else cells)])) + "\n"

    text = "file,label,colour,tags,age,width,height,note\n" + "".join(map(row, chosen))
    return write_files(root, {"rows.csv": text, **{f"{key(n)}.png": png(n) for n in chosen}}) / "rows.csv"


def test_each_kind_arrives_with_its_sample_and_training_numbers_the_labels(tmp_path):
    columns = {**COLUMNS, "note": {"key": "note", "kind": "caption"}, "raw": Column("age", "plain")}
    dm = module(table(tmp_path / "a", range(12)), table(tmp_path / "b", [14, 15, 16]), columns=columns)
    batch = only_batch(dm.val_dataloader())

    assert dm.column_classes == {"colour": COLOURS, "tags": ["old", "wet"]}
    assert batch["colour"].tolist() == [1, 1, 2]
    assert batch["tags"].tolist() == [[0, 1], [1, 0], [1, 1]]
    assert (batch["age"].dtype, batch["age"].tolist()) == (torch.float32, [14.5, 15.5, 16.5])
    assert batch["size"].tolist() == [[14, 28], [15, 30], [16, 32]]
    assert (batch["note"][0], batch["raw"][0]) == ("about 14", "14.5")


def test_a_sample_without_a_value_gets_the_fill_or_is_bad(tmp_path):
    path = table(tmp_path, range(30), blank=[1])
    fills = {"colour": -100, "tags": -1, "age": -2, "size": -3}
    filled = {name: Column(column.key, column.kind, fill=fills[name]) for name, column in COLUMNS.items()}
    batch = next(iter(module(None, path, columns=filled).val_dataloader()))
    unfilled = module(None, path, columns=COLUMNS)

    assert [batch[name][1].tolist() for name in fills] == [-100, [-1, -1], -2, [-3, -3]]
    assert batch["colour"][2] == 1
    assert numbers(unfilled.val_dataloader()) == [0, *range(2, 30)]


def test_a_class_that_training_lacks_is_refused_until_the_labels_list_it(tmp_path):
    paths = table(tmp_path / "a", range(6)), table(tmp_path / "b", [14, 15, 16], ["red", "pink"])
    with pytest.raises(
        ConfigError, match=r"'colour' has classes that training lacks: \['pink'\]. List all in its labels"
    ):
        module(*paths, columns=COLUMNS).setup("fit")
    columns = {"colour": Column("colour", "label", labels=["red", "green", "blue", "pink"])}

    assert only_batch(module(*paths, columns=columns).val_dataloader())["colour"].tolist() == [3, 3, 0]
    grouped = module(*paths, columns=COLUMNS, sampler=GroupSampler(2, "colour"))
    assert only_batch(grouped.val_dataloader())["colour"].tolist() == [3, 3, 2]


def test_the_hubs_names_serve_a_column(tmp_path):
    dm = module(None, write_parquet(tmp_path, [6]), target_type="t2i", columns={"kind": Column("label", "label")})

    assert dm.column_classes == {"kind": ["ant", "bee", "cat"]}
    assert only_batch(dm.val_dataloader())["kind"].tolist() == [0, 1, 2] * 2


def test_a_checkpoint_keeps_a_columns_labels(tmp_path):
    (fitter := trainer()).fit(Recorder(tmp_path / "log"), module(table(tmp_path / "a", range(6)), columns=COLUMNS))
    fitter.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    only_red = table(tmp_path / "b", [14, 15], ["red"])
    tested = module(None, only_red, columns=COLUMNS)
    trainer().validate(Recorder(tmp_path / "log"), tested, ckpt_path=checkpoint)
    grown = module(
        table(tmp_path / "c", range(6), ["amber", "red", "blue"]), columns=COLUMNS, on_changed_resume="continue"
    )
    trainer(max_epochs=2).fit(Recorder(tmp_path / "log"), grown, ckpt_path=checkpoint)
    reordered = module(None, only_red, columns={"colour": Column("colour", "label", labels=COLOURS[::-1])})

    assert only_batch(tested.val_dataloader())["colour"].tolist() == [2, 2]
    assert grown.column_classes["colour"] == [*COLOURS, "amber"]
    assert ImageDataModule.load_from_checkpoint(checkpoint).columns["size"] == {
        "key": ["width", "height"],
        "kind": "value",
    }
    with pytest.raises(ConfigError, match="'red' has the label 0 here, and 2 in the checkpoint"):
        trainer().validate(Recorder(tmp_path / "log"), reordered, ckpt_path=checkpoint)


def test_columns_come_from_a_config_and_may_differ_by_split(tmp_path):
    text = f"""data:
      train_dir: {table(tmp_path / "a", range(6))}
      val_dir: {table(tmp_path / "b", [14, 15])}
      columns: {{train: {{age: {{key: age, kind: value}}}}, val: {{train: {{key: colour, kind: label}}}}}}
      output: dict
      batch_size: 6
      num_workers: 0
    """
    dm = load_datamodule(write_files(tmp_path, {"job.yaml": text}) / "job.yaml")

    assert list(only_batch(dm.train_dataloader())) == ["image", "target", "key", "age"]
    assert list(only_batch(dm.val_dataloader())) == ["image", "target", "key", "train"]


@pytest.mark.parametrize("users_code", [{}, {"sample_transform": dict}, {"target_type": "value", "target_key": "age"}])
def test_mixing_reaches_every_label_and_value_and_says_with_whom(tmp_path, users_code):
    path = table(tmp_path, range(24))
    plain = {"mixup_alpha": 0, "cutmix_alpha": 0}
    recipe = {"name": "torchvision_v1", "mixup_alpha": 1.0, "cutmix_alpha": 1.0}
    loaders = [
        module(path, columns=COLUMNS, recipe=recipe | own, **users_code).train_dataloader() for own in ({}, plain)
    ]

    for mixed, before in zip(*loaders, strict=True):
        before["colour"] = torch.eye(3)[before["colour"]]
        before["target"] = before["target"] if "target_key" in users_code else torch.eye(2)[before["target"]]
        share = mixed["mix_share"][0].item()
        for name in ("target", *COLUMNS):
            torch.testing.assert_close(mixed[name], before[name].lerp(before[name][mixed["mix_partner"]], share))
        from_partner = (mixed["image"] - before["image"]) / (before["image"][mixed["mix_partner"]] - before["image"])
        assert from_partner.nanmean().item() == pytest.approx(share, abs=0.02)
        assert "mix_share" not in before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"columns": {"a": Column("note", "caption")}, "recipe": "deit"}, "the caption 'a' cannot follow"),
        ({"columns": {"a": Column("age", "value", fill=-1)}, "recipe": "deit"}, "with its fill cannot follow"),
        ({"columns": {"a": Column("age", "number")}}, "Use one of .*'value'"),
        ({"columns": {"a": Column("age", "value", scale=2)}}, "takes no scale"),
        ({"columns": {"a": {"key": "age"}}}, "needs key and kind"),
        ({"columns": {"a": Column("ages", "value")}}, "has no 'ages'.*json:age"),
        ({"columns": {"key": Column("age", "value")}}, "batches have already"),
        ({"columns": {"a": Column("age", "value")}, "output": "tuple"}, "Set output='dict'"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        module(table(tmp_path, range(6)), **options).setup("fit")


def test_a_missing_column_is_named_beside_a_dataset_s_arrays():
    items = torch.utils.data.StackDataset(image=[png(0)] * 6, latent=torch.ones(6, 2, 2))

    with pytest.raises(ConfigError, match="has no label in 'age'"):
        module(items, target_type="none", columns={"age": Column("age", "label")}).setup("fit")


def pair(n, spare=0):
    """Each pixel of the image is the middle one of nine in its pair."""
    large = noise(n, 60 + spare, 90 + spare)
    small = large[1:60:3, 1:90:3]
    return {"lr.png": encoded(small), "hr.png": encoded(large), "mask.png": encoded(large[..., 0])}


SCALED = {"hr": Column("hr.png", "image", scale=3)}
TURNS = v1.RandomApply([v1.RandomRotation([90, 90])])


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {**SCALED, "mask": Column("mask.png", "mask", scale=3)}, "num_workers": 1},
        {"train_transform": v2.Compose([v2.RandomCrop(8, 2), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])},
        {"train_transform": v1.Compose([v1.RandomCrop(8), TURNS, v1.ToTensor(), v1.Normalize(0.5, 0.5)])},
    ],
)
@pytest.mark.parametrize("spare", [0, 2])
def test_a_scaled_pair_keeps_its_pixels_and_is_aligned(tmp_path, options, spare):
    shards = write_shards(tmp_path, [12], lambda n: pair(n, spare))
    dm = module(shards, shards, **{"image_key": "lr.png", "target_type": "none", "columns": SCALED, **options})

    for batch in (*dm.train_dataloader(), *dm.val_dataloader()):
        assert batch["hr"].shape == (6, 3, 24, 24)
        assert torch.equal(batch["hr"][..., 1::3, 1::3], batch["image"])
        if "mask" in batch:
            assert torch.equal(batch["mask"], (batch["hr"][:, 0] * 255).round().long())


def test_data_without_its_pair_is_not_resized_either(tmp_path):
    paths = write_shards(tmp_path / "a", [6], pair), write_files(tmp_path / "b", {"1.png": pair(1)["lr.png"]})
    options = {"image_key": {"train": "lr.png"}, "columns": {"train": SCALED}, "target_type": "none"}
    (image,) = only_batch(module(paths[0], predict_dir=paths[1], **options).predict_dataloader())["image"]

    np.testing.assert_allclose(image.permute(1, 2, 0) * 255, noise(1, 60, 90)[1::3, 1::3][6:14, 11:19], atol=0.01)


def test_a_scaled_pair_follows_a_recipe_that_resizes_and_moves(tmp_path):
    def smooth(n):
        large = Image.fromarray(noise(n, 4, 6)).resize((192, 128), Image.Resampling.BICUBIC)
        return {"lr.png": encoded(large.reduce(2)), "hr.png": encoded(large)}

    recipe = {"name": "torchvision_v1", "augment": "trivial_augment", "mean": (0, 0, 0), "std": (1, 1, 1)}
    columns = {"hr": Column("hr.png", "image", scale=2), "small": Column("hr.png", "image", scale=1)}
    options = {"image_key": "lr.png", "target_type": "none", "image_size": 32, "batch_size": 24}
    shards = write_shards(tmp_path, [24], smooth)
    batch = only_batch(module(shards, columns=columns, recipe=recipe, **options).train_dataloader())

    assert (torch.nn.functional.avg_pool2d(batch["hr"], 2) - batch["small"]).abs().mean(dim=(1, 2, 3)).max() < 0.02


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"paired_images": {"hr": "hr.png"}}, "3 times the size of its images.*scale=3"),
        ({"columns": {"hr": Column("hr.png", "image", scale=2)}}, "not 2 times its image's"),
        ({"columns": SCALED, "train_transform": v2.RandomPerspective()}, "cannot move a column that has a scale"),
        ({"columns": SCALED, "train_transform": np.array}, "cannot move a column that has a scale"),
    ],
)
def test_a_pair_of_another_scale_is_not_shrunk_unasked(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        module(write_shards(tmp_path, [6], pair), image_key="lr.png", target_type="none", **options).setup("fit")


def test_each_mask_may_have_its_own_fill(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsmodule.transforms.augment._TRIVIAL_NAMES", ["Rotate"])
    shards = write_shards(tmp_path, [6], lambda n: {"png": png(n), "mask.png": encoded(np.ones((12, 16), np.uint8))})
    columns = {"a": Column("mask.png", "mask", fill=255), "b": Column("mask.png", "mask", fill=-1)}
    options = {"image_key": "png", "target_type": "none", "recipe": "trivial_augment"}
    batch = only_batch(module(shards, columns=columns, **options).train_dataloader())

    assert (batch["a"].unique().tolist(), batch["b"].unique().tolist()) == ([1, 255], [-1, 1])
