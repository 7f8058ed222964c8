"""What a command reads: a path, whose kind of target has to be detected, or a LightningCLI config."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wdsmodule.config.rules import PathName
from wdsmodule.config.split_config import configs_of, parse_argument
from wdsmodule.dataset.dataset import Dataset, ProbedSource
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, DataWarning, NoLabels
from wdsmodule.formats.names import CAPTION_KEYS, column_name, split_of
from wdsmodule.kinds.targets import Classified, TargetType
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.infer import Inference, NoTargetFound
from wdsmodule.storage.secrets import holds_secret, redact
from wdsmodule.text import decode_text

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

Split = Literal["train", "val", "test", "all"]

_OTHER_SECTIONS = {"trainer", "model", "optimizer", "lr_scheduler", "seed_everything", "ckpt_path"}
_PLANES = re.compile(r"\w+\[\d+(, \d+){2,3}\]")
_STACK_OF_PLANES = re.compile(r"\w+\[\d+, \d+, \d+, \d+\]")  # one axis more than channels, height and width


def read_as(split: Split) -> str:
    """Return the split whose arguments a command's path is given as."""
    return "train" if split == "all" else split


def command_doubts(allow: Sequence[str] | None) -> Doubts:
    """A command copies images as they are stored, so their depth and the values of masks need no doubt."""
    return Doubts(parse_argument("allow", allow or []), is_command=True, ignored=("deep_images", "mask_values"))


def open_splits(
    path: PathName,
    split: Split,
    doubts: Doubts,
    /,
    *,
    keeps_all_files: bool = False,
    max_pixels: int | None = None,
    **arguments: Any,
) -> Splits:
    """`arguments` are a DataModule's. The `target_type` is detected unless it is given."""
    arguments["limits"] = None if max_pixels is None else {"max_pixels": max_pixels}
    target_type = arguments.get("target_type") or detected_target_type(path, split, {**arguments, "join": None})
    return _splits(path, split, {**arguments, "target_type": target_type}, doubts, keeps_all_files=keeps_all_files)


def _splits(
    path: PathName, split: Split, arguments: Mapping[str, Any], doubts: Doubts, *, keeps_all_files: bool = False
) -> Splits:
    arguments = {**arguments, f"{read_as(split)}_dir": path, "output": "dict"}
    parsed = {name: parse_argument(name, value) for name, value in arguments.items()}
    return Splits(configs_of(parsed), doubts, takes_all_splits=split == "all", keeps_all_files=keeps_all_files)


def _first_source(path: PathName, split: Split, arguments: Mapping[str, Any], target_type: TargetType) -> ProbedSource:
    """Probe the first source that `path` names; of remote shards, only the first."""
    doubts = Doubts(only_collects=True)  # the doubts come again when the data is opened for good
    splits = _splits(path, split, {**arguments, "target_type": target_type}, doubts)
    unopened = splits.find(path, read_as(split))[0]
    return splits.opener.probed(unopened, unopened.source.first_shard().open(recount=True))


def detected_target_type(path: PathName, split: Split, arguments: Mapping[str, Any]) -> TargetType:
    labelled = captioned = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # they come again when the data is opened for good
        try:
            with suppress(NoTargetFound):
                labelled = _first_source(path, split, arguments, "c2i")
            captioned = _first_source(path, split, arguments, "t2i")
        except NoLabels:
            return "none"
        except NoTargetFound:
            if arguments.get("target_key") and labelled is None:
                raise
    if labelled and not arguments.get("target_key") and _has_a_label_for_each_object(labelled.inference.target):
        labelled = None
    if not labelled or (_has_lone_folder(labelled) and (captioned or labelled.source.shards)):
        return "t2i" if captioned else "none"  # one folder around captioned images, or around all of a tar, is no class
    if captioned and _labels_look_like_text(labelled.inference, arguments.get("target_key") or ""):
        return "t2i"
    return "c2i"


def _has_lone_folder(probed: ProbedSource) -> bool:
    layout = probed.inference.layout
    return layout.by_name and len(layout.classes or ()) == 1


def _has_a_label_for_each_object(target: SourceColumn) -> bool:
    """Lists in "labels" may all have one entry among the probed samples, and more in others."""
    return target.holds_lists and target.origin.endswith("labels")


def _labels_look_like_text(inference: Inference, target_key: str) -> bool:
    kind = inference.target.kind
    has_sentences = isinstance(kind, Classified) and kind.has_sentences and inference.layout.classes is None
    return has_sentences or column_name(target_key.rpartition(":")[2]) in CAPTION_KEYS


def refuse_overlap(dataset: Dataset, out: Path) -> None:
    """Refuse an output directory among the input's files, since what is written there would become input."""
    target = out.resolve()
    for source in (part.source for part in dataset.parts):
        tree = source.storage.tree
        is_inside_tree = tree is not None and target.is_relative_to(Path(tree).resolve())
        shards = [Path(file.location.url) for file in source.shards if file.location.kind == "local"]
        directories = {parent for path in shards for parent in (path.resolve().parent, path.parent.resolve())}
        if is_inside_tree or directories & {target, target / "train", target / "val"}:
            raise ConfigError(f"{out} is where the input {source.origin} lies. Choose a directory apart from it.")


def is_config(path: str | Path) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.fspath(path).lower().endswith((".yaml", ".yml"))


def load_datamodule(path: str | Path, *overlays: str | Path) -> ImageDataModule:
    """Read the `data` sections as LightningCLI does, where later files change what earlier ones set."""
    import yaml
    from jsonargparse import ArgumentError, ArgumentParser

    from wdsmodule.lightning.image import ImageDataModule

    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(ImageDataModule, "data", required=True, fail_untyped=False)
    try:
        sections = [section for file in (path, *overlays) if (section := _data_section(file)) is not None]
        if not sections:
            raise ValueError("it has no data section. Give a LightningCLI config.")
        parsed = parser.parse_object({"data": {"class_path": "wdsmodule.ImageDataModule", **sections[0]}})
        for section in sections[1:]:
            parsed = parser.parse_object({"data": section}, parsed)
        return parser.instantiate(parsed).data
    except (ArgumentError, yaml.YAMLError, ValueError) as error:
        files = " with ".join(map(str, (path, *overlays)))
        raise ConfigError(f"{files} is no valid config: {redact(str(error))}") from None


def _data_section(path: str | Path) -> dict[str, Any] | None:
    """Return a config's `data` section. A file that is meant for `--data` holds nothing but that section."""
    import yaml

    document = yaml.safe_load(decode_text(Path(path).read_bytes())[0])
    section = document.get("fit", document) if isinstance(document, dict) else None
    if not isinstance(section, dict) or section.keys() <= _OTHER_SECTIONS:
        return None
    section = section.get("data", section)
    if not isinstance(section, dict):
        return None
    return section if {"class_path", "init_args"} & section.keys() else {"init_args": section}


def suggested_yaml(
    path: str | Path, split: Split, seen_splits: set[str], given: dict[str, Any], report: dict[str, Any]
) -> str:
    import yaml

    text = os.fspath(path)
    shown = redact(text) if holds_secret(text) else text
    target_type, formats = report["target_type"], report["formats"]
    split_name = read_as(split)
    arguments: dict[str, Any] = {f"{split_name}_dir": shown}
    if split_name == "train" and {"train", "val"} <= seen_splits:
        arguments["val_dir"] = shown
    elif split_name == "train" and (beside := _validation_beside(Path(text))):
        arguments["val_dir"] = str(beside)
    arguments["target_type"] = target_type
    arguments |= {name: value for name, value in given.items() if value}
    if formats and all(map(_STACK_OF_PLANES.fullmatch, formats)):
        arguments["stored_augmentations"] = True
    if len(formats) > 1 and all(map(_PLANES.fullmatch, formats)):
        arguments["recipe"] = "aspect_buckets"
    kind = "ImageDataModule" if target_type == "c2i" else "GenericDataModule"
    document = {"data": {"class_path": f"wdsmodule.{kind}", "init_args": arguments}}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)


def _validation_beside(train: Path) -> Path | None:
    """Return `pets/val` for `pets/train`, and `val.csv` for `train.csv`."""
    if not os.path.exists(train) or split_of(train.name) != "train":
        return None
    candidates = (train.with_name(train.name.replace("train", word)) for word in ("val", "valid", "validation"))
    return next((candidate for candidate in candidates if candidate != train and candidate.exists()), None)
