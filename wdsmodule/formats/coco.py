"""COCO's annotations as a table with a row for each image."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from wdsmodule.errors import ConfigError

_NOT_KEPT = ("segmentation", "image_id")  # polygons are most of such a file, and are not read

_Entry = dict[str, Any]


def is_coco(document: dict[str, Any]) -> bool:
    """A set to predict on has no annotations."""
    images = document.get("images")
    return isinstance(images, list) and isinstance(document.get("annotations", document.get("categories")), list)


def coco_rows(document: dict[str, Any], path: str) -> list[_Entry]:
    """A row has its image's `captions`, or else its `objects` and its `crowds`, each as a mapping of lists."""
    annotations = document.get("annotations", [])
    try:
        images = _with_annotations(document["images"], annotations, path)
        if annotations and "caption" in annotations[0]:
            return [{**image, "captions": [entry["caption"] for entry in entries] or None} for image, entries in images]
        names = {str(category["id"]): category.get("name") for category in document.get("categories", ())}
        fields = dict.fromkeys(name for entry in annotations for name in entry if name not in _NOT_KEPT)
        fields = {"bbox": None, "category_id": None, **fields, **({"category": None} if names else {})}
        return [{**image, **_objects(entries, fields, names)} for image, entries in images]
    except (KeyError, TypeError) as error:
        raise ConfigError(f"{path} has COCO's layout, but lacks {error}. Write it again.") from None


def _with_annotations(images: list[_Entry], annotations: list[_Entry], path: str) -> list[tuple[_Entry, list[_Entry]]]:
    """Converters write an id as a number in one place and as text in another. A subset may list only some images."""
    of_image, file_of_id = defaultdict(list), dict[str, Any]()
    for annotation in annotations:
        of_image[str(annotation["image_id"])].append(annotation)
    for image in images:
        file = image.get("file_name")
        if file_of_id.setdefault(id := str(image["id"]), file) != file and id in of_image:
            raise ConfigError(
                f"{path} gives {file_of_id[id]!r} and {file!r} the same id, {id}. Number the images anew."
            )
    if images and annotations and of_image.keys().isdisjoint(file_of_id):
        raise ConfigError(
            f"{path} has annotations, but no image has their image_id, such as {min(of_image)}. Correct it."
        )
    return [(image, of_image[str(image["id"])]) for image in images]


def _is_crowd(entry: _Entry) -> bool:
    return str(entry.get("iscrowd")).lower() in ("1", "1.0", "true")


def _objects(annotations: list[_Entry], fields: dict[str, None], names: dict[str, str]) -> _Entry:
    entries = [
        {"category": names.get(str(entry["category_id"])), **entry, "bbox": entry["bbox"]} for entry in annotations
    ]
    for entry in (entry for entry in entries if entry.get("keypoints")):
        entry["keypoints"] = [entry["keypoints"][start : start + 3] for start in range(0, len(entry["keypoints"]), 3)]
    objects = [entry for entry in entries if not _is_crowd(entry)]
    crowds = [entry for entry in entries if _is_crowd(entry)]
    return {
        "objects": {name: [entry.get(name) for entry in objects] for name in fields},
        "crowds": {name: [entry[name] for entry in crowds] for name in ("bbox", "category_id")},
    }
