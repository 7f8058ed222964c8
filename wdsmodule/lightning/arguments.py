"""The one store of a DataModule's arguments, which its attributes read and assign."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wdsmodule.config import rules
from wdsmodule.config.sections import DEFAULT_BATCH_SIZE
from wdsmodule.config.whole import RULES, Configs, is_by_split
from wdsmodule.errors import warn
from wdsmodule.kinds.table import TARGETS
from wdsmodule.lightning.argument_types import unwrapped
from wdsmodule.lightning.checks import checked_configs
from wdsmodule.lightning.saved_values import plain, refuse_unsaved
from wdsmodule.lightning.trainer import keeps_its_loaders
from wdsmodule.sample import Limits
from wdsmodule.transforms.choosing import recipe_of

SIZES = ("image_size", "train_crop_size", "val_crop_size", "val_resize_size")
_NAMING_DATA = ("train_dir", "val_dir", "test_dir", "predict_dir", "join")
Sizes = dict[str, int | None]


class Arguments:
    """Each value is checked when it is assigned. Contradictions wait for `configs`, as it may take two assignments to
    get from one valid set of arguments to the next.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        refuse_unsaved(values)
        self.values = {name: _checked(name, value) for name, value in values.items()}
        self.assigned: set[str] = set()  # since the constructor
        self.is_batch_size_searched = False

    def _stored_as(self, name: str) -> str:
        """Lightning's batch size finder knows only `batch_size`, and runs on one device."""
        is_per_device = self.is_batch_size_searched and self.values["per_device_batch_size"] is not None
        return "per_device_batch_size" if name == "batch_size" and is_per_device else name

    def __getitem__(self, name: str) -> Any:
        if name == "batch_size" and self.values[name] is None and self.values["per_device_batch_size"] is None:
            return DEFAULT_BATCH_SIZE  # Lightning's batch size finder needs a number
        return self.values[self._stored_as(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        name = self._stored_as(name)
        self.values[name] = _checked(name, value)
        self.assigned.add(name)

    def configs(self) -> Configs:
        return checked_configs(self.values)


def _checked(name: str, value: Any) -> Any:
    value = unwrapped(value)
    if is_by_split(name, value):
        for own in value.values():
            _checked(name, own)
        return value
    frozen = None if value is None else RULES[name](name, value)
    if name == "recipe":
        recipe_of(value)
    if name == "target_type" and value is not None:
        rules.one_of(*TARGETS)(name, value)
    if name == "limits":
        return frozen or Limits()
    return value


class Argument:
    """The attribute of a DataModule for one argument."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, datamodule: Any, owner: type) -> Any:
        return self if datamodule is None else datamodule._arguments[self._name]

    def __set__(self, datamodule: Any, value: Any) -> None:
        # A subclass may assign before it calls our constructor, which then overwrites the value.
        arguments = vars(datamodule).setdefault("_arguments", Arguments({}))
        arguments[self._name] = value
        if self._name in _NAMING_DATA and "_loaders" in vars(datamodule):
            datamodule._loaders.forget_data()  # the same pattern may match more by now
        if keeps_its_loaders(getattr(datamodule, "trainer", None)) and not arguments.is_batch_size_searched:
            warn(
                f"{self._name} was changed during training, but the Trainer keeps the loaders that it has. "
                "Set its reload_dataloaders_every_n_epochs=1."
            )


def configs_in(datamodule: Any) -> Configs:
    return datamodule._arguments.configs()


class CropSizes:
    """Carries crop sizes that were changed during a run through a checkpoint."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._at_start = self._now()

    def _now(self) -> Sizes:
        return {name: plain(self._arguments[name]) for name in SIZES}

    def begin_run(self) -> None:
        self._at_start = self._now()

    def state(self) -> dict[str, Sizes]:
        return {"at start": self._at_start, "now": self._now()}

    def restore(self, state: dict[str, Sizes] | None) -> None:
        """Restore the checkpoint's crop sizes, unless the user has passed new ones."""
        if state is None or self._now() not in (state["at start"], state["now"]):
            return
        self._at_start = dict(state["at start"])
        for name, size in state["now"].items():
            if size != self._arguments[name]:
                self._arguments[name] = size
