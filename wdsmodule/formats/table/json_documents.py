"""Tables that are one JSON document: an array of records, an object of them, EDM's labels and COCO's captions."""

from __future__ import annotations

import json
from typing import Any

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import UNNAMED_TARGET, is_media

TableRow = dict[str, Any]


def json_records(text: str, path: str) -> list[TableRow] | None:
    """None means JSON Lines under this suffix."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) == "Extra data":
            return None
        raise ConfigError(f"{path} is no valid JSON: {error}. Write it again.") from None
    records = _records_of_object(document, path) if isinstance(document, dict) else document
    for number, record in enumerate(records if isinstance(records, list) else [None], start=1):
        if not isinstance(record, dict):
            raise ConfigError(f"{path}: entry {number} is no object. Write an array with one object for each sample.")
    return records


def _records_of_object(document: dict[str, Any], path: str) -> list[Any]:
    if isinstance(pairs := document.get("labels"), list):
        return [{"file_name": pair[0], "label": pair[1]} if _is_pair(pair) else pair for pair in pairs]
    if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
        return _coco_captions(document, path)
    column = "file_name" if all(map(is_media, document)) else "key"
    if column == "key" and len(set(map(type, document.values()))) > 1:
        raise ConfigError(f"{path} is an object with values of several kinds, and so no mapping from keys to records.")
    return [
        {**value, column: key} if isinstance(value, dict) else {column: key, UNNAMED_TARGET: value}
        for key, value in document.items()
    ]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _coco_captions(document: dict[str, Any], path: str) -> list[TableRow]:
    """Return a row for each image, with all its captions."""
    captions: dict[Any, list[str]] = {}
    try:
        for annotation in document["annotations"]:
            captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
        return [{**image, "captions": captions.get(image["id"])} for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise ConfigError(f"{path} has COCO's layout, of which only captions are read, but lacks {error}.") from None
