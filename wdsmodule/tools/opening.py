"""Opening a path for a command, which unlike a DataModule is not told what kind of target to expect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from wdsmodule.config.rules import PathName
from wdsmodule.config.split_config import configs_of, parse_argument
from wdsmodule.dataset.dataset import Dataset, ProbedSource
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, DataWarning, NoLabels
from wdsmodule.formats.names import CAPTION_KEYS, column_name
from wdsmodule.kinds.targets import Classified, TargetType
from wdsmodule.schema.infer import Inference, NoTargetFound

Split = Literal["train", "val", "test", "all"]


def read_as(split: Split) -> str:
    """Return the split whose arguments a command's path is given as."""
    return "train" if split == "all" else split


def open_splits(
    path: PathName, split: Split, doubts: Doubts | None = None, /, *, max_pixels: int | None = None, **arguments: Any
) -> Splits:
    """`arguments` are a DataModule's. Without a `target_type`, that is detected."""
    arguments["limits"] = None if max_pixels is None else {"max_pixels": max_pixels}
    target_type = arguments.get("target_type") or detected_target_type(path, split, arguments)
    return _splits(path, split, {**arguments, "target_type": target_type}, doubts or Doubts())


def _splits(path: PathName, split: Split, arguments: Mapping[str, Any], doubts: Doubts) -> Splits:
    arguments = {**arguments, f"{read_as(split)}_dir": path, "output": "dict"}
    parsed = {name: parse_argument(name, value) for name, value in arguments.items()}
    return Splits(configs_of(parsed), doubts, takes_all_splits=split == "all")


def _first_source(path: PathName, split: Split, arguments: Mapping[str, Any], target_type: TargetType) -> ProbedSource:
    """Probe the first source that `path` names; of remote shards, only the first."""
    doubts = Doubts(only_collects=True)  # the reading that is chosen raises its own
    splits = _splits(path, split, {**arguments, "target_type": target_type}, doubts)
    unopened = splits.find(path, read_as(split))[0]
    return splits.opener.probed(unopened, unopened.source.first_shard().open(recount=True))


def detected_target_type(path: PathName, split: Split, arguments: Mapping[str, Any]) -> TargetType:
    labelled = captioned = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # these too come again with the reading that is chosen
        try:
            with suppress(NoTargetFound):
                labelled = _first_source(path, split, arguments, "c2i")
            captioned = _first_source(path, split, arguments, "t2i")
        except NoLabels:
            return "none"
        except NoTargetFound:
            if arguments.get("target_key") and labelled is None:
                raise
    if not labelled or (_has_lone_folder(labelled) and (captioned or labelled.source.shards)):
        return "t2i" if captioned else "none"  # one folder around captioned images, or around all of a tar, is no class
    return (
        "t2i" if captioned and _labels_look_like_text(labelled.inference, arguments.get("target_key") or "") else "c2i"
    )


def _has_lone_folder(probed: ProbedSource) -> bool:
    layout = probed.inference.layout
    return layout.by_name and len(layout.classes or ()) == 1


def _labels_look_like_text(inference: Inference, target_key: str) -> bool:
    kind = inference.target.kind
    has_sentences = isinstance(kind, Classified) and kind.has_sentences and inference.layout.classes is None
    return has_sentences or column_name(target_key.rpartition(":")[2]) in CAPTION_KEYS


def refuse_overlap(dataset: Dataset, out: Path) -> None:
    """Output among the input would become part of it."""
    target = out.resolve()
    for source in (part.source for part in dataset.parts):
        tree = source.storage.tree
        is_inside_tree = tree is not None and target.is_relative_to(Path(tree).resolve())
        shards = [Path(file.location.url) for file in source.shards if file.location.kind == "local"]
        directories = {parent for path in shards for parent in (path.resolve().parent, path.parent.resolve())}
        if is_inside_tree or directories & {target, target / "train", target / "val"}:
            raise ConfigError(f"{out} is where the input {source.origin} lies. Choose a directory apart from it.")
