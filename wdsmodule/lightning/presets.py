"""DataModules that only set defaults. Every other argument is ImageDataModule's."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, ClassVar

from wdsmodule.config import rules
from wdsmodule.doubts import Remark
from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.format import Directory
from wdsmodule.formats.names import is_shard, is_split_name, split_of, suffix
from wdsmodule.formats.source import ReadOptions
from wdsmodule.formats.volume import volume_of
from wdsmodule.lightning.argument_types import (
    NamedPathArgument,
    PathArgument,
    RecipeArgument,
    SizeArgument,
    TargetTypes,
)
from wdsmodule.lightning.image import ImageDataModule
from wdsmodule.lightning.unsaved import refuse_unsaved
from wdsmodule.schema.classes import ClassList
from wdsmodule.schema.imagenet import TRAIN_TAR, VAL_TAR, synsets
from wdsmodule.storage.cache import Cache
from wdsmodule.storage.location import parse

_IMAGENET_COUNTS = {"train": 1_281_167, "val": 50_000}


class ImageFolderDataModule(ImageDataModule):
    """Insists on image files, never shards."""

    def __init__(
        self,
        train_dir: PathArgument | None = None,
        val_dir: NamedPathArgument | None = None,
        batch_size: int | None = None,
        num_workers: int = 4,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("webdataset", None):
            raise ConfigError("ImageFolderDataModule reads files, but webdataset=True. Use ImageDataModule for shards.")
        super().__init__(train_dir, val_dir, batch_size, num_workers, webdataset=False, **kwargs)


class GenericDataModule(ImageDataModule):
    """For generative models: the `adm` recipe at 256 pixels, with labels, captions or no target.

    Args:
        image_size: The side of each crop that train_crop_size and val_crop_size do not set. By default 256.
        recipe: How an image becomes a tensor. By default "adm".
    """

    _defaults: ClassVar[dict[str, Any]] = {"recipe": "adm", "image_size": 256, "exif_transpose": True}

    def __init__(
        self,
        train_dir: PathArgument | None = None,
        val_dir: NamedPathArgument | None = None,
        target_type: TargetTypes = "c2i",
        image_size: SizeArgument | None = None,
        *,
        recipe: RecipeArgument | None = None,
        train_crop_size: SizeArgument | None = None,
        val_crop_size: SizeArgument | None = None,
        **kwargs: Any,
    ) -> None:
        has_crop_size = train_crop_size is not None or val_crop_size is not None
        super().__init__(
            train_dir,
            val_dir,
            target_type=target_type,
            recipe=recipe,
            image_size=None if has_crop_size else image_size,
            train_crop_size=train_crop_size or (image_size if has_crop_size else None),
            val_crop_size=val_crop_size or (image_size if has_crop_size else None),
            **kwargs,
        )


class ImageNetDataModule(ImageDataModule):
    """ImageNet-1k as the Hub's Parquet, the original tars, shards, class folders or Kaggle's download.

    EXIF is ignored, as in published results. There are 1,000 classes. With `num_classes=None`, which a config passes
    unless you set it, there are as many as the data names.

    Args:
        root: The directory or URL that holds the splits, or the class folders of a set to validate on.
        val_dir: Validate on this in the place of root's own split, such as ImageNet-A, -R or -V2.
        recipe: How an image becomes a tensor. By default "torchvision_v1".
        exif_transpose: Whether to turn images as their EXIF orientation says. By default they are not.
    """

    _defaults: ClassVar[dict[str, Any]] = {"recipe": "torchvision_v1", "num_classes": 1000, "exif_transpose": False}
    _preset_arguments = ("root",)

    def __init__(
        self,
        root: str | Path,
        batch_size: int | None = None,
        num_workers: int = 4,
        *,
        val_dir: NamedPathArgument | None = None,
        recipe: RecipeArgument | None = None,
        exif_transpose: bool | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unsaved({"root": root, **kwargs})
        self._root = root
        self._derived_arguments = ("train_dir",) if val_dir is not None else ("train_dir", "val_dir")
        train_dir, val_dir_in_root = _imagenet_splits(rules.path("root", root), kwargs.get("cache_dir"))
        if val_dir is None and not kwargs.get("val_split"):
            val_dir = val_dir_in_root
        # Not in the signature, from which a printed config would hand it on to other classes.
        has_usual_count = "num_classes" not in kwargs or kwargs["num_classes"] == 1000
        if has_usual_count:
            kwargs["num_classes"] = None if kwargs.get("classes") else 1000
        super().__init__(
            train_dir,
            val_dir,
            batch_size,
            num_workers,
            recipe=recipe,
            exif_transpose=exif_transpose,
            **kwargs,
        )
        self._loaders.class_lists.published = ClassList(synsets(), len(synsets()), owner="ImageNet-1k")

    @property
    def root(self) -> str | Path:
        return self._root

    @root.setter
    def root(self, root: str | Path) -> None:
        self._root = root
        if "_arguments" in vars(self):  # a subclass may assign it before it calls our constructor
            self.train_dir, val_dir = _imagenet_splits(root, self.cache_dir)
            if "val_dir" in self._derived_arguments:
                self.val_dir = None if self.val_split else val_dir

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        if stage not in (None, "fit", "validate"):
            return
        # A root that is itself a set of class folders is a variant such as ImageNet-A, which has another size.
        is_variant = isinstance(self.val_dir, str) and self.train_dir is None
        is_original = {"train": stage in (None, "fit"), "val": "val_dir" in self._derived_arguments and not is_variant}
        for split, published in _IMAGENET_COUNTS.items():
            count = self._loaders.splits(self._checked_configs()).stored_samples(split) if is_original[split] else None
            if count not in (None, published):
                finding = f"{parse(self.root)[0]} has {count:,} {split} images, and ImageNet-1k has {published:,}."
                self._loaders.doubts.settle([Remark(f"{finding} Results will not compare with published ones.")])


def _imagenet_splits(root: str | Path, cache_dir: str | Path | None) -> tuple[str | Path | None, str | Path | None]:
    place, *others = parse(root)
    if others or place.kind != "local" or place.is_glob:
        return root, root  # each split takes its own shards
    options = ReadOptions(cache=Cache(cache_dir))
    volume = volume_of(place.url, options)
    if not volume.is_directory(place.url):
        raise ConfigError(f"{place} is not a directory. Set root to the one that holds ImageNet's splits.")
    top, directory = Path(place.url), Directory.listed(place, options)
    if volume.is_directory(str(kaggle := top / "ILSVRC/Data/CLS-LOC")):
        solution = top / "LOC_val_solution.csv"
        return kaggle / "train", solution if solution.name in directory.files else kaggle / "val"
    entries = sorted(top / name for name in directory.files + directory.folders)
    folders = [top / name for name in directory.folders if split_of(name)]
    originals = {"train": top / TRAIN_TAR, "val": top / VAL_TAR}
    paths: dict[str | None, Path] = {split: path for split, path in originals.items() if path.name in directory.files}
    if not folders and not paths:
        beside = [entry for entry in entries if is_shard(entry.name) or suffix(entry.name) in ("parquet", "arrow")]
        in_repository = sorted(top.glob("data/*.parquet"))
        paths = {split_of(entry.name): top for entry in beside or in_repository}
    paths |= {split_of(entry.name): entry for entry in sorted(folders, key=lambda entry: is_split_name(entry.name))}
    if not paths and directory.folders and all(re.fullmatch(r"n?\d+", name) for name in directory.folders):
        return None, place.url  # ImageNet-A, -R or -V2
    if not paths.keys() & {"train", "val"}:
        raise ConfigError(
            f"{place} has neither train and val directories nor shards with those words in their names; it has "
            f"{listed([entry.name for entry in entries], 8)}. Use ImageDataModule to name each split yourself."
        )
    return paths.get("train"), paths.get("val")
