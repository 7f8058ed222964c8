"""Signs that a target is not what was meant, which show only beside another split or argument."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Part
from wdsmodule.errors import warn
from wdsmodule.formats.names import column_name


def warn_if_chosen_by_guessed_target(part: Part, selection: Selection, split: str) -> None:
    """The second column of a table may be its fold or its patient, and no label."""
    keys = [selection.split_by, *(condition.key for condition in selection.filter_of(split))]
    guessed = part.schema.guessed_target
    if column_name(guessed) in {column_name(key.removeprefix("json:")) for key in keys if key}:
        warn(
            f"{part.source.origin} has only the column {guessed!r} to take as its target, but samples are chosen "
            "by it too. If it is the target, name it in target_key. Otherwise add a column of labels, or name "
            "a joined one in target_key."
        )


def warn_if_guessed_unlike_training(part: Part, training: Sequence[Part]) -> None:
    """A table without its labels may be left with just one other column, which then passes for them."""
    tables = [own.schema for own in training if own.source.contents.names_files]
    origins = {own.target.origin for own in tables} - {"", "json:column 2"}  # which has no name to go by
    if origins and part.schema.target.origin not in origins:
        warn(
            f"{part.source.origin} has only the column {part.schema.guessed_target!r} to take as its target, "
            f"while training's is {min(origins)!r}. If that is right, give target_key by split. "
            "For data to predict on without targets, take the column out."
        )


def warn_if_fewer_classes_than_training(split: str, classes: Collection[str], of_training: set[str]) -> None:
    """Where training takes no labels, evaluation's classes are numbered by themselves."""
    if classes and set(classes) < of_training:
        warn(
            f"The labels count the {len(classes):,} classes of {split}_dir, since training takes none, "
            f"but train_dir has {len(of_training):,}. To count those, list them in classes."
        )
