"""Boxes and points as COCO, YOLO, the Hub, tables and Datasets store them, and after `pack`."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import wdsmodule
from tests.helpers.making import encoded, key, write_files, write_shards
from tests.helpers.reading import module, number
from tests.helpers.scenes import (
    COLUMNS,
    HEIGHT,
    NAMES,
    WIDTH,
    annotated,
    as_xywh,
    assert_boxes_fit,
    assert_points_fit,
    levels_of,
    objects_of,
    points_of,
    scene,
    write_coco,
    yolo_text,
)
from wdsmodule import Column, ConfigError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
NUMBERS = range(10)
YOLO = {"boxes": Column("txt", "boxes", format="yolo")}


def whole(path, columns, **options):
    options = {"target_type": "none", "recipe": "adm", "image_size": (HEIGHT, WIDTH), "val_batch_size": 10, **options}
    return module(None, path, columns=columns, **options)


def assert_are_as_drawn(dm, label_of=lambda label: label):
    (batch,) = dm.val_dataloader()
    assert sorted(map(number, batch["key"])) == list(NUMBERS)
    for row, n in enumerate(map(number, batch["key"])):
        boxes = [box for _, box in objects_of(n)]
        np.testing.assert_allclose(batch["boxes"][row], np.reshape(boxes, (-1, 4)), atol=1e-3)
        assert batch["boxes_labels"][row].tolist() == [label_of(label) for label, _ in objects_of(n)]
        if "points" in batch:
            np.testing.assert_allclose(
                batch["points"][row], np.reshape(list(map(points_of, boxes)), (-1, 2, 3)), atol=1e-3
            )
    assert not dm.bad_samples


def test_coco_gives_its_instances_and_keypoints_without_its_crowds(tmp_path):
    columns = {
        "boxes": Column("objects.bbox", "boxes", format="xywh", labels="objects.category_id"),
        "points": Column("objects.keypoints", "points"),
        "crowds": Column("crowds.bbox", "boxes", format="xywh"),
    }
    dm = whole(write_coco(tmp_path, NUMBERS), columns, image_root=tmp_path / "images")

    assert_are_as_drawn(dm)
    assert [boxes.tolist() for boxes in next(iter(dm.val_dataloader()))["crowds"]] == [[[0, 0, 9, 9]], *[[]] * 9]


def test_labels_that_are_names_are_numbered_by_training(tmp_path):
    columns = {"boxes": Column("objects.bbox", "boxes", format="xywh", labels="objects.category")}
    roots = {"train": tmp_path / "a/images", "val": tmp_path / "b/images"}
    dm = whole(write_coco(tmp_path / "b", NUMBERS), columns, image_root=roots)
    dm.train_dir = write_coco(tmp_path / "a", range(20, 30))

    assert dm.column_classes == {"boxes_labels": list(NAMES.values())}
    assert_are_as_drawn(dm, list(NAMES).index)


def write_yolo(root, images="images/val", labels="labels/val", **options):
    files = {f"{images}/{key(n)}.png": encoded(scene(n)) for n in NUMBERS}
    texts = {f"{labels}/{key(n)}.txt": yolo_text(n, **options) for n in NUMBERS if n != 4}  # that of 9 is empty
    return write_files(root, files | texts) / images


@pytest.mark.parametrize(
    ("images", "labels", "join"),
    [
        ("images/val", "labels/val", None),
        ("valid/images", "valid/labels", None),
        ("all", "all", None),
        ("photos", "marks", "marks"),
    ],
)
def test_yolos_files_are_found_and_an_image_may_have_none(tmp_path, images, labels, join):
    assert_are_as_drawn(whole(write_yolo(tmp_path, images, labels), YOLO, join=join and tmp_path / join))


def test_yolos_poses_give_points(tmp_path):
    columns = {**YOLO, "points": Column("txt", "points", format="yolo")}

    assert_are_as_drawn(whole(write_yolo(tmp_path, with_points=True), columns))


def test_yolos_polygons_are_not_taken_for_boxes(tmp_path):
    write_files(tmp_path, {"a.png": encoded(scene(0)), "a.txt": "0 0.1 0.1 0.5 0.1 0.5 0.5 0.3 0.6 0.1 0.5"})

    with pytest.raises(ConfigError, match="Polygons are not read"):
        whole(tmp_path, YOLO).setup("validate")


@pytest.mark.parametrize("as_records", [False, True])
def test_the_hubs_struct_columns(tmp_path, as_records):
    def objects(n):
        records = [{"bbox": list(map(float, as_xywh(box))), "category": label} for label, box in objects_of(n)]
        return records if as_records else {name: [record[name] for record in records] for name in ("bbox", "category")}

    rows = [
        {"__key__": key(n), "image": {"bytes": encoded(scene(n)), "path": None}, "objects": objects(n)} for n in NUMBERS
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "validation-00000.parquet")

    assert_are_as_drawn(
        whole(path, {"boxes": Column("objects.bbox", "boxes", format="xywh", labels="objects.category")})
    )


def stored_as(format, box):
    left, top, right, bottom = np.divide(box, [WIDTH, HEIGHT] * 2) if "relative" in format else box
    sides = [right - left, bottom - top]
    return {
        "xyxy": [left, top, right, bottom],
        "yxyx": [top, left, bottom, right],
        "xywh": [left, top, *sides],
        "cxcywh": [(left + right) / 2, (top + bottom) / 2, *sides],
    }[format.removesuffix("_relative")]


def write_table(root, format):
    cells = {n: json.dumps([stored_as(format, box) for _, box in objects_of(n)]) for n in NUMBERS}
    rows = [f'{key(n)}.png,"{cells[n]}","{[label for label, _ in objects_of(n)]}"\n' for n in NUMBERS]
    files = {f"{key(n)}.png": encoded(scene(n)) for n in NUMBERS}
    return write_files(root, {"objects.csv": "file,boxes,labels\n" + "".join(rows), **files}) / "objects.csv"


@pytest.mark.parametrize("format", ["xyxy", "yxyx", "xywh", "cxcywh", "xyxy_relative", "cxcywh_relative"])
def test_each_format_in_a_csvs_cells(tmp_path, format):
    columns = {"boxes": Column("boxes", "boxes", format=format, labels="labels")}

    assert_are_as_drawn(whole(write_table(tmp_path, format), columns))


@pytest.mark.parametrize(
    ("stored", "given", "words"),
    [
        ("xyxy", None, "never guessed"),
        ("xyxy", "coco", "Use one of"),
        ("xyxy", "xywh", "well outside their images.*unclear_boxes"),
        ("xywh", "xyxy", "inside out.*unclear_boxes"),
        ("xyxy_relative", "xyxy", "lie in the first pixel"),
    ],
)
def test_a_format_is_never_guessed_and_a_wrong_one_is_doubted(tmp_path, stored, given, words):
    with pytest.raises(ConfigError, match=words):
        whole(write_table(tmp_path, stored), {"boxes": Column("boxes", "boxes", format=given)}).setup("validate")


def test_four_columns_give_one_box_and_a_row_for_each_box_is_doubted(tmp_path):
    columns = {"box": Column(["x1", "y1", "x2", "y2"], "boxes", format="xyxy", labels="kind")}
    rows = "file,x1,y1,x2,y2,kind\na.png,1,2,30,40,cat\nb.png,5,6,70,80,ant\n"
    write_files(tmp_path, {"a.png": encoded(scene(0)), "b.png": encoded(scene(1)), "one.csv": rows})
    write_files(tmp_path, {"more.csv": rows + "b.png,1,1,9,9,cat\n"})
    (batch,) = whole(tmp_path / "one.csv", columns).val_dataloader()

    assert [boxes.tolist() for boxes in batch["box"]] == [[[1, 2, 30, 40]], [[5, 6, 70, 80]]]
    assert [labels.tolist() for labels in batch["box_labels"]] == [[1], [0]]
    with pytest.raises(ConfigError, match="several rows for one image"):
        whole(tmp_path / "more.csv", columns).setup("validate")


class Detections(torch.utils.data.Dataset):
    def __init__(self, as_pair):
        self.as_pair = as_pair

    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, n):
        boxes, size = [box for _, box in objects_of(n)], (HEIGHT, WIDTH)
        target = {
            "boxes": tv_tensors.BoundingBoxes(
                np.reshape(list(map(as_xywh, boxes)), (-1, 4)), format="XYWH", canvas_size=size
            ),
            "labels": torch.tensor([label for label, _ in objects_of(n)], dtype=torch.int64),
            "points": torch.tensor(list(map(points_of, boxes))).reshape(-1, 2, 3),
            "mask": tv_tensors.Mask(scene(n)[..., 0]),
        }
        image = tv_tensors.Image(scene(n).transpose(2, 0, 1))
        return (image, target) if self.as_pair else {"image": image, **target}


@pytest.mark.parametrize("prefix", ["", "target."])
def test_a_datasets_tv_tensors_follow_and_tell_their_format(prefix):
    columns = {name: Column(prefix + name, name) for name in ("points", "mask")}
    columns["boxes"] = Column(prefix + "boxes", "boxes", labels=prefix + "labels")
    dm = module(Detections(bool(prefix)), target_type="none", columns=columns, image_size=64, batch_size=10)
    (batch,) = dm.train_dataloader()

    for row, image in enumerate(batch["image"]):
        assert_boxes_fit(levels := levels_of(dm, image), batch["boxes"][row], batch["boxes_labels"][row])
        assert_points_fit(levels, batch["points"][row])
        assert np.mean(abs(levels[0] - batch["mask"][row].numpy()) < 50) > 0.95
    assert sum(map(len, batch["boxes"])) > 5


def test_a_datasets_boxes_are_not_left_behind_as_extras():
    with pytest.raises(ConfigError, match="name it in columns with the kind 'boxes'"):
        module(Detections(as_pair=True), target_type="none", extras=["json:target"]).setup("fit")


def test_a_sample_whose_labels_are_not_one_for_each_box_is_bad(tmp_path):
    def sample(n):
        fields = annotated(n)
        fields["json"]["objects"]["label"] += [1] * (n == 3)
        return fields

    dm = whole(write_shards(tmp_path, [30], sample), COLUMNS)

    assert sum(len(batch["key"]) for batch in dm.val_dataloader()) == 29
    assert [bad.reason for bad in dm.bad_samples] == ["has 1 boxes in 'boxes', but 2 entries in 'boxes_labels'"]


def test_boxes_of_a_photo_that_its_exif_turns_are_doubted(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    shards = write_shards(tmp_path, [10], lambda n: annotated(n) | {"png": encoded(scene(n), exif=exif)})

    with pytest.raises(ConfigError, match="set exif_transpose=False"):
        whole(shards, COLUMNS).setup("validate")
    assert_are_as_drawn(whole(shards, COLUMNS, exif_transpose=False))


@pytest.mark.parametrize("layout", ["shards", "yolo"])
@pytest.mark.parametrize("passes", [[{"resize": 64}], [{"resize": 72, "center_crop": True}, {"resize": 60}]])
def test_pack_keeps_them_right_when_it_resizes(tmp_path, layout, passes):
    path, columns = write_shards(tmp_path / "set", [10], annotated), COLUMNS
    if layout == "yolo":
        path = write_yolo(tmp_path / "yolo", "all", "all", with_points=True)
        columns = {**YOLO, "points": Column("txt", "points", format="yolo")}
    for count, options in enumerate(passes):
        wdsmodule.pack(path, path := tmp_path / f"packed {count}", target_type="none", **options)
    dm = whole(path, columns, image_size=60)
    (batch,) = dm.val_dataloader()

    for row, image in enumerate(batch["image"]):
        assert_boxes_fit(levels := levels_of(dm, image), batch["boxes"][row], batch["boxes_labels"][row], 3)
        assert_points_fit(levels, batch["points"][row])
    assert sum(map(len, batch["boxes"])) > 10


def test_inspect_draws_them(tmp_path):
    data = {"train_dir": str(write_shards(tmp_path / "set", [10], annotated)), "target_type": "none", "output": "dict"}
    config = write_files(
        tmp_path, {"job.yaml": {"data": data | {"columns": COLUMNS, "batch_size": 8, "recipe": "adm"}}}
    )
    wdsmodule.inspect(config / "job.yaml", grid=tmp_path / "sheet.png")
    colours = {colour for _, colour in Image.open(tmp_path / "sheet.png").getcolors(1 << 20)}

    assert {(0, 255, 0), (255, 0, 0)} <= colours  # of the boxes, and of each object's first point
