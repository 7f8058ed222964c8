"""What a checkpoint keeps so that a later evaluation can be told that it would not be a fair one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubt
from wdsmodule.formats.source import same_data
from wdsmodule.transforms.split_recipe import framing_for, recipe_of


def preprocessing(config: Config) -> dict[str, Any]:
    """Describe what evaluation does to an image, under the names by which the user is told of a change."""
    images = config.images
    if images.val_transform is not None:
        return {"val_transform": "set"}
    recipe, framing = recipe_of(images.recipe), framing_for(images, training=False)
    return {
        "val_transform": "unset",
        "the crop size": framing.crop_size,
        "the resize before it": framing.resize_size,
        "the recipe's filter": getattr(recipe, "interpolation", "bicubic"),
        "the recipe's mean": list(map(float, recipe.mean)),
        "the recipe's std": list(map(float, recipe.std)),
    }


def changed_evaluation(state: dict[str, Any], splits: Splits, split: str) -> Iterator[Doubt]:
    config = splits.configs[split]
    before, now = state.get("preprocessing") or {}, preprocessing(config)
    changes = [
        f"{name} was {before[name]} and is now {now[name]}" for name in now if before.get(name, now[name]) != now[name]
    ]
    if changes:
        finding = f"Since the checkpoint, {'; '.join(changes)}."
        yield Doubt("changed_evaluation", finding, "Unless that is meant, use its recipe and sizes.")
    if config.reading.has_classes and (names := (state.get("classes") or {}).get("names")):
        yield from _moved_labels(names, splits.labelling.class_list.names or ())
    order = state.get("order") or {}
    if split == "val" and config.selection.val_split and order.get("holds out"):
        trained = Dataset([part for dataset in splits.training() or () for part in dataset.parts])
        if not same_data(order, trained.description):
            yield Doubt(
                "overlap",
                "val_split holds out other samples than it did for the checkpoint, so validation holds samples that "
                "the model was trained on.",
                "Use the same data, fold, split_by, split_seed and filters.",
            )


def _moved_labels(before: Sequence[str], now: Sequence[str]) -> Iterator[Doubt]:
    trained = {name.casefold(): label for label, name in enumerate(before)}
    moved = [(name, label) for label, name in enumerate(now) if trained.get(name.casefold(), label) != label]
    if moved and list(before) != list(now):
        name, label = moved[0]
        yield Doubt(
            "changed_evaluation",
            f"{name!r} has the label {label} here, and {trained[name.casefold()]} in the checkpoint.",
            f"To evaluate by the model's labels, give its {len(before):,} names in classes, spelt as the data spells "
            "them.",
        )
