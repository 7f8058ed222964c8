"""All sections together, and the contradictions between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from wdsmodule.config.keys import drawn_from, taken_together
from wdsmodule.config.rules import Rule
from wdsmodule.config.sections import (
    Batches,
    Caching,
    Classes,
    Images,
    Loading,
    Ordering,
    Paths,
    Reading,
    Section,
    Selection,
    refuse,
)

RESERVED_NAMES = ("image", "target", "key", "caption", "dropped", "original_size", "crop_top_left", "target_size")


@dataclass(frozen=True)
class Config:
    paths: Paths
    reading: Reading
    classes: Classes
    selection: Selection
    ordering: Ordering
    images: Images
    batches: Batches
    caching: Caching
    loading: Loading

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Config:
        sections: dict[str, Any] = {name: section.of(arguments) for name, section in _SECTIONS.items()}
        return cls(**sections)

    def __post_init__(self) -> None:
        self._check_extras()
        self._check_pairs()
        self._check_target_type()
        self._check_splits()

    def opens_the_same_data(self, other: Config) -> bool:
        def deciding(config: Config) -> tuple[Section, ...]:
            return config.paths, config.reading, config.classes, config.selection, config.caching

        return deciding(self) == deciding(other)

    def _check_extras(self) -> None:
        extras = self.reading.extras
        refuse(extras and not self.batches.has_names, "extras come only in dict batches. Set output='dict'.")
        taken = [name for name in extras if name in RESERVED_NAMES and (name != "caption" or self.batches.tokenizer)]
        refuse(
            taken,
            f"extras names {taken}, which batches have already. Write a JSON value of that name as 'json:<name>'.",
        )

    def _check_pairs(self) -> None:
        reading = self.reading
        refuse(reading.pairs and not self.batches.has_names, "Pairs come only in dict batches. Set output='dict'.")
        names = Counter(
            [*RESERVED_NAMES, *reading.extras, *(reading.paired_images or ()), *(reading.paired_masks or ())]
        )
        taken = [name for name in reading.pairs if names[name] > 1]
        refuse(taken, f"Pairs are named {taken}, which batches have already. Choose other names.")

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
        only_for = [
            ("c2i", "keep_classes", self.selection.keep_classes is not None),
            ("c2i", "balance_classes", self.ordering.balance_classes),
            ("t2i", "tokenizer", self.batches.tokenizer is not None),
            ("t2i", "caption_separator", self.reading.caption_separator is not None),
        ]
        for needed, name, is_set in only_for:
            refuse(
                is_set and target_type != needed,
                f"{name} needs target_type={needed!r}, but it is {target_type!r}. Change one of them.",
            )
        for name, value in {
            "target_key": self.reading.target_key,
            "target_dropout": self.batches.target_dropout,
        }.items():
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


_SECTIONS: dict[str, type[Section]] = get_type_hints(Config)
RULES: dict[str, Rule] = {own.name: own.metadata["rule"] for section in _SECTIONS.values() for own in fields(section)}
