"""Opening a path for a command, which unlike a DataModule is not told what kind of target to expect."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Literal

from wdsmodule.config.rules import PathName
from wdsmodule.config.sections import Reading, TargetType
from wdsmodule.dataset.catalog import Catalog
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.probe import probe
from wdsmodule.dataset.reader import Reader
from wdsmodule.dataset.scan import measure_labels
from wdsmodule.errors import ConfigError, DataWarning, NoLabels
from wdsmodule.formats.names import CAPTION_KEYS, column_name
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.ids import spread
from wdsmodule.sample import Limits
from wdsmodule.storage.cache import Cache

Split = Literal["train", "val", "test", "all"]


def read_options(
    cache_dir: PathName | None = None, *, max_pixels: int | None = None, **reading: str | Path | None
) -> ReadOptions:
    limits = None if max_pixels is None else Limits(max_pixels=max_pixels)
    return ReadOptions.of(Reading.of({**reading, "limits": limits}), Cache(cache_dir))


def split_name(split: Split) -> str | None:
    return None if split == "all" else split


def open_catalog(path: PathName, options: ReadOptions, target_type: TargetType | None, split: Split) -> Catalog:
    options = options.changed(target_type=target_type or detect_target_type(path, options, split))
    return Catalog(options, [(path, split_name(split))])


def _first_source(path: PathName, options: ReadOptions, split: Split) -> Source:
    """Open the first source that `path` names; of remote shards, only the first."""
    return Catalog(options).find(path, split_name(split))[0].first_shard().open(recount=True)


def detect_target_type(path: PathName, options: ReadOptions, split: Split) -> TargetType:
    as_labels, as_captions = options.changed(target_type="c2i"), options.changed(target_type="t2i")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the reading that is chosen gives its own
        try:
            source = _first_source(path, as_labels, split)
        except NoLabels:
            return "none"
        labelled = len(source) > 0 and not probe(source, as_labels).no_target
        no_caption = probe(_first_source(path, as_captions, split), as_captions).no_target
    captioned = len(source) > 0 and not no_caption
    has_lone_folder = source.contents.class_folders and len(source.contents.classes or ()) == 1
    if not labelled or (has_lone_folder and (captioned or source.storage.shards)):
        if options.reading.target_key and not captioned:
            raise ConfigError(no_caption)
        return "t2i" if captioned else "none"
    return "t2i" if captioned and _labels_look_like_text(source, as_labels) else "c2i"


def _labels_look_like_text(source: Source, options: ReadOptions) -> bool:
    if column_name((options.reading.target_key or "").rpartition(":")[2]) in CAPTION_KEYS:
        return True
    if source.contents.classes is not None:
        return False
    labels = measure_labels(source, Reader.of(options, source.contents), spread(len(source), 64))
    phrases = {label for label in labels if label and " " in label}
    return 2 * len(phrases) > len(labels)


def refuse_overlap(dataset: Dataset, out: Path) -> None:
    """Output among the input would become part of it."""
    target = out.resolve()
    for source in (part.source for part in dataset.parts):
        tree = source.storage.tree
        is_inside_tree = tree is not None and target.is_relative_to(Path(tree).resolve())
        shards = [Path(file.location.url) for file in source.storage.shards if file.location.kind == "local"]
        directories = {parent for path in shards for parent in (path.resolve().parent, path.parent.resolve())}
        if is_inside_tree or directories & {target, target / "train", target / "val"}:
            raise ConfigError(f"{out} is where the input {source.origin} lies. Choose a directory apart from it.")
