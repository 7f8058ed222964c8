"""Opening a path for a command, which unlike a DataModule is not told what kind of target to expect."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from wdsmodule.dataset.catalog import Catalog
from wdsmodule.dataset.classes import as_number
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.probe import probe
from wdsmodule.dataset.scan import measure_labels
from wdsmodule.errors import ConfigError, DataWarning
from wdsmodule.formats.detection import Spec
from wdsmodule.formats.names import CAPTION_KEYS, column_name
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.formats.tar.source import ShardList
from wdsmodule.ids import Ids
from wdsmodule.sample import Limits
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import local_path

TargetType = Literal["c2i", "t2i", "none"]
Split = Literal["train", "val", "test", "all"]


def read_options(
    cache_dir: str | os.PathLike[str] | None,
    image_key: str | None,
    target_key: str | None = None,
    image_root: str | os.PathLike[str] | None = None,
    max_pixels: int | None = None,
    webdataset: bool | None = None,
) -> ReadOptions:
    return ReadOptions(
        cache=Cache(cache_dir),
        limits=Limits() if max_pixels is None else Limits(max_pixels=max_pixels),
        webdataset=webdataset,
        image_key=image_key,
        target_key=target_key,
        image_root=None if image_root is None else local_path(os.fspath(image_root)),
    )


def split_name(split: Split) -> str | None:
    return None if split == "all" else split


def open_path(
    path: Spec, options: ReadOptions, target_type: TargetType | None, split: Split, classes: Sequence[str] | None = None
) -> tuple[Catalog, Dataset]:
    options = replace(options, target_type=target_type or detect_target_type(path, options, split))
    catalog = Catalog(options, [(path, split_name(split))], classes)
    dataset = catalog.dataset(path, split_name(split))
    assert dataset is not None  # shards without counts have been counted
    return catalog, dataset


def first_source(path: Spec, options: ReadOptions, split: Split) -> tuple[Catalog, Source]:
    """Open the first source that `path` names; of remote shards, only the first."""
    catalog = Catalog(options, [])
    found = catalog.find(path, split_name(split))[0]
    if isinstance(found, ShardList) and found.files[0].location.kind != "local":
        found = replace(found, files=found.files[:1], counts={})
    source = catalog.open(found, count=True, recount=True)
    assert source is not None
    return catalog, source


def detect_target_type(path: Spec, options: ReadOptions, split: Split) -> TargetType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the reading that is chosen gives its own
        catalog, source = first_source(path, replace(options, target_type="c2i"), split)
        labelled = len(source) and not probe(source, catalog.picker(source)).no_target
        texts = measure_labels(source, catalog.picker(source), spread(len(source), 64)) if labelled else []
        lone_folder = source.class_folders and len(source.classes or ()) == 1
        catalog, captions = first_source(path, replace(options, target_type="t2i"), split)
        captioned = len(source) and not probe(captions, catalog.picker(captions)).no_target
    if not labelled or (lone_folder and (captioned or source.backend == "shards")):
        if options.target_key and not captioned:
            raise ConfigError(probe(captions, catalog.picker(captions)).no_target)
        return "t2i" if captioned else "none"
    named_like_text = column_name((options.target_key or "").rpartition(":")[2]) in CAPTION_KEYS
    words = [text for text in texts if text and as_number(text) is None]
    reads_like_text = source.classes is None and 2 * sum(" " in text for text in set(words)) > len(texts)
    return "t2i" if captioned and (named_like_text or reads_like_text) else "c2i"


def spread(total: int, most: int) -> Ids:
    return np.unique(np.linspace(0, total - 1, min(total, most)).astype(np.int64))


def chunks(start: int, stop: int, size: int) -> Iterator[Ids]:
    return (np.arange(first, min(first + size, stop)) for first in range(start, stop, size))
