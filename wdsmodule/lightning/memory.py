"""What a checkpoint decides besides the position: the labels, the held-out samples, the preprocessing and `exclude`.

Each comes from the checkpoint where the user has not set it. `changes.py` finds the contradictions.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from wdsmodule.config.keys import KeySet
from wdsmodule.config.sections import CROP_SIZES
from wdsmodule.config.split_config import Config, is_only_fields
from wdsmodule.dataset.trained import trained_record
from wdsmodule.doubts import Notice
from wdsmodule.errors import ConfigError
from wdsmodule.formats.source import same_data
from wdsmodule.lightning import changes
from wdsmodule.lightning.arguments import Arguments
from wdsmodule.lightning.changes import State
from wdsmodule.lightning.hyperparameters import plain
from wdsmodule.lightning.loader_cache import LoaderCache
from wdsmodule.lightning.unsaved import was_not_saved
from wdsmodule.transforms.split_recipe import framing_for

_SIZE_ARGUMENTS = ("image_size", *CROP_SIZES, "val_resize_size")


class RunMemory:
    def __init__(self, arguments: Arguments, loaders: LoaderCache) -> None:
        self._arguments = arguments
        self._loaders = loaders
        self._sizes_at_start = self._sizes()
        self._sizes_at_end = self._sizes()  # of the last fit
        self._of_training: State = {}  # that training goes on from
        self._is_loaded_by_user = False
        self.evaluated: State = {}  # of the weights that are evaluated
        self._unchecked: State = {}  # that the next training loader is to be compared with
        self._described: tuple[object, State] | None = None

    def _sizes(self) -> dict[str, Any]:
        return {name: plain(self._arguments.values[name]) for name in _SIZE_ARGUMENTS}

    def state(self) -> State:
        """The keys are a stored format."""
        training = self._loaders.training
        state = {**self._of_data(), "crop sizes": {"at start": self._sizes_at_start, "now": self._sizes()}}
        if training is None:
            return {**state, "preprocessing": None}
        config, data = training.rendering.config, training.indexed_data
        with suppress(ConfigError):  # a resume goes on with what has been assigned for the next epoch
            config = self._arguments.configs()["train"]
        if self._described is None or self._described[0] != (training, config):  # that runs transforms, and reads
            described: State = {"preprocessing": None, "exclude": config.selection.exclude.state()}
            if data is None or not data.holds_arrays:
                described |= {"preprocessing": changes.preprocessing(config), "images": _image_arguments(config)}
            trained = data and trained_record(data, training.rendering.config.selection)
            self._described = (training, config), {**described, "trained": trained}
        return {**state, **self._described[1]}

    def _of_data(self) -> State:
        loaders = self._loaders
        return {
            "classes": loaders.class_state(),
            "column classes": loaders.column_state(),
            "held out": loaders.held_out_state(),
            "validation": loaders.validation_state(),
        }

    def begin_run(self, *, has_same_model: bool) -> None:
        """Keep what goes with the model's weights. A checkpoint's state is loaded after this."""
        if has_same_model:
            self._of_training = {**self._of_training, **self._of_data()}
        elif not self._is_loaded_by_user:
            self._of_training = {}
        # The user may go on with other data altogether, of which nothing was trained on.
        is_checked = self._is_loaded_by_user and not has_same_model
        self._unchecked = {**self._of_training, "may be other data": True, "is running": True} if is_checked else {}
        self.leave_evaluation()
        self._sizes_at_start = self._sizes()

    def end_run(self) -> None:
        self._sizes_at_end = self._sizes()

    @property
    def of_weights(self) -> State:
        """The state of the checkpoint whose weights are evaluated, as far as that is known."""
        return self.evaluated or (self._of_training if self._is_loaded_by_user and self._unchecked else {})

    def leave_evaluation(self) -> None:
        """Validating an old checkpoint must not turn training back."""
        self.evaluated = {}
        self._follow(self._of_training, is_trained=True)

    def resume(self, state: State, *, by_user: bool) -> None:
        self._is_loaded_by_user = by_user
        self._of_training = self._unchecked = state
        self.leave_evaluation()

    def evaluate(self, state: State, split: str) -> None:
        self.evaluated = state
        self._follow(state, is_trained=False)
        if split == "val" and state.get("exclude") and self._validates_as(state):  # in other data, keys mean others
            self._adopt_exclude(state)

    def keep_run(self) -> None:
        """Have the run keep its labels and held-out samples, whatever is assigned in its course."""
        if self._loaders.position.order is not None and not self._unchecked:
            self._unchecked = {**self.state(), "order": self._loaders.position.order, "is running": True}
        if self._unchecked.get("is running"):
            state = self._unchecked
            self._loaders.inherit(state["classes"], state["held out"], state.get("column classes", {}))

    def doubts_of_training(self) -> Iterator[Notice]:
        """Compare the training loader with the run so far. `settled` must follow, unless that is refused."""
        configs, state = self._arguments.configs(), self._unchecked
        splits, config = self._loaders.splits(configs), configs["train"]
        yield from changes.of_labels_and_held_out(state, splits, config)
        if state and not state.get("is running"):
            yield from changes.of_resume(state, splits, config)

    def settled(self) -> None:
        self._unchecked = {}

    def _follow(self, state: State, *, is_trained: bool) -> None:
        self._arguments.disown()
        classes = state.get("classes") if is_trained else None
        self._loaders.inherit(classes, state.get("held out"), state.get("column classes", {}))
        self._adopt_assigned_sizes(state.get("crop sizes"), is_trained=is_trained)
        if state.get("images"):
            self._adopt_unset(state["images"], state["preprocessing"])
        if is_trained:
            self._adopt_exclude(state)

    def _adopt_assigned_sizes(self, sizes: dict[str, Any] | None, *, is_trained: bool) -> None:
        """Take the sizes that were assigned during the run, if the user has passed those that it began with."""
        if sizes is None:
            return
        is_of_last_fit = self._sizes_at_start == sizes["at start"] and self._sizes() == self._sizes_at_end
        if self._sizes() not in (sizes["at start"], sizes["now"]) and not is_of_last_fit:
            return
        if is_trained:
            self._sizes_at_start = dict(sizes["at start"])
        if self._sizes() != sizes["now"] and self._arguments.values["train_transform"] is None:
            self._arguments.adopt(sizes["now"])

    def _adopt_unset(self, images: dict[str, Any], preprocessing: dict[str, Any]) -> None:
        """Each step may change what the next arguments default to."""
        values = self._arguments.values
        wanted = {**images, "exif_transpose": preprocessing["exif_transpose"]}
        for name, value in wanted.items():
            is_set = values[name] is not None or (name in CROP_SIZES and values["image_size"] is not None)
            config = self._arguments.configs()["train"]
            now = {**_image_arguments(config), "exif_transpose": config.reading.exif_transpose}
            if name == "recipe" and is_only_fields(values[name]) and not is_only_fields(value):
                value, is_set = {**(value if isinstance(value, dict) else {"name": value}), **values[name]}, False
            if name == "val_resize_size" and now.get("val_crop_size") != images["val_crop_size"]:
                continue  # it goes with the checkpoint's crop
            serves_batches = name == "recipe" and preprocessing["train_transform"] == "set"
            if (
                not is_set
                and not was_not_saved(value)
                and (now.get(name, value) != value or (serves_batches and name not in now))
            ):
                self._arguments.adopt({name: value})

    def _adopt_exclude(self, state: State) -> None:
        if state.get("exclude") and self._arguments.values["exclude"] is None:
            self._loaders.inherited_exclude = keys = KeySet.of_state(state["exclude"])
            self._arguments.adopt({"exclude": list(keys)})

    def _validates_as(self, state: State) -> bool:
        if state.get("held out") and self._arguments["val_split"]:
            return True
        try:
            now = changes.validation_record(self._loaders.labelled(self._arguments.configs(), "val"))
        except ConfigError:  # it is raised again when the loader is made
            return False
        return any(same_data(then, now[name]) for name, then in state.get("validation", {}).items() if name in now)


def _image_arguments(config: Config) -> dict[str, Any]:
    """Return the values of the arguments about images that have an effect, with their defaults filled in."""
    images = config.images
    training, evaluation = framing_for(images, training=True), framing_for(images, training=False)
    arguments: dict[str, Any] = {}
    if images.train_transform is None or "recipe" in config.given:
        arguments["recipe"] = recipe = plain(images.recipe)
        if images.train_transform is not None and not config.names_a_recipe and isinstance(recipe, dict):
            del recipe["name"]  # with which it would replace the transform in evaluation
    if images.train_transform is None:
        arguments |= {"train_crop_size": plain(training.crop_size), "random_erasing_p": training.erasing_p}
    if images.val_transform is None:
        arguments |= {"val_crop_size": plain(evaluation.crop_size), "val_resize_size": evaluation.resize_size}
    return arguments
