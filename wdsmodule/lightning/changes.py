"""Doubts about what contradicts a checkpoint, when its run is resumed or its weights are evaluated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wdsmodule.config.keys import KeySet
from wdsmodule.config.split_config import Config
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.held_out import keys_of_other_images, settings_of, trained_among
from wdsmodule.dataset.overlap import is_named_as_training
from wdsmodule.dataset.splits import Splits
from wdsmodule.dataset.trained import trained_samples
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.source import same_data
from wdsmodule.lightning.hyperparameters import plain
from wdsmodule.loading.resume import TO_GO_ON
from wdsmodule.transforms.split_recipe import framing_for, recipe_for
from wdsmodule.transforms.user_transform import UserTransform

State = dict[str, Any]  # as `ImageDataModule.state_dict` gives it

_LEAK = "so validation would hold samples that the model was trained on."


def preprocessing(config: Config) -> dict[str, Any]:
    """Describe what evaluation does to an image. The keys are a stored format, and name the changes for the user."""
    recipe, reading = recipe_for(config.images, training=False), config.reading
    described: dict[str, Any] = {"exif_transpose": reading.exif_transpose, "image_mode": reading.image_mode}
    described |= {name: "set" if name in config.given else "unset" for name in ("train_transform", "val_transform")}
    if recipe.normalisation is not None:
        for name, values in {"mean": recipe.normalisation.mean, "std": recipe.normalisation.std}.items():
            described[f"the recipe's {name}"] = list(map(float, values)) * (3 if len(values) == 1 else 1)
    if isinstance(recipe, UserTransform):
        size = recipe.known_size
        return described | ({"the crop size": size[0] if size[0] == size[1] else list(size)} if size else {})
    framing = framing_for(config.images, training=False)
    return described | {
        "the crop size": plain(framing.crop_size),
        "the resize before it": framing.resize_size,
        "the recipe's filter": getattr(recipe, "interpolation", "bicubic"),
    }


def _changes_of_preprocessing(before: dict[str, Any], config: Config, *, is_resumed: bool) -> list[str]:
    now = preprocessing(config)
    follows_training = config.images.val_transform is not None and now["val_transform"] == "unset"
    if follows_training and "train_transform" not in before:
        return []  # up to release 0.3, the default recipe evaluated beside a lone train_transform
    had_transform = "the resize before it" not in before
    lacks_the_transform = had_transform and config.images.val_transform is None and not config.names_a_recipe
    ignored = () if lacks_the_transform else ("val_transform",) if is_resumed else ("train_transform", "val_transform")
    return [
        f"{name} was {before[name]} and is now {now[name]}"
        for name in now
        if name in before and name not in ignored and not _are_alike(before[name], now[name])
    ]


def _are_alike(before: Any, now: Any) -> bool:
    are_numbers = isinstance(before, list) and isinstance(now, list) and len(before) == len(now)
    return bool(np.allclose(before, now, atol=1e-4)) if are_numbers else before == now


def validation_record(splits: Splits) -> dict[str, Any]:
    sets = splits.sets_before_exclude("val")
    return {name or "": {"samples": len(data), **data.fingerprints.record} for name, data in sets.items()}


def of_evaluation(state: State, splits: Splits, config: Config) -> Iterator[Doubt]:
    has_images = not all(data.holds_arrays for data in splits.sets_before_exclude(config.split).values())
    before = state.get("preprocessing") if has_images else None
    if before and (changes := _changes_of_preprocessing(before, config, is_resumed=False)):
        remedy = "Leave the recipe and the sizes unset to get the checkpoint's, and give the transforms that it had."
        yield Doubt("changed_evaluation", f"Since the checkpoint, {'; '.join(changes)}.", remedy)
    yield from _of_labels(state, splits, config, "changed_evaluation")
    if config.split == "val":
        yield from _of_held_out(state, splits, config, is_resumed=False)
    if config.split != "predict":
        yield from _of_trained_samples(state, splits, config.split)


def of_labels_and_held_out(state: State, splits: Splits, config: Config) -> Iterator[Doubt]:
    """Find what no run may go on with, even under on_changed_resume="continue"."""
    yield from _of_labels(state, splits, config, "changed_training")
    yield from _of_held_out(state, splits, config, is_resumed=True)
    yield from _of_trained_samples(state, splits, "val")


def _of_trained_samples(state: State, splits: Splits, split: str) -> Iterator[Doubt]:
    record, paths = state.get("trained"), splits.configs[split].paths
    for name, data in splits.sets_before_exclude(split).items() if record and paths.sets(split) else ():
        with suppress(ConfigError):  # the run has chosen by a joined value that this split lacks
            count = sum(trained_samples(part, state["trained"], state.get("held out")) for part in data.filled_parts)
            if count and not is_named_as_training(name):
                finding = (
                    f"The checkpoint was trained on {count:,} of the {len(data):,} {split} samples of {data.origin}."
                )
                yield Doubt("overlap", finding, "Use the paths, the filters and the val_split of its run.")


def of_resume(state: State, splits: Splits, config: Config) -> Iterator[Notice]:
    """The loader compares the training data itself."""
    before = state.get("preprocessing")
    changes = _changes_of_preprocessing(before, config, is_resumed=True) if before else []
    earlier, excluded = KeySet.of_state(state.get("exclude", "")), config.selection.exclude
    if len(returning := np.setdiff1d(earlier.hashes, excluded.hashes)):
        changes.append(f"exclude has lost {listed(earlier.names_of(returning), 3)}, which would come back")
    if state.get("held out") and not config.selection.val_split:
        changes.append(f"val_split was {state['held out']['settings']['val_split']} and is now unset")
    if state.get("validation") and config.paths.val_dir:  # what is held out changes with the training data
        for name, now in validation_record(splits).items():
            if not same_data(then := state["validation"].get(name, now), now):
                counts = f"{then['samples']:,} samples before, {now['samples']:,} now"
                changes.append(
                    f"the validation set {name}".strip() + f" has changed ({counts}), so scores do not compare"
                )
    if changes:
        finding = f"Since the checkpoint, {'; '.join(changes)}."
        goes_on = config.ordering.on_changed_resume == "continue"
        yield Remark(finding) if goes_on else Doubt("changed_training", finding, TO_GO_ON)


def _of_labels(state: State, splits: Splits, config: Config, name_of_doubt: str) -> Iterator[Doubt]:
    stored = state.get("classes") or {}
    before: Sequence[str] = () if stored.get("is_of_validation") else stored.get("names") or ()
    if before and config.reading.has_classes:
        yield from _moved_label(before, splits.class_resolver.class_list.names or (), "classes", name_of_doubt)
    for name, classes in splits.column_classes.lists.items():
        before = state.get("column classes", {}).get(name, ())
        yield from _moved_label(before, classes.names or (), f"the labels of {name!r}", name_of_doubt)


def _moved_label(before: Sequence[str], now: Sequence[str], argument: str, name_of_doubt: str) -> Iterator[Doubt]:
    trained = {name.casefold(): label for label, name in enumerate(before)}
    moved = [(name, label) for label, name in enumerate(now) if trained.get(name.casefold(), label) != label]
    if moved and list(before) != list(now[: len(before)]):
        name, label = moved[0]
        yield Doubt(
            name_of_doubt,
            f"{name!r} has the label {label} here, and {trained[name.casefold()]} in the checkpoint.",
            f"To keep the model's labels, give its {len(before):,} names first in {argument}, spelt as the data spells "
            "them.",
        )


def _of_held_out(state: State, splits: Splits, config: Config, *, is_resumed: bool) -> Iterator[Doubt]:
    order, record = state.get("order"), state.get("held out")
    if not order or not config.selection.val_split:
        return
    trained = Dataset([part for dataset in splits.training() or () for part in dataset.parts])
    if same_data(order, trained.description):
        return
    held = splits.sets_before_exclude("val")[None]
    if record and splits.keeps_held_out:
        if keys := list(keys_of_other_images(record, held)):
            finding = f"Keys such as {keys[0]!r} name other images than they did for the checkpoint, {_LEAK}"
            yield Doubt("overlap", finding, "Give each sample its earlier key, or set val_dir.")
        elif count := trained_among(splits.evaluation("val")[None], record):
            finding = f"{count:,} samples have come into groups that the checkpoint holds out, {_LEAK}"
            yield Doubt("overlap", finding, f"Give each its earlier {config.selection.split_by!r}, or exclude them.")
    elif record and record["settings"] != settings_of(config.selection):
        settings = ", ".join(f"{name}={value!r}" for name, value in record["settings"].items())
        yield Doubt("overlap", f"val_split holds out other samples than it did, {_LEAK}", f"Set {settings}.")
    elif state.get("may be other data"):
        return
    elif order.get("holds out"):
        yield Doubt(
            "overlap",
            f"val_split holds out other samples than it did for the checkpoint, {_LEAK}",
            "Use the same data, fold, split_by, split_seed and filters, or move the held-out samples to a val_dir.",
        )
    elif "holds out" in order and (is_resumed or order["samples"] == len(trained) + len(held)):
        yield Doubt("overlap", f"The checkpoint's run held nothing out, {_LEAK}", "Set val_dir, and unset val_split.")
