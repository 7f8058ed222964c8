"""The DataModule's arguments, grouped into frozen sections. Each field is one argument, under the same name.

The DataModule's docstring says what they mean. To add one, give it a line here and a place in the constructor.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from multiprocessing import get_all_start_methods
from typing import Any, Literal, TypeVar

from wdsmodule.config import keys, rules
from wdsmodule.config.class_names import class_names, whole_lines
from wdsmodule.config.columns import Column, columns_in, named_columns
from wdsmodule.config.conditions import Condition, conditions
from wdsmodule.config.keys import KeySet, key_set
from wdsmodule.config.rules import DataEntry, PathName, Rule
from wdsmodule.doubts import ENDINGS
from wdsmodule.errors import ConfigError
from wdsmodule.hashing import digest_of
from wdsmodule.sample import Limits, Size

DEFAULT_BATCH_SIZE = 128
DEFAULT_RECIPE = "trivial_augment"
DEFAULT_CACHE_GB = 50.0
_FOLD_TOLERANCE = 0.025  # so that 0.33 gives three folds, and 0.14 seven
CROP_SIZES = ("train_crop_size", "val_crop_size")
EVALUATION_SPLITS = ("val", "test", "predict")
SPLITS = ("train", *EVALUATION_SPLITS)

_NamedSets = Mapping[str | None, tuple[DataEntry, ...]]
S = TypeVar("S", bound="Section")


def argument(default: Any, rule: Rule, *, in_digest: bool = True, printable: bool = True) -> Any:
    """Declare a field. A new field of `Reading` needs `in_digest=False`, since that digest is a stored format."""
    return field(default=default, repr=printable, hash=False, metadata={"rule": rule, "in_digest": in_digest})


def refuse(contradiction: object, message: str) -> None:
    if contradiction:
        raise ConfigError(message)


@dataclass(frozen=True)
class Section:
    @classmethod
    def of(cls: type[S], parsed: Mapping[str, Any]) -> S:
        """Take this section's arguments from all that are parsed. Those that are absent or None get their defaults."""
        names = (argument.name for argument in fields(cls))
        return cls(**{name: parsed[name] for name in names if parsed.get(name) is not None})

    def digest(self) -> str:
        """Name these settings in a journal."""
        names = [argument.name for argument in fields(self) if argument.metadata["in_digest"]]
        return digest_of([repr(getattr(self, name)) for name in names])


@dataclass(frozen=True)
class Paths(Section):
    """Which data makes each split."""

    train_dir: tuple[DataEntry, ...] | None = argument(None, rules.data_paths)
    val_dir: _NamedSets | None = argument(None, rules.named_data_paths)
    test_dir: _NamedSets | None = argument(None, rules.named_data_paths)
    predict_dir: _NamedSets | None = argument(None, rules.named_data_paths)
    train_weights: tuple[float, ...] | None = argument(None, rules.weights)
    streaming: bool | None = argument(None, rules.flag)

    def __post_init__(self) -> None:
        if self.train_weights is not None:
            weights, sources = len(self.train_weights), len(self.train_dir or ())
            refuse(
                weights != sources, f"train_weights has {weights} values, but train_dir lists {sources}. Give one each."
            )

    def sets(self, split: str) -> _NamedSets:
        """Return the sets that are named for a split. One that was given without a name has the name None."""
        if split == "train":
            return {} if self.train_dir is None else {None: self.train_dir}
        return {"val": self.val_dir, "test": self.test_dir, "predict": self.predict_dir}[split] or {}

    def train_sources(self) -> list[tuple[DataEntry, ...]]:
        """Return one list of paths for each weight, or else a single one."""
        if self.train_dir is None:
            raise ConfigError("There is no training data. Set train_dir.")
        return [(entry,) for entry in self.train_dir] if self.train_weights else [self.train_dir]


@dataclass(frozen=True)
class Reading(Section):
    """How one split's stored samples are understood. Its digest is kept in the journals of unfinished outputs."""

    webdataset: bool | None = argument(None, rules.flag, in_digest=False)
    target_type: str = argument("c2i", rules.text)  # `kinds` knows the types, and checks it
    image_key: str | None = argument(None, keys.key_or_draw)
    target_key: str | None = argument(None, keys.key_draw_or_columns)
    image_root: PathName | None = argument(None, rules.path)
    extras: tuple[str, ...] = argument((), rules.list_of(rules.text), in_digest=False)
    paired_images: Mapping[str, str] | None = argument(None, keys.named_keys)
    paired_masks: Mapping[str, str] | None = argument(None, keys.named_keys)
    columns: Mapping[str, Column] | None = argument(None, named_columns, in_digest=False)
    join: tuple[keys.Join, ...] = argument((), keys.joins, in_digest=False)
    caption_separator: str | None = argument(None, rules.separator)
    exif_transpose: bool = argument(True, rules.flag)
    image_mode: Literal["rgb", "stored"] = argument("rgb", rules.one_of("rgb", "stored"), in_digest=False)
    limits: Limits = argument(Limits(), rules.instance_of(Limits))
    on_bad_shard: Literal["warn", "raise"] = argument("raise", rules.one_of("warn", "raise"), in_digest=False)
    storage_options: Mapping[str, Any] | None = argument(None, rules.mapping, in_digest=False, printable=False)

    @property
    def has_labels(self) -> bool:
        return self.target_type == "c2i"

    @property
    def has_classes(self) -> bool:
        return self.target_type in ("c2i", "multilabel")

    @property
    def further_columns(self) -> dict[str, Column]:
        """All columns besides the image and the target, whichever argument names them."""
        return {name: column for _, name, column in columns_in(vars(self))}

    def keys_of(self, *kinds: str) -> list[str]:
        """Return what the further columns of some kinds read, by default of all."""
        columns = self.further_columns.values()
        return [key for column in columns if column.kind in kinds or not kinds for key in column.keys]


@dataclass(frozen=True)
class Classes(Section):
    """What the user has said of the class list."""

    classes: tuple[str, ...] | None = argument(None, class_names)
    num_classes: int | None = argument(None, rules.whole_number(1))

    def __post_init__(self) -> None:
        if self.classes is not None:
            refuse(
                self.num_classes not in (None, len(self.classes), len(whole_lines(self.classes))),
                f"num_classes={self.num_classes}, but classes has {len(self.classes)} names. Keep one.",
            )


@dataclass(frozen=True)
class Selection(Section):
    """Which samples are used."""

    keep_classes: tuple[int | str, ...] | None = argument(None, rules.list_of(rules.class_name_or_label))
    train_filter: tuple[Condition, ...] = argument((), conditions)
    val_filter: tuple[Condition, ...] = argument((), conditions)
    predict_filter: tuple[Condition, ...] = argument((), conditions)
    exclude: KeySet = argument(KeySet(), key_set, printable=False)
    val_split: float = argument(0.0, rules.share)
    split_by: str | None = argument(None, rules.text)
    fold: int | None = argument(None, rules.whole_number(0))
    split_seed: int = argument(0, rules.whole_number(0))

    def __post_init__(self) -> None:
        refuse(
            self.val_split and self.val_filter, "val_split holds out part of what train_filter keeps. Unset val_filter."
        )
        for name in ("split_by", "fold"):
            refuse(
                getattr(self, name) is not None and not self.val_split, f"{name} needs val_split, such as 0.2. Set it."
            )
        if self.fold is not None:
            refuse(
                self.folds < 2 or abs(self.folds * self.val_split - 1) > _FOLD_TOLERANCE,
                f"val_split={self.val_split} gives no whole number of folds. Give 1 / the folds, such as 0.2 for 5.",
            )
            refuse(
                self.fold >= self.folds,
                f"fold={self.fold}, but val_split={self.val_split} gives the folds 0 to {self.folds - 1}. Choose one.",
            )

    @property
    def folds(self) -> int:
        return round(1 / self.val_split)

    def filter_of(self, split: str) -> tuple[Condition, ...]:
        return {"train": self.train_filter, "predict": self.predict_filter}.get(split, self.val_filter)


@dataclass(frozen=True)
class Ordering(Section):
    """Which samples come when."""

    batch_size: int | None = argument(None, rules.whole_number(1))
    per_device_batch_size: int | None = argument(None, rules.whole_number(1))
    val_batch_size: int | None = argument(None, rules.whole_number(1))
    train_size: int = argument(0, rules.whole_number(0))
    val_size: int = argument(0, rules.whole_number(0))
    ddp_equalize: bool | Literal["drop", "pad"] = argument("drop", rules.one_of("drop", "pad", True))
    seed: int | None = argument(None, rules.whole_number(0))
    balance_classes: bool = argument(False, rules.flag)
    sampler: Any = argument(None, rules.anything)  # `sampling` knows the samplers, and checks it
    shuffle_window: int | None = argument(None, rules.whole_number(1))
    on_changed_resume: Literal["raise", "continue"] = argument("raise", rules.one_of("raise", "continue"))

    def __post_init__(self) -> None:
        refuse(
            self.batch_size is not None and self.per_device_batch_size is not None,
            "batch_size, the global batch, and per_device_batch_size are both set. Keep one.",
        )
        refuse(self.balance_classes and self.sampler is not None, "balance_classes is a sampler too. Keep one.")

    @property
    def seed_of_run(self) -> int:
        """The seed that this process was given, whatever a checkpoint or rank 0 has."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    @property
    def pads(self) -> bool:
        return self.ddp_equalize == "pad"

    def rank_batch_size(self, ranks: int, *, training: bool) -> int:
        if not training and self.val_batch_size is not None:
            return _share_of_batch("val_batch_size", self.val_batch_size, ranks, "")
        if self.per_device_batch_size is not None:
            return self.per_device_batch_size
        total = self.batch_size or DEFAULT_BATCH_SIZE
        return _share_of_batch("batch_size", total, ranks, ", or set per_device_batch_size instead")


def _share_of_batch(name: str, total: int, ranks: int, other_remedy: str) -> int:
    if total % ranks:
        lower = total - total % ranks
        choices = " or ".join(str(size) for size in (lower, lower + ranks) if size)
        raise ConfigError(
            f"{name}={total} is the global batch, and {ranks} ranks cannot share it evenly. "
            f"Use {choices}{other_remedy}."
        )
    return total // ranks


@dataclass(frozen=True)
class Images(Section):
    """What an image becomes."""

    recipe: Any = argument(DEFAULT_RECIPE, rules.anything)  # `transforms` knows the recipes, and checks it
    image_size: Size | None = argument(None, rules.size)
    train_crop_size: Size | None = argument(None, rules.size)
    val_resize_size: int | None = argument(None, rules.whole_number(1))
    val_crop_size: Size | None = argument(None, rules.size)
    random_erasing_p: float | None = argument(None, rules.share)
    train_transform: Any = argument(None, rules.functions)
    val_transform: Any = argument(None, rules.functions)
    stored_augmentations: bool = argument(False, rules.flag)

    def __post_init__(self) -> None:
        for name, size in {"train_crop_size": self.train_crop_size, "val_crop_size": self.val_crop_size}.items():
            refuse(
                self.image_size and size not in (None, self.image_size),
                f"image_size={self.image_size} sets both crops, but {name}={size}. Set the two crop sizes instead.",
            )


@dataclass(frozen=True)
class Batches(Section):
    """What a batch holds besides its images."""

    output: Literal["tuple", "dict"] = argument("tuple", rules.one_of("tuple", "dict"))
    target_transform: Callable[[Any], Any] | None = argument(None, rules.function)
    tokenizer: Callable[[list[str]], Any] | None = argument(None, rules.function)
    target_dropout: float = argument(0.0, rules.share)
    sample_transform: Callable[[Any], Any] | None = argument(None, rules.function)
    collate_fn: Callable[[Any], Any] | None = argument(None, rules.function)
    pad_evaluation: bool = argument(False, rules.flag, in_digest=False)

    @property
    def runs_users_code(self) -> bool:
        """Whether samples pass through the user's code as dicts. If so, the workers finish them one by one."""
        return self.sample_transform is not None or self.collate_fn is not None

    @property
    def gives_dicts(self) -> bool:
        return self.output == "dict" or self.runs_users_code


@dataclass(frozen=True)
class Checking(Section):
    """Which doubts to go on in spite of."""

    allow: tuple[str, ...] = argument((), rules.one_or_list_of(rules.one_of(*ENDINGS)))


@dataclass(frozen=True)
class Caching(Section):
    cache_dir: PathName | None = argument(None, rules.path)
    cache_gb: float = argument(DEFAULT_CACHE_GB, rules.size_in_gib)


@dataclass(frozen=True)
class Loading(Section):
    """How batches are made. None of it changes a batch."""

    num_workers: int = argument(4, rules.whole_number(0))
    multiprocessing_context: str | None = argument(None, rules.one_of(None, *get_all_start_methods()))
    on_bad_sample: Literal["warn", "raise"] = argument("warn", rules.one_of("warn", "raise"))
    cache_decoded: bool = argument(False, rules.flag)
