"""Boxes and points as COCO, YOLO, the Hub, tables and Datasets store them, and after `pack`."""

import json

import albumentations as A
import numpy as np
import pandas
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import wdsmodule
from tests.helpers.making import encoded, key, png, write_files, write_shards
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


COCO = {"boxes": Column("objects.bbox", "boxes", format="xywh", labels="objects.category_id")}


def changed_coco(root, change):
    document = json.loads((path := write_coco(root, NUMBERS)).read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def setting(part, name, value):
    return lambda document: [entry.update({name: value(entry[name])}) for entry in document[part]]


@pytest.mark.parametrize("name", ["image_id", "iscrowd", "category_id"])
def test_cocos_numbers_may_be_text(tmp_path, name):
    path = changed_coco(tmp_path, setting("annotations", name, str))

    assert_are_as_drawn(whole(path, COCO, image_root=tmp_path / "images"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (setting("images", "id", lambda id: id // 2 * 2), "the same id"),
        (setting("images", "id", lambda id: id + 100), "no image has their image_id"),
        (setting("images", "width", lambda width: width // 2), r"said to have 64 x 96 pixels, but has 128 x 96"),
    ],
)
def test_coco_that_contradicts_itself_or_its_files_is_refused(tmp_path, change, words):
    with pytest.raises(ConfigError, match=words):
        whole(changed_coco(tmp_path, change), COCO, image_root=tmp_path / "images").setup("validate")


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]),
        A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("coco", label_fields=["classes"])),
    ],
)
def test_a_test_set_without_annotations_is_predicted_on_with_trainings_transform(tmp_path, transform):
    bare = changed_coco(tmp_path / "b", lambda document: document.pop("annotations"))
    options = {"predict_dir": tmp_path / "b/images", "columns": COCO, "target_type": "none", "batch_size": 10}
    for predicted in ({}, {"predict_dir": bare}):
        roots = {"train": tmp_path / "a/images", "predict": tmp_path / "b/images"}
        training = write_coco(tmp_path / "a", range(20, 30))
        (batch,) = module(
            training, image_root=roots, train_transform=transform, **options | predicted
        ).predict_dataloader()

        for name, image in zip(batch["key"], batch["image"], strict=True):
            np.testing.assert_allclose(image.permute(1, 2, 0) * 255, scene(number(name)), atol=0.01)


def test_a_name_that_only_validation_has_gets_the_next_label(tmp_path):
    columns = {"boxes": Column("objects.bbox", "boxes", format="xywh", labels="objects.category")}
    roots = {"train": tmp_path / "a/images", "val": tmp_path / "b/images"}
    renamed = changed_coco(tmp_path / "b", setting("categories", "name", lambda name: name.replace("ant", "ape")))
    dm = whole(renamed, columns, image_root=roots)
    dm.train_dir = write_coco(tmp_path / "a", range(20, 30))

    assert_are_as_drawn(dm, {1: 3, 3: 1, 7: 2}.get)


def test_yolos_poses_may_have_no_marks(tmp_path):
    images = write_yolo(tmp_path, with_points=True)
    for path in (tmp_path / "labels/val").iterdir():
        lines = [line.split() for line in path.read_text().splitlines() if line]
        path.write_text("\n".join(" ".join([*line[:7], *line[8:10]]) for line in lines))
    columns = {name: Column("txt", name, format="yolo_xy") for name in ("boxes", "points")}
    (batch,) = whole(images, columns).val_dataloader()

    for name, points in zip(batch["key"], batch["points"], strict=True):
        drawn = [[[x, y, 1] for x, y, _ in points_of(box)] for _, box in objects_of(number(name))]
        np.testing.assert_allclose(points, np.reshape(drawn, (-1, 2, 3)), atol=1e-3)
    assert_are_as_drawn(whole(images, {"boxes": columns["boxes"]}))


def test_pack_takes_yolos_labels_along(tmp_path):
    wdsmodule.pack(write_yolo(tmp_path), tmp_path / "packed")
    (batch,) = whole(tmp_path / "packed", YOLO, extras=["name"]).val_dataloader()

    for name, boxes in zip(batch["name"], batch["boxes"], strict=True):
        np.testing.assert_allclose(boxes, np.reshape([box for _, box in objects_of(number(name))], (-1, 4)), atol=1e-3)


def test_boxes_that_are_joined_to_a_resized_pack_fit_it(tmp_path):
    write_table(tmp_path / "set", "xyxy").rename(table := tmp_path / "objects.csv")
    wdsmodule.pack(tmp_path / "set", tmp_path / "packed", target_type="none", resize=48)
    table.write_text(table.read_text().replace("file,", "name,"))
    columns = {"boxes": Column("boxes", "boxes", format="xyxy")}
    (batch,) = whole(tmp_path / "packed", columns, join={"path": table, "on": "name"}, extras=["name"]).val_dataloader()

    for name, boxes in zip(batch["name"], batch["boxes"], strict=True):
        np.testing.assert_allclose(boxes, np.reshape([box for _, box in objects_of(number(name))], (-1, 4)), atol=1e-3)


@pytest.mark.parametrize(
    ("path", "words"),
    [(".", "For YOLO, give a folder such as images/train"), ("data.yaml", "give the folders of images")],
)
def test_the_root_of_a_set_is_refused_with_the_path_that_works(tmp_path, path, words):
    write_files(tmp_path, {"data.yaml": "val: images/val", "images/a.png": encoded(scene(0))})

    with pytest.raises(ConfigError, match=words):
        whole(tmp_path / path, YOLO).setup("validate")


@pytest.mark.parametrize("table", ["rows.csv", "rows.jsonl"])
def test_an_empty_cell_hides_only_its_own_point(tmp_path, table):
    rows = {"rows.csv": "file,x0,y0,x1,y1\na.png,10,20,,\n"}
    rows["rows.jsonl"] = '{"file": "a.png", "x0": 10, "y0": 20, "x1": null, "y1": null}\n'
    rows["rows.csv"] += "b.png,1,2,3,4\n"
    rows["rows.jsonl"] += '{"file": "b.png", "x0": 1, "y0": 2, "x1": 3, "y1": 4}\n'
    write_files(tmp_path, {**rows, "a.png": encoded(scene(0)), "b.png": encoded(scene(1))})
    (batch,) = whole(
        tmp_path / table, {"face": Column(["x0", "y0", "x1", "y1"], "points", format="xy")}
    ).val_dataloader()

    assert batch["face"].tolist() == [[[10, 20, 1], [0, 0, 0]], [[1, 2, 1], [3, 4, 1]]]


def test_an_object_without_its_box_is_bad_and_one_without_points_is_not(tmp_path):
    def sample(n):
        objects = [{"bbox": [1, 2, 30, 40], "points": [[5, 6]]}, {"bbox": [3, 4, 50, 60]} if n != 3 else {"name": "x"}]
        return {"png": encoded(scene(n)), "json": {"objects": objects}}

    columns = {"boxes": Column("objects.bbox", "boxes", format="xyxy"), "points": Column("objects.points", "points")}
    dm = whole(write_shards(tmp_path, [30], sample), columns)
    points = [rows.tolist() for batch in dm.val_dataloader() for rows in batch["points"]]

    assert points == [[[[5, 6, 1]], [[0, 0, 0]]]] * 29
    assert [number(bad.key) for bad in dm.bad_samples] == [3]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_table_that_is_grouped_by_file_gives_its_lists_as_boxes(tmp_path, as_text):
    boxes = {"a.png": [[10 * n, 5, 10 * n + 8, 50 + n] for n in range(4)], "b.png": [[1, 2, 30, 40]]}
    rows = pandas.DataFrame(
        [(file, *box, str(box)) for file in boxes for box in boxes[file]], columns=[*"fltrb", "box"]
    )
    grouped = rows.groupby("f", as_index=False).agg(list).rename(columns={"f": "file"})
    write_files(tmp_path, {name: encoded(scene(0)) for name in boxes})
    grouped.drop(columns="box").assign(box=list(boxes.values())).to_csv(tmp_path / "rows.csv", index=False)
    columns = {"four": Column(list("ltrb"), "boxes", format="xyxy"), "one": Column("box", "boxes", format="xyxy")}
    (batch,) = whole(tmp_path / "rows.csv" if as_text else grouped, columns, image_root=tmp_path).val_dataloader()

    assert [[own.tolist() for own in batch[name]] for name in columns] == [list(boxes.values())] * 2


class Pedestrians(torch.utils.data.Dataset):
    """As in torchvision's tutorial. The centre crop drops the box at the left edge."""

    def __init__(self, counts):
        self.counts = counts

    def __len__(self):
        return len(self.counts)

    def __getitem__(self, n):
        boxes = np.array([[0, 0, 10, 10], [50, 40, 60, 60]])[: self.counts[n]]
        masks = np.zeros((len(boxes), HEIGHT, WIDTH), np.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = 1
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(HEIGHT, WIDTH)),
            "masks": tv_tensors.Mask(masks),
            "area": torch.from_numpy(masks).sum(dim=(1, 2)),
            "image_id": torch.tensor([n]),
            "orig_size": torch.tensor([HEIGHT, WIDTH]),
        }
        return Image.fromarray(scene(n)), target


@pytest.mark.parametrize("counts", [[1] * 4, [2] * 4, [2, 0, 1, 2]])
@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"val_transform": v2.CenterCrop(64), "recipe": None}])
def test_what_belongs_to_a_box_leaves_with_it_and_what_belongs_to_the_image_stays(counts, options):
    kinds = {"boxes": "boxes", "masks": "mask", "area": "plain", "image_id": "plain", "orig_size": "plain"}
    columns = {name: Column(f"target.{name}", kind) for name, kind in kinds.items()}
    (batch,) = whole(Pedestrians(counts), columns, **{"recipe": "crop", "image_size": 64, **options}).val_dataloader()

    for n, count in enumerate(counts):
        sample = batch[n] if "collate_fn" in options else {name: batch[name][n] for name in kinds}
        assert sample["boxes"].tolist() == [[18, 24, 28, 44]] * (count == 2)
        assert (sample["masks"].shape, sample["masks"].dtype) == ((count == 2, 64, 64), torch.uint8)
        assert sample["masks"][:, 24:44, 18:28].sum(dim=(1, 2)).tolist() == list(map(int, sample["area"]))
        assert list(map(int, sample["area"])) == [200] * (count == 2)
        assert (sample["image_id"], sample["orig_size"]) == ([n], [HEIGHT, WIDTH])


def test_pack_keeps_the_rare_image_with_several_labels(tmp_path):
    shards = write_shards(tmp_path / "set", [100], lambda n: {"png": png(n), "json": {"labels": [1] * (1 + (n == 51))}})

    assert wdsmodule.pack(shards, tmp_path / "packed")["samples"] == 100
