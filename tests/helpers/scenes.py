"""Scenes whose boxes and points are marked in their own pixels.

An object is a red rectangle, whose level says its label. Its points are a green dot on its left and a blue one on its
right, and its green and blue are otherwise 0.
"""

import json
import math

import numpy as np

from tests.helpers.making import encoded, key, write_files

HEIGHT, WIDTH = 96, 128
LABELS = (1, 3, 7)  # with gaps, as COCO's ids have
NAMES = {1: "ant", 3: "bee", 7: "cat"}
LEVEL_OF_LABEL = {1: 100, 3: 170, 7: 240}
_DOT = 6  # pixels


def objects_of(n):
    """Return each object's label and its left, top, right and bottom. Every fifth scene is empty."""
    rng, objects = np.random.default_rng(n), []
    for place in rng.permutation(3)[: 0 if n % 5 == 4 else 1 + n % 3].tolist():
        left, top = 42 * place + int(rng.integers(2, 8)), int(rng.integers(2, 50))
        right, bottom = left + int(rng.integers(26, 33)), top + int(rng.integers(20, 40))
        objects.append((LABELS[(place + n) % 3], (left, top, right, bottom)))
    return objects


def points_of(box):
    left, top, right, bottom = box
    return [[left + 7, top + 7, 2], [right - 7, bottom - 7, 1]]


def scene(n):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for label, box in objects_of(n):
        pixels[box[1] : box[3], box[0] : box[2], 0] = LEVEL_OF_LABEL[label]
        for channel, (x, y, _) in enumerate(points_of(box), start=1):
            pixels[y - _DOT // 2 : y + _DOT // 2, x - _DOT // 2 : x + _DOT // 2, channel] = 255
    return pixels


def annotated(n):
    """Return a sample of a shard."""
    labels, boxes = [label for label, _ in objects_of(n)], [box for _, box in objects_of(n)]
    ids = [10 * n + label for label in labels]
    objects = {"bbox": boxes, "label": labels, "points": list(map(points_of, boxes)), "id": ids}
    return {"png": encoded(scene(n)), "json": {"objects": objects}}


COLUMNS = {
    "boxes": {"key": "objects.bbox", "kind": "boxes", "format": "xyxy", "labels": "objects.label"},
    "points": {"key": "objects.points", "kind": "points"},
}


def as_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_coco(root, numbers):
    images = [{"id": 1000 + n, "file_name": f"{key(n)}.png", "height": HEIGHT, "width": WIDTH} for n in numbers]
    crowd = {"image_id": 1000 + numbers[0], "category_id": 1, "bbox": [0, 0, 9, 9], "iscrowd": 1, "segmentation": {}}
    annotations = [
        {
            "image_id": 1000 + n,
            "category_id": label,
            "bbox": as_xywh(box),
            "keypoints": [value for point in points_of(box) for value in point],
            "iscrowd": 0,
            "segmentation": [[0, 0, 1, 1, 2, 0]],
        }
        for n in numbers
        for label, box in objects_of(n)
    ]
    categories = [{"id": label, "name": name} for label, name in NAMES.items()]
    document = {"images": images, "annotations": [crowd, *annotations], "categories": categories}
    files = {f"images/{key(n)}.png": encoded(scene(n)) for n in numbers}
    return write_files(root, {"instances.json": json.dumps(document), **files}) / "instances.json"


def yolo_text(n, with_points=False):
    lines = []
    for label, box in objects_of(n):
        left, top, width, height = as_xywh(box)
        numbers = [(left + width / 2) / WIDTH, (top + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT]
        numbers += [value for x, y, mark in points_of(box) for value in (x / WIDTH, y / HEIGHT, mark)] * with_points
        lines.append(" ".join(map(str, [label, *numbers])))
    return "\n".join(lines) + "\n"


def levels_of(dm, image):
    return (dm.denormalize(image) * 255).numpy()


def _extent(is_inside):
    rows, columns = np.nonzero(is_inside)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_boxes_fit(levels, boxes, labels, tolerance=2.5, *, are_tight=True, are_all=True):
    """Compare the boxes with the pixels. A box that was turned may be wider than its object."""
    assert boxes.canvas_size == levels.shape[1:]
    assert (boxes.format.value, str(boxes.dtype), str(labels.dtype)) == ("XYXY", "torch.float32", "torch.int64")
    box_of_label = dict(zip(labels.tolist(), boxes.numpy(), strict=True))
    for label, level in LEVEL_OF_LABEL.items():
        is_flat = abs(levels[0] - level) < 3
        is_inside = is_flat[1:, 1:] & is_flat[:-1, :-1] & is_flat[1:, :-1] & is_flat[:-1, 1:]
        box = box_of_label.get(label)
        if is_inside.sum() < 30:  # at most a sliver is left, or the blurred edge of a lighter object
            assert box is None or not are_tight or (box[2:] - box[:2]).min() < 6 + 2 * tolerance
            continue
        if box is None and not are_all:
            continue
        assert box is not None, f"the object {label} has no box"
        gaps = (np.add(_extent(is_inside), 0.5) - box) * [1, 1, -1, -1]
        assert gaps.min() >= -tolerance / 2, (label, gaps)
        assert gaps.max() <= 0.5 + tolerance or not are_tight, (label, gaps)


def assert_points_fit(levels, points):
    """Each visible point lies on its own dot, and the others are zeros."""
    for one_object in points.reshape(-1, 2, 3).tolist():
        for x, y, mark in one_object:
            if mark:
                # A point on the border of two pixels, as at a crop's edge, belongs to either.
                rows, columns = (slice(max(0, math.ceil(place) - 1), int(place) + 1) for place in (y, x))
                assert levels[3 - int(mark), rows, columns].max() > 127, (x, y, mark)
            else:
                assert (x, y) == (0, 0)
