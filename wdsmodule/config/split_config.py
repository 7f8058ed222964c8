"""All sections together as one split sees them, and the contradictions between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from numbers import Real
from typing import Any, get_type_hints

from wdsmodule.config.columns import MOVING_KINDS, columns_in, is_column
from wdsmodule.config.keys import drawn_from, taken_together
from wdsmodule.config.rules import Rule
from wdsmodule.config.sections import (
    CROP_SIZES,
    DEFAULT_RECIPE,
    SPLITS,
    Batches,
    Caching,
    Checking,
    Classes,
    Images,
    Loading,
    Ordering,
    Paths,
    Reading,
    Selection,
    refuse,
)

_RESERVED_NAMES = (
    "image",
    "target",
    "key",
    "caption",
    "dropped",
    "mix_partner",
    "mix_share",
    "original_size",
    "crop_top_left",
    "target_size",
)
_BY_SPLIT = (
    *("join", "image_root", "image_key", "target_key", "target_type", "extras", "paired_images", "paired_masks"),
    *("columns", "val_filter", "sample_transform", "collate_fn"),
)

_ADM_VALUES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_BY_SET = ("target_type", "target_key")


class BySplit(dict[str, Any]):
    """The parsed values of an argument that was given for each split."""


class BySet(dict[str, Any]):
    """The parsed values of an argument that was given for each named set of one split."""


def parse_argument(name: str, value: Any) -> Any:
    """Refuse a wrong value, and return a right one in the form that a section holds."""
    if _is_by_split(name, value):
        return BySplit({split: _parsed_for_split(name, split_value) for split, split_value in value.items()})
    refuse(
        name == "target_type" and isinstance(value, Mapping),
        f"target_type takes a mapping from {list(SPLITS)}. For named sets, write {{'val': {{'name': ...}}}}.",
    )
    return None if value is None else RULES[name](name, value)


def _parsed_for_split(name: str, value: Any) -> Any:
    is_mapping = name in _BY_SET and isinstance(value, Mapping)
    if is_mapping and not any(isinstance(item, Real) for item in value.values()):  # which would be weights
        return BySet({set_name: parse_argument(name, item) for set_name, item in value.items()})
    return parse_argument(name, value)


def values_in(parsed: Any) -> list[Any]:
    """Return an argument's values for all splits and sets."""
    is_mapping = isinstance(parsed, (BySplit, BySet))
    return [value for item in parsed.values() for value in values_in(item)] if is_mapping else [parsed]


def _is_by_split(name: str, value: Any) -> bool:
    """Tell a mapping by split from one of weights, of pairs' names, or of a join's own keys."""
    if name not in _BY_SPLIT or not isinstance(value, Mapping) or not set(value) & set(SPLITS):
        return False
    are_weights = name.endswith("_key") and all(isinstance(item, Real) for item in value.values())
    are_pairs = name.startswith("paired_") and any(isinstance(item, str) for item in value.values())
    if are_weights or are_pairs or (name == "columns" and any(map(is_column, value.values()))):
        return False
    unknown = [split for split in value if split not in SPLITS]
    refuse(unknown, f"{name} is given by split, but {unknown} is none. Use some of {list(SPLITS)}.")
    refuse(
        name == "val_filter" and {"train", "predict"} & set(value),
        "val_filter holds only for val and test. For the other splits, set train_filter and predict_filter.",
    )
    return True


def _of_split(parsed: Mapping[str, Any], split: str) -> dict[str, Any]:
    return {name: value.get(split) if isinstance(value, BySplit) else value for name, value in parsed.items()}


def _sets_with_own_arguments(parsed: Mapping[str, Any], split: str) -> list[str]:
    names = [name for name in parsed.get(f"{split}_dir") or () if name is not None] if split != "train" else []
    by_set = {argument: value for argument, value in _of_split(parsed, split).items() if isinstance(value, BySet)}
    for argument, value in by_set.items():
        unknown = [name for name in value if name not in names]
        refuse(unknown, f"{argument} is given for {unknown}, but {split}_dir names {names}. Use those names.")
    return names if by_set else []


def _arguments_of_split(parsed: Mapping[str, Any], split: str, set_name: str | None) -> dict[str, Any]:
    arguments = _of_split(parsed, split)
    arguments |= {name: value.get(set_name or "") for name, value in arguments.items() if isinstance(value, BySet)}
    if split == "val" and parsed.get("val_split") and isinstance(parsed.get("image_root"), BySplit):
        arguments["image_root"] = parsed["image_root"].get("train")  # the held-out files lie among training's
    target_types = parsed.get("target_type")
    if isinstance(target_types, BySplit):
        # An argument about targets that is given for all splits holds only for those that have such a target.
        if arguments["target_type"] != "t2i" and "t2i" in values_in(target_types):
            arguments["tokenizer"] = arguments["caption_separator"] = None
        if arguments["target_type"] == "none" and not isinstance(parsed.get("target_key"), BySplit):
            arguments["target_key"] = None
    return arguments


def is_only_fields(recipe: Any) -> bool:
    """Say whether a value of `recipe` changes some fields of the default recipe."""
    return isinstance(recipe, Mapping) and "name" not in recipe


def _defaults_beside(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a DataModule's defaults, without those that the given arguments contradict."""
    kept = dict(defaults)
    if "classes" in given:
        kept.pop("num_classes", None)
    if given.keys() & set(CROP_SIZES) and "image_size" in kept:
        size = kept.pop("image_size")
        kept |= {} if "image_size" in given else dict.fromkeys(CROP_SIZES, size)
    return kept


def _default_recipe(
    arguments: Mapping[str, Any], of_training: Mapping[str, Any], name: str, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments for a DataModule's own recipe, with the `fields` that the user has changed."""
    columns = [column for _, _, column in columns_in(arguments)]
    # A resize would change what the model has to restore, also where it predicts.
    if any((column.scale or 1) > 1 for _, _, column in (*columns_in(arguments), *columns_in(of_training))):
        return {"recipe": {"name": "crop", **(_ADM_VALUES if name == "adm" else {}), **fields}}
    if name == DEFAULT_RECIPE and any(column.kind in MOVING_KINDS for column in columns):
        # Its augmentation would paint into masks, and its erasing would hide what they show.
        erasing_p = arguments.get("random_erasing_p", 0.0)
        return {"recipe": {"name": name, "augment": None, **fields}, "random_erasing_p": erasing_p}
    return {"recipe": {"name": name, **fields} if fields else name}


@dataclass(frozen=True)
class Config:
    paths: Paths
    reading: Reading
    classes: Classes
    selection: Selection
    ordering: Ordering
    images: Images
    batches: Batches
    checking: Checking
    caching: Caching
    loading: Loading
    split: str
    by_split: Mapping[str, BySplit]  # the arguments that were given as a mapping by split
    given: frozenset[str]  # the arguments that are not None
    names_a_recipe: bool
    of_sets: Mapping[str, Config] = field(default_factory=dict)  # if the split's named sets differ in their arguments

    def of_set(self, name: str | None) -> Config:
        return self.of_sets.get(name or "", self)

    def with_images(self, images: Images) -> Config:
        of_sets = {name: config.with_images(images) for name, config in self.of_sets.items()}
        return replace(self, images=images, of_sets=of_sets)

    @classmethod
    def of(cls, parsed: Mapping[str, Any], split: str, defaults: Mapping[str, Any]) -> Config:
        """`parsed` has what `parse_argument` gave for each argument, and `defaults` what a DataModule has for None."""
        of_sets = {name: cls._of(parsed, split, name, defaults) for name in _sets_with_own_arguments(parsed, split)}
        if not of_sets:
            return cls._of(parsed, split, None, defaults)
        # A set with classes speaks for the split, since it has a say in the class list.
        return replace(max(of_sets.values(), key=lambda config: config.reading.has_classes), of_sets=of_sets)

    @classmethod
    def _of(cls, parsed: Mapping[str, Any], split: str, set_name: str | None, defaults: Mapping[str, Any]) -> Config:
        of_set = _arguments_of_split(parsed, split, set_name)
        given = {name: value for name, value in of_set.items() if value is not None}
        arguments = {**_defaults_beside(given, defaults), **given}
        names_a_recipe = "recipe" in given and not is_only_fields(given["recipe"])
        if not names_a_recipe:
            of_training, name = _arguments_of_split(parsed, "train", None), defaults.get("recipe", DEFAULT_RECIPE)
            arguments |= _default_recipe(arguments, of_training, name, given.get("recipe", {}))
        sections: dict[str, Any] = {name: section.of(arguments) for name, section in _SECTIONS.items()}
        by_split = {name: value for name, value in parsed.items() if isinstance(value, BySplit)}
        return cls(**sections, split=split, by_split=by_split, given=frozenset(given), names_a_recipe=names_a_recipe)

    def __post_init__(self) -> None:
        self._check_splits()
        if self.is_named or not self.by_split:  # the defaults of a split without data cannot be wrong
            self._check_columns()
            self._check_target_type()

    @property
    def is_named(self) -> bool:
        return bool(self.paths.sets(self.split) or (self.split == "val" and self.selection.val_split))

    @property
    def optional(self) -> frozenset[str]:
        """The arguments that this split may do without: data to predict on can lack what other splits are read with."""
        if self.split != "predict":
            return frozenset()
        has_others = any(self.paths.sets(split) for split in SPLITS if split != "predict")
        return frozenset(["target_key", *(set(_BY_SPLIT) - self.by_split.keys() if has_others else ())])

    def opens_the_same_data(self, other: Config) -> bool:
        sections = "paths", "reading", "classes", "selection", "checking", "caching"
        are_equal = all(getattr(self, section) == getattr(other, section) for section in sections)
        has_same_sampler = self.ordering.sampler == other.ordering.sampler  # which may let evaluation have new classes
        readings, other_readings = ([each.reading for each in config.of_sets.values()] for config in (self, other))
        are_equal = are_equal and readings == other_readings
        return are_equal and has_same_sampler and self.by_split.keys() == other.by_split.keys()

    def _check_columns(self) -> None:
        columns, batches = columns_in(vars(self.reading)), self.batches
        taken = [name for name in _RESERVED_NAMES if name != "caption" or batches.tokenizer is not None]
        taken += ["padding"] if batches.pad_evaluation else []
        names = Counter([*taken, *(name for _, name, _ in columns)])
        names.update(f"{name}_labels" for _, name, column in columns if column.kind == "boxes")
        for argument, name, _ in columns:
            refuse(not batches.gives_dicts, f"{argument} come only in dict batches. Set output='dict'.")
            remedy = f"Write a JSON value of that name as 'json:{name}'" if argument == "extras" else "Choose another"
            refuse(names[name] > 1, f"{argument} names {name!r}, which batches have already. {remedy}.")

    def _check_target_type(self) -> None:
        target_type = self.reading.target_type
        refuse(
            taken_together(self.reading.target_key) and target_type not in ("multilabel", "value"),
            f"A list in target_key needs target_type 'multilabel' or 'value', but it is {target_type!r}. To draw one "
            "of several keys, give a mapping from each to its weight.",
        )
        refuse(
            drawn_from(self.reading.target_key) and self.reading.has_classes and self.classes == Classes(),
            "A draw among labels needs the one class list of them all. Set classes or num_classes.",
        )
        is_trained = self.split == "train"
        only_for = [
            ("c2i", "keep_classes", self.selection.keep_classes is not None and self.split != "predict"),
            ("t2i", "tokenizer", self.batches.tokenizer is not None),
            ("t2i", "caption_separator", self.reading.caption_separator is not None),
        ]
        for needed, name, is_set in only_for:
            refuse(
                is_set and target_type != needed,
                f"{name} needs target_type={needed!r}, but it is {target_type!r}. Change one of them.",
            )
        needs_target = {
            "target_key": self.reading.target_key,
            "target_dropout": is_trained and self.batches.target_dropout,
        }
        for name, value in needs_target.items():
            refuse(value and target_type == "none", f"target_type='none' has no use for {name}. Unset one.")

    def _check_splits(self) -> None:
        paths, val_split = self.paths, self.selection.val_split
        refuse(
            val_split and paths.val_dir is not None,
            "val_split holds out part of train_dir, but val_dir is set. Keep one.",
        )
        refuse(
            val_split and paths.train_dir is None, "val_split holds out part of train_dir, which is not set. Set it."
        )
        refuse(
            paths.streaming and self.reading.webdataset is False,
            "streaming=True reads shards, but webdataset=False. Unset one.",
        )


Configs = Mapping[str, Config]  # by split


def configs_of(parsed: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Configs:
    return {split: Config.of(parsed, split, defaults or {}) for split in SPLITS}


_SECTIONS: dict[str, Any] = {name: kind for name, kind in get_type_hints(Config).items() if is_dataclass(kind)}
RULES: dict[str, Rule] = {
    argument.name: argument.metadata["rule"] for section in _SECTIONS.values() for argument in fields(section)
}
