"""Boxes and points follow the image under recipes and pipelines, as its own pixels and torchvision say."""

from collections import Counter

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.helpers.making import write_shards
from tests.helpers.reading import logs, module, number, only_batch, samples_with_their_seeds
from tests.helpers.scenes import (
    COLUMNS,
    HEIGHT,
    WIDTH,
    annotated,
    assert_boxes_fit,
    assert_points_fit,
    levels_of,
    objects_of,
    scene,
)
from wdsmodule import Column, ConfigError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
WITH_IDS = {**COLUMNS, "ids": Column("objects.id", "plain")}
V2_MOVES_POINTS = hasattr(v2, "SanitizeKeyPoints")
V2_COLUMNS = {name: column for name, column in WITH_IDS.items() if V2_MOVES_POINTS or name != "points"}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "set", [24], annotated)


def scenes(train=None, val=None, **options):
    return module(train, val, **{"target_type": "none", "columns": WITH_IDS, **options})


def check(dm, loader, **options):
    """Return how many boxes there were, and with a column of points how many visible ones."""
    counts = Counter()
    for batch in loader:
        for row, key in enumerate(batch["key"]):
            levels, labels = levels_of(dm, batch["image"][row]), batch["boxes_labels"][row]
            assert_boxes_fit(levels, batch["boxes"][row], labels, **options)
            assert batch["ids"][row] == [10 * number(key) + label for label in labels.tolist()]
            counts["boxes"] += len(labels)
            if "points" in dm.columns:
                assert_points_fit(levels, batch["points"][row])
                assert batch["points"][row].shape == (len(labels), 2, 3)
                counts["points"] += int((batch["points"][row][..., 2] > 0).sum())
    return counts.values()


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": 48},
        {"recipe": "torchvision_v1", "image_size": (40, 64)},
        {"recipe": "adm", "image_size": 40},
        {"recipe": "adm_random_crop", "image_size": 64, "num_workers": 1},
        {"recipe": "crop", "image_size": 48},
        {"recipe": {"name": "aspect_buckets", "buckets": [(48, 80)], "flip_p": 0.5}, "image_size": None},
        {"image_size": 48, "sample_transform": dict, "num_workers": 1},
    ],
    ids=str,
)
def test_they_follow_a_recipe(shards, options):
    dm = scenes(shards, shards, **options)

    for loader in (dm.train_dataloader(), dm.val_dataloader()):
        boxes, points = check(dm, loader)
        assert min(boxes, points) > 15


@pytest.mark.parametrize("name", ["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"])
def test_they_follow_a_recipes_augmentation(shards, monkeypatch, name):
    monkeypatch.setattr("wdsmodule.transforms.augment._TRIVIAL_NAMES", [name])
    dm = scenes(shards, recipe={"name": "trivial_augment", "scale": (0.6, 1)}, image_size=80, random_erasing_p=0)

    assert min(check(dm, dm.train_dataloader(), are_tight=name.startswith("Translate"))) > 15


FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
BILINEAR = v2.InterpolationMode.BILINEAR
V2 = {
    "crop and flips": [v2.RandomResizedCrop(64, (0.3, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), *FLOATS],
    "padded crop": [v2.RandomCrop(80, padding=20), v2.Pad([3, 5, 7, 9]), v2.CenterCrop(70)],
    "jitter": [v2.ScaleJitter((96, 96), (0.7, 1.3)), v2.RandomCrop(80, pad_if_needed=True), v2.RandomHorizontalFlip()],
    "ssd": [
        v2.RandomZoomOut(side_range=(1, 1.5)),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.Resize((96, 96)),
        v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample[1]["labels"]),
        *FLOATS,
    ],
    "turned": [v2.RandomRotation(40, BILINEAR), v2.RandomHorizontalFlip(), v2.Resize((80, 80))],
    "warped": [v2.RandomAffine(10, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR), v2.RandomPerspective(0.3), v2.CenterCrop(80)],
    "flipped as floats": [*FLOATS, v2.RandomZoomOut(p=0), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
}


@pytest.mark.parametrize("name", V2)
def test_they_follow_a_pipeline_of_v2(shards, name):
    dm = scenes(shards, columns=V2_COLUMNS, train_transform=v2.Compose(V2[name]), val_transform=v2.ToImage())
    counts = check(dm, dm.train_dataloader(), are_tight=name not in ("turned", "warped"), are_all=name != "ssd")

    assert min(counts) > 15


@pytest.mark.parametrize("name", sorted(V2.keys() - {"ssd"}))
def test_boxes_are_torchvisions_for_the_same_draws(shards, name):
    transform, compared = v2.Compose(V2[name]), 0
    for n, batch, seeds in samples_with_their_seeds(shards, transform, target_type="none", columns=V2_COLUMNS):
        stored = torch.tensor([box for _, box in objects_of(n)], dtype=torch.float32).reshape(-1, 4)
        boxes = tv_tensors.BoundingBoxes(stored, format="XYXY", canvas_size=(HEIGHT, WIDTH))
        seeds.apply()
        _, expected = transform(v2.functional.to_image(scene(n)), boxes)
        is_left = (expected[:, 2:] > expected[:, :2]).all(dim=1)

        torch.testing.assert_close(batch["boxes"][0].data, expected[is_left], atol=1e-3, rtol=0)
        compared += int(is_left.sum())
    assert compared > 15


@pytest.mark.skipif(not V2_MOVES_POINTS, reason="needs torchvision 0.24")
@pytest.mark.parametrize("steps", [V2["crop and flips"][1:], V2["flipped as floats"]])
def test_a_flip_puts_a_point_exactly_where_its_pixel_goes(shards, steps):
    dm = scenes(shards, train_transform=v2.Compose(steps), val_transform=v2.ToImage())
    points = torch.cat([rows for batch in dm.train_dataloader() for rows in batch["points"]])
    dots = [(box[0] + 7, box[1] + 7) for n in range(24) for _, box in objects_of(n)]
    flipped = {(x, y) for left, top in dots for x in (left, WIDTH - left) for y in (top, HEIGHT - top)}

    assert {(x, y) for x, y, _ in points[:, 0].tolist()} <= flipped


ALBUMENTATIONS = {
    "crop and flips": A.Compose(
        [A.RandomResizedCrop((64, 64), (0.3, 1)), A.HorizontalFlip(), A.VerticalFlip(), A.Normalize()]
    ),
    "crop and pad": A.Compose([A.RandomCrop(50, 50), A.PadIfNeeded(90, 90), A.D4()]),
    "own parameters": A.Compose(
        [A.LongestMaxSize(80), A.HorizontalFlip()], bbox_params=A.BboxParams("yolo", label_fields=["classes"])
    ),
    "turned": A.Compose([A.Affine(rotate=(-40, 40), p=1), A.HorizontalFlip(), A.CenterCrop(80, 80)]),
}


@pytest.mark.parametrize("name", ALBUMENTATIONS)
def test_they_follow_a_pipeline_of_albumentations(shards, name):
    dm = scenes(shards, train_transform=ALBUMENTATIONS[name], val_transform=ALBUMENTATIONS[name])

    assert min(check(dm, dm.train_dataloader(), are_tight=name != "turned")) > 10


@pytest.mark.parametrize("rule", [{"min_size": 20}, {"min_area": 500}])
def test_torchvisions_rule_for_removing_boxes_holds_at_full_speed(shards, rule):
    for_boxes = [v2.ConvertBoundingBoxFormat("XYXY"), v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes(**rule)]
    transform = v2.Compose([v2.CenterCrop((96, 60)), *FLOATS, *for_boxes, v2.ToPureTensor()])
    loader = scenes(None, shards, columns=V2_COLUMNS, val_transform=transform).val_dataloader()
    objects = [
        (label, min(box[2], 94) - max(box[0], 34), box[3] - box[1]) for n in range(24) for label, box in objects_of(n)
    ]
    least_side, least_area = rule.get("min_size", 1), rule.get("min_area", 1)
    large = [label for label, *sides in objects if min(sides) >= least_side and np.prod(sides) >= least_area]

    assert [label for batch in loader for labels in batch["boxes_labels"] for label in labels.tolist()] == large
    assert 10 < len(large) < sum(width > 0 for _, width, _ in objects)
    assert not loader.rendering.recipe.pipelines["image"].unknown_steps


def test_evaluation_takes_the_largest_of_trainings_short_sides(shards):
    transform = v2.Compose([v2.RandomShortestSize([48, 72]), *FLOATS])
    dm = scenes(shards, shards, columns=V2_COLUMNS, train_transform=transform)

    assert {batch["image"].shape[2:] for batch in dm.val_dataloader()} == {(72, 96)}
    assert min(check(dm, dm.val_dataloader())) > 15


def test_albumentations_own_rule_for_removing_boxes_holds(shards):
    transform = A.Compose([A.CenterCrop(96, 60)], bbox_params=A.BboxParams("coco", min_visibility=0.99))
    batches = scenes(None, shards, val_transform=transform).val_dataloader()
    whole = [label for n in range(24) for label, box in objects_of(n) if 34 <= box[0] < box[2] <= 94]

    assert [label for batch in batches for labels in batch["boxes_labels"] for label in labels.tolist()] == whole


@pytest.mark.parametrize("transform", [v2.Compose(V2["crop and flips"]), ALBUMENTATIONS["crop and flips"]])
def test_only_the_crop_is_decoded(shards, transform):
    loader = scenes(shards, columns=V2_COLUMNS, train_transform=transform).train_dataloader()

    assert loader.rendering.recipe.decodes_parts


MIRRORS = {
    "recipe": {"recipe": {"name": "adm", "flip_p": 1}, "image_size": (48, 64)},
    "v2": {"train_transform": v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((48, 64))])},
    "v2 as written": {"train_transform": v2.Compose([*FLOATS, v2.RandomZoomOut(p=0), v2.RandomVerticalFlip(1)])},
    "albumentations": {"train_transform": A.Compose([A.Transpose(p=1)])},
    "twice": {"train_transform": A.Compose([A.HorizontalFlip(p=1), A.VerticalFlip(p=1)])},
}


@pytest.mark.parametrize("name", MIRRORS)
def test_flip_pairs_swap_where_the_image_is_mirrored(shards, name):
    if name.startswith("v2") and not V2_MOVES_POINTS:
        pytest.skip("needs torchvision 0.24")
    columns = {"points": Column("objects.points", "points", flip_pairs=[[0, 1]])}
    dm = scenes(shards, columns=columns, **MIRRORS[name])
    marks = torch.cat([rows for batch in dm.train_dataloader() for rows in batch["points"]])[..., 2]

    assert {tuple(row) for row in marks.tolist()} == {(2, 1) if name == "twice" else (1, 2)}


def test_points_without_flip_pairs_get_a_line(shards):
    with logs("'points' has no flip_pairs"):
        scenes(shards).setup("fit")


def test_one_set_of_points_is_stacked_in_order_with_its_marks(tmp_path):
    def sample(n):
        return annotated(n) | {"json": {"joints": [20, 30, 64, 48, 110, 40] if n else None}}

    columns = {"joints": Column("joints", "points", format="xy")}
    dm = scenes(None, write_shards(tmp_path, [3], sample), columns=columns, recipe="crop", image_size=64)

    assert only_batch(dm.val_dataloader())["joints"].tolist() == [
        [[0] * 3] * 3,
        *[[[0, 0, 0], [32, 32, 1], [0, 0, 0]]] * 2,
    ]


def test_a_finished_sample_has_its_boxes(shards):
    dm = scenes(None, shards, recipe="adm", image_size=(96, 128))
    sample = dm.val_ds[2]

    assert isinstance(sample["boxes"], tv_tensors.BoundingBoxes)
    assert list(zip(sample["boxes_labels"].tolist(), map(tuple, sample["boxes"].tolist()), strict=True)) == objects_of(
        2
    )


def test_a_collate_fn_gets_them_as_tensors(shards):
    dm = scenes(None, shards, recipe="adm", image_size=48, collate_fn=list, val_batch_size=24)

    for sample in only_batch(dm.val_dataloader()):
        assert_boxes_fit(levels_of(dm, sample["image"]), sample["boxes"], sample["boxes_labels"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train_transform": np.array, "val_transform": np.array}, r"cannot move \['boxes', 'points'\]"),
        ({"train_transform": v2.TrivialAugmentWide()}, "TrivialAugmentWide cannot move"),
        ({"train_transform": v2.ConvertBoundingBoxFormat("CXCYWH")}, "always XYXY. Convert them in sample_transform"),
        ({"train_transform": [v2.RandomCrop(8)] * 2}, "makes several"),
        ({"train_transform": A.Compose([A.Rotate(border_mode=4)])}, "Set its border_mode=0"),
        ({"recipe": "torchvision_v2"}, "the boxes 'boxes' cannot follow"),
        ({"columns": None, "extras": ["objects.bbox"]}, "name it in columns with the kind 'boxes' or 'points'"),
        ({"columns": None, "target_type": "value", "target_key": "objects.points"}, "stays as it is stored"),
    ],
)
def test_what_would_leave_them_behind_is_refused(shards, options, words):
    with pytest.raises(ConfigError, match=words):
        scenes(shards, **options).setup("fit")
