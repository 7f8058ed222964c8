"""Which class list labels a split: the data's own, a checkpoint's, or one that a preset knows."""

from __future__ import annotations

from typing import Any

from wdsmodule.dataset.splits import Splits
from wdsmodule.lightning.arguments import has_classes
from wdsmodule.schema.classes import ClassList


class ClassLists:
    """Chooses the class list that labels a split: the data's, a checkpoint's, or a published one."""

    def __init__(self) -> None:
        self.of_checkpoint: ClassList | None = None
        self.published: ClassList | None = None  # for evaluating a model that was trained elsewhere
        self.is_training = False  # has trained since the checkpoint was loaded, so validation follows training's labels
        self._restored_for: str | None = None
        self._relabelled: dict[str, tuple[Splits, ClassList, Splits]] = {}

    @property
    def evaluated_split(self) -> str | None:
        """The split that the checkpoint was loaded for, whose labels are those that the user has seen last."""
        return None if self.is_training else self._restored_for

    def restore(self, state: dict[str, Any] | None, evaluated_split: str | None) -> None:
        self._restored_for = evaluated_split
        self.of_checkpoint = ClassList(**state, owner="the checkpoint") if state else None
        self.is_training = False

    def labelled(self, splits: Splits, split: str) -> Splits:
        """Return the data as `split` is labelled."""
        config = splits.configs["train"]
        of_checkpoint, published = self.by_checkpoint(splits), self._relabel(splits, self.published)
        if of_checkpoint and split == "predict":
            return of_checkpoint
        if of_checkpoint and split != "train" and not self.is_training and _fits_split(of_checkpoint, split):
            return of_checkpoint
        if published and config.paths.train_dir is None and _fits_split(published, splits.defining_split):
            return published
        return splits

    def by_checkpoint(self, splits: Splits) -> Splits | None:
        return self._relabel(splits, self.of_checkpoint)

    def _relabel(self, splits: Splits, classes: ClassList | None) -> Splits | None:
        """Return the data labelled by `classes`, or None if it has no labels or the user has named the classes."""
        if classes is None or splits.configs["train"].classes.classes or not has_classes(splits.configs):
            return None
        earlier = self._relabelled.get(classes.owner)
        if earlier is None or earlier[0] is not splits or earlier[1] != classes:
            earlier = self._relabelled[classes.owner] = splits, classes, splits.labelled_by(classes)
        return earlier[2]


def _fits_split(relabelled: Splits, split: str) -> bool:
    config = relabelled.configs["train"]
    given_count = config.classes.num_classes if "num_classes" in config.given else None
    return given_count in (None, relabelled.class_resolver.class_list.count) and relabelled.suits(split)
