"""COCO's annotations as a table with a row for each image."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from wdsmodule.errors import ConfigError

_NOT_KEPT = ("segmentation", "image_id")  # polygons are most of such a file, and are not read

_Entry = dict[str, Any]


def coco_rows(document: dict[str, Any], path: str) -> list[_Entry]:
    """A row has its image's `captions`, or else its `objects` and its `crowds`, each as a mapping of lists."""
    annotations, of_image = document["annotations"], defaultdict(list)
    try:
        for annotation in annotations:
            of_image[annotation["image_id"]].append(annotation)
        if annotations and "caption" in annotations[0]:
            captions = {image: [entry["caption"] for entry in entries] for image, entries in of_image.items()}
            return [{**image, "captions": captions.get(image["id"])} for image in document["images"]]
        names = {category["id"]: category.get("name") for category in document.get("categories", ())}
        fields = dict.fromkeys(name for entry in annotations for name in entry if name not in _NOT_KEPT)
        fields = {"bbox": None, "category_id": None, **fields, **({"category": None} if names else {})}
        return [{**image, **_objects(of_image[image["id"]], fields, names)} for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise ConfigError(f"{path} has COCO's layout, but lacks {error}. Write it again.") from None


def _objects(annotations: list[_Entry], fields: dict[str, None], names: dict[Any, str]) -> _Entry:
    entries = [{"category": names.get(entry["category_id"]), **entry, "bbox": entry["bbox"]} for entry in annotations]
    for entry in (entry for entry in entries if entry.get("keypoints")):
        entry["keypoints"] = [entry["keypoints"][start : start + 3] for start in range(0, len(entry["keypoints"]), 3)]
    objects = [entry for entry in entries if not entry.get("iscrowd")]
    crowds = [entry for entry in entries if entry.get("iscrowd")]
    return {
        "objects": {name: [entry.get(name) for entry in objects] for name in fields},
        "crowds": {name: [entry[name] for entry in crowds] for name in ("bbox", "category_id")},
    }
